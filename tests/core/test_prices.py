import decimal
import random
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from spanledger._core.facts import PICO, Endpoint, Usage
from spanledger._core.price_list import Served
from spanledger._core.prices import Prices

OPENAI, ANTHROPIC = Endpoint("openai"), Endpoint("anthropic")


def dollars(usage, endpoint, model, own=None, requested=None, **served):
    cost = Prices(own or {}).price(usage, endpoint, model, requested, Served(**served)).cost
    return None if cost is None else Decimal(cost) / PICO


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "deepseek"])
def test_our_quick_sum_agrees_with_genai_prices_for_every_listed_model(provider):
    chance, compared = random.Random(provider), 0
    for model in next(found for found in get_snapshot().providers if found.id == provider).models:
        if not model.is_match(model.id):
            continue
        given, written = chance.choice((5_000, 200_000, 200_001, 900_000)), chance.randrange(1, 9000)
        read, cached = chance.randrange(1000), chance.randrange(1000)
        usage = Usage(given, written, read, cached, chance.randint(0, cached), chance.randrange(written))
        counts = genai_prices.Usage(
            input_tokens=given,
            output_tokens=written,
            cache_read_tokens=read,
            cache_write_tokens=cached,
            cache_write_1h_tokens=usage.cache_write_1h,
            output_reasoning_tokens=usage.reasoning,
        )
        right = genai_prices.calc_price(counts, model.id, provider_id=provider).total_price
        assert dollars(usage, Endpoint(provider, host=f"api.{provider}.com"), model.id) == pytest.approx(
            right, abs=Decimal("1e-6")
        ), model.id
        compared += 1
    assert compared > 1


def test_a_long_context_reprices_the_whole_call():
    costs = [dollars(Usage(tokens), ANTHROPIC, "claude-sonnet-4-5") for tokens in (200_000, 200_001)]
    assert costs == [Decimal("0.6"), Decimal("1.200006")]


def test_the_served_tier_is_priced():
    costs = [dollars(Usage(10**6), OPENAI, "gpt-5", tier=tier) for tier in ("flex", "default", "priority")]
    assert costs == [Decimal("0.625"), Decimal("1.25"), Decimal("2.5")]


def test_a_snapshot_that_the_list_lacks_has_its_familys_price():
    assert dollars(Usage(10**6), OPENAI, "gpt-4o-2031-01-01") == Decimal("2.5")


def test_unknown_is_not_zero_and_a_price_of_zero_is_free():
    free = {"Local": {"input_mtok": Decimal(0), "output_mtok": Decimal(0)}}
    assert [dollars(Usage(9, 9), OPENAI, "local", own) for own in (None, free)] == [None, 0]


def test_a_deployments_own_price_comes_before_the_list_and_a_stated_cost_before_both():
    own = {"my-deployment": {"input_mtok": Decimal(1), "output_mtok": Decimal(2), "cache_read_mtok": Decimal("0.5")}}
    assert dollars(Usage(3000, 1000, 1000), OPENAI, "gpt-4o", own, requested="my-deployment") == Decimal("0.0045")
    assert dollars(Usage(3000, stated_cost=7 * PICO), OPENAI, "gpt-4o", own, requested="my-deployment") == 7


def test_the_apps_decimal_context_does_not_round_a_cost():
    with decimal.localcontext(prec=2):
        cost = Prices({}).price(Usage(123_457), OPENAI, "gpt-4o").cost
    assert cost == 123_457 * 2_500_000


DISCOUNT = {"discount": Decimal("0.15")}


@pytest.mark.parametrize(
    ("usage", "endpoint", "model"),
    [
        (Usage(1000, 100, cache_read=800), OPENAI, "gpt-4o-2024-08-06"),
        (Usage(300_000, 100, cache_write=500, web_searches=2), ANTHROPIC, "claude-sonnet-4-5"),
        (Usage(1000, 100), Endpoint("openai", host="eu.api.openai.com"), "gpt-5.4"),
    ],
)
def test_a_discount_comes_off_every_rate_and_fee(usage, endpoint, model):
    assert dollars(usage, endpoint, model, {"*": DISCOUNT}) == dollars(usage, endpoint, model) * Decimal("0.85")


def test_a_discount_leaves_own_rates_stated_costs_and_unknown_models_alone():
    own = {"*": DISCOUNT, "claude-*": {"input_mtok": 1, "output_mtok": 0, **DISCOUNT}}
    searched = Usage(10**6, 0, web_searches=100)  # which the list has at $10 for a thousand
    assert dollars(searched, ANTHROPIC, "claude-sonnet-4-5", own) == Decimal("1.85")
    assert dollars(Usage(1, 1, stated_cost=PICO), OPENAI, "gpt-4o", own) == 1
    assert dollars(Usage(1, 1), OPENAI, "brand-new", own) is None


@pytest.mark.parametrize(
    ("model", "rate"),
    [("gpt-4o-2024-08-06", 4), ("GPT-4o-mini", 3), ("gpt-5", 2), ("o3", 1), ("mine[1m]", 5), ("mine1", 1)],
)
def test_the_most_exact_name_wins(model, rate):
    names = {"gpt-*": 2, "*": 1, "gpt-4o": 4, "gpt-4o*": 3, "mine[1m]*": 5}
    own = {name: {"input_mtok": input_rate, "output_mtok": 0} for name, input_rate in names.items()}
    assert dollars(Usage(10**6, 0), OPENAI, model, own) == rate
