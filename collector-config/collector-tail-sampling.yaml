# For production: --config=collector.yaml --config=collector-tail-sampling.yaml
# Keeps every trace with a budget span or a failed or incomplete turn, and a tenth of the rest.
# The count of budget spans and the metrics have their own pipelines, which are not sampled.

processors:
  tail_sampling:
    # A trace is judged soon after its root span ends, or, at the latest, this long after its first span came.
    decision_wait: 10m
    decision_wait_after_root_received: 30s
    num_traces: 100000
    decision_cache:
      sampled_cache_size: 500000
      non_sampled_cache_size: 500000
    policies:
      - name: trouble
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span: &trouble
            - span.attributes["spanledger.kind"] == "budget"
            - span.attributes["spanledger.kind"] == "turn" and span.attributes["spanledger.outcome"] == "failed"
            - span.attributes["spanledger.kind"] == "turn" and span.attributes["spanledger.outcome"] == "incomplete"
      - name: the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: 10

  # A span that comes after its trace was dropped is dropped too. So the spans that show trouble also go around
  # the sampler, and are removed behind it so that Jaeger gets them once. The two filters are exact opposites.
  filter/only_trouble:
    trace_conditions:
      - span.attributes["spanledger.kind"] != "budget" and span.attributes["spanledger.kind"] != "turn"
      - span.attributes["spanledger.kind"] == "turn"
        and span.attributes["spanledger.outcome"] != "failed" and span.attributes["spanledger.outcome"] != "incomplete"

  filter/without_trouble:
    trace_conditions: *trouble

service:
  pipelines:
    traces:
      processors: [memory_limiter, tail_sampling, filter/without_trouble, batch]
    traces/trouble:
      receivers: [otlp]
      processors: [memory_limiter, filter/only_trouble, batch]
      exporters: [otlp_grpc/jaeger]
