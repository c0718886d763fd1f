# promtool test rules rules.test.yaml
# One sample a minute. `_` is a minute in which the series is not there.
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: the first breach fires from a job that has ended, and resolves
    interval: 1m
    input_series:
      - series: spanledger_budget_spans_total{service_name="help desk", spanledger_budget_name="per turn", spanledger_budget_state="exhausted", spanledger_budget_dimension="cost_usd", spanledger_budget_max="0.5"}
        values: _x10 1x4 stale
    alert_rule_test:
      - { eval_time: 9m, alertname: SpanledgerBudgetExhausted }
      - eval_time: 10m
        alertname: SpanledgerBudgetExhausted
        exp_alerts:
          - exp_labels:
              severity: critical
              service_name: help desk
              spanledger_budget_name: per turn
              spanledger_budget_state: exhausted
              spanledger_budget_dimension: cost_usd
              spanledger_budget_max: "0.5"
            exp_annotations:
              summary: "help desk: budget per turn is exhausted (limit: cost_usd = 0.5)"
              jaeger: http://localhost:16686/search?service=help+desk&tags=%7B%22spanledger.budget.state%22%3A%22exhausted%22%2C%22spanledger.budget.name%22%3A%22per+turn%22%7D
              runbook_url: http://localhost:9090/user/runbook.md
      - { eval_time: 10m, alertname: SpanledgerBudgetWarning }
      - { eval_time: 10m, alertname: SpanledgerToolRepeating }
      - { eval_time: 15m, alertname: SpanledgerBudgetExhausted }
      - { eval_time: 21m, alertname: SpanledgerBudgetExhausted }

  - name: an agent that repeats a tool call fires its own alert and no other, and it resolves
    interval: 1m
    input_series:
      - series: spanledger_budget_events_total{service_name="a", spanledger_budget_name="b", spanledger_budget_state="exhausted", spanledger_budget_dimension="tool_repeats", spanledger_budget_max="3"}
        values: _x10 1x20
    alert_rule_test:
      - { eval_time: 9m, alertname: SpanledgerToolRepeating }
      - eval_time: 10m
        alertname: SpanledgerToolRepeating
        exp_alerts:
          - exp_labels:
              severity: warning
              service_name: a
              spanledger_budget_name: b
              spanledger_budget_state: exhausted
              spanledger_budget_dimension: tool_repeats
              spanledger_budget_max: "3"
            exp_annotations:
              summary: "a: an agent keeps asking for the same tool call (budget b, limit: tool_repeats = 3)"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.budget.state%22%3A%22exhausted%22%2C%22spanledger.budget.name%22%3A%22b%22%7D
              runbook_url: http://localhost:9090/user/runbook.md
      - { eval_time: 10m, alertname: SpanledgerBudgetExhausted }
      - { eval_time: 15m, alertname: SpanledgerToolRepeating }

  - name: a warning fires from the app's counter alone, resolves, and fires again for the next one
    interval: 1m
    input_series:
      - series: spanledger_budget_events_total{service_name="a", spanledger_budget_name="b", spanledger_budget_state="warning", spanledger_budget_dimension="tokens", spanledger_budget_max="9"}
        values: _x10 1x19 2x20
    alert_rule_test:
      - eval_time: 10m
        alertname: SpanledgerBudgetWarning
        exp_alerts: &warning
          - exp_labels:
              severity: warning
              service_name: a
              spanledger_budget_name: b
              spanledger_budget_state: warning
              spanledger_budget_dimension: tokens
              spanledger_budget_max: "9"
            exp_annotations:
              summary: "a: budget b is nearly used up (limit: tokens = 9)"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.budget.state%22%3A%22warning%22%2C%22spanledger.budget.name%22%3A%22b%22%7D
              runbook_url: http://localhost:9090/user/runbook.md
      - { eval_time: 10m, alertname: SpanledgerBudgetExhausted }
      - { eval_time: 29m, alertname: SpanledgerBudgetWarning }
      - { eval_time: 30m, alertname: SpanledgerBudgetWarning, exp_alerts: *warning }
      - { eval_time: 35m, alertname: SpanledgerBudgetWarning }

  - name: refusals for another cause than a spent budget fire once, from the counter or else from the span
    interval: 1m
    input_series:
      - series: spanledger_budget_refusals_total{service_name="a", spanledger_budget_name="b", spanledger_budget_cause="spent"}
        values: 1+1x40
      - series: spanledger_budget_refusals_total{service_name="a", spanledger_budget_name="b", spanledger_budget_cause="outage"}
        values: _x10 3x30
      - series: spanledger_budget_spans_total{service_name="a", spanledger_budget_name="b", spanledger_budget_state="refused"}
        values: _x10 1x19 2x10
    alert_rule_test:
      - { eval_time: 9m, alertname: SpanledgerBudgetRefusing }
      - eval_time: 10m
        alertname: SpanledgerBudgetRefusing
        exp_alerts:
          - exp_labels: { severity: critical, service_name: a, spanledger_budget_name: b, spanledger_budget_cause: outage }
            exp_annotations:
              summary: "a: budget b refuses calls, though it is not exhausted (cause: outage)"
              jaeger: &refused http://localhost:16686/search?service=a&tags=%7B%22spanledger.budget.state%22%3A%22refused%22%2C%22spanledger.budget.name%22%3A%22b%22%7D
              runbook_url: http://localhost:9090/user/runbook.md
      - { eval_time: 20m, alertname: SpanledgerBudgetRefusing }
      - eval_time: 30m
        alertname: SpanledgerBudgetRefusing
        exp_alerts:
          - exp_labels: { severity: critical, service_name: a, spanledger_budget_name: b }
            exp_annotations:
              summary: "a: budget b refuses calls, though it is not exhausted"
              jaeger: *refused
              runbook_url: http://localhost:9090/user/runbook.md

  - name: workers add up, and a breach that both sources report counts once
    interval: 1m
    input_series:
      - { series: 'spanledger_budget_events_total{service_name="a", started="1"}', values: 1x9 3x9 }
      - { series: 'spanledger_budget_events_total{service_name="a", started="2"}', values: _x10 1x9 }
      - { series: 'spanledger_budget_spans_total{service_name="a"}', values: 1x8 4x10 }
    promql_expr_test:
      - expr: sum(service:spanledger_budget_breaches:new5m)
        eval_time: 9m
        exp_samples: [{ labels: "{}", value: 3 }]
      - expr: sum(service:spanledger_budget_breaches:new5m)
        eval_time: 11m
        exp_samples: [{ labels: "{}", value: 3 }]

  - name: an old breach does not fire again after half an hour without scrapes
    interval: 1m
    input_series:
      - { series: 'spanledger_budget_events_total{service_name="a", spanledger_budget_state="exhausted"}', values: 1x9 stale _x30 1x9 }
    alert_rule_test:
      - { eval_time: 42m, alertname: SpanledgerBudgetExhausted }

  - name: a key that was opted in is named, and the overflow series is not
    interval: 1m
    input_series:
      - series: spanledger_budget_key_spans_total{service_name="a", spanledger_budget_name="b", spanledger_budget_key="acme", spanledger_budget_dimension="tokens", spanledger_budget_max="9"}
        values: _x10 1x20
      - { series: 'spanledger_budget_key_spans_total{service_name="a", otel_metric_overflow="true"}', values: _x10 7x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: SpanledgerBudgetKeyExhausted
        exp_alerts:
          - exp_labels:
              severity: warning
              service_name: a
              spanledger_budget_name: b
              spanledger_budget_key: acme
              spanledger_budget_dimension: tokens
              spanledger_budget_max: "9"
            exp_annotations:
              summary: "a: budget b is exhausted for acme (limit: tokens = 9)"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.budget.state%22%3A%22exhausted%22%2C%22spanledger.budget.name%22%3A%22b%22%2C%22spanledger.budget.key%22%3A%22acme%22%7D
              runbook_url: http://localhost:9090/user/runbook.md
      - { eval_time: 15m, alertname: SpanledgerBudgetKeyExhausted }

  - name: a warning names its key too
    interval: 1m
    input_series:
      - series: spanledger_budget_key_warnings_total{service_name="a", spanledger_budget_name="b", spanledger_budget_key="acme", spanledger_budget_dimension="tokens", spanledger_budget_max="9"}
        values: _x10 1x20
      - { series: 'spanledger_budget_key_warnings_total{service_name="a", otel_metric_overflow="true"}', values: _x10 7x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: SpanledgerBudgetKeyWarning
        exp_alerts:
          - exp_labels:
              severity: info
              service_name: a
              spanledger_budget_name: b
              spanledger_budget_key: acme
              spanledger_budget_dimension: tokens
              spanledger_budget_max: "9"
            exp_annotations:
              summary: "a: budget b is nearly used up for acme (limit: tokens = 9)"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.budget.state%22%3A%22warning%22%2C%22spanledger.budget.name%22%3A%22b%22%2C%22spanledger.budget.key%22%3A%22acme%22%7D
              runbook_url: http://localhost:9090/user/runbook.md
      - { eval_time: 15m, alertname: SpanledgerBudgetKeyWarning }

  - name: a short job with unfinished turns fires and resolves; too few, too small a share and cancellations do not
    interval: 1m
    input_series:
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="completed"}', values: _x10 7x4 stale }
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="failed"}', values: _x10 1x4 stale }
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="incomplete"}', values: _x10 2x4 stale }
      - { series: 'spanledger_turns_total{service_name="few", spanledger_outcome="failed"}', values: _x10 2x4 }
      - { series: 'spanledger_turns_total{service_name="small", spanledger_outcome="failed"}', values: _x10 9x4 }
      - { series: 'spanledger_turns_total{service_name="small", spanledger_outcome="completed"}', values: _x10 91x4 }
      - { series: 'spanledger_turns_total{service_name="left", spanledger_outcome="cancelled"}', values: _x10 9x4 }
    alert_rule_test:
      - eval_time: 10m
        alertname: SpanledgerUnfinishedTurnsRising
        exp_alerts:
          - exp_labels: { severity: warning, service_name: a }
            exp_annotations:
              summary: "a: 30% of recent turns failed or are incomplete"
              jaeger: &unfinished http://localhost:16686/search?service=a&tags=%7B%22spanledger.completed%22%3A%22false%22%7D
      - { eval_time: 25m, alertname: SpanledgerUnfinishedTurnsRising }

  - name: a usual share of 15% is quiet, and a rise to 40% fires
    interval: 1m
    input_series:
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="completed"}', values: 0+17x180 3072+12x30 }
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="failed"}', values: 0+3x180 548+8x30 }
    alert_rule_test:
      - { eval_time: 180m, alertname: SpanledgerUnfinishedTurnsRising }
      - eval_time: 200m
        alertname: SpanledgerUnfinishedTurnsRising
        exp_alerts:
          - exp_labels: { severity: warning, service_name: a }
            exp_annotations: { summary: "a: 40% of recent turns failed or are incomplete", jaeger: *unfinished }

  - name: more than half never becomes usual
    interval: 1m
    input_series:
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="completed"}', values: 0+4x180 }
      - { series: 'spanledger_turns_total{service_name="a", spanledger_outcome="failed"}', values: 0+6x180 }
    alert_rule_test:
      - eval_time: 180m
        alertname: SpanledgerUnfinishedTurnsRising
        exp_alerts:
          - exp_labels: { severity: warning, service_name: a }
            exp_annotations: { summary: "a: 60% of recent turns failed or are incomplete", jaeger: *unfinished }

  - name: two short jobs spend fast together, and slow spend is quiet however much it comes to
    interval: 1m
    input_series:
      - { series: 'spanledger_cost_total{service_name="a", started="1"}', values: _x40 3x4 stale }
      - { series: 'spanledger_cost_total{service_name="a", started="2"}', values: _x50 2.5x4 stale }
      - { series: 'spanledger_cost_total{service_name="slow"}', values: 0+0.25x70 }
    alert_rule_test:
      - { eval_time: 49m, alertname: SpanledgerFastSpend }
      - eval_time: 50m
        alertname: SpanledgerFastSpend
        exp_alerts:
          - exp_labels: { severity: critical, service_name: a }
            exp_annotations:
              summary: "a: spent $5.50 in 15 minutes"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.kind%22%3A%22model_call%22%7D
      - { eval_time: 55m, alertname: SpanledgerFastSpend }

  - name: the first unpriced call and the first estimated call fire, and resolve
    interval: 1m
    input_series:
      - { series: 'spanledger_inexact_calls_total{service_name="a", spanledger_inexact="unpriced", gen_ai_request_model="m"}', values: _x10 1x30 }
      - { series: 'spanledger_inexact_calls_total{service_name="a", spanledger_inexact="estimated", gen_ai_request_model="n"}', values: _x10 1x30 }
    alert_rule_test:
      - eval_time: 10m
        alertname: SpanledgerUsageUnpriced
        exp_alerts:
          - exp_labels: { severity: warning, service_name: a, spanledger_inexact: unpriced, gen_ai_request_model: m }
            exp_annotations:
              summary: "a: model m has no price, so cost totals leave it out"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.unpriced%22%3A%22true%22%2C%22gen_ai.request.model%22%3A%22m%22%7D
      - eval_time: 10m
        alertname: SpanledgerUsageEstimated
        exp_alerts:
          - exp_labels: { severity: info, service_name: a, spanledger_inexact: estimated, gen_ai_request_model: "n" }
            exp_annotations:
              summary: "a: calls to n reported no usage, so their tokens and cost are estimates"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.usage.source%22%3A%22estimated%22%2C%22gen_ai.request.model%22%3A%22n%22%7D
      - { eval_time: 25m, alertname: SpanledgerUsageUnpriced }
      - { eval_time: 25m, alertname: SpanledgerUsageEstimated }

  - name: the first unmetered call fires, and resolves
    interval: 1m
    input_series:
      - { series: 'spanledger_inexact_calls_total{service_name="a", spanledger_inexact="unmetered"}', values: _x10 1x30 }
    alert_rule_test:
      - eval_time: 10m
        alertname: SpanledgerUsageUnmetered
        exp_alerts:
          - exp_labels: { severity: warning, service_name: a, spanledger_inexact: unmetered }
            exp_annotations:
              summary: "a: calls that can be billed had no usage that we can read, so totals are not exact"
              jaeger: http://localhost:16686/search?service=a&tags=%7B%22spanledger.usage.source%22%3A%22unmetered%22%7D
      - { eval_time: 25m, alertname: SpanledgerUsageUnmetered }
