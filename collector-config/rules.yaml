# increase() never counts a series' first value, so it misses the first breach of a budget and all that a short
# job does. These rules take a counter's latest value less its value before the window, or less nothing if it is
# new. That is exact because collector.yaml gives each run of a counter its own series.
#
# The links say localhost:16686. Replace that with the address at which your readers open Jaeger, and
# the runbook's address with that of your own copy of docs/runbook.md.

groups:
  - name: spanledger-budgets
    rules:
      - record: service:spanledger_budget_spans:new5m
        expr: |
          sum by (service_name, spanledger_budget_name, spanledger_budget_state, spanledger_budget_dimension, spanledger_budget_max) (
            last_over_time(spanledger_budget_spans_total[5m]) - last_over_time(spanledger_budget_spans_total[1h] offset 5m)
            or last_over_time(spanledger_budget_spans_total[5m])
          )

      - record: service:spanledger_budget_events:new5m
        expr: |
          sum by (service_name, spanledger_budget_name, spanledger_budget_state, spanledger_budget_dimension, spanledger_budget_max) (
            last_over_time(spanledger_budget_events_total[5m]) - last_over_time(spanledger_budget_events_total[1h] offset 5m)
            or last_over_time(spanledger_budget_events_total[5m])
          )

      # Either source is enough: spans come sooner, and the app's counter comes whatever its sampler does.
      - record: service:spanledger_budget_breaches:new5m
        expr: |
          service:spanledger_budget_spans:new5m > service:spanledger_budget_events:new5m
          or service:spanledger_budget_events:new5m
          or service:spanledger_budget_spans:new5m

      - alert: SpanledgerBudgetExhausted
        expr: service:spanledger_budget_breaches:new5m{spanledger_budget_state="exhausted", spanledger_budget_dimension!="tool_repeats"} > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.service_name }}: budget {{ $labels.spanledger_budget_name }} is exhausted
            (limit: {{ $labels.spanledger_budget_dimension }} = {{ $labels.spanledger_budget_max }})
          jaeger: &budget_search >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            printf `{"spanledger.budget.state":%q,"spanledger.budget.name":%q}`
            $labels.spanledger_budget_state $labels.spanledger_budget_name | urlquery }}
          runbook_url: &runbook http://localhost:9090/user/runbook.md

      # This limit concerns one turn and uses up nobody's allowance, so it has its own alert in place of the one above.
      - alert: SpanledgerToolRepeating
        expr: service:spanledger_budget_breaches:new5m{spanledger_budget_state="exhausted", spanledger_budget_dimension="tool_repeats"} > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }}: an agent keeps asking for the same tool call
            (budget {{ $labels.spanledger_budget_name }}, limit: tool_repeats = {{ $labels.spanledger_budget_max }})
          jaeger: *budget_search
          runbook_url: *runbook

      - alert: SpanledgerBudgetWarning
        expr: service:spanledger_budget_breaches:new5m{spanledger_budget_state="warning"} > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }}: budget {{ $labels.spanledger_budget_name }} is nearly used up
            (limit: {{ $labels.spanledger_budget_dimension }} = {{ $labels.spanledger_budget_max }})
          jaeger: *budget_search
          runbook_url: *runbook

      - record: service_cause:spanledger_budget_refusals:new5m
        expr: |
          sum by (service_name, spanledger_budget_name, spanledger_budget_cause) (
            last_over_time(spanledger_budget_refusals_total[5m]) - last_over_time(spanledger_budget_refusals_total[1h] offset 5m)
            or last_over_time(spanledger_budget_refusals_total[5m])
          )

      # A spent budget has its own alert. This one lasts while the refusals do, and the span serves an app with no metrics.
      - alert: SpanledgerBudgetRefusing
        expr: |
          service_cause:spanledger_budget_refusals:new5m{spanledger_budget_cause!="spent"} > 0
          or on (service_name, spanledger_budget_name)
          sum by (service_name, spanledger_budget_name) (service:spanledger_budget_spans:new5m{spanledger_budget_state="refused"}) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.service_name }}: budget {{ $labels.spanledger_budget_name }} refuses calls,
            though it is not exhausted{{ with $labels.spanledger_budget_cause }} (cause: {{ . }}){{ end }}
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            printf `{"spanledger.budget.state":"refused","spanledger.budget.name":%q}`
            $labels.spanledger_budget_name | urlquery }}
          runbook_url: *runbook

      # These two are silent unless the Collector runs with collector-budget-keys.yaml.
      - alert: SpanledgerBudgetKeyExhausted
        expr: |
          sum by (service_name, spanledger_budget_name, spanledger_budget_key, spanledger_budget_dimension, spanledger_budget_max) (
            last_over_time(spanledger_budget_key_spans_total{otel_metric_overflow=""}[5m])
              - last_over_time(spanledger_budget_key_spans_total[1h] offset 5m)
            or last_over_time(spanledger_budget_key_spans_total{otel_metric_overflow=""}[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }}: budget {{ $labels.spanledger_budget_name }} is exhausted
            for {{ $labels.spanledger_budget_key }}
            (limit: {{ $labels.spanledger_budget_dimension }} = {{ $labels.spanledger_budget_max }})
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            printf `{"spanledger.budget.state":"exhausted","spanledger.budget.name":%q,"spanledger.budget.key":%q}`
            $labels.spanledger_budget_name $labels.spanledger_budget_key | urlquery }}
          runbook_url: *runbook

      - alert: SpanledgerBudgetKeyWarning
        expr: |
          sum by (service_name, spanledger_budget_name, spanledger_budget_key, spanledger_budget_dimension, spanledger_budget_max) (
            last_over_time(spanledger_budget_key_warnings_total{otel_metric_overflow=""}[5m])
              - last_over_time(spanledger_budget_key_warnings_total[1h] offset 5m)
            or last_over_time(spanledger_budget_key_warnings_total{otel_metric_overflow=""}[5m])
          ) > 0
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.service_name }}: budget {{ $labels.spanledger_budget_name }} is nearly used up
            for {{ $labels.spanledger_budget_key }}
            (limit: {{ $labels.spanledger_budget_dimension }} = {{ $labels.spanledger_budget_max }})
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            printf `{"spanledger.budget.state":"warning","spanledger.budget.name":%q,"spanledger.budget.key":%q}`
            $labels.spanledger_budget_name $labels.spanledger_budget_key | urlquery }}
          runbook_url: *runbook

  - name: spanledger-turns
    rules:
      - record: service_outcome:spanledger_turns:new15m
        expr: |
          sum by (service_name, spanledger_outcome) (
            last_over_time(spanledger_turns_total[15m]) - last_over_time(spanledger_turns_total[1h] offset 15m)
            or last_over_time(spanledger_turns_total[15m])
          )

      - record: service:spanledger_turns:new15m
        expr: sum by (service_name) (service_outcome:spanledger_turns:new15m)

      - record: service:spanledger_unfinished_turns:new15m
        expr: sum by (service_name) (service_outcome:spanledger_turns:new15m{spanledger_outcome=~"failed|incomplete"})

      - record: service:spanledger_unfinished_turns:share15m
        expr: service:spanledger_unfinished_turns:new15m / (service:spanledger_turns:new15m > 0)

      # The last hour is left out, so that an incident does not at once become what is usual.
      - record: service:spanledger_unfinished_turns:usual_share
        expr: |
          sum_over_time(service:spanledger_unfinished_turns:new15m[1d] offset 1h)
          / (sum_over_time(service:spanledger_turns:new15m[1d] offset 1h) > 0)

      - alert: SpanledgerUnfinishedTurnsRising
        expr: |
          (
            service:spanledger_unfinished_turns:share15m > 0.1
              unless service:spanledger_unfinished_turns:share15m <= 2 * service:spanledger_unfinished_turns:usual_share
            or service:spanledger_unfinished_turns:share15m > 0.5
          )
          and service:spanledger_unfinished_turns:new15m >= 3
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }}: {{ humanizePercentage $value }} of recent turns failed or are incomplete
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            urlquery `{"spanledger.completed":"false"}` }}

  - name: spanledger-spend
    rules:
      - record: service:spanledger_cost_usd:new15m
        expr: |
          sum by (service_name) (
            last_over_time(spanledger_cost_total[15m]) - last_over_time(spanledger_cost_total[1h] offset 15m)
            or last_over_time(spanledger_cost_total[15m])
          )

      - alert: SpanledgerFastSpend
        # US dollars in 15 minutes. Set it to what would surprise you.
        expr: service:spanledger_cost_usd:new15m > 5
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.service_name }}: spent ${{ printf "%.2f" $value }} in 15 minutes'
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            urlquery `{"spanledger.kind":"model_call"}` }}

      - record: service_model:spanledger_inexact_calls:new15m
        expr: |
          sum by (service_name, spanledger_inexact, gen_ai_request_model) (
            last_over_time(spanledger_inexact_calls_total[15m]) - last_over_time(spanledger_inexact_calls_total[1h] offset 15m)
            or last_over_time(spanledger_inexact_calls_total[15m])
          )

      - alert: SpanledgerUsageUnpriced
        expr: service_model:spanledger_inexact_calls:new15m{spanledger_inexact="unpriced"} > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }}: model {{ $labels.gen_ai_request_model }} has no price,
            so cost totals leave it out
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            printf `{"spanledger.unpriced":"true","gen_ai.request.model":%q}` $labels.gen_ai_request_model | urlquery }}

      - alert: SpanledgerUsageEstimated
        expr: service_model:spanledger_inexact_calls:new15m{spanledger_inexact="estimated"} > 0
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.service_name }}: calls to {{ $labels.gen_ai_request_model }} reported no usage,
            so their tokens and cost are estimates
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            printf `{"spanledger.usage.source":"estimated","gen_ai.request.model":%q}`
            $labels.gen_ai_request_model | urlquery }}

      - alert: SpanledgerUsageUnmetered
        expr: service_model:spanledger_inexact_calls:new15m{spanledger_inexact="unmetered"} > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.service_name }}: calls that can be billed had no usage that we can read,
            so totals are not exact
          jaeger: >-
            http://localhost:16686/search?service={{ urlquery $labels.service_name }}&tags={{
            urlquery `{"spanledger.usage.source":"unmetered"}` }}
