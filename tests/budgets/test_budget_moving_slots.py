"""A real cluster in which the slot of a tenant's keys is moving to another shard, for as long as the test likes."""

import threading

import pytest
from budget_apps import goes_through, in_threads, warnings
from budget_fleets import cluster as cluster_command
from budget_redis import until
from budget_stores import line, reserve, worker
from redis.crc import key_slot

import spanledger
from spanledger import Budget
from spanledger._budgets.shared import redis_servers
from spanledger._operations import state

EACH = Budget(name="each", per="tenant.id", model_calls=3, action="stop")
ACME = {"tenant.id": "acme"}
TOTALS = "spanledger:v1:{each:tenant.id::acme}:"
LIMITS = f"{TOTALS}limits"
SLOT = key_slot(TOTALS.encode())


class Move:
    """The steps by which an operator moves the slot."""

    def __init__(self, cluster):
        self._shards = cluster.shards
        ranges = cluster_command(cluster.shards[0], "SLOTS")
        (port,) = [primary[1] for first, last, primary in ranges if first <= SLOT <= last]
        self.source = next(shard for shard in cluster.shards if shard.port == port)
        self.target = next(shard for shard in cluster.shards if shard.port != port)

    def begin(self):
        cluster_command(self.target, "SETSLOT", SLOT, "IMPORTING", cluster_command(self.source, "MYID"))
        cluster_command(self.source, "SETSLOT", SLOT, "MIGRATING", cluster_command(self.target, "MYID"))

    def send(self, *keys):
        for key in keys:
            self.source.client.execute_command("MIGRATE", "127.0.0.1", self.target.port, key, 0, 5000)

    def finish(self):
        self.send(*cluster_command(self.source, "GETKEYSINSLOT", SLOT, 100))
        for shard in (self.target, *self._shards):
            cluster_command(shard, "SETSLOT", SLOT, "NODE", cluster_command(self.target, "MYID"))

    def redirections(self):
        """Return how many scripts the source has turned away."""
        return self.source.client.info("commandstats")["cmdstat_evalsha"]["rejected_calls"]


@pytest.fixture
def move(cluster):
    steps = Move(cluster)
    yield steps
    steps.finish()


def served(client, tries=9):
    return sum(goes_through(client, ACME) for _ in range(tries))


def call_during(client, move, step):
    """Return whether a call went through that the cluster had turned away several times before `step`."""
    results = []
    before = move.redirections()
    caller = threading.Thread(target=lambda: results.append(goes_through(client, ACME)))
    caller.start()
    until(lambda: move.redirections() > before + 10)
    assert results == []
    step()
    caller.join()
    return results == [True]


def test_a_limit_holds_on_the_new_shard_before_the_move_has_ended(provider, client, traces, cluster, move, caplog):
    traces.instrument(budgets=[EACH], store_url=cluster.url, on_outage="refuse")
    assert served(client, 1) == 1
    move.begin()
    move.send(TOTALS)
    other = worker(cluster.url)
    assert reserve(other, [line(other, EACH, "acme")])
    in_threads(6, lambda: goes_through(client, ACME))
    assert len(provider.bill) == 2
    assert warnings(caplog) == []


def test_an_account_can_be_opened_changed_and_listed_in_a_moving_slot(client, traces, cluster, move, caplog):
    traces.instrument(budgets=[EACH], store_url=cluster.url, on_outage="refuse")
    move.begin()
    spanledger.account("each", "acme").set_limits(model_calls=5)
    assert served(client) == 5
    assert [record.used.model_calls for record in state.current().store.scan("each")] == [5]
    assert sorted(move.target.client.keys()) == [TOTALS, LIMITS]
    assert warnings(caplog) == []


@pytest.mark.parametrize("arrived", [[], [TOTALS], [LIMITS]], ids=["no key", "the totals", "the limits"])
def test_a_call_waits_until_all_its_keys_have_arrived(client, traces, cluster, move, monkeypatch, arrived):
    monkeypatch.setattr(redis_servers, "MOVING_S", 60)
    traces.instrument(budgets=[EACH], store_url=cluster.url, on_outage="refuse")
    spanledger.account("each", "acme").set_limits(model_calls=5)
    assert served(client, 1) == 1
    move.begin()
    move.send(*arrived)
    assert call_during(client, move, lambda: move.send(TOTALS, LIMITS))
    assert served(client) == 3


def test_a_user_that_may_not_send_asking_waits_for_the_move(client, traces, cluster, move, monkeypatch):
    monkeypatch.setattr(redis_servers, "MOVING_S", 60)
    for shard in cluster.shards:
        shard.client.execute_command("ACL", "SETUSER", "app", "on", ">word", "~spanledger:*", "+@all", "-asking")
    traces.instrument(budgets=[EACH], store_url=cluster.url.replace("//", "//app:word@"), on_outage="refuse")
    assert served(client, 1) == 1
    move.begin()
    move.send(TOTALS)
    assert call_during(client, move, move.finish)
    assert served(client) == 1


def test_keys_that_never_leave_a_moving_slot_are_an_outage(
    client, traces, cluster, move, monkeypatch, swallowed_faults
):
    monkeypatch.setattr(redis_servers, "MOVING_S", 0)
    traces.instrument(budgets=[EACH], store_url=cluster.url, on_outage="refuse")
    assert served(client, 1) == 1
    move.begin()
    assert served(client, 1) == 0
    assert move.target.client.keys() == []
    move.finish()
    until(lambda: not state.current().store._connection.down and not state.current().store._unsynced)
    assert served(client) == 2
    assert swallowed_faults.pop("reach the budget store")
