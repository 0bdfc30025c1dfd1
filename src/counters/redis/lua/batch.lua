-- Decides a batch of calls in order. wire.rs writes ARGV[1] and reads the reply.
-- Redis has no rollback, so nothing is written until everything is decided.

local LIMIT = '<BBddI6I6I4I6' -- algorithm, whether bounds follow, amount, capacity, window, max_delay, after, block
local ORDER = '<HBBBBdI6' -- limit, action, role, ending, when to show the counter, cost, detail: what many checks share
local SHOWN = '<HdI6I6HI6I4I4I4' -- check, level, time, credit, calls, blocked until, fresh, the log's first and last byte
local CHECK, CHECK_SIZE = 'HHd', 12 -- key, order, operand
local MAKERS = {false, make_fixed_window, make_bucket, make_bucket, make_concurrency}
local TOKEN_BUCKET, LEAKY_BUCKET, CONCURRENCY = 3, 4, 5
local ENFORCED, QUOTA = 0, 1
local ENDS_CALL, ENDS_DENIED_CALL = 1, 2
local CREATED, IN_USE, ALWAYS = 16, 64, 2

local input = ARGV[1]
local limit_count, order_count, offset = unpack('<HH', input)
local algorithms, limits, orders = {sliding_window}, {}, {}
for index = 1, limit_count do
  local code, has_bounds, amount, capacity, window, max_delay, after, block, bounds
  code, has_bounds, amount, capacity, window, max_delay, after, block, offset = unpack(LIMIT, input, offset)
  if has_bounds == 1 then
    bounds = {unpack('<I6I6I6I6', input, offset)}
    offset = bounds[5]
  end
  algorithms[code] = algorithms[code] or MAKERS[code]()
  local entry, entry_size, cycle = entry_layout(window)
  limits[index] = {
    algorithm = algorithms[code], leaky = code == LEAKY_BUCKET, bounds = bounds, amount = amount, capacity = capacity,
    window = window, max_delay = max_delay, after = after, block = block,
    grain = ceil(window / 64), expiry_step = min(ceil(window / 4), 60000),
    entry = entry, entry_size = entry_size, cycle = cycle, patch = entry .. TRAILER,
    -- A counter is in use past a 64th of its limit. A bucket drains, so it goes by its running total.
    bucket = code == TOKEN_BUCKET or code == LEAKY_BUCKET, little = capacity / 64, ample = capacity * 63 / 64,
    log_step = code == CONCURRENCY and LEASE_SIZE or entry_size,
  }
end
for index = 1, order_count do
  local limit, action, role, ending, shows, cost, detail
  limit, action, role, ending, shows, cost, detail, offset = unpack(ORDER, input, offset)
  orders[index] = {
    limit = limits[limit], action = action, role = role, ending = ending, shows = shows, cost = cost, detail = detail,
  }
end
local check_count = (#input + 1 - offset) / CHECK_SIZE
-- Three numbers for each check. Its reading takes their place, and becomes the reply.
local numbers = {unpack('<' .. string.rep(CHECK, check_count), input, offset)}

local stored = redis.call('MGET', _G.unpack(KEYS))
local counters, limit_of, absent, damaged = {}, {}, {}, 0

local function load(key, limit)
  local raw = stored[key]
  local counter = raw and decode(raw, limit)
  if not counter then
    counter = new_tally(0, 0, '', 1, 0)
    if raw then
      damaged, changed[counter] = damaged + 1, true
    else
      absent[#absent + 1] = KEYS[key]
    end
  end
  limit.algorithm.advance(counter, limit)
  counters[key], limit_of[key] = counter, limit
  return counter
end

-- For each key that is worth remembering, its last check.
local shown_after = {}
local standings, waits, first = {}, {}, 1
local admitted, has_quota, quota_left = true, false, false
for check = 1, 3 * check_count, 3 do
  local key, order = numbers[check], orders[numbers[check + 1]]
  local standing, wait = assess(counters[key] or load(key, order.limit), order)
  standings[check - first], waits[check - first] = standing, wait
  if order.role == ENFORCED then
    admitted = admitted and standing == FITS
  elseif order.role == QUOTA then
    has_quota, quota_left = true, quota_left or standing == FITS
  end
  if order.ending >= ENDS_CALL then
    admitted = admitted and order.ending ~= ENDS_DENIED_CALL and (quota_left or not has_quota)
    for at = first, check, 3 do
      key, order = numbers[at], orders[numbers[at + 1]]
      local counter, limit = counters[key], order.limit
      local flags, remaining, reset, final_wait =
        settle(counter, order, numbers[at + 2], standings[at - first], waits[at - first], admitted)
      if not stored[key] and order.action <= RECORD and changed[counter] then
        stored[key], flags = true, flags + CREATED
      end
      local in_use = remaining < limit.ample
      if limit.bucket then in_use = counter.fresh > limit.little end
      if in_use or counter.marks or order.shows == ALWAYS then
        flags = flags + IN_USE
        if order.shows > 0 or remaining == 0 or counter.marks then shown_after[key] = at end
      end
      if shown_after[key] then shown_after[key] = at end
      numbers[at], numbers[at + 1], numbers[at + 2] = reset * 256 + flags, remaining, final_wait
    end
    first, admitted, has_quota, quota_left = check + 3, true, false, false
  end
end

-- MGET takes a key of another type for an absent one. SET will overwrite it.
if #absent > 0 then damaged = damaged + redis.call('EXISTS', _G.unpack(absent)) end

local reply = {pack('<' .. string.rep('d', 2 + 3 * check_count), now, damaged, _G.unpack(numbers, 1, 3 * check_count))}
for key = 1, #counters do
  if changed[counters[key]] then save(KEYS[key], counters[key], limit_of[key]) end
end
for key, check in pairs(shown_after) do
  local counter = counters[key]
  local marks = counter.marks
  reply[#reply + 1] = pack(
    SHOWN, (check - 1) / 3, counter.level, counter.time, marks and marks.credit or 0, marks and marks.calls or 0,
    marks and marks.blocked_until or 0, counter.fresh, counter.from, counter.to
  )
  -- Whole, since to cut or join strings here would cost more than to send them.
  reply[#reply + 1] = counter.raw
end
return reply
