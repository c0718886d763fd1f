"""Each wire format through each HTTP library, with no client library above."""

import asyncio
import gzip
import json
import socket
import threading

import pytest
from scripted_provider import Reply, agent_script
from sending import SENDERS, WIRES, GeminiWire, OllamaWire, Wire, asked_for, each_sender, each_wire, streamed_or_not

import spanledger
from spanledger import Budget, BudgetExhausted, UsageMissing

CHAT, REQUESTS = Wire(), SENDERS[4]


@each_sender
@each_wire
@streamed_or_not
async def test_a_call_is_one_span_with_its_usage_and_the_app_gets_the_same_bytes(
    sender, wire, stream, provider, traces
):
    provider.play(*[Reply(id="same", input=900, cached=200, output=30)] * 2)
    traced = await sender.ask(provider, wire, stream)
    span = traces.one("model_call")
    assert (span.tokens, span["gen_ai.usage.cache_read.input_tokens"]) == ((900, 30), 200)
    assert (span["outcome"], span["gen_ai.request.model"], span["attempts"]) == ("completed", wire.model, 1)
    assert bool(span.get("unpriced")) == isinstance(wire, OllamaWire)
    assert "private" not in str(span.attributes)
    spanledger.uninstrument()
    assert await sender.ask(provider, wire, stream) == traced
    assert provider.requests[0] == provider.requests[1]
    assert len(traces.spans) == 1


@each_wire
@streamed_or_not
async def test_a_hand_written_loop_is_a_turn(wire, stream, provider, traces):
    provider.script, rounds = agent_script(rounds=2, fan=2), []
    for _ in range(3):
        await REQUESTS.ask(provider, wire, stream, tools=["search"], rounds=rounds)
        rounds.append(asked_for(provider.bill[-1]))
    call, round_ = f"  {traces.of('model_call')[0].name}", ["  tool_round", *["    execute_tool search"] * 2]
    assert traces.outline() == ["invoke_agent loop", call, *round_, call, *round_, call]
    traces.check_bill(provider)


@pytest.mark.parametrize("wire", [GeminiWire(), OllamaWire()], ids=["gemini", "ollama"])
async def test_loops_whose_calls_have_no_ids_are_kept_apart(wire, provider, traces):
    provider.script = agent_script(rounds=2)

    async def loop(question):
        rounds = []
        for _ in range(3):
            await SENDERS[2].ask(provider, wire, tools=["search"], rounds=rounds, question=question)
            rounds.append([(None, "search")])

    await asyncio.gather(*(loop("a question " * n) for n in range(1, 5)))
    turns = traces.of("turn")
    assert [(turn["outcome"], turn["total.model_calls"], turn["total.tool_calls"]) for turn in turns] == [
        ("completed", 3, 2)
    ] * 4
    assert all(tool.get("gen_ai.tool.call.id") is None for tool in traces.of("tool_call"))


def test_another_conversations_answer_does_not_join_a_loop_whose_calls_have_no_ids(provider, traces):
    wire, provider.script = OllamaWire(), agent_script()
    asyncio.run(REQUESTS.ask(provider, wire, tools=["search"]))
    other = REQUESTS.ask(provider, wire, tools=["search"], rounds=[[(None, "search")]], question="Something else")
    asyncio.run(other)
    assert traces.one("turn")["total.model_calls"] == 1


@each_wire
@streamed_or_not
async def test_a_reply_that_was_cut_off_leaves_its_turn_unfinished(wire, stream, provider, traces):
    provider.play(Reply(truncated=True))
    with spanledger.turn() as turn:
        await REQUESTS.ask(provider, wire, stream)
    assert turn.report.outcome == "incomplete"


@each_wire
@streamed_or_not
async def test_a_reply_without_usage_is_estimated(wire, stream, provider, traces):
    provider.play(Reply(reports_usage=False))
    await REQUESTS.ask(provider, wire, stream)
    span = traces.one("model_call")
    assert (span["usage.source"], span["outcome"]) == ("estimated", "completed")
    assert span["usage.estimated_output_tokens"] > 0


@each_sender
async def test_a_stop_budget_refuses_before_anything_is_sent(sender, provider, traces):
    async def spend():
        for wire in WIRES:
            await sender.ask(provider, wire)

    with pytest.raises(BudgetExhausted), spanledger.turn(budget=Budget(model_calls=4, action="stop")) as turn:
        await spend()
    assert (len(provider.requests), turn.report.reason) == (4, "budget_exhausted")
    traces.check_bill(provider)


@each_sender
async def test_an_error_status_is_a_failed_call_that_costs_nothing(sender, provider, traces):
    provider.play(Reply(status=429))
    with spanledger.turn() as turn:
        assert (await sender.ask(provider, CHAT))[0] == 429
    facts = traces.one("model_call").facts
    assert (facts.category, facts.retry.after_s, facts.receipts) == ("rate_limit", 0.001, ("request-1",))
    assert (turn.report.outcome, turn.report.usage.exact, turn.report.usage.input_tokens) == ("failed", True, 0)


@each_sender
async def test_a_connection_that_was_never_made_costs_nothing(sender, traces):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Exception, match=r"(?i)connect"):
            await sender.send(f"http://127.0.0.1:{closed.getsockname()[1]}{CHAT.route}", json=CHAT.body())
    span = traces.one("model_call")
    assert (span["usage.source"], span.facts.category) == ("none", "connection")


@each_sender
async def test_a_stream_that_breaks_is_failed_and_estimated(sender, provider, traces):
    provider.play(Reply(cut=True))
    with pytest.raises(Exception, match=r"(?i)complete|premature|broken"):
        await sender.ask(provider, CHAT, stream=True)
    span = traces.one("model_call")
    assert (span["usage.source"], span["outcome"], span.facts.category) == ("estimated", "failed", "connection")


@each_sender
async def test_a_stream_that_is_closed_early_is_cancelled_and_its_first_bytes_were_not_held(sender, provider, traces):
    release = threading.Event()
    provider.play(Reply(stall=release.wait))
    async with sender.open(provider.url + CHAT.route, True, json=CHAT.body(True)) as (_, chunks):
        assert await anext(chunks)
    release.set()
    span = traces.one("model_call")
    assert (span["usage.source"], span["outcome"]) == ("estimated", "cancelled")


@each_sender
async def test_a_stream_that_is_left_at_its_last_event_ends_when_the_app_moves_on(sender, provider, traces):
    async with sender.open(provider.url + CHAT.route, True, json=CHAT.body(True)) as (_, chunks):
        received = b""
        while not received.endswith(b"data: [DONE]\n\n"):  # A read may end in the middle of an event.
            received += await anext(chunks)
        with spanledger.turn():
            pass
        assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)


@each_sender
@streamed_or_not
async def test_a_compressed_body_is_read(sender, stream, provider, traces):
    body = json.dumps({"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 7, "completion_tokens": 2}})
    provider.play(Reply(body=gzip.compress(body.encode()), headers={"content-encoding": "gzip"}))
    assert await sender.ask(provider, CHAT, stream) == (200, body.encode())
    assert traces.one("model_call").tokens == (7, 2)


@each_sender
async def test_usage_can_be_required(sender, provider, traces):
    traces.instrument(require_usage=True)
    provider.play(Reply(reports_usage=False))
    with pytest.raises(UsageMissing):
        await sender.ask(provider, CHAT)


@each_sender
async def test_a_transport_can_be_turned_off(sender, provider, traces, monkeypatch):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", f"spanledger_{sender.library}")
    traces.instrument()
    await sender.ask(provider, CHAT)
    assert (len(provider.bill), traces.spans) == (1, [])


@each_wire
async def test_content_is_captured_when_asked_for(wire, provider, traces, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "span_only")
    traces.instrument()
    await REQUESTS.ask(provider, wire, True, tools=["search"], rounds=[[("call-1", "search")]])
    span = traces.one("model_call")
    assert all(word in span["gen_ai.input.messages"] for word in ("a private question", "a private result"))
    assert "Here is the answer." in span["gen_ai.output.messages"]
    assert [tool["name"] for tool in json.loads(span["gen_ai.tool.definitions"])] == ["search"]
