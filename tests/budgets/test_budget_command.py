"""`spanledger budgets`, on each shared store."""

import json
import re
import shlex
import time
from pathlib import Path

import pytest
from budget_redis import free_port
from budget_stores import line, reserve, settle, worker

from spanledger import Budget
from spanledger._budgets.shared import redis_backend
from spanledger._cli.main import main
from spanledger._core.budget import Amounts

DAILY = Budget(name="daily", per="tenant.id", model_calls=10, action="stop")
FREE = Budget(name="daily", per="tenant.id", model_calls=2, action="stop", when={"plan": "free"})
MONTHLY = Budget(name="per month", per="all", window="month", tool_calls=1000)
ODD = "[red]a:{b}*\x1b[2J é"


@pytest.fixture
def budgets(capsys, monkeypatch):
    """Runs the command, and gives its exit code, its lines without their padding, and its errors."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(words):
        code = main(["budgets", *shlex.split(words)])
        out, err = capsys.readouterr()
        return code, [" ".join(row.split()) for row in out.splitlines()], err

    return run


@pytest.fixture
def spent(shared_url, monkeypatch):
    """By an app whose budgets are in its code, so the command has only the store."""
    monkeypatch.setenv("SPANLEDGER_STORE_URL", shared_url)
    store = worker(shared_url)
    for budget, key, calls in (
        (DAILY, "acme", 5),
        (DAILY, ODD, 9),
        (FREE, "zenith", 3),
        (DAILY, None, 1),
        (DAILY, "held", 2),
    ):
        for _ in range(calls):
            reserve(store, [line(store, budget, key)])
    reserve(store, [line(store, MONTHLY)], Amounts(tool_calls=30))


def listed(budgets, name=""):
    code, (text,), _ = budgets(f"list {name} --json")
    document = json.loads(text)
    assert (code, document["version"]) == (0, 1)
    return document["budgets"]


def test_list_shows_those_nearest_their_limits_first_with_a_bar(spent, budgets, monkeypatch):
    monkeypatch.setattr(redis_backend, "SCAN_PAGE", 1)
    code, rows, errors = budgets("list --top 4")
    assert (code, errors) == (0, "")
    assert rows[:7] == [
        "daily: per tenant.id",
        f"zenith {'█' * 20} 100% 2 of 2 model calls exhausted",
        rf"[red]a:{{b}}*\x1b[2J é {'█' * 18}{'░' * 2} 90% 9 of 10 model calls",
        f"acme {'█' * 10}{'░' * 10} 50% 5 of 10 model calls",
        f"held {'█' * 4}{'░' * 16} 20% 2 of 10 model calls",
        "Showing 4 of 5 keys. --top 0 shows all.",
        "",
    ]
    assert rows[7].startswith("per month: for all calls, each month; resets at 20")
    assert rows[8] == f"all {'░' * 20} 3% 30 of 1,000 tool calls"


def test_json_has_every_key(spent, budgets):
    items = listed(budgets, "daily")
    assert [(item["key"], item["used"]) for item in items] == [
        ("zenith", 2),
        (ODD, 9),
        ("acme", 5),
        ("held", 2),
        (None, 1),
    ]
    assert items[0] == {
        "name": "daily",
        "per": "tenant.id",
        "key": "zenith",
        "action": "stop",
        "dimension": "model_calls",
        "used": 2,
        "max": 2,
        "left": 0,
        "exhausted": True,
        "window": None,
        "timezone": None,
        "starts_on": None,
        "resets_at": None,
        "overridden": False,
        "overridden_until": None,
    }
    assert listed(budgets, "'per month'")[0]["resets_at"].endswith("-01T00:00:00+00:00")


def test_set_clear_and_reset_show_what_they_have_done(spent, budgets):
    code, rows, _ = budgets("set daily zenith 'Model-Calls = 8' --until 2099-01-31")
    assert (code, rows[1]) == (
        0,
        f"zenith {'█' * 5}{'░' * 15} 25% 2 of 8 model calls own limit until 2099-01-31 00:00 UTC",
    )
    assert budgets("clear daily zenith")[1][1].endswith("100% 2 of 2 model calls")
    assert budgets("reset daily ''")[1][1] == f"(no key) {'░' * 20} 0% 0 of 10 model calls"
    assert budgets("set 'per month' tool_calls=60")[1][1].endswith("30 of 60 tool calls own limit")
    assert budgets("reset 'per month' all")[1][1].endswith("0 of 60 tool calls own limit")


def test_limits_can_be_set_ahead_for_a_key_that_is_new(spent, budgets):
    code, _, errors = budgets("set daily Acme model_calls=99")
    assert code == 0
    assert "has seen nothing of 'Acme' in this window. Did you mean 'acme'?" in errors
    assert [(item["max"], item["overridden"]) for item in listed(budgets) if item["key"] == "Acme"] == [(99, True)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list dayly", "no budget is named 'dayly'. Did you mean 'daily'?"),
        ("set DAILY acme model_calls=9", "Did you mean 'daily'? There are: daily, per month"),
        ("set daily acme model_calls=99 model_cals=9", "unknown limit 'model_cals'. Did you mean 'model_calls'?"),
        ("set daily acme model_calls=1,000", "nothing between thousands"),
        ("set daily acme cost_usd=9", "has no limit on cost_usd"),
        ("set daily acme", "give a limit"),
        ("set daily model_calls=9", "give a key"),
        ("set daily acme model_calls=9 --until 2020-01-01", "in the future"),
        ("reset daily", "give a key"),
        ("reset daily acmee", "Did you mean 'acme'? Nothing was changed"),
        ("reset 'per month' acme", "takes no key"),
    ],
)
def test_a_mistake_changes_nothing_and_says_why(spent, budgets, words, message):
    before = listed(budgets)
    code, rows, errors = budgets(words)
    assert (code, rows, listed(budgets)) == (2, [], before)
    assert message in errors


def test_counters_that_hold_no_limits_need_the_settings(redis_server, budgets, tmp_path):
    redis_server.client.hset("spanledger:v1:daily:tenant.id:::acme", "model_calls", 4)  # as the first release does
    redis_server.client.hset("spanledger:v1:daily:tenant.id:day:86400:past", "model_calls", 4)
    assert "1 keys are left out" in budgets(f"list --store {redis_server.url}")[2]
    (tmp_path / "own.toml").write_text('[[budget]]\nname = "daily"\nper = "tenant.id"\nmodel_calls = 8')
    assert budgets(f"list --store {redis_server.url} --config {tmp_path}/own.toml")[1][1].endswith("4 of 8 model calls")


def test_a_store_that_is_unset_missing_or_out_is_named(budgets, tmp_path, swallowed_faults):
    assert "no store is set, and there is no default file for the folder" in budgets("list")[2]
    assert "no command reaches them" in budgets("list --store memory")[2]
    assert "there is no file" in budgets(f"list --store sqlite:///{tmp_path}/typo.db")[2]
    assert list(tmp_path.iterdir()) == []
    code, _, errors = budgets(f"list --store redis://:hunter2@127.0.0.1:{free_port()}")
    assert (code, errors) == (1, "spanledger: the Redis budget store is unavailable (ConnectionError)\n")


def test_the_runbooks_commands_print_what_it_shows(budgets, tmp_path, monkeypatch, clock):
    monkeypatch.setattr(time, "time", clock)
    monkeypatch.setenv("SPANLEDGER_STORE_URL", url := f"sqlite:///{tmp_path}/budgets.db")
    store, daily = worker(url), Budget(name="daily", per="tenant.id", window="day", cost_usd=20, action="stop")
    for tenant, cents in (("zenith", 420), ("acme", 1998), ("acme", 5)):
        reserve(store, lines := [line(store, daily, tenant)], cost := Amounts(cost_usd=cents * 10**7))
        settle(store, lines, cost)
    page = (Path(__file__).parents[2] / "docs/runbook.md").read_text("utf-8")
    shown = re.findall(r"^\$ spanledger budgets (.*)\n((?:[^$`].*\n)+)", page, re.MULTILINE)
    assert len(shown) == 4
    for command, output in shown:
        assert budgets(command) == (0, [" ".join(row.split()) for row in output.splitlines()], "")
