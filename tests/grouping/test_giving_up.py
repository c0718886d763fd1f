"""Hand-written loops that take their tools away to get an answer."""

import contextlib

import pytest
from calling import CLAUDE, MESSAGES, SCHEMA, Chat, Messages, Responses
from loop_scripts import SUMMARISE, TOOLS, Loop, endings
from scripted_other_formats import sse
from scripted_provider import Reply
from sending import SENDERS, ConverseWire, GeminiWire, InteractionsWire, InvokeWire, asked_for, each_wire

import spanledger
from spanledger._grouping import inferred

each_kind = pytest.mark.parametrize("kind", [Chat, Responses, Messages])
in_a_turn_or_not = pytest.mark.parametrize("around", [contextlib.nullcontext, spanledger.turn], ids=["alone", "turn"])

WAYS = {
    "no tools": lambda loop: loop.call(tools=()),
    "no tools, and a plea": lambda loop: loop.say("user", SUMMARISE).call(tools=()),
    "tools forbidden": lambda loop: loop.call(**loop.choice("none")),
    "finishing tool forced": lambda loop: loop.ask_for("submit", **loop.choice("submit")),
    "only the finishing tool": lambda loop: loop.ask_for("submit", tools=["submit"]),
    "structured output": lambda loop: loop.ask_for("Verdict", tools=["Verdict"], **loop.choice("Verdict")),
}


@each_kind
@pytest.mark.parametrize("way", WAYS)
def test_a_loop_that_takes_its_tools_away_after_two_rounds_gave_up_and_after_one_did_not(kind, way, provider, traces):
    api = kind()
    for rounds in (1, 2):
        WAYS[way](Loop(api, provider).rounds(rounds))
    assert endings(traces) == ["completed", "iteration_limit"]
    traces.check_bill(provider)


@each_kind
@in_a_turn_or_not
def test_a_streamed_loop_that_gave_up_shows_its_rounds_as_the_limit(kind, around, provider, traces):
    with around():
        Loop(kind(), provider, stream=True).rounds(3).call(tools=())
    assert endings(traces) == ["iteration_limit"]
    turn = traces.one("turn")
    assert (turn.is_error, turn["budget.name"], turn["budget.used"]) == (True, "iteration_limit", 3)
    assert traces.one("budget").parent.name == turn.name


async def send_loop(provider, wire, last):
    """Send two rounds, and then a request that has the fields of `last` in place of its own."""
    rounds = []
    for _ in range(2):
        provider.play(Reply(tools=["search"]))
        await SENDERS[0].ask(provider, wire, tools=["search"], rounds=rounds)
        rounds.append(asked_for(provider.bill[-1]))
    body = wire.body(tools=["search"] if last else [], rounds=rounds) | last
    await SENDERS[0].send(provider.url + wire.path(), json=body)


@each_wire
async def test_it_shows_in_every_wire_format(wire, provider, traces):
    await send_loop(provider, wire, {})
    assert endings(traces) == ["iteration_limit"]


@pytest.mark.parametrize(
    ("wire", "last", "expected"),
    [
        (GeminiWire, {"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}}, "iteration_limit"),
        (GeminiWire, {"tool_config": {"function_calling_config": {"mode": "none"}}}, "iteration_limit"),
        (GeminiWire, {"toolConfig": {"functionCallingConfig": {"mode": "AUTO"}}}, "completed"),
        (GeminiWire, {"tools": [], "cachedContent": "cachedContents/1"}, "completed"),
        (InteractionsWire, {"generation_config": {"tool_choice": "none"}}, "iteration_limit"),
        (InteractionsWire, {"generation_config": {"tool_choice": "validated"}}, "completed"),
        (InvokeWire, {"tool_choice": {"type": "none"}}, "iteration_limit"),
        (ConverseWire, {"toolConfig": {"tools": [{}], "toolChoice": {"tool": {"name": "submit"}}}}, "iteration_limit"),
        (ConverseWire, {"toolConfig": {"tools": [{}], "toolChoice": {"auto": {}}}}, "completed"),
    ],
)
async def test_each_format_has_its_own_way_to_forbid_tools(wire, last, expected, provider, traces):
    await send_loop(provider, wire(), last)
    assert endings(traces) == [expected]


@pytest.mark.parametrize(("allowed", "expected"), [(["submit"], "iteration_limit"), (TOOLS, "completed")])
def test_a_list_of_allowed_tools_can_take_them_away(allowed, expected, provider, traces):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": n} for n in allowed]}
    Loop(Responses(), provider).rounds(2).call(tool_choice=choice)
    assert endings(traces) == [expected]


@pytest.mark.parametrize(
    ("last", "expected"),
    [({}, "iteration_limit"), ({"tools": TOOLS}, "completed"), ({"prompt": {"id": "stored"}}, "completed")],
)
def test_it_shows_where_the_server_holds_the_history(last, expected, provider, traces):
    provider.play(Reply(tools=["search"]), Reply(tools=["search"]))
    api = Responses()
    reply = api.create(tools=TOOLS)
    for options in ({"tools": TOOLS}, last):
        answers = api.answers(api.requests(reply))[1:]
        reply = api.client.responses.create(
            **api.arguments(answers, options.get("tools", ())),
            previous_response_id=reply.id,
            extra_body={"prompt": options.get("prompt")},
        )
    assert endings(traces) == [expected]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("choice", "expected"), [("none", "iteration_limit"), ("auto", "completed")])
def test_a_loop_with_legacy_functions_is_one_turn_that_can_give_up(stream, choice, expected, api, provider, traces):
    function = {"name": "search", "arguments": "{}"}
    message = {"role": "assistant", "function_call": function}
    usage = {"prompt_tokens": 9, "completion_tokens": 9}
    asks = {"choices": [{"index": 0, "message": message, "finish_reason": "function_call"}], "usage": usage}
    if stream:
        pieces = [{"name": "search", "arguments": ""}, *[{"arguments": " "}] * 9, {"arguments": "{}"}]
        deltas = [{"delta": {"function_call": piece}} for piece in pieces]
        events = [{"choices": [delta]} for delta in (*deltas, {"delta": {}, "finish_reason": "function_call"})]
        asks = b"".join(map(sse, [*events, {"choices": [], "usage": usage}, "[DONE]"]))
    provider.play(Reply(body=asks), Reply(body=asks))

    messages = list(MESSAGES)
    functions = [{"name": "search", "parameters": SCHEMA}]
    for function_call in ("auto", "auto", choice):
        list(api.create(messages, functions=functions, function_call=function_call, stream=stream))
        messages += [message, {"role": "function", "name": "search", "content": "found"}]

    assert endings(traces) == [expected]
    assert [tool.get("tool.repeats") for tool in traces.of("tool_call")] == [None, 1]


@pytest.mark.integration
@pytest.mark.parametrize("model", ["openai/gpt-4o", f"anthropic/{CLAUDE}", "gemini/gemini-2.5-flash"])
@pytest.mark.parametrize("way", ["no tools", "tools forbidden", "answers"])
def test_it_shows_through_litellm(model, way, provider, traces):
    litellm = pytest.importorskip("litellm")
    tools = {"tools": [Chat().tool("search")]}
    last = {"no tools": {}, "tools forbidden": {**tools, "tool_choice": "none"}, "answers": tools}[way]
    base = provider.url if model.startswith("anthropic") else f"{provider.url}/v1"
    provider.play(Reply(tools=["search"]), Reply(tools=["search"]))

    messages = list(MESSAGES)
    for options in (tools, tools, last):
        reply = litellm.completion(model, messages, api_base=base, api_key="unused", **options).choices[0].message
        answers = [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in reply.tool_calls or ()]
        messages += [reply.model_dump(), *answers]
    assert endings(traces) == ["completed" if way == "answers" else "iteration_limit"]


@in_a_turn_or_not
@pytest.mark.parametrize(("tools", "expected"), [(TOOLS, "completed"), ((), "iteration_limit")])
def test_a_later_call_for_a_title_changes_nothing(around, tools, expected, api, provider, traces):
    with around():
        loop = Loop(api, provider).rounds(3)
        loop.call(tools=tools)
        loop.say("assistant", "Here is the answer.").say("user", "Give it a title.").call(tools=())
    assert endings(traces) == [expected]


@each_kind
@in_a_turn_or_not
@pytest.mark.parametrize("keeps_the_reply", [False, True])
def test_a_loop_that_brings_its_tools_back_goes_on(kind, around, keeps_the_reply, provider, traces):
    with around():
        loop = Loop(kind(), provider).rounds(2)
        loop.call(tools=())
        if keeps_the_reply:
            loop.say("assistant", "My plan is to search again.")
        loop.rounds(1).call()
    assert endings(traces) == ["completed"]
    assert (traces.one("turn")["total.tool_calls"], traces.of("budget")) == (3, [])


@each_kind
@pytest.mark.parametrize("prefill", [False, True])
def test_the_next_question_of_a_chat_does_not_undo_giving_up(kind, prefill, provider, traces):
    loop = Loop(kind(), provider).rounds(2)
    loop.call(tools=())
    loop.say("assistant", "This is all I found.").say("user", "Another question.")
    if prefill:
        loop.say("assistant", "Well,")
    loop.call()
    assert endings(traces) == ["iteration_limit", "completed"]


@in_a_turn_or_not
def test_a_request_for_a_summary_that_fails_and_is_sent_again_still_gave_up(around, api, provider, traces):
    with around():
        loop = Loop(api, provider).rounds(2)
        with pytest.raises(api.module.BadRequestError):
            loop.call(Reply(status=400), tools=())
        loop.call(tools=())
    assert endings(traces) == ["iteration_limit"]


def test_classic_exchanges_in_one_turn_do_not_add_up_to_giving_up(api, provider, traces):
    with spanledger.turn():
        for _ in range(3):
            Loop(api, provider).rounds(1).call(tools=())
    assert endings(traces) == ["completed"]


@each_kind
def test_tools_that_the_app_dictates_one_by_one_are_no_loop(kind, provider, traces):
    loop = Loop(kind(), provider)
    loop.rounds(3, **loop.choice("search")).call(tools=())
    assert endings(traces) == ["completed"]


@pytest.mark.parametrize("last_tool", ["done", "transfer_to_writer"])
def test_a_model_that_said_it_was_done_is_only_asked_for_its_answer(last_tool, api, provider, traces):
    Loop(api, provider).rounds(2).rounds(1, last_tool).call(tools=())
    assert endings(traces) == ["completed"]


def test_an_app_can_say_that_its_loop_ends_as_planned(api, provider, traces):
    for last in (Reply(), Reply(tools=["hand_in"]), Reply(truncated=True)):
        with spanledger.turn() as turn:
            turn.mark_completed()
            Loop(api, provider).rounds(3).call(last, tools=())
    with spanledger.turn() as turn:
        turn.mark_incomplete("stopped_early")
        turn.mark_completed()
    assert endings(traces) == ["completed", "completed", "output_truncated", "stopped_early"]


def test_the_settings_can_say_how_many_rounds_are_planned(api, provider, traces, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_PLANNED_ROUNDS", "3")
    traces.instrument()
    for rounds in (3, 4):
        Loop(api, provider).rounds(rounds).call(tools=())
    assert endings(traces) == ["completed", "iteration_limit"]


@pytest.mark.parametrize("rounds", [2.5, -1, "many", True])
def test_planned_rounds_must_be_a_count(rounds):
    with pytest.raises(ValueError, match="planned_rounds"):
        spanledger.instrument(planned_rounds=rounds)


@pytest.mark.parametrize("ended_by", ["a brief wait", "flush", "root span"])
def test_a_turn_that_gave_up_does_not_wait_as_long_as_one_whose_tools_run(ended_by, api, provider, traces, monkeypatch):
    now = [0]
    monkeypatch.setattr(inferred.open_loops, "_clock", lambda: now[0])
    Loop(api, provider, "The other one").ask_for("search")
    with traces.tracer.start_as_current_span("job") if ended_by == "root span" else contextlib.nullcontext():
        Loop(api, provider).rounds(2).call(tools=())
    if ended_by == "flush":
        spanledger.flush()
    elif ended_by == "a brief wait":
        now[0] = 30
        inferred.close_idle()

    turn = traces.one("turn")
    assert turn["failure.reason"] == "iteration_limit"
    assert turn.raw.end_time == traces.of("model_call")[-1].raw.end_time == traces.one("budget").raw.end_time
