import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache
from langchain_drivers import abatch, ainvoke, batch, invoke, over, sync_and_async, tokens
from langchain_models import TextOther, each_model, other, seen_or_not
from langchain_parts import QUESTION, ask, calling, line
from scripted_provider import Reply

import spanledger


@pytest.fixture
def global_cache():
    set_llm_cache(InMemoryCache())
    yield
    set_llm_cache(None)


def sources(traces):
    return [call["usage.source"] for call in traces.of("model_call")]


@each_model
@over(invoke, ainvoke, batch, abatch)
def test_a_hit_is_free_and_is_no_model_call(provider, traces, make, drive):
    model = make(provider, cache=InMemoryCache())
    with spanledger.turn():
        drive(model, QUESTION)
        drive(model, QUESTION)
    assert sources(traces) == ["provider", "cache"]
    assert (traces.of("model_call")[1]["cost_usd"], traces.one("turn")["total.model_calls"]) == (0, 1)
    traces.check_bill(provider)


@seen_or_not
@over(invoke, ainvoke, tokens)
@pytest.mark.parametrize(("cache", "second"), [(None, "cache"), (True, "cache"), (False, "provider")])
def test_the_global_cache_serves_the_models_that_use_it(provider, traces, global_cache, make, drive, cache, second):
    model = make(provider, cache=cache)
    graph = line(think=lambda state: {"messages": [model.invoke(QUESTION)]})
    drive(graph, ask())
    drive(graph, ask())
    assert sources(traces) == ["provider", second]
    traces.check_bill(provider)


@sync_and_async
def test_a_text_models_hit_is_free(provider, traces, global_cache, drive):
    drive(TextOther(server=provider), QUESTION)
    drive(TextOther(server=provider), QUESTION)
    assert sources(traces) == ["provider"]
    traces.check_bill(provider)


@seen_or_not
@sync_and_async
def test_a_spent_budget_refuses_a_miss_and_not_a_hit(provider, traces, make, drive):
    model = make(provider, cache=InMemoryCache())
    with spanledger.turn(budget=spanledger.Budget(model_calls=1, action="stop")):
        assert drive(model, QUESTION).text == drive(model, QUESTION).text
        with pytest.raises(spanledger.BudgetExhausted):
            drive(model, "another question")
    assert sources(traces) == ["provider", "cache", "none"]
    assert len(provider.requests) == 1


@sync_and_async
def test_a_hit_in_the_second_tier_of_a_cache_is_free(provider, traces, drive):
    shared = InMemoryCache()

    class Tiered(InMemoryCache):
        def lookup(self, *key):
            return super().lookup(*key) or shared.lookup(*key)

    drive(other(provider, cache=shared), QUESTION)
    drive(other(provider, cache=Tiered()), QUESTION)
    assert sources(traces) == ["provider", "cache"]


@seen_or_not
def test_a_call_is_billed_though_its_cache_was_asked_out_of_our_sight(provider, traces, make):
    cache = InMemoryCache()
    cache.lookup = lambda prompt, llm_string: None
    line(think=calling(make(provider, cache=cache))).invoke(ask())
    assert traces.one("turn")["total.model_calls"] == 1
    traces.check_bill(provider)


def test_a_truncated_answer_from_the_cache_is_still_incomplete(provider, traces):
    provider.play(Reply(truncated=True))
    model = other(provider, cache=InMemoryCache())
    model.invoke(QUESTION)
    model.invoke(QUESTION)
    assert traces.outline() == ["chat other-large [output_truncated]"] * 2
