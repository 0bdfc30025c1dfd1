-- `level` is the level as it stood at `time`. The log is one entry, kept in `fresh` during a
-- batch: the running total of all hits. A bucket that keeps draining shows a replica nothing else
-- of the other replicas' traffic.

local function make_bucket()
  local bucket = {}
  local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
  local MAX_DELAY = 60000

  local function ceiling(limit, queue)
    return (limit.capacity + limit.amount) * limit.window + queue * limit.amount
  end

  function bucket.advance(tally, limit)
    local level = tally.level - max(now - tally.time, 0) * limit.amount
    local most = ceiling(limit, limit.code == LEAKY_BUCKET and MAX_DELAY or 0)
    if tally.time > now or level > most then changed[tally] = true end
    tally.level, tally.time = min(max(level, 0), most), now
    if tally.from <= tally.to then
      tally.to = tally.to - limit.entry_size
      local _, total = unpack(limit.entry, tally.raw, tally.to + 1)
      tally.fresh = total
    elseif tally.level > 0 then
      tally.fresh = min(bucket.used(tally, limit), MAX_COUNT)
    end
  end

  function bucket.wait(tally, limit, cost)
    local excess = tally.level - (limit.code == LEAKY_BUCKET and 0 or (limit.capacity - cost) * limit.window)
    return excess > 0 and ceil(excess / limit.amount) or 0
  end

  function bucket.add(tally, limit, cost, at)
    local idle = tally.level > 0 and 0 or now - at
    local undrained = max(cost * limit.window - idle * limit.amount, 0)
    tally.level = min(tally.level + undrained, max(ceiling(limit, limit.max_delay), tally.level))
    tally.fresh = tally.fresh + cost
    if tally.fresh > MAX_COUNT then tally.fresh = min(bucket.used(tally, limit), MAX_COUNT) end
  end

  function bucket.remove(tally, limit, cost)
    tally.level = max(tally.level - cost * limit.window, 0)
  end

  function bucket.remaining(tally, limit)
    local room = limit.code == LEAKY_BUCKET and limit.max_delay * limit.amount + limit.window or limit.capacity * limit.window
    return min(floor((room - tally.level) / limit.window), limit.capacity)
  end

  function bucket.used(tally, limit)
    return ceil(tally.level / limit.window)
  end

  function bucket.expiry(tally, limit)
    return tally.time + ceil(tally.level / max(limit.amount, 1))
  end

  return bucket
end
