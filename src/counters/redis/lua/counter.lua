local SPEND_UNMARKED, SPEND_ALWAYS, WATCH, PEEK, RECORD, REFUND, RELEASE, RESET = 0, 2, 3, 4, 5, 6, 7, 8
local REPORT, RESTORE, PENALIZE, OCCUPY, ADMIT = 9, 10, 11, 12, 13
local FITS, OVER, BLOCKED = 0, 1, 2
local IF_ADMITTED, REGARDLESS, MISSED = 4, 8, 32

-- The standing and the wait.
local function assess(counter, order)
  local marks = counter.marks
  if marks and marks.credit > 0 then rare().advance_credit(counter) end
  if order.action > PEEK then return FITS, 0 end
  local limit, cost = order.limit, order.cost
  local wait = ((marks or cost > limit.capacity) and rare() or limit.algorithm).wait(counter, limit, cost)
  if wait <= limit.max_delay then return FITS, wait end
  return marks and rare().block_left(counter, limit) > 0 and BLOCKED or OVER, wait
end

-- The flags, what remains, the reset and the wait. wire.rs says what `operand` and `detail` are for each action.
local function settle(counter, order, operand, standing, wait, admitted)
  local limit, action, cost = order.limit, order.action, order.cost
  local algorithm, capacity, passed, charge = limit.algorithm, limit.capacity, admitted and standing == FITS, 0
  if action <= SPEND_ALWAYS then
    local may_have_credit = action == SPEND_UNMARKED and (counter.marks or cost > order.detail)
    if may_have_credit and rare().is_report(counter, order, operand == 1, passed) or action == SPEND_ALWAYS then
      charge = REGARDLESS
    elseif passed then
      charge = IF_ADMITTED
    end
    if charge > 0 then
      algorithm.add(counter, limit, cost, now, operand)
      changed[counter] = true
    end
  elseif action > PEEK or action == WATCH and passed then
    if rare().apply(counter, order, operand) then changed[counter] = true else charge = MISSED end
  end
  if not passed and action <= PEEK then
    if standing == OVER and limit.block > 0 and action ~= PEEK then standing = rare().strike(counter, limit, 1) end
    wait = ((counter.marks or cost > capacity) and rare() or algorithm).wait(counter, limit, cost)
  end
  local marks, remaining, reset = counter.marks, algorithm.remaining(counter, limit), 0
  if remaining < 0 or marks and rare().block_left(counter, limit) > 0 then remaining = 0 end
  if remaining < capacity then reset = (marks and rare() or algorithm).wait(counter, limit, remaining + 1) end
  return standing + charge, remaining, reset, wait
end

