"""Redis as managed services offer it: real servers on loopback, behind a proxy that applies the services' rules."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from budget_apps import goes_through, warnings
from budget_proxy import CROSSSLOT, ManagedRedis
from budget_redis import RedisServer, until
from budget_stores import line, reserve, worker

import spanledger
from spanledger import Budget
from spanledger._budgets import claims
from spanledger._operations import state

pytestmark = pytest.mark.integration

EACH = Budget(name="each", per="tenant.id", model_calls=3, action="stop")
ALL = Budget(name="all", per="all", model_calls=7, action="stop")
PLAIN = "spanledger:v1:each:tenant.id:::acme"
TAGGED = "spanledger:v1:{each:tenant.id::acme}:"


@pytest.fixture(scope="module")
def _servers():
    with ExitStack() as stack:
        yield [stack.enter_context(RedisServer()) for _ in range(3)]


@pytest.fixture
def shards(_servers):
    for server in _servers:
        server.client.flushall()
    return _servers


@pytest.fixture(params=[False, True], ids=["hidden shards", "serverless"])
def managed(shards, request):
    with ManagedRedis(shards, shows_slots=request.param) as proxy:
        yield proxy


def served(client, tenant="acme", tries=9):
    return sum(goes_through(client, {"tenant.id": tenant}) for _ in range(tries))


def granted(store, tenant="acme", tries=9):
    return sum(reserve(store, [line(store, EACH, tenant)]) for _ in range(tries))


def budgets_command(url, *arguments):
    program = Path(sys.executable).with_name("spanledger")
    environment = os.environ | {"SPANLEDGER_STORE_URL": url}
    done = subprocess.run([program, "budgets", *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def listed_keys(url):
    return sorted(entry["key"] for entry in json.loads(budgets_command(url, "list", "--json"))["budgets"])


def test_two_budgets_on_different_shards_both_hold(provider, client, traces, managed, caplog):
    traces.instrument(budgets=[ALL, EACH], store_url=managed.url, on_outage="refuse")
    assert [served(client, tenant) for tenant in ("acme", "globex", "initech")] == [3, 3, 1]
    assert len(provider.bill) == 7
    assert warnings(caplog) == []


def test_workers_and_the_command_share_one_total(client, traces, managed):
    assert granted(worker(managed.url), tries=2) == 2
    traces.instrument(budgets=[EACH], store_url=managed.url, on_outage="refuse")
    assert served(client) == 1
    assert managed.keys() == [TAGGED]
    budgets_command(managed.url, "reset", "each", "acme")
    assert served(client) == 3


def test_the_command_lists_the_keys_of_every_shard(managed):
    tenants = [f"t{number:02}" for number in range(12)]
    store = worker(managed.url)
    for tenant in tenants:
        granted(store, tenant, tries=1)
    assert all(shard.client.dbsize() for shard in managed.shards)
    assert listed_keys(managed.url) == tenants


def test_a_background_response_is_claimed_once(managed):
    assert [claims.claim(worker(managed.url), "job", claims.USAGE).due for _ in range(2)] == [True, False]


def test_the_store_is_found_again_after_an_outage(client, traces, managed, swallowed_faults):
    traces.instrument(budgets=[EACH], store_url=managed.url, on_outage="refuse")
    assert served(client, tries=1) == 1
    managed.refusal = b"ERR the service is busy"
    assert served(client) == 0
    managed.refusal = None
    until(lambda: not state.current().store._connection.down)
    assert served(client) == 2
    assert swallowed_faults.pop("reach the budget store") == 1


@pytest.mark.parametrize("error", [CROSSSLOT, b"ERR 'EVALSHA' command keys must in same slot"])
def test_hidden_shards_are_recognised_in_any_wording(shards, error):
    with ManagedRedis(shards) as proxy:
        proxy.cross_slot = error
        assert granted(worker(proxy.url)) == 3
        assert proxy.keys() == [TAGGED]


def test_one_primary_behind_a_proxy_keeps_its_keys_through_a_passing_error(shards, swallowed_faults):
    assert granted(worker(shards[0].url), tries=1) == 1
    with ManagedRedis(shards[:1]) as proxy:
        proxy.refusal = b"ERR the shard is not available"
        store = worker(proxy.url)
        assert granted(store, tries=1) == 1  # by this worker's own figures
        proxy.refusal = None
        until(lambda: not store._connection.down and not store._unsynced)
        assert granted(store) == 1
        assert proxy.keys() == [PLAIN]
    assert swallowed_faults.pop("reach the budget store") == 1


def test_totals_and_limits_stay_in_force_when_a_primary_gains_shards(client, traces, shards, swallowed_faults):
    with ManagedRedis(shards[:1]) as proxy:
        traces.instrument(budgets=[EACH], store_url=proxy.url, on_outage="refuse")
        account = spanledger.account("each", "acme")
        account.set_limits(model_calls=6, until="2h")
        assert granted(worker(proxy.url), tries=2) == 2  # by a worker that then ends
        assert served(client, tries=1) == 1
        assert served(client, "globex", tries=1) == 1

        proxy.add_shards(shards[1:])
        assert served(client, tries=1) == 0
        until(lambda: not state.current().store._connection.down)
        assert served(client) == 3
        assert proxy.field(TAGGED, "model_calls") == "6"
        assert listed_keys(proxy.url) == ["acme", "globex"]
        assert proxy.keys() == [TAGGED, f"{TAGGED}limits", TAGGED.replace("acme", "globex")]
        assert all(shard.client.ttl(key) > 0 for shard in shards for key in shard.client.keys("*"))
    assert swallowed_faults.pop("reach the budget store") == 1
