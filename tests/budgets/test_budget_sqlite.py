"""What only the SQLite store does."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from budget_apps import goes_through, warnings
from budget_redis import until
from budget_stores import line, reserve, worker

import spanledger
from spanledger import Budget
from spanledger._budgets.shared import sqlite_backend
from spanledger._runtime import state

THREE = Budget(name="all", per="all", model_calls=3, action="stop")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd name?#%20.db"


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


def test_a_locked_file_is_an_outage_whose_spend_is_added_once(client, traces, path, monkeypatch, swallowed_faults):
    monkeypatch.setattr(sqlite_backend, "BUSY_S", 0.05)
    traces.instrument(budgets=[THREE], store_url=f"sqlite:///{path}")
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
        (f"PRAGMA application_id = {sqlite_backend.APPLICATION_ID}; PRAGMA user_version = 2", "reads only 1"),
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


def test_past_windows_leave_the_file(path, clock):
    store = worker(f"sqlite:///{path}", clock)
    for _ in range(3):
        reserve(store, [line(store, replace(THREE, window="day"))])
        clock.now += 2 * 86400
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM counters").fetchone() == (1,)
