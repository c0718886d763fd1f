"""From the unchanged example to Jaeger and the webhook."""

import json
import re

import pytest
from stack_jaeger import assert_link_finds, search, wait_for_turns
from stack_programs import ROOT, eventually
from stack_runs import demo, turns

SEARCHES = {
    "spanledger.completed=false": {"refund", "stopped", "cut", "broken"},
    "spanledger.kind=turn spanledger.outcome=failed": {"refund", "broken"},
    "spanledger.kind=turn spanledger.outcome=incomplete": {"stopped", "cut"},
    "spanledger.failure.reason=output_truncated": {"cut"},
    "spanledger.budget.exhausted=true": {"audit", "stopped"},
    "spanledger.budget.state=warning": {"audit", "stopped"},
    "spanledger.budget.state=exhausted spanledger.budget.name=default": {"audit"},
    "spanledger.kind=tool_call spanledger.outcome=failed": {"refund"},
    "spanledger.total.exact=false": {"silent", "unpriced"},
    "spanledger.usage.source=estimated": {"silent"},
    "spanledger.unpriced=true": {"unpriced"},
    "gen_ai.request.model=gpt-4o-mini": {"answer"},
    "gen_ai.conversation.id=thread-7": {"cut"},
    "tenant.id=acme": {"broken"},
}


@pytest.fixture(scope="module")
def example(stack):
    demo(stack, "demo", SPANLEDGER_BUDGET="model_calls=4")
    return wait_for_turns(stack, "demo", 3)


@pytest.fixture(scope="module")
def other_turns(stack):
    plan = [
        {"name": "stopped", "calls": 3, "budget": {"model_calls": 2, "action": "stop"}},
        {"name": "cut", "end": "incomplete", "conversation": "thread-7"},
        {"name": "broken", "end": "failed", "tenant": "acme"},
        {"name": "silent", "tenant": "globex"},
        {"name": "unpriced", "model": "house-model"},
    ]
    turns(stack, "other", plan)
    return wait_for_turns(stack, "other", len(plan))


def test_the_tree_has_rounds_tools_and_a_side_call(example):
    assert example["invoke_agent answer"].outline() == [
        "invoke_agent answer",
        "  chat gpt-4o",
        "  tool_round",
        "    execute_tool find_order",
        "    execute_tool search_help",
        "      chat gpt-4o-mini",
        "  chat gpt-4o",
    ]


def test_a_failed_turn_shows_what_it_spent_and_why_it_stopped(example):
    trace = example["invoke_agent refund"]
    # The example's script bills 398 and 455 input tokens, and 19 output tokens for each reply with one tool call.
    tokens_in, tokens_out = 398 + 455, 2 * 19
    cost = (tokens_in * 2.50 + tokens_out * 10.00) / 1e6
    expected = {
        "error": True,
        "error.type": "ConnectionError",
        "spanledger.outcome": "failed",
        "spanledger.completed": False,
        "spanledger.total.input_tokens": tokens_in,
        "spanledger.total.output_tokens": tokens_out,
        "spanledger.total.cost_usd": pytest.approx(cost),
        "spanledger.total.model_calls": 2,
        "spanledger.total.tool_calls": 2,
        "spanledger.total.exact": True,
    }
    assert {name: trace.tags.get(name) for name in expected} == expected
    assert json.loads(trace.tags["spanledger.total.by_model"])["gpt-4o-2024-08-06"]["input_tokens"] == tokens_in
    assert [call["gen_ai.usage.input_tokens"] for call in trace.named("chat gpt-4o")] == [398, 455]
    assert "ConnectionError" in trace.tags["otel.status_description"]
    assert f"{tokens_in + tokens_out} tokens" in trace.tags["otel.status_description"]


def test_a_turn_that_passes_its_budget_has_a_warning_and_an_exhaustion(example):
    trace = example["invoke_agent audit"]
    (warning,), (exhausted,) = trace.named("budget warning"), trace.named("budget exhausted")
    assert (warning["spanledger.budget.used"], warning.get("error")) == (4, None)
    assert (exhausted["spanledger.budget.used"], exhausted["spanledger.budget.max"], exhausted["error"]) == (5, 4, True)
    assert (trace.tags["spanledger.outcome"], trace.tags["spanledger.budget.exhausted"]) == ("completed", True)


def test_the_documented_searches_are_the_ones_tested():
    page = (ROOT / "docs/jaeger.md").read_text().partition("## Searches worth saving")[2].partition("\n## ")[0]
    assert re.findall(r"^\|.*\| `(.+)` \|$", page, re.MULTILINE) == list(SEARCHES)


@pytest.mark.usefixtures("example", "other_turns")
@pytest.mark.parametrize("typed", SEARCHES)
def test_a_documented_search_finds_its_turns_and_no_others(stack, typed):
    tags = dict(pair.split("=") for pair in typed.split())
    found = [*search(stack, "demo", tags), *search(stack, "other", tags)]
    assert {trace.name.removeprefix("invoke_agent ") for trace in found} == SEARCHES[typed]


@pytest.mark.usefixtures("example")
@pytest.mark.parametrize(
    ("name", "state"), [("SpanledgerBudgetExhausted", "exhausted"), ("SpanledgerBudgetWarning", "nearly used up")]
)
def test_the_webhook_gets_the_first_breach_with_a_link_and_then_its_resolution(stack, name, state):
    alert = stack.webhook.wait_for(name, "demo")
    assert alert["annotations"]["summary"] == f"demo: budget default is {state} (limit: model_calls = 4)"
    assert_link_finds(alert, ["invoke_agent audit"])
    assert stack.webhook.wait_for(name, "demo", "resolved")["fingerprint"] == alert["fingerprint"]


def test_otlp_over_http_brings_the_same_traces_and_metrics(stack, example):
    settings = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url(4318)}
    demo(stack, "over-http", SPANLEDGER_BUDGET="model_calls=4", **settings)
    traces = wait_for_turns(stack, "over-http", 3)
    assert {name: trace.outline() for name, trace in traces.items()} == {
        name: trace.outline() for name, trace in example.items()
    }

    def counted():
        assert stack.total('spanledger_turns_total{service_name="over-http"}') == 3

    eventually(counted)
