-- A counter as Redis holds it, format 1: a header, marks if the header's first byte says so, the log.

local HEADER, HEADER_SIZE = '<BI3dI6', 18 -- kind, size of what follows, level, time
local MARKS = '<I6I6I6I6Hc0' -- watched until, blocked until, and the strikes' level, time and log
local PLAIN, MARKED = 0xF1, 0xF2
local MAX_LEVEL = 1e22

local function new_marks(watched_until, blocked_until, level, time, log)
  return {watched_until = watched_until, blocked_until = blocked_until, strikes = new_tally(level, time, log, 1)}
end

-- Nil if the value is not a whole counter.
local function decode(raw, limit)
  if #raw < HEADER_SIZE then return end
  local kind, size, level, time, from = unpack(HEADER, raw)
  if size ~= #raw - HEADER_SIZE or not (level >= 0 and level < MAX_LEVEL) then return end
  local counter = new_tally(level, time, raw, from)
  if kind == MARKED then
    local whole, watched_until, blocked_until, strikes, struck_at, log, rest = pcall(unpack, MARKS, raw, from)
    if not whole or #log % limit.entry_size ~= 0 then return end
    counter.marks, counter.from = new_marks(watched_until, blocked_until, strikes, struck_at, log), rest
  elseif kind ~= PLAIN then
    return
  end
  if (#raw + 1 - counter.from) % limit.log_step == 0 then return counter end
end

-- In two parts, so that the caller's one concatenation is the only copy.
local function log_of(tally, limit)
  local fresh = tally.fresh > 0 and pack(limit.entry, now % limit.cycle, tally.fresh) or ''
  return sub(tally.raw, tally.from, tally.to), fresh
end

-- The value, and when it may be dropped.
local function encode(counter, limit)
  local kind, before, expiry = PLAIN, '', limit.algorithm.expiry(counter, limit)
  local marks = counter.marks
  if marks then
    local strikes = marks.strikes
    local marked_until = max(marks.watched_until, marks.blocked_until, sliding_window.expiry(strikes, limit))
    if marked_until > now then
      local log = concat({log_of(strikes, limit)})
      before = pack(MARKS, marks.watched_until, marks.blocked_until, strikes.level, strikes.time, #log, log)
      kind, expiry = MARKED, max(expiry, marked_until)
    end
  end
  local log, fresh = log_of(counter, limit)
  return pack(HEADER, kind, #before + #log + #fresh, counter.level, counter.time) .. before .. log .. fresh, expiry
end
