-- All that is not a reservation: operators' changes, reading and renaming, and the claims of claims.py.
--
-- ARGV[1]: the request, as JSON, whose `verb` names one of these functions. Each can be repeated, and returns JSON.

-- While a slot moves, only one key can be declared, and all of them follow the request.
local KEYS = ARGV[2] and { unpack(ARGV, 2) } or KEYS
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
  local now = math.min(request.now, tonumber(redis.call('TIME')[1])) -- A clock that is ahead must not cut them short.
  if last < math.huge then redis.call('EXPIRE', key, math.max(1, math.ceil(last - now) + request.grace_s)) end
  return true
end

function verbs.read()
  local found = {}
  for k, key in ipairs(KEYS) do found[k] = redis.call('HMGET', key, unpack(request.fields)) end
  return found
end

-- The three steps that move a hash to another name. Each has one key.
function verbs.export()
  local stored, fields = redis.call('HGETALL', KEYS[1]), {}
  for f = 1, #stored, 2 do fields[stored[f]] = stored[f + 1] end
  return fields
end

function verbs.import()
  if next(verbs.export()) then return false end
  for name, value in pairs(request.fields) do redis.call('HSET', KEYS[1], name, value) end
  if request.ttl_s then redis.call('EXPIRE', KEYS[1], request.ttl_s) end
  return true
end

function verbs.remove()
  for name in pairs(verbs.export()) do redis.call('HDEL', KEYS[1], name) end
  return true
end

-- Sets a part of the one key unless it is set, and returns the hash.
function verbs.claim()
  if not redis.call('HGET', KEYS[1], request.part) then redis.call('HSET', KEYS[1], request.part, request.value) end
  redis.call('EXPIRE', KEYS[1], request.ttl_s)
  return redis.call('HGETALL', KEYS[1])
end

return cjson.encode(verbs[request.verb]())
