"""Where one hand-written loop ends and another begins."""

import asyncio
import contextlib

import pytest
from calling import MESSAGES, Chat, Messages, Responses, done, each_api
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted

FORCED = {Chat: "required", Responses: "required", Messages: {"type": "any"}}
NESTED = [
    *("  chat gpt-4o", "  tool_round", "    execute_tool research", "    invoke_agent loop"),
    *("      chat gpt-4o", "      tool_round", "        execute_tool search", "      chat gpt-4o"),
    "  chat gpt-4o",
]


def question(words):
    return [{"role": "user", "content": words}]


async def loop(api, tool, work=None, steps=5):
    messages = question(f"Use {tool}.")
    for _ in range(steps):
        if not (requests := api.requests(await done(api.create(messages, [tool])))):
            return
        if work:
            await work()
        messages += api.answers(requests)


@each_api()
async def test_a_history_that_replays_a_forced_call_begins_a_new_turn(api, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=1, action="stop")])
    provider.script, history = lambda asked: Reply(tools=["answer"]), []
    for number in range(4):
        history += question(f"Question {number}")
        history += api.answers(api.requests(await done(api.create(history, ["answer"], tool_choice=FORCED[type(api)]))))
    spanledger.uninstrument()
    assert traces.outline() == ["invoke_agent loop", f"  chat {api.model}"] * 4


def test_so_does_one_with_the_answer_and_the_question_in_one_message(provider, traces):
    provider.script, api = lambda asked: Reply(tools=["answer"]), Messages()
    asked, answered = api.answers(api.requests(api.create(MESSAGES, ["answer"], tool_choice=FORCED[Messages])))
    answered["content"].append({"type": "text", "text": "And then?"})
    api.create([*MESSAGES, asked, answered], ["answer"], tool_choice=FORCED[Messages])
    spanledger.uninstrument()
    assert len(traces.of("turn")) == 2


@each_api()
@pytest.mark.parametrize("forced", [False, True], ids=["nudged after each round", "forced"])
async def test_a_loop_that_is_only_forced_or_only_nudged_stays_one_turn(forced, api, provider, traces):
    provider.play(Reply(tools=["search"]), Reply(tools=["search"]))
    messages, options = list(MESSAGES), {"tool_choice": FORCED[type(api)]} if forced else {}
    while requests := api.requests(await done(api.create(messages, ["search"], **options))):
        messages += api.answers(requests) + ([] if forced else question("Go on."))
    assert traces.one("turn")["total.tool_calls"] == 2


@each_api(Chat, Responses)
@pytest.mark.parametrize("around", ["nothing", "span", "turn"])
@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_loop_in_another_loops_tool_nests_under_its_round(around, in_a_task, api, provider, traces):
    provider.script = agent_script()
    blocks = {"span": traces.tracer.start_as_current_span("job"), "turn": spanledger.turn("loop")}
    with blocks.get(around, contextlib.nullcontext()):
        await loop(api, "research", lambda: (asyncio.create_task if in_a_task else done)(loop(api, "search")))
    lines = [line.removeprefix("  ") for line in traces.outline()[1:]] if around == "span" else traces.outline()
    assert lines == ["invoke_agent loop", *NESTED]
    traces.check_bill(provider)


@each_api(Chat)
@pytest.mark.parametrize("evidence", ["the tool's name", "the same loop"])
async def test_it_draws_on_the_outer_budget_where_the_stack_shows_the_tool(evidence, api, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=3, action="stop")])
    provider.script = agent_script(rounds=9)

    async def research():
        messages = question("Search.")
        while True:
            messages += api.answers(api.requests(await done(api.create(messages, ["search"]))))

    with pytest.raises(BudgetExhausted):
        await loop(api, "research", research if evidence == "the tool's name" else lambda: loop(api, "search"))
    assert len(provider.requests) == 3


@each_api(Chat)
@pytest.mark.parametrize("tool_name", ["Library-research", "Library_research"])
async def test_a_method_shows_the_tool_that_is_named_for_it_and_its_class(tool_name, api, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=3, action="stop")])
    provider.script = agent_script(rounds=9)

    class Library:
        async def research(self):
            messages = question("Search.")
            while True:
                messages += api.answers(api.requests(await done(api.create(messages, ["search"]))))

    with pytest.raises(BudgetExhausted):
        await loop(api, tool_name, Library().research)
    assert len(provider.requests) == 3


@each_api(Chat)
async def test_the_loop_after_an_abandoned_one_is_not_inside_it(api, provider, traces):
    provider.script = agent_script()
    await loop(api, "research", steps=1)
    await loop(api, "search")
    assert (traces.one("turn")["depth"], traces.one("turn")["outcome"]) == (0, "completed")


@each_api(Chat)
@pytest.mark.parametrize("in_span", [False, True])
async def test_a_loop_that_only_seems_inside_an_abandoned_one_is_not_refused_for_it(in_span, api, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    provider.script = agent_script()

    async def another_route():
        await loop(api, "search")

    with traces.tracer.start_as_current_span("job") if in_span else contextlib.nullcontext():
        await loop(api, "research", steps=1)
        for _ in range(3):
            await another_route()
        assert [turn["outcome"] for turn in traces.of("turn")] == ["completed"] * 3


@each_api(Chat)
@pytest.mark.parametrize(("steps", "expected"), [(1, None), (2, "tool_calls_unanswered")], ids=["router", "gave up"])
async def test_in_the_apps_turn_a_router_ends_as_the_loop_that_it_ran(steps, expected, api, provider, traces):
    provider.script = lambda asked: Reply(tools=asked.tools * (asked.tools == ["research"] or not asked.rounds))
    with spanledger.turn() as turn:
        await loop(api, "research", lambda: loop(api, "search"), steps=steps)
    assert turn.report.reason == expected
