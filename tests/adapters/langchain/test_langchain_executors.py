import asyncio

import pytest
from langchain_classic.agents import AgentExecutor, create_react_agent, create_tool_calling_agent
from langchain_classic.chains import LLMChain, SimpleSequentialChain
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_drivers import each_driver, each_quitter, main_drivers, sync_and_async
from langchain_models import gpt, mini, other
from langchain_parts import QUESTION, as_tool, counts, ending, limit, raising, search_and_fetch, span_id
from scripted_provider import Reply, agent_script

GIVEN = {"input": QUESTION}
ACTION = "Thought: look.\nAction: search\nAction Input: parcels"


def executor(tools=None, **options):
    tools = tools or search_and_fetch()
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    return AgentExecutor(agent=create_tool_calling_agent(gpt(), tools, prompt), tools=tools, **options)


def text_executor(provider, **options):
    """Its model is offered no tools, and names them in its text."""
    tools, prompt = search_and_fetch(), PromptTemplate.from_template("{tools} {tool_names} {input} {agent_scratchpad}")
    model = other(provider, disable_streaming=True)
    return AgentExecutor(agent=create_react_agent(model, tools, prompt), tools=tools, **options)


def steps(app, given):
    return list(app.iter(given))


def steps_async(app, given):
    async def main():
        return [step async for step in app.iter(given)]

    return asyncio.run(main())


def check_rounds(provider, traces, drive):
    provider.script, seen = agent_script(rounds=2, fan=2), []
    drive(executor([as_tool(name, lambda: seen.append(span_id()) or "found") for name in ("search", "fetch")]), GIVEN)
    round_ = ["  chat gpt-4o", "  tool_round", "    execute_tool search", "    execute_tool fetch"]
    assert traces.outline() == ["invoke_agent AgentExecutor", *round_, *round_, "  chat gpt-4o"]
    assert sorted(seen) == sorted(tool.raw.context.span_id for tool in traces.of("tool_call"))
    assert {tool["gen_ai.tool.call.id"] for tool in traces.of("tool_call")} == {
        f"call-{reply}-{n}" for reply in (1, 2) for n in (0, 1)
    }
    traces.check_bill(provider)


@each_driver
def test_an_executor_is_a_turn_with_rounds(provider, traces, drive):
    check_rounds(provider, traces, drive)


@pytest.mark.parametrize("drive", [steps, steps_async])
def test_an_executor_that_the_app_steps_through_is_the_same(provider, traces, drive):
    check_rounds(provider, traces, drive)


@main_drivers
def test_an_agent_that_names_tools_in_its_text_has_rounds_too(provider, traces, drive):
    provider.play(Reply(ACTION), Reply(ACTION), Reply("Final Answer: done"))
    drive(text_executor(provider), GIVEN)
    round_ = ["  chat other-large", "  tool_round", "    execute_tool search"]
    assert traces.outline() == ["invoke_agent AgentExecutor", *round_, *round_, "  chat other-large"]


@each_driver
def test_max_iterations_is_an_exhausted_budget(provider, traces, drive):
    provider.script = agent_script(rounds=100)
    drive(executor(max_iterations=2), GIVEN)
    turn = traces.one("turn")
    assert (ending(turn), counts(turn)) == (("incomplete", "iteration_limit"), (2, 2, 2))
    assert limit(turn) == limit(traces.one("budget")) == ("iterations", 2, 2)
    traces.check_bill(provider)


@sync_and_async
def test_unreadable_replies_use_up_iterations_and_are_no_tools(provider, traces, drive):
    drive(text_executor(provider, max_iterations=3, handle_parsing_errors=True), GIVEN)
    turn = traces.one("turn")
    assert (turn["outcome"], limit(turn), counts(turn)) == ("incomplete", ("iterations", 3, 3), (3, 0, 0))


@main_drivers
def test_the_time_limit_is_named_as_such(provider, traces, drive):
    drive(executor(max_execution_time=0), GIVEN)
    turn = traces.one("turn")
    assert (ending(turn), turn["budget.dimension"], turn["budget.max"]) == (
        ("incomplete", "iteration_limit"),
        "seconds",
        0,
    )


@main_drivers
def test_an_unknown_tool_fails_and_the_turn_goes_on(provider, traces, drive):
    provider.play(Reply(tools=["imagined"]))
    drive(executor(), GIVEN)
    call = traces.one("tool_call")
    assert (call.name, ending(call), call.facts.effects) == (
        "execute_tool imagined",
        ("failed", "unknown_tool"),
        "none",
    )
    assert traces.one("turn")["outcome"] == "completed"


@main_drivers
def test_a_tool_that_raises_fails_the_turn(provider, traces, drive):
    provider.play(Reply(tools=["search"]))
    with pytest.raises(KeyError):
        drive(executor([as_tool("search", raising(KeyError("private")))]), GIVEN)
    assert ending(traces.one("turn")) == ("failed", "KeyError")
    traces.check_bill(provider)


@each_quitter
def test_an_executor_that_the_app_stops_reading_is_cancelled(provider, traces, drive):
    provider.script = agent_script(rounds=100)
    drive(executor(), GIVEN, after=2)
    assert (traces.one("turn")["outcome"], counts(traces.one("turn"))) == ("cancelled", (1, 1, 1))
    traces.check_bill(provider)


@sync_and_async
@pytest.mark.filterwarnings("ignore")  # These chains are deprecated.
def test_classic_chains_in_a_sequence_are_one_turn(provider, traces, drive):
    chains = [LLMChain(llm=model, prompt=PromptTemplate.from_template("{input}")) for model in (gpt(), mini())]
    drive(SimpleSequentialChain(chains=chains), GIVEN)
    assert traces.outline() == ["invoke_workflow SimpleSequentialChain", "  chat gpt-4o", "  chat gpt-4o-mini"]
    traces.check_bill(provider)
