-- What few counters have: a credit, and the strikes and block of a penalty. They are stored before the log.

local MARKS = '<I6I6I6I6Hc0' -- credit, blocked until, and the strikes' level, time and log
local MAX_CALLS, CALLS_IF_UNSTATED = 65535, 32

local function new_marks(credit, calls, blocked_until, level, time, log)
  return {credit = credit, calls = calls, blocked_until = blocked_until, strikes = new_tally(level, time, log, 1, #log)}
end

local function marks_of(counter)
  counter.marks = counter.marks or new_marks(0, 0, 0, 0, 0, '')
  return counter.marks
end

-- Where the log starts, or nil if the marks are not whole.
function exports.decode_marks(counter, limit)
  local whole, credit, blocked_until, strikes, struck_at, log, after = pcall(unpack, MARKS, counter.raw)
  if not whole or #log % limit.entry_size ~= 0 then return end
  local calls = counter.from == HAS_CALLS and counter.expiry_step or CALLS_IF_UNSTATED
  counter.marks = new_marks(credit, calls, blocked_until, strikes, struck_at, log)
  counter.from, counter.expiry_step = after, false
  return after
end

-- Their bytes, and the counter's expiry with them.
function exports.encode_marks(marks, limit, expiry)
  local strikes = marks.strikes
  local kept_until = max(marks.credit, marks.blocked_until, sliding_window.expiry(strikes, limit))
  if kept_until <= now and marks.credit == 0 then return '', expiry end
  local log = sub(strikes.raw, strikes.from, strikes.to)
  if strikes.fresh > 0 then log = log .. pack(limit.entry, now % limit.cycle, strikes.fresh) end
  return pack(MARKS, marks.credit, marks.blocked_until, strikes.level, strikes.time, #log, log), max(expiry, kept_until)
end

local function block_left(counter, limit)
  local marks = counter.marks
  if limit.block == 0 then return 0 end
  if marks.blocked_until > now + limit.block then
    marks.blocked_until, changed[counter] = now + limit.block, true
  end
  return max(marks.blocked_until - now, 0)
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

-- For a counter with marks, or a cost that can never fit.
function exports.wait(counter, limit, cost)
  local turn = cost > limit.capacity and limit.max_delay + limit.window or limit.algorithm.wait(counter, limit, cost)
  if counter.marks and block_left(counter, limit) > 0 then
    return max(turn, limit.max_delay + block_left(counter, limit))
  end
  return turn
end

exports.block_left, exports.strike = block_left, strike

