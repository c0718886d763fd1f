import asyncio
import contextlib
import contextvars
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from calling import Chat
from scripted_provider import Reply, agent_script

import spanledger
from spanledger._core import ledger
from spanledger._grouping import inferred
from spanledger._otel import metrics
from spanledger._support import faults

pytestmark = pytest.mark.slow


def ask(n):
    return [{"role": "user", "content": str(n)}]


async def test_a_thousand_turns_at_once_keep_exact_totals(provider, traces):
    provider.script = lambda asked: Reply(input=int(asked.question))
    api, everyone, sockets = Chat(is_async=True), asyncio.Barrier(1000), asyncio.Semaphore(8)

    async def work(n):
        async with spanledger.turn() as turn:
            await everyone.wait()
            async with sockets:
                await api.create(ask(n))
            await everyone.wait()
        return turn.report.usage.input_tokens

    with spanledger.turn() as outer:
        assert await asyncio.gather(*map(work, range(1000))) == list(range(1000))
    assert outer.report.usage.input_tokens == sum(range(1000))


def test_sixty_four_threads_keep_exact_totals(api, provider, traces):
    provider.script = lambda asked: Reply(input=int(asked.question))
    with spanledger.turn() as turn, ThreadPoolExecutor(64) as pool:
        calls = [pool.submit(contextvars.copy_context().run, api.create, ask(n)) for n in range(1, 257)]
        assert all(call.result() for call in calls)
    assert (turn.report.usage.input_tokens, turn.report.usage.exact) == (sum(range(1, 257)), True)
    assert len({event.path for event in turn.report.events}) == 256


def test_turns_nest_two_hundred_deep(api, provider, traces):
    with contextlib.ExitStack() as stack:
        turns = [stack.enter_context(spanledger.turn(budget=spanledger.Budget(model_calls=9))) for _ in range(200)]
        api.create()
    assert {(turn.report.usage.model_calls, turn.report.budgets[0].used) for turn in turns} == {(1, 1)}
    assert traces.one("model_call")["depth"] == 200


def test_decorated_tools_nest_two_hundred_deep(api, traces):
    @spanledger.tool
    def descend(depth):
        return descend(depth - 1) if depth > 1 else api.create()

    descend(200)
    assert traces.one("model_call")["depth"] == 200


def test_past_the_bounds_detail_is_dropped_and_totals_stay_exact(api, provider, traces, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_EVENTS", 4)
    monkeypatch.setattr(ledger, "MAX_MODELS", 2)
    monkeypatch.setattr(metrics, "MAX_LABEL_VALUES", 3)
    provider.script = lambda asked: Reply(input=10, output=1)
    with spanledger.turn() as turn:
        for n in range(6):
            api.create(model=f"model-{n}")

    report = turn.report
    assert (report.usage.input_tokens, len(report.events), report.dropped_events) == (60, 4, 2)
    assert {model: usage.input_tokens for model, usage in report.by_model.items()} == {
        "model-0": 10,
        "model-1": 10,
        "(other)": 40,
    }
    tokens = traces.points("gen_ai.client.token.usage")
    assert (len(tokens), sum(value for _, value in tokens)) == (8, 66)
    assert ({"spanledger.table": "ledger_events"}, 2) in traces.points("spanledger.dropped")


def test_the_oldest_open_loop_makes_room(api, provider, traces, monkeypatch):
    monkeypatch.setattr(inferred.open_loops, "_limit", 3)
    provider.script = agent_script()
    for _ in range(5):
        api.create(tools=["search"])
    assert [turn["outcome"] for turn in traces.of("turn")] == ["incomplete"] * 2
    assert (len(inferred.open_loops), faults.dropped["open_loops"]) == (3, 2)


def test_nothing_of_ours_keeps_the_apps_exception_alive(api, traces):
    class Own(Exception):
        pass

    try:
        with spanledger.turn(), spanledger.turn():
            raise Own
    except Own as error:
        alive = weakref.ref(error)
    gc.collect()
    assert alive() is None
