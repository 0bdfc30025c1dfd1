-- A log in a sorted set, where each entry's position is later than those before it. Deletes and
-- adds entries. Returns the log's length, and a page of the entries after the caller's position.
local log, input = KEYS[1], ARGV[1]
local after, furthest, kept, page, deletions, offset = struct.unpack('<dddHH', input)
for _ = 1, deletions do
  local position
  position, offset = struct.unpack('<d', input, offset)
  redis.call('ZREMRANGEBYSCORE', log, position, position)
end

if offset <= #input then
  -- A thousand for each millisecond. The clock may have stepped back.
  local ahead = redis.call('ZRANGEBYSCORE', log, 1000 * now, '+inf', 'WITHSCORES')
  local position, entry = math.max(1000 * now, furthest, tonumber(ahead[#ahead] or 0)), nil
  redis.call('ZREMRANGEBYSCORE', log, '-inf', 1000 * (now - kept))
  while offset <= #input do
    entry, offset = struct.unpack('<I4c0', input, offset)
    position = position + 1
    redis.call('ZADD', log, 'NX', position, entry)
  end
  redis.call('PEXPIRE', log, kept)
end

local length = redis.call('ZCARD', log)
if length == 0 then return {0, {}} end
return {length, redis.call('ZRANGEBYSCORE', log, after + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, page)}
