# Puts budget keys, such as tenant ids, into metric labels and alerts:
#   --config=collector.yaml --config=collector-budget-keys.yaml
# It is a second count, so that reaching its bound takes nothing from the first.

processors:
  filter/only_exhausted_keys:
    trace_conditions:
      - span.attributes["spanledger.budget.state"] != "exhausted"
      - span.attributes["spanledger.budget.key"] == nil
      # These keys are new for nearly every turn, and would use up the bound.
      - span.attributes["spanledger.budget.per"] == "trace" or span.attributes["spanledger.budget.per"] == "conversation"

connectors:
  span_metrics/budget_keys:
    namespace: spanledger.budget.key.spans
    dimensions:
      - name: spanledger.budget.name
      - name: spanledger.budget.dimension
      - name: spanledger.budget.max
      - name: spanledger.budget.key
    exclude_dimensions: [span.name, span.kind, status.code, collector.instance.id]
    histogram:
      disable: true
    add_resource_attributes: true
    # The bound, for each service. Further keys share one series, labelled otel_metric_overflow="true".
    aggregation_cardinality_limit: 100
    series_expiration: 1h
    metrics_flush_interval: 5s

service:
  pipelines:
    traces/count_keys:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_budget_spans, filter/only_exhausted_keys, transform/before_counting]
      exporters: [span_metrics/budget_keys]
    metrics/keys:
      receivers: [span_metrics/budget_keys]
      processors: [transform/label_series]
      exporters: [prometheus]
