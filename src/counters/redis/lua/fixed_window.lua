-- `level` is the count and `time` the end of the period.

local function make_fixed_window()
  local fixed_window = {}
  local DAY = 86400000

  -- Months are counted from March of the year 0, which puts each leap day at the end of its year.
  local function month_start(month)
    local year = floor(month / 12)
    local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
    return (year * 365 + leap_days + floor((153 * (month % 12) + 2) / 5) - 719468) * DAY
  end

  local function period_end(limit, at)
    if limit.months == 0 then
      local shift = limit.window == 7 * DAY and 3 * DAY or 0
      return at + limit.window - (at + shift) % limit.window
    end
    -- From a January that is surely past, on to the first boundary that is not.
    local month = (1970 + floor(at / (366 * DAY))) * 12 - 2
    while month_start(month) <= at do month = month + limit.months end
    return month_start(month)
  end

  function fixed_window.advance(tally, limit)
    limit.period_end = limit.period_end or period_end(limit, now)
    if tally.time <= now then tally.level = 0 end
    if tally.time > limit.period_end then changed[tally] = true end
    tally.time = limit.period_end
  end

  function fixed_window.wait(tally, limit, cost)
    return tally.level + cost <= limit.amount and 0 or tally.time - now
  end

  function fixed_window.add(tally, limit, cost, at)
    if at == now or period_end(limit, at) == tally.time then tally.level = max(tally.level + cost, 0) end
  end

  function fixed_window.remove(tally, limit, cost, at)
    fixed_window.add(tally, limit, -cost, at)
  end

  fixed_window.remaining = sliding_window.remaining

  function fixed_window.used(tally)
    return tally.level
  end

  function fixed_window.expiry(tally)
    return tally.level > 0 and tally.time or 0
  end

  return fixed_window
end
