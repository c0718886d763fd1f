"""Reading one key's standing, and changing it under running workers. Each test runs on every store."""

import asyncio
import pickle
import time
from datetime import UTC, datetime, timedelta

import pytest
from budget_apps import HELLO, TOOLS, alerts, ask, goes_through, in_flight
from budget_stores import line, reserve, settle, worker
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted, Failure
from spanledger._core.budget import Amounts

ACME = {"tenant.id": "acme"}


def daily(**limits):
    return Budget(name="daily", per="tenant.id", window="day", action="stop", **limits)


def served(client, tenant="acme"):
    """How many calls get through before one is refused."""
    return next(count for count in range(20) if not goes_through(client, {"tenant.id": tenant}))


def exhaustions(traces):
    alerts(traces)
    return [span["budget.max"] for span in traces.of("budget") if span["budget.state"] == "exhausted"]


def test_status_has_each_limit_with_the_end_of_its_window(provider, client, limit):
    limit(daily(cost_usd=1, model_calls=2))
    provider.script = lambda asked: Reply(input=1000, output=100)
    assert served(client) == 2
    cost, calls = spanledger.account("daily", "acme").status()
    assert (cost.dimension, cost.used, cost.max, cost.left, cost.exhausted) == ("cost_usd", 0.007, 1, 0.993, False)
    assert (calls.name, calls.per, calls.key, calls.action) == ("daily", "tenant.id", "acme", "stop")
    assert (calls.used, calls.left, calls.exhausted, calls.overridden) == (2, 0, True, False)
    assert calls.resets_at == datetime(2031, 2, 1, tzinfo=UTC)
    assert [limit.used for limit in spanledger.account("daily", "nobody").status()] == [0, 0]


def test_a_raised_limit_is_one_keys_alerts_again_and_outlasts_the_window(client, traces, limit, clock):
    limit(daily(model_calls=2))
    account = spanledger.account("daily", "acme")
    assert served(client) == 2
    account.set_limits(model_calls=5)
    assert [(s.max, s.exhausted, s.overridden) for s in account.status()] == [(5, False, True)]
    assert (served(client), served(client, "zenith")) == (3, 2)
    clock.now += 86400
    assert served(client) == 5
    account.clear_limits()
    assert served(client) == 0
    assert exhaustions(traces) == [2, 5, 2, 5, 2]
    assert alerts(traces).count("warning") == 5


def test_a_limit_that_the_settings_raise_alerts_again(client, traces, limit):
    for most in (1, 3, 3):
        limit(daily(model_calls=most))
        served(client)
    assert exhaustions(traces) == [1, 3]


@pytest.mark.parametrize(
    "until", [timedelta(hours=2), "2h", " 120 MIN ", "2031-01-31 12:00", "2031-01-31T13:00+01:00", 1927627200]
)
def test_a_limit_ends_when_it_is_meant_to(client, limit, clock, until):
    limit(daily(model_calls=1))
    account = spanledger.account("daily", "acme")
    account.set_limits(model_calls=9, until=until)
    assert account.status()[0].overridden_until == datetime(2031, 1, 31, 12, tzinfo=UTC)
    clock.set("2031-01-31T11:59:59")
    assert [goes_through(client, ACME) for _ in range(2)] == [True, True]
    clock.set("2031-01-31T12:00:00")
    assert (served(client), account.status()[0].max) == (0, 1)


def test_setting_one_limit_keeps_the_others_and_the_budgets_shares(client, traces, limit):
    limit(daily(model_calls=1, tokens=10, warn_at=0.5, keep_back=0.3))
    account = spanledger.account("daily", "acme")
    account.set_limits(tokens=10**6)
    account.set_limits(model_calls=10)
    assert served(client) == 7
    assert [(span["budget.used"], span["budget.max"]) for span in traces.of("budget")] == [(5, 10), (7, 10)]


def test_a_limit_of_zero_shuts_a_key_out(client, limit):
    limit(daily(cost_usd=5))
    spanledger.account("daily", "acme").set_limits(cost_usd=0)
    assert served(client) == 0


def test_a_reset_starts_one_key_from_zero_and_alerts_again(client, traces, limit):
    limit(daily(model_calls=2))
    assert (served(client), served(client, "zenith")) == (2, 2)
    spanledger.account("daily", "acme").reset()
    assert (served(client), served(client, "zenith")) == (2, 0)
    assert exhaustions(traces) == [2, 2, 2]


def test_a_call_in_flight_over_a_reset_adds_its_tokens_afterwards(provider, client, limit):
    limit(daily(tokens=10_000, model_calls=9))
    account = spanledger.account("daily", "acme")
    goes_through(client, ACME)
    with in_flight(provider, lambda: goes_through(client, ACME), input=70, output=7):
        account.reset()
    assert [status.used for status in account.status()] == [77, 0]


def test_a_count_that_is_given_back_after_a_reset_makes_no_extra_room(client, limit):
    store = limit(budget := daily(model_calls=2))
    reserve(store, lines := [line(store, budget, "acme")])
    spanledger.account("daily", "acme").reset()
    settle(store, lines, Amounts())
    assert served(client) == 2


def test_the_async_forms_do_the_same(client, limit):
    limit(daily(model_calls=1))
    account = spanledger.account("daily", "acme")
    asyncio.run(account.aset_limits(model_calls=3))
    assert served(client) == 3
    asyncio.run(account.aclear_limits())
    asyncio.run(account.areset())
    assert [(status.used, status.max) for status in asyncio.run(account.astatus())] == [(0, 1)]


def test_status_has_the_limits_of_the_plan_that_the_key_is_on(client, limit):
    limit(daily(model_calls=3, when={"plan": "free"}), daily(model_calls=9))
    goes_through(client, {**ACME, "plan": "free"})
    assert [spanledger.account("daily", key).status()[0].max for key in ("acme", "new")] == [3, 9]


def test_a_budget_that_only_turns_were_given_has_accounts_too(client, limit):
    limit()
    assert goes_through(client, {"tenant.id": 42}, daily(model_calls=1))
    spanledger.account("daily", 42).reset()
    assert [goes_through(client, {"tenant.id": 42}, daily(model_calls=1)) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: spanledger.account("Dayly", "acme"), "no budget is named 'Dayly'. Did you mean 'daily'"),
        (lambda: spanledger.account("default"), "per turn"),
        (lambda: spanledger.account("all", "acme"), "takes no key"),
        (lambda: spanledger.account("daily", "acme").set_limits(), "give a limit"),
        (lambda: spanledger.account("daily", "acme").set_limits(model_calls=9, calls=1), "unknown limit 'calls'"),
        (lambda: spanledger.account("daily", "acme").set_limits(tokens=9), "no limit on tokens, only on model_calls"),
        (lambda: spanledger.account("daily", "acme").set_limits(model_calls=-1), "not negative"),
        (lambda: spanledger.account("daily", "acme").set_limits(model_calls=9, until="soon"), "until is not a time"),
        (lambda: spanledger.account("daily", "acme").set_limits(model_calls=9, until=3600), "in the future"),
    ],
)
def test_a_mistake_changes_nothing_and_says_why(limit, act, message):
    limit(daily(model_calls=1), Budget(tokens=10**6), Budget(per="all", tokens=10**6))
    with pytest.raises(ValueError, match=message):
        act()
    assert [(status.max, status.overridden) for status in spanledger.account("daily", "acme").status()] == [(1, False)]


def test_a_loop_that_was_refused_goes_on_once_its_limit_is_raised(provider, client, traces, limit):
    limit(Budget(name="all", per="all", output_tokens=100, action="stop"))
    provider.script = agent_script()
    asked = ask(client, tools=TOOLS, max_tokens=50).choices[0].message
    answers = [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in asked.tool_calls]
    history = {"messages": [*HELLO, asked.model_dump(exclude_none=True), *answers], "tools": TOOLS}
    for cap in (200, 1):  # The second would fit, but the loop has been refused.
        with pytest.raises(BudgetExhausted):
            ask(client, **history, max_tokens=cap)
    spanledger.account("all").set_limits(output_tokens=1000)
    ask(client, **history, max_tokens=200)
    assert traces.one("turn")["outcome"] == "completed"


@pytest.mark.parametrize(("window", "seconds"), [("day", 86400), (None, None)])
def test_a_refusal_says_when_the_window_ends(client, traces, window, seconds):
    traces.instrument(budgets=[Budget(per="all", window=window, model_calls=0, action="stop")])
    with pytest.raises(BudgetExhausted) as refused, spanledger.turn():
        ask(client)
    error, wait = pickle.loads(pickle.dumps(refused.value)), traces.one("turn").facts.retry.after_s
    if window is None:
        assert (error.cause, error.resets_at, wait) == ("spent", None, None)
    else:
        assert error.resets_at.timestamp() % seconds == 0
        assert 0 < wait <= seconds
        assert wait == pytest.approx(error.resets_at.timestamp() - time.time(), abs=60)


def test_the_facts_of_a_far_reset_stay_within_their_format(client, limit):
    limit(Budget(per="all", window="month", model_calls=0, action="stop"))
    with pytest.raises(BudgetExhausted) as refused:
        ask(client)
    assert Failure.parse(refused.value.report.failure.to_json()).retry.after_s == 1_000_000


def test_a_report_reads_a_shared_budget_that_is_new_to_the_process(traces, shared_url):
    other = worker(shared_url)
    for tenant in ("acme", "zenith"):
        reserve(other, [line(other, daily(model_calls=9), tenant)], Amounts(model_calls=4))
    traces.instrument(budgets=[daily(model_calls=9)], store_url=shared_url)
    with spanledger.turn(attributes=ACME) as turn:
        assert [(use.used, use.left) for use in turn.report.budgets] == [(4, 5)]
    with spanledger.turn(attributes={"tenant.id": "zenith"}) as turn:
        pass
    assert [(use.used, use.left) for use in turn.report.budgets] == [(4, 5)]
    assert [span.get("budget.used") for span in traces.of("turn")] == [4, None]


def test_while_the_store_is_out_a_report_says_unknown_and_an_account_raises(traces, fragile_redis):
    traces.instrument(budgets=[daily(model_calls=9)], store_url=fragile_redis.url)
    fragile_redis.stop()
    with spanledger.turn(attributes=ACME) as turn:
        assert [(use.used, use.left, use.max) for use in turn.report.budgets] == [(None, None, 9)]
    account = spanledger.account("daily", "acme")
    for act in (account.status, account.reset, lambda: spanledger.account("other")):
        with pytest.raises(ConnectionError, match="the Redis budget store is unavailable"):
            act()


def test_a_keys_own_limit_holds_through_an_outage(client, traces, fragile_redis):
    traces.instrument(budgets=[daily(model_calls=1)], store_url=fragile_redis.url, on_outage="local")
    spanledger.account("daily", "acme").set_limits(model_calls=3)
    assert goes_through(client, ACME)
    fragile_redis.stop()
    assert served(client) == 2
