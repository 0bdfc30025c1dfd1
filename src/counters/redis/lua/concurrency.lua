-- The log holds each lease's time and id. `time` is that of the last one granted.

local LEASE, LEASE_SIZE = '<I6I6', 12

local function make_concurrency()
  local concurrency = {}
  local min, max = math.min, math.max

  function concurrency.advance(tally, limit)
    if tally.time > now then
      local log = {}
      for offset = tally.from, tally.to, LEASE_SIZE do
        local at, id = unpack(LEASE, tally.raw, offset)
        log[#log + 1] = pack(LEASE, min(at, now), id)
      end
      set_log(tally, table.concat(log))
      tally.time, changed[tally] = now, true
    end
    while tally.from <= tally.to do
      local at = unpack(LEASE, tally.raw, tally.from)
      -- A lease later than the last one granted is damage.
      if at + limit.window > now and at <= tally.time then break end
      tally.from = tally.from + LEASE_SIZE
    end
  end

  function concurrency.remaining(tally, limit)
    return limit.amount - (tally.to - tally.from + 1) / LEASE_SIZE
  end

  function concurrency.wait(tally, limit, cost)
    local in_the_way = cost - concurrency.remaining(tally, limit)
    if in_the_way <= 0 then return 0 end
    local at = unpack(LEASE, tally.raw, tally.from + (in_the_way - 1) * LEASE_SIZE)
    return max(min(at, now) + limit.window - now, 1)
  end

  function concurrency.add(tally, _, _, _, lease)
    set_log(tally, sub(tally.raw, tally.from, tally.to) .. pack(LEASE, now, lease))
    tally.time = now
  end

  -- The offset at which a lease's entry ends.
  function concurrency.find(tally, lease)
    local id, start = pack('<I6', lease), tally.from
    while true do
      local first, last = string.find(tally.raw, id, start, true)
      if not first or last > tally.to then return end
      if (last + 1 - tally.from) % LEASE_SIZE == 0 then return last end
      start = first + 1
    end
  end

  function concurrency.remove(tally, _, _, _, lease)
    local last = concurrency.find(tally, lease)
    if last then
      set_log(tally, sub(tally.raw, tally.from, last - LEASE_SIZE) .. sub(tally.raw, last + 1, tally.to))
    end
    return last
  end

  function concurrency.expiry(tally, limit)
    return tally.from <= tally.to and tally.time + limit.window or 0
  end

  return concurrency
end
