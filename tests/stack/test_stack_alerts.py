"""From short jobs and several workers to Prometheus and the webhook."""

from contextlib import ExitStack

import pytest
from stack_jaeger import assert_link_finds
from stack_programs import eventually, fetch
from stack_runs import CALL_COST, taking_turns, turns

EXHAUSTED = "SpanledgerBudgetExhausted"
BREACH = {"name": "breach", "budget": {"name": "small", "tokens": 500}}


def wait_for_total(stack, selector, expected):
    def counted():
        assert stack.total(selector) == pytest.approx(expected)

    eventually(counted)


def test_a_budget_span_is_enough_to_fire_when_the_app_exports_no_metrics(stack):
    turns(stack, "no-metrics", [BREACH], OTEL_METRICS_EXPORTER="none")
    assert_link_finds(stack.webhook.wait_for(EXHAUSTED, "no-metrics"), ["invoke_agent breach"])
    assert not stack.query('spanledger_budget_events_total{service_name="no-metrics"}')


def test_a_budget_alert_links_to_the_runbook(stack):
    turns(stack, "on-call", [BREACH])
    page = fetch(stack.webhook.wait_for(EXHAUSTED, "on-call")["annotations"]["runbook_url"])
    assert "spanledger budgets reset" in str(page)


def test_the_counter_is_enough_to_fire_when_the_app_exports_no_spans(stack):
    turns(stack, "no-spans", [BREACH], OTEL_TRACES_SAMPLER="always_off")
    assert stack.webhook.wait_for(EXHAUSTED, "no-spans")["labels"]["spanledger_budget_name"] == "small"
    assert not stack.query('spanledger_budget_spans_total{service_name="no-spans"}')


def test_a_trace_that_the_app_sampled_out_still_brings_its_budget_span(stack):
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}
    turns(stack, "sampled-out", [BREACH], OTEL_METRICS_EXPORTER="none", **sampler)
    alert = stack.webhook.wait_for(EXHAUSTED, "sampled-out")
    assert_link_finds(alert, ["budget warning"])


def test_a_link_works_with_a_namespace_and_awkward_names(stack):
    plan = [{"name": "breach", "budget": {"name": 'R&D "büro" #1', "tokens": 500}}, BREACH | {"name": "other"}]
    turns(stack, "help & care", plan, OTEL_RESOURCE_ATTRIBUTES="service.namespace=shop")

    def both():
        alerts = {a["labels"]["spanledger_budget_name"]: a for a in stack.webhook.alerts(EXHAUSTED, "help & care")}
        assert len(alerts) == 2
        return alerts

    assert_link_finds(eventually(both)['R&D "büro" #1'], ["invoke_agent breach"])


def test_both_sources_spell_a_limit_alike(stack):
    limits = [{"cost_usd": 0.00001}, {"cost_usd": 0.0025}, {"tokens": 500}, {"tokens": 2_000_000, "warn_at": 0.0001}]
    turns(stack, "limits", [{"name": "turn", "budget": limit} for limit in limits])

    def spelt():
        for source in ("spans", "events"):
            rows = stack.query(f'spanledger_budget_{source}_total{{service_name="limits"}}')
            assert {labels["spanledger_budget_max"] for labels, _ in rows} == {"1e-05", "0.0025", "500", "2000000"}

    eventually(spelt)


def test_workers_that_share_an_instance_id_do_not_overwrite_each_other(stack):
    with ExitStack() as workers:
        for count in (1, 2, 4):
            same_id = {"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod-1"}
            workers.enter_context(taking_turns(stack, "workers", [BREACH] * count, **same_id))
    ours = 'service_name="workers"'
    wait_for_total(stack, f'spanledger_turns_total{{{ours}, instance="pod-1"}}', 7)
    wait_for_total(stack, f"spanledger_cost_total{{{ours}}}", 7 * CALL_COST)
    wait_for_total(stack, f'gen_ai_client_token_usage_sum{{{ours}, gen_ai_token_type="input"}}', 7000)
    for source in ("spans", "events"):
        wait_for_total(stack, f'spanledger_budget_{source}_total{{{ours}, spanledger_budget_state="exhausted"}}', 7)


def test_a_worker_keeps_its_series_from_one_export_to_the_next(stack):
    selector = 'spanledger_cost_total{service_name="steady"}'
    with taking_turns(stack, "steady", [{"name": "turn", "calls": 3, "wait": True}], OTEL_METRIC_EXPORT_INTERVAL="200"):
        wait_for_total(stack, selector, CALL_COST)
    wait_for_total(stack, selector, 3 * CALL_COST)
    assert len(stack.query(selector)) == 1


def test_tenant_keys_stay_out_of_metrics(stack):
    budget = {"name": "daily", "per": "tenant.id", "window": "day", "tokens": 500}
    turns(stack, "tenants", [{"name": "turn", "tenant": "acme-secret", "budget": budget}])
    for source in ("spans", "events"):
        selector = f'spanledger_budget_{source}_total{{service_name="tenants", spanledger_budget_state="exhausted"}}'
        wait_for_total(stack, selector, 1)
    assert "acme-secret" not in fetch(f"{stack.url(8889)}/metrics")


def test_one_short_job_fires_every_other_alert_and_each_resolves(stack, tmp_path):
    (tmp_path / "prices.toml").write_text("[prices.dear-model]\ninput_mtok = 6000\noutput_mtok = 0\n")
    plan = [
        {"name": "failed", "calls": 0, "end": "failed"},
        {"name": "cut", "calls": 0, "end": "incomplete"},
        {"name": "unpriced", "model": "house-model", "end": "failed"},
        {"name": "dear", "model": "dear-model"},
        {"name": "silent", "model": "gpt-4o-mini"},
    ]
    turns(stack, "job", plan, SPANLEDGER_CONFIG=str(tmp_path / "prices.toml"))
    expected = {
        "SpanledgerUnfinishedTurnsRising": ("60% of recent turns", ["failed", "cut", "unpriced"]),
        "SpanledgerFastSpend": ("spent $6.00", ["unpriced", "dear", "silent"]),
        "SpanledgerUsageUnpriced": ("model house-model has no price", ["unpriced"]),
        "SpanledgerUsageEstimated": ("calls to gpt-4o-mini reported no usage", ["silent"]),
    }
    for name, (words, found) in expected.items():
        alert = stack.webhook.wait_for(name, "job")
        assert words in alert["annotations"]["summary"]
        assert_link_finds(alert, [f"invoke_agent {turn}" for turn in found])
    for name in expected:
        stack.webhook.wait_for(name, "job", "resolved")
    assert not stack.webhook.alerts(EXHAUSTED, "job")


def test_a_breach_after_the_collector_restarts_fires_again(stack):
    turns(stack, "restart", [BREACH], OTEL_METRICS_EXPORTER="none")
    stack.webhook.wait_for(EXHAUSTED, "restart", "resolved")
    stack.stop("collector")
    stack.start("collector")
    stack.webhook.received.clear()
    # The new count is 1, like the old one.
    turns(stack, "restart", [BREACH], OTEL_METRICS_EXPORTER="none")
    stack.webhook.wait_for(EXHAUSTED, "restart")
