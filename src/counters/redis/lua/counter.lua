local SPEND_UNMARKED, SPEND_ALWAYS, WATCH, PEEK, RECORD, REFUND, RELEASE, RESET = 0, 2, 3, 4, 5, 6, 7, 8
local REPORT, RESTORE, PENALIZE, OCCUPY, ADMIT = 9, 10, 11, 12, 13
local FITS, OVER, BLOCKED = 0, 1, 2
local IF_ADMITTED, REGARDLESS, MISSED = 4, 8, 32

local function block_left(counter, limit)
  local marks = counter.marks
  if limit.block == 0 then return 0 end
  if marks.blocked_until > now + limit.block then
    marks.blocked_until, changed[counter] = now + limit.block, true
  end
  return max(marks.blocked_until - now, 0)
end

-- For the usual counter, with no marks and a cost that can fit, this is just the algorithm's wait.
-- The two callers that every check passes through then spare themselves the call.
local function wait_for(counter, limit, cost)
  local turn = cost > limit.capacity and limit.max_delay + limit.window or limit.algorithm.wait(counter, limit, cost)
  if counter.marks and block_left(counter, limit) > 0 then
    return max(turn, limit.max_delay + block_left(counter, limit))
  end
  return turn
end

local function strike(counter, limit, count)
  local marks = marks_of(counter)
  local tolerance = setmetatable({amount = limit.after}, {__index = limit})
  -- `advance` takes for granted that no hit is fresh.
  if marks.strikes.fresh == 0 then sliding_window.advance(marks.strikes, tolerance) end
  sliding_window.add(marks.strikes, tolerance, count, now)
  changed[counter] = true
  if marks.strikes.level < limit.after then return OVER end
  counter.marks = new_marks(marks.credit, marks.calls, now + limit.block, 0, 0, '')
  return BLOCKED
end

-- The standing and the wait.
local function assess(counter, order)
  local marks = counter.marks
  if marks and marks.credit > 0 then
    advance_credit(marks)
    if marks.credit < EARLIEST_TIME and counter.level == 0 then marks.credit, marks.calls = 0, 0 end
  end
  if order.action > PEEK then return FITS, 0 end
  local limit, cost = order.limit, order.cost
  local wait = ((counter.marks or cost > limit.capacity) and wait_for or limit.algorithm.wait)(counter, limit, cost)
  if wait <= limit.max_delay then return FITS, wait end
  return counter.marks and block_left(counter, limit) > 0 and BLOCKED or OVER, wait
end

-- The flags, what remains, the reset and the wait. wire.rs says what `operand` and `detail` are for each action.
local function settle(counter, order, operand, standing, wait, admitted)
  local limit, action, cost = order.limit, order.action, order.cost
  local algorithm, passed, charge = limit.algorithm, admitted and standing == FITS, 0
  if action <= SPEND_ALWAYS then
    local is_report = action == SPEND_UNMARKED and (counter.marks or cost > order.detail)
      and offer(account(counter, limit, cost, order.detail), cost, operand == 1, passed)
    if is_report or action == SPEND_ALWAYS then
      charge = REGARDLESS
    elseif passed then
      charge = IF_ADMITTED
    end
    if charge > 0 then
      algorithm.add(counter, limit, cost, now, operand)
      changed[counter] = true
    end
  elseif action > PEEK or action == WATCH and passed then
    local missed = false
    if action == WATCH then
      admit(account(counter, limit, 0, 1), 0, 1, false)
    elseif action == ADMIT then
      admit(account(counter, limit, cost, order.detail), cost, floor(operand / 2), operand % 2 == 1)
    elseif action == REFUND then
      algorithm.remove(counter, limit, cost, min(operand, now), 0)
    elseif action == RECORD or action == REPORT then
      missed = action == REPORT and not offer(account(counter, limit, cost, order.detail), cost, true, false)
      if not missed then algorithm.add(counter, limit, cost, min(operand, now), 0) end
    elseif action == RESTORE then
      local missing = cost - algorithm.used(counter, limit, order.detail)
      if missing > 0 then algorithm.add(counter, limit, missing, min(operand, now), 0) end
    elseif action == PENALIZE and limit.block > 0 then
      marks_of(counter).blocked_until = max(marks_of(counter).blocked_until, operand)
      if block_left(counter, limit) == 0 and cost > 0 then strike(counter, limit, cost) end
    elseif action == OCCUPY then
      if not algorithm.find(counter, operand) then algorithm.add(counter, limit, 1, now, operand) end
    elseif action == RELEASE then
      missed = not algorithm.remove(counter, limit, 0, now, operand)
    elseif action == RESET then
      counter.level, counter.fresh, counter.marks = 0, 0, false
      if not limit.bounds then set_log(counter, '') end
    end
    if missed then charge = MISSED else changed[counter] = true end
  end
  if not passed and action <= PEEK then
    if standing == OVER and limit.block > 0 and action ~= PEEK then standing = strike(counter, limit, 1) end
    wait = wait_for(counter, limit, cost)
  end
  local remaining = algorithm.remaining(counter, limit)
  if remaining < 0 or counter.marks and block_left(counter, limit) > 0 then remaining = 0 end
  local reset = 0
  if remaining < limit.capacity then
    reset = (counter.marks and wait_for or algorithm.wait)(counter, limit, remaining + 1)
  end
  return standing + charge, remaining, reset, wait
end
