-- A counter as Redis holds it, format 1: marks if it has any, its log, and a trailer. With the
-- trailer last, most writes only patch the end of the value, and leave its expiry alone.

local TRAILER, TRAILER_SIZE = '<BBBHdI6', 19 -- kind, bytes before it, log's start, expiry step, level, time
-- The second and fourth are only the low bytes, which keeps one hit in Redis's 48-byte size class.
local PLAIN, MARKED = 0xF1, 0xF2
-- With marks, the trailer has no use for a start or a step. This start says that the step is the credit's calls.
local HAS_CALLS = 2
local MAX_LEVEL = 1e22
-- Expired entries stay in front of the log until there are this many bytes of them.
local MAX_WASTE = 255

-- Nil if the value is not a whole counter.
local function decode(raw, limit)
  local to = #raw - TRAILER_SIZE
  if to < 0 then return end
  local kind, size, from, expiry_step, level, time = unpack(TRAILER, raw, to + 1)
  if size ~= to % 256 or not (level >= 0 and level < MAX_LEVEL and level % 1 == 0) then return end
  local counter = new_tally(level, time, raw, from, to, expiry_step)
  if kind == MARKED then
    from = rare().decode_marks(counter, limit)
    if not from then return end
  elseif kind ~= PLAIN then
    return
  end
  if from > 0 and from <= to + 1 and (to + 1 - from) % limit.log_step == 0 then return counter end
end

-- Redis is slow to turn a number into an argument, and a batch has few different ones.
local known_digits = {}
local function digits(number)
  local text = string.format('%d', number)
  known_digits[number] = text
  return text
end

-- Returns true if a key that MGET found absent had a value of another type.
local function save(key, counter, limit, was_absent)
  local marks, expiry, expiry_step = '', limit.algorithm.expiry(counter, limit), limit.expiry_step
  if counter.marks then marks, expiry = rare().encode_marks(counter.marks, limit, expiry) end
  -- Rounded up to a step, so that it seldom moves.
  expiry = expiry > now and expiry + -expiry % expiry_step or now + 1
  local step = expiry / expiry_step % 65536
  local from, to, fresh, level, time = counter.from, counter.to, counter.fresh, counter.level, counter.time
  local fresh_size = fresh > 0 and limit.entry_size or 0

  if step == counter.expiry_step and marks == '' and from <= MAX_WASTE then
    local size = (to + fresh_size) % 256
    local patch = fresh > 0 and pack(limit.patch, now % limit.cycle, fresh, PLAIN, size, from, step, level, time)
      or pack(TRAILER, PLAIN, size, from, step, level, time)
    local edited = counter.edited_from
    if edited and edited <= to then to, patch = edited - 1, sub(counter.raw, edited, to) .. patch end
    redis.call('SETRANGE', key, known_digits[to] or digits(to), patch)
    return
  end
  local size, kind, start = (#marks + to + 1 - from + fresh_size) % 256, PLAIN, 1
  if marks ~= '' then kind, start, step = MARKED, HAS_CALLS, counter.marks.calls end
  local value = fresh > 0 and pack(limit.patch, now % limit.cycle, fresh, kind, size, start, step, level, time)
    or pack(TRAILER, kind, size, start, step, level, time)
  if from <= to or marks ~= '' then value = marks .. sub(counter.raw, from, to) .. value end
  expiry = known_digits[expiry] or digits(expiry)
  if was_absent and redis.call('SET', key, value, 'PXAT', expiry, 'NX') then return end
  redis.call('SET', key, value, 'PXAT', expiry)
  return was_absent
end

