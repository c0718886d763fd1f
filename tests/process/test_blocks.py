"""A turn that is opened in a generator holds for that generator's code, and for nothing else."""

import asyncio
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from tenants import at_most, charged, turn_of, where

import spanledger


@contextmanager
def helper(tenant):
    with turn_of(tenant) as turn:
        yield turn


def steps(tenant, work=where, opening=turn_of):
    with opening(tenant):
        for _ in range(3):
            yield work()
    yield work()


async def async_steps(tenant, work):
    async with turn_of(tenant):
        for _ in range(2):
            yield await work()


def in_a_fresh_context(items):
    return contextvars.Context().run(next, items)


def in_another_thread(items):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(next, items).result()


@pytest.mark.parametrize("step", [next, in_a_fresh_context, in_another_thread])
@pytest.mark.parametrize("opening", [turn_of, helper])
def test_generators_that_are_stepped_in_turn_each_keep_their_own(step, opening, traces):
    first = steps("a", opening=opening)
    second = steps("b", opening=opening)
    seen = [(step(first), where(), step(second), where()) for _ in range(4)]
    assert seen == [("a", None, "b", None)] * 3 + [(None,) * 4]
    assert traces.outline() == ["invoke_agent a", "invoke_agent b"]


def test_a_stream_that_starlette_steps_keeps_to_its_budget(api, traces):
    web = FastAPI()

    def chunks():
        with ExitStack() as stack:
            stack.enter_context(turn_of("a", budget=at_most(2)))
            for _ in range(4):
                yield "."
                with suppress(spanledger.BudgetExhausted):
                    api.create()

    web.get("/")(lambda: StreamingResponse(chunks()))
    assert TestClient(web).get("/").text == "...."
    assert charged(traces) == {"a": 2}
    assert traces.one("turn")["outcome"] == "incomplete"


def test_the_consumers_calls_and_spans_stay_its_own(api, traces):
    def chunks():
        with turn_of("a"), traces.tracer.start_as_current_span("write"):
            for _ in range(2):
                yield api.create()

    with turn_of("reader"):
        for _ in chunks():
            with traces.tracer.start_as_current_span("check"):
                api.create()
    calls = [(call["tenant.id"], call.parent.name) for call in traces.of("model_call")]
    assert calls == [("a", "write"), ("reader", "check")] * 2
    assert {span.parent.name for span in traces.spans if span.name == "check"} == {"invoke_agent reader"}


@pytest.mark.parametrize("step", [next, in_a_fresh_context])
def test_turns_nest_within_a_generator_and_across_generators(step, traces):
    def outer():
        with turn_of("outer"):
            for inner in steps("inner"):
                yield inner, where()
            with turn_of("last"):
                yield
                yield where()
            yield where()

    items = outer()
    seen = [step(items) for _ in range(7)]
    assert seen == [("inner", "outer")] * 3 + [("outer", "outer"), None, "last", "outer"]
    assert where() is None
    items.close()


def test_wrapping_up_lasts_across_yields(api, traces):
    def chunks():
        with spanledger.turn(budget=spanledger.Budget(model_calls=2, keep_back=0.5, action="stop")) as turn:
            yield api.create()
            with turn.wrap_up():
                yield
                yield api.create()

    items = chunks()
    for _ in range(3):
        in_a_fresh_context(items)
    assert charged(traces) == {None: 2}


def test_a_generator_that_another_thread_closes_leaves_nothing_on_the_first(traces):
    items = steps("a")
    next(items)
    closer = contextvars.Context().run(threading.Thread, target=items.close)
    contextvars.Context().run(closer.start)
    closer.join()
    assert where() is None


def test_a_generator_that_is_dropped_ends_its_turn(traces):
    next(steps("a"))
    gc.collect()
    assert (traces.one("turn")["outcome"], where()) == ("cancelled", None)


def test_threads_that_a_later_step_starts_are_in_the_turn(traces):
    with ThreadPoolExecutor(1) as pool:
        items = steps("a", lambda: pool.submit(where).result())
        assert [in_a_fresh_context(items) for _ in range(4)] == ["a", "a", "a", None]


async def where_async():
    return where()


async def in_a_task():
    return await asyncio.create_task(where_async())


@pytest.mark.parametrize("step", [lambda step: step, asyncio.ensure_future], ids=["one task", "a task each"])
@pytest.mark.parametrize("work", [where_async, in_a_task, lambda: asyncio.to_thread(where)])
async def test_an_async_generator_shares_its_turn_with_its_own_tasks_and_not_its_consumers(step, work, traces):
    items = async_steps("a", work)
    for _ in range(2):
        assert (await step(anext(items)), await work()) == ("a", None)
    await items.aclose()


async def test_a_context_manager_lends_its_turn_to_the_block(traces):
    @asynccontextmanager
    async def async_helper():
        with helper("b"):
            yield

    with helper("a"):
        assert where() == "a"
    async with async_helper():
        assert where() == "b"
    assert where() is None


@pytest.fixture
def lent_turn(traces):
    with turn_of("fixture"):
        yield


def test_a_fixture_lends_its_turn_to_the_test(lent_turn):
    assert where() == "fixture"


def sync_dependency():
    with turn_of("a"):
        yield


async def async_dependency():
    with turn_of("a"):
        yield


@pytest.mark.parametrize("dependency", [sync_dependency, async_dependency])
def test_a_dependency_lends_its_turn_to_the_handler(dependency, api, traces):
    web = FastAPI(dependencies=[Depends(dependency)])
    web.get("/")(lambda: api.create().model)
    TestClient(web).get("/")
    assert (charged(traces), traces.one("turn")["total.exact"]) == ({"a": 1}, True)


def test_a_turn_whose_block_ran_in_another_context_is_not_exact(traces):
    manager = helper("a")
    turn = contextvars.Context().run(manager.__enter__)
    manager.__exit__(None, None, None)
    assert (turn.report.completed, turn.report.usage.exact) == (True, False)


def test_a_generator_gives_each_consumer_its_own_turn_back(traces):
    def chunks():
        with turn_of("a"):
            with traces.tracer.start_as_current_span("write"):
                yield
            yield

    items = chunks()
    for reader in ("first", "second"):
        with turn_of(reader):
            next(items)
            assert where() == reader
    items.close()
