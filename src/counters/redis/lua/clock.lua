-- Every script starts here. A time is passed only where a virtual clock stands in for Redis's.
local now = ARGV[2] and tonumber(ARGV[2])
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

