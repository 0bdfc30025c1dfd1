-- The actions that ask for no room, and a watch that has passed. Returns false if it found nothing to act on.
function exports.apply(counter, order, operand)
  local limit, action, cost = order.limit, order.action, order.cost
  local algorithm = limit.algorithm
  if action == WATCH then
    admit(account(counter, limit, 0, 1), 0, 1, false)
  elseif action == ADMIT then
    admit(account(counter, limit, cost, order.detail), cost, floor(operand / 2), operand % 2 == 1)
  elseif action == REFUND then
    algorithm.remove(counter, limit, cost, min(operand, now), 0)
  elseif action == RECORD or action == REPORT then
    if action == REPORT and not exports.is_report(counter, order, true, false) then return false end
    algorithm.add(counter, limit, cost, min(operand, now), 0)
  elseif action == RESTORE then
    local missing = cost - algorithm.used(counter, limit, order.detail)
    if missing > 0 then algorithm.add(counter, limit, missing, min(operand, now), 0) end
  elseif action == PENALIZE and limit.block > 0 then
    marks_of(counter).blocked_until = max(marks_of(counter).blocked_until, operand)
    if block_left(counter, limit) == 0 and cost > 0 then strike(counter, limit, cost) end
  elseif action == OCCUPY then
    if not algorithm.find(counter, operand) then algorithm.add(counter, limit, 1, now, operand) end
  elseif action == RELEASE then
    return algorithm.remove(counter, limit, 0, now, operand)
  elseif action == RESET then
    counter.level, counter.fresh, counter.marks = 0, 0, false
    if not limit.bounds then set_log(counter, '') end
  end
  return true
end

