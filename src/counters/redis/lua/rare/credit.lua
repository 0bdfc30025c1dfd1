-- A counter's marks keep its credit as `calls`, and as `credit`: their cost or, if that is 0, the
-- time at which they run out. `credit` is 0 where the counter keeps no account.

local WATCH_TIME, EARLIEST_TIME, DEAREST = 900000, 1099511627776, 4294967296 -- 15 minutes, 2 ^ 40, 2 ^ 32

local function advance_credit(marks)
  if marks.credit >= EARLIEST_TIME and (marks.credit <= now or marks.calls == 0) then
    marks.credit, marks.calls = 1, 0
  end
end

-- Nil where the counter keeps no account, and this call starts none.
local function account(counter, limit, cost, weight)
  local marks = counter.marks
  if marks and marks.credit > 0 then return marks end
  if cost > 0 and cost <= weight then return end
  marks, changed[counter] = marks_of(counter), true
  marks.credit, marks.calls = 1, 0
  if cost > 0 then
    local used = limit.algorithm.used(counter, limit, 0)
    marks.credit, marks.calls = weight, used < cost and min(floor(used / weight), MAX_CALLS) or 0
  end
  return marks
end

local function credit_cost(marks)
  return marks.credit < EARLIEST_TIME and marks.credit or 0
end

local function admit(marks, cost, calls, may_be_reports)
  if not marks then return end
  cost = min(cost, DEAREST)
  local known = credit_cost(marks)
  if may_be_reports and cost > known then
    local taken = min(calls, marks.calls)
    marks.calls, calls = marks.calls - taken, calls - taken
  end
  if calls > 0 then
    if marks.calls == 0 or known > 2 * cost + 2 then marks.calls, known = 0, 0 end
    marks.calls, known = min(marks.calls + calls, MAX_CALLS), max(known, cost)
    marks.credit = known == 0 and now + WATCH_TIME or known
  end
  advance_credit(marks)
end

local function offer(marks, cost, may_be_report, passed)
  local is_report = marks and may_be_report and marks.calls > 0 and min(cost, DEAREST) > credit_cost(marks)
  if is_report or passed then admit(marks, cost, 1, may_be_report) end
  return is_report
end
function exports.advance_credit(counter)
  local marks = counter.marks
  advance_credit(marks)
  if marks.credit < EARLIEST_TIME and counter.level == 0 then marks.credit, marks.calls = 0, 0 end
end

-- Whether a call that is not marked is taken for a report.
function exports.is_report(counter, order, may_be_report, passed)
  return offer(account(counter, order.limit, order.cost, order.detail), order.cost, may_be_report, passed)
end

