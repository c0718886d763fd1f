-- The tables that collector-clickhouse.yaml writes to. Run the numbered files in order, before the first span is sent.
-- Running this one again keeps all data.

CREATE DATABASE IF NOT EXISTS spanledger;

-- The columns are those that the Collector's clickhouse exporter inserts. A span that is sent twice has two rows.
CREATE TABLE IF NOT EXISTS spanledger.otel_traces
(
    Timestamp DateTime64(9) CODEC(ZSTD),
    TraceId String CODEC(ZSTD),
    SpanId String CODEC(ZSTD),
    ParentSpanId String CODEC(ZSTD),
    TraceState String,
    SpanName LowCardinality(String),
    SpanKind LowCardinality(String),
    ServiceName LowCardinality(String),
    ResourceAttributes Map(LowCardinality(String), String) CODEC(ZSTD),
    ScopeName String CODEC(ZSTD),
    ScopeVersion String CODEC(ZSTD),
    SpanAttributes Map(LowCardinality(String), String) CODEC(ZSTD),
    Duration UInt64 CODEC(ZSTD),
    StatusCode LowCardinality(String),
    StatusMessage String,
    Events Nested(Timestamp DateTime64(9), Name LowCardinality(String), Attributes Map(LowCardinality(String), String)),
    Links Nested(TraceId String, SpanId String, TraceState String, Attributes Map(LowCardinality(String), String))
)
ENGINE = MergeTree
PARTITION BY toDate(Timestamp, 'UTC')
ORDER BY (TraceId, Timestamp)
COMMENT 'spanledger schema 1';

-- Two questions reach beyond the period of a query. Each has a small table, which is filled as the spans arrive.
-- No value may raise an error on its way there, or its whole batch would be refused and retried without end.

-- The time so many nanoseconds after another. Unlike `addNanoseconds`, this cannot fail on a wild time.
CREATE OR REPLACE FUNCTION spanledger_after AS (time, nanoseconds) ->
    fromUnixTimestamp64Nano(toUnixTimestamp64Nano(time) + toInt64(nanoseconds), 'UTC');

-- The five fields of `spanledger.running_totals`, or none if the text is damaged. A later release may add fields.
CREATE OR REPLACE FUNCTION spanledger_running_totals AS (text) ->
    extractGroups(text, '^([0-9a-f]{16}) ([0-9]{1,15}) ([0-9]{1,22}) (-?[0-9]{1,12}) (-?[0-9]{1,12})(?: |$)');

-- A count or a price, or NULL if the text is neither. The exporter writes every value as text.
CREATE OR REPLACE FUNCTION spanledger_amount AS (text) ->
    if(toFloat64OrNull(text) BETWEEN 0 AND 1e12, toFloat64OrNull(text), NULL);

CREATE OR REPLACE FUNCTION spanledger_picodollars AS (dollars) -> toInt128(round(ifNull(dollars, 0) * 1e12));

-- Has another process recorded the same background response or batch, perhaps weeks apart?
CREATE TABLE IF NOT EXISTS spanledger.response_records
(
    response_id String,
    trace_id String,
    span_id String,
    start DateTime64(9, 'UTC'),
    end DateTime64(9, 'UTC'),
    retrievable Bool,
    usage Enum('reported' = 0, 'guessed' = 1, 'none' = 2) -- best first
)
ENGINE = MergeTree
PARTITION BY toYYYYMM(start)
ORDER BY response_id
COMMENT 'spanledger schema 1';

CREATE MATERIALIZED VIEW IF NOT EXISTS spanledger.fill_response_records TO spanledger.response_records AS
WITH
    toUInt64OrZero(SpanAttributes['gen_ai.usage.input_tokens']) AS input_tokens,
    toUInt64OrZero(SpanAttributes['gen_ai.usage.output_tokens']) AS output_tokens
SELECT
    SpanAttributes['gen_ai.response.id'] AS response_id,
    TraceId AS trace_id,
    SpanId AS span_id,
    Timestamp AS start,
    spanledger_after(Timestamp, Duration) AS end,
    SpanAttributes['spanledger.usage.retrievable'] = 'true' AS retrievable,
    multiIf(
        SpanAttributes['spanledger.usage.source'] IN ('estimated', 'unmetered'), 'guessed',
        input_tokens + output_tokens > 0, 'reported',
        'none'
    ) AS usage
FROM spanledger.otel_traces
-- A call without reported usage needs no mark, as the first release did not mark an estimate as retrievable.
WHERE SpanAttributes['spanledger.kind'] = 'model_call' AND response_id != '' AND (retrievable OR usage != 'reported');

-- Has a process recorded calls that never arrived? A row holds one span's `spanledger.running_totals`.
CREATE TABLE IF NOT EXISTS spanledger.running_totals
(
    day Date, -- of `previous_end`, which rises with the count of calls
    process String CODEC(ZSTD),
    service LowCardinality(String),
    calls_before Int64 CODEC(Delta, ZSTD), -- without the span itself
    calls_after Int64 CODEC(Delta, ZSTD),
    picodollars_before Int128 CODEC(ZSTD),
    picodollars_after Int128 CODEC(ZSTD),
    first_end DateTime64(9, 'UTC') CODEC(Delta, ZSTD), -- of the process's first call
    previous_end DateTime64(9, 'UTC') CODEC(Delta, ZSTD), -- of its latest call before this span
    end DateTime64(9, 'UTC') CODEC(Delta, ZSTD),
    -- A query reads only these two rows of each process for a day outside its period.
    PROJECTION first_and_last
    (
        SELECT
            day,
            process,
            service,
            min((calls_before, calls_after, picodollars_before, picodollars_after, first_end, previous_end, end)),
            max((calls_before, calls_after, picodollars_before, picodollars_after, first_end, previous_end, end))
        GROUP BY day, process, service
    )
)
ENGINE = MergeTree
PARTITION BY day
ORDER BY (process, calls_before)
COMMENT 'spanledger schema 1';

CREATE MATERIALIZED VIEW IF NOT EXISTS spanledger.fill_running_totals TO spanledger.running_totals AS
WITH
    spanledger_running_totals(SpanAttributes['spanledger.running_totals']) AS fields,
    SpanAttributes['spanledger.kind'] IN ('model_call', 'charge') AS counts_itself,
    spanledger_amount(SpanAttributes['spanledger.cost_usd']) AS own_dollars
SELECT
    toDate(previous_end, 'UTC') AS day,
    fields[1] AS process,
    ServiceName AS service,
    calls_after - counts_itself AS calls_before,
    toInt64OrZero(fields[2]) AS calls_after,
    picodollars_after - spanledger_picodollars(own_dollars) AS picodollars_before,
    toInt128OrZero(fields[3]) AS picodollars_after,
    spanledger_after(Timestamp, toInt64OrZero(fields[4]) * 1000000) AS first_end,
    spanledger_after(Timestamp, toInt64OrZero(fields[5]) * 1000000) AS previous_end,
    greatest(spanledger_after(Timestamp, Duration), previous_end) AS end
FROM spanledger.otel_traces
WHERE notEmpty(fields);
