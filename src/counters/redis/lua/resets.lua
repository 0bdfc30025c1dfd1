-- The log of counters that were reset: each has a stamp that only grows, and its key. Adds the
-- keys that follow the caller's stamp in ARGV[1], and returns the entries later than that stamp.
local SIZE, MOST, KEPT = 22, 1024, 3600000
local log = redis.call('MGET', KEYS[1])[1] or ''
if #log % SIZE ~= 0 then log = '' end
local function stamp(offset) return (struct.unpack('<I6', log, offset)) end

for offset = 7, #ARGV[1], 16 do
  local next = math.max(now, #log > 0 and stamp(#log - SIZE + 1) + 1 or 0)
  log = string.sub(log, -SIZE * (MOST - 1)) .. struct.pack('<I6', next) .. string.sub(ARGV[1], offset, offset + 15)
  redis.call('SET', KEYS[1], log, 'PX', KEPT)
end

local seen, from = struct.unpack('<I6', ARGV[1]), #log + 1
-- A log that ends before the caller's stamp is another log.
if #log > 0 and stamp(from - SIZE) < seen then return log end
while from > 1 and stamp(from - SIZE) > seen do from = from - SIZE end
return string.sub(log, from)
