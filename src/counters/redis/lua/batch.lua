-- Decides a batch of calls in order. wire.rs writes ARGV[1] and reads the reply.
-- Redis has no rollback, so nothing is written until everything is decided.

-- algorithm, whether bounds follow, the bytes of a stamp, amount, capacity, window, max_delay, after, block
local LIMIT = '<BBBddI6I6I4I6'
local ORDER = '<HBBBBdI6' -- limit, action, role, ending, when to show the counter, cost, detail: what many checks share
local SHOWN = '<HdI6I6HI6I4I4I4' -- check, level, time, credit, calls, blocked until, fresh, the log's first and last byte
local CHECK, CHECK_SIZE = 'HHd', 12 -- key, order, operand
local SLIDING_WINDOW, FIXED_WINDOW, TOKEN_BUCKET, LEAKY_BUCKET, CONCURRENCY = 1, 2, 3, 4, 5
local ENFORCED, QUOTA = 0, 1
local ENDS_CALL, ENDS_DENIED_CALL = 1, 2
local CREATED, IN_USE, ALWAYS = 16, 64, 2

local input = ARGV[1]
local limit_count, order_count, offset = unpack('<HH', input)
local limits, orders, algorithms = {}, {}, nil
for index = 1, limit_count do
  local code, has_bounds, width, amount, capacity, window, max_delay, after, block, bounds
  code, has_bounds, width, amount, capacity, window, max_delay, after, block, offset = unpack(LIMIT, input, offset)
  if has_bounds == 1 then
    bounds = {unpack('<I6I6I6I6', input, offset)}
    offset = bounds[5]
  end
  local algorithm = sliding_window
  if code ~= SLIDING_WINDOW then
    local make = code == FIXED_WINDOW and make_fixed_window or code == CONCURRENCY and make_concurrency or make_bucket
    algorithms = algorithms or {}
    algorithm = algorithms[make] or make()
    algorithms[make] = algorithm
  end
  local entry = '<I' .. string.char(48 + width) .. 'I4'
  -- Sixteen fields, which is as many as fit without doubling the table.
  limits[index] = {
    code = code, algorithm = algorithm, bounds = bounds, amount = amount, capacity = capacity,
    window = window, max_delay = max_delay, after = after, block = block,
    grain = (window + -window % 64) / 64, expiry_step = window < 240000 and (window + -window % 4) / 4 or 60000,
    entry = entry, entry_size = width + 4, cycle = 256 ^ width, patch = entry .. TRAILER,
    log_step = code == CONCURRENCY and LEASE_SIZE or width + 4,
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
local counters, limit_of, damaged = {}, {}, 0

-- For each key that is worth remembering, its last check.
local shown_after = {}
-- For each check of the present call: its order, standing and wait.
local assessed, first = {}, 1
local admitted, has_quota, quota_left = true, false, false
for check = 1, 3 * check_count, 3 do
  local key, order = numbers[check], orders[numbers[check + 1]]
  local counter, limit = counters[key], order.limit
  if not counter then
    local raw = stored[key]
    counter = raw and decode(raw, limit)
    if not counter then
      counter = new_tally(0, 0, '', 1, 0)
      if raw then damaged, changed[counter] = damaged + 1, true end
    end
    limit.algorithm.advance(counter, limit)
    counters[key], limit_of[key] = counter, limit
  end
  local standing, wait = assess(counter, order)
  local role, ending = order.role, order.ending
  if role == ENFORCED then
    admitted = admitted and standing == FITS
  elseif role == QUOTA then
    has_quota, quota_left = true, quota_left or standing == FITS
  end
  local place = check - first
  assessed[place + 1], assessed[place + 2], assessed[place + 3] = order, standing, wait
  if ending >= ENDS_CALL then
    admitted = admitted and ending ~= ENDS_DENIED_CALL and (quota_left or not has_quota)
    for at = first, check, 3 do
      key, place = numbers[at], at - first
      counter, order = counters[key], assessed[place + 1]
      limit = order.limit
      local flags, remaining, reset, final_wait =
        settle(counter, order, numbers[at + 2], assessed[place + 2], assessed[place + 3], admitted)
      if stored[key] == false and order.action <= RECORD and changed[counter] then
        stored[key], flags = nil, flags + CREATED
      end
      -- A counter is in use past a 64th of its limit. A bucket drains, so it goes by its running total.
      local code, capacity = limit.code, limit.capacity
      local used = (code == TOKEN_BUCKET or code == LEAKY_BUCKET) and counter.fresh or capacity - remaining
      if used > capacity / 64 or counter.marks or order.shows == ALWAYS then
        flags = flags + IN_USE
        if order.shows > 0 or remaining == 0 or counter.marks then shown_after[key] = at end
      end
      if shown_after[key] then shown_after[key] = at end
      numbers[at], numbers[at + 1], numbers[at + 2] = reset * 256 + flags, remaining, final_wait
    end
    first, admitted, has_quota, quota_left = check + 3, true, false, false
  end
end

local names = KEYS
for key = 1, #names do
  local counter = counters[key]
  -- MGET takes a key of another type for an absent one.
  if changed[counter] and save(names[key], counter, limit_of[key], not stored[key]) then damaged = damaged + 1 end
end
local reply = {pack('<dd' .. string.rep('ddd', check_count), now, damaged, _G.unpack(numbers, 1, 3 * check_count))}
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
