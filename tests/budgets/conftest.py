import openai
import pytest
from budget_apps import Clock
from budget_fleets import RedisCluster
from budget_redis import RedisServer

from spanledger._operations import state

SHARED_STORES = [
    "sqlite",
    pytest.param("redis", marks=pytest.mark.integration),
    pytest.param("cluster", marks=pytest.mark.integration),
]


@pytest.fixture(scope="session")
def _session_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def _session_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def redis_server(_session_redis):
    """Empty, and shared with other tests."""
    _session_redis.client.flushall()
    yield _session_redis
    _finish_with_store()


@pytest.fixture
def cluster(_session_cluster):
    """The same."""
    _session_cluster.flush()
    yield _session_cluster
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


def _url_of(kind, request):
    if kind == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/budgets.db"
    return None if kind == "memory" else request.getfixturevalue({"redis": "redis_server"}.get(kind, kind)).url


@pytest.fixture(params=["memory", *SHARED_STORES])
def store_url(request):
    """Of each store in turn. That of the memory store is `None`."""
    return _url_of(request.param, request)


@pytest.fixture(params=SHARED_STORES)
def shared_url(request):
    """Of each store that processes can share."""
    return _url_of(request.param, request)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def limit(store_url, traces, clock):
    """Puts budgets in force, on each store in turn and by the test's clock."""

    def put_in_force(*budgets, **settings):
        traces.instrument(budgets=budgets, store_url=store_url, **settings)
        store = state.current().store
        store.clock = clock
        return store

    return put_in_force


@pytest.fixture
def client(provider):
    with openai.OpenAI(max_retries=0) as made:
        yield made
