"""Streams that the scripted provider does not make, over a transport in memory."""

import gzip
import importlib
import json

import pytest
from calling import MESSAGES

openai = pytest.importorskip("openai")
http = importlib.import_module(openai.DefaultHttpxClient.__mro__[1].__module__)

USAGE = {"choices": [], "usage": {"prompt_tokens": 90, "completion_tokens": 9}}


def say(text=None, finish=None, index=0):
    return {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": finish}]}


def stream_of(*events, zipped=False, **options):
    data = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    data = gzip.compress(data) if zipped else data
    headers = {"content-type": "text/event-stream", **({"content-encoding": "gzip"} if zipped else {})}
    pieces = [data[at : at + 16] for at in range(0, len(data), 16)]
    transport = http.MockTransport(lambda request: http.Response(200, headers=headers, content=iter(pieces)))
    client = openai.OpenAI(api_key="unused", http_client=http.Client(transport=transport))
    return client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=True, **options)


def test_a_compressed_stream_is_read(traces):
    assert len(list(stream_of(say("Yes"), say(finish="stop"), USAGE, zipped=True))) == 2
    assert traces.one("model_call").tokens == (90, 9)


def test_a_compressed_stream_that_is_closed_early_is_estimated(traces):
    with stream_of(*(say(f"word {n}") for n in range(500)), zipped=True) as stream:
        next(stream)
    assert traces.one("model_call")["usage.estimated_output_tokens"] > 0


def test_a_stream_that_ends_cleanly_but_early_has_failed(traces):
    assert len(list(stream_of(say("Half an")))) == 1
    call = traces.one("model_call")
    assert (call["error.type"], call["usage.source"]) == ("stream_ended_early", "estimated")


def test_an_error_in_the_stream_reaches_the_app_after_the_chunks_before_it(traces):
    stream = stream_of(say("Yes"), say(finish="stop"), {"error": {"message": "private"}})
    assert [next(stream).choices[0].finish_reason for _ in range(2)] == [None, "stop"]
    with pytest.raises(openai.APIError):
        next(stream)
    assert (traces.one("model_call")["error.type"], traces.one("model_call")["usage.source"]) == (
        "openai.APIError",
        "estimated",
    )


def test_the_first_of_two_choices_to_finish_does_not_end_the_call(traces):
    stream = stream_of(say("A", "stop"), say("B", index=1), say(finish="length", index=1), USAGE, n=2)
    next(stream)
    assert traces.spans == []
    assert len(list(stream)) == 2
    call = traces.one("model_call")
    assert (call.tokens, call["gen_ai.response.finish_reasons"]) == ((90, 9), ("stop", "length"))


def test_a_running_count_is_overwritten_and_is_no_final_figure_for_a_dropped_stream(traces):
    counts = [say("word") | {"usage": {"prompt_tokens": 90, "completion_tokens": n}} for n in (5, 12, 11)]
    list(stream_of(*counts, say(finish="stop")))
    with stream_of(*counts, say(finish="stop")) as stream:
        next(stream)
    whole, dropped = traces.of("model_call")
    assert whole.tokens == (90, 11)
    assert (dropped["usage.source"], dropped["usage.estimated_input_tokens"]) == ("estimated", 90)
