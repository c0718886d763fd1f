"""Agents whose function returns an object that does the work later."""

import gc
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from agent_apps import turns

from spanledger import Budget, BudgetExhausted

DONE = {"status": "done"}
STREAMS = """
def steps(status):
    yield ask()
    ask()
    yield {"status": status}

async def async_steps(status):
    for step in steps(status):
        yield step

class Response:
    def __init__(self, body):
        self.body = body

    @property
    def status(self):
        return list(self.body)[-1]["status"]

def run(status): return Response(steps(status))
async def run_async(status): return Response(async_steps(status))

def finished():
    ask()
    return Response(step for step in [{"status": "done"}])
"""
LAZY = """
import contextlib
import pydantic

class Lazy:
    @property
    def status(self):
        ask()
        return "done"

class Iterated(Lazy):
    def __iter__(self): yield ask()

class Entered(Lazy):
    async def __aenter__(self): ask()

@contextlib.contextmanager
def managed(): yield

class Model(pydantic.BaseModel):
    status: str = "done"

class Collection:
    status = "done"
    def __iter__(self): yield 1
    def __len__(self): return 1

def run(make): return make()
"""
POOLED = """
def run(pool, may_begin, finish):
    def work():
        may_begin.wait(10)
        ask()
        return finish()
    return pool.submit(work)

def given(future): return future
"""


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(("status", "outcome"), [("done", "completed"), ("stuck", "stopped_early")])
def test_the_turn_lasts_until_the_generator_in_the_result_ends(status, outcome, shop, provider, traces):
    app = shop(STREAMS, completed=DONE)
    response = app.run(status)
    assert (type(response), provider.requests) == (app.Response, [])
    assert response.status == status
    assert turns(traces) == [f"run: {outcome}"]
    assert traces.one("turn")["total.model_calls"] == 2
    traces.check_bill(provider)


async def test_an_async_generator_in_the_result_is_under_the_turns_budget(shop, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=1, action="stop")])
    response = await shop(STREAMS, "run_async").run_async("done")
    with pytest.raises(BudgetExhausted):
        async for _ in response.body:
            pass
    assert turns(traces) == ["run_async: budget_exhausted"]
    assert len(provider.requests) == 1


def test_a_result_that_is_dropped_unread_is_cancelled(shop, provider, traces):
    shop(STREAMS, completed=DONE).run("done")
    gc.collect()
    assert (turns(traces), provider.requests) == (["run: cancelled"], [])


def test_a_run_that_has_called_a_model_ends_when_it_returns(shop, traces):
    response = shop(STREAMS, "finished").finished()
    assert turns(traces) == ["finished: completed"]
    assert response.status == "done"


@pytest.mark.parametrize("make", ["Iterated", "Entered", "managed"])
def test_a_result_that_we_cannot_follow_is_not_read_and_gets_one_warning(make, shop, provider, traces, caplog):
    app = shop(LAZY, completed=DONE)
    for _ in range(2):
        app.run(getattr(app, make))
    assert (turns(traces), provider.requests) == (["run: suspended"] * 2, [])
    (warning,) = warnings_in(caplog)
    assert warning.startswith("spanledger: the agent shop:run returned a ")


@pytest.mark.parametrize("make", ["Model", "Collection"])
def test_a_finished_result_that_needed_no_model_is_judged(make, shop, traces, caplog):
    app = shop(LAZY, completed=DONE)
    app.run(getattr(app, make))
    assert (turns(traces), warnings_in(caplog)) == (["run: completed"], [])


@pytest.mark.parametrize(("finish", "outcome"), [(DONE.copy, "completed"), (dict, "stopped_early"), ([].pop, "failed")])
def test_the_turn_lasts_until_a_pools_future_is_done(finish, outcome, shop, traces):
    may_begin = threading.Event()
    with ThreadPoolExecutor() as pool:
        shop(POOLED, completed=DONE).run(pool, may_begin, finish)
        may_begin.set()
    assert turns(traces) == [f"run: {outcome}"]
    assert traces.one("turn")["total.model_calls"] == 1


def test_a_future_that_is_already_over_ends_the_turn_at_once(shop, traces):
    app = shop(POOLED, "given", completed=DONE)
    finished = Future()
    finished.set_result(DONE)
    cancelled = Future()
    cancelled.cancel()
    assert app.given(finished) is finished
    app.given(cancelled)
    assert turns(traces) == ["given: completed", "given: cancelled"]
