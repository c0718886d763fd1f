"""Properties that hold for any mix of calls, on every store. The mixes come from fixed seeds."""

import asyncio
import gc
import random
import threading
from contextlib import suppress
from dataclasses import replace

import httpx  # Older clients let its error out of a cut stream.
import openai
import pytest
from budget_apps import ask, model
from budget_redis import DEADLINE_S, until
from budget_stores import answered, line, reserve, settle, worker
from scripted_provider import Reply
from seeds import each_seed

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets.records import Change, CounterId
from spanledger._budgets.rules import Override
from spanledger._core.budget import DIMENSIONS, Amounts
from spanledger._operations.state import open_operations
from spanledger._support import deferred


async def whole(client, llm, said, cap):
    await ask(client, messages=said, max_tokens=cap)


async def read_stream(client, llm, said, cap):
    async for _ in await ask(client, messages=said, max_tokens=cap, stream=True):
        pass


async def close_stream(client, llm, said, cap):
    async with await ask(client, messages=said, max_tokens=cap, stream=True) as stream:
        await anext(stream)


async def drop_stream(client, llm, said, cap):
    await anext(await ask(client, messages=said, max_tokens=cap, stream=True))


async def never_read_stream(client, llm, said, cap):
    await ask(client, messages=said, max_tokens=cap, stream=True)


async def through_langchain(client, llm, said, cap):
    await llm.ainvoke(said, max_tokens=cap)


async def drop_langchain_stream(client, llm, said, cap):
    await anext(llm.astream(said, max_tokens=cap))


async def drop_stream_in_a_thread(client, llm, said, cap):
    # With a pool of its own. httpcore 1.0 deadlocks, with or without us, if the garbage collector closes a dropped
    # stream while another request holds the lock of the same pool.
    await asyncio.to_thread(lambda: next(ask(openai.OpenAI(max_retries=0), messages=said, max_tokens=cap, stream=True)))


WAYS = [
    whole,
    read_stream,
    close_stream,
    drop_stream,
    never_read_stream,
    through_langchain,
    drop_langchain_stream,
    drop_stream_in_a_thread,
]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@each_seed(4, quick=1)
def test_nothing_stays_reserved_after_errors_cancellations_and_dropped_streams(
    provider, traces, limit, store_url, seed
):
    chance, release = random.Random(seed), threading.Event()
    replies = {
        "fine": Reply(),
        "error": Reply(status=500),
        "cut": Reply(cut=True),
        "silent": Reply(reports_usage=False),
        "slow": Reply(wait=lambda: release.wait(DEADLINE_S)),
        "stalls": Reply(stall=lambda: release.wait(DEADLINE_S)),
    }
    provider.script = lambda asked: replies[asked.question]
    everyone = Budget(tokens=2500, model_calls=1000, action="stop", per="all")
    store = limit(everyone, Budget(cost_usd=0.015, action="stop", per="tenant.id", window="day"))
    counters = []

    async def one_turn(client, llm, tenant, calls):
        async with spanledger.turn(attributes={"tenant.id": tenant}, budget=Budget(tokens=600, action="stop")) as turn:
            counters.extend(applied.counter(store) for applied in turn._turn.budgets)
            tasks = [
                asyncio.create_task(way(client, llm, [{"role": "user", "content": reply}], cap))
                for way, reply, cap, _ in calls
            ]
            for task, (_, reply, _, cancel_after) in zip(tasks, calls, strict=True):
                if reply in ("slow", "stalls") or cancel_after < 0.01:
                    await asyncio.wait([task], timeout=cancel_after)
                    task.cancel()
            for task in tasks:
                with suppress(asyncio.CancelledError, BudgetExhausted, openai.OpenAIError, httpx.TransportError):
                    await task

    async def main(llm):
        def call():
            return chance.choice(WAYS), chance.choice([*replies]), chance.randint(1, 300), chance.random() ** 2 / 5

        async with openai.AsyncOpenAI(max_retries=0) as client:
            turns = [(chance.choice("abc"), [call() for _ in range(4)]) for _ in range(8)]
            await asyncio.gather(*(one_turn(client, llm, *turn) for turn in turns))
            release.set()

    asyncio.run(main(model()))
    until(lambda: (gc.collect(), deferred.drain()) and not open_operations)
    store.flush()
    assert [counter.reserved for counter in counters] == [Amounts()] * 24
    calls = traces.of("model_call")
    estimated = sum(
        (c.get("usage.estimated_input_tokens") or 0) + (c.get("usage.estimated_output_tokens") or 0) for c in calls
    )
    charged = estimated + sum(sum(call.tokens) for call in calls)
    assert counters[0].used.tokens == charged > 0
    if store_url:
        other = worker(store_url, store.clock)
        answered(other.refresh, [seen := line(other, replace(everyone, name="all"))])
        assert (seen.counter.used.tokens, seen.counter.reserved_elsewhere) == (charged, Amounts())


@each_seed(20, quick=5)
def test_several_workers_decide_as_one_process_does(shared_url, seed):
    """The rules are written twice, in Python and in Lua."""
    chance = random.Random(seed)
    budgets = [
        Budget(
            **{name: chance.randint(0, 40) for name in chance.sample(DIMENSIONS[1:], 2)},
            cost_usd=chance.choice([None, 60e-9]),
            keep_back=chance.choice([0, 0.25]),
            per="all",
            name=name,
        )
        for name in "abc"
    ]
    alone, fleet = worker(None), [worker(shared_url) for _ in range(3)]
    in_flight = []
    for _ in range(60):
        amounts = Amounts(*(chance.choice([0, chance.randint(1, 9)]) for _ in DIMENSIONS))
        if chance.random() < 0.1:
            counter = CounterId.at(chance.choice(budgets), None, 0)
            override = Override(chance.choice(DIMENSIONS), chance.randint(0, 60), None)
            change = chance.choice([Change("reset"), Change("clear"), *[Change("set", (override,))] * 2])
            answers = [store.change(counter, change) for store in (alone, chance.choice(fleet))]
            assert all(answer.wait(DEADLINE_S) for answer in answers)
            assert len({(answer.result.used, frozenset(answer.result.overrides)) for answer in answers}) == 1
            continue
        if in_flight and chance.random() < 0.4:
            stores, lines, requested = in_flight.pop(chance.randrange(len(in_flight)))
            for store, own in zip(stores, lines, strict=True):
                settle(store, own, amounts.metered().plus(requested.counts()))
        else:
            # A cluster asks its shards in turn, so it names only the first budget that refuses.
            most = 2 if shared_url.endswith(("/0", ".db")) else 1
            stores, asked = (alone, chance.choice(fleet)), chance.sample(budgets, chance.randint(1, most))
            wrapping_up, least = chance.random() < 0.2, amounts._replace(output_tokens=min(1, amounts.output_tokens))
            enforced = [True, chance.random() < 0.8]
            lines = [
                [line(store, budget, enforced=enforced[n], wrapping_up=wrapping_up) for n, budget in enumerate(asked)]
                for store in stores
            ]
            granted = [reserve(store, own, amounts, least) for store, own in zip(stores, lines, strict=True)]
            assert granted[0] == granted[1]
            in_flight += [(stores, lines, amounts)] * granted[0]
        expected, found = ([(each.denial, each.counter.used, each.alerts) for each in own] for own in lines)
        assert found == expected
    for store in fleet:
        store._unsynced.clear()  # Its leases must not be renewed during a later test.
