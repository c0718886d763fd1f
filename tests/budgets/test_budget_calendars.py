"""Windows that follow a zone and a billing date, and what a change of either keeps."""

import json
import time
from dataclasses import replace

import pytest
from budget_apps import ask, goes_through
from budget_redis import DEADLINE_S
from budget_stores import line, reserve, worker
from cli_apps import WAYS, start_in

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets.records import CounterId
from spanledger._cli.main import main

DAILY = Budget(name="daily", per="tenant.id", window="day", model_calls=5, action="stop")
BERLIN = replace(DAILY, timezone="Europe/Berlin")
NEW_YORK = replace(DAILY, timezone="America/New_York")
MONTHLY = replace(DAILY, name="monthly", window="month")
ACME = {"tenant.id": "acme"}


@pytest.fixture
def deploy(store_url, clock):
    """Gives the store as a new process has it. The memory store has only one process."""
    only = worker("memory", clock)
    return lambda: worker(store_url, clock) if store_url else only


def calls(store, budget, count=9, key="acme"):
    """Return how many went through."""
    return sum(reserve(store, [line(store, budget, key)]) for _ in range(count))


def used(store, budget):
    answer = store.read(CounterId.at(budget, "acme", store.clock()))
    assert answer.wait(DEADLINE_S)
    return answer.result.used.model_calls


def test_a_long_day_ends_at_the_customers_midnight_and_says_so_everywhere(limit, clock, client):
    told = []
    limit(replace(BERLIN, model_calls=1), on_budget=told.append)
    clock.set("2031-10-25T22:00:00")
    assert goes_through(client, ACME)

    clock.set("2031-10-26T22:59:59")
    with pytest.raises(BudgetExhausted) as raised, spanledger.turn(attributes=ACME):
        ask(client)
    (status,) = spanledger.account("daily", "acme").status()
    spanledger.flush()
    assert (status.used, status.timezone) == (1, "Europe/Berlin")
    assert [each.resets_at.isoformat() for each in (raised.value, status, *told)] == ["2031-10-26T23:00:00+00:00"] * 4

    clock.now += 1
    assert goes_through(client, ACME)


def test_each_tenant_of_one_budget_can_have_its_own_billing_date(limit, clock, client):
    limit()
    budgets = {"acme": replace(MONTHLY, model_calls=1, starts_on=31), "bolt": replace(MONTHLY, model_calls=1)}

    def served(day):
        clock.set(f"{day}T00:00:00")
        return [name for name, budget in budgets.items() if goes_through(client, {"tenant.id": name}, budget)]

    days = ["2031-02-01", "2031-02-27", "2031-02-28", "2031-03-01", "2031-03-30", "2031-03-31"]
    assert [served(day) for day in days] == [["acme", "bolt"], [], ["acme"], ["bolt"], [], ["acme"]]


@pytest.mark.parametrize(
    ("before", "after", "ends"),
    [
        (DAILY, BERLIN, "2031-01-31T23:00:00"),
        (DAILY, NEW_YORK, "2031-02-01T05:00:00"),
        (BERLIN, DAILY, "2031-02-01T00:00:00"),
        (NEW_YORK, BERLIN, "2031-01-31T23:00:00"),
        (MONTHLY, replace(MONTHLY, starts_on=15), "2031-02-15T00:00:00"),
        (replace(MONTHLY, starts_on=15), replace(MONTHLY, starts_on=5), "2031-02-05T00:00:00"),
    ],
)
def test_a_new_calendar_keeps_what_was_spent_until_its_own_window_ends(deploy, clock, before, after, ends):
    assert calls(deploy(), before, 3) == 3
    assert used(deploy(), after) == 3
    assert (calls(deploy(), after), calls(deploy(), after, key="bolt")) == (2, 5)

    clock.set(ends)
    clock.now -= 1
    assert calls(deploy(), after) == 0
    assert [record.used.model_calls for record in deploy().scan(None)] == [5, 5]

    clock.now += 1
    assert (used(deploy(), after), calls(deploy(), after, 2), calls(deploy(), after)) == (0, 2, 3)


def test_old_and_new_workers_share_one_total_and_going_back_counts_nothing_twice(deploy):
    old, new = deploy(), deploy()
    turns = [(old, DAILY), (new, BERLIN), (old, DAILY), (deploy(), NEW_YORK)]
    assert [calls(store, budget, 1) for store, budget in turns] == [1] * 4
    assert (calls(deploy(), DAILY), calls(new, BERLIN)) == (1, 0)


def test_two_calendars_that_stay_in_use_each_start_from_zero_every_day(deploy, clock):
    assert (calls(deploy(), BERLIN), calls(deploy(), NEW_YORK)) == (5, 0)
    for _ in range(3):
        clock.now += 86400
        assert (calls(deploy(), BERLIN), calls(deploy(), NEW_YORK)) == (5, 0)


def test_one_process_keeps_a_tenants_spend_through_each_change(deploy):
    store = deploy()
    assert calls(store, DAILY, key="bolt") == 5
    assert [calls(store, budget, 2) for budget in (BERLIN, DAILY, NEW_YORK)] == [2, 2, 1]


def test_a_worker_with_a_wrong_clock_does_not_undo_a_takeover(shared_url, clock):
    assert (calls(worker(shared_url, clock), DAILY, 3), calls(worker(shared_url, clock), BERLIN, 1)) == (3, 1)
    calls(worker(shared_url, lambda: clock() + 100 * 86400), BERLIN)
    assert calls(worker(shared_url, clock), BERLIN) == 1


def test_workers_still_share_a_window_after_redis_has_lost_its_data(redis_server, clock):
    running = worker(redis_server.url, clock)
    assert calls(running, BERLIN, 2) == 2
    redis_server.client.flushall()
    assert (calls(running, BERLIN, 1), calls(worker(redis_server.url, clock), BERLIN)) == (1, 2)


def test_the_commands_need_no_settings_to_follow_each_keys_calendar(shared_url, clock, monkeypatch, capsys):
    store = worker(shared_url, clock)
    calls(store, replace(MONTHLY, timezone="Europe/Berlin", starts_on=15), 4)
    calls(store, MONTHLY, 1, key="bolt")
    monkeypatch.setattr(time, "time", clock)
    monkeypatch.setenv("COLUMNS", "120")

    def budgets(*words):
        assert main(["budgets", *words, "--store", shared_url]) == 0
        return capsys.readouterr().out

    def listed():
        items = json.loads(budgets("list", "--json"))["budgets"]
        return {item["key"]: (item["used"], item["max"], item["resets_at"]) for item in items}

    assert listed() == {"acme": (4, 5, "2031-02-14T23:00:00+00:00"), "bolt": (1, 5, "2031-02-01T00:00:00+00:00")}
    assert "each month from day 15; resets at 2031-02-15 00:00 Europe/Berlin" in budgets("list")
    assert "each month; resets at 2031-02-01 00:00 UTC" in budgets("list")

    budgets("set", "monthly", "acme", "model_calls=7")
    budgets("reset", "monthly", "acme")
    assert listed()["acme"] == (0, 7, "2031-02-14T23:00:00+00:00")
    assert calls(store, replace(MONTHLY, timezone="Europe/Berlin", starts_on=15)) == 7


def test_check_shows_the_calendar(tmp_path, capsys):
    config = tmp_path / "own.toml"
    config.write_text('[[budget]]\nper="all"\nwindow="week"\ntimezone="Asia/Tokyo"\nstarts_on="sunday"\ntokens=9')
    assert main(["check", "--config", str(config)]) == 0
    assert "tokens=9 for all calls, each week from Sunday (Asia/Tokyo)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_an_app_with_a_mistyped_zone_does_not_run_uncapped(way, provider, tmp_path):
    budget = {"per": "all", "window": "day", "timezone": "Europe/Berln", "model_calls": 1}
    ended = start_in(way, tmp_path, budget, "calls(3)")
    assert "Did you mean 'Europe/Berlin'?" in " ".join(ended.err.split())
    assert not provider.requests
