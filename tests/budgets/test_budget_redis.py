"""What the Redis store sends and keeps."""

import asyncio
import gc
import threading
from dataclasses import replace

import openai
import pytest
import redis
from budget_apps import QUESTION, agent, alerts, ask, goes_through, in_flight, warnings
from budget_redis import until
from budget_stores import ONE_CALL, answered, line, reserve, worker
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget
from spanledger._budgets import rules
from spanledger._budgets.memory_store import MemoryStore
from spanledger._budgets.shared import redis_backend
from spanledger._budgets.shared.redis_servers import RedisServers
from spanledger._core.budget import Need
from spanledger._operations import state

ROOMY = Budget(tokens=10_000, action="stop", per="all", name="everyone")


def spend_a_call(store, budget):
    """As another worker would. Returns the alerts that fell to it."""
    reserve(store, [own := line(store, budget)])
    return [state for state, *_ in own.alerts]


def connect():
    """Make the store connect, which runs a script of its own."""
    spanledger.account("everyone").status()


@pytest.fixture
def new_worker(redis_server):
    return lambda: worker(redis_server.url)


def test_one_round_trip_reserves_for_all_budgets_and_one_settles(provider, client, traces, redis_server):
    budgets = [ROOMY, Budget(cost_usd=5, per="tenant.id", window="day"), Budget(model_calls=9, per="trace")]
    traces.instrument(budgets=budgets, store_url=redis_server.url)
    ask(client)  # A window's first call also looks for other calendars.
    state.current().store.flush()
    before = redis_server.scripts_run()
    with spanledger.turn(), in_flight(provider, lambda: ask(client)):
        assert redis_server.scripts_run() - before == 1
    assert redis_server.scripts_run() - before == 2


def test_tools_and_budgets_per_turn_cost_no_round_trip(provider, traces, redis_server):
    provider.script = agent_script(rounds=2, fan=3)
    traces.instrument(budgets=[ROOMY, Budget(tool_calls=9, action="stop")], store_url=redis_server.url)
    connect()
    before = redis_server.scripts_run()
    agent().invoke(QUESTION)
    assert redis_server.scripts_run() - before == 2 * len(provider.bill) == 6


def test_what_is_asked_during_a_round_trip_goes_into_the_next_together(fragile_redis, monkeypatch):
    monkeypatch.setattr("spanledger._budgets.shared.redis_servers.TIMEOUT_S", 30)
    store, budget = worker(fragile_redis.url), Budget(model_calls=3, per="tenant.id", name="each")
    spend_a_call(store, ROOMY)
    before, finished, lines = fragile_redis.scripts_run(), [], [line(store, budget, f"t{n % 10}") for n in range(60)]
    fragile_redis.freeze()
    for each in lines:
        store.reserve([each], Need(ONE_CALL, ONE_CALL), lambda: finished.append(1))
    fragile_redis.thaw()
    until(lambda: len(finished) == 60)
    assert fragile_redis.scripts_run() - before <= 2
    assert [each.denial is None for each in lines] == [True] * 30 + [False] * 30


@pytest.mark.parametrize("place", ["round trip", "answer"])
def test_an_interrupt_on_the_stores_thread_leaves_no_caller_waiting(fragile_redis, monkeypatch, place):
    """As under gevent, where a signal's exception lands in whichever greenlet is running."""
    store, finished, ask_redis = worker(fragile_redis.url), [], RedisServers.run

    def interrupt(*request):
        if place == "round trip":
            monkeypatch.setattr(RedisServers, "run", ask_redis)
        else:
            finished.append(1)
        raise KeyboardInterrupt

    if place == "round trip":
        monkeypatch.setattr(RedisServers, "run", interrupt)
    gate = threading.Event()
    store._worker.submit(gate.wait)  # so that all three go together
    for _ in range(3):
        done = interrupt if place == "answer" else lambda: finished.append(1)
        store.reserve([line(store, ROOMY)], Need(ONE_CALL, ONE_CALL), done)
    gate.set()
    until(lambda: len(finished) == 3)
    spend_a_call(store, ROOMY)
    assert fragile_redis.used("model_calls") == 4


def test_a_budget_that_only_alerts_makes_no_call_wait(client, traces, fragile_redis, monkeypatch, caplog):
    monkeypatch.setattr("spanledger._budgets.shared.redis_servers.TIMEOUT_S", 30)
    monkeypatch.setattr("spanledger._operations.budgeted.STORE_TIMEOUT_S", 60)
    traces.instrument(budgets=[Budget(model_calls=2, per="all")], store_url=fragile_redis.url)
    ask(client)
    assert alerts(traces) == []
    fragile_redis.freeze()
    assert all(goes_through(client) for _ in range(3))
    fragile_redis.thaw()  # A call that had waited would have made this an outage.
    assert (alerts(traces), fragile_redis.used("model_calls"), warnings(caplog)) == (["warning", "exhausted"], 4, [])


def test_a_changed_limit_costs_a_worker_no_round_trip(client, traces, redis_server):
    traces.instrument(budgets=[ROOMY], store_url=redis_server.url)
    spanledger.account("everyone").set_limits(tokens=99_000)
    before = redis_server.scripts_run()
    ask(client)
    assert redis_server.scripts_run() - before == 2


def test_the_event_loop_runs_on_while_a_call_waits_for_redis(provider, traces, fragile_redis, monkeypatch, caplog):
    monkeypatch.setattr("spanledger._budgets.shared.redis_servers.TIMEOUT_S", 30)
    for module in ("_budgets.shared.connection", "_budgets.shared.store", "_operations.budgeted"):
        monkeypatch.setattr(f"spanledger.{module}.STORE_TIMEOUT_S", 60)
    provider.play(Reply(wait=fragile_redis.freeze, input=7))
    traces.instrument(budgets=[ROOMY], store_url=fragile_redis.url)

    async def main():
        async with openai.AsyncOpenAI() as client:
            fragile_redis.freeze()
            call = asyncio.create_task(ask(client))
            while not state.current().store._unsynced:
                await asyncio.sleep(0.001)
            assert not provider.requests
            fragile_redis.thaw()  # Only a loop that is not blocked gets here in time.
            await call
            assert state.current().store._unsynced  # It has its reply, and Redis is frozen again.
            fragile_redis.thaw()

    asyncio.run(main())
    until(lambda: fragile_redis.used("input_tokens") == 7)
    assert warnings(caplog) == []


def test_a_call_cancelled_while_it_waits_for_redis_spends_nothing(provider, traces, fragile_redis):
    traces.instrument(budgets=[ROOMY], store_url=fragile_redis.url)
    store = state.current().store

    async def main():
        async with openai.AsyncOpenAI() as client:
            fragile_redis.freeze()
            call = asyncio.create_task(ask(client))
            while not store._unsynced:
                await asyncio.sleep(0.001)
            call.cancel()
            await asyncio.wait([call])
            fragile_redis.thaw()

    asyncio.run(main())
    store.flush()
    assert (provider.requests, fragile_redis.used("model_calls"), fragile_redis.reservations()) == ([], 0, [])


def test_keys_are_versioned_and_expire(provider, client, traces, redis_server, clock):
    daily = Budget(cost_usd=5, action="stop", per="tenant.id", window="day", name="daily")
    traces.instrument(budgets=[daily, ROOMY], store_url=redis_server.url)
    state.current().store.clock = clock
    day, everyone = "spanledger:v1:daily:tenant.id:day:1927584000:acme%3Aeu", "spanledger:v1:everyone:all:::"
    with in_flight(provider, lambda: goes_through(client, {"tenant.id": "acme:eu"}), input=1000, output=100):
        hours = {key: redis_server.client.ttl(key) / 3600 for key in redis_server.client.keys("*")}
    assert {key: round(left) for key, left in hours.items()} == {
        day: 24 + 1,
        everyone: 30 * 24 + 1,
        f"{day}:held": 0,
        f"{everyone}:held": 0,
    }
    assert min(hours.values()) > 0
    assert sorted(redis_server.client.keys()) == [day, everyone]
    assert redis_server.client.hmget(day, "cost_usd", "tokens", "model_calls") == ["3500000", "1100", "1"]


def test_money_stays_exact_in_the_millions(provider, client, traces, redis_server):
    prices = {"dear": {"input_mtok": 10**6, "output_mtok": 0.001}}
    provider.script = lambda asked: Reply(input=4_000_000, output=1)
    traces.instrument(budgets=[Budget(cost_usd=9e6, per="all")], prices=prices, store_url=redis_server.url)
    ask(client, model="dear")
    ask(client, model="dear")
    state.current().store.flush()
    assert redis_server.used("cost_usd") == 8_000_000_000_000_002


def test_each_alert_falls_to_one_worker(new_worker):
    budget, workers = Budget(model_calls=5, per="all", name="fleet"), [new_worker() for _ in range(3)]
    seen = [spend_a_call(store, budget) for store in workers * 3]
    assert seen == [[], [], [], ["warning"], [], ["exhausted"], [], [], []]


def lose_the_next_reply():
    monkeypatch = pytest.MonkeyPatch()

    def lost(link, *request):
        monkeypatch.undo()
        link.run(*request)
        raise TimeoutError

    monkeypatch.setattr(RedisServers, "run", lost)


def test_a_request_whose_reply_is_lost_counts_once_and_keeps_its_alert(new_worker, redis_server, swallowed_faults):
    budget, first, second = Budget(model_calls=10, warn_at=0.3, per="all", name="fleet"), new_worker(), new_worker()
    assert [spend_a_call(first, budget) for _ in range(2)] == [[], []]
    lose_the_next_reply()
    assert spend_a_call(second, budget) == []
    until(lambda: not second._unsynced)
    assert redis_server.used("model_calls") == 3
    assert [spend_a_call(store, budget) for store in (first, second, second)] == [[], ["warning"], []]
    assert swallowed_faults.pop("reach the budget store") == 1


def test_a_request_that_arrives_after_a_later_one_changes_nothing(new_worker, redis_server, monkeypatch):
    store, sent, ask_redis = new_worker(), [], RedisServers.run
    monkeypatch.setattr(RedisServers, "run", lambda *request: sent.append(request) or ask_redis(*request))
    for _ in range(3):
        spend_a_call(store, ROOMY)
    ask_redis(*sent[0])
    assert redis_server.used("model_calls") == 3


def test_quiet_writers_leave_the_hash_and_their_spend_stays_once(new_worker, redis_server, monkeypatch):
    monkeypatch.setattr(redis_backend, "FORGET_S", 0.001)
    workers = [new_worker() for _ in range(5)]

    def writers():
        (key,) = redis_server.client.keys()
        return sum(field.startswith("writer:") for field in redis_server.client.hkeys(key))

    for store in workers:
        spend_a_call(store, ROOMY)
    busy = workers[-1]
    until(lambda: answered(busy.publish, [line(busy, ROOMY)]) or writers() == 1)
    for store in workers:
        spend_a_call(store, ROOMY)
    assert redis_server.used("model_calls") == 10


def test_two_writers_of_one_counter_in_one_request_both_count(new_worker, redis_server):
    store, lines = new_worker(), []
    for _ in range(2):
        lines.append(line(store, ROOMY))
        rules.take(lines[-1], ONE_CALL)
        store._counters._windows.clear()  # as when a key is evicted and comes back
    answered(store.publish, lines)
    assert redis_server.used("model_calls") == 2


def test_a_flushed_script_or_a_closed_connection_is_no_outage(client, traces, redis_server, caplog):
    traces.instrument(budgets=[ROOMY], store_url=redis_server.url, on_outage="refuse")
    ask(client)
    redis_server.client.script_flush()
    ask(client)
    assert redis_server.client.client_kill_filter(_type="normal", skipme=True)
    ask(client)
    assert (redis_server.used("model_calls"), warnings(caplog)) == (3, [])


def test_the_apps_redis_instrumentation_sees_none_of_our_commands(client, traces, redis_server, monkeypatch):
    traces.instrument(budgets=[ROOMY], store_url=redis_server.url)
    with monkeypatch.context() as patched:
        patched.setattr(redis.Redis, "execute_command", lambda *command, **options: seen.append(command))
        seen = []
        ask(client)
    assert (seen, redis_server.used("model_calls")) == ([], 1)


def test_a_password_a_database_and_a_unix_socket_are_taken_from_the_url(client, traces, fragile_redis):
    fragile_redis.client.execute_command("ACL", "SETUSER", "app", "on", ">p@ss", "~spanledger:*", "+@all")
    urls = f"redis://app:p%40ss@127.0.0.1:{fragile_redis.port}/2", f"unix://{fragile_redis.socket}?db=2"
    for url, allowed in zip(urls, ([True, True], [True, False]), strict=True):
        traces.instrument(budgets=[replace(ROOMY, model_calls=3)], store_url=url, on_outage="refuse")
        assert [goes_through(client) for _ in range(2)] == allowed
    assert list(fragile_redis.client.info("keyspace")) == ["db2"]


def test_a_store_that_was_replaced_leaves_no_thread(redis_server):
    before = set(threading.enumerate())
    spend_a_call(store := worker(redis_server.url), ROOMY)
    assert set(threading.enumerate()) - before
    del store
    until(lambda: gc.collect() >= 0 and not set(threading.enumerate()) - before)


@pytest.mark.parametrize("method", ["counter", "reserve", "publish"])
def test_a_broken_store_is_a_contained_fault_and_budgets_per_turn_still_hold(
    provider, client, traces, swallowed_faults, monkeypatch, caplog, method
):
    monkeypatch.setattr(MemoryStore, method, lambda *arguments: 1 / 0)
    traces.instrument(budgets=[ROOMY, replace(ROOMY, tokens=None, model_calls=2, per="turn", name="own")])
    with spanledger.turn() as turn:
        assert [goes_through(client) for _ in range(3)] == [True, True, False]
    assert (turn.report.reason, turn.report.usage.model_calls) == ("budget_exhausted", 2)
    assert alerts(traces) == ["warning", "exhausted"]
    assert len(warnings(caplog)) == 1
    assert swallowed_faults.pop("use the budget store")
