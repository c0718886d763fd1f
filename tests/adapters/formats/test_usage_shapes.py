"""Usage as compatible servers and beta features report it, and as no server should."""

import copy
import json

import pytest
import scripted_formats as formats
from calling import BetaMessages, Responses
from hypothesis import given
from hypothesis import strategies as st
from json_values import JSON, places, seeded
from scripted_provider import Reply

from spanledger._adapters.formats.body import Body
from spanledger._adapters.http import routes

USAGE = {"prompt_tokens": 100, "completion_tokens": 20}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"usage": USAGE}, {"input_tokens": 100, "output_tokens": 20}),
        ({"x_vendor": {"usage": USAGE}}, {"input_tokens": 100, "output_tokens": 20}),
        ({"usage": USAGE | {"total_tokens": 150}}, {"output_tokens": 50}),
        ({"usage": USAGE | {"total_tokens": 7}}, {"output_tokens": 20}),
        ({"usage": USAGE | {"prompt_cache_hit_tokens": 60}}, {"input_tokens": 100, "cache_read.input_tokens": 60}),
        ({"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 900}}}, {"cache_read.input_tokens": 100}),
        ({"usage": USAGE | {"completion_tokens_details": {"reasoning_tokens": 5}}}, {"reasoning.output_tokens": 5}),
        ({"usage": USAGE | {"prompt_tokens_details": None, "total_tokens": None}}, {"input_tokens": 100}),
    ],
)
def test_a_compatible_servers_usage_is_read_once(extra, expected, stream, api, provider, traces):
    provider.play(Reply(reports_usage=False, extra=extra))  # In a stream, every chunk repeats it.
    list(api.create(stream=stream))
    call = traces.one("model_call")
    assert {name: call[f"gen_ai.usage.{name}"] for name in expected} == expected


def test_a_gateways_own_cost_is_preferred(api, provider, traces):
    provider.play(Reply(extra={"usage": USAGE | {"cost": 0.125}}))
    api.create()
    assert traces.one("model_call")["cost_usd"] == 0.125


def test_a_bare_total_is_taken_for_the_input_and_flagged(api, provider, traces):
    provider.play(Reply(extra={"usage": {"total_tokens": 12}}))
    api.client.embeddings.create(model="embedder", input="text")
    assert traces.one("model_call")["usage.estimated_input_tokens"] == 12


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_response_is_failed_and_billed(stream, provider, traces):
    provider.play(Reply(extra={"status": "failed", "error": {"code": "server_error", "message": "private"}}))
    list(Responses().create(stream=stream))
    assert traces.outline() == ["chat gpt-4o [failed]"]
    traces.check_bill(provider)


def test_each_of_anthropics_iterations_is_priced_as_its_own_model(provider, traces):
    part = {"input_tokens": 1000, "output_tokens": 100}
    kinds = ({"type": "compaction"}, {"type": "advisor_message", "model": "claude-opus-4-1"}, {"type": "message"})
    provider.play(Reply(extra={"usage": part | {"iterations": [part | kind for kind in kinds]}}))
    BetaMessages().create()
    call = traces.one("model_call")
    # Haiku 4.5 at 1 and 5 dollars twice, and Opus 4.1 at 15 and 75.
    assert (call.tokens, call["cost_usd"]) == ((3000, 300), 0.0255)
    assert json.loads(call["usage.by_model"])["claude-opus-4-1"]["cost_usd"] == 0.0225


def test_a_refusal_that_anthropics_middleware_hides_is_billed(provider, traces):
    middleware = getattr(pytest.importorskip("anthropic"), "BetaRefusalFallbackMiddleware", None)
    if middleware is None:
        pytest.skip("this release of the client has no middleware")
    provider.play(Reply(input=77, extra={"stop_reason": "refusal"}), Reply(input=10))
    reply = BetaMessages(middleware=[middleware([{"model": "claude-opus-4-1"}])]).create()
    assert (reply.stop_reason, len(provider.bill)) == ("end_turn", 2)
    traces.check_bill(provider)


@pytest.mark.slow
@pytest.mark.parametrize("route", formats.FORMATS)
@seeded
@given(data=st.data())
def test_no_body_breaks_a_reader_or_makes_a_negative_count(route, data):
    tools = data.draw(st.sampled_from([[], [("search", {})]]))
    reply = Reply(id="r", model="m", input=90, output=9, cached=5, tools=tools, call_ids=["c"] * len(tools))
    whole, events = formats.FORMATS[route]
    stream = events is not None and data.draw(st.booleans())
    sent = [*filter(None, events(reply, {"stream_options": {"include_usage": True}}))] if stream else [whole(reply)]
    sent = copy.deepcopy(sent)
    for _ in range(data.draw(st.integers(1, 4))):
        holder, key = data.draw(st.sampled_from(list(places(sent))))
        holder[key] = data.draw(JSON)
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in sent) if stream else json.dumps(sent[0])

    body = Body(routes.of_sdk("POST", f"/v1{route}").wire_format, read_all_events=data.draw(st.booleans()))
    body.add(text.encode()[: data.draw(st.none() | st.integers(0, len(text)))])
    for usage in body.reply().usage:
        assert 0 <= usage.cache_read + usage.cache_write <= usage.input
        assert 0 <= usage.reasoning <= usage.output


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_events_are_read_however_the_bytes_are_cut(line_end):
    reply = Reply("é " * 20, id="r", model="m", input=90, output=9, call_ids=[])
    events = filter(None, formats.chat_events(reply, {"stream_options": {"include_usage": True}}))
    text = "".join(f": ping\ndata:{json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    body = Body(routes.of_sdk("POST", "/chat/completions").wire_format, read_all_events=False)
    for byte in text.replace("\n", line_end).encode():
        body.add(bytes([byte]))
    assert [(usage.input, usage.output) for usage in body.reply().usage] == [(90, 9)]


@pytest.mark.parametrize("odd", [float("nan"), float("-inf"), "\ud83d", 10**30], ids=ascii)
def test_json_that_only_pythons_parser_takes_is_read_as_the_client_reads_it(odd, api, provider, traces):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Yes"}}
    body = json.dumps({"model": "gpt-4o", "choices": [choice], "odd": odd, "usage": USAGE})
    provider.play(Reply(body=body.encode(), headers={"content-type": "application/json"}))
    assert api.create().usage.prompt_tokens == 100
    assert traces.one("model_call").tokens == (100, 20)
