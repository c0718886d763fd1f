"""The Collector with tail sampling and with budget keys opted in."""

import re

import pytest
from stack_jaeger import assert_link_finds, search, wait_for_turns
from stack_programs import eventually, fetch, running
from stack_runs import CALL_COST, taking_turns, turns

TROUBLE = {
    "failed": ({"end": "failed"}, []),
    "incomplete": ({"end": "incomplete"}, []),
    "warned": ({"budget": {"tokens": 1200}}, ["budget warning"]),
    "exhausted": ({"budget": {"tokens": 500}}, ["budget exhausted", "budget warning"]),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    overlays = ("collector-tail-sampling.yaml", "collector-budget-keys.yaml")
    with running(tmp_path_factory.mktemp("stack"), *overlays) as stack:
        yield stack


def decisions(stack):
    """How many traces the sampler has kept and dropped, by its own metrics."""
    pattern = r'^otelcol_processor_tail_sampling_global_count_traces_sampled\w*\{.*sampled="(\w+)".*\} (\d+)'
    counts = dict(re.findall(pattern, fetch(f"{stack.url(8888)}/metrics"), re.MULTILINE))
    return int(counts.get("true", 0)), int(counts.get("false", 0))


def wait_for_decisions(stack, before, count):
    def decided():
        kept, dropped = (now - then for now, then in zip(decisions(stack), before, strict=True))
        assert kept + dropped == count
        return kept, dropped

    return eventually(decided)


def test_every_troubled_trace_is_kept_whole_with_a_tenth_of_the_rest_and_all_are_counted(stack):
    plan = [{"name": f"{name}-{n}", **turn} for name, (turn, _) in TROUBLE.items() for n in range(10)]
    plan += [{"name": f"fine-{n}"} for n in range(200)]
    before = decisions(stack)
    turns(stack, "sampled", plan)
    kept, _ = wait_for_decisions(stack, before, len(plan))
    # 20 of the 200 are expected. Fewer than 2 or more than 50 is a chance below one in ten million.
    assert 2 <= kept - 40 <= 50

    def whole():
        traces = wait_for_turns(stack, "sampled", kept)
        for name, (_, budget_spans) in TROUBLE.items():
            for turn in (f"invoke_agent {name}-{n}" for n in range(10)):
                found = sorted(span["operationName"] for span in traces[turn].spans)
                assert found == [*budget_spans, "chat gpt-4o", turn]

    def counted():
        assert stack.total('spanledger_turns_total{service_name="sampled"}') == len(plan)
        assert stack.total('spanledger_budget_spans_total{service_name="sampled"}') == 30

    eventually(whole)
    eventually(counted)


def test_a_turn_longer_than_the_decision_wait_keeps_its_totals_and_budget_spans(stack):
    # One in ten is kept by chance before anything goes wrong, and that one shows nothing here.
    for attempt in range(8):
        service, before = f"long-{attempt}", decisions(stack)
        plan = [{"name": "long", "calls": 2, "wait": True, "end": "failed", "budget": {"tokens": 2000}}]
        with taking_turns(stack, service, plan, OTEL_BSP_SCHEDULE_DELAY="100"):
            _, dropped = wait_for_decisions(stack, before, 1)
        if dropped:
            break
    assert dropped
    trace = wait_for_turns(stack, service, 1)["invoke_agent long"]
    assert trace.outline() == ["invoke_agent long", "  budget warning", "  budget exhausted"]
    assert trace.tags["spanledger.outcome"] == "failed"
    assert trace.tags["spanledger.total.cost_usd"] == pytest.approx(2 * CALL_COST)
    assert_link_finds(stack.webhook.wait_for("SpanledgerBudgetExhausted", service), ["invoke_agent long"])


def tenant_turn(tenant, per="tenant.id"):
    budget = {"name": f"per-{per}", "per": per, "tokens": 500}
    return {"name": tenant, "tenant": tenant, "conversation": f"{tenant}-thread", "budget": budget}


def test_an_alert_names_the_tenant_once_keys_are_opted_in(stack):
    plan = [tenant_turn("acme"), tenant_turn("chatty", "conversation"), tenant_turn("traced", "trace")]
    turns(stack, "keys", plan)
    alert = stack.webhook.wait_for("SpanledgerBudgetKeyExhausted", "keys")
    assert alert["annotations"]["summary"] == "keys: budget per-tenant.id is exhausted for acme (limit: tokens = 500)"
    assert_link_finds(alert, ["invoke_agent acme"])
    rows = stack.query('spanledger_budget_key_spans_total{service_name="keys"}')
    assert [labels["spanledger_budget_key"] for labels, _ in rows] == ["acme"]


def test_a_warning_names_the_tenant_too(stack):
    budget = {"name": "near", "per": "tenant.id", "tokens": 1200}
    turns(stack, "warned-keys", [{"name": "acme", "tenant": "acme", "budget": budget}])
    alert = stack.webhook.wait_for("SpanledgerBudgetKeyWarning", "warned-keys")
    summary = "warned-keys: budget near is nearly used up for acme (limit: tokens = 1200)"
    assert alert["annotations"]["summary"] == summary
    assert_link_finds(alert, ["invoke_agent acme"])
    assert not stack.query('spanledger_budget_key_spans_total{service_name="warned-keys"}')


def test_keys_past_the_bound_share_one_series_and_the_plain_count_stays_exact(stack):
    turns(stack, "many-keys", [tenant_turn(f"tenant-{n}") for n in range(130)])

    def bounded():
        rows = stack.query('spanledger_budget_key_spans_total{service_name="many-keys"}')
        assert [count for labels, count in rows if "spanledger_budget_key" in labels] == [1] * 100
        assert [count for labels, count in rows if "otel_metric_overflow" in labels] == [30]
        plain = stack.query(
            'spanledger_budget_spans_total{service_name="many-keys",spanledger_budget_state="exhausted"}'
        )
        assert [count for _, count in plain] == [130]
        assert len(search(stack, "many-keys", {"spanledger.budget.state": "exhausted"})) == 130

    eventually(bounded)
