"""Random trees of turns, tools, retries, streams, failures and cancellations, over every client and format."""

import asyncio
import contextlib
import gc
import importlib.util
import random
import threading
from dataclasses import dataclass, field

import pytest
from calling import Chat, Messages, Responses, drained, first
from scripted_provider import Reply
from seeds import each_seed
from sending import SENDERS, WIRES, ConverseWire, bedrock_async

import spanledger
from spanledger._adapters.http import response_stream
from spanledger._grouping import inferred
from spanledger._operations import state
from spanledger._support import deferred

CALLS = ("plain", "stream", "retried", "refused", "cut", "closed", "dropped", "cancelled")
ESTIMATED = ("cut", "closed", "dropped", "cancelled")
STREAMED = ("stream", "cut", "closed", "dropped")


def installed(package):
    return importlib.util.find_spec(package) is not None


def can_send(sender, node):
    """A bare transport does not retry, and one that blocks cannot be cancelled."""
    return node.kind not in ("retried", "dropped") and (sender.is_async or node.kind != "cancelled")


class Planned(Exception):
    pass


@dataclass
class Node:
    number: int  # also its name, and for a call its input tokens
    kind: str
    children: list = field(default_factory=list)
    parallel: bool = False
    ending: str = "return"
    sender: object = None  # a bare transport or "aiobotocore", in place of a client that we wrap
    wire: object = None


class Forest:
    def __init__(self, seed, provider, tracer):
        self.random, self.tracer = random.Random(seed), tracer
        self.nodes, self.parents, self.tries = {}, {}, set()
        self.release = threading.Event()
        self.apis = [kind(is_async=True) for kind in (Chat, Responses, Messages)]
        self.loop, self.arrived = asyncio.get_running_loop(), {}
        self.provider, provider.script = provider, self.script
        self.senders = [sender for sender in SENDERS if installed(sender.package)]

    def grow(self, depth):
        pick = self.random.choice
        kind = pick(("turn", "tool", "span")) if depth == 4 or (depth and pick((0, 1))) else pick(CALLS)
        node = Node(len(self.nodes) + 1, kind)
        self.nodes[node.number] = node
        if kind in CALLS and pick((0, 1)):
            senders = [sender for sender in self.senders if can_send(sender, node)]
            senders += ["aiobotocore"] * (
                installed("aiobotocore") and kind in ("plain", "stream", "refused", "cancelled")
            )
            node.sender, node.wire = pick(senders or [None]), pick(WIRES)
        elif kind not in CALLS:
            node.parallel, node.ending = pick((False, True)), pick(("return", "return", "raise", "cancel"))
            node.children = [self.grow(depth - 1) for _ in range(pick((1, 2, 3)))]
            self.parents |= {child.number: node for child in node.children}
        return node

    def script(self, asked):
        node = self.nodes[int(asked.model.rpartition(".")[2])]
        if node.kind == "refused" or (node.kind == "retried" and node.number not in self.tries):
            self.tries.add(node.number)
            return Reply(status=400 if node.kind == "refused" else 500)

        def hang():
            self.loop.call_soon_threadsafe(self.arrived[node.number].set)
            self.release.wait()

        wait, stall = hang if node.kind == "cancelled" else None, node.kind == "closed" and node.sender
        return Reply(input=node.number, cut=node.kind == "cut", wait=wait, stall=self.release.wait if stall else None)

    async def run(self, node):
        """In a task of its own, whose failure or cancellation goes no further."""
        name = str(node.number)
        if node.kind in CALLS:
            work = (
                self.call_bedrock(node)
                if node.sender == "aiobotocore"
                else self.send(node)
                if node.sender
                else self.call(node)
            )
        elif node.kind == "span":
            work = self.tracer.start_as_current_span(f"span {name}")(self.contain)(node)
        else:
            work = (spanledger.turn(name) if node.kind == "turn" else spanledger.tool(name=name))(self.contain)(node)
        task = asyncio.create_task(work)
        if node.kind == "cancelled":
            await self.arrived.setdefault(node.number, asyncio.Event()).wait()
            task.cancel()
        (result,) = await asyncio.gather(task, return_exceptions=True)
        assert (result is not None) == (node.kind in ("refused", "cut", "cancelled") or node.ending != "return"), result

    async def contain(self, node):
        if node.parallel:
            await asyncio.gather(*map(self.run, node.children))
        for child in () if node.parallel else node.children:
            await self.run(child)
        if node.ending == "raise":
            raise Planned
        if node.ending == "cancel":
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

    async def call(self, node):
        streams = node.kind in STREAMED
        reply = await self.apis[node.number % 3].create(model=str(node.number), stream=streams)
        if node.kind in ("stream", "cut"):
            await drained(reply)
        elif streams:
            await first(reply)
        if node.kind == "closed":
            await reply.close()

    async def send(self, node):
        streams, model = node.kind in STREAMED, f"model.{node.number}"
        url, body = self.provider.url + node.wire.path(streams, model), node.wire.body(streams, model)
        async with node.sender.open(url, streams, json=body) as (status, chunks):
            await (first if node.kind == "closed" else drained)(chunks)
        if status != 200:
            raise Planned

    async def call_bedrock(self, node):
        async with bedrock_async(self.provider) as client:
            method = client.converse_stream if node.kind == "stream" else client.converse
            reply = await method(modelId=str(node.number), **ConverseWire().body())
            await drained(reply.get("stream", ()))


def number_of(span):
    return int(span.name.rpartition(" ")[2].rpartition(".")[2])


# The trees also use aiohttp and aiobotocore where they are installed, so most seeds run beside those.
@each_seed(25, quick=3, rest=pytest.mark.integration)
async def test_each_token_counts_once_under_its_true_parent_and_nothing_is_left(seed, provider, traces):
    forest = Forest(seed, provider, traces.tracer)
    with contextlib.ExitStack() as stack:
        stack.callback(forest.release.set)
        await asyncio.gather(*(forest.run(forest.grow(4)) for _ in range(2)))
    for _ in range(3):
        gc.collect()
        await asyncio.sleep(0.01)
    deferred.drain()

    spans = [span for span in traces.spans if span.get("kind") != "attempt"]
    assert sorted(map(number_of, spans)) == list(forest.nodes)
    for span in spans:
        node = forest.nodes[number_of(span)]
        assert forest.parents.get(node.number) is (span.parent and forest.nodes[number_of(span.parent)])
        if node.ending != "return" and node.kind != "span":
            assert span["outcome"] == {"raise": "failed", "cancel": "cancelled"}[node.ending]
    traces.check_bill(provider, estimated=sum(node.kind in ESTIMATED for node in forest.nodes.values()))
    assert not state.open_operations
    assert not state.open_spans
    assert not inferred.open_loops
    assert all(left.ended for left in response_stream.streams.values())
