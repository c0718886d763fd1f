"""Another tracer's calls are priced from the list, and its counts are never silently passed over."""

import json

import pytest
from report_output import at
from report_spans import call, span, turn

CALL = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "gpt-4o"}
USAGE = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
LIST_PRICE = (1000 * 2.50 + 100 * 10.00) / 1e6
AGENT = {"gen_ai.operation.name": "invoke_agent", **USAGE}
UNPLACED = [
    AGENT,
    {"gen_ai.system": "anthropic", "input_tokens": 40, "output_tokens": 900},
    {"ai.model.id": "gpt-4o", "ai.usage.promptTokens": 40},
    {"model": "gpt-4o", "tokens_in": "40"},
    {"mlflow.chat.tokenUsage": '{"input_tokens": 40}'},
    {"llm.token_count.total": 40},
]


def total(reports, *spans):
    return reports.of(spans).json()["total"]


@pytest.mark.parametrize(
    ("more", "cost", "exact"),
    [
        ({}, LIST_PRICE, True),
        ({"gen_ai.usage.cache_read.input_tokens": 400}, LIST_PRICE - 400 * 1.25 / 1e6, True),
        ({"gen_ai.usage.cost": 0.5}, 0.5, True),
        ({"gen_ai.request.model": "house-model"}, None, False),
    ],
    ids=["listed", "cached", "stated", "not listed"],
)
def test_a_call_is_priced_from_the_list_with_no_option(reports, more, cost, exact):
    found = total(reports, span("chat", None, CALL | USAGE | more))
    assert (found["cost_usd"], found["exact"]) == (pytest.approx(cost), exact)


def test_a_call_has_the_rates_of_its_service_tier_on_its_day(reports):
    priority = span("chat", None, CALL | USAGE | {"openai.response.service_tier": "priority"}, **at("2026-11-02"))
    assert total(reports, priority)["cost_usd"] == pytest.approx((1000 * 4.25 + 100 * 17.00) / 1e6)


def test_what_a_turn_was_charged_comes_before_the_list(reports):
    totals = {"gpt-4o": {"input_tokens": 1000, "output_tokens": 100, "cost_usd": 0.002}}
    root = turn(attributes={"spanledger.total.by_model": json.dumps(totals)})
    assert total(reports, root, span("chat", root, CALL | USAGE))["cost_usd"] == 0.002


@pytest.mark.parametrize("attributes", UNPLACED)
def test_counts_that_cannot_be_placed_are_not_an_exact_zero(reports, attributes):
    found = total(reports, span("llm", None, attributes))
    assert (found["cost_usd"], found["unknown_usage_calls"], found["exact"]) == (None, 1, False)


@pytest.mark.parametrize("attributes", UNPLACED)
def test_counts_around_a_call_that_is_read_raise_no_alarm(reports, attributes):
    first, second = span("llm", None, attributes), span("llm", None, attributes)
    found = total(reports, first, call(first, cost=1.0), second, span("chat", second, CALL | USAGE))
    assert (found["cost_usd"], found["model_calls"], found["exact"]) == (pytest.approx(1 + LIST_PRICE), 2, True)


def test_an_agents_sum_does_not_hide_its_calls_that_have_no_usage(reports):
    agent = span("invoke_agent", None, AGENT)
    assert total(reports, agent, span("chat", agent, CALL), span("chat", agent, CALL))["unknown_usage_calls"] == 2


@pytest.mark.parametrize(
    "attributes",
    [
        {"chunk.tokens": 512},
        {"gen_ai.request.model": "gpt-4o", "gen_ai.request.max_tokens": 100},
        {"model": "gpt-4o", "spanledger.total.input_tokens": 100},
        {"model": "gpt-4o", "input_tokens": 0, "stream_tokens": True},
    ],
)
def test_an_apps_own_figures_are_no_call(reports, attributes):
    found = total(reports, span("work", None, attributes), call())
    assert (found["model_calls"], found["exact"]) == (1, True)
