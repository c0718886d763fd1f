-- Records who charges a background response or a batch: see claims.py.
--
-- KEYS: a hash for each id. ARGV[1]: the request, as JSON. With a value, it sets that part of the one key unless it is
-- set, and returns the hash. Without, it returns for each key whether it has the part. Either can be repeated.

local request = cjson.decode(ARGV[1])
if request.value then
  redis.call('HSETNX', KEYS[1], request.part, request.value)
  redis.call('EXPIRE', KEYS[1], request.ttl_s)
  return redis.call('HGETALL', KEYS[1])
end
local found = {}
for i, key in ipairs(KEYS) do found[i] = redis.call('HEXISTS', key, request.part) end
return found
