"""Hand-written loops that know nothing of spanledger."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from calling import MESSAGES, Chat, Messages, Responses, done, drained, each_api
from scripted_provider import Reply, agent_script

import spanledger
from spanledger._grouping import inferred

TOOLS = ["search", "fetch"]


async def loop(api, *, stream=False, steps=10, between=None, question=MESSAGES):
    messages = list(question)
    for _ in range(steps):
        if stream:
            requests = api.streamed_requests(await drained(await done(api.create(messages, TOOLS, stream=True))))
        else:
            requests = api.requests(await done(api.create(messages, TOOLS)))
        if not requests:
            return
        if between:
            await done(between())
        messages += api.answers(requests)


def shape(model, rounds, *inside):
    round_ = [f"  chat {model}", "  tool_round", *(f"    {line}" for line in inside)]
    return ["invoke_agent loop", *round_ * rounds, f"  chat {model}"]


@each_api()
@pytest.mark.parametrize("stream", [False, True])
async def test_a_loop_is_one_turn_with_its_rounds(api, stream, provider, traces):
    provider.script = agent_script(rounds=2, fan=2)
    await loop(api, stream=stream)

    assert traces.outline() == shape(api.model, 2, "execute_tool search", "execute_tool fetch")
    turn = traces.one("turn")
    assert [turn[f"total.{name}"] for name in ("model_calls", "tool_rounds", "tool_calls")] == [3, 2, 4]
    assert (turn["inferred"], turn["completed"], turn["total.exact"]) == (True, True, True)
    assert [(tool["path"], tool["depth"]) for tool in traces.of("tool_call")][-1] == ("1.4.2", 2)
    traces.check_bill(provider)


def test_a_loop_on_previous_response_id_is_one_turn(provider, traces):
    provider.play(Reply(tools=["search"]), Reply(tools=["search"]))
    api = Responses()
    reply = api.create(tools=TOOLS)
    while requests := api.requests(reply):
        reply = api.create(api.answers(requests)[1:], TOOLS, previous_response_id=reply.id)
    assert traces.outline() == shape("gpt-4o", 2, "execute_tool search")


@each_api(Chat)
@pytest.mark.parametrize("in_span", [False, True])
async def test_a_call_between_two_is_a_side_call_priced_as_its_own_model(api, in_span, provider, traces):
    provider.script = agent_script()
    if in_span:
        with traces.tracer.start_as_current_span("request"):
            await loop(api, between=lambda: api.create(model="gpt-4o-mini"))
    else:
        await loop(api, between=lambda: api.create(model="gpt-4o-mini"))

    assert traces.named("chat gpt-4o-mini").parent.name == "tool_round"
    side = provider.bill[1]
    by_model = traces.one("turn").by_model
    assert by_model["gpt-4o-mini-2024-07-18"]["cost_usd"] == pytest.approx(
        (side.input * 0.15 + side.output * 0.6) / 1e6
    )
    traces.check_bill(provider)


@pytest.mark.parametrize("reused_ids", [False, True])
@pytest.mark.parametrize("runner", ["tasks", "threads"])
async def test_many_loops_at_once_keep_apart(runner, reused_ids, provider, traces):
    def script(asked):
        asks = asked.tools and asked.rounds < 2
        return Reply(
            tools=["search"] if asks else [], input=int(asked.question), call_ids=["0"] if asks * reused_ids else None
        )

    def run(api, n):
        question = [{"role": "user", "content": str(n)}]
        return loop(api, question=question, between=lambda: api.create(question, model="gpt-4o-mini"))

    provider.script = script
    api = Chat(is_async=runner == "tasks")
    if runner == "tasks":
        await asyncio.gather(*(run(api, n) for n in range(1, 17)))
    else:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: asyncio.run(run(api, n)), range(1, 17)))

    assert sorted(turn.tokens[0] for turn in traces.of("turn")) == [5 * n for n in range(1, 17)]
    traces.check_bill(provider)


def test_another_thread_can_answer_a_round(api, provider, traces):
    provider.script = agent_script()
    messages = MESSAGES + api.answers(api.requests(api.create(tools=TOOLS)))
    thread = threading.Thread(target=api.create, args=(messages, TOOLS))
    thread.start()
    thread.join()
    assert traces.outline() == shape("gpt-4o", 1, "execute_tool search")


async def test_a_failed_call_that_is_sent_again_rejoins_its_turn(provider, traces):
    provider.play(Reply(status=400), Reply(tools=["search"]), Reply(status=400))
    api, messages = Chat(), list(MESSAGES)
    for _ in range(4):
        try:
            messages += api.answers(api.requests(api.create(messages, TOOLS)))
        except api.module.BadRequestError:
            continue
    assert traces.outline() == [
        "invoke_agent loop",
        "  chat gpt-4o [failed]",
        "  chat gpt-4o",
        "  tool_round",
        "    execute_tool search",
        "  chat gpt-4o [failed]",
        "  chat gpt-4o",
    ]


async def test_a_loop_that_dies_is_failed_and_keeps_its_spend(api, provider, traces):
    provider.play(Reply(tools=["search"], input=50, output=5), Reply(status=400))
    with pytest.raises(api.module.BadRequestError), traces.tracer.start_as_current_span("job"):
        await loop(api)
    turn = traces.one("turn")
    assert (turn["outcome"], turn["error.type"], turn.tokens) == ("failed", "openai.BadRequestError", (50, 5))
    assert traces.named("job").tokens == (50, 5)


@pytest.mark.parametrize("ended_by", ["root span", "idleness", "shutdown", "uninstrument"])
async def test_a_loop_that_gives_up_is_incomplete(ended_by, api, provider, traces, monkeypatch):
    provider.script = agent_script(rounds=9)
    if ended_by == "root span":
        with traces.tracer.start_as_current_span("job"):
            await loop(api, steps=2)
    else:
        await loop(api, steps=2)
        inferred.close_idle()
        assert traces.of("turn") == []
        monkeypatch.setattr(inferred.open_loops, "_idle_s", 0)
        ends = {"idleness": inferred.close_idle, "shutdown": traces.tracer_provider.shutdown}
        ends.get(ended_by, spanledger.uninstrument)()

    turn = traces.one("turn")
    assert (turn["outcome"], turn["failure.reason"], turn.is_error) == ("incomplete", "tool_calls_unanswered", True)
    assert turn.raw.end_time == max(child.raw.end_time for child in turn.children)
    traces.check_bill(provider)


async def test_a_summary_after_the_loop_gave_up_does_not_complete_the_turn(api, provider, traces):
    provider.script = agent_script(rounds=9)
    with traces.tracer.start_as_current_span("job"):
        await loop(api, steps=2)
        api.create()
    assert traces.one("turn")["outcome"] == "incomplete"


def test_a_forced_call_that_nobody_answers_is_structured_output(api, provider, traces):
    provider.script = agent_script()
    with traces.tracer.start_as_current_span("job"):
        api.create(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "search"}})
        api.create(model="gpt-4o-mini")
    assert traces.outline() == ["job", "  invoke_agent loop", "    chat gpt-4o", "  chat gpt-4o-mini"]


def test_a_tool_result_marked_as_an_error_is_a_failed_tool(provider, traces):
    provider.script = agent_script()
    api = Messages()
    answers = api.answers(api.requests(api.create(tools=TOOLS)))
    answers[1]["content"][0]["is_error"] = True
    api.create(MESSAGES + answers, TOOLS)
    assert (traces.one("tool_call")["outcome"], traces.one("turn")["outcome"]) == ("failed", "completed")


@each_api()
async def test_inside_a_turn_the_rounds_join_it_and_real_tools_claim_their_requests(api, provider, traces):
    provider.script = agent_script(fan=2)

    @spanledger.tool
    async def fetch():
        await done(api.create())

    async with spanledger.turn("support"):
        await loop(api, between=fetch)

    inside = ["execute_tool search", "execute_tool fetch", f"  chat {api.model}"]
    assert traces.outline() == ["invoke_agent support", *shape(api.model, 1, *inside)[1:]]
    assert traces.named("execute_tool fetch")["gen_ai.tool.call.id"] == "call-1-1"
    assert traces.named("execute_tool fetch").get("inferred") is None
    traces.check_bill(provider)


async def test_a_loop_inside_a_tool_is_a_turn_of_its_own(api, provider, traces):
    provider.script = agent_script()
    await loop(api, between=spanledger.tool(name="search")(lambda: run_inner(api)))
    outer, inner = traces.of("turn")
    assert (inner.parent.name, inner["depth"], outer["total.model_calls"]) == ("execute_tool search", 3, 4)
    traces.check_bill(provider)


def run_inner(api):
    api.create(MESSAGES + api.answers(api.requests(api.create(tools=TOOLS))), TOOLS)


@pytest.mark.parametrize("history", ["grows", "is replaced"])
@pytest.mark.parametrize("pauses", [2, 20])
def test_a_loop_of_paused_replies_is_one_turn_under_its_budget(history, pauses, provider, traces):
    traces.instrument(budgets=[spanledger.Budget(model_calls=3, action="stop")])
    provider.play(*[Reply(extra={"stop_reason": "pause_turn"})] * pauses)
    api, messages = Messages(), MESSAGES
    with traces.tracer.start_as_current_span("job"), contextlib.suppress(spanledger.BudgetExhausted):
        while (reply := api.create(messages, TOOLS)).stop_reason == "pause_turn":
            messages = [
                *(messages if history == "grows" else MESSAGES),
                {"role": "assistant", "content": reply.content},
            ]
    assert len(provider.bill) == 3
    assert traces.one("turn").get("failure.reason") == (None if pauses == 2 else "budget_exhausted")


def test_another_conversation_does_not_join_a_paused_one(provider, traces):
    provider.play(Reply(extra={"stop_reason": "pause_turn"}))
    other = [{"role": role, "content": "something else"} for role in ("user", "assistant", "user")]
    with traces.tracer.start_as_current_span("job"):
        for messages in (MESSAGES, other):
            Messages().create(messages, TOOLS)
    assert [turn.get("failure.reason") for turn in traces.of("turn")] == ["stopped_early", None]


async def test_an_abandoned_loop_does_not_split_later_ones_on_a_server_that_repeats_ids(api, provider, traces):
    traces.instrument(budgets=[spanledger.Budget(model_calls=5, action="stop")])
    provider.script = lambda asked: Reply(tools=["search"], call_ids=["0"])
    await loop(api, steps=1)
    with pytest.raises(spanledger.BudgetExhausted):
        await loop(api, steps=100)
    assert len(provider.bill) == 1 + 5


def test_two_loops_that_take_turns_on_one_thread_are_told_apart_by_how_they_began(api, provider, traces):
    def script(asked):
        asks = asked.rounds < 2
        return Reply(tools=["search"] * asks, call_ids=["0"] * asks, input=int(asked.question))

    provider.script = script
    histories = [[{"role": "user", "content": question}] for question in ("1", "100")]
    for messages in histories * 3:
        messages += api.answers(api.requests(api.create(messages, TOOLS)))
    assert [turn.tokens[0] for turn in traces.of("turn")] == [3, 300]


@pytest.mark.parametrize("differs_in", ["system prompt", "image"])
def test_a_refused_request_does_not_get_others_refused_that_end_alike(differs_in, api, provider, traces):
    def extract(document, cap):
        part = {"type": "image_url", "image_url": {"url": document}} if differs_in == "image" else None
        api.create([{"role": "system", "content": [part] if part else document}, *MESSAGES], TOOLS, max_tokens=cap)

    traces.instrument(budgets=[spanledger.Budget(tokens=3000, action="stop")])
    with pytest.raises(spanledger.BudgetExhausted):
        extract("one", 4000)
    extract("two", 100)
    with pytest.raises(spanledger.BudgetExhausted):
        extract("one", 100)
    assert len(provider.bill) == 1
