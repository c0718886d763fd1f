"""What users stored with the first release still opens whole. `record.py` made `v1` with commit 738ccc0.

The SQLite file and its listing are from 750f937, as the first release had neither.
"""

import json
import pickle
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import openai
import pytest
from budget_apps import alerts, goes_through, in_flight
from budget_redis import RedisServer
from json_values import cut_to
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted, Failure
from spanledger._budgets.shared import sqlite_sweep
from spanledger._cli.main import main
from spanledger._config.loading import load
from spanledger._core.budget import DIMENSIONS
from spanledger._operations import state

V1 = Path(__file__).parent / "v1"


def sample(name):
    return json.loads((V1 / name).read_text())


def test_a_trace_file_gives_the_same_report(capsys):
    assert main(["report", "--json", "--by", "tenant.id", str(V1 / "trace.jsonl")]) == 0
    released = sample("trace_report.json")
    assert cut_to(released, json.loads(capsys.readouterr().out)) == released


def test_a_config_file_keeps_every_setting():
    settings, problems = load({}, config=V1 / "config.toml")
    limits = {"cost_usd": 0.05, "model_calls": 8, "warn_at": 0.375, "keep_back": 0.125}
    assert problems == []
    assert settings.budgets == (
        Budget(name="default", tool_rounds=5, action="stop"),
        Budget(name="per tenant", per="tenant.id", action="stop", **limits),
        Budget(name="all-month", per="all", window="month", tokens=1_000_000),
    )
    rates = {"input_mtok": Decimal("1.5"), "output_mtok": 6, "cache_read_mtok": Decimal("0.15")}
    assert settings.prices == {"house-model": rates}
    assert (settings.require_usage, settings.stream_usage) == (False, True)
    assert (settings.store_url, settings.on_outage) == ("redis://127.0.0.1:1/0", "refuse")


def test_failure_facts_parse_and_are_written_as_they_were():
    lines = (V1 / "failure_facts.jsonl").read_text().splitlines()
    limited, refused = map(Failure.parse, lines)
    assert (limited.category, limited.receipts[-1], limited.effects) == ("rate_limit", "refund-7", "confirmed")
    assert [limited.to_json(), refused.to_json()] == lines


def test_pickled_reports_give_the_same_json():
    reports, _, _ = pickle.loads((V1 / "reports.pickle").read_bytes())
    released = sample("turn_reports.json")
    assert cut_to(released, [json.loads(report.to_json()) for report in reports]) == released
    assert pickle.loads(pickle.dumps(reports)) == reports


def test_a_pickled_refusal_keeps_its_fields_and_a_pickled_budget_still_stops(provider, traces):
    reports, error, budget = pickle.loads((V1 / "reports.pickle").read_bytes())
    assert isinstance(error, BudgetExhausted)
    assert (error.budget, error.dimension, error.used, error.max) == ("turn", "model_calls", 2, 2)
    assert spanledger.report_of(error) == reports[1]

    assert budget == Budget(model_calls=2, action="stop")
    with openai.OpenAI() as client, spanledger.turn(budget=budget):
        assert [goes_through(client) for _ in range(3)] == [True, True, False]


@pytest.fixture
def stored_counters(traces):
    """Redis as the release left it, with one call in flight, and a worker in the month of that run."""
    with RedisServer() as redis:
        for key, fields in sample("redis.json").items():
            if key.endswith(":held"):  # The lease, which comes first, is renewed.
                until = round((time.time() + 600) * 1000)
                fields = {writer: f"{until} {line.partition(' ')[2]}" for writer, line in fields.items()}
            redis.client.hset(key, mapping=fields)
        traces.instrument(config=V1 / "config.toml", store_url=redis.url, max_wait=0)
        store = state.current().store
        store.clock = datetime(2026, 12, 27, tzinfo=UTC).timestamp
        yield redis.client
        store.flush()


@pytest.mark.integration
def test_redis_counters_go_on_from_where_they_were(stored_counters, provider, traces):
    released = sample("redis.json")
    with openai.OpenAI() as client:
        allowed = [goes_through(client, {"tenant.id": "acme/eu 1"}) for _ in range(6)]
    state.current().store.flush()

    assert allowed == [True] * 4 + [False] * 2  # It had made 3 of the 7 calls that are not kept back.
    assert [span.name for span in traces.of("budget")] == ["budget exhausted"]  # The release had warned already.
    assert set(stored_counters.keys()) == set(released)
    month = "spanledger:v1:all-month:all:month:1796083200:"
    billed = sum(reply.input + reply.output for reply in provider.bill)
    assert int(stored_counters.hget(month, "tokens")) == int(released[month]["tokens"]) + billed


@pytest.mark.integration
def test_a_reservation_that_the_release_holds_is_respected(stored_counters, provider):
    key = "spanledger:v1:per%20tenant:tenant.id:::initech"
    (lease,) = stored_counters.hvals(f"{key}:held")
    reserved = int(lease.split()[1])
    stored_counters.hset(key, "cost_usd", 43_750_000 - reserved)  # nanodollars: the limit, less what is kept back
    same_call = {"attributes": {"tenant.id": "initech"}, "messages": [{"role": "user", "content": "Hi"}]}
    with openai.OpenAI() as client:
        assert not goes_through(client, **same_call)
        stored_counters.delete(f"{key}:held")
        assert goes_through(client, **same_call)


class ReleasedWorker:
    """The release's own script, asked as its worker asks it about a budget of four calls."""

    KEY = "spanledger:v1:all:all:::"

    def __init__(self, redis):
        self._script, self._spent, self._sequence = redis.register_script((V1 / "budget.lua").read_text()), [0] * 7, 0

    def call(self):
        """Whether it was let through."""
        self._sequence += 1
        limit = {"dimension": 4, "max": 4, "warn": 4, "ceiling": 4}
        claim = {"writer": "old", "spent": self._spent, "held": [0] * 4, "heard": self._spent, "heard_at": 2**50}
        claim |= {"ttl_s": 600, "announced": [], "enforced": True, "wrapping_up": False, "limits": [limit]}
        request = {"sequence": self._sequence, "lease_ms": 30_000, "forget_ms": 86_400_000, "dimensions": DIMENSIONS}
        request |= {"want": [0, 0, 0, 0, 1, 0, 0], "claims": [claim]}
        ((denial, _, _, self._spent, *_),) = self._script([self.KEY, f"{self.KEY}:held"], [json.dumps(request)])
        return not denial


@pytest.mark.integration
def test_a_released_worker_shares_the_limit_and_its_alert_and_sees_a_reset_but_no_override(provider, traces):
    with RedisServer() as redis, openai.OpenAI() as client:
        traces.instrument(budgets=[Budget(per="all", model_calls=4, action="stop")], store_url=redis.url)
        old, account = ReleasedWorker(redis.client), spanledger.account("all")
        assert [(old.call(), goes_through(client)) for _ in range(3)] == [(True, True)] * 2 + [(False, False)]
        assert alerts(traces) == ["warning"]  # The other fell to the released worker.

        account.reset()
        assert [(goes_through(client), old.call()) for _ in range(3)] == [(True, True)] * 2 + [(False, False)]
        account.set_limits(model_calls=5)
        assert (old.call(), goes_through(client), goes_through(client)) == (False, True, False)
        assert alerts(traces).count("exhausted") == 2


@pytest.fixture
def stored_file(tmp_path, monkeypatch):
    """The SQLite file as a killed worker of the release left it, on the day of that run."""
    for name in ("budgets.db", "budgets.db-wal"):
        shutil.copy(V1 / name, tmp_path)
    monkeypatch.setattr(time, "time", datetime(2027, 1, 1, 12, tzinfo=UTC).timestamp)
    monkeypatch.setattr(sqlite_sweep, "_READ", sqlite_sweep._READ.replace("'now'", "'2027-01-01 12:00'"))
    return tmp_path / "budgets.db"


def test_a_sqlite_file_gives_the_same_listing(stored_file, capsys):
    released = sample("budgets.json")
    for _ in range(2):  # with its -wal, and after that has been taken in
        assert main(["budgets", "list", "--json", "--store", f"sqlite:///{stored_file}"]) == 0
        assert cut_to(released, json.loads(capsys.readouterr().out)) == released


def test_sqlite_counters_go_on_from_where_they_were(stored_file, provider, traces):
    traces.instrument(config=V1 / "config.toml", store_url=f"sqlite:///{stored_file}")
    with openai.OpenAI() as client:
        allowed = [goes_through(client, {"tenant.id": "acme/eu 1"}) for _ in range(6)]
    assert allowed == [True] * 4 + [False] * 2
    assert alerts(traces) == ["exhausted"]  # The release had warned already.


def warnings_under_several_shares(traces):
    """The release has warned at 3 calls of 8. Return the calls at which a list with that share in it warns."""
    stored = next(budget for budget in state.current().settings.budgets if budget.name == "per tenant")
    traces.instrument(budgets=[replace(stored, warn_at=[0.25, 0.375, 0.75])])
    with openai.OpenAI() as client:
        assert all(goes_through(client, {"tenant.id": "acme/eu 1"}) for _ in range(4))
    return [span["budget.used"] for span in traces.of("budget")]


def test_a_share_that_the_release_told_in_sqlite_is_not_told_again(stored_file, provider, traces):
    traces.instrument(config=V1 / "config.toml", store_url=f"sqlite:///{stored_file}")
    assert warnings_under_several_shares(traces) == [6]


@pytest.mark.integration
def test_a_share_that_the_release_told_in_redis_is_not_told_again(stored_counters, provider, traces):
    assert warnings_under_several_shares(traces) == [6]


def test_a_released_worker_shares_the_sqlite_file_and_its_leases(stored_file, provider, traces):
    """The release reads and writes whole rows of twelve columns, and a lease is its end and its amounts."""
    traces.instrument(
        budgets=[Budget(per="all", output_tokens=100, action="stop")], store_url=f"sqlite:///{stored_file}"
    )
    with openai.OpenAI() as client, closing(sqlite3.connect(stored_file, isolation_level=None)) as released:
        with in_flight(provider, lambda: goes_through(client, max_tokens=60), output=10):
            *_, leases, expires = released.execute("SELECT * FROM counters WHERE name = 'all'").fetchone()
        ((ends, *amounts),) = json.loads(leases).values()
        assert (0 < ends - time.time() < 120, amounts[3], expires > time.time()) == (True, 60, True)
        assert released.execute("PRAGMA user_version").fetchone() == (1,)

        row = [*released.execute("SELECT * FROM counters WHERE name = 'all'").fetchone()]
        row[5] = json.dumps([0, 0, 0, 30, 2, 0, 0])
        row[10] = json.dumps({"old": [time.time() + 30, 0, 0, 0, 50, 0, 0, 0]})
        released.execute("REPLACE INTO counters VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        provider.play(Reply(output=5))
        assert goes_through(client, max_tokens=20)
    counter = state.current().store.counter(Budget(name="all", per="all", output_tokens=100), None)
    assert (counter.used.output_tokens, counter.reserved_elsewhere.output_tokens) == (35, 50)
