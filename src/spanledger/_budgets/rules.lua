-- Reserves or settles for several budgets at once, by the rules of rules.py.
--
-- KEYS: for each line of the reservation, its counter and its reservations. ARGV[1]: the request, as JSON.
-- A writer always states all that it has spent and holds, never a change. So a request that is repeated counts once,
-- and a Redis that lost its data is given it again.

local request = cjson.decode(ARGV[1])
local COST, TOKENS, METERED, DIMENSIONS = 1, 2, 4, 7
local INDEX = {}
for d, name in ipairs(request.dimensions or {}) do INDEX[name] = d end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local requested, granted = request.requested, true

local function whole(number) return string.format('%.0f', number) end

local function pack(head, numbers)
  local words = { head }
  for i, number in ipairs(numbers) do words[i + 1] = whole(number) end
  return table.concat(words, ' ')
end

local function numbers_in(text)
  local numbers = {}
  for word in string.gmatch(text, '%S+') do numbers[#numbers + 1] = tonumber(word) end
  return numbers
end

-- The sequence number of the writer's latest request, and how much of its spend the total already holds.
local function counted(line)
  local entry = redis.call('HGET', line.counter, 'writer:' .. line.writer)
  if entry then
    local numbers = numbers_in(entry)
    return numbers[2], { unpack(numbers, 3) }
  end
  return 0, line.acknowledged_at < line.forgotten and line.acknowledged or { 0, 0, 0, 0, 0, 0, 0 }
end

-- Workers come and go, and a counter with no window would keep an entry for each for ever.
local function forget_quiet_writers(line)
  local before = now - request.forget_ms
  if before - line.forgotten < request.forget_ms then return end
  local fields = redis.call('HGETALL', line.counter)
  for f = 1, #fields, 2 do
    if string.find(fields[f], '^writer:') and numbers_in(fields[f + 1])[1] < before then
      redis.call('HDEL', line.counter, fields[f])
    end
  end
  redis.call('HSET', line.counter, 'forgotten', whole(before))
end

local function reserved_elsewhere(line)
  local others, reservations = { 0, 0, 0, 0 }, redis.call('HGETALL', line.reservations)
  for r = 1, #reservations, 2 do
    local lease = numbers_in(reservations[r + 1])
    if lease[1] <= now then
      redis.call('HDEL', line.reservations, reservations[r])
    elseif reservations[r] ~= line.writer then
      for d = 1, METERED do others[d] = others[d] + lease[d + 1] end
    end
  end
  return others
end

local function judge(line)
  local blocked
  for n, limit in ipairs(line.limits) do
    local d = INDEX[limit.dimension]
    local used, wanted = line.used[d], requested[d]
    local free = d == COST and requested[COST] == 0 and requested[TOKENS] > 0
    local passed = used > limit.max and (wanted > 0 or not line.wrapping_up) and not free
    if passed or (wanted > 0 and used + wanted > limit.ceiling) then return { n, 'spent' } end
    local reserved = d <= METERED and line.elsewhere[d] + line.reserved[d] or 0
    if wanted > 0 and used + reserved + wanted > limit.ceiling then blocked = blocked or { n, 'reserved' } end
  end
  return blocked
end

local function write(line)
  local holding = false
  for d = 1, DIMENSIONS do
    local amount = granted and requested[d] or 0
    if d <= METERED then
      line.reserved[d] = line.reserved[d] + amount
      holding = holding or line.reserved[d] > 0
    else
      line.used[d], line.spent[d] = line.used[d] + amount, line.spent[d] + amount
    end
    -- An increment, because two writers of one process can name the same counter in one request.
    local change = line.spent[d] - line.counted[d]
    if change ~= 0 then redis.call('HINCRBY', line.counter, request.dimensions[d], whole(change)) end
  end
  local entry = pack(whole(now) .. ' ' .. whole(request.sequence), line.spent)
  redis.call('HSET', line.counter, 'writer:' .. line.writer, entry)
  redis.call('EXPIRE', line.counter, line.ttl_s)
  if holding then
    redis.call('HSET', line.reservations, line.writer, pack(whole(now + request.lease_ms), line.reserved))
    redis.call('PEXPIRE', line.reservations, request.lease_ms)
  else
    redis.call('HDEL', line.reservations, line.writer)
  end
end

-- A state is stored with the writer that is to alert of it, so one whose reply was lost is told to that writer again.
local function standing(line, state, due)
  local by = redis.call('HGET', line.counter, state)
  if by and by ~= line.writer then return -1 end
  if due then redis.call('HSET', line.counter, state, line.writer) end
  return due or 0
end

local function review(line)
  for _, state in ipairs(line.alerted) do redis.call('HSET', line.counter, state, 'sent') end
  local warning, exhausted
  for n, limit in ipairs(line.limits) do
    if line.used[INDEX[limit.dimension]] >= limit.warn then warning = warning or n end
    if line.used[INDEX[limit.dimension]] > limit.max then exhausted = exhausted or n end
  end
  if line.denial and line.denial[2] == 'spent' then exhausted = exhausted or line.denial[1] end
  return standing(line, 'warning', warning), standing(line, 'exhausted', exhausted)
end

for i, line in ipairs(request.lines) do
  line.counter, line.reservations = KEYS[2 * i - 1], KEYS[2 * i]
  line.forgotten = tonumber(redis.call('HGET', line.counter, 'forgotten')) or 0
  local sequence
  sequence, line.counted = counted(line)
  -- Its writer gave up waiting for this request and has sent a later one.
  if sequence > request.sequence then return {} end
  line.used, line.elsewhere = {}, reserved_elsewhere(line)
  for d, used in ipairs(redis.call('HMGET', line.counter, unpack(request.dimensions))) do
    line.used[d] = (tonumber(used) or 0) + line.spent[d] - line.counted[d]
  end
  line.denial = line.enforced and judge(line) or nil
  granted = granted and not line.denial
end

local replies = {}
for i, line in ipairs(request.lines) do
  write(line)
  forget_quiet_writers(line)
  replies[i] = { line.denial or {}, line.used, line.elsewhere, line.spent, now, review(line) }
end
return replies
