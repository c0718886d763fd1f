# OTLP in. Every trace goes to Jaeger; the metrics and a count of budget spans go to Prometheus.
# The collector-*.yaml files add to this one: name them after it, each with its own --config.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4317
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 75
    spike_limit_percentage: 15

  batch:
    send_batch_size: 256
    send_batch_max_size: 256

  filter/only_budget_spans:
    trace_conditions:
      - span.attributes["spanledger.kind"] != "budget"

  transform/before_counting:
    error_mode: ignore
    trace_statements:
      # One count for each service, whichever of its workers sent the span.
      - keep_keys(resource.attributes, ["service.name", "service.namespace"])
      # Written as spanledger's own counter writes it, so that the rules see one budget and not two.
      - set(span.attributes["spanledger.budget.max"], Format("%.15g", [Double(span.attributes["spanledger.budget.max"])]))
      # Budget spans escape head sampling, so their count must not be scaled up by the sampling rate.
      - set(span.trace_state, "")

  transform/label_series:
    error_mode: ignore
    metric_statements:
      - conditions:
          - scope.name == "spanledger" or scope.name == "spanmetricsconnector"
        statements:
          # Prometheus' `job` may have a namespace in front. Jaeger searches by the name alone.
          - set(datapoint.attributes["service.name"], resource.attributes["service.name"])
          # Workers may share a service.instance.id or have none, but each starts its sums at its own nanosecond.
          # With that as a label no worker overwrites another, and no series ever resets. rules.yaml relies on both.
          - set(datapoint.attributes["started"], String(datapoint.start_time_unix_nano))
            where metric.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE
      - statements:
          - replace_pattern(metric.name, "\\.calls$", "") where scope.name == "spanmetricsconnector"

connectors:
  span_metrics/budget:
    namespace: spanledger.budget.spans
    dimensions:
      - name: spanledger.budget.name
      - name: spanledger.budget.state
      - name: spanledger.budget.dimension
      - name: spanledger.budget.max
    exclude_dimensions: [span.name, span.kind, status.code, collector.instance.id]
    histogram:
      disable: true
    add_resource_attributes: true
    aggregation_cardinality_limit: 1000
    series_expiration: 1h
    metrics_flush_interval: 5s

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT:-jaeger:14317}
    tls:
      insecure: true

  prometheus:
    endpoint: ${env:LISTEN_HOST:-127.0.0.1}:8889
    translation_strategy: UnderscoreEscapingWithSuffixes
    without_scope_info: true
    # How long the last export of a process that has ended can still be scraped.
    metric_expiration: 5m

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc/jaeger]
    traces/count:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_budget_spans, transform/before_counting]
      exporters: [span_metrics/budget]
    metrics:
      receivers: [otlp, span_metrics/budget]
      processors: [memory_limiter, transform/label_series]
      exporters: [prometheus]

  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus:
                host: ${env:LISTEN_HOST:-127.0.0.1}
                port: 8888
