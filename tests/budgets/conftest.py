import openai
import pytest
from budget_apps import Clock
from budget_redis import RedisServer

from spanledger._runtime import state


@pytest.fixture(scope="session")
def _session_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_server(_session_redis):
    """Empty, and shared with other tests."""
    _session_redis.client.flushall()
    yield _session_redis
    _finish_with_store()


@pytest.fixture
def fragile_redis(swallowed_faults):
    """The test's own, to be stopped or frozen."""
    with RedisServer() as server:
        yield server
        _finish_with_store()
        swallowed_faults.pop("reach the budget store", None)


def _finish_with_store():
    """Nothing of this test's store may reach Redis, or miss it, during a later test."""
    if runtime := state.existing():
        runtime.store.flush()
        getattr(runtime.store, "_unsynced", {}).clear()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(params=["memory", "redis"])
def limit(request, traces, clock):
    """Puts budgets in force, on each store in turn and by the test's clock."""
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None

    def put_in_force(*budgets, **settings):
        traces.instrument(budgets=budgets, store_url=url, **settings)
        store = state.current().store
        store.clock = clock
        return store

    return put_in_force


@pytest.fixture
def client(provider):
    with openai.OpenAI(max_retries=0) as made:
        yield made
