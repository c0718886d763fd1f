-- Takes in what a worker states of some counters, then answers its asks in order, by the rules of rules.py.
-- backend.py describes the request and the answer, and redis_backend.py their layout as JSON.
--
-- KEYS: for each statement, the counter, its reservations and its overrides. ARGV[1]: the request.
-- A writer always states all that it has spent and holds, never a change. So a request that is repeated counts once,
-- and a Redis that lost its data is given it again. Workers of the first release use the same totals and lines.

-- While a slot moves, only one key can be declared, and all of them follow the request.
local KEYS = ARGV[2] and { unpack(ARGV, 2) } or KEYS
local sequence, worker_now, lease_ms, forget_ms, budgets, statements, asks = unpack(cjson.decode(ARGV[1]))
local NAMES = { 'cost_usd', 'tokens', 'input_tokens', 'output_tokens', 'model_calls', 'tool_calls', 'tool_rounds' }
local COST, TOKENS, METERED, MODEL_CALLS, DIMENSIONS = 1, 2, 4, 5, 7
local STALLED = ':stalled'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local format = string.format

local function zeros() return { 0, 0, 0, 0, 0, 0, 0 } end

local function words(amounts) return format('%d %d %d %d %d %d %d', unpack(amounts)) end

local function numbers_in(text)
  local numbers = {}
  for word in string.gmatch(text, '%S+') do numbers[#numbers + 1] = tonumber(word) end
  return numbers
end

local function add_lease(sum, lease)
  for d = 2, #lease do sum[d - 1] = sum[d - 1] + lease[d] end
end

-- Sums what other writers have reserved, and the part of it that is stalled.
local function read_leases(counter)
  local leases = redis.call('HGETALL', counter.reservations)
  for r = 1, #leases, 2 do
    local holder = leases[r]
    if holder == counter.writer or holder == counter.writer .. STALLED then
      counter.held[holder] = true
    else
      local lease = numbers_in(leases[r + 1])
      if lease[1] <= now then
        redis.call('HDEL', counter.reservations, holder)
      else
        add_lease(counter.elsewhere, lease)
        if string.sub(holder, -#STALLED) == STALLED then add_lease(counter.stalled_elsewhere, lease) end
      end
    end
  end
end

local function save_lease(counter, holder, amounts)
  if math.max(unpack(amounts)) > 0 then
    redis.call('HSET', counter.reservations, holder, format('%d %s', now + lease_ms, words(amounts)))
    redis.call('PEXPIRE', counter.reservations, lease_ms)
  elseif counter.held[holder] then
    redis.call('HDEL', counter.reservations, holder)
  end
end

-- By dimension, each as its limit and its end. Nil if there is none.
local function overrides_in(key)
  local fields, found = redis.call('HGETALL', key), nil
  for f = 1, #fields, 2 do
    local override = numbers_in(fields[f + 1])
    if not override[2] or worker_now < override[2] then
      found = found or {}
      found[fields[f]] = override
    end
  end
  return found
end

local totals = {} -- by key, because two writers of one process can name the same counter

-- Nil if its writer gave up waiting for this request, and has sent a later one.
local function load(number, statement)
  local writer, spent, reserved, stalled, acknowledged, acknowledged_at, ttl_s, alerted = unpack(statement)
  local key = KEYS[3 * number - 2]
  local stored = redis.call('HMGET', key, 'writer:' .. writer, 'forgotten', 'changes', 'terms', unpack(NAMES))
  local forgotten = tonumber(stored[2]) or 0
  local counted, skip = acknowledged_at < forgotten and acknowledged or zeros(), 0 -- what the totals hold of `spent`
  if stored[1] then
    counted, skip = numbers_in(stored[1]), 2
    if counted[2] > sequence then return nil end
  end
  local before = zeros()
  for d = 1, DIMENSIONS do before[d] = tonumber(stored[d + 4]) or 0 end
  local used = totals[key] or { unpack(before) }
  for d = 1, DIMENSIONS do
    local amount = used[d] + (spent[d] - counted[d + skip]) -- in this order, it stays below 2^53
    used[d] = amount > 0 and amount or 0
  end
  totals[key] = used
  local counter = {
    key = key, reservations = KEYS[3 * number - 1], overrides = overrides_in(KEYS[3 * number]), writer = writer,
    spent = spent, reserved = reserved, used = used, ttl_s = ttl_s, forgotten = forgotten,
    changes = tonumber(stored[3]) or 0, alerted = {}, stored = before, stored_terms = stored[4],
    stalled = stalled, held = {}, elsewhere = zeros(), stalled_elsewhere = zeros(),
  }
  read_leases(counter)
  for _, mark in ipairs(alerted) do counter.alerted[mark] = 'sent' end
  return counter
end

local function part(whole, share) return math.ceil(tonumber(format('%.6f', whole * share))) end

-- Each is its dimension, its maximum, where it warns, and its maximum less what is kept back.
local function limits_for(counter, budget)
  local own, warn_at, keep_back = unpack(budget)
  if not counter.overrides then return own end
  local by_dimension, limits = {}, {}
  for _, limit in ipairs(own) do by_dimension[limit[1]] = limit end
  for d = 1, DIMENSIONS do
    local limit, override = by_dimension[d], counter.overrides[NAMES[d]]
    if override then
      local most = override[1]
      limit = { d, most, math.max(1, part(most, warn_at)), most - (d > MODEL_CALLS and 0 or part(most, keep_back)) }
    end
    limits[#limits + 1] = limit
  end
  return limits
end

local function revision_of(counter, limits)
  local parts = {}
  for n, limit in ipairs(limits) do parts[n] = format('%s=%d', NAMES[limit[1]], limit[2]) end
  return format('%d:%s', counter.changes, table.concat(parts, ','))
end

-- The cause of a denial, and its dimension.
local function judge(counter, limits, expected, least, wrapping_up, refused_under)
  if refused_under and refused_under == revision_of(counter, limits) then return 'earlier', limits[1][1] end
  local blocked
  for _, limit in ipairs(limits) do
    local d, most = limit[1], limit[2]
    local used, wanted, ceiling = counter.used[d], least[d], wrapping_up and most or limit[4]
    local free = d == COST and least[COST] == 0 and least[TOKENS] > 0
    local passed = used > most and (wanted > 0 or not wrapping_up) and not free
    if passed or (wanted > 0 and used + wanted > ceiling) then return 'spent', d end
    local reserved = counter.elsewhere[d] + counter.reserved[d]
    if wanted > 0 and reserved > 0 and used + reserved + expected[d] > ceiling then blocked = blocked or d end
  end
  return blocked and 'reserved', blocked
end

local function take(counter, amounts, tentative)
  for d = 1, DIMENSIONS do
    if tentative or d <= METERED then
      counter.reserved[d] = counter.reserved[d] + amounts[d]
    else
      counter.used[d], counter.spent[d] = counter.used[d] + amounts[d], counter.spent[d] + amounts[d]
    end
  end
end

-- The first release keeps an alert under its bare state, with no revision. That field serves the first limits to alert.
local function field_of(counter, mark)
  local state, revision = string.match(mark, '^(%a+):(0:.*)')
  if not state or counter.overrides then return mark end
  local first = redis.call('HGET', counter.key, 'first_revision')
  if not first then redis.call('HSET', counter.key, 'first_revision', revision) end
  return (first or revision) == revision and state or mark
end

local findings = {}

local function find(a, l, what, d, counter)
  local dimension, used = d and format('"%s"', NAMES[d]) or 'null', d and counter.used[d] or 0
  findings[#findings + 1] = format('[%d,%d,"%s",%s,%d]', a - 1, l - 1, what, dimension, used)
end

-- An alert is stored with the writer that is to raise it, so one whose reply was lost is told to that writer again.
local function alert(a, l, counter, limits, state, d)
  local mark = state .. ':' .. revision_of(counter, limits)
  if counter.alerted[mark] then return end
  local by = redis.call('HGET', counter.key, field_of(counter, mark)) or counter.writer
  counter.alerted[mark] = by
  find(a, l, state, by == counter.writer and d or nil, counter)
end

local function review(a, l, counter, limits, refusing)
  local warning, passed
  for _, limit in ipairs(limits) do
    local used = counter.used[limit[1]]
    if used >= limit[3] then warning = warning or limit[1] end
    if used > limit[2] then passed = passed or limit[1] end
  end
  if refusing then counter.refused = NAMES[refusing] .. ':' .. revision_of(counter, limits) end
  if warning then alert(a, l, counter, limits, 'warning', warning) end
  if passed or refusing then alert(a, l, counter, limits, 'exhausted', passed or refusing) end
end

-- Workers come and go, and a counter with no window would keep a line for each for ever.
local function forget_quiet_writers(counter)
  local before = now - forget_ms
  if before - counter.forgotten < forget_ms then return end
  local fields = redis.call('HGETALL', counter.key)
  for f = 1, #fields, 2 do
    if string.find(fields[f], '^writer:') and numbers_in(fields[f + 1])[1] < before then
      redis.call('HDEL', counter.key, fields[f])
    end
  end
  redis.call('HSET', counter.key, 'forgotten', format('%d', before))
end

local function save(counter)
  local fields = { 'writer:' .. counter.writer, format('%d %d %s', now, sequence, words(counter.spent)) }
  local function put(name, value) fields[#fields + 1] = name; fields[#fields + 1] = value end
  for d = 1, DIMENSIONS do
    if counter.used[d] ~= counter.stored[d] then put(NAMES[d], format('%d', counter.used[d])) end
  end
  if counter.terms and counter.terms ~= counter.stored_terms then put('terms', counter.terms) end
  if counter.refused then put('refused', counter.refused) end
  for mark, by in pairs(counter.alerted) do put(field_of(counter, mark), by) end
  redis.call('HSET', counter.key, unpack(fields))
  redis.call('EXPIRE', counter.key, counter.ttl_s)
  local moving = zeros()
  for d = 1, DIMENSIONS do moving[d] = counter.reserved[d] - counter.stalled[d] end
  save_lease(counter, counter.writer, moving)
  save_lease(counter, counter.writer .. STALLED, counter.stalled)
  forget_quiet_writers(counter)
end

-- Written by hand, as cjson rounds numbers to 14 digits. Most are all zeros, for which 0 stands.
local function json_of(amounts)
  local lowest, highest = math.min(unpack(amounts)), math.max(unpack(amounts))
  return lowest == 0 and highest == 0 and '0' or format('[%d,%d,%d,%d,%d,%d,%d]', unpack(amounts))
end

local function figures_of(counter)
  local others, overrides = zeros(), {}
  for d = 1, DIMENSIONS do others[d] = counter.used[d] - counter.spent[d] end
  for name, override in pairs(counter.overrides or {}) do
    local ends = override[2] and format('%.3f', override[2]) or 'null'
    overrides[#overrides + 1] = format('["%s",%d,%s]', name, override[1], ends)
  end
  return '[' .. json_of(others) .. ',' .. json_of(counter.elsewhere) .. ',' .. json_of(counter.stalled_elsewhere)
    .. format(',%d,[', counter.changes) .. table.concat(overrides, ',') .. ']]'
end

local counters, figures = {}, {}
for number, statement in ipairs(statements) do
  counters[number] = load(number, statement)
  if not counters[number] then return 'null' end
end

for a, ask in ipairs(asks) do
  local lines, expected, least, tentative = unpack(ask)
  local granted, limits, refusing = expected, {}, {}
  for l, line in ipairs(lines) do
    local counter, budget, enforced, wrapping_up, refused_under = counters[line[1]], budgets[line[2]], unpack(line, 3)
    limits[l], counter.terms = limits_for(counter, budget), budget[4]
    if expected and enforced then
      local cause, d = judge(counter, limits[l], expected, least, wrapping_up, refused_under)
      if cause then
        granted, refusing[l] = nil, cause == 'spent' and d
        find(a, l, cause, d, counter)
      end
    end
  end
  for l, line in ipairs(lines) do
    if granted then take(counters[line[1]], expected, tentative) end
    review(a, l, counters[line[1]], limits[l], refusing[l])
  end
end

for number, counter in ipairs(counters) do
  save(counter)
  figures[number] = figures_of(counter)
end
return format('[%d,[', now) .. table.concat(figures, ',') .. '],[' .. table.concat(findings, ',') .. ']]'
