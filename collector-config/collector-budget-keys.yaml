# Puts budget keys, such as tenant ids, into metric labels and alerts:
#   --config=collector.yaml --config=collector-budget-keys.yaml
# Exhaustions and warnings each have a further count, so that one which reaches its bound takes nothing from the others.

processors:
  filter/only_exhausted:
    trace_conditions:
      - span.attributes["spanledger.budget.state"] != "exhausted"

  filter/only_warnings:
    trace_conditions:
      - span.attributes["spanledger.budget.state"] != "warning"

  filter/only_lasting_keys:
    trace_conditions:
      - span.attributes["spanledger.budget.key"] == nil
      # These keys are new for nearly every turn, and would use up the bound.
      - span.attributes["spanledger.budget.per"] == "trace" or span.attributes["spanledger.budget.per"] == "conversation"
      # This limit stops one turn, and leaves the key's budget as it was.
      - span.attributes["spanledger.budget.dimension"] == "tool_repeats"

connectors:
  span_metrics/budget_keys: &count_by_key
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

  span_metrics/warning_keys:
    <<: *count_by_key
    namespace: spanledger.budget.key.warnings

service:
  pipelines:
    traces/count_keys:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_budget_spans, filter/only_exhausted, filter/only_lasting_keys, transform/before_counting]
      exporters: [span_metrics/budget_keys]
    traces/count_warning_keys:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_budget_spans, filter/only_warnings, filter/only_lasting_keys, transform/before_counting]
      exporters: [span_metrics/warning_keys]
    metrics/keys:
      receivers: [span_metrics/budget_keys, span_metrics/warning_keys]
      processors: [transform/label_series]
      exporters: [prometheus]
