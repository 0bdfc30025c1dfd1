-- A log in a sorted set, where each entry's position is later than those before it. Deletes and
-- adds entries. Returns the log's length, and a page of the entries after the caller's position.
local log, after, page, kept = KEYS[1], tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local first_added = 5 + tonumber(ARGV[4])
for index = 5, first_added - 1 do
  redis.call('ZREMRANGEBYSCORE', log, ARGV[index], ARGV[index])
end

if first_added <= #ARGV then
  local time = redis.call('TIME')
  local now = time[1] * 1000000 + time[2]
  -- The clock may have stepped back.
  local ahead = redis.call('ZRANGEBYSCORE', log, now, '+inf', 'WITHSCORES')
  local position = math.max(now, after, tonumber(ahead[#ahead] or 0))
  redis.call('ZREMRANGEBYSCORE', log, '-inf', now - 1000 * kept)
  for index = first_added, #ARGV do
    position = position + 1
    redis.call('ZADD', log, 'NX', position, ARGV[index])
  end
  redis.call('PEXPIRE', log, kept)
end

local length = redis.call('ZCARD', log)
if length == 0 then return {0, {}} end
return {length, redis.call('ZRANGEBYSCORE', log, after + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, page)}
