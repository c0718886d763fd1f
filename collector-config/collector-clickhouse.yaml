# Keeps every model call in ClickHouse, for the views in the clickhouse-*.sql files:
#   --config=collector.yaml --config=collector-clickhouse.yaml
# It has a pipeline of its own, so the Collector's sampling takes nothing from it.

processors:
  # Any span may name the tenant of a call below it, or stand between a call and its gateway's copy. A query does not.
  filter/without_queries:
    trace_conditions:
      - span.kind == SPAN_KIND_CLIENT
        and (span.attributes["db.system"] != nil or span.attributes["db.system.name"] != nil)
        and span.attributes["spanledger.total.model_calls"] == nil
      - spanevent.name != nil

  # Libraries put prompts under names without end, so this lists what stays.
  transform/only_figures_and_keys:
    error_mode: propagate # What cannot be cleaned is not written.
    trace_statements:
      # Our spans name the keys that the app gave us, such as a turn's attributes. Those are put aside, and back below.
      - set(span.cache["app"], span.attributes) where IsList(span.attributes["spanledger.app_keys"])
      - keep_keys(span.cache["app"], span.attributes["spanledger.app_keys"]) where span.cache["app"] != nil
      - keep_matching_keys(span.attributes, "^(spanledger\\..*|gen_ai\\.(operation|provider|agent|workflow|tool)\\.name|gen_ai\\.(request|response)\\.model|gen_ai\\.usage\\..*_tokens|llm\\.(model_name|token_count\\.(prompt|completion))|embedding\\.model_name|openinference\\.span\\.kind|server\\.address|(.*[._])?id|tenant|team|feature)$")
      - delete_key(span.attributes, "spanledger.failure.facts")
      - merge_maps(span.attributes, span.cache["app"], "upsert") where span.cache["app"] != nil
      # Another tracer may name a span or an agent with the text of its task, or with a URL.
      - delete_matching_keys(span.attributes, "^(gen_ai\\.(agent|workflow|tool)\\.name|server\\.address)$") where span.attributes["spanledger.kind"] == nil
      - set(span.name, "") where span.attributes["spanledger.kind"] == nil
      - set(span.status.message, "")
      - set(span.trace_state, "")
      - set(span.links, nil)
      - keep_keys(scope.attributes, [])
      - delete_matching_keys(resource.attributes, "^(process|container)\\.command(_args|_line)?$")

extensions:
  file_storage/clickhouse:
    directory: ${env:CLICKHOUSE_QUEUE_DIR:-/queue}
    create_directory: true
    fsync: true
    compaction: # gives back the space that an outage took
      directory: ${env:CLICKHOUSE_QUEUE_DIR:-/queue}
      on_rebound: true
      cleanup_on_start: true

exporters:
  clickhouse:
    endpoint: ${env:CLICKHOUSE_ENDPOINT:-http://clickhouse:8123}
    database: spanledger
    username: ${env:CLICKHOUSE_USER:-spanledger}
    password: ${env:CLICKHOUSE_PASSWORD:-}
    # If the exporter made the table, the Collector could not start while ClickHouse is down.
    create_schema: false
    connection_params:
      max_partitions_per_insert_block: "0" # No limit. By default a batch with spans of over 100 days is refused.
    timeout: 30s
    retry_on_failure:
      max_elapsed_time: 0 # No limit. The default would drop a batch after five minutes.
    sending_queue:
      storage: file_storage/clickhouse
      sizer: items
      queue_size: 5000000 # spans
      batch:
        flush_timeout: 5s
        min_size: 10000
        max_size: 50000

service:
  extensions: [file_storage/clickhouse]
  pipelines:
    traces/clickhouse:
      receivers: [otlp]
      # There is no `batch` processor, so that a span is on disk before its sender is told that it has arrived.
      processors: [memory_limiter, filter/without_queries, transform/only_figures_and_keys]
      exporters: [clickhouse]
