-- Does all the work in Redis that is not a reservation: operators' changes, reading, moving a hash to a new key, the
-- claims of claims.py, and the documents of documents.py.
--
-- ARGV[1] is the request, as JSON. Its `verb` names one of the functions below, whose result is returned as JSON. Each
-- of them is safe to repeat.

-- While a slot moves, only one key can be declared, and all the keys follow the request in ARGV.
local KEYS = KEYS
if ARGV[2] then
  KEYS = { unpack(ARGV, 2) }
end

local request = cjson.decode(ARGV[1])
local verbs = {}

-- Return a hash as a table of its fields.
local function read_hash(key)
  local flat = redis.call('HGETALL', key)
  local fields = {}
  for index = 1, #flat, 2 do
    fields[flat[index]] = flat[index + 1]
  end
  return fields
end

-- Apply an operator's change. KEYS are a counter and its account's overrides.
function verbs.change()
  local counter_key = KEYS[1]
  local overrides_key = KEYS[2]

  if request.change == 'reset' then
    -- The writers' subtotals stay, so that what they have already sent is not added again.
    for _, dimension in ipairs(request.dimensions) do
      redis.call('HSET', counter_key, dimension, 0)
    end
  end
  redis.call('HINCRBY', counter_key, 'changes', 1)
  redis.call('EXPIRE', counter_key, request.ttl_s)

  local stored = read_hash(overrides_key)
  local overrides = request.overrides
  if request.change ~= 'clear' then
    for dimension, override in pairs(stored) do
      if not overrides[dimension] then
        overrides[dimension] = override
      end
    end
  end

  -- Deleting every field removes the key, and its expiry with it.
  redis.call('HDEL', overrides_key, unpack(request.dimensions))
  local last_end = 0
  for dimension, override in pairs(overrides) do
    redis.call('HSET', overrides_key, dimension, override)
    -- An override is its limit, and then its end if it has one.
    local end_text = string.match(override, ' (.*)')
    last_end = math.max(last_end, tonumber(end_text or math.huge))
  end

  -- An operator's clock that is ahead must not cut the overrides short.
  local server_now = tonumber(redis.call('TIME')[1])
  local now = math.min(request.now, server_now)
  if last_end < math.huge then
    local ttl_s = math.ceil(last_end - now) + request.grace_s
    redis.call('EXPIRE', overrides_key, math.max(1, ttl_s))
  end
  return true
end

-- Return the values of the request's `fields` in each of KEYS.
function verbs.read()
  local values = {}
  for index, key in ipairs(KEYS) do
    values[index] = redis.call('HMGET', key, unpack(request.fields))
  end
  return values
end

-- The next three functions are the steps that move a hash to a new key. Each has one key.

function verbs.export()
  return read_hash(KEYS[1])
end

-- Write the request's `fields`, unless the hash exists, and return whether they were written.
function verbs.import()
  local exists = next(read_hash(KEYS[1])) ~= nil
  if exists then
    return false
  end

  for name, value in pairs(request.fields) do
    redis.call('HSET', KEYS[1], name, value)
  end
  if request.ttl_s then
    redis.call('EXPIRE', KEYS[1], request.ttl_s)
  end
  return true
end

function verbs.remove()
  for name in pairs(read_hash(KEYS[1])) do
    redis.call('HDEL', KEYS[1], name)
  end
  return true
end

-- Set one part of an id's claims unless it is already set, and return all the parts and values in one flat list.
function verbs.claim()
  local key = KEYS[1]
  if not redis.call('HGET', key, request.part) then
    redis.call('HSET', key, request.part, request.value)
  end
  redis.call('EXPIRE', key, request.ttl_s)
  return redis.call('HGETALL', key)
end

-- Each document has a field of this name, so that no further command is needed to ask whether it exists.
local EXISTS = ''

-- Carry out a `DocumentRequest`. Return the wanted fields, or false if there is no such document.
function verbs.document()
  local key = KEYS[1]
  if request.creates then
    redis.call('HSET', key, EXISTS, 1)
  elseif not redis.call('HGET', key, EXISTS) then
    return false
  end

  for name, value in pairs(request.fields) do
    redis.call('HSET', key, name, value)
  end

  local fields = {}
  if request.wanted == cjson.null then
    fields = read_hash(key)
    fields[EXISTS] = nil
  else
    for _, name in ipairs(request.wanted) do
      fields[name] = redis.call('HGET', key, name) or nil
    end
  end

  if request.ttl_s ~= cjson.null then
    redis.call('EXPIRE', key, request.ttl_s)  -- 0 removes the key.
  end
  return fields
end

local verb = verbs[request.verb]
return cjson.encode(verb())
