"""No request or response breaks a reader, and none makes it keep much."""

import copy
import json

import canned
import pytest
import scripted_other_formats as other
from hypothesis import given, settings
from hypothesis import strategies as st
from json_values import JSON, places, seeded
from scripted_provider import Reply
from sending import WIRES, ConverseWire, GeminiWire, OllamaWire, each_wire

from spanledger._adapters.formats import body as body_module
from spanledger._adapters.formats.batches import AnthropicBatchResults
from spanledger._adapters.formats.body import Body
from spanledger._adapters.formats.openai_realtime import Realtime
from spanledger._adapters.http import routes
from spanledger._core import estimate, finish_reasons, prompts
from spanledger._core.facts import Endpoint

REPLY = Reply(id="r", model="m", input=90, output=9, cached=5, tools=[("search", {})], call_ids=["c"])
MEDIA = {"input_tokens": 9, "output_tokens": 5, "input_token_details": {"audio_tokens": 4, "cached_tokens": 2}}
SAMPLES = [
    {"usage": MEDIA, "svg_usage": MEDIA | {"model": "m"}, "type": "image_generation.completed"},
    {"usage": {"seconds": 3, "prompt_tokens": 1}, "usage_info": {"pages_processed": 1}, "prompt_eval_count": 3},
    {
        "id": "b",
        "status": "completed",
        "endpoint": "/v1/images/edits",
        "usage": MEDIA,
        "request_counts": {"completed": 1},
    },
    {"type": "response.done", "response": {"status": "incomplete", "status_details": {"reason": "x"}, "usage": MEDIA}},
    {"result": {"type": "succeeded", "message": canned.message(usage={"inference_geo": "us"})}},
    {"predictions": [{"embeddings": {"statistics": {"token_count": 3}}}], "usageMetadata": {"promptTokenCount": 3}},
    {"results": [{"outputText": "x", "completionReason": "FINISH"}], "amazon-bedrock-guardrailAction": "NONE"},
]
READERS = sorted(
    {rule.wire_format for rule in routes.ROUTE_RULES if rule.wire_format.operation != "other"}
    | {Realtime, AnthropicBatchResults},
    key=str,
)


def format_of(wire):
    return routes.find("POST", "gateway.test", wire.path()).wire_format


def scripted(wire):
    return next(format_ for route, format_ in other.FORMATS.items() if route in wire.path())


def damaged(value, data):
    value = copy.deepcopy(value)
    for _ in range(data.draw(st.integers(1, 4))):
        holder, key = data.draw(st.sampled_from(list(places(value))))
        holder[key] = data.draw(JSON)
    return value


def check(wire_format, sent, data):
    body = Body(wire_format, data.draw(st.sampled_from([None, {"x-amzn-bedrock-input-token-count": "3"}])))
    at = data.draw(st.integers(0, len(sent)))
    body.add(
        data.draw(st.sampled_from([sent, sent[:at], sent[:at] + data.draw(st.binary(max_size=4)) + sent[at + 2 :]]))
    )
    body.ended()
    reply = body.reply()
    assert finish_reasons.ending_of(reply)
    assert estimate.output_tokens(reply) >= 0
    for usage in reply.usage:
        assert 0 <= usage.cache_read + usage.cache_write <= usage.input
        assert 0 <= usage.reasoning <= usage.output
        assert all(amount > 0 for amount in usage.other_units().values())


@pytest.mark.slow
@each_wire
@seeded
@given(data=st.data())
def test_no_damaged_reply_breaks_a_text_formats_reader(wire, data):
    whole, events, frame = scripted(wire)
    if data.draw(st.booleans()):
        sent = json.dumps(damaged([whole(REPLY)], data)[0]).encode()
    else:
        items = damaged([*filter(None, events(REPLY, wire.body(True)))], data)
        framed = [item for item in items if isinstance(item, dict) and (frame is not other.aws_frame or len(item) == 1)]
        sent = b"".join(frame(item) for item in framed if frame is not other.aws_frame or str([*item]).isascii())
    check(format_of(wire), sent, data)


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", READERS, ids=lambda kind: kind.__name__)
@seeded
@given(data=st.data())
def test_no_reader_is_broken_by_another_formats_reply(wire_format, data):
    (sample,) = damaged([data.draw(st.sampled_from(SAMPLES))], data)
    check(wire_format, data.draw(st.sampled_from([b"%s", b"data: %s\n\n"])) % json.dumps(sample).encode(), data)


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", READERS, ids=lambda kind: kind.__name__)
@seeded
@given(data=st.data())
def test_no_request_breaks_a_reader(wire_format, data):
    wire = data.draw(st.sampled_from(WIRES))
    more = {"model": "m", "requests": [{"params": {"model": "m"}}], "instances": [{"content": "x"}], "options": {}}
    request = wire_format.request(
        damaged(wire.body(tools=["a"], rounds=[[("c", "a")]]) | more, data), Endpoint("x"), False
    )
    assert all(isinstance(id_, str) for id_ in request.answers_in(request.prompt.messages))
    assert prompts.measure(request.prompt).size >= 0


@pytest.mark.slow
@each_wire
@seeded
@given(step=st.integers(1, 300), compact=st.integers(1, 500))
def test_a_stream_gives_the_same_reply_however_it_is_cut_and_compacted(wire, step, compact):
    _, events, frame = scripted(wire)
    sent = b"".join(map(frame, filter(None, events(REPLY, wire.body(True)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_module, "COMPACT_BYTES", compact)
        body = Body(format_of(wire))
        for at in range(0, len(sent), step):
            body.add(sent[at : at + step])
        reply = body.reply()
    assert ([(usage.input, usage.output) for usage in reply.usage], reply.final_usage) == ([(90, 9)], True)
    assert [request.name for request in reply.tool_requests] == ["search"]


@pytest.mark.parametrize("wire", [GeminiWire(), ConverseWire(), OllamaWire()], ids=["sse", "aws", "lines"])
def test_of_a_long_stream_little_is_kept_and_its_estimate_is_whole(wire):
    _, events, frame = scripted(wire)
    text = Reply("word" * 25_000, id="r", model="m", input=90, output=9, call_ids=[])
    piece, body = next(frame(e) for e in events(text, {}) if "wordword" in str(e)), Body(format_of(wire))
    for _ in range(100):
        body.add(piece)
    reply = body.reply()
    assert len("".join(reply.text)) < 2_200_000
    assert estimate.output_tokens(reply) == pytest.approx(10_000_000 / 4.6, rel=0.01)


@pytest.mark.parametrize(
    "wire", [wire for wire in WIRES if format_of(wire).event_markers], ids=lambda wire: type(wire).__name__
)
def test_skipping_a_streams_plain_text_loses_nothing_in_its_middle(wire):
    _, events, frame = scripted(wire)
    framed = [frame(event) for event in events(REPLY, wire.body(True)) if event]
    padding = b": ping\n\n" * 10
    replies = []
    for read_all_events in (True, False):
        body = Body(format_of(wire), read_all_events=read_all_events)
        body.add(framed[0] + padding + b"".join(framed[1:-3]) + padding + b"".join(framed[-3:]))
        reply = body.reply()
        replies.append((reply.usage, reply.finish_reasons, reply.tool_requests))
    assert replies[0] == replies[1]
    assert [request.name for request in reply.tool_requests] == ["search"]


@settings(seeded, max_examples=25)
@given(sizes=st.lists(st.sampled_from([0, 1, 200, 20_000]), max_size=100), stop=st.integers(0, 100))
def test_a_tee_passes_each_chunk_on_as_it_comes_and_keeps_few(sizes, stop):
    sent = [b":" * size + b"\n\n" if size else b"" for size in sizes]
    source = (chunk for chunk in sent)
    body = Body(format_of(GeminiWire()))
    arrivals = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_module, "COMPACT_BYTES", 1000)
        chunks = body.tee(source, lambda: arrivals.append(True))
        for number, expected in enumerate(sent[:stop], 1):
            assert next(chunks) is expected
            assert bool(arrivals) == any(sent[:number])
            assert sum(map(len, body._chunks[: -body_module._UNCOUNTED_CHUNKS])) <= 1000
    assert list(source) == sent[stop:]


def test_an_event_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(body_module, "MAX_KEPT", 1 << 20)
    body = Body(format_of(GeminiWire()))
    for _ in range(5):
        body.add(b"data: word " * 100_000)
    with pytest.raises(ValueError, match="one event"):
        body.reply()
