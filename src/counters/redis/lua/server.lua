-- The server's time, its run id, how many keys it has evicted, and its policy for that. An ACL may forbid INFO.
local function info(section, field)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and string.match(text, '\n' .. field .. ':([%w-]+)') or ''
end
return {now, info('server', 'run_id'), tonumber(info('stats', 'evicted_keys')) or 0, info('memory', 'maxmemory_policy')}
