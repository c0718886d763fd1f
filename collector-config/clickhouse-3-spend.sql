-- The views to query. docs/clickhouse.md describes their parameters and columns.
-- This file holds no data, so it can be run again at any time.

CREATE OR REPLACE FUNCTION spanledger_dollars AS (picodollars) -> toDecimal128(picodollars, 12) / 1000000000000;

-- The Unix time at which a day begins in a time zone.
CREATE OR REPLACE FUNCTION spanledger_midnight AS (day, timezone) -> toInt64(toDateTime64(toString(day), 0, timezone));

-- The attribute among the keys to group by, or '' if they name none.
CREATE OR REPLACE FUNCTION spanledger_attribute AS (keys) -> arrayRemove(arrayRemove(keys, 'day'), 'model')[1];

-- One row for each model of each call or charge that began between two Unix times. A span that only raises a doubt
-- has a row too, whose `is_charged` is false.
CREATE OR REPLACE VIEW spanledger.span_spend AS
WITH
    charged AS (
        WITH
            span.billing = 'provider' AS has_usage,
            span.billing = 'estimated' AS is_estimated,
            'Tuple(
                cost_usd Nullable(Float64), input_tokens Float64, output_tokens Float64, cache_read_tokens Float64,
                cache_write_tokens Float64, estimated_tokens Float64, model_calls Float64
            )' AS share_type,
            JSONExtractKeysAndValues(if(was_sent, span.by_model, ''), share_type) AS stated_shares,
            -- The model that made the call comes first, and the call itself is counted under that model.
            arraySort(
                (pair, model, share, place) -> (share.model_calls = 0, model != span.main_model, place),
                stated_shares, stated_shares.1, stated_shares.2, arrayEnumerate(stated_shares)
            ) AS sorted_shares,
            CAST(
                (
                    if(span.billing IN ('provider', 'estimated', 'unmetered', 'charge'), span.dollars, NULL),
                    if(has_usage, ifNull(span.input, 0), 0),
                    if(has_usage, ifNull(span.output, 0), 0),
                    if(has_usage, span.cache_read, 0),
                    if(has_usage, span.cache_write, 0),
                    if(is_estimated, ifNull(span.input, 0) + ifNull(span.output, 0), 0),
                    1
                ),
                share_type
            ) AS only_share
        SELECT
            span,
            tenant,
            is_charged,
            doubt,
            span.billing IN ('provider', 'estimated', 'unmetered', 'none') AS was_sent,
            notEmpty(stated_shares) AS is_split,
            if(is_split, sorted_shares.1, [span.main_model]) AS models,
            if(is_split, sorted_shares.2, [only_share]) AS shares,
            NOT has(shares.cost_usd, NULL) AS all_priced,
            if(is_estimated, ifNull(span.output, 0), 0) AS estimated_output
        FROM spanledger.judged_spans(since = {since:Int64}, until = {until:Int64}, key = {key:String})
        WHERE is_charged OR doubt != ''
    ),
    -- The first release did not give the cached tokens of each model.
    is_first AND span.billing = 'provider' AND position(span.by_model, '"cache_') = 0 AS has_all_cached_tokens,
    -- The estimate of the output is shared out in order, until none of it is left.
    greatest(estimated_output - (estimated_so_far - share.estimated_tokens), 0) AS estimated_output_left,
    -- A call can have a cost and still be unpriced. The cost then covers only a part of what was billed.
    (span.billing IN ('provider', 'estimated', 'charge') AND span.dollars IS NULL)
        OR (span.billing IN ('provider', 'estimated', 'none') AND span.is_unpriced) AS call_is_unpriced,
    share.cost_usd IS NULL OR (is_first AND call_is_unpriced AND all_priced) AS share_is_unpriced,
    span.billing IN ('provider', 'estimated') AND span.input IS NULL AS lacks_input,
    span.billing = 'provider' AND NOT span.is_embedding AND span.output IS NULL AS lacks_output
SELECT
    span.start AS time,
    is_charged,
    doubt,
    tenant,
    nullIf(model_name, '') AS model,
    spanledger_picodollars(share.cost_usd) AS picodollars,
    toUInt64(share.input_tokens) AS input_tokens,
    toUInt64(share.output_tokens) AS output_tokens,
    toUInt64(if(has_all_cached_tokens, span.cache_read, share.cache_read_tokens)) AS cache_read_tokens,
    toUInt64(if(has_all_cached_tokens, span.cache_write, share.cache_write_tokens)) AS cache_write_tokens,
    toUInt64(share.estimated_tokens - estimated_output_tokens) AS estimated_input_tokens,
    toUInt64(least(share.estimated_tokens, estimated_output_left)) AS estimated_output_tokens,
    toUInt8(is_first AND was_sent AND NOT span.is_embedding) AS model_calls,
    toUInt8(is_first AND was_sent AND span.is_embedding) AS embedding_calls,
    toUInt8(span.billing = 'cache') AS cache_hits,
    toUInt8(span.billing = 'refused') AS refused_calls,
    toUInt8(share.cost_usd IS NOT NULL) AS priced_calls,
    toUInt8(if(is_split, share_is_unpriced, call_is_unpriced)) AS unpriced_calls,
    toUInt8(is_first AND span.billing = 'estimated') AS estimated_calls,
    toUInt8(is_first AND was_sent AND span.is_uncertain) AS uncertain_calls,
    toUInt8(NOT is_split AND (lacks_input OR lacks_output)) AS unknown_usage_calls,
    toUInt8(NOT is_split AND span.billing = 'unmetered') AS unmetered_calls,
    toUInt8(span.billing = 'charge') AS app_charges,
    toUInt8(span.billing = 'third_party') AS uncounted_calls
FROM charged
ARRAY JOIN
    models AS model_name,
    shares AS share,
    arrayMap(place -> place = 1, arrayEnumerate(shares)) AS is_first,
    arrayCumSum(shares.estimated_tokens) AS estimated_so_far;

-- Each run of consecutive calls that a process has recorded and the table lacks, if it can reach into the period.
CREATE OR REPLACE VIEW spanledger.gaps AS
WITH
    toDateTime64({since:Int64}, 9, 'UTC') AS period_start,
    toDateTime64({until:Int64}, 9, 'UTC') AS period_end,
    day BETWEEN toDate32(period_start) - 1 AND toDate32(period_end) + 1 AS is_near,
    (calls_before, calls_after, picodollars_before, picodollars_after, first_end, previous_end, end) AS totals,
    -- The two records of a distant day seem to have a gap between them, but that gap is outside the period.
    records AS (
        SELECT process, service, totals AS record FROM spanledger.running_totals WHERE is_near
        UNION ALL
        SELECT process, service, arrayJoin([min(totals), max(totals)]) AS record
        FROM spanledger.running_totals
        WHERE NOT is_near
        GROUP BY day, process, service
    ),
    neighbours AS (
        SELECT
            process,
            service,
            record.1 AS calls_before,
            record.2 AS calls_after,
            record.3 AS picodollars_before,
            record.4 AS picodollars_after,
            record.5 AS first_end,
            record.6 AS previous_end,
            record.7 AS end,
            max(calls_after) OVER earlier AS calls_seen,
            max(picodollars_after) OVER earlier AS picodollars_seen,
            argMax(end, (calls_after, -calls_before)) OVER earlier AS last_seen
        FROM records
        WINDOW earlier AS (
            PARTITION BY process ORDER BY calls_before, calls_after ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        )
    )
SELECT
    process,
    service,
    calls_before - calls_seen AS calls,
    greatest(picodollars_before - picodollars_seen, 0) AS picodollars,
    if(calls = 1, latest, least(greatest(last_seen, first_end), latest)) AS earliest, -- None of them ended before this.
    previous_end AS latest, -- The last of them ended then.
    latest < period_end AS ends_within,
    ends_within AND earliest >= period_start AS is_within
FROM neighbours
WHERE calls > 0 AND latest >= period_start AND earliest < period_end;

-- The spend by any of 'day', 'model' and one attribute, as in keys = ['day', 'tenant.id', 'model'].
CREATE OR REPLACE VIEW spanledger.spend_by AS
WITH
    {keys:Array(String)} AS keys,
    (
        SELECT count()
        FROM spanledger.gaps(
            since = spanledger_midnight({since:Date}, {timezone:String}),
            until = spanledger_midnight({until:Date}, {timezone:String})
        )
    ) AS gap_count,
    unpriced_calls + unmetered_calls + uncounted_calls AS calls_without_cost,
    calls_without_cost > 0 AND sum(calls.priced_calls) = 0 AS is_cost_unknown,
    calls_without_cost + estimated_calls + uncertain_calls + unknown_usage_calls AS inexact_calls
SELECT
    if(has(keys, 'day'), toDate(calls.time, {timezone:String}), NULL) AS day,
    calls.tenant AS tenant,
    if(has(keys, 'model'), calls.model, NULL) AS model,
    if(is_cost_unknown, NULL, spanledger_dollars(sum(calls.picodollars))) AS cost_usd,
    sum(calls.input_tokens) AS input_tokens,
    sum(calls.output_tokens) AS output_tokens,
    sum(calls.cache_read_tokens) AS cache_read_tokens,
    sum(calls.cache_write_tokens) AS cache_write_tokens,
    sum(calls.estimated_input_tokens) AS estimated_input_tokens,
    sum(calls.estimated_output_tokens) AS estimated_output_tokens,
    sum(calls.model_calls) AS model_calls,
    sum(calls.embedding_calls) AS embedding_calls,
    sum(calls.cache_hits) AS cache_hits,
    sum(calls.refused_calls) AS refused_calls,
    sum(calls.unpriced_calls) AS unpriced_calls,
    sum(calls.estimated_calls) AS estimated_calls,
    sum(calls.uncertain_calls) AS uncertain_calls,
    sum(calls.unknown_usage_calls) AS unknown_usage_calls,
    sum(calls.unmetered_calls) AS unmetered_calls,
    sum(calls.app_charges) AS app_charges,
    sum(calls.uncounted_calls) AS uncounted_calls,
    -- What is lost could belong to any row, so one doubt is enough for all of them.
    toBool(sum(countIf(calls.doubt != '')) OVER () + gap_count = 0) AS whole,
    toBool(whole AND inexact_calls = 0) AS exact
FROM spanledger.span_spend(
    since = spanledger_midnight({since:Date}, {timezone:String}),
    until = spanledger_midnight({until:Date}, {timezone:String}),
    key = spanledger_attribute({keys:Array(String)})
) AS calls
WHERE NOT throwIf(length(arrayExcept(keys, ['day', 'model'])) > 1, 'keys takes day, model and one attribute at most')
GROUP BY day, tenant, model, calls.is_charged
QUALIFY calls.is_charged
ORDER BY day, cost_usd DESC, tenant, model;

-- The views below take two days in UTC: the first of the period, and the first after it.

CREATE OR REPLACE VIEW spanledger.spend AS
SELECT *
FROM spanledger.spend_by(
    since = {since:Date}, until = {until:Date}, keys = ['day', 'tenant.id', 'model'], timezone = 'UTC'
);

CREATE OR REPLACE VIEW spanledger.spend_by_day AS
SELECT * EXCEPT (tenant, model)
FROM spanledger.spend_by(since = {since:Date}, until = {until:Date}, keys = ['day'], timezone = 'UTC');

CREATE OR REPLACE VIEW spanledger.spend_by_tenant AS
SELECT * EXCEPT (day, model)
FROM spanledger.spend_by(since = {since:Date}, until = {until:Date}, keys = ['tenant.id'], timezone = 'UTC');

CREATE OR REPLACE VIEW spanledger.spend_by_model AS
SELECT * EXCEPT (day, tenant)
FROM spanledger.spend_by(since = {since:Date}, until = {until:Date}, keys = ['model'], timezone = 'UTC');

-- The reasons why the sums may leave something out, and where to look.
CREATE OR REPLACE VIEW spanledger.doubts AS
SELECT doubt AS reason, span.start AS time, span.service AS service, span.trace_id AS trace_or_process
FROM spanledger.judged_spans(
    since = spanledger_midnight({since:Date}, 'UTC'),
    until = spanledger_midnight({until:Date}, 'UTC'),
    key = 'tenant.id'
)
WHERE doubt != ''
UNION ALL
SELECT 'process_lacks_calls', latest, service, process
FROM spanledger.gaps(
    since = spanledger_midnight({since:Date}, 'UTC'), until = spanledger_midnight({until:Date}, 'UTC')
);

-- What the table lacks of each process. Of a gap that reaches over an edge of the period, only the last call has a
-- known time. The others may have been on either side.
CREATE OR REPLACE VIEW spanledger.missing_calls AS
SELECT
    process,
    service,
    sum(if(is_within, gaps.calls, ends_within)) AS missing_calls,
    spanledger_dollars(sumIf(picodollars, is_within)) AS missing_cost_usd,
    sumIf(gaps.calls - 1, NOT is_within) AS possible_calls
FROM spanledger.gaps(
    since = spanledger_midnight({since:Date}, 'UTC'), until = spanledger_midnight({until:Date}, 'UTC')
) AS gaps
GROUP BY process, service
ORDER BY missing_cost_usd DESC, process;
