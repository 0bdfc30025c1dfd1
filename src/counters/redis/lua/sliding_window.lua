-- `level` is the total and `time` the latest hit. An entry is the low bytes of its time, as few as
-- span the window, and a count. Hits at `now` gather in `fresh`, so a batch writes one entry.
-- `oldest` is the first entry's time, where that is known.

local sliding_window = {advance = false, wait = false, add = false, remaining = false, expiry = false}
local EXACT, MAX_COUNT = 128, 4294967295

local function entry_at(tally, limit, offset)
  local time, stamp, count = tally.time, unpack(limit.entry, tally.raw, offset)
  return time - (time - stamp) % limit.cycle, count
end

local function grain(tally, limit)
  if limit.amount > EXACT then return limit.grain end
  local length = (tally.to - tally.from + 1) / limit.entry_size + (tally.fresh > 0 and 1 or 0)
  return length >= EXACT and limit.grain or 1
end

function sliding_window.advance(tally, limit)
  if tally.time > now then rare().clamp_to_now(tally, limit) end
  local from, to, level = tally.from, tally.to, tally.level
  while from <= to do
    local at, count = entry_at(tally, limit, from)
    if at + limit.window > now then
      tally.oldest = at
      break
    end
    from, level = from + limit.entry_size, level - count
  end
  tally.from, tally.level = from, from <= to and level > 0 and level or 0
end

function sliding_window.wait(tally, limit, cost)
  local excess = tally.level + cost - limit.amount
  if excess <= 0 then return 0 end
  if excess == 1 and tally.oldest and tally.from <= tally.to then return tally.oldest + limit.window - now end
  for offset = tally.from, tally.to, limit.entry_size do
    local at, count = entry_at(tally, limit, offset)
    excess = excess - count
    -- Only a damaged stamp can be a whole window old here.
    if excess <= 0 then return math.max(at + limit.window - now, 1) end
  end
  return limit.window
end

function sliding_window.add(tally, limit, cost, at)
  if at < now then return at + limit.window > now and rare().add_earlier(tally, limit, cost, at) end
  local fresh, to = tally.fresh, tally.to
  if fresh == 0 and tally.from <= to and now - now % grain(tally, limit) <= tally.time then
    local _
    to = to - limit.entry_size
    tally.to, _, fresh = to, unpack(limit.entry, tally.raw, to + 1)
  end
  if fresh + cost > MAX_COUNT then cost = MAX_COUNT - fresh end
  tally.fresh, tally.level, tally.time = fresh + cost, tally.level + cost, now
end

function sliding_window.remaining(tally, limit)
  return limit.amount - tally.level
end

function sliding_window.expiry(tally, limit)
  return tally.level > 0 and tally.time + limit.window or 0
end
