-- Carries out one `ShardRequest` of backend.py, by the rules of rules.py: it takes in a writer's state on some
-- counters, and then answers the writer's reservations in order.
--
-- A writer always sends all that it has spent and holds, never an increment. So a request that is repeated counts
-- once, and a Redis that has lost its data is given it again. Workers of the first release use the same totals and
-- subtotals.
--
-- KEYS has three hashes for each state:
--   the counter       a total for each dimension, `changes`, `refused`, `terms`, `forgotten`, `first_revision`, a field
--                     for each alert, and for each writer `writer:NAME`, which is "TIME_MS SEQUENCE AMOUNTS..."
--   its reservations  for each holder a lease, which is "END_MS AMOUNTS..."
--   its overrides     for each dimension "MAX", or "MAX END_S"
--
-- ARGV[1] is the request, which redis_backend.py writes as JSON lists. Amounts have a number for each dimension, and a
-- dimension is its position in them, from 1.
--   request      [sequence, now_s, lease_ms, forget_ms, budgets, states, reservations]
--   budget       [limits, lowest share in warn_at, keep_back, terms], and then its shares if it has several
--   share        [kind of alert, share]
--   limit        [dimension, max, warn, soft_max]
--   state        the fields of `WriterState` after its id
--   reservation  [lines, expected, least, tentative], or only [lines] to look for alerts
--   line         [state number, budget number, enforced, wrapping_up, refused_under], or only the two numbers
--
-- The reply is a `ShardResponse` as JSON lists, or null if a later request of the writer's has already arrived.

-- While a slot moves, only one key can be declared, and all the keys follow the request in ARGV.
local KEYS = KEYS
if ARGV[2] then
  KEYS = { unpack(ARGV, 2) }
end

local sequence, worker_now_s, lease_ms, forget_ms, budgets, states, reservations = unpack(cjson.decode(ARGV[1]))

local DIMENSION_NAMES = {
  'cost_usd', 'tokens', 'input_tokens', 'output_tokens', 'model_calls', 'tool_calls', 'tool_rounds',
}
local DIMENSION_COUNT = 7
local COST = 1
local TOKENS = 2
local LAST_METERED = 4 -- The dimensions after this one are counts.
local MODEL_CALLS = 5 -- The dimensions after this one are of tools.
local STALLED = ':stalled'

local format = string.format
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)

-- The totals of each counter, by its key. Two writers of one process can name the same counter, and then share these.
local totals_by_key = {}
-- The denials and alerts for the reply, each as the JSON of a `LineResult`.
local results = {}


-- Amounts

local function zeros()
  return { 0, 0, 0, 0, 0, 0, 0 }
end

local function amounts_text(amounts)
  return format('%d %d %d %d %d %d %d', unpack(amounts))
end

-- Return amounts as JSON, which is written by hand because cjson rounds numbers to 14 digits. Most amounts are all
-- zeros, for which 0 stands.
local function amounts_json(amounts)
  if math.min(unpack(amounts)) == 0 and math.max(unpack(amounts)) == 0 then
    return '0'
  end
  return format('[%d,%d,%d,%d,%d,%d,%d]', unpack(amounts))
end

local function numbers_in(text)
  local numbers = {}
  for word in string.gmatch(text, '%S+') do
    numbers[#numbers + 1] = tonumber(word)
  end
  return numbers
end


-- Loading a counter

-- Add a lease's amounts, which follow its end, to a sum.
local function add_lease(sum, lease)
  for index = 2, #lease do
    sum[index - 1] = sum[index - 1] + lease[index]
  end
end

-- Add up what other writers have reserved and the part of it that is stalled, and delete the leases that have expired.
local function read_leases(counter)
  local flat = redis.call('HGETALL', counter.reservations_key)
  for index = 1, #flat, 2 do
    local holder = flat[index]
    if holder == counter.writer or holder == counter.writer .. STALLED then
      counter.own_leases[holder] = true
    else
      local lease = numbers_in(flat[index + 1])
      local end_ms = lease[1]
      if end_ms <= now_ms then
        redis.call('HDEL', counter.reservations_key, holder)
      else
        add_lease(counter.reserved_elsewhere, lease)
        if string.sub(holder, -#STALLED) == STALLED then
          add_lease(counter.stalled_elsewhere, lease)
        end
      end
    end
  end
end

-- Return the overrides in force by their dimension's name, each as { max, end_s }, or nil if there are none.
local function read_overrides(key)
  local flat = redis.call('HGETALL', key)
  local overrides = nil
  for index = 1, #flat, 2 do
    local override = numbers_in(flat[index + 1])
    local end_s = override[2]
    if not end_s or worker_now_s < end_s then
      overrides = overrides or {}
      overrides[flat[index]] = override
    end
  end
  return overrides
end

-- Return the counter of the state with this number, with the writer's new spend added to its totals. Return nil if the
-- writer gave up waiting for this request, and a later one has already arrived.
local function load_counter(number, state)
  local writer, spent, reserved, stalled, acknowledged, acknowledged_at, ttl_s, alerted = unpack(state)
  local key = KEYS[3 * number - 2]
  local reservations_key = KEYS[3 * number - 1]
  local overrides_key = KEYS[3 * number]

  local stored = redis.call('HMGET', key, 'writer:' .. writer, 'forgotten', 'changes', 'terms', unpack(DIMENSION_NAMES))
  local subtotal_text = stored[1]
  local forgotten_before = tonumber(stored[2]) or 0
  local changes = tonumber(stored[3]) or 0
  local stored_terms = stored[4]
  local stored_totals = zeros()
  for dimension = 1, DIMENSION_COUNT do
    stored_totals[dimension] = tonumber(stored[4 + dimension]) or 0
  end

  -- Find how much of the writer's spend the totals already hold. Its amounts begin after `offset` other numbers.
  local counted
  local offset = 0
  if subtotal_text then
    counted = numbers_in(subtotal_text)
    offset = 2
    local stored_sequence = counted[2]
    if stored_sequence > sequence then
      return nil
    end
  elseif acknowledged_at < forgotten_before then
    counted = acknowledged
  else
    counted = zeros()
  end

  local used = totals_by_key[key] or { unpack(stored_totals) }
  for dimension = 1, DIMENSION_COUNT do
    -- Subtracting first keeps the sum below 2^53, up to which Lua's numbers are exact.
    local increase = spent[dimension] - counted[offset + dimension]
    used[dimension] = used[dimension] + increase
    if used[dimension] <= 0 then
      used[dimension] = 0
    end
  end
  totals_by_key[key] = used

  -- Answering the reservations may also give it `terms` and `refused`.
  local counter = {
    key = key,
    reservations_key = reservations_key,
    writer = writer,
    ttl_s = ttl_s,
    used = used,
    spent = spent,
    reserved = reserved,
    stalled = stalled,
    reserved_elsewhere = zeros(),
    stalled_elsewhere = zeros(),
    own_leases = {}, -- a set of the holders under which the writer has a stored lease
    overrides = read_overrides(overrides_key),
    changes = changes,
    alerted = {}, -- for each alert's id, the writer that is to raise it, or 'sent' if this writer knows it was raised
    forgotten_before = forgotten_before,
    stored_totals = stored_totals,
    stored_terms = stored_terms,
  }
  read_leases(counter)
  for _, alert_id in ipairs(alerted) do
    counter.alerted[alert_id] = 'sent'
  end
  return counter
end


-- The rules. rules.py explains the functions of the same names.

local function share_of(whole, share)
  return math.ceil(tonumber(format('%.6f', whole * share)))
end

local function warning_amount(max, share)
  return math.max(1, share_of(max, share))
end

local function limits_for(counter, budget)
  local budget_limits, warn_at, keep_back = unpack(budget)
  if not counter.overrides then
    return budget_limits
  end

  local by_dimension = {}
  for _, limit in ipairs(budget_limits) do
    by_dimension[limit[1]] = limit
  end

  local limits = {}
  for dimension = 1, DIMENSION_COUNT do
    local override = counter.overrides[DIMENSION_NAMES[dimension]]
    if override then
      local max = override[1]
      local warn = warning_amount(max, warn_at)
      local kept_back = 0
      if dimension <= MODEL_CALLS then
        kept_back = share_of(max, keep_back)
      end
      limits[#limits + 1] = { dimension, max, warn, max - kept_back }
    elseif by_dimension[dimension] then
      limits[#limits + 1] = by_dimension[dimension]
    end
  end
  return limits
end

local function revision_of(counter, limits)
  local maxima = {}
  for index, limit in ipairs(limits) do
    local dimension = limit[1]
    local max = limit[2]
    maxima[index] = format('%s=%d', DIMENSION_NAMES[dimension], max)
  end
  return format('%d:%s', counter.changes, table.concat(maxima, ','))
end

-- Return the cause of a denial and its dimension, or nil if the counter has room.
local function judge(counter, limits, expected, least, wrapping_up, refused_under)
  if refused_under and refused_under == revision_of(counter, limits) then
    return 'earlier', limits[1][1]
  end

  local blocked_dimension = nil
  for _, limit in ipairs(limits) do
    local dimension = limit[1]
    local max = limit[2]
    local ceiling = limit[4]
    if wrapping_up then
      ceiling = max
    end
    local used = counter.used[dimension]
    local is_needed = least[dimension] > 0

    if used > max then
      local is_exempt = wrapping_up and not is_needed
      local is_free = dimension == COST and least[COST] == 0 and least[TOKENS] > 0
      if not is_exempt and not is_free then
        return 'spent', dimension
      end
    end

    if is_needed then
      if used + least[dimension] > ceiling then
        return 'spent', dimension
      end
      local reserved = counter.reserved_elsewhere[dimension] + counter.reserved[dimension]
      if not blocked_dimension and reserved > 0 and used + reserved + expected[dimension] > ceiling then
        blocked_dimension = dimension
      end
    end
  end

  if blocked_dimension then
    return 'reserved', blocked_dimension
  end
  return nil
end

local function take(counter, amounts, tentative)
  for dimension = 1, DIMENSION_COUNT do
    local amount = amounts[dimension]
    if tentative or dimension <= LAST_METERED then
      counter.reserved[dimension] = counter.reserved[dimension] + amount
    else
      counter.used[dimension] = counter.used[dimension] + amount
      counter.spent[dimension] = counter.spent[dimension] + amount
    end
  end
end

-- Add a denial or an alert to the reply. With no dimension, it is an alert that another writer has raised.
local function add_result(reservation_number, line_number, kind, dimension, counter)
  local dimension_json = 'null'
  local used = 0
  if dimension then
    dimension_json = format('"%s"', DIMENSION_NAMES[dimension])
    used = counter.used[dimension]
  end
  local result = format('[%d,%d,"%s",%s,%d]', reservation_number - 1, line_number - 1, kind, dimension_json, used)
  results[#results + 1] = result
end

-- Return the field of the counter's hash that holds an alert. That is the alert's id, with one exception: the first
-- release keeps an alert under its bare state, with no revision, so that field serves the first limits to alert.
local function alert_field(counter, alert_id)
  local state, revision = string.match(alert_id, '^(%a+):(0:.*)')
  if not state or counter.overrides then
    return alert_id
  end

  local first_revision = redis.call('HGET', counter.key, 'first_revision')
  if not first_revision then
    first_revision = revision
    redis.call('HSET', counter.key, 'first_revision', revision)
  end
  if first_revision == revision then
    return state
  end
  return alert_id
end

-- An alert is stored with the writer that is to raise it, so that this writer is told again if a reply was lost.
local function alert_once(reservation_number, line_number, counter, limits, kind, dimension)
  local alert_id = kind .. ':' .. revision_of(counter, limits)
  if counter.alerted[alert_id] then
    return
  end

  local raised_by = redis.call('HGET', counter.key, alert_field(counter, alert_id)) or counter.writer
  counter.alerted[alert_id] = raised_by
  if raised_by == counter.writer then
    add_result(reservation_number, line_number, kind, dimension, counter)
  else
    add_result(reservation_number, line_number, kind, nil, counter)
  end
end

-- Return the number of the highest share that the amounts reach and the first dimension that reaches it, or 0.
local function highest_share_reached(limits, shares, used)
  for number = #shares, 1, -1 do
    local share = shares[number][2]
    for _, limit in ipairs(limits) do
      local dimension = limit[1]
      local max = limit[2]
      if used[dimension] >= warning_amount(max, share) then
        return number, dimension
      end
    end
  end
  return 0
end

local function warn_at_highest_share(reservation_number, line_number, counter, limits, shares)
  local revision = revision_of(counter, limits)
  local highest, dimension = highest_share_reached(limits, shares, counter.used)
  local highest_kind = shares[highest][1]
  if counter.alerted[highest_kind .. ':' .. revision] then
    return
  end

  local function raised_by(kind)
    local alert_id = kind .. ':' .. revision
    return counter.alerted[alert_id] or redis.call('HGET', counter.key, alert_field(counter, alert_id))
  end

  local function remember(kind)
    counter.alerted[kind .. ':' .. revision] = raised_by(kind) or 'sent'
    add_result(reservation_number, line_number, kind, nil, counter)
  end

  local knows_shares = false
  for _, share in ipairs(shares) do
    knows_shares = knows_shares or raised_by(share[1])
  end
  local highest_before = highest_share_reached(limits, shares, counter.stored_totals)
  local was_told = raised_by('warning') and not knows_shares and highest_before >= highest
  if not was_told then
    alert_once(reservation_number, line_number, counter, limits, highest_kind, dimension)
  end

  remember('warning')
  for number = 1, highest do
    remember(shares[number][1])
  end
end

-- `shares` is nil for a budget with one share. `spent_dimension` has denied the line as spent, or is nil.
local function review(reservation_number, line_number, counter, limits, shares, spent_dimension)
  local warning_dimension = nil
  local exhausted_dimension = nil
  for _, limit in ipairs(limits) do
    local dimension = limit[1]
    local max = limit[2]
    local warn = limit[3]
    local used = counter.used[dimension]
    if used >= warn and not warning_dimension then
      warning_dimension = dimension
    end
    if used > max and not exhausted_dimension then
      exhausted_dimension = dimension
    end
  end

  if spent_dimension then
    counter.refused = DIMENSION_NAMES[spent_dimension] .. ':' .. revision_of(counter, limits)
    exhausted_dimension = exhausted_dimension or spent_dimension
  end

  if warning_dimension and shares then
    warn_at_highest_share(reservation_number, line_number, counter, limits, shares)
  elseif warning_dimension then
    alert_once(reservation_number, line_number, counter, limits, 'warning', warning_dimension)
  end
  if exhausted_dimension then
    alert_once(reservation_number, line_number, counter, limits, 'exhausted', exhausted_dimension)
  end
end

-- Take a reservation's room from all its counters or from none, and review each of its lines.
local function reserve(reservation_number, reservation, counters)
  local lines, expected, least, tentative = unpack(reservation)
  local must_take = expected ~= nil
  local limits_by_line = {}
  local spent_dimension_by_line = {}

  for line_number, line in ipairs(lines) do
    local state_number, budget_number, enforced, wrapping_up, refused_under = unpack(line)
    local counter = counters[state_number]
    local budget = budgets[budget_number]
    local limits = limits_for(counter, budget)
    limits_by_line[line_number] = limits
    counter.terms = budget[4]

    if expected and enforced then
      local cause, dimension = judge(counter, limits, expected, least, wrapping_up, refused_under)
      if cause then
        must_take = false
        add_result(reservation_number, line_number, cause, dimension, counter)
      end
      if cause == 'spent' then
        spent_dimension_by_line[line_number] = dimension
      end
    end
  end

  for line_number, line in ipairs(lines) do
    local counter = counters[line[1]]
    if must_take then
      take(counter, expected, tentative)
    end
    local limits = limits_by_line[line_number]
    local shares = budgets[line[2]][5]
    review(reservation_number, line_number, counter, limits, shares, spent_dimension_by_line[line_number])
  end
end


-- Saving a counter

local function save_lease(counter, holder, amounts)
  if math.max(unpack(amounts)) > 0 then
    redis.call('HSET', counter.reservations_key, holder, format('%d %s', now_ms + lease_ms, amounts_text(amounts)))
    redis.call('PEXPIRE', counter.reservations_key, lease_ms)
  elseif counter.own_leases[holder] then
    redis.call('HDEL', counter.reservations_key, holder)
  end
end

-- Delete the subtotals of writers that have been quiet for `forget_ms`, at most once in that time. Workers come and go,
-- and a counter with no window would otherwise keep a subtotal for each of them for ever.
local function forget_quiet_writers(counter)
  local quiet_before = now_ms - forget_ms
  if quiet_before - counter.forgotten_before < forget_ms then
    return
  end

  local flat = redis.call('HGETALL', counter.key)
  for index = 1, #flat, 2 do
    local field = flat[index]
    if string.find(field, '^writer:') then
      local written_ms = numbers_in(flat[index + 1])[1]
      if written_ms < quiet_before then
        redis.call('HDEL', counter.key, field)
      end
    end
  end
  redis.call('HSET', counter.key, 'forgotten', format('%d', quiet_before))
end

local function save_counter(counter)
  local subtotal_text = format('%d %d %s', now_ms, sequence, amounts_text(counter.spent))
  local fields = { 'writer:' .. counter.writer, subtotal_text }
  local function add_field(name, value)
    fields[#fields + 1] = name
    fields[#fields + 1] = value
  end

  for dimension = 1, DIMENSION_COUNT do
    if counter.used[dimension] ~= counter.stored_totals[dimension] then
      add_field(DIMENSION_NAMES[dimension], format('%d', counter.used[dimension]))
    end
  end
  if counter.terms and counter.terms ~= counter.stored_terms then
    add_field('terms', counter.terms)
  end
  if counter.refused then
    add_field('refused', counter.refused)
  end
  for alert_id, raised_by in pairs(counter.alerted) do
    add_field(alert_field(counter, alert_id), raised_by)
  end
  redis.call('HSET', counter.key, unpack(fields))
  redis.call('EXPIRE', counter.key, counter.ttl_s)

  local not_stalled = zeros()
  for dimension = 1, DIMENSION_COUNT do
    not_stalled[dimension] = counter.reserved[dimension] - counter.stalled[dimension]
  end
  save_lease(counter, counter.writer, not_stalled)
  save_lease(counter, counter.writer .. STALLED, counter.stalled)
  forget_quiet_writers(counter)
end

-- Return a counter's `CounterUpdate` as JSON.
local function update_json(counter)
  local spent_elsewhere = zeros()
  for dimension = 1, DIMENSION_COUNT do
    spent_elsewhere[dimension] = counter.used[dimension] - counter.spent[dimension]
  end

  local overrides = {}
  for name, override in pairs(counter.overrides or {}) do
    local max, end_s = unpack(override)
    local end_json = 'null'
    if end_s then
      end_json = format('%.3f', end_s)
    end
    overrides[#overrides + 1] = format('["%s",%d,%s]', name, max, end_json)
  end

  return '[' .. amounts_json(spent_elsewhere)
    .. ',' .. amounts_json(counter.reserved_elsewhere)
    .. ',' .. amounts_json(counter.stalled_elsewhere)
    .. format(',%d,', counter.changes)
    .. '[' .. table.concat(overrides, ',') .. ']]'
end


-- The request itself

local counters = {}
for number, state in ipairs(states) do
  counters[number] = load_counter(number, state)
  if not counters[number] then
    return 'null'
  end
end

for number, reservation in ipairs(reservations) do
  reserve(number, reservation, counters)
end

local updates = {}
for number, counter in ipairs(counters) do
  save_counter(counter)
  updates[number] = update_json(counter)
end
return format('[%d,[', now_ms) .. table.concat(updates, ',') .. '],[' .. table.concat(results, ',') .. ']]'
