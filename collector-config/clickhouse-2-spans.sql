-- Decides which spans are charged, and to whom, by the rules of `spanledger report`. Each view reads the one before.
-- `since` and `until` are Unix times, and `key` is the attribute that names a tenant, or '' for none.
-- This file holds no data, so it can be run again at any time.

-- The first of these texts that is not empty, or ''.
CREATE OR REPLACE FUNCTION spanledger_first AS (texts) -> arrayFirst(text -> text != '', texts);

-- For each item of `wanted`, its position among the distinct items of `known`, or 0. Unlike `indexOf` for each, this
-- takes linear time.
CREATE OR REPLACE FUNCTION spanledger_find AS (wanted, known) ->
    arrayMap(
        (number, known_count) -> toUInt32(if(number <= known_count, number, 0)),
        arraySlice(arrayEnumerateDense(arrayConcat(known, wanted)), length(known) + 1),
        arrayWithConstant(length(wanted), arrayUniq(known))
    );

-- For each span of a trace, the position of the nearest marked span at or above it, or 0. `parents` has the position
-- of each span's parent, or 0. Each round doubles the distance climbed, so no depth is too great and a cycle ends.
CREATE OR REPLACE FUNCTION spanledger_nearest AS (marks, parents) ->
    arrayMap((marked, own) -> toUInt32(if(marked, own, 0)), marks, arrayEnumerate(parents))[
        arrayFold(
            (reached, round) -> reached[reached],
            range(toUInt8(log2(length(parents))) + 1),
            arrayMap((marked, own, above) -> toUInt32(if(marked, own, above)), marks, arrayEnumerate(parents), parents)
        )
    ];

-- The facts of each span in the traces that have spanledger's spans or a model call in the period. A trace is read
-- from a day before the period to a day after it.
CREATE OR REPLACE VIEW spanledger.span_facts AS
WITH
    toDateTime64({since:Int64}, 9, 'UTC') AS period_start,
    toDateTime64({until:Int64}, 9, 'UTC') AS period_end,
    SpanAttributes AS attributes,
    attributes['spanledger.usage.source'] AS source,
    spanledger_first([attributes['gen_ai.operation.name'], attributes['openinference.span.kind']]) AS operation,
    spanledger_first([
        attributes['gen_ai.usage.input_tokens'],
        attributes['gen_ai.usage.prompt_tokens'],
        attributes['llm.token_count.prompt']
    ]) AS input_text,
    spanledger_first([
        attributes['gen_ai.usage.output_tokens'],
        attributes['gen_ai.usage.completion_tokens'],
        attributes['llm.token_count.completion']
    ]) AS output_text,
    attributes['spanledger.usage.estimated_input_tokens'] AS estimated_input_text,
    attributes['spanledger.usage.estimated_output_tokens'] AS estimated_output_text,
    attributes['spanledger.usage.by_model'] AS by_model_text,
    attributes['spanledger.running_totals'] AS running_totals_text
SELECT
    TraceId AS trace_id,
    SpanId AS span_id,
    ParentSpanId AS parent_id,
    toDateTime64(Timestamp, 9, 'UTC') AS start,
    spanledger_after(start, Duration) AS end,
    CAST(start >= period_start AND start < period_end, 'Bool') AS in_period,
    CAST(ServiceName, 'String') AS service,
    CAST(SpanKind = 'Server', 'Bool') AS is_server,
    attributes['spanledger.kind'] AS kind,
    -- The parent of a joined span is in another process, whose spans need not be here.
    if(mapContains(attributes, 'spanledger.joined'), 0, toUInt32OrZero(attributes['spanledger.depth'])) AS depth,
    if(mapContains(attributes, {key:String}), attributes[{key:String}], NULL) AS own_tenant,
    if(mapContains(ResourceAttributes, {key:String}), ResourceAttributes[{key:String}], NULL) AS resource_tenant,

    -- Model calls and charges have these.
    if(
        kind = 'charge',
        concat('charge ', attributes['spanledger.charge.name']),
        spanledger_first([
            attributes['gen_ai.response.model'],
            attributes['llm.model_name'],
            attributes['embedding.model_name'],
            attributes['gen_ai.request.model']
        ])
    ) AS main_model,
    -- This is the source of a call's usage, or what else the span bills, or '' if it bills nothing.
    multiIf(
        kind = 'charge', 'charge',
        kind = 'model_call', multiIf(
            source = 'none' AND attributes['spanledger.failure.reason'] = 'budget_exhausted', 'refused',
            source = 'none' AND attributes['spanledger.attempts'] = '0', 'unsent',
            source IN ('cache', 'none', 'estimated', 'unmetered'), source,
            'provider'
        ),
        kind != '', '',
        operation IN ('invoke_agent', 'invoke_workflow', 'create_agent', 'execute_tool', 'AGENT', 'CHAIN', 'TOOL'), '',
        input_text != '' OR output_text != '', 'third_party',
        StatusCode = 'Error' OR main_model = '', '',
        operation IN ('chat', 'text_completion', 'generate_content', 'embeddings', 'LLM', 'EMBEDDING'), 'third_party',
        ''
    ) AS billing,
    CAST(operation ILIKE '%embedding%', 'Bool') AS is_embedding,
    attributes['gen_ai.response.id'] AS response_id,
    CAST(mapContains(attributes, 'spanledger.relayed'), 'Bool') AS is_relayed,
    CAST(attributes['spanledger.unpriced'] = 'true', 'Bool') AS is_unpriced,
    CAST(attributes['spanledger.usage.uncertain'] = 'true', 'Bool') AS is_uncertain,
    spanledger_amount(attributes['spanledger.cost_usd']) AS dollars,
    spanledger_amount(if(source = 'estimated', estimated_input_text, input_text)) AS input,
    spanledger_amount(if(source = 'estimated', estimated_output_text, output_text)) AS output,
    ifNull(spanledger_amount(attributes['gen_ai.usage.cache_read.input_tokens']), 0) AS cache_read,
    ifNull(spanledger_amount(attributes['gen_ai.usage.cache_write.input_tokens']), 0) AS cache_write,
    if(isValidJSON(by_model_text), by_model_text, '') AS by_model,

    -- Turns have these.
    toUInt64OrZero(attributes['spanledger.total.model_calls']) AS stated_calls,
    CAST(mapContains(attributes, 'spanledger.paused_at'), 'Bool') AS is_paused,

    -- The span's own reason to doubt that the table has all calls, or ''.
    multiIf(
        kind = 'unseen', 'unseen_host',
        kind = 'turn' AND attributes['spanledger.total.unseen_hosts'] NOT IN ('', '[]'), 'unseen_host',
        kind = 'turn' AND attributes['spanledger.total.handoff_gaps'] NOT IN ('', '[]'), 'handoff_gap',
        kind = 'turn' AND attributes['spanledger.total.faulted'] = 'true', 'fault',
        -- A limit on the length of attributes can cut these two.
        by_model != by_model_text, 'unreadable_attribute',
        running_totals_text != '' AND empty(spanledger_running_totals(running_totals_text)), 'unreadable_attribute',
        ''
    ) AS own_doubt
FROM spanledger.otel_traces
WHERE Timestamp >= period_start - INTERVAL 1 DAY
    AND Timestamp < period_end + INTERVAL 1 DAY
    AND TraceId IN (
        SELECT TraceId
        FROM spanledger.otel_traces
        WHERE Timestamp >= period_start AND Timestamp < period_end
            AND arrayExists(name -> match(name, '^(spanledger|gen_ai|llm|embedding)\\.'), mapKeys(SpanAttributes))
    );

-- Each span once, with what it takes from the spans above it. Spans are numbered by their position in their trace.
CREATE OR REPLACE VIEW spanledger.linked_spans AS
WITH
    traces AS (
        SELECT groupArray(span) AS rows
        FROM (
            SELECT tuple(*) AS span
            FROM spanledger.span_facts(since = {since:Int64}, until = {until:Int64}, key = {key:String})
        )
        GROUP BY span.trace_id
    ),
    distinct_spans AS (
        -- Spans that share an id but began at different times are not copies: an app's seeded ids can repeat.
        WITH arrayFilter((row, copy) -> copy = 1, rows, arrayEnumerateUniq(rows.span_id, rows.start)) AS kept
        SELECT arraySort((row, repeat) -> repeat, kept, arrayEnumerateUniq(kept.span_id)) AS spans
        FROM traces
    ),
    trees AS (
        SELECT spans, spanledger_find(spans.parent_id, spans.span_id) AS parents
        FROM distinct_spans
    ),
    ancestors AS (
        WITH
            spanledger_nearest(arrayMap(kind -> kind = 'turn', spans.kind), parents)[parents] AS turns_above,
            arrayMap((kind, above) -> kind = 'turn' AND above = 0, spans.kind, turns_above) AS outermost_marks,
            arrayMap(billing -> billing = 'third_party', spans.billing) AS third_party_marks,
            -- A third-party span without usage, inside another one, is only a part of that call.
            arrayMap(
                (marked, above, input, output) -> marked AND (above = 0 OR input IS NOT NULL OR ifNull(output, 0) > 0),
                third_party_marks, spanledger_nearest(third_party_marks, parents)[parents], spans.input, spans.output
            ) AS third_party_calls,
            -- Of nested records of a call, the innermost counts. These third-party spans have another below them.
            arrayFilter(
                (above, is_call, kind, billing) -> is_call OR (kind = 'model_call' AND billing != 'unmetered'),
                spanledger_nearest(third_party_calls, parents)[parents], third_party_calls, spans.kind, spans.billing
            ) AS wrappers
        SELECT
            spans,
            parents,
            third_party_calls,
            spanledger_find(arrayEnumerate(parents), wrappers) AS places_among_wrappers,
            spanledger_nearest(arrayMap(kind -> kind = 'model_call', spans.kind), parents)[parents] AS calls_above,
            spanledger_nearest(outermost_marks, parents) AS turns,
            spanledger_nearest(arrayMap(tenant -> tenant IS NOT NULL, spans.own_tenant), parents) AS tenant_holders,
            spanledger_nearest(arrayMap(parent -> parent = 0, parents), parents) AS roots
        FROM trees
    )
SELECT
    span,
    position,
    parent = 0 AND span.parent_id != '' AS lacks_parent,
    coalesce(inherited_tenant, span.resource_tenant) AS tenant,
    turn, -- the outermost one
    is_third_party_call,
    place_among_wrappers != 0 AS wraps_a_call,
    call_above,
    call_above_span_id,
    call_above_turn,
    -- A gateway that shares no store with its client cannot mark its call as relayed, but has the same response.
    span.response_id != '' AND span.response_id = call_above_response_id
        AND (span.depth <= call_above_depth OR span.service != call_above_service) AS repeats_call_above,
    -- A job can run long after the span that queued it, and the report joins a paused run to the one that resumes it.
    (root_parent_id != '' AND NOT root_is_server) OR has_paused AS may_have_distant_ancestors
FROM (SELECT *, has(spans.is_paused, true) AS has_paused FROM ancestors)
ARRAY JOIN
    spans AS span,
    arrayEnumerate(parents) AS position,
    parents AS parent,
    spans.own_tenant[tenant_holders] AS inherited_tenant,
    turns AS turn,
    third_party_calls AS is_third_party_call,
    places_among_wrappers AS place_among_wrappers,
    calls_above AS call_above,
    turns[calls_above] AS call_above_turn,
    spans.span_id[calls_above] AS call_above_span_id,
    spans.response_id[calls_above] AS call_above_response_id,
    spans.depth[calls_above] AS call_above_depth,
    spans.service[calls_above] AS call_above_service,
    spans.parent_id[roots] AS root_parent_id,
    spans.is_server[roots] AS root_is_server
SETTINGS enable_named_columns_in_function_tuple = 1;

-- The spans that are a call or a charge, or that raise a doubt. `is_charged` is true for one record of each call.
CREATE OR REPLACE VIEW spanledger.judged_spans AS
WITH
    -- Of the records of a background response or a batch, only the first with the best usage is charged.
    superseded_polls AS (
        SELECT trace_id, span_id, response_id
        FROM spanledger.response_records
        WHERE response_id IN (
            SELECT response_id
            FROM spanledger.response_records
            WHERE start >= toDateTime64({since:Int64}, 9, 'UTC') AND start < toDateTime64({until:Int64}, 9, 'UTC')
        )
        QUALIFY max(retrievable) OVER (PARTITION BY response_id)
            AND (usage, end, trace_id, span_id) != min((usage, end, trace_id, span_id)) OVER (PARTITION BY response_id)
    ),
    compared AS (
        WITH
            span.kind = 'model_call' AS is_ours,
            -- This is our call with the same tokens that ended last, of those that began before this span ended.
            maxIf((span.end, lower(span.main_model), span.response_id), span.billing = 'provider') OVER (
                PARTITION BY span.service, span.input, ifNull(span.output, 0)
                ORDER BY if(is_ours, span.start, span.end)
            ) AS similar,
            similar.1 AS similar_end,
            similar.2 AS similar_model,
            similar.3 AS similar_response_id,
            lower(span.main_model) AS own_model
        SELECT
            *,
            is_ours AND (span.trace_id, span.span_id, span.response_id) IN superseded_polls AS is_superseded,
            -- The client's record of a polled response may have given way to the gateway's.
            (span.trace_id, call_above_span_id, span.response_id) IN superseded_polls AS replaces_call_above,
            is_ours AND call_above != 0 AND NOT replaces_call_above AND if(
                max(span.is_relayed) OVER (PARTITION BY span.trace_id, call_above),
                span.is_relayed,
                repeats_call_above
            ) AS is_gateways_copy,
            is_third_party_call AND (
                call_above != 0
                OR wraps_a_call
                OR (span.response_id != '' AND max(is_ours) OVER (PARTITION BY span.response_id))
                OR (
                    ifNull(span.input, 0) > 0
                    AND similar_end >= span.start
                    AND (position(similar_model, own_model) OR position(own_model, similar_model))
                    -- LangChain makes up ids of its own.
                    AND (similar_response_id = '' OR match(span.response_id, '^(lc_|run-|$)'))
                )
            ) AS is_third_party_copy
        FROM spanledger.linked_spans(since = {since:Int64}, until = {until:Int64}, key = {key:String})
        WHERE span.billing != '' OR span.own_doubt != '' OR position = turn OR lacks_parent
    )
SELECT
    span,
    tenant,
    span.in_period AND if(span.billing = 'third_party', is_third_party_call, span.billing != '')
        AND NOT (is_superseded OR is_gateways_copy OR is_third_party_copy) AS is_charged,
    -- A turn states how many model calls it has counted. It has not counted a gateway's copy of one of its own.
    countIf(
        NOT span.is_embedding AND if(
            span.billing = 'third_party',
            is_third_party_call AND NOT is_third_party_copy,
            span.billing IN ('provider', 'estimated', 'unmetered', 'none')
                AND NOT (is_gateways_copy AND call_above_turn != 0)
        )
    ) OVER (PARTITION BY span.trace_id, turn) AS calls_in_turn,
    multiIf(
        span.own_doubt != '', span.own_doubt,
        lacks_parent AND span.depth > 0, 'missing_parent',
        position = turn AND span.stated_calls > calls_in_turn, 'turn_lacks_calls',
        is_charged AND {key:String} != '' AND tenant IS NULL AND may_have_distant_ancestors, 'tenant_out_of_reach',
        ''
    ) AS doubt
FROM compared;
