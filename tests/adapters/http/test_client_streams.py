import asyncio
import gc
import threading

import pytest
from calling import BetaMessages, Chat, Messages, Responses, done, drained, each_api, entered, first, plain
from scripted_provider import Reply

import spanledger


def open_helper(api, **options):
    resource = api.resource if hasattr(api.resource, "stream") else api.client.beta.chat.completions
    return entered(resource.stream(**api.arguments(**options)))


async def settle():
    """Lets the event loop finalise what the collector has found."""
    for _ in range(3):
        gc.collect()
        await asyncio.sleep(0.01)


@each_api(Chat, Responses, Messages, BetaMessages)
@pytest.mark.parametrize("way", ["plain", "with", "helper", "raw", "streaming response"])
async def test_a_stream_has_its_usage_though_the_app_did_not_ask(api, way, provider, traces):
    arguments = api.arguments(stream=True)
    if way == "plain":
        await drained(await done(api.create(stream=True)))
    elif way == "with":
        async with entered(await done(api.create(stream=True))) as stream:
            await drained(stream)
    elif way == "helper":
        async with open_helper(api) as stream:
            await drained(stream)
    elif way == "raw":
        await drained(await done((await done(api.resource.with_raw_response.create(**arguments))).parse()))
    else:
        asked = {"stream_options": {"include_usage": True}} if type(api) is Chat else {}
        async with entered(api.resource.with_streaming_response.create(**arguments, **asked)) as response:
            await drained(response.iter_lines())

    (span,) = traces.spans
    assert (span["outcome"], span["gen_ai.request.stream"]) == ("completed", True)
    assert span["gen_ai.response.time_to_first_chunk"] > 0
    traces.check_bill(provider)


@each_api()
@pytest.mark.parametrize("tools", [[], ["search", "fetch"]])
async def test_the_app_gets_the_same_stream_and_chunks_as_without_us(api, tools, provider, traces):
    provider.script = lambda asked: Reply(id="same", tools=tools, call_ids=["a", "b"][: len(tools)])
    traced = await done(api.create(stream=True))
    seen = await drained(traced)
    spanledger.uninstrument()
    bare = await done(api.create(stream=True))
    assert type(traced) is type(bare)
    assert [plain(chunk) for chunk in seen] == [plain(chunk) for chunk in await drained(bare)]


@each_api(Chat)
async def test_the_usage_chunk_is_shown_to_an_app_that_asked(api, traces):
    chunks = await drained(await done(api.create(stream=True, stream_options={"include_usage": True})))
    assert chunks[-1].usage.total_tokens == sum(traces.one("model_call").tokens)


@each_api(Chat)
async def test_an_app_that_stops_at_the_finish_reason_still_has_exact_usage(api, provider, traces):
    stream = await done(api.create(stream=True))
    while not (await first(stream)).choices[0].finish_reason:
        pass
    assert traces.outline() == ["chat gpt-4o"]
    traces.check_bill(provider)


@pytest.mark.parametrize("why", ["explicit false", "setting", "raw bytes"])
def test_usage_is_not_asked_for(why, api, provider, traces):
    if why == "setting":
        traces.instrument(stream_usage=False)
    options = {"stream_options": {"include_usage": False}} if why == "explicit false" else {}
    if why == "raw bytes":
        with api.resource.with_streaming_response.create(**api.arguments(stream=True)) as response:
            response.read()
    else:
        list(api.create(stream=True, **options))
    assert provider.requests[0].body.get("stream_options") == options.get("stream_options")
    assert traces.outline() == ["chat gpt-4o"]
    traces.check_bill(provider, estimated=1)


def test_our_usage_chunk_is_hidden_from_an_app_that_relays_the_bytes(api, provider, traces):
    relayed = b"".join(api.create(stream=True).response.iter_bytes())
    assert relayed.endswith(b"data: [DONE]\n\n")
    assert b"usage" not in relayed
    traces.check_bill(provider)


@each_api(Chat)
async def test_a_server_that_refuses_the_usage_option_is_asked_only_once(api, provider, traces):
    refusal = Reply(status=422, error="extra field: stream_options")
    provider.script = lambda asked: refusal if "stream_options" in asked.body else Reply()
    for _ in range(2):
        assert await drained(await done(api.create(stream=True)))
    assert ["stream_options" in asked.body for asked in provider.requests] == [True, False, False]
    assert traces.outline() == ["chat gpt-4o", "  attempt [failed]", "chat gpt-4o"]


def test_a_bad_request_for_another_reason_is_not_sent_again(api, provider, traces):
    provider.play(Reply(status=400))
    with pytest.raises(api.module.BadRequestError):
        api.create(stream=True)
    assert len(provider.requests) == 1


@each_api()
@pytest.mark.parametrize("way", ["close", "leave with", "leave helper", "drop", "drop unread"])
async def test_a_stream_that_is_given_up_ends_once_with_an_estimate(api, way, provider, traces):
    release = threading.Event()
    provider.play(Reply(input=777, stall=release.wait))
    if way == "leave helper":
        async with open_helper(api) as stream:
            await first(stream)
    elif way == "leave with":
        async with entered(await done(api.create(stream=True))) as stream:
            await first(stream)
    else:
        stream = await done(api.create(stream=True))
        if way != "drop unread":
            await first(stream)
        if way == "close":
            await done(stream.close())
        else:
            del stream
            await settle()
    release.set()

    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"], call.is_error) == ("cancelled", "estimated", False)
    if api.package == "anthropic" and way != "drop unread":
        assert call["usage.estimated_input_tokens"] == 777


@each_api()
async def test_a_stream_that_is_left_can_be_read_on_later(api, provider, traces):
    stream = await done(api.create(stream=True))
    await first(stream)
    gc.collect()
    assert traces.spans == []
    await drained(stream)
    traces.check_bill(provider)


@each_api()
async def test_a_cut_stream_fails_with_the_same_error_as_without_us(api, provider, traces):
    provider.script = lambda asked: Reply(cut=True)
    errors = []
    for _ in range(2):
        with pytest.raises(Exception, match=r"(?i)connection") as raised:
            await drained(await done(api.create(stream=True)))
        errors.append(raised.type)
        spanledger.uninstrument()

    assert errors[0] is errors[1]
    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"], call.facts.category) == ("failed", "estimated", "connection")
    assert call["usage.estimated_output_tokens"] >= 1


@pytest.mark.parametrize("kind", [Chat, Responses, Messages], ids=["openai", "openai-responses", "anthropic"])
async def test_a_task_cancelled_while_it_waits_for_a_chunk_is_cancelled(kind, provider, traces):
    stalled, release = threading.Event(), threading.Event()
    provider.play(Reply(stall=lambda: (stalled.set(), release.wait())))
    task = asyncio.create_task(drained(await kind(is_async=True).create(stream=True)))
    await asyncio.to_thread(stalled.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()
    await settle()
    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"]) == ("cancelled", "estimated")


@each_api()
async def test_a_truncated_stream_is_incomplete_with_exact_usage(api, provider, traces):
    provider.play(Reply(truncated=True))
    await drained(await done(api.create(stream=True)))
    assert traces.outline() == [f"chat {api.model} [output_truncated]"]
    traces.check_bill(provider)


@each_api()
async def test_a_stream_longer_than_what_is_kept_in_memory_is_exact(api, provider, traces):
    provider.play(Reply(("x" * 5000 + " ") * 300))
    await drained(await done(api.create(stream=True)))
    assert traces.outline() == [f"chat {api.model}"]
    traces.check_bill(provider)


def test_a_turn_that_ends_while_the_app_holds_a_stream_is_not_exact(api, provider, traces):
    with spanledger.turn("answer") as turn:
        stream = api.create(stream=True)
        next(stream)
    assert turn.report.usage.estimated_tokens > 0
    assert not turn.report.usage.exact
    list(stream)
    assert traces.one("model_call").parent.name == "invoke_agent answer"
    assert traces.one("model_call").tokens == (provider.bill[0].input, provider.bill[0].output)
