"""Redis is stopped, frozen, made read-only or restarted under a running app."""

import socket
import threading
from dataclasses import replace

import pytest
from budget_apps import alerts, ask, goes_through, in_flight, warnings
from budget_redis import DEADLINE_S, until
from budget_stores import line, reserve, worker
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets.shared import connection
from spanledger._budgets.shared import store as shared_store
from spanledger._budgets.shared.redis_servers import RedisServers
from spanledger._core.budget import Amounts
from spanledger._operations import state

FIVE = Budget(model_calls=5, tokens=10_000, action="stop", per="all")


def stopped(server):
    server.client.save()
    server.stop()
    return server.start


def stopped_without_its_data(server):
    server.stop()
    return server.start


def frozen(server):
    server.freeze()
    return server.thaw


def out_of_memory(server):
    server.client.config_set("maxmemory", 1)
    return lambda: server.client.config_set("maxmemory", 0)


def short_of_replicas(server):
    server.client.config_set("min-replicas-to-write", 1)
    return lambda: server.client.config_set("min-replicas-to-write", 0)


OUTAGES = [stopped, stopped_without_its_data, frozen, out_of_memory, short_of_replicas]


def caught_up():
    store = state.current().store
    until(lambda: not store._connection.down and not store._unsynced)


@pytest.mark.parametrize("outage", OUTAGES)
def test_local_goes_on_from_the_last_figures_and_adds_its_spend_back_once(
    provider, client, traces, fragile_redis, caplog, outage
):
    provider.script = lambda asked: Reply(input=100, output=10)
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url, on_outage="local")
    assert [goes_through(client) for _ in range(2)] == [True, True]
    restore = outage(fragile_redis)
    assert [goes_through(client) for _ in range(5)] == [True, True, True, False, False]
    restore()
    caught_up()
    assert (fragile_redis.used("model_calls"), fragile_redis.used("tokens")) == (5, 550)
    assert not goes_through(client)
    assert (fragile_redis.used("tokens"), fragile_redis.reservations()) == (550, [])
    assert alerts(traces) == ["warning", "exhausted"]
    (warning,) = warnings(caplog)
    assert "budgets go on in this process" in warning


@pytest.mark.parametrize("outage", OUTAGES)
def test_refuse_refuses_until_redis_is_back_and_exhausts_nothing(
    provider, client, traces, fragile_redis, caplog, outage
):
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url, on_outage="refuse")
    assert goes_through(client)
    restore = outage(fragile_redis)
    for _ in range(3):
        with pytest.raises(BudgetExhausted, match="cannot reach its store"):
            ask(client)
    restore()
    caught_up()
    assert goes_through(client)
    assert len(provider.bill) == fragile_redis.used("model_calls") == 2
    assert (alerts(traces), fragile_redis.reservations()) == (["refused"], [])
    (warning,) = warnings(caplog)
    assert "stop budgets refuse calls" in warning


@pytest.mark.parametrize(
    ("limits", "before", "served"),
    [
        ({"model_calls": 100}, 2, 5),
        ({"model_calls": 100}, 0, 5),
        ({"cost_usd": 0.07}, 2, 3),
        ({"model_calls": 10}, 2, 1),
        ({"model_calls": 100}, 98, 2),
        ({"model_calls": 3}, 3, 0),
    ],
    ids=["a twentieth", "of a key that is new", "of the cost", "at least one call", "what was left", "nothing left"],
)
def test_by_default_an_outage_is_rationed_and_its_spend_is_added_afterwards(
    provider, client, traces, fragile_redis, caplog, limits, before, served
):
    provider.script = lambda asked: Reply(input=10, output=100)  # $0.001025
    budget = Budget(**limits, action="stop", per="all", name="all")
    traces.instrument(budgets=[budget], store_url=fragile_redis.url)
    elsewhere = worker(fragile_redis.url)
    if before:
        assert reserve(elsewhere, [line(elsewhere, budget)], Amounts(model_calls=before - 1))
        assert goes_through(client, max_tokens=100)
    restore = stopped(fragile_redis)
    assert [goes_through(client, max_tokens=100) for _ in range(7)] == [True] * served + [False] * (7 - served)
    restore()
    caught_up()
    assert fragile_redis.used("model_calls") == before + served
    assert "may spend a twentieth" in warnings(caplog)[0]


def test_each_outage_has_a_ration_of_its_own(client, traces, fragile_redis):
    traces.instrument(budgets=[replace(FIVE, model_calls=40)], store_url=fragile_redis.url)
    for _ in range(2):
        restore = stopped(fragile_redis)
        assert sum(goes_through(client, max_tokens=10) for _ in range(4)) == 2
        with pytest.raises(BudgetExhausted) as refused:
            ask(client, max_tokens=10)
        assert refused.value.cause == "outage"
        restore()
        caught_up()


def test_a_second_instrument_that_names_only_on_outage_keeps_the_spend_of_an_outage(client, traces, fragile_redis):
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url)
    ask(client)
    restore = stopped(fragile_redis)
    assert sum(goes_through(client) for _ in range(5)) == 1
    spanledger.instrument(on_outage="local")
    assert sum(goes_through(client) for _ in range(5)) == 3
    restore()
    caught_up()
    assert fragile_redis.used("model_calls") == 5


def test_the_last_figures_include_other_workers_spend_but_not_their_reservations(
    provider, client, traces, fragile_redis
):
    budgets = [Budget(model_calls=3, output_tokens=150, action="stop", per="all")]
    traces.instrument(budgets=budgets, store_url=fragile_redis.url, on_outage="local")
    with in_flight(provider, lambda: ask(client, max_tokens=100)):
        spanledger.uninstrument()  # From here on this is another worker.
        traces.instrument(budgets=budgets, store_url=fragile_redis.url, on_outage="local", max_wait=0)
        assert [goes_through(client, max_tokens=cap) for cap in (100, 10)] == [False, True]
    restore = stopped(fragile_redis)
    assert [goes_through(client, max_tokens=100) for _ in range(2)] == [True, False]
    restore()
    caught_up()
    assert fragile_redis.used("model_calls") == 3


def test_a_reply_is_delivered_and_later_charged_when_redis_goes_during_the_call(
    provider, client, traces, fragile_redis
):
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url, on_outage="refuse")
    with in_flight(provider, lambda: ask(client), input=100, output=10):
        restore = stopped(fragile_redis)
    restore()
    caught_up()
    assert (fragile_redis.used("tokens"), fragile_redis.reservations()) == (110, [])


def test_an_alert_budget_is_never_a_reason_to_refuse(client, traces, fragile_redis):
    traces.instrument(budgets=[Budget(model_calls=1, per="all")], store_url=fragile_redis.url, on_outage="refuse")
    fragile_redis.stop()
    assert [goes_through(client) for _ in range(2)] == [True, True]
    assert alerts(traces) == ["warning", "exhausted"]


@pytest.mark.parametrize("outage", [stopped, stopped_without_its_data])
def test_a_restart_between_calls_loses_no_spend_and_repeats_no_alert(client, traces, fragile_redis, caplog, outage):
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url, on_outage="refuse")
    assert all(goes_through(client) for _ in range(4))
    outage(fragile_redis)()
    assert [goes_through(client) for _ in range(2)] == [True, False]
    assert (alerts(traces), warnings(caplog)) == (["warning", "exhausted"], [])


def test_a_restart_from_an_older_snapshot_is_given_the_rest_again(client, traces, fragile_redis):
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url)
    ask(client)
    fragile_redis.client.save()
    ask(client)
    stopped_without_its_data(fragile_redis)()
    assert fragile_redis.used("model_calls") == 1
    ask(client)
    assert fragile_redis.used("model_calls") == 3


def test_only_the_first_call_waits_on_a_frozen_redis(client, traces, fragile_redis, monkeypatch):
    traces.instrument(budgets=[replace(FIVE, model_calls=6)], store_url=fragile_redis.url, on_outage="local")
    ask(client)
    asked, ask_redis = [], RedisServers.run
    monkeypatch.setattr(RedisServers, "run", lambda *request: asked.append(1) or ask_redis(*request))
    fragile_redis.freeze()
    assert all(goes_through(client) for _ in range(5))
    assert len(asked) == 1
    fragile_redis.thaw()


def test_a_name_lookup_that_hangs_does_not_hang_the_app(client, traces, fragile_redis, monkeypatch):
    release, look_up = threading.Event(), socket.getaddrinfo

    def slow_for_redis(host, port, *options):
        if port == fragile_redis.port:
            release.wait(DEADLINE_S)
        return look_up(host, port, *options)

    monkeypatch.setattr(socket, "getaddrinfo", slow_for_redis)
    monkeypatch.setattr(connection, "STORE_TIMEOUT_S", 0.05)
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url, on_outage="refuse")
    assert not goes_through(client)
    monkeypatch.undo()
    release.set()
    until(lambda: goes_through(client))


@pytest.mark.parametrize(("slow_s", "max_queue_s", "served"), [(60, 60, 5), (0, 60, 4), (60, 0, 0)])
def test_a_long_queue_is_an_outage_only_if_redis_is_slow_or_the_queue_has_no_end(
    client, traces, fragile_redis, monkeypatch, caplog, slow_s, max_queue_s, served
):
    monkeypatch.setattr(shared_store, "STORE_TIMEOUT_S", 0)
    monkeypatch.setattr(shared_store, "MAX_QUEUE_S", max_queue_s)
    monkeypatch.setattr(connection, "SLOW_S", slow_s)
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url, on_outage="refuse")
    assert sum(goes_through(client) for _ in range(5)) == served
    assert any("it answers too slowly" in warning for warning in warnings(caplog)) == (served < 5)


@pytest.mark.parametrize("rest", ["?no_such_option=1", "?socket_timeout=soon", "?username=nobody&password=hunter2"])
def test_a_url_that_does_not_work_is_an_outage_and_is_not_logged(client, traces, fragile_redis, caplog, rest):
    traces.instrument(budgets=[FIVE], store_url=fragile_redis.url + rest, on_outage="refuse")
    assert not goes_through(client)
    assert len(warnings(caplog)) == 1
    assert "hunter2" not in caplog.text


def test_each_outage_is_said_once(client, traces, fragile_redis, caplog):
    traces.instrument(budgets=[Budget(model_calls=99, per="all")], store_url=fragile_redis.url)
    for outages in (1, 2):
        restore = stopped(fragile_redis)
        assert all(goes_through(client) for _ in range(3))
        state.current().store.flush()
        restore()
        caught_up()
        assert len(warnings(caplog)) == outages


def test_what_waits_for_redis_is_bounded(client, traces, fragile_redis, monkeypatch):
    monkeypatch.setattr(shared_store, "MAX_UNSYNCED", 3)
    traces.instrument(budgets=[Budget(model_calls=9, per="trace")], store_url=fragile_redis.url)
    fragile_redis.stop()
    assert all(goes_through(client) for _ in range(5))
    state.current().store.flush()
    assert len(state.current().store._unsynced) == 3
