"""Properties that hold for any mix of calls, on both stores. The mixes come from fixed seeds."""

import asyncio
import gc
import random
import threading
from contextlib import suppress

import httpx  # Older clients let its error out of a cut stream.
import openai
import pytest
from budget_apps import ask, model
from budget_redis import DEADLINE_S, until
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets import rules
from spanledger._budgets.memory_store import MemoryStore
from spanledger._budgets.redis_store import RedisStore
from spanledger._budgets.rules import ReservationLine
from spanledger._core.budget import DIMENSIONS, Amounts
from spanledger._runtime.state import open_operations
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
@pytest.mark.parametrize("seed", range(4))
def test_nothing_stays_reserved_after_errors_cancellations_and_dropped_streams(provider, traces, limit, request, seed):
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
    if isinstance(store, RedisStore):
        server = request.getfixturevalue("redis_server")
        assert server.reservations() == []
        assert server.client.hget("spanledger:v1:all:all:::", "tokens") == str(charged)


@pytest.mark.parametrize("seed", range(20))
def test_several_workers_on_redis_decide_as_one_process_does(redis_server, seed):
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
    alone, fleet = MemoryStore(), [RedisStore(redis_server.url, refuse_in_outage=False) for _ in range(3)]
    in_flight = []
    for _ in range(60):
        amounts = Amounts(*(chance.choice([0, chance.randint(1, 9)]) for _ in DIMENSIONS))
        if in_flight and chance.random() < 0.4:
            stores, lines, requested = in_flight.pop(chance.randrange(len(in_flight)))
            for store, own in zip(stores, lines, strict=True):
                rules.settle(own, amounts.metered().plus(requested.counts()))
                store.publish(own)
        else:
            stores, asked = (alone, chance.choice(fleet)), chance.sample(budgets, chance.randint(1, 2))
            manner = {"enforced": chance.random() < 0.9, "wrapping_up": chance.random() < 0.2}
            lines = [
                [ReservationLine(budget, store.counter(budget, None), **manner) for budget in asked] for store in stores
            ]
            granted = [store.reserve(own, amounts) for store, own in zip(stores, lines, strict=True)]
            assert granted[0] == granted[1]
            in_flight += [(stores, lines, amounts)] * granted[0]
        expected, found = ([(line.denial, line.counter.used, line.alerts) for line in own] for own in lines)
        assert found == expected
