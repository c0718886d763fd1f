-- Reserves or settles for several budgets at once, by the rules of _core/tally.py.
--
-- KEYS: for each claim, its tally and its reservations. ARGV[1]: the request, as JSON.
-- A writer always states all that it has spent and holds, never a change. So a request that is repeated counts once,
-- and a Redis that lost its data is given it again.

local request = cjson.decode(ARGV[1])
local METERED, DIMENSIONS = 4, 7
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local want, granted = request.want, true

local function whole(number) return string.format('%.0f', number) end

local function pack(head, numbers)
  local words = { whole(head) }
  for i, number in ipairs(numbers) do words[i + 1] = whole(number) end
  return table.concat(words, ' ')
end

local function unpack_numbers(text)
  local numbers = {}
  for word in string.gmatch(text or '0 0 0 0 0 0 0 0', '%S+') do numbers[#numbers + 1] = tonumber(word) end
  return table.remove(numbers, 1), numbers
end

local function judge(claim)
  local crowded
  for n, limit in ipairs(claim.limits) do
    local d = limit.dimension + 1
    local used = claim.used[d]
    local passed = used > limit.max and (want[d] > 0 or not claim.wrapping_up)
    if passed or (want[d] > 0 and used + want[d] > limit.ceiling) then return { n, 'spent' } end
    local reserved = d <= METERED and claim.others[d] + claim.held[d] or 0
    if want[d] > 0 and used + reserved + want[d] > limit.ceiling then crowded = crowded or { n, 'reserved' } end
  end
  return crowded
end

for i, claim in ipairs(request.claims) do
  claim.tally, claim.reservations = KEYS[2 * i - 1], KEYS[2 * i]
  local sequence, before = unpack_numbers(redis.call('HGET', claim.tally, 'writer:' .. claim.writer) or nil)
  -- Its writer gave up waiting for this request and has sent a later one.
  if sequence > request.sequence then return {} end
  claim.used, claim.others = {}, { 0, 0, 0, 0 }
  for d, used in ipairs(redis.call('HMGET', claim.tally, unpack(request.dimensions))) do
    claim.used[d] = (tonumber(used) or 0) + claim.spent[d] - before[d]
  end
  local reservations = redis.call('HGETALL', claim.reservations)
  for r = 1, #reservations, 2 do
    local expires, held = unpack_numbers(reservations[r + 1])
    if expires <= now then
      redis.call('HDEL', claim.reservations, reservations[r])
    elseif reservations[r] ~= claim.writer then
      for d = 1, METERED do claim.others[d] = claim.others[d] + held[d] end
    end
  end
  claim.denial = claim.enforced and judge(claim) or nil
  granted = granted and not claim.denial
end

local replies = {}
for i, claim in ipairs(request.claims) do
  local holding = false
  for d = 1, DIMENSIONS do
    local amount = granted and want[d] or 0
    if d <= METERED then
      claim.held[d] = claim.held[d] + amount
      holding = holding or claim.held[d] > 0
    else
      claim.used[d], claim.spent[d] = claim.used[d] + amount, claim.spent[d] + amount
    end
    redis.call('HSET', claim.tally, request.dimensions[d], whole(claim.used[d]))
  end
  redis.call('HSET', claim.tally, 'writer:' .. claim.writer, pack(request.sequence, claim.spent))
  redis.call('EXPIRE', claim.tally, claim.ttl_s)
  if holding then
    redis.call('HSET', claim.reservations, claim.writer, pack(now + request.lease_ms, claim.held))
    redis.call('PEXPIRE', claim.reservations, request.lease_ms)
  else
    redis.call('HDEL', claim.reservations, claim.writer)
  end

  -- A state is stored with the request that announced it, so one whose reply was lost is announced by the next.
  local alerts = {}
  for _, state in ipairs(claim.announced) do redis.call('HSET', claim.tally, state, 'sent') end
  local function announce(state, n)
    local by = redis.call('HGET', claim.tally, state)
    if (not by or by == claim.writer) and not alerts[state] then
      redis.call('HSET', claim.tally, state, claim.writer)
      alerts[state] = n
    end
  end
  for n, limit in ipairs(claim.limits) do
    if claim.used[limit.dimension + 1] >= limit.warn then announce('warning', n) end
    if claim.used[limit.dimension + 1] > limit.max then announce('exhausted', n) end
  end
  if claim.denial and claim.denial[2] == 'spent' then announce('exhausted', claim.denial[1]) end

  local function standing(state) return alerts[state] or -redis.call('HEXISTS', claim.tally, state) end
  replies[i] = { claim.used, claim.others, claim.denial or {}, standing('warning'), standing('exhausted') }
end
return replies
