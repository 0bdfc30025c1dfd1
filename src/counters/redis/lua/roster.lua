-- Keeps a replica on a roster for a time. Returns how many are on it, and whether this one was not.
local stay, replica = struct.unpack('<I4', ARGV[1]), string.sub(ARGV[1], 5)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
-- Entries from before the clock stepped back.
redis.call('ZREMRANGEBYSCORE', KEYS[1], now + 60000, '+inf')
local was_absent = redis.call('ZADD', KEYS[1], now + stay, replica)
if stay == 0 then redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now) end
redis.call('PEXPIRE', KEYS[1], 60000)
return {redis.call('ZCARD', KEYS[1]), was_absent}
