-- Returns the secret that replicas share. Where there is none, the caller's becomes it.
local KEPT = 30 * 86400000
local secret = redis.call('MGET', KEYS[1])[1]
if secret and #secret == #ARGV[1] then return secret end
redis.call('SET', KEYS[1], ARGV[1], 'PX', KEPT)
return ARGV[1]
