-- Changes to a sliding window that are not at the end of its log.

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
  set_log(tally, table.concat(log))
end

function exports.clamp_to_now(tally, limit)
  local entries = read_entries(tally, limit)
  for _, entry in ipairs(entries) do entry[1] = min(entry[1], now) end
  write_entries(tally, limit, entries)
  changed[tally] = true
end

-- Late hits belong near the end of the log, so it is searched from there, and spliced.
function exports.add_earlier(tally, limit, cost, at)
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

function sliding_window.used(tally, limit, since)
  local used = now > since and tally.fresh or 0
  for offset = tally.to + 1 - limit.entry_size, tally.from, -limit.entry_size do
    local at, count = entry_at(tally, limit, offset)
    if at <= since then break end
    used = used + count
  end
  return used
end

