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
local function counted(claim)
  local line = redis.call('HGET', claim.tally, 'writer:' .. claim.writer)
  if line then
    local numbers = numbers_in(line)
    return numbers[2], { unpack(numbers, 3) }
  end
  return 0, claim.heard_at < claim.forgotten and claim.heard or { 0, 0, 0, 0, 0, 0, 0 }
end

-- Workers come and go, and a tally with no window would keep a line for each for ever.
local function forget_quiet_writers(claim)
  local before = now - request.forget_ms
  if before - claim.forgotten < request.forget_ms then return end
  local fields = redis.call('HGETALL', claim.tally)
  for f = 1, #fields, 2 do
    if string.find(fields[f], '^writer:') and numbers_in(fields[f + 1])[1] < before then
      redis.call('HDEL', claim.tally, fields[f])
    end
  end
  redis.call('HSET', claim.tally, 'forgotten', whole(before))
end

local function held_by_others(claim)
  local others, reservations = { 0, 0, 0, 0 }, redis.call('HGETALL', claim.reservations)
  for r = 1, #reservations, 2 do
    local lease = numbers_in(reservations[r + 1])
    if lease[1] <= now then
      redis.call('HDEL', claim.reservations, reservations[r])
    elseif reservations[r] ~= claim.writer then
      for d = 1, METERED do others[d] = others[d] + lease[d + 1] end
    end
  end
  return others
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

local function write(claim)
  local holding = false
  for d = 1, DIMENSIONS do
    local amount = granted and want[d] or 0
    if d <= METERED then
      claim.held[d] = claim.held[d] + amount
      holding = holding or claim.held[d] > 0
    else
      claim.used[d], claim.spent[d] = claim.used[d] + amount, claim.spent[d] + amount
    end
    -- An increment, because two writers of one process can name the same tally in one request.
    local change = claim.spent[d] - claim.counted[d]
    if change ~= 0 then redis.call('HINCRBY', claim.tally, request.dimensions[d], whole(change)) end
  end
  local line = pack(whole(now) .. ' ' .. whole(request.sequence), claim.spent)
  redis.call('HSET', claim.tally, 'writer:' .. claim.writer, line)
  redis.call('EXPIRE', claim.tally, claim.ttl_s)
  if holding then
    redis.call('HSET', claim.reservations, claim.writer, pack(whole(now + request.lease_ms), claim.held))
    redis.call('PEXPIRE', claim.reservations, request.lease_ms)
  else
    redis.call('HDEL', claim.reservations, claim.writer)
  end
end

-- A state is stored with the writer that is to announce it, so one whose reply was lost is told to that writer again.
local function standing(claim, state, due)
  local by = redis.call('HGET', claim.tally, state)
  if by and by ~= claim.writer then return -1 end
  if due then redis.call('HSET', claim.tally, state, claim.writer) end
  return due or 0
end

local function review(claim)
  for _, state in ipairs(claim.announced) do redis.call('HSET', claim.tally, state, 'sent') end
  local warning, exhausted
  for n, limit in ipairs(claim.limits) do
    if claim.used[limit.dimension + 1] >= limit.warn then warning = warning or n end
    if claim.used[limit.dimension + 1] > limit.max then exhausted = exhausted or n end
  end
  if claim.denial and claim.denial[2] == 'spent' then exhausted = exhausted or claim.denial[1] end
  return standing(claim, 'warning', warning), standing(claim, 'exhausted', exhausted)
end

for i, claim in ipairs(request.claims) do
  claim.tally, claim.reservations = KEYS[2 * i - 1], KEYS[2 * i]
  claim.forgotten = tonumber(redis.call('HGET', claim.tally, 'forgotten')) or 0
  local sequence
  sequence, claim.counted = counted(claim)
  -- Its writer gave up waiting for this request and has sent a later one.
  if sequence > request.sequence then return {} end
  claim.used, claim.others = {}, held_by_others(claim)
  for d, used in ipairs(redis.call('HMGET', claim.tally, unpack(request.dimensions))) do
    claim.used[d] = (tonumber(used) or 0) + claim.spent[d] - claim.counted[d]
  end
  claim.denial = claim.enforced and judge(claim) or nil
  granted = granted and not claim.denial
end

local replies = {}
for i, claim in ipairs(request.claims) do
  write(claim)
  forget_quiet_writers(claim)
  replies[i] = { claim.denial or {}, claim.used, claim.others, claim.spent, now, review(claim) }
end
return replies
