-- All that is not a reservation: operators' changes and listings, and the claims of claims.py.
--
-- ARGV[1]: the request, as JSON, whose `verb` names one of these functions. Each can be repeated, and returns JSON.

local request, verbs = cjson.decode(ARGV[1]), {}

-- KEYS: a counter and its overrides.
function verbs.change()
  local counter, key = KEYS[1], KEYS[2]
  if request.change == 'reset' then
    -- The writers' lines stay, so that what they have stated is not added again.
    for _, name in ipairs(request.dimensions) do redis.call('HSET', counter, name, 0) end
  end
  redis.call('HINCRBY', counter, 'changes', 1)
  redis.call('EXPIRE', counter, request.ttl_s)

  local stored, overrides, last = redis.call('HGETALL', key), request.overrides, 0
  for f = 1, #stored, 2 do
    if request.change ~= 'clear' then overrides[stored[f]] = overrides[stored[f]] or stored[f + 1] end
  end
  redis.call('HDEL', key, unpack(request.dimensions)) -- This removes the key, and its expiry with it.
  for name, override in pairs(overrides) do
    redis.call('HSET', key, name, override)
    last = math.max(last, tonumber(string.match(override, ' (.*)') or math.huge))
  end
  if last < math.huge then redis.call('EXPIRE', key, math.max(1, math.ceil(last - request.now) + request.grace_s)) end
  return true
end

function verbs.read()
  local found = {}
  for k, key in ipairs(KEYS) do found[k] = redis.call('HMGET', key, unpack(request.fields)) end
  return found
end

-- One page of this server's keys: the next cursor, then each key with its fields.
function verbs.scan()
  local page = redis.call('SCAN', request.cursor, 'MATCH', request.pattern, 'COUNT', request.count)
  local found = { page[1] }
  for _, key in ipairs(page[2]) do
    local fields = redis.pcall('HMGET', key, unpack(request.fields)) -- Its slot may be moving to another server.
    if not fields.err then found[#found + 1] = { key, fields } end
  end
  return found
end

-- Sets a part of the one key unless it is set, and returns the hash.
function verbs.claim()
  if not redis.call('HGET', KEYS[1], request.part) then redis.call('HSET', KEYS[1], request.part, request.value) end
  redis.call('EXPIRE', KEYS[1], request.ttl_s)
  return redis.call('HGETALL', KEYS[1])
end

return cjson.encode(verbs[request.verb]())
