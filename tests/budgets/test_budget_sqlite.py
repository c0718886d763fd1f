"""What only the SQLite store does."""

import gc
import sqlite3
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from budget_apps import goes_through, warnings
from budget_processes import Calls, WorkerProcess
from budget_redis import DEADLINE_S, until

import spanledger
from spanledger import Budget
from spanledger._budgets.shared import connection, sqlite_connection, sqlite_file, sqlite_layout
from spanledger._config import defaults
from spanledger._operations import state

THREE = Budget(name="all", per="all", model_calls=3, action="stop")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd name?#%20.db"


def collect_until(condition):
    """Collect garbage until a condition holds, and fail if it never does."""

    def collect_and_check():
        gc.collect()
        return condition()

    until(collect_and_check)


def test_totals_and_limits_outlast_a_restart(client, traces, path):
    seen = []
    for restart in range(3):
        spanledger.uninstrument()
        traces.instrument(budgets=[THREE], store_url=f"sqlite:///{path}")
        if restart == 0:
            spanledger.account("all").set_limits(model_calls=5)
        seen += [goes_through(client) for _ in range(2)]
    assert seen == [True] * 5 + [False]
    assert path.is_file()


@pytest.mark.parametrize("is_default", [False, True], ids=["named", "default"])
def test_the_file_is_closed_once_its_store_is_dropped(client, traces, tmp_path, monkeypatch, is_default):
    monkeypatch.setattr(defaults, "is_isolated", False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    spanledger.uninstrument()
    daily = Budget(per="all", window="day", model_calls=3, action="stop")
    traces.instrument(budgets=[daily], store_url=None if is_default else f"sqlite:///{tmp_path}/budgets.db")
    assert goes_through(client)
    (wal,) = tmp_path.rglob("*-wal")

    spanledger.uninstrument()
    collect_until(lambda: not wal.exists())  # SQLite removes it when the last connection closes.


def test_a_store_that_was_never_used_does_not_keep_the_file_open(path):
    used = Calls(path, 10)
    assert used.make(1) == 1
    unused = weakref.ref(Calls(path, 10).store)
    collect_until(lambda: unused() is None)
    gc.collect()

    del used
    collect_until(lambda: not path.with_name(f"{path.name}-wal").exists())


def test_the_file_stays_open_while_another_store_has_it(path):
    kept = Calls(path, 10)
    dropped = Calls(path, 10)
    assert (kept.make(1), dropped.make(1)) == (1, 1)
    its_thread = dropped.store._worker

    del dropped
    collect_until(lambda: its_thread._stopped)
    assert path.with_name(f"{path.name}-wal").exists()


def test_a_new_store_waits_while_a_dropped_one_closes_their_file(path, monkeypatch):
    """To use a connection while another thread closes it would crash the process."""
    is_closing = threading.Event()
    may_close = threading.Event()
    close = sqlite_connection.OpenDatabase.close

    def close_slowly(database):
        if database._path == str(path):  # The stores of earlier tests may be closing theirs.
            is_closing.set()
            may_close.wait(DEADLINE_S)
        close(database)

    monkeypatch.setattr(sqlite_connection.OpenDatabase, "close", close_slowly)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(lambda: Calls(path, 10).make(1))
            collect_until(is_closing.is_set)
            calls = Calls(path, 10)
            made = pool.submit(calls.make, 1)
            assert not wait([made], timeout=0.1).done
        finally:
            may_close.set()
    assert (made.result(), calls.used()) == (1, 2)


RESTARTS = """
from concurrent.futures import ThreadPoolExecutor
from budget_processes import Calls

def restart_often(path, times):
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda _: Calls(path, 10_000).make(1), range(times)))
"""


@pytest.mark.slow
def test_stores_that_come_and_go_on_one_file_lose_no_call(path):
    process = WorkerProcess(path.with_name("unused.db"), prelude=RESTARTS)
    try:
        assert process.run(f"restart_often({str(path)!r}, 1000), faults") == [1000, {}]
    finally:
        process.kill()
    assert Calls(path, 10_000).used() == 1000


def test_a_locked_file_is_an_outage_whose_spend_is_added_once(client, traces, path, monkeypatch, swallowed_faults):
    monkeypatch.setattr(sqlite_file, "BUSY_S", 0.05)
    traces.instrument(budgets=[THREE], store_url=f"sqlite:///{path}", on_outage="local")
    assert goes_through(client)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert [goes_through(client) for _ in range(3)] == [True, True, False]
    store = state.current().store
    until(lambda: not store._connection.down and not store._unsynced)
    assert spanledger.account("all").status()[0].used == 3
    assert swallowed_faults.pop("reach the budget store") == 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE orders (id)", "another program's database"),
        ("CREATE TABLE orders (id); PRAGMA user_version = 1", "another program's database"),
        (f"PRAGMA application_id = {sqlite_layout.APPLICATION_ID}; PRAGMA user_version = 2", "reads only 1"),
        (None, "not a database"),
    ],
)
def test_a_file_that_is_not_ours_is_named_and_left_as_it_is(
    client, traces, path, caplog, swallowed_faults, script, message
):
    if script:
        with closing(sqlite3.connect(path)) as other:
            other.executescript(script)
    else:
        path.write_text("notes\n" * 100)
    before = path.read_bytes()
    traces.instrument(budgets=[THREE], store_url=f"sqlite:///{path}", on_outage="refuse")
    assert not goes_through(client)
    (warning,) = warnings(caplog)
    assert (message in warning, str(path) in warning, path.read_bytes()) == (True, True, before)
    swallowed_faults.clear()


def test_a_file_that_others_keep_writing_to_is_no_outage(path, monkeypatch):
    """Each time that the worker looks, it finds the file locked, its time up, and one more write."""
    calls = Calls(path, 3)
    calls.make(1)
    monkeypatch.setattr(sqlite_file, "BUSY_S", 0)
    writes = list(range(5))
    is_over = sqlite_file._Wait.is_over

    def write_and_look(wait):
        if wait._wal != f"{path}-wal":  # An earlier test's store may still be probing its own file.
            return is_over(wait)
        time.sleep(0.02)  # A file's time moves in ticks.
        other.execute("REPLACE INTO claims VALUES ('id', 'part', ?, NULL)", [writes.pop()])
        other.commit()
        if writes:
            other.execute("BEGIN IMMEDIATE")
        return is_over(wait)

    monkeypatch.setattr(sqlite_file._Wait, "is_over", write_and_look)
    with closing(sqlite3.connect(path, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert calls.make(1) == 1
    assert (writes, calls.used()) == ([], 2)


def test_slow_answers_from_a_file_are_no_outage(path, monkeypatch):
    monkeypatch.setattr(connection, "SLOW_S", 0)
    monkeypatch.setattr("spanledger._budgets.shared.store.STORE_TIMEOUT_S", 0)
    calls = Calls(path, 20)
    assert (calls.make(21), calls.used()) == (20, 20)


GREEN = """
import sqlite3, time, threading

def call_while_locked(calls, path):
    other = sqlite3.connect(path)
    other.execute("BEGIN IMMEDIATE")
    made = []
    caller = threading.Thread(target=lambda: made.append(calls.make(1)))
    caller.start()
    for _ in range(20):
        time.sleep(0.005)
    made_while_locked = list(made)
    other.rollback()  # If the wait held up this greenlet, it would end as an outage first.
    caller.join()
    return made_while_locked, made
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("library", "patch"), [("gevent.monkey", "patch_all()"), ("eventlet", "monkey_patch()")], ids=["gevent", "eventlet"]
)
def test_other_greenlets_run_while_a_call_waits_for_the_file(path, library, patch):
    pytest.importorskip(library.partition(".")[0])
    process = WorkerProcess(path, prelude=f"import {library}; {library}.{patch}\n{GREEN}")
    try:
        assert process.run("calls.make(1)") == 1
        assert process.run(f"call_while_locked(calls, {str(path)!r}), faults") == [[[], [1]], {}]
    finally:
        process.kill()
