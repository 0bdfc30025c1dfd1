-- `level` is the total and `time` the latest hit. An entry is the low bytes of its time, as few as
-- span the window, and a count. Hits at `now` gather in `fresh`, so a batch writes one entry.
-- `oldest` is the first entry's time, where that is known.

local sliding_window = {}
local EXACT, MAX_COUNT = 128, 4294967295

-- An entry's format and size, and the span after which its stamps repeat.
local function entry_layout(window)
  local width = 2
  while 256 ^ width < window do width = width + 1 end
  return '<I' .. string.char(48 + width) .. 'I4', width + 4, 256 ^ width
end

local function entry_at(tally, limit, offset)
  local stamp, count = unpack(limit.entry, tally.raw, offset)
  return tally.time - (tally.time - stamp) % limit.cycle, count
end

-- The slow way, for changes that are not at the end of the log.
local function read_entries(tally, limit)
  local entries = {}
  for offset = tally.from, tally.to, limit.entry_size do
    entries[#entries + 1] = {entry_at(tally, limit, offset)}
  end
  if tally.fresh > 0 then entries[#entries + 1] = {now, tally.fresh} end
  return entries
end

local function write_entries(tally, limit, entries)
  local log = {}
  tally.level, tally.time, tally.fresh = 0, 0, 0
  for _, entry in ipairs(entries) do
    if entry[2] > 0 then
      log[#log + 1] = pack(limit.entry, entry[1] % limit.cycle, entry[2])
      tally.level, tally.time = tally.level + entry[2], entry[1]
    end
  end
  set_log(tally, concat(log))
end

local function grain(tally, limit)
  if limit.amount > EXACT then return limit.grain end
  local length = (tally.to - tally.from + 1) / limit.entry_size + min(tally.fresh, 1)
  return length >= EXACT and limit.grain or 1
end

function sliding_window.advance(tally, limit)
  if tally.time > now then
    local entries = read_entries(tally, limit)
    for _, entry in ipairs(entries) do entry[1] = min(entry[1], now) end
    write_entries(tally, limit, entries)
    changed[tally] = true
  end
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
    if excess <= 0 then return max(at + limit.window - now, 1) end
  end
  return limit.window
end

-- Late hits belong near the end of the log, so it is searched from there, and spliced.
local function add_earlier(tally, limit, cost, at)
  local size, width = limit.entry_size, grain(tally, limit)
  local slot, offset = floor(at / width), tally.to + 1
  local earlier, earlier_count, later, later_count
  while offset > tally.from do
    earlier, earlier_count = entry_at(tally, limit, offset - size)
    if earlier <= at then break end
    offset, later, later_count, earlier = offset - size, earlier, earlier_count, nil
  end
  local from, to, count = offset, offset - 1, 0
  if earlier and floor(earlier / width) == slot then
    from, count = offset - size, earlier_count
  elseif later and floor(later / width) == slot then
    to, count, at = to + size, later_count, later
  elseif not later and tally.fresh > 0 and floor(now / width) == slot then
    return sliding_window.add(tally, limit, cost, now)
  end
  cost = min(cost, MAX_COUNT - count)
  if to == tally.to and tally.fresh == 0 then tally.time = at end
  local entry = pack(limit.entry, at % limit.cycle, count + cost)
  set_log(tally, sub(tally.raw, tally.from, from - 1) .. entry .. sub(tally.raw, to + 1, tally.to))
  tally.level = tally.level + cost
end

function sliding_window.add(tally, limit, cost, at)
  if at < now then return at + limit.window > now and add_earlier(tally, limit, cost, at) end
  local fresh = tally.fresh
  if fresh == 0 and tally.from <= tally.to and now - now % grain(tally, limit) <= tally.time then
    tally.to = tally.to - limit.entry_size
    local _, count = unpack(limit.entry, tally.raw, tally.to + 1)
    fresh = count
  end
  if fresh + cost > MAX_COUNT then cost = MAX_COUNT - fresh end
  tally.fresh, tally.level, tally.time = fresh + cost, tally.level + cost, now
end

-- A settlement usually takes part of one entry near the end. Returns false if this is not so simple.
local function remove_part(tally, limit, cost, at)
  local size, holder, held_at, count = limit.entry_size, nil, now, tally.fresh
  for offset = tally.to + 1 - size, tally.from, -size do
    local time, hits = entry_at(tally, limit, offset)
    if time < at then break end
    holder, held_at, count = offset, time, hits
  end
  if count <= cost then return false end
  tally.level = max(tally.level - cost, 0)
  if holder then
    local entry = pack(limit.entry, held_at % limit.cycle, count - cost)
    tally.raw = sub(tally.raw, 1, holder - 1) .. entry .. sub(tally.raw, holder + size)
    tally.edited_from = min(holder, tally.edited_from or holder)
  else
    tally.fresh = count - cost
  end
  return true
end

function sliding_window.remove(tally, limit, cost, at)
  if at + limit.window <= now or remove_part(tally, limit, cost, at) then return end
  local entries, holder = read_entries(tally, limit), 1
  while holder < #entries and entries[holder][1] < at do holder = holder + 1 end
  for index = min(holder, #entries), 1, -1 do
    local taken = min(cost, entries[index][2])
    entries[index][2], cost = entries[index][2] - taken, cost - taken
  end
  write_entries(tally, limit, entries)
end

function sliding_window.remaining(tally, limit)
  return limit.amount - tally.level
end

function sliding_window.used(tally, limit, since)
  local used = now > since and tally.fresh or 0
  for offset = tally.to + 1 - limit.entry_size, tally.from, -limit.entry_size do
    local at, count = entry_at(tally, limit, offset)
    if at <= since then break end
    used = used + count
  end
  return used
end

function sliding_window.expiry(tally, limit)
  return tally.level > 0 and tally.time + limit.window or 0
end
