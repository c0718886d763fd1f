"""A `warn_at` with several shares, on every store."""

import pytest
from budget_apps import alerts, goes_through
from budget_stores import line, reserve, settle, worker

import spanledger
from spanledger import Budget
from spanledger._config.loading import load
from spanledger._core.budget import Amounts

ACME = {"tenant.id": "acme"}


def daily(warn_at, **fields):
    fields = {"model_calls": 10, "action": "stop", **fields}
    return Budget(name="daily", per="tenant.id", window="day", warn_at=warn_at, **fields)


def warned_at(traces):
    alerts(traces)
    return [span["budget.used"] for span in traces.of("budget") if span["budget.state"] == "warning"]


def calls(client, count):
    return [goes_through(client, ACME) for _ in range(count)]


@pytest.mark.parametrize("given", [[0.8, 0.5], (0.5, 0.8, 0.5), "0.5, 0.8", ["50%", "80%"], "[0.5,0.8]"])
def test_shares_are_taken_as_people_type_them(given):
    assert Budget(tokens=1, warn_at=given).warn_at == (0.5, 0.8)


def test_a_list_of_one_share_is_that_share():
    assert Budget(tokens=1, warn_at=[0.5]) == Budget(tokens=1, warn_at=0.5)


@pytest.mark.parametrize(
    ("given", "words"),
    [([], "1 to 20 shares"), ([50, 80], "from 0 to 1"), ([0.5, None], "finite number"), ("0,8", "a point")],
)
def test_bad_shares_are_named(given, words):
    with pytest.raises(ValueError, match=f"warn_at .*{words}"):
        Budget(tokens=1, warn_at=given)


@pytest.mark.parametrize(
    "text", ["warn_at=0.5,0.8,tokens=9", "tokens=9 warn_at=[0.5, 0.8]", "tokens=9,warn-at=50%,80%"]
)
def test_the_text_form_takes_several_shares(text):
    settings, problems = load({"SPANLEDGER_BUDGET": text})
    assert problems == []
    assert settings.budgets == (Budget(name="default", tokens=9, warn_at=[0.5, 0.8]),)


def test_a_budget_per_turn_warns_at_each_share(client, traces):
    with spanledger.turn(budget=Budget(model_calls=4, warn_at=[0.25, 0.75])):
        calls(client, 4)
    assert warned_at(traces) == [1, 3]


def test_each_share_warns_once_in_each_window(limit, clock, client, traces):
    limit(daily([0.2, 0.5, 1], model_calls=4))
    calls(client, 6)
    assert alerts(traces) == ["warning"] * 3 + ["exhausted"]

    clock.set("2031-02-01T10:00:00")
    calls(client, 2)
    assert warned_at(traces) == [1, 2, 4, 1, 2]


def test_a_charge_that_passes_two_shares_warns_once_and_leaves_the_third(limit, traces):
    limit(Budget(name="all", per="all", cost_usd=10, warn_at=[0.2, 0.5, 0.9]))
    for dollars in (6, 1, 2):
        with spanledger.turn():
            spanledger.charge(dollars)
        alerts(traces)
    assert warned_at(traces) == [6, 9]


def test_the_warning_names_the_limit_that_reached_the_share(limit, client, traces):
    limit(daily([0.5, 0.8], cost_usd=10, model_calls=2))
    with spanledger.turn(attributes=ACME):
        spanledger.charge(6)
    calls(client, 2)
    assert alerts(traces) == ["warning"] * 2
    assert [span["budget.dimension"] for span in traces.of("budget")] == ["cost_usd", "model_calls"]


def test_the_shares_follow_a_limit_that_an_operator_sets(limit, client, traces):
    limit(daily([0.5, 0.75], model_calls=2))
    calls(client, 2)
    spanledger.account("daily", "acme").set_limits(model_calls=8)
    calls(client, 5)
    assert warned_at(traces) == [1, 2, 4, 6]


def warnings_of_one_call(store, budget):
    lines = [line(store, budget, "acme")]
    assert reserve(store, lines)
    settle(store, lines, Amounts(model_calls=1))
    return [alert.used for alert in lines[0].alerts]


def test_workers_warn_once_at_each_share_between_them(shared_url, clock):
    workers = [worker(shared_url, clock) for _ in range(3)]
    found = [warnings_of_one_call(workers[number % 3], daily([0.3, 0.5, 0.8])) for number in range(10)]
    assert found == [[], [], [3], [], [5], [], [], [8], [], []]


@pytest.mark.parametrize("action", ["stop", "alert"])
@pytest.mark.parametrize(
    ("single", "made", "expected"), [(0.8, 8, [8, 10]), (0.5, 7, [5, 8, 10]), (0.8, 6, [7, 8, 10])]
)
def test_a_share_that_was_told_before_the_list_was_set_is_not_told_again(
    limit, client, traces, action, single, made, expected
):
    for warn_at, count in ((single, made), ([0.5, 0.8, 1], 10 - made)):
        limit(daily(warn_at, action=action))
        for _ in range(count):
            calls(client, 1)
            alerts(traces)
    assert warned_at(traces) == expected


def test_a_worker_with_a_single_share_does_not_repeat_a_warning(shared_url, clock):
    budgets = {worker(shared_url, clock): daily([0.2, 0.3]), worker(shared_url, clock): daily(0.3)}
    several, single = budgets
    found = [warnings_of_one_call(store, budgets[store]) for store in (single, several, several, single)]
    assert found == [[], [2], [3], []]
