"""Loops that an app writes itself, around a LangChain model."""

import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_models import claude, each_model, gpt, mini, seen_or_not
from langchain_parts import QUESTION, Verdict, agent, as_tool, ask, counts, ending, search_and_fetch
from scripted_provider import Reply, agent_script

import spanledger

ROUND = ["  tool_round", "    execute_tool search", "    execute_tool fetch"]


def by_call(call):
    return as_tool(call["name"]).invoke(call)


def by_arguments(call):
    return ToolMessage(as_tool(call["name"]).invoke(call["args"]), tool_call_id=call["id"])


def by_hand(call):
    return {"role": "tool", "content": "found", "tool_call_id": call["id"]}


def loop(model, streamed=False, answer=by_call, question=QUESTION):
    messages = [("user", question)]
    while True:
        reply = reduce(operator.add, model.stream(messages)) if streamed else model.invoke(messages)
        if not reply.tool_calls:
            return
        messages += [reply, *map(answer, reply.tool_calls)]


async def loop_async(model, streamed=False, between=None, question=QUESTION):
    messages = [("user", question)]
    while True:
        chunks = [chunk async for chunk in model.astream(messages)] if streamed else [await model.ainvoke(messages)]
        if not (reply := reduce(operator.add, chunks)).tool_calls:
            return
        messages += [reply, *await asyncio.gather(*(as_tool(c["name"]).ainvoke(c) for c in reply.tool_calls))]
        if between:
            await between()


def in_event_loop(model, streamed):
    asyncio.run(loop_async(model, streamed))


def bound(model):
    return model.bind_tools(search_and_fetch())


@each_model
@pytest.mark.parametrize("run", [loop, in_event_loop])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_loop_is_one_inferred_turn_with_rounds(provider, traces, make, run, streamed):
    provider.script = agent_script(rounds=2, fan=2)
    run(bound(make(provider)), streamed)
    assert [row for row in traces.outline() if "chat" not in row] == ["invoke_agent loop", *ROUND, *ROUND]
    assert (traces.one("turn")["inferred"], counts(traces.one("turn"))) == (True, (3, 2, 4))
    assert not any(tool.get("inferred") for tool in traces.of("tool_call"))
    traces.check_bill(provider)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("answer", "inferred"), [(by_arguments, None), (by_hand, True)])
def test_tools_that_are_run_without_their_call_are_placed_too(provider, traces, streamed, answer, inferred):
    provider.script = agent_script(rounds=1, fan=2)
    loop(bound(gpt()), streamed, answer)
    assert traces.outline() == ["invoke_agent loop", "  chat gpt-4o", *ROUND, "  chat gpt-4o"]
    assert [(tool["gen_ai.tool.call.id"], tool.get("inferred")) for tool in traces.of("tool_call")] == [
        ("call-1-0", inferred),
        ("call-1-1", inferred),
    ]


@seen_or_not
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("in_tasks", [False, True])
def test_many_loops_at_once_keep_their_own_rounds_and_side_calls(provider, traces, make, streamed, in_tasks):
    provider.script = lambda asked: agent_script(rounds=int(asked.question))(asked)
    model, pruner, sizes = bound(make(provider)), mini(), ["1", "2", "3", "4"]

    async def main():
        await asyncio.gather(*(loop_async(model, streamed, lambda: pruner.ainvoke("0"), size) for size in sizes))

    def pruned(call):
        pruner.invoke("0")
        return by_call(call)

    if in_tasks:
        asyncio.run(main())
    else:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda size: loop(model, streamed, pruned, size), sizes))
    assert sorted(map(counts, traces.of("turn"))) == [(2 * n + 1, n, n) for n in (1, 2, 3, 4)]
    traces.check_bill(provider)


def test_a_chain_between_two_calls_stands_under_the_round(provider, traces):
    provider.script = agent_script(rounds=1)
    loop(bound(gpt()), answer=lambda call: (mini() | StrOutputParser()).invoke("prune") and by_hand(call))
    outer, inner = traces.of("turn")
    assert (inner.parent["kind"], outer["outcome"], outer["total.model_calls"]) == ("tool_round", "completed", 3)


def test_a_loop_that_gives_up_is_incomplete(provider, traces):
    provider.play(Reply(tools=["search"]))
    with traces.tracer.start_as_current_span("request"):
        bound(gpt()).invoke(QUESTION)
    assert ending(traces.one("turn")) == ("incomplete", "tool_calls_unanswered")


@pytest.mark.parametrize(("make", "choice"), [(gpt, "Verdict"), (gpt, "any"), (claude, "Verdict"), (claude, "any")])
def test_a_forced_tool_call_that_nobody_answers_is_completed(provider, traces, make, choice):
    provider.play(Reply(tools=[("Verdict", {"fine": True})]))
    with traces.tracer.start_as_current_span("request"):
        make().bind_tools([Verdict], tool_choice=choice).invoke(QUESTION)
    assert (traces.one("turn")["outcome"], traces.of("tool_round")) == ("completed", [])


@seen_or_not
def test_a_request_that_is_sent_again_rejoins_its_turn(provider, traces, make):
    provider.play(Reply(tools=["search"]), Reply(status=500))
    model = bound(make(provider))
    reply = model.invoke(QUESTION)
    messages = [QUESTION, reply, by_call(reply.tool_calls[0])]
    with pytest.raises(Exception, match="own words"):
        model.invoke(messages)
    model.invoke(messages)
    assert (traces.one("turn")["outcome"], counts(traces.one("turn"))) == ("completed", (3, 1, 1))


def test_a_budget_per_turn_stops_a_loop(provider, traces):
    provider.script = agent_script(rounds=100)
    traces.instrument(budgets=[spanledger.Budget(model_calls=3, action="stop")])
    with pytest.raises(spanledger.BudgetExhausted):
        loop(bound(gpt()))
    assert len(provider.bill) == 3


@pytest.mark.parametrize("streamed", [False, True])
def test_a_loop_over_a_composed_model_has_its_rounds_in_the_apps_turn(provider, traces, streamed):
    provider.script = agent_script(rounds=1, fan=2)
    with spanledger.turn("support"):
        loop(bound(gpt()).with_fallbacks([bound(mini())]), streamed)
    assert traces.outline() == ["invoke_agent support", "  chat gpt-4o", *ROUND, "  chat gpt-4o"]


def test_a_loop_in_an_agents_tool_is_a_turn_of_its_own(provider, traces):
    provider.script = agent_script(rounds=1)
    agent(gpt(), [as_tool("research", lambda: loop(bound(mini())) or "found")]).invoke(ask())
    inner = traces.named("invoke_agent loop")
    assert (inner.parent.name, counts(inner)) == ("execute_tool research", (2, 1, 1))
    traces.check_bill(provider)
