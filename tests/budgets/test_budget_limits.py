"""Each limit, with each action, on one turn."""

import asyncio
import pickle

import anthropic
import openai
import pytest
from budget_apps import HELLO, QUESTION, agent, alerts, ask, goes_through, in_flight, in_threads, tool_loop, warnings
from budget_redis import until
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted

# Each call uses 1,000 tokens in and 100 out, which at $2.50 and $10 a million cost $0.0035, and asks for two tools.
# The limit, then how many calls and tools fit under it.
LIMITS = [
    ("cost_usd", 0.012, 3, 6),
    ("tokens", 3800, 3, 6),
    ("input_tokens", 3500, 3, 6),
    ("output_tokens", 300, 3, 6),
    ("model_calls", 3, 3, 6),
    ("tool_calls", 4, 3, 4),
    ("tool_rounds", 2, 3, 4),
]

# A budget per turn is counted in the process whatever the store, so one shared store stands for them all.
each_scope_and_store = pytest.mark.parametrize(
    ("per", "store_url"),
    [
        ("turn", "sqlite"),
        ("all", "memory"),
        ("all", "sqlite"),
        pytest.param("all", "redis", marks=pytest.mark.integration),
        pytest.param("all", "cluster", marks=pytest.mark.integration),
    ],
    indirect=["store_url"],
)


def six_rounds(asked):
    return Reply(tools=["search"] * 2 if asked.rounds < 6 else [], input=1000, output=100)


@pytest.mark.parametrize(("dimension", "most", "calls", "tools"), LIMITS)
@each_scope_and_store
@pytest.mark.parametrize("driver", ["sync", "async"])
def test_stop_refuses_the_first_thing_that_does_not_fit(
    provider, traces, limit, driver, per, dimension, most, calls, tools
):
    provider.script, ran = six_rounds, []
    store = limit(Budget(**{dimension: most}, action="stop", per=per))
    runaway = agent(lambda: str(ran.append(1)))
    with pytest.raises(BudgetExhausted) as refused:
        runaway.invoke(QUESTION) if driver == "sync" else asyncio.run(runaway.ainvoke(QUESTION))
    store.flush()
    assert (len(provider.bill), len(ran)) == (calls, tools)
    assert (refused.value.dimension, refused.value.max) == (dimension, most)
    assert alerts(traces).count("exhausted") == 1
    turn = traces.one("turn")
    assert (turn["outcome"], turn["failure.reason"]) == ("incomplete", "budget_exhausted")
    assert (turn["budget.exhausted"], turn["budget.dimension"]) == (True, dimension)
    assert turn["budget.used"] <= most


@pytest.mark.parametrize(
    ("dimension", "most", "at_warning", "at_exhaustion", "in_all"),
    [
        ("cost_usd", 0.0175, 0.014, 0.021, 0.0245),
        ("tokens", 5500, 4400, 6600, 7700),
        ("input_tokens", 5000, 4000, 6000, 7000),
        ("output_tokens", 500, 400, 600, 700),
        ("model_calls", 5, 4, 6, 7),
        ("tool_calls", 10, 8, 11, 12),
        ("tool_rounds", 5, 4, 6, 6),
    ],
)
@each_scope_and_store
def test_alert_marks_each_crossing_once_and_lets_the_turn_finish(
    provider, client, traces, limit, per, dimension, most, at_warning, at_exhaustion, in_all
):
    store = limit(Budget(**{dimension: most}, per=per))
    provider.script = lambda asked: store.flush() or six_rounds(asked)  # as a real model gives the store time
    with spanledger.turn():
        tool_loop(client, spanledger.tool(name="search")(lambda: store.flush() or "found"))
        store.flush()
    seen = [(s["budget.state"], s["budget.used"], s["budget.max"], s.is_error) for s in traces.of("budget")]
    assert seen == [("warning", at_warning, most, False), ("exhausted", at_exhaustion, most, True)]
    turn = traces.one("turn")
    assert all(span.parent.raw.context == turn.raw.context for span in traces.of("budget"))
    assert (turn["outcome"], turn["budget.exhausted"], turn["budget.used"]) == ("completed", True, in_all)


def test_reaching_a_limit_exactly_exhausts_nothing(provider, traces):
    provider.script = agent_script(rounds=2)
    with spanledger.turn(budget=Budget(model_calls=3, tool_calls=2, tool_rounds=2, action="stop")) as turn:
        agent().invoke(QUESTION)
    assert turn.report.completed
    assert [(use.left, use.exhausted) for use in turn.report.budgets] == [(0, False)] * 3
    assert alerts(traces) == ["warning"]


def test_of_parallel_tools_only_those_that_fit_run(provider, traces):
    provider.script, ran = agent_script(fan=5), []
    traces.instrument(budgets=[Budget(tool_calls=3, action="stop")])
    with pytest.raises(BudgetExhausted):
        agent(lambda: str(ran.append(1))).invoke(QUESTION)
    assert len(ran) == 3


def test_warn_at_moves_the_warning(client, traces):
    with spanledger.turn(budget=Budget(model_calls=10, warn_at=0.3)):
        for _ in range(4):
            ask(client)
    assert traces.one("budget")["budget.used"] == 3


def test_a_refusal_says_which_limit_holds_the_report_and_pickles(provider, client, traces):
    provider.play(Reply(input=1000, output=100))
    budget = Budget(cost_usd=0.005, action="stop", per="tenant.id", window="day", name="daily")

    @spanledger.turn("support", budget=budget, attributes={"tenant.id": "acme"})
    def twice():
        ask(client)
        ask(client)

    with pytest.raises(BudgetExhausted) as refused:
        twice()
    for error in (refused.value, pickle.loads(pickle.dumps(refused.value))):
        assert type(error) is BudgetExhausted
        assert (error.budget, error.per, error.key) == ("daily", "tenant.id", "acme")
        assert (error.dimension, error.used, error.max) == ("cost_usd", 0.0035, 0.005)
        assert "$0.0035 of $0.005" in str(error)
        assert (error.report.name, error.report.outcome) == ("support", "incomplete")
        assert (error.report.usage.model_calls, error.report.usage.cost_usd) == (1, 0.0035)
        assert spanledger.report_of(error) == refused.value.report
    refused_call = traces.of("model_call")[-1]
    assert (refused_call["usage.source"], refused_call.facts.category) == ("none", "budget")


@pytest.mark.parametrize("api", ["chat", "stream", "responses", "messages"])
def test_an_output_cap_that_does_not_fit_is_refused_unsent(provider, client, traces, api):
    call = {
        "chat": lambda cap: ask(client, max_completion_tokens=cap),
        "stream": lambda cap: list(ask(client, max_tokens=cap, stream=True)),
        "responses": lambda cap: client.responses.create(model="gpt-4o", input="Hello", max_output_tokens=cap),
        "messages": lambda cap: anthropic.Anthropic().messages.create(model="claude", messages=HELLO, max_tokens=cap),
    }[api]
    traces.instrument(budgets=[Budget(output_tokens=50, action="stop")])
    with pytest.raises(BudgetExhausted):
        call(51)
    assert not provider.requests
    call(50)
    assert len(provider.bill) == 1


def test_every_choice_is_reserved_for(provider, client, traces):
    traces.instrument(budgets=[Budget(output_tokens=50, action="stop")])
    with pytest.raises(BudgetExhausted, match="A call needed 60, by its prompt and its output cap"):
        ask(client, max_tokens=20, n=3)


def test_a_reply_that_overshoots_is_delivered_and_is_the_last(provider, client, traces):
    provider.play(Reply("A long answer.", input=10, output=5000))
    with spanledger.turn(budget=Budget(tokens=100, action="stop")):
        assert ask(client).choices[0].message.content == "A long answer."
        assert alerts(traces) == ["warning", "exhausted"]
        with pytest.raises(BudgetExhausted):
            ask(client)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("cap", [30, None])
def test_a_growing_loop_stops_within_one_call_of_its_token_limit(provider, client, traces, cap):
    provider.script = agent_script(rounds=40)
    traces.instrument(budgets=[Budget(tokens=6000, action="stop")])
    with pytest.raises(BudgetExhausted):
        tool_loop(client, lambda: "A page of results. " * 10, max_tokens=cap)
    calls = [reply.input + reply.output for reply in provider.bill]
    assert 6000 - calls[-1] * 1.25 < sum(calls) <= 6000


@pytest.mark.parametrize("per", ["turn", "all"])
def test_threads_never_pass_a_count_limit(provider, client, traces, limit, per):
    limit(Budget(model_calls=5, action="stop", per=per))
    with spanledger.turn():
        results = in_threads(16, lambda: ask(client))
    assert len(provider.bill) == 5
    assert sum(isinstance(result, BudgetExhausted) for result in results) == 11
    assert sorted(alerts(traces)) == ["exhausted", "warning"]


@pytest.mark.parametrize("per", ["turn", "all"])
def test_tasks_in_flight_reserve_their_output_caps(provider, traces, limit, per):
    provider.script = lambda asked: Reply(output=100, wait=lambda: until(lambda: len(provider.bill) >= 4))
    limit(Budget(output_tokens=450, action="stop", per=per))

    async def main():
        async with openai.AsyncOpenAI() as client, spanledger.turn():
            calls = [ask(client, max_tokens=100) for _ in range(12)]
            return await asyncio.gather(*calls, return_exceptions=True)

    assert sum(not isinstance(result, BudgetExhausted) for result in asyncio.run(main())) == 4
    assert len(provider.bill) == 4


def test_a_call_already_reserved_goes_ahead_after_a_refusal(provider, client, traces):
    traces.instrument(max_wait=0)
    with (
        spanledger.turn(budget=Budget(output_tokens=150, action="stop")) as turn,
        in_flight(provider, lambda: ask(client, max_tokens=100), input=7, output=40),
        pytest.raises(BudgetExhausted),
    ):
        ask(client, max_tokens=100)
    assert (turn.report.usage.output_tokens, turn.report.reason) == (40, "budget_exhausted")
    assert alerts(traces) == ["refused"]


def test_parallel_nested_agents_draw_on_one_budget(provider, traces):
    provider.script = agent_script(rounds=9, fan=3)
    inner = agent()

    async def delegate():
        return (await inner.ainvoke(QUESTION))["messages"][-1].text

    traces.instrument(budgets=[Budget(model_calls=6, action="stop")])
    with pytest.raises(BudgetExhausted) as refused:
        asyncio.run(agent(delegate).ainvoke(QUESTION))
    assert refused.value.report.usage.model_calls == 6
    assert len(provider.bill) <= 6  # One that was let through may be cancelled with its graph before it is sent.
    assert alerts(traces) == ["warning", "exhausted"]


def test_a_nested_turn_draws_on_every_budget_above_it(provider, client, traces):
    with spanledger.turn("outer", budget=Budget(model_calls=3, action="stop", name="outer")) as outer:
        refused_by = []
        for _ in range(2):
            with spanledger.turn("inner", budget=Budget(model_calls=2, action="stop", name="inner")):
                results = [in_threads(1, lambda: ask(client))[0] for _ in range(3)]
            refused_by.append([getattr(result, "budget", None) for result in results])
    assert refused_by == [[None, None, "inner"], [None, "outer", "outer"]]
    assert (len(provider.bill), outer.report.reason) == (3, "budget_exhausted")


def test_an_estimate_for_a_dropped_stream_is_charged(provider, client, traces):
    with spanledger.turn(budget=Budget(tokens=1000)) as turn, ask(client, stream=True) as stream:
        next(stream)
    assert turn.report.budgets[0].used == turn.report.usage.estimated_tokens > 0


def test_a_failed_call_counts_once_however_often_the_client_tried(provider, client, traces):
    provider.play(*[Reply(status=500)] * 3)
    budget = Budget(model_calls=5, tokens=1000, action="stop")
    with pytest.raises(openai.InternalServerError), spanledger.turn(budget=budget) as turn:
        ask(client.with_options(max_retries=2))
    assert {use.dimension: use.used for use in turn.report.budgets} == {"tokens": 0, "model_calls": 1}


def test_embeddings_use_tokens_but_no_model_calls(provider, client, traces):
    provider.play(Reply(input=60))
    with spanledger.turn(budget=Budget(model_calls=0, tokens=100, action="stop")) as turn:
        client.embeddings.create(model="text-embedding-3-small", input="Hello")
    assert {use.dimension: use.used for use in turn.report.budgets} == {"tokens": 60, "model_calls": 0}


def test_a_cache_hit_is_served_with_nothing_left(provider, traces):
    from budget_apps import model
    from langchain_core.caches import InMemoryCache

    cached = model(cache=InMemoryCache())
    with spanledger.turn(budget=Budget(model_calls=1, action="stop")) as turn:
        assert cached.invoke("Hello").text == cached.invoke("Hello").text
    assert (len(provider.bill), turn.report.completed) == (1, True)


def test_sampling_changes_nothing_and_budget_spans_are_still_exported(provider, traces):
    provider.script = agent_script(rounds=40)
    traces.instrument(sampler=ParentBased(ALWAYS_OFF), budgets=[Budget(model_calls=3, action="stop")])
    with pytest.raises(BudgetExhausted) as refused:
        agent().invoke(QUESTION)
    assert len(provider.bill) == refused.value.report.usage.model_calls == 3
    assert [span.name for span in traces.spans] == ["budget warning", "budget exhausted"]


def test_an_unpriced_model_that_is_let_through_warns_once_and_names_the_setting(provider, client, traces, caplog):
    traces.instrument(on_unpriced="warn")
    with spanledger.turn(budget=Budget(cost_usd=1, action="stop")):
        for _ in range(3):
            ask(client, model="in-house")
    (warning,) = warnings(caplog)
    assert "[prices.'in-house']" in warning
    assert len(provider.bill) == 3


def test_an_own_price_makes_a_model_count_and_zero_makes_it_free(provider, client, traces, caplog):
    provider.script = lambda asked: Reply(input=1000, output=100)
    prices = {"in-house": {"input_mtok": 1, "output_mtok": 20}, "free": {"input_mtok": 0, "output_mtok": 0}}
    traces.instrument(prices=prices)
    with spanledger.turn(budget=Budget(cost_usd=1, action="stop")) as turn:
        ask(client, model="in-house")
        ask(client, model="free")
    assert (turn.report.budgets[0].used, warnings(caplog)) == (0.003, [])


def test_a_free_model_passes_a_spent_cost_limit_and_no_other_does(limit, provider, client):
    limit(Budget(per="all", cost_usd=0.002, action="stop"), prices={"house": {"input_mtok": 0, "output_mtok": 0}})
    provider.play(Reply(input=1000))
    ask(client)
    assert [goes_through(client, model=name) for name in ("house", "gpt-4o", "unlisted")] == [True, False, False]
    with spanledger.turn() as turn:
        with pytest.raises(BudgetExhausted):
            ask(client)
        ask(client, model="house")
    assert (turn.report.reason, turn.report.usage.model_calls) == ("budget_exhausted", 1)
