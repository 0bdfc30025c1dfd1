-- A counter's marks keep its credit as `calls`, and as `credit`: their cost or, if that is 0, the
-- time at which they run out. `credit` is 0 where the counter keeps no account.

local WATCH_TIME, EARLIEST_TIME = 900000, 2 ^ 40

local function marks_of(counter)
  counter.marks = counter.marks or new_marks(0, 0, 0, 0, 0, '')
  return counter.marks
end

local function advance_credit(marks)
  if marks.credit >= EARLIEST_TIME and (marks.credit <= now or marks.calls == 0) then
    marks.credit, marks.calls = 1, 0
  end
end

-- Counts `calls` admitted ones, or one that is taken for a report, and returns whether it is.
local function admit(counter, limit, cost, calls, weight, may_be_report)
  local marks = counter.marks
  if not marks or marks.credit == 0 then
    if cost > 0 and (weight == 0 or cost <= weight) then return false end
    marks = marks_of(counter)
    marks.credit, marks.calls = 1, 0
    if cost > 0 then
      marks.credit, marks.calls = weight, min(floor(limit.algorithm.used(counter, limit, 0) / weight), MAX_CALLS)
    end
    changed[counter] = true
  end
  local earned_for = marks.credit < EARLIEST_TIME and marks.credit or 0
  local is_report = may_be_report and marks.calls > 0 and cost > earned_for
  if is_report then calls = 1 end
  if cost > earned_for then
    local taken = min(calls, marks.calls)
    marks.calls, calls = marks.calls - taken, calls - taken
  end
  if calls > 0 then
    marks.calls = min(calls + (cost == earned_for and marks.calls or 0), MAX_CALLS)
    marks.credit = cost == 0 and now + WATCH_TIME or cost
  end
  advance_credit(marks)
  return is_report
end
