"""Redis as a cluster, behind Sentinel, over TLS and with an access list. All are real servers on loopback."""

import re
import subprocess
from pathlib import Path

import pytest
from budget_apps import alerts, ask, goes_through, in_threads, warnings
from budget_fleets import RedisCluster, Sentinels
from budget_fleets import cluster as cluster_command
from budget_redis import RedisServer, free_port, until
from budget_stores import ONE_CALL, line, reserve, worker
from redis.crc import key_slot

import spanledger
from spanledger import Budget
from spanledger._budgets import claims
from spanledger._budgets.shared import redis_servers
from spanledger._core.budget import Need
from spanledger._operations import state

pytestmark = pytest.mark.integration

EACH = Budget(name="each", per="tenant.id", model_calls=3, action="stop")
ALL = Budget(name="all", per="all", model_calls=20, action="stop")
ACME = {"tenant.id": "acme"}


def served(client, tries=9):
    return sum(goes_through(client, ACME) for _ in range(tries))


def caught_up():
    store = state.current().store
    until(lambda: not store._connection.down and not store._unsynced)


def owner_of(cluster, key):
    (shard,) = [shard for shard, keys in zip(cluster.shards, cluster.keys_by_shard(), strict=True) if key in keys]
    return shard


def test_tenants_are_spread_over_the_shards_and_the_limit_on_all_is_never_passed(provider, client, traces, cluster):
    traces.instrument(budgets=[ALL, EACH], store_url=cluster.url, on_outage="refuse")
    tenants = iter(range(48))
    in_threads(48, lambda: goes_through(client, {"tenant.id": f"t{next(tenants) % 12}"}))
    state.current().store.flush()
    assert len(provider.bill) == cluster.used("all", "model_calls") == cluster.used("each", "model_calls") == 20
    assert all(any("{each:" in key for key in keys) for keys in cluster.keys_by_shard())
    assert not [key for keys in cluster.keys_by_shard() for key in keys if key.endswith(":held")]


def test_calls_that_one_shard_refuses_take_nothing_from_a_call_that_fits(cluster):
    other, store, finished = worker(cluster.url), worker(cluster.url), []
    for _ in range(3):
        reserve(other, [line(other, EACH, "spent")])
    calls = [[line(store, ALL), line(store, EACH, tenant)] for tenant in ["spent"] * 50 + ["acme"]]
    for lines in calls:
        store.reserve(lines, Need(ONE_CALL, ONE_CALL), lambda: finished.append(1))
    until(lambda: len(finished) == len(calls))
    assert [not any(each.denial for each in lines) for lines in calls] == [False] * 50 + [True]
    assert (cluster.used("all", "model_calls"), [lines[0].alerts for lines in calls]) == (1, [[]] * 51)


def test_a_budget_that_only_alerts_counts_on_its_own_shard(client, traces, cluster):
    traces.instrument(budgets=[Budget(name="all", per="all", model_calls=2), EACH], store_url=cluster.url)
    assert served(client) == 3
    assert (sorted(alerts(traces)), cluster.used("all", "model_calls")) == (["exhausted"] * 2 + ["warning"] * 2, 3)


def test_a_slot_that_moves_to_another_shard_is_followed(client, traces, cluster, caplog):
    traces.instrument(budgets=[EACH], store_url=cluster.url, on_outage="refuse")
    assert served(client, 1) == 1
    key = "spanledger:v1:{each:tenant.id::acme}:"
    source, slot = owner_of(cluster, key), key_slot(key.encode())
    target = next(shard for shard in cluster.shards if shard is not source)
    cluster_command(target, "SETSLOT", slot, "IMPORTING", cluster_command(source, "MYID"))
    cluster_command(source, "SETSLOT", slot, "MIGRATING", target_id := cluster_command(target, "MYID"))
    source.client.execute_command("MIGRATE", "127.0.0.1", target.port, key, 0, 5000)
    for shard in (target, *cluster.shards):
        cluster_command(shard, "SETSLOT", slot, "NODE", target_id)
    assert (served(client), owner_of(cluster, key), warnings(caplog)) == (2, target, [])


def test_a_cluster_is_found_again_when_the_node_in_the_url_has_died(client, traces, swallowed_faults):
    with RedisCluster(replicas=True) as cluster:
        traces.instrument(budgets=[EACH], store_url=cluster.url, on_outage="refuse")
        tenants = [{"tenant.id": f"t{number}"} for number in range(12)]
        assert all(goes_through(client, keys) for keys in tenants)
        assert cluster.keys_by_shard()[0]
        until(lambda: cluster.replicas[0].client.info("replication")["master_link_status"] == "up")
        cluster.shards[0].stop()
        assert not all(goes_through(client, keys) for keys in [{"tenant.id": n} for n in range(12)])
        living = [*cluster.shards[1:], cluster.replicas[0]]
        until(lambda: cluster.replicas[0].client.info("replication")["role"] == "master")
        until(lambda: all("cluster_state:ok" in cluster_command(node, "INFO") for node in living))
        caught_up()
        assert [sum(goes_through(client, keys) for _ in range(3)) for keys in tenants] == [2] * 12
    assert swallowed_faults.pop("reach the budget store")


def test_any_of_the_nodes_in_a_url_will_do(client, traces, cluster):
    url = f"redis://127.0.0.1:{free_port()},127.0.0.1:{cluster.shards[2].port}"
    traces.instrument(budgets=[EACH], store_url=url, on_outage="refuse")
    assert served(client) == 3


def test_a_limit_holds_through_a_failover_by_sentinel(provider, client, traces, swallowed_faults, caplog):
    with Sentinels() as fleet:
        traces.instrument(budgets=[EACH], store_url=fleet.url, on_outage="local")
        spanledger.account("each", "acme").set_limits(model_calls=6)
        assert served(client, 2) == 2
        until(lambda: fleet.replica.used("model_calls") == 2)
        fleet.primary.stop()
        assert served(client, 2) == 2  # by the last known figures
        # Not asked of the replica, whose clients are cut off when it is promoted.
        until(lambda: fleet.sentinel.client.info("sentinel")["master0"]["address"].endswith(f":{fleet.replica.port}"))
        caught_up()
        assert fleet.replica.used("model_calls") == 4
        spanledger.uninstrument()  # From here on this is another worker.
        traces.instrument(budgets=[EACH], store_url=fleet.url, on_outage="refuse")
        assert (served(client), fleet.replica.used("model_calls"), len(provider.bill)) == (2, 6, 6)
    assert (alerts(traces), swallowed_faults.pop("reach the budget store")) == (["warning", "exhausted"], 1)
    assert "w@tch" not in caplog.text


def test_a_name_that_sentinel_does_not_know_is_said(traces, swallowed_faults):
    with Sentinels() as fleet:
        traces.instrument(budgets=[EACH], store_url=fleet.url.replace("/budgets", "/other"))
        with pytest.raises(ConnectionError, match="UnknownService"):
            spanledger.account("each", "acme").status()
    swallowed_faults.clear()


@pytest.mark.parametrize("trusted", [True, False])
def test_tls_is_used_and_its_certificate_checked(client, traces, tmp_path, swallowed_faults, trusted):
    certificate, key, port = tmp_path / "redis.crt", tmp_path / "redis.key", free_port()
    subject = "-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"
    make = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject
    subprocess.run(make, check=True, capture_output=True)
    tls = "--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    with RedisServer(*tls) as server:
        url = f"rediss://127.0.0.1:{port}/0" + f"?ssl_ca_certs={certificate}" * trusted
        traces.instrument(budgets=[EACH], store_url=url, on_outage="refuse")
        assert served(client) == server.used("model_calls") == 3 * trusted
    assert swallowed_faults.pop("reach the budget store", 0) == (not trusted)


def test_the_acl_in_the_manual_is_enough(fragile_redis, client, traces, swallowed_faults):
    manual = (Path(__file__).parents[2] / "docs/reference/stores.md").read_text("utf-8")
    rule = manual[manual.index("ACL SETUSER") :].partition("\n\n")[0].split()
    fragile_redis.client.execute_command(*rule)
    url = f"redis://spanledger:PASSWORD@127.0.0.1:{fragile_redis.port}/2"
    traces.instrument(budgets=[EACH], store_url=url, on_outage="refuse")
    ask(client)
    spanledger.account("each", "acme").set_limits(model_calls=5, until="1h")
    assert len(list(state.current().store.scan(None))) == 2
    assert claims.claim(state.current().store, "job", claims.USAGE).due
    commands = re.findall(r"redis.p?call\('(\w+)'", redis_servers.RULES + redis_servers.RECORDS)
    assert {f"+{name.lower()}" for name in commands} <= set(rule)
    assert not swallowed_faults
    fragile_redis.client.execute_command("ACL", "SETUSER", "spanledger", "-scan", "-cluster|slots")
    with pytest.raises(ConnectionError, match="its user lacks a permission"):
        list(state.current().store.scan(None))
