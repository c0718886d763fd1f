"""Seeded mixes of calls that wait for one another, on every store.

Each mix has sync and async calls, streams, nested turns and cancellations, and on a shared store a worker that dies.
"""

import asyncio
import random
import time
from typing import NamedTuple

import openai
import pytest
from budget_apps import ask
from budget_redis import DEADLINE_S
from budget_stores import line, reserve, worker
from scripted_provider import Reply
from seeds import each_seed

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets import waiting
from spanledger._core.budget import Amounts
from spanledger._operations import stalls
from spanledger._operations.state import open_operations

pytestmark = pytest.mark.slow

CALLS = 40


class Call(NamedTuple):
    way: str
    cap: int | None
    writes: int
    takes_s: float
    starts_s: float
    cancelled_after_s: float | None
    is_nested: bool

    @property
    def least(self):
        return self.cap if self.cap and self.cap <= 4096 else 1


def mix(chance, caps, ways):
    calls = []
    for _ in range(CALLS):
        way, cap = chance.choice(ways), chance.choice(caps)
        is_cancelled = way.startswith("async") and chance.random() < 0.2
        calls.append(
            Call(
                way=way,
                cap=cap,
                writes=chance.randint(1, min(cap or 100, 100)),
                takes_s=chance.random() / 50,
                starts_s=chance.random() / 10,
                cancelled_after_s=chance.random() / 10 if is_cancelled else None,
                is_nested=chance.random() < 0.3,
            )
        )
    return calls


def die_holding(store_url, budget, amounts):
    """A worker reserves room, and never settles it or renews its lease."""
    doomed = worker(store_url)
    doomed._lease_s = 0.3
    assert reserve(doomed, [line(doomed, budget)], amounts)
    doomed._worker.stop()


async def play(calls, sync_client, left_open):
    """Return each call's refusal, or `None`."""

    def in_a_thread(call, options):
        reply = ask(sync_client, stream=call.way == "sync stream", **options)
        if call.way == "sync stream":
            list(reply)

    async def send(call, number):
        options = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": call.cap}
        if call.way.startswith("sync"):
            await asyncio.to_thread(in_a_thread, call, options)
        elif call.way == "async":
            await ask(client, **options)
        elif call.way == "async stream":
            async with await ask(client, stream=True, **options) as stream:
                async for _ in stream:
                    await asyncio.sleep(0)
        else:
            left_open.append(await ask(client, stream=True, **options))

    async def in_its_turn(call, number):
        await asyncio.sleep(call.starts_s)
        try:
            async with asyncio.timeout(call.cancelled_after_s), spanledger.turn("outer"):
                if call.is_nested:
                    with spanledger.turn("inner", budget=Budget(tokens=10**6, action="stop")):
                        await send(call, number)
                else:
                    await send(call, number)
        except BudgetExhausted as refusal:
            return refusal
        except TimeoutError:
            pass
        return None

    async with openai.AsyncOpenAI(max_retries=0) as client:
        async with asyncio.timeout(DEADLINE_S):  # It ends.
            refusals = await asyncio.gather(*(in_its_turn(call, number) for number, call in enumerate(calls)))
        for stream in left_open:
            async for _ in stream:
                pass
    return refusals


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@each_seed(6, quick=1)
def test_a_mix_ends_keeps_to_its_bound_and_is_refused_nothing_that_fits(
    provider, client, traces, store_url, seed, monkeypatch
):
    chance = random.Random(seed)
    ways = ["sync", "sync stream", "async", "async stream"]
    has_open_streams = seed % 3 == 2
    if has_open_streams:
        ways.append("left open")
        monkeypatch.setattr(stalls, "UNREAD_S", 0.2)
    calls = mix(chance, [100, 200, 400] if seed % 2 else [100, 400, 8000, None], ways)
    most = chance.choice([900, 1500, 3000])
    budget = Budget(name="mix", output_tokens=most, per="all", action="stop")
    traces.instrument(budgets=[budget], store_url=store_url, max_wait=10**9)

    def reply(asked):
        if not asked.question:  # The call was cancelled between its headers and its body.
            return Reply()
        call = calls[int(asked.question)]
        return Reply(text="word", output=call.writes, wait=lambda: time.sleep(call.takes_s))

    provider.script = reply
    if store_url not in (None, "memory"):
        die_holding(store_url, budget, Amounts(output_tokens=most - 100))
    left_open = []
    refusals = asyncio.run(play(calls, client, left_open))

    assert (waiting.queues, waiting.holders, open_operations) == ({}, {}, {})
    (status,) = spanledger.account("mix").status()
    spans = [span for span in traces.of("model_call") if span["usage.source"] in ("provider", "estimated")]
    assert status.used == sum(span.get("usage.estimated_output_tokens") or span.tokens[1] for span in spans) > 0

    # Only a reply that was longer than its guess can pass the limit, and the least guess is one token.
    sent = [calls[int(asked.question)] for asked in provider.requests if asked.question]
    assert status.used <= most + sum(call.writes - 1 for call in sent if call.least == 1)

    for call, refusal in zip(calls, refusals, strict=True):
        if refusal and refusal.cause == "spent":
            assert refusal.used + call.least > most
            assert status.used >= refusal.used
        elif refusal:
            assert left_open
            assert (refusal.cause, "Waiting would not help" in str(refusal)) == ("reserved", True)
