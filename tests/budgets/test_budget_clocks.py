"""A wrong clock costs nobody else anything, and its own process nothing once it is put right."""

import sqlite3
import time
from contextlib import closing

import pytest
from budget_redis import DEADLINE_S
from budget_stores import answered, line, reserve, settle, worker

from spanledger import Budget
from spanledger._budgets import rules, uptime
from spanledger._budgets.records import Change, CounterId
from spanledger._budgets.rules import Override
from spanledger._budgets.shared import sqlite_sweep
from spanledger._core.budget import Amounts

HOUR = 3600
DAY = 86400
MONTHLY = Budget(name="monthly", per="all", window="month", model_calls=3, action="stop")
FOR_GOOD = Budget(name="for good", per="all", model_calls=3, action="stop")
TOKENS = Budget(name="tokens", per="all", tokens=100, action="stop")

each_error = pytest.mark.parametrize("error_s", [600, -600, 100 * DAY, -100 * DAY])
each_budget = pytest.mark.parametrize("budget", [MONTHLY, FOR_GOOD], ids=["monthly", "for good"])


def calls(store, budget, count=9, key=None):
    """Return how many went through."""
    return sum(reserve(store, [line(store, budget, key)]) for _ in range(count))


def change(store, budget, verb, *overrides, key=None):
    assert store.change(CounterId.at(budget, key, store.clock()), Change(verb, overrides)).wait(DEADLINE_S)


def worker_with_error(url, clock, error_s):
    return worker(url, lambda: clock() + error_s)


@each_error
@each_budget
def test_a_worker_with_a_wrong_clock_leaves_the_totals_alone(shared_url, clock, budget, error_s):
    assert calls(worker(shared_url, clock), budget) == 3
    calls(worker_with_error(shared_url, clock, error_s), budget)
    assert calls(worker(shared_url, clock), budget) == 0


def test_an_operator_whose_clock_is_ahead_leaves_other_limits_alone(shared_url, clock):
    store = worker(shared_url, clock)
    change(store, FOR_GOOD, "set", Override("model_calls", 5, clock() + DAY))
    change(worker_with_error(shared_url, clock, 100 * DAY), FOR_GOOD, "set", Override("tokens", 9, None))
    assert calls(store, FOR_GOOD) == 5


@each_error
def test_a_worker_with_a_wrong_clock_and_the_others_respect_each_others_leases(shared_url, monkeypatch, error_s):
    right, wrong = worker(shared_url), worker_with_error(shared_url, time.time, 0)
    true_time = time.time
    assert reserve(right, [line(right, TOKENS)], Amounts(tokens=60))
    with monkeypatch.context() as patched:
        patched.setattr(time, "time", lambda: true_time() + error_s)
        wrong.clock = time.time
        assert [reserve(wrong, [line(wrong, TOKENS)], Amounts(tokens=30)) for _ in range(2)] == [True, False]
    assert not reserve(right, [line(right, TOKENS)], Amounts(tokens=30))


@pytest.mark.parametrize("error_s", [100 * DAY, -100 * DAY])
@each_budget
def test_a_clock_that_is_put_right_goes_back_to_its_totals(store_url, clock, budget, error_s):
    store = worker(store_url, clock)
    assert calls(store, budget, 2) == 2
    clock.now += error_s
    spent_meanwhile = calls(store, budget, 1)
    clock.now -= error_s
    assert calls(store, budget) == (1 if budget.window else 1 - spent_meanwhile)


def test_a_worker_that_started_with_its_clock_ahead_joins_the_true_window(shared_url, clock):
    assert calls(worker(shared_url, clock), MONTHLY, 2) == 2
    store = worker_with_error(shared_url, clock, 100 * DAY)
    calls(store, MONTHLY, 1)
    store.clock = clock
    assert calls(store, MONTHLY) == 1


@each_budget
def test_a_limit_that_a_wrong_clock_ended_is_in_force_again(store_url, clock, budget):
    store = worker(store_url, clock)
    change(store, budget, "set", Override("model_calls", 5, clock() + HOUR))
    assert calls(store, budget, 3) == 3
    clock.now += 2 * HOUR
    assert calls(store, budget) == 0
    clock.now -= 2 * HOUR
    assert calls(store, budget) == 2


def test_spend_that_the_store_has_yet_to_hear_of_outlasts_a_jump_of_the_clock(shared_url, clock):
    store = worker(shared_url, clock)
    lines = [line(store, MONTHLY)]
    assert reserve(store, lines, Amounts(tokens=9, model_calls=1))
    rules.settle(lines, Amounts(tokens=5, model_calls=3))
    clock.now += 100 * DAY
    store.flush()
    clock.now -= 100 * DAY
    assert calls(worker(shared_url, clock), MONTHLY) == 0


def test_redis_keeps_a_month_whose_call_ends_after_the_clock_has_jumped(redis_server, clock):
    store = worker(redis_server.url, clock)
    lines = [line(store, MONTHLY)]
    assert reserve(store, lines)
    clock.now += 100 * DAY
    settle(store, lines, Amounts(model_calls=1))
    (key,) = redis_server.client.keys()
    assert redis_server.client.ttl(key) > 31 * DAY


def test_redis_keeps_a_limit_to_its_end_whatever_the_operators_clock(redis_server):
    change(worker(redis_server.url), FOR_GOOD, "set", Override("model_calls", 5, time.time() + 10 * DAY))
    change(worker_with_error(redis_server.url, time.time, 100 * DAY), FOR_GOOD, "reset")
    (key,) = redis_server.client.keys("*limits*")
    assert redis_server.client.ttl(key) > 10 * DAY


class Machine:
    """The clocks that all processes of a machine share, and a SQLite file on it."""

    def __init__(self, path, monkeypatch):
        self.path = path
        self.uptime = 1000
        self._monkeypatch = monkeypatch
        self._read = sqlite_sweep._READ
        self.set_date(1_927_620_000)
        monkeypatch.setattr(uptime, "seconds", lambda: self.uptime)

    def set_date(self, date):
        self.date = date
        query = self._read.replace("'now'", f"{date}, 'unixepoch'")
        self._monkeypatch.setattr(sqlite_sweep, "_READ", query)

    def run_for(self, seconds):
        self.uptime += seconds
        self.set_date(self.date + seconds)

    def worker(self):
        return worker(f"sqlite:///{self.path}", lambda: self.date)

    def rows(self, *tables):
        with closing(sqlite3.connect(self.path)) as db:
            return [db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "budgets.db", monkeypatch)


@pytest.mark.parametrize("error_s", [400 * DAY, -400 * DAY])
def test_nothing_leaves_the_file_while_the_machines_date_is_wrong(machine, error_s):
    store = machine.worker()
    change(store, MONTHLY, "set", Override("model_calls", 5, machine.date + DAY))
    assert calls(store, MONTHLY, 2) == 2
    store.claim("response", "usage", "first", DEADLINE_S)
    for jump_s in (error_s, -error_s):
        machine.set_date(machine.date + jump_s)
        for _ in range(2):
            machine.run_for(2 * HOUR)
            calls(machine.worker(), FOR_GOOD, 1)
    later = machine.worker()
    assert (calls(later, MONTHLY), calls(later, FOR_GOOD)) == (3, 0)
    assert later.claim("response", "usage", "second", DEADLINE_S) == {"usage": "first"}


@pytest.mark.parametrize("error_s", [400 * DAY, -400 * DAY])
def test_a_lease_lasts_its_time_whatever_the_machines_date(machine, error_s):
    def has_room():
        store = machine.worker()
        return reserve(store, [line(store, TOKENS)], Amounts(tokens=60))

    assert has_room()
    machine.set_date(machine.date + error_s)
    machine.run_for(20)
    assert not has_room()
    machine.run_for(20)
    assert has_room()


def test_a_lease_from_before_a_restart_is_dropped(machine):
    first, second = machine.worker(), machine.worker()
    assert reserve(first, [line(first, TOKENS)], Amounts(tokens=60))
    machine.uptime = 5
    assert reserve(second, [line(second, TOKENS)], Amounts(tokens=60))


def test_what_has_ended_leaves_the_file(machine):
    daily = Budget(name="daily", per="tenant.id", window="day", model_calls=3)
    store = machine.worker()
    change(store, daily, "set", Override("model_calls", 5, machine.date + DAY), key="for a day")
    change(store, daily, "set", Override("model_calls", 5, None), key="for good")
    store.claim("response", "usage", "first", DEADLINE_S)
    calls(store, FOR_GOOD, 1)
    for _ in range(16):
        machine.run_for(10 * DAY)
        calls(store, daily, 1, "acme")
    assert machine.rows("counters", "writers", "overrides", "claims") == [1, 1, 1, 0]


def test_a_machine_that_never_runs_for_an_hour_still_sweeps(machine):
    per_trace = Budget(name="trace", per="trace", model_calls=3)
    for restart in range(9):
        machine.uptime = 100 - restart
        machine.set_date(machine.date + DAY)
        calls(machine.worker(), per_trace, 1, f"trace {restart}")
    assert machine.rows("counters") == [2]


def test_quiet_writers_leave_the_file_and_their_spend_stays_once(machine):
    roomy = Budget(name="roomy", per="all", model_calls=10, action="stop")
    workers = [machine.worker() for _ in range(4)]
    for store in workers:
        calls(store, roomy, 1)
    machine.run_for(2 * DAY)
    answered(workers[0].publish, [line(workers[0], roomy)])
    assert machine.rows("writers") == [2]
    assert [calls(store, roomy, 2) for store in workers] == [2, 2, 2, 0]


def test_idle_keys_and_past_windows_leave_the_process(machine):
    store = worker(None, lambda: machine.date)
    budgets = Budget(name="each", per="tenant.id", window="minute", model_calls=9), Budget(per="trace", model_calls=9)
    for number in range(5):
        machine.run_for(HOUR)
        for budget in budgets:
            calls(store, budget, 1, str(number))
    assert [id_.key for id_, _ in store._counters.items()] == ["4", "4"]
    assert [len(window.counters) for window in store._counters._windows.values()] == [1, 1]
