"""`tool_repeats`, the limit on asking for the same tool call again."""

import json
from contextlib import suppress

import pytest
from budget_apps import QUESTION, agent, alerts, ask, tool_loop
from cli_apps import CALLS, app, run
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._cli.main import main

STOP = Budget(tool_repeats=2, action="stop")
DAILY = Budget(name="daily", per="tenant.id", window="day", tool_calls=99, tool_repeats=2, action="stop")
ACME = {"tenant.id": "acme"}


@spanledger.tool
def search(query=""):
    return "found"


def asking_for(*queries):
    return [Reply(tools=[("search", {"query": query})]) for query in queries]


def use_of(report):
    (use,) = [use for use in report.budgets if use.dimension == "tool_repeats"]
    return use.used, use.max, use.exhausted


@pytest.mark.parametrize(
    ("loop", "runs"),
    [
        (lambda client: tool_loop(client, search), 3),
        (lambda client: agent().invoke(QUESTION), 3),
        (tool_loop, 4),  # A tool that we cannot wrap has run when we learn of it.
    ],
    ids=["wrapped", "framework", "unwrapped"],
)
def test_an_agent_that_keeps_asking_is_stopped(traces, provider, client, loop, runs):
    traces.instrument(budgets=[STOP])
    provider.script = agent_script(rounds=9)
    with pytest.raises(BudgetExhausted, match="the same tool with the same arguments") as raised:
        loop(client)

    error, report = raised.value, spanledger.report_of(raised.value)
    assert (error.dimension, error.used, error.max, error.cause) == ("tool_repeats", runs - 1, 2, "spent")
    assert (len(provider.bill), report.usage.tool_calls, report.outcome) == (4, runs, "incomplete")
    assert use_of(report) == (runs - 1, 2, True)
    assert alerts(traces) == ["warning", "exhausted"]


def test_calls_that_each_stay_within_the_limit_are_not_added_up(traces, provider, client):
    provider.play(*asking_for(*"abcabcabc"))
    with spanledger.turn(budget=STOP) as turn:
        tool_loop(client, search)
    assert (turn.report.outcome, use_of(turn.report)) == ("completed", (2, 2, False))


def test_arguments_that_a_server_sends_as_an_object_are_told_apart(traces, provider, client):
    for query in "abc":
        asked = {"id": query, "type": "function", "function": {"name": "search", "arguments": {"query": query}}}
        message = {"role": "assistant", "tool_calls": [asked]}
        provider.play(Reply(extra={"choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}]}))
    with spanledger.turn(budget=STOP) as turn:
        tool_loop(client)
    assert (turn.report.usage.tool_calls, use_of(turn.report)) == (3, (0, 2, False))


def test_a_budget_that_alerts_tells_once_at_each_share_and_refuses_nothing(traces, provider, client):
    provider.script = agent_script(rounds=8)
    with spanledger.turn(budget=Budget(tool_repeats=4, warn_at=[0.5, 1])) as turn:
        tool_loop(client)
    told = [(span["budget.state"], span["budget.dimension"], span["budget.used"]) for span in traces.of("budget")]
    assert told == [("warning", "tool_repeats", 2), ("warning", "tool_repeats", 4), ("exhausted", "tool_repeats", 5)]
    assert (turn.report.outcome, use_of(turn.report)) == ("completed", (7, 4, True))


def test_the_alert_of_a_tenants_budget_says_that_it_stopped_one_turn(traces, provider, client, caplog):
    received = []
    tenants = Budget(name="plan", per="tenant.id", tool_repeats=1, action="stop")
    traces.instrument(budgets=[tenants], on_budget=received.append)
    provider.script = agent_script(rounds=8)
    with pytest.raises(BudgetExhausted), spanledger.turn(attributes={"tenant.id": "acme"}):
        tool_loop(client, search)

    assert spanledger.flush()
    assert received[-1].text == (
        "Budget `plan` for `acme`, in one turn, is exhausted: used 1 of 1 tool repeats. "
        "That turn's further work is refused."
    )
    assert {record.name for record in caplog.records} == {"spanledger.alerts.turn"}


def test_identical_calls_in_one_reply_are_repeats(traces, provider):
    traces.instrument(budgets=[Budget(tool_repeats=0, action="stop")])
    provider.script = agent_script(rounds=1, fan=3)
    ran = []
    with pytest.raises(BudgetExhausted):
        agent(lambda: ran.append(1) or "found").invoke(QUESTION, {"max_concurrency": 1})
    assert (ran, alerts(traces)) == ([1], ["exhausted"])


def test_a_swallowed_refusal_stops_the_turn_but_for_its_last_word(traces, provider, client):
    provider.play(*asking_for(*"aaaa"))
    with spanledger.turn(budget=STOP) as turn:
        with suppress(BudgetExhausted):
            tool_loop(client, search)
        with pytest.raises(BudgetExhausted):
            ask(client)
        with turn.wrap_up():
            ask(client)
    assert (len(provider.bill), turn.report.outcome) == (5, "incomplete")


def test_an_agent_that_asks_in_text_is_judged_by_what_its_tools_get(traces):
    @spanledger.tool
    def research(topic):
        return [search("the app's own helper") for _ in range(9)]

    with spanledger.turn(budget=STOP):
        for topic in "abaa":
            research(topic)
        with pytest.raises(BudgetExhausted):
            research("a")


def test_when_exempts_a_tool_that_polls(traces):
    poll = spanledger.tool(name="poll")(lambda: "not yet")
    only_search = Budget(tool_repeats=0, action="stop", when={"gen_ai.tool.name": "search"})
    with spanledger.turn(budget=only_search) as turn:
        assert [poll(), poll(), search()] == ["not yet", "not yet", "found"]
        with pytest.raises(BudgetExhausted):
            search()
        poll()
    assert turn.report.outcome == "completed"


def test_each_nested_turn_has_its_own_count_under_the_outer_limit(traces, provider, client):
    def delegate(times):
        provider.play(*asking_for(*"a" * times))
        with spanledger.turn("researcher"):
            tool_loop(client, search)

    with spanledger.turn("lead", budget=STOP) as turn:
        delegate(3)
        delegate(3)
        with pytest.raises(BudgetExhausted):
            delegate(4)
    assert (turn.report.outcome, turn.report.usage.tool_calls) == ("incomplete", 9)


@pytest.mark.parametrize(
    "budget", [DAILY, Budget(per="tenant.id", tool_repeats=2, action="stop")], ids=["mixed", "alone"]
)
def test_a_tenants_budget_stops_the_turn_that_repeats_and_not_the_tenant(limit, provider, client, budget):
    limit(budget)
    provider.script = agent_script(rounds=9)
    with pytest.raises(BudgetExhausted) as raised, spanledger.turn(attributes=ACME):
        tool_loop(client, search)
    assert (raised.value.key, raised.value.resets_at, len(provider.bill)) == ("acme", None, 4)
    assert "budgets set" not in str(raised.value)

    provider.script = agent_script(rounds=3)
    with spanledger.turn(attributes=ACME) as turn:
        tool_loop(client, search)
    assert turn.report.outcome == "completed"


def test_work_that_lacks_the_key_is_refused_if_the_budget_says_so(traces, client):
    traces.instrument(budgets=[Budget(per="tenant.id", tool_repeats=2, on_missing_key="refuse")])
    with pytest.raises(BudgetExhausted) as raised:
        ask(client)
    assert raised.value.cause == "missing_key"


def test_the_commands_show_the_limit_and_say_that_a_key_cannot_override_it(traces, client, tmp_path, capsys):
    config = tmp_path / "own.toml"
    fields = {"name": "daily", "per": "tenant.id", "window": "day", "cost_usd": 5, "tool_repeats": 2}
    config.write_text("[[budget]]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in fields.items()))
    assert main(["check", "--config", str(config)]) == 0
    assert "cost_usd=5, tool_repeats=2 per tenant.id, each day (UTC), with repeats" in capsys.readouterr().out

    url = f"sqlite:///{tmp_path}/b.db"
    traces.instrument(config=config, store_url=url)
    with spanledger.turn(attributes=ACME):
        ask(client)
    spanledger.flush()
    assert main(["budgets", "list", "--store", url]) == 0
    assert "tool_repeats=2 in each turn" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(ValueError, match="add a budget with `when`"):
        spanledger.account("daily", "acme").set_limits(tool_repeats=9)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"per": "all", "window": "day"}, "a window would have no effect"),
        ({"keep_back": 0.1}, "not of tool_repeats"),
        ({"tool_repeats": 1.5}, "whole number"),
    ],
)
def test_what_makes_no_sense_is_explained(given, message):
    with pytest.raises(ValueError, match=message):
        Budget(**{"tool_repeats": 3, **given})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "env"),
    [
        (["--budget", "tool_repeats=2", "--on-exhausted", "stop"], {}),
        (["--total", "tool_repeats=2", "--live"], {}),
        ([], {"SPANLEDGER_BUDGET": "tool_repeats=2", "SPANLEDGER_ON_EXHAUSTED": "stop"}),
    ],
    ids=["--budget", "--total", "environment"],
)
def test_the_command_line_sets_it_and_the_receipt_shows_it(provider, tmp_path, options, env):
    source = """
        with spanledger.turn("stuck"):
            for _ in range(9):
                calls(1)
                spanledger.tool(lambda: print("ran"), name="search")()
    """
    ended = run(*options, *app(tmp_path, CALLS, source), env=env).without_alerts()
    assert (ended.out.count("ran"), len(provider.bill)) == (3, 4)
    receipt = ended.err.rpartition("BudgetExhausted: ")[2].partition("\n")[2]
    assert "2 of 2 tool repeats" in " ".join(receipt.split())
