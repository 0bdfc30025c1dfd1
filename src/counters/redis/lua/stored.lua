-- A counter as Redis holds it, format 1: marks if it has any, its log, and a trailer. With the
-- trailer last, most writes only patch the end of the value, and leave its expiry alone.

local MARKS = '<I6I6I6I6Hc0' -- credit, blocked until, and the strikes' level, time and log
local TRAILER, TRAILER_SIZE = '<BBBHdI6', 19 -- kind, bytes before it, log's start, expiry step, level, time
-- The second and fourth are only the low bytes, which keeps one hit in Redis's 48-byte size class.
local PLAIN, MARKED = 0xF1, 0xF2
-- With marks, the trailer has no use for a start or a step. This start says that the step is the credit's calls.
local HAS_CALLS, MAX_CALLS, CALLS_IF_UNSTATED = 2, 65535, 32
local MAX_LEVEL = 1e22
-- Expired entries stay in front of the log until there are this many bytes of them.
local MAX_WASTE = 255

local function new_marks(credit, calls, blocked_until, level, time, log)
  return {credit = credit, calls = calls, blocked_until = blocked_until, strikes = new_tally(level, time, log, 1, #log)}
end

-- Nil if the value is not a whole counter.
local function decode(raw, limit)
  local to = #raw - TRAILER_SIZE
  if to < 0 then return end
  local kind, size, from, expiry_step, level, time = unpack(TRAILER, raw, to + 1)
  if size ~= to % 256 or not (level >= 0 and level < MAX_LEVEL and level % 1 == 0) then return end
  local counter = new_tally(level, time, raw, from, to, expiry_step)
  if kind == MARKED then
    local whole, credit, blocked_until, strikes, struck_at, log, after = pcall(unpack, MARKS, raw)
    if not whole or #log % limit.entry_size ~= 0 then return end
    local calls = from == HAS_CALLS and expiry_step or CALLS_IF_UNSTATED
    counter.marks, counter.expiry_step = new_marks(credit, calls, blocked_until, strikes, struck_at, log), false
    counter.from, from = after, after
  elseif kind ~= PLAIN then
    return
  end
  if from > 0 and from <= to + 1 and (to + 1 - from) % limit.log_step == 0 then return counter end
end

local function fresh_entry(tally, limit)
  return tally.fresh > 0 and pack(limit.entry, now % limit.cycle, tally.fresh) or ''
end

-- The bytes of the marks, and when they may be dropped.
local function encode_marks(marks, limit)
  local strikes = marks.strikes
  local expiry = max(marks.credit, marks.blocked_until, sliding_window.expiry(strikes, limit))
  if expiry <= now and marks.credit == 0 then return '', 0 end
  local log = sub(strikes.raw, strikes.from, strikes.to) .. fresh_entry(strikes, limit)
  return pack(MARKS, marks.credit, marks.blocked_until, strikes.level, strikes.time, #log, log), expiry
end

-- Redis is slow to turn a number into an argument, and a batch has few different ones.
local digits = setmetatable({}, {__index = function(known, number)
  known[number] = string.format('%d', number)
  return known[number]
end})

local function save(key, counter, limit)
  local marks, expiry = '', limit.algorithm.expiry(counter, limit)
  if counter.marks then
    local marked_until
    marks, marked_until = encode_marks(counter.marks, limit)
    expiry = max(expiry, marked_until)
  end
  -- Rounded up to a step, so that it seldom moves.
  expiry = expiry > now and expiry + -expiry % limit.expiry_step or now + 1
  local step = expiry / limit.expiry_step % 65536
  local from, to, fresh = counter.from, counter.to, counter.fresh
  local fresh_size = fresh > 0 and limit.entry_size or 0

  if step == counter.expiry_step and marks == '' and from <= MAX_WASTE then
    local size, level, time = (to + fresh_size) % 256, counter.level, counter.time
    local patch = fresh > 0 and pack(limit.patch, now % limit.cycle, fresh, PLAIN, size, from, step, level, time)
      or pack(TRAILER, PLAIN, size, from, step, level, time)
    local edited = counter.edited_from
    if edited and edited <= to then to, patch = edited - 1, sub(counter.raw, edited, to) .. patch end
    return redis.call('SETRANGE', key, digits[to], patch)
  end
  local size = (#marks + to + 1 - from + fresh_size) % 256
  local trailer = marks == '' and pack(TRAILER, PLAIN, size, 1, step, counter.level, counter.time)
    or pack(TRAILER, MARKED, size, HAS_CALLS, counter.marks.calls, counter.level, counter.time)
  local value = marks .. sub(counter.raw, from, to) .. fresh_entry(counter, limit) .. trailer
  return redis.call('SET', key, value, 'PXAT', digits[expiry])
end
