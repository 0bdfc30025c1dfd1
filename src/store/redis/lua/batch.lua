-- Decides a batch of calls in order. wire.rs writes ARGV[1] and reads the reply.
-- Redis has no rollback, so nothing is written until everything is decided.

local LIMIT = '<BBI4I4I6I6I4I6' -- algorithm, months, amount, capacity, window, patience, after, block
local CHECK = '<HHBBBI6I6' -- key, limit, action, role, last of its call, cost, operand
local READING = '<BI4I6I6' -- flags, remaining, reset, wait
local ALGORITHMS = {sliding_window, fixed_window, bucket, bucket, concurrency}
local LEAKY_BUCKET = 4
local ENFORCED, QUOTA = 0, 1
local CREATED = 16

local input = ARGV[1]
local limit_count, offset = unpack('<H', input)
local limits = {}
for index = 1, limit_count do
  local code, months, amount, capacity, window, patience, after, block
  code, months, amount, capacity, window, patience, after, block, offset = unpack(LIMIT, input, offset)
  local limit = {
    algorithm = ALGORITHMS[code], leaky = code == LEAKY_BUCKET, months = months, amount = amount,
    capacity = capacity, window = window, grain = ceil(window / 64), patience = patience, after = after, block = block,
  }
  lay_out_entries(limit)
  limit.log_step = limit.algorithm == concurrency and LEASE_SIZE or limit.entry_size
  limits[index] = limit
end

local stored = redis.call('MGET', _G.unpack(KEYS))
local counters, limit_of, absent, damaged = {}, {}, {}, 0

local function load(key, limit)
  local raw = stored[key]
  local counter = raw and decode(raw, limit)
  if not counter then
    counter = new_tally(0, 0, '', 1)
    if raw then
      damaged, counter.changed = damaged + 1, true
    else
      absent[#absent + 1] = KEYS[key]
    end
  end
  limit.algorithm.advance(counter, limit)
  counters[key], limit_of[key] = counter, limit
  return counter
end

local reply, replies = {''}, 1

local function conclude(key, limit, action, cost, operand, standing, wait, admitted)
  local counter = counters[key]
  local flags, remaining, reset, final_wait = settle(counter, limit, action, cost, operand, standing, wait, admitted)
  if not stored[key] and action <= WATCH and counter.changed then
    stored[key], flags = true, flags + CREATED
  end
  replies = replies + 1
  reply[replies] = pack(READING, flags, remaining, reset, final_wait)
end

-- The checks of the call in hand that wait for its last one, seven values each.
local waiting, used = {}, 0
local admitted, has_quota, quota_left = true, false, false
while offset <= #input do
  local key, limit, action, role, last, cost, operand
  key, limit, action, role, last, cost, operand, offset = unpack(CHECK, input, offset)
  limit = limits[limit]
  local standing, wait = assess(counters[key] or load(key, limit), limit, action, cost)
  if role == ENFORCED then
    admitted = admitted and standing == FITS
  elseif role == QUOTA then
    has_quota, quota_left = true, quota_left or standing == FITS
  end
  if last == 0 then
    waiting[used + 1], waiting[used + 2], waiting[used + 3], waiting[used + 4] = key, limit, action, cost
    waiting[used + 5], waiting[used + 6], waiting[used + 7] = operand, standing, wait
    used = used + 7
  else
    admitted = admitted and (quota_left or not has_quota)
    for at = 1, used, 7 do
      conclude(waiting[at], waiting[at + 1], waiting[at + 2], waiting[at + 3], waiting[at + 4], waiting[at + 5],
        waiting[at + 6], admitted)
    end
    conclude(key, limit, action, cost, operand, standing, wait, admitted)
    used, admitted, has_quota, quota_left = 0, true, false, false
  end
end

-- MGET takes a key of another type for an absent one. SET will overwrite it.
if #absent > 0 then damaged = damaged + redis.call('EXISTS', _G.unpack(absent)) end

-- Redis is slow to turn a number into an argument, and most keys of a batch share their expiry.
local expiry_text = {}
for key, counter in ipairs(counters) do
  if counter.changed then
    local value, expiry = encode(counter, limit_of[key])
    if expiry <= now then expiry = now + 1 end
    expiry_text[expiry] = expiry_text[expiry] or string.format('%d', expiry)
    redis.call('SET', KEYS[key], value, 'PXAT', expiry_text[expiry])
  end
end

reply[1] = pack('<I6I4', now, damaged)
return concat(reply)
