-- `level` is the count and `time` the end of the period. A calendar quota's log is the total of the
-- period before, in the counts of two entries.

local function make_fixed_window()
  local fixed_window = {}
  local floor, min, max = math.floor, math.min, math.max
  local MAX_COST, HALF = 4e15, 4294967296

  -- Lua has no calendar, so a quota comes with the bounds of three periods, around Redis's time.
  local function find_period(limit)
    local bounds, start = limit.bounds, now - now % limit.window
    limit.period_start, limit.period_end = start, start + limit.window
    for index = 1, bounds and 3 or 0 do
      if bounds[index] <= now and now < bounds[index + 1] then
        limit.period_start, limit.period_end = bounds[index], bounds[index + 1]
      end
    end
  end

  function fixed_window.advance(tally, limit)
    if not limit.period_end then find_period(limit) end
    if tally.time <= now then
      local last = limit.bounds and tally.time == limit.period_start and tally.level or 0
      tally.level = 0
      set_log(tally, last > 0 and pack(limit.entry, 0, floor(last / HALF)) .. pack(limit.entry, 0, last % HALF) or '')
    elseif tally.time ~= limit.period_end then
      changed[tally] = true
    end
    tally.time = limit.period_end
  end

  function fixed_window.wait(tally, limit, cost)
    return tally.level + cost <= limit.amount and 0 or tally.time - now
  end

  function fixed_window.add(tally, limit, cost, at)
    -- A batch may bring one counter with two amounts, and only the first limit has been through `advance`.
    if not limit.period_end then find_period(limit) end
    if at >= limit.period_start then tally.level = min(max(tally.level + cost, 0), MAX_COST) end
  end

  function fixed_window.remove(tally, limit, cost, at)
    fixed_window.add(tally, limit, -cost, at)
  end

  fixed_window.remaining = sliding_window.remaining

  function fixed_window.used(tally)
    return tally.level
  end

  function fixed_window.expiry(tally, limit)
    if tally.level == 0 then return tally.from <= tally.to and tally.time or 0 end
    return tally.time + (limit.bounds and floor(limit.window / 16) * 17 or 0)
  end

  return fixed_window
end
