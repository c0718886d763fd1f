"""`@turn` and `@tool` cover the work of a function whose sort is hidden behind another callable."""

import asyncio
import functools
import gc
import inspect

import pytest
from calling import done, drained

import spanledger


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def as_an_object(function):
    return type("Work", (), {"__call__": staticmethod(function)})()


def as_a_partial(function):
    return functools.partial(logged(function))


async def coroutine(api):
    await asyncio.sleep(0)
    api.create()
    return ["done"]


def generator(api):
    yield "done"
    api.create()


async def async_generator(api):
    yield "done"
    api.create()


@pytest.mark.parametrize("decorate", [spanledger.turn("work"), spanledger.tool(name="work")], ids=["turn", "tool"])
@pytest.mark.parametrize("hide", [logged, as_an_object, as_a_partial])
@pytest.mark.parametrize("function", [coroutine, generator, async_generator])
async def test_the_span_lasts_until_the_work_has_run(decorate, hide, function, api, traces):
    assert await drained(await done(decorate(hide(function))(api))) == ["done"]
    work = traces.one("model_call").parent
    assert (work.name.split()[-1], work["outcome"], work["total.model_calls"]) == ("work", "completed", 1)


def test_a_decorator_that_runs_the_coroutine_stays_sync(api, traces):
    @functools.wraps(coroutine)
    def blocking():
        return asyncio.run(coroutine(api))

    assert spanledger.turn()(blocking)() == ["done"]
    assert traces.one("turn")["total.model_calls"] == 1


async def test_a_tools_error_is_read_from_what_its_coroutine_returns(traces):
    async def search():
        return {"error": "not found"}

    await spanledger.tool(logged(search))()
    assert traces.one("tool_call")["outcome"] == "failed"


def test_work_that_is_closed_before_it_starts_ends_its_turn(api, traces, recwarn):
    work = spanledger.turn()(logged(coroutine))(api)
    assert (inspect.iscoroutine(work), work.__name__) == (True, "coroutine")
    work.close()
    del work
    gc.collect()
    assert traces.one("turn")["outcome"] == "cancelled"
    assert not [warning for warning in recwarn if "never awaited" in str(warning.message)]
