"""The ways in which a run stops short, loudly or quietly."""

import asyncio
import threading

import openai
import pytest
from langchain.agents.middleware import ModelCallLimitMiddleware, ModelFallbackMiddleware, ToolCallLimitMiddleware
from langchain_drivers import (
    each_graph_driver,
    each_quitter,
    main_drivers,
    sync_and_async,
)
from langchain_models import gpt, mini, seen_or_not
from langchain_parts import (
    THREAD,
    agent,
    as_tool,
    ask,
    counts,
    each_loop,
    ending,
    limit,
    react_agent,
    stock,
    tool_graph,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from scripted_provider import Reply, agent_script

import spanledger


def check_stopped_at(traces, provider, dimension, most):
    turn, alert = traces.of("turn")[-1], traces.one("budget")
    assert (ending(turn), turn.is_error, turn["completed"]) == (("incomplete", "iteration_limit"), True, False)
    assert (turn["budget.exhausted"], alert["budget.state"], alert.parent.name) == (True, "exhausted", turn.name)
    assert limit(turn) == limit(alert) == (dimension, most, most)
    traces.check_bill(provider)


@pytest.fixture
def endless(provider):
    provider.script = agent_script(rounds=100)


@each_graph_driver
def test_a_model_call_limit_that_ends_quietly_is_incomplete(provider, traces, endless, drive):
    drive(agent(gpt(), None, ModelCallLimitMiddleware(run_limit=2)), ask())
    check_stopped_at(traces, provider, "model_calls", 2)
    assert counts(traces.one("turn")) == (2, 2, 2)


@sync_and_async
def test_a_tool_call_limit_that_ends_quietly_is_incomplete(provider, traces, endless, drive):
    drive(agent(gpt(), None, ToolCallLimitMiddleware(run_limit=2, exit_behavior="end")), ask())
    check_stopped_at(traces, provider, "tool_calls", 2)
    assert traces.one("turn")["total.tool_calls"] == 2


@sync_and_async
@pytest.mark.parametrize(
    ("kind", "dimension"), [(ModelCallLimitMiddleware, "model_calls"), (ToolCallLimitMiddleware, "tool_calls")]
)
def test_a_limit_that_raises_is_incomplete_too(provider, traces, endless, drive, kind, dimension):
    with pytest.raises(Exception, match="limit") as caught:
        drive(agent(gpt(), None, kind(run_limit=2, exit_behavior="error")), ask())
    check_stopped_at(traces, provider, dimension, 2)
    assert traces.one("turn")["error.type"].endswith(type(caught.value).__name__)
    assert spanledger.report_of(caught.value).usage.input_tokens == sum(reply.input for reply in provider.bill)


@pytest.mark.parametrize(
    ("kind", "dimension"), [(ModelCallLimitMiddleware, "model_calls"), (ToolCallLimitMiddleware, "tool_calls")]
)
def test_a_limit_per_thread_names_its_own_maximum(provider, traces, kind, dimension):
    provider.play(Reply(tools=["search"]), Reply(tools=["search"]), Reply())
    provider.script = lambda asked: Reply(tools=["search"])
    app = agent(gpt(), None, kind(thread_limit=5, run_limit=4, exit_behavior="end"), checkpointer=InMemorySaver())
    app.invoke(ask(), THREAD)
    app.invoke(ask(), THREAD)
    assert traces.of("turn")[0]["outcome"] == "completed"
    check_stopped_at(traces, provider, dimension, 5)


@sync_and_async
def test_calls_that_a_limit_blocks_and_goes_on_from_failed_and_never_ran(provider, traces, drive):
    blocking = ToolCallLimitMiddleware(run_limit=1)
    if blocking.exit_behavior != "continue":
        pytest.skip("this LangChain cannot go on from a tool call limit")
    provider.play(Reply(tools=["search", "fetch"]), Reply(tools=["fetch"]))
    drive(agent(gpt(), None, blocking), ask())
    assert [tool["outcome"] for tool in traces.of("tool_call") if tool.name.endswith("fetch")] == ["failed"] * 2
    assert {tool.facts.effects for tool in traces.of("tool_call") if tool.is_error} == {"none"}
    assert (traces.one("turn")["outcome"], counts(traces.one("turn"))) == ("completed", (3, 1, 1))


@pytest.mark.parametrize("build", [agent, tool_graph])
@each_graph_driver
def test_the_recursion_limit_is_an_exhausted_budget(provider, traces, endless, build, drive):
    with pytest.raises(GraphRecursionError):
        drive(build(), ask(), {"recursion_limit": 5})
    check_stopped_at(traces, provider, "steps", 5)


@main_drivers
@pytest.mark.parametrize(("options", "steps"), [({}, 4), ({"post_model_hook": lambda state: {}}, 5)])
def test_an_apology_for_needing_more_steps_is_incomplete(provider, traces, endless, drive, options, steps):
    try:
        said = str(drive(react_agent(**options), ask(), {"recursion_limit": steps}))
    except GraphRecursionError:
        said = "need more steps"  # The hook after the apology was one step too many.
    assert "need more steps" in said
    check_stopped_at(traces, provider, "steps", steps)


def test_a_limit_in_an_inner_agent_does_not_decide_the_outer_one(provider, traces):
    provider.script = lambda asked: agent_script(100 if "mini" in asked.body["model"] else 1)(asked)
    inner = agent(mini(), None, ModelCallLimitMiddleware(run_limit=1), name="reader")
    agent(gpt(), [as_tool("search", lambda: str(inner.invoke(ask())))]).invoke(ask())
    assert [turn["outcome"] for turn in traces.of("turn")] == ["completed", "incomplete"]


@main_drivers
def test_exhausted_model_retries_fail_the_turn_that_returns_normally(provider, traces, drive):
    provider.play(Reply(tools=["search"]), *[Reply(status=500)] * 2)
    drive(agent(gpt(), None, stock("ModelRetryMiddleware", max_retries=1, initial_delay=0)), ask())
    turn = traces.one("turn")
    assert (ending(turn), turn.facts.retry.retryable) == (("failed", "openai.InternalServerError"), True)
    assert [call["outcome"] for call in traces.of("model_call")] == ["completed", "failed", "failed"]
    traces.check_bill(provider)


@sync_and_async
@pytest.mark.parametrize(
    "rescue",
    [lambda: stock("ModelRetryMiddleware", max_retries=1, initial_delay=0), lambda: ModelFallbackMiddleware(mini())],
)
def test_a_retry_or_fallback_that_succeeds_completes_the_turn(provider, traces, drive, rescue):
    provider.play(Reply(tools=["search"]), Reply(status=500))
    drive(agent(gpt(), None, rescue()), ask())
    assert (traces.one("turn")["outcome"], counts(traces.one("turn"))) == ("completed", (3, 1, 1))
    traces.check_bill(provider)


@each_loop
@main_drivers
def test_a_provider_error_fails_the_turn_with_its_earlier_tokens(provider, traces, build, drive):
    provider.play(Reply(tools=["search"], input=300, output=20), Reply(status=429, headers={"retry-after-ms": "1500"}))
    with pytest.raises(openai.RateLimitError):
        drive(build(), ask())
    turn = traces.one("turn")
    assert (turn["outcome"], turn.tokens) == ("failed", (300, 20))
    assert (turn.facts.category, turn.facts.retry.after_s, turn.facts.receipts) == ("rate_limit", 1.5, ("request-2",))


@each_loop
@seen_or_not
@main_drivers
def test_a_truncated_final_answer_is_incomplete(provider, traces, build, make, drive):
    provider.play(Reply(tools=["search"]), Reply(truncated=True))
    drive(build(make(provider)), ask())
    assert ending(traces.one("turn")) == ("incomplete", "output_truncated")
    traces.check_bill(provider)


@each_loop
@each_quitter
def test_a_run_that_the_app_stops_reading_is_cancelled_with_its_tokens(provider, traces, endless, build, drive):
    drive(build(), ask(), after=2)
    assert (traces.one("turn")["outcome"], traces.one("turn").is_error) == ("cancelled", False)
    assert traces.one("turn").tokens == (provider.bill[0].input, provider.bill[0].output)
    traces.check_bill(provider)


@seen_or_not
@each_quitter
def test_leaving_a_token_stream_loses_no_call(provider, traces, make, drive):
    drive(agent(make(provider)), ask(), after=2, stream_mode="messages")
    turn, call = traces.one("turn"), traces.one("model_call")
    assert (turn["outcome"], turn["total.model_calls"]) == ("cancelled", 1)
    assert turn["total.input_tokens"] + turn["total.estimated_tokens"] > 0
    traces.check_bill(provider, estimated=call["usage.source"] == "estimated")


@each_loop
async def test_cancelling_in_a_tool_keeps_the_tokens_and_what_the_tool_had_done(provider, traces, build):
    provider.play(Reply(tools=["charge"]))
    started = asyncio.Event()

    async def charge():
        spanledger.add_receipt("charge_1")
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(build(gpt(), [as_tool("charge", charge)]).ainvoke(ask()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    for kind in ("turn", "tool_call"):
        span = traces.one(kind)
        assert (span["outcome"], span.facts.receipts, span.facts.effects) == ("cancelled", ("charge_1",), "possible")
    assert not any(span.is_error for span in traces.spans)
    traces.check_bill(provider)


@seen_or_not
async def test_cancelling_in_a_model_call_estimates_it(provider, traces, make):
    sent, release = threading.Event(), threading.Event()
    provider.play(Reply(tools=["search"]), Reply(wait=lambda: (sent.set(), release.wait(10))))
    task = asyncio.create_task(agent(make(provider)).ainvoke(ask()))
    assert await asyncio.to_thread(sent.wait, 10)
    task.cancel()
    await asyncio.wait([task])
    release.set()
    turn = traces.one("turn")
    assert (turn["outcome"], turn["total.estimated_calls"], turn["total.exact"]) == ("cancelled", 1, False)
    traces.check_bill(provider, estimated=1)


@sync_and_async
def test_a_refusal_is_not_turned_into_an_answer_by_retry_middleware(provider, traces, drive):
    provider.script = agent_script(rounds=1)
    traces.instrument(budgets=[spanledger.Budget(model_calls=1, action="stop")])
    retry = stock("ToolRetryMiddleware", max_retries=2, initial_delay=0)
    with pytest.raises(spanledger.BudgetExhausted):
        drive(agent(gpt(), [as_tool("search", lambda: mini().invoke("more").text)], retry), ask())
    assert ending(traces.one("turn")) == ("incomplete", "budget_exhausted")
    assert (len(provider.requests), sum(call.name.endswith("mini") for call in traces.of("model_call"))) == (1, 1)
