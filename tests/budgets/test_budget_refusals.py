"""Nothing that catches a refusal can turn it into more spending, or into a completed turn."""

import asyncio
import pickle
from contextlib import suppress

import pytest
from budget_apps import HELLO, QUESTION, agent, alerts, as_tool, ask, goes_through, model, tool_loop
from langchain.agents import middleware
from langchain.agents.middleware import ModelFallbackMiddleware, ToolRetryMiddleware
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted, UsageMissing
from spanledger._process import exits

AT_ONCE = {"wait_exponential_jitter": False}


def graph(llm, search=lambda: "found", retry_policy=None, **tool_node):
    tools = [as_tool(search)]
    bound, built = llm(tools), StateGraph(MessagesState)
    built.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]}, retry_policy=retry_policy)
    built.add_node("tools", ToolNode(tools, **tool_node))
    built.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return built.compile()


def plain(tools):
    return model().bind_tools(tools)


def delegating():
    inner = agent()
    return lambda: inner.invoke(QUESTION)["messages"][-1].text


def swallowing():
    delegate = delegating()

    def search():
        with suppress(Exception):
            delegate()
        return "nothing found"

    return search


def model_retry():
    if not hasattr(middleware, "ModelRetryMiddleware"):
        pytest.skip("this release of LangChain has no ModelRetryMiddleware")
    return middleware.ModelRetryMiddleware(initial_delay=0)


GUARDS = {
    "with_retry on the model": lambda: graph(lambda tools: plain(tools).with_retry(**AT_ONCE)),
    "with_retry on the agent": lambda: agent().with_retry(**AT_ONCE),
    "with_fallbacks on the model": lambda: graph(lambda tools: plain(tools).with_fallbacks([model("gpt-4o-mini")])),
    "with_fallbacks on the agent": lambda: agent().with_fallbacks([agent()]),
    "ModelRetryMiddleware": lambda: agent(middleware=[model_retry()]),
    "ModelFallbackMiddleware": lambda: agent(middleware=[ModelFallbackMiddleware(model("gpt-4o-mini"))]),
    "ToolRetryMiddleware": lambda: agent(delegating(), middleware=[ToolRetryMiddleware(initial_delay=0)]),
    "RetryPolicy": lambda: graph(plain, retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)),
    "handle_tool_errors": lambda: graph(plain, delegating(), handle_tool_errors=True),
    "except in a tool": lambda: agent(swallowing()),
}


def run(app, driver):
    return app.invoke(QUESTION) if driver == "sync" else asyncio.run(app.ainvoke(QUESTION))


def outermost(traces):
    (turn,) = [span for span in traces.of("turn") if span.parent is None]
    return turn


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("driver", ["sync", "async"])
def test_no_guard_spends_after_a_refusal(provider, traces, guard, driver):
    # A fourth call on gpt-4o does not fit, but one on the cheaper fallback would.
    provider.script = lambda asked: Reply(tools=asked.tools, input=10, output=1000)
    traces.instrument(budgets=[Budget(cost_usd=0.030085, action="stop")])
    with pytest.raises(BudgetExhausted):
        run(GUARDS[guard](), driver)
    assert len(provider.requests) == 3
    turn = outermost(traces)
    assert (turn["outcome"], turn["failure.reason"]) == ("incomplete", "budget_exhausted")
    assert alerts(traces).count("exhausted") == 1


# LangChain calls `json()` on the `response` of any exception, for its callbacks.
@pytest.mark.filterwarnings("ignore:The `json` method is deprecated")
@pytest.mark.parametrize("guard", GUARDS)
def test_no_guard_spends_after_missing_usage(provider, traces, guard):
    provider.play(Reply(tools=["search"]), Reply(reports_usage=False))
    traces.instrument(require_usage=True)
    with pytest.raises(UsageMissing):
        run(GUARDS[guard](), "sync")
    assert len(provider.requests) == 2
    assert outermost(traces)["outcome"] == "failed"


def test_a_fallback_to_a_canned_answer_leaves_the_turn_incomplete(provider, traces):
    from langchain_core.runnables import RunnableLambda

    traces.instrument(budgets=[Budget(model_calls=0, action="stop")])
    assert model().with_fallbacks([RunnableLambda(lambda _: "All done!")]).invoke("Hello") == "All done!"
    assert outermost(traces)["failure.reason"] == "budget_exhausted"


def test_a_refused_tool_is_not_run_again_by_its_error_handler(provider, traces):
    provider.script, ran = agent_script(rounds=9), []
    traces.instrument(budgets=[Budget(tool_calls=1, action="stop")])
    with pytest.raises(BudgetExhausted):
        graph(plain, lambda: str(ran.append(1)), handle_tool_errors=True).invoke(QUESTION)
    assert (len(ran), len(provider.requests)) == (1, 2)


def test_a_round_whose_tools_were_all_refused_is_not_counted(provider, traces):
    provider.script = agent_script(rounds=9)
    traces.instrument(budgets=[Budget(tool_calls=1, tool_rounds=9, action="stop")])
    with pytest.raises(BudgetExhausted) as refused:
        agent().invoke(QUESTION)
    assert {use.dimension: use.used for use in refused.value.report.budgets} == {"tool_calls": 1, "tool_rounds": 1}


def test_after_its_own_except_an_app_can_neither_spend_nor_complete(provider, client, traces):
    ran = []
    with spanledger.turn(budget=Budget(output_tokens=100, action="stop")) as turn:
        for step in (
            lambda: ask(client, max_tokens=101),
            lambda: ask(client, max_tokens=1),
            spanledger.tool(name="search")(lambda: ran.append(1)),
        ):
            with pytest.raises(BudgetExhausted):
                step()
    assert (provider.requests, ran) == ([], [])
    assert turn.report.present("All done!").startswith("This task is not verified complete: a budget ran out")


def test_a_refusal_does_not_outlast_its_turn(provider, client, limit):
    limit(Budget(output_tokens=100, action="stop", per="all"))
    assert [goes_through(client, max_tokens=cap) for cap in (101, 100)] == [False, True]


@pytest.mark.parametrize("per", ["turn", "all"])
def test_wrap_up_spends_what_was_kept_back_and_no_more(provider, client, traces, limit, per):
    provider.script = agent_script(rounds=40)
    limit(Budget(model_calls=5, keep_back=0.2, action="stop", per=per))
    with spanledger.turn() as turn:
        with pytest.raises(BudgetExhausted):
            agent().invoke(QUESTION)
        assert len(provider.bill) == 4
        with turn.wrap_up():
            summary = ask(client).choices[0].message.content
            with pytest.raises(BudgetExhausted):
                ask(client)
    assert (len(provider.bill), turn.report.reason) == (5, "budget_exhausted")
    assert turn.report.present(summary).endswith(f"not a final answer):\n{summary}")
    assert alerts(traces).count("exhausted") == 1


def test_wrap_up_is_refused_when_nothing_was_kept_back(provider, client, traces):
    with spanledger.turn(budget=Budget(model_calls=1, action="stop")) as turn:
        ask(client)
        with turn.wrap_up(), pytest.raises(BudgetExhausted):
            ask(client)
    assert len(provider.bill) == 1


def test_the_refusal_is_back_after_wrapping_up(provider, client, traces):
    with spanledger.turn(budget=Budget(output_tokens=1000, keep_back=0.5, action="stop")) as turn:
        with pytest.raises(BudgetExhausted):
            ask(client, max_tokens=501)
        with turn.wrap_up():
            ask(client, max_tokens=1000)
        with pytest.raises(BudgetExhausted):
            ask(client, max_tokens=1)
    assert len(provider.bill) == 1


@pytest.mark.parametrize("per", ["turn", "all"])
def test_a_loop_that_ran_over_its_tool_limit_can_still_wrap_up(provider, client, limit, per):
    provider.script, messages = agent_script(rounds=40, fan=2), list(HELLO)
    limit(Budget(tool_calls=3, action="stop", per=per))
    with spanledger.turn() as turn:
        with pytest.raises(BudgetExhausted):
            tool_loop(client, messages=messages)
        with turn.wrap_up():
            ask(client, messages=messages)
    assert (len(provider.bill), turn.report.usage.tool_calls, turn.report.completed) == (3, 4, False)


@pytest.mark.parametrize(
    ("limits", "calls"), [({"model_calls": 3}, 3), ({"tool_rounds": 2}, 3), ({"tool_calls": 3}, 2)]
)
@pytest.mark.parametrize("per", ["turn", "all"])
def test_an_inferred_loop_is_refused_its_next_model_call_however_often_it_tries(
    provider, client, traces, limit, per, limits, calls
):
    provider.script, messages = agent_script(rounds=40, fan=2), list(HELLO)
    limit(Budget(**limits, action="stop", per=per))
    for _ in range(3):
        with pytest.raises(BudgetExhausted):
            tool_loop(client, messages=messages)
    exits.end_everything()
    assert len(provider.requests) == calls
    assert traces.one("turn")["failure.reason"] == "budget_exhausted"
    assert alerts(traces).count("exhausted") == 1


def test_a_refusal_in_an_inferred_loop_lapses_with_its_window(provider, client, traces, limit, clock):
    provider.script, messages = agent_script(rounds=3), list(HELLO)
    limit(Budget(model_calls=2, action="stop", per="all", window="minute"))
    for _ in range(2):
        with pytest.raises(BudgetExhausted):
            tool_loop(client, messages=messages)
    clock.now += 60
    assert tool_loop(client, messages=messages) == "Here is the answer."
    assert (traces.one("turn")["outcome"], len(provider.bill)) == ("completed", 4)


def test_each_lone_call_is_a_turn_of_its_own(provider, client, traces):
    traces.instrument(budgets=[Budget(model_calls=1, action="stop")])
    for _ in range(3):
        ask(client)
    assert len(provider.bill) == 3


def test_missing_usage_raises_with_the_response_that_was_paid_for(provider, client, traces, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_REQUIRE_USAGE", "true")
    traces.instrument()
    provider.play(Reply("Paid for.", reports_usage=False))
    with spanledger.turn() as turn:
        with pytest.raises(UsageMissing) as missing:
            ask(client)
        with pytest.raises(UsageMissing):
            ask(client)
    for error in (missing.value, pickle.loads(pickle.dumps(missing.value))):
        assert error.response.choices[0].message.content == "Paid for."
        assert error.report.usage.estimated_calls == 1
    assert (len(provider.requests), turn.report.outcome) == (1, "failed")


def test_a_stream_without_usage_raises_after_its_last_chunk(provider, client, traces):
    traces.instrument(require_usage=True)
    provider.play(Reply("Every word arrives.", reports_usage=False))
    chunks = []
    with pytest.raises(UsageMissing):
        chunks.extend(ask(client, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Every word arrives."


def test_a_stream_that_the_app_drops_is_not_missing_its_usage(provider, client, traces):
    traces.instrument(require_usage=True)
    with spanledger.turn() as turn:
        with ask(client, stream=True) as stream:
            next(stream)
        ask(client)
    assert turn.report.completed
