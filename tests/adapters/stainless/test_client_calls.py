"""Calls that are not streamed."""

import asyncio
import pickle
import threading

import pydantic
import pytest
from calling import MESSAGES, BetaMessages, Chat, Messages, Responses, client_of, done, each_api, entered
from opentelemetry.trace import SpanKind
from scripted_provider import ERROR_TEXT, Reply


class Answer(pydantic.BaseModel):
    number: int


@each_api(Chat, Responses, Messages, BetaMessages)
@pytest.mark.parametrize("way", ["plain", "raw", "streaming response"])
async def test_a_call_is_one_span_with_its_bill(api, way, provider, traces):
    provider.play(Reply(input=1000, output=100, cached=400))
    if way == "plain":
        reply = await done(api.create())
    elif way == "raw":
        reply = await done((await done(api.resource.with_raw_response.create(**api.arguments()))).parse())
    else:
        async with entered(api.resource.with_streaming_response.create(**api.arguments())) as response:
            reply = await done(response.parse())

    (span,) = traces.spans
    assert (span.name, span.raw.kind, span["outcome"]) == (f"chat {api.model}", SpanKind.CLIENT, "completed")
    assert span.tokens == (1000, 100)
    assert span["gen_ai.usage.cache_read.input_tokens"] == 400
    assert (span["gen_ai.response.id"], span["gen_ai.response.model"]) == (reply.id, reply.model)
    assert (span["gen_ai.provider.name"], span["server.address"]) == (api.package, "127.0.0.1")
    assert (span["request_id"], span["http.response.status_code"], span["attempts"]) == ("request-1", 200, 1)
    # Dollars for a million tokens in, cached and out: gpt-4o 2.50, 1.25, 10; Claude Haiku 4.5 1, 0.10, 5.
    assert span["cost_usd"] == {"openai": 0.003, "anthropic": 0.00114}[api.package]


@each_api()
async def test_the_app_gets_the_clients_own_object(api, traces):
    reply = await done(api.create())
    assert type(reply).__module__.startswith(f"{api.package}.types")
    assert pickle.loads(pickle.dumps(reply)) == reply


@each_api()
async def test_retries_are_attempts_under_one_call(api, provider, traces):
    provider.play(Reply(status=429), Reply(status=500))
    await done(api.create())

    call = traces.one("model_call")
    tries = [(span["http.response.status_code"], span["request_id"], span.facts.category) for span in call.children]
    assert tries == [(429, "request-1", "rate_limit"), (500, "request-2", "provider")]
    assert (call["attempts"], call["outcome"], call["request_id"]) == (3, "completed", "request-3")
    traces.check_bill(provider)


@each_api()
async def test_a_refused_call_costs_nothing_and_keeps_typed_facts(api, provider, traces):
    provider.script = lambda asked: Reply(status=429, headers={"retry-after-ms": "20"})
    with pytest.raises(api.module.RateLimitError) as raised:
        await done(api.create())

    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"], call.is_error) == ("failed", "none", True)
    assert call["error.type"] == f"{api.package}.RateLimitError"
    assert call.facts.to_dict() == {
        "v": 1,
        "category": "rate_limit",
        "retry": {"attempts": 3, "retryable": True, "after_s": 0.02},
        "receipts": ["request-1", "request-2", "request-3"],
        "effects": "none",
    }
    assert ERROR_TEXT in str(raised.value)
    assert not any(ERROR_TEXT in span.raw.to_json() for span in traces.spans)


@each_api()
async def test_an_attempt_that_timed_out_makes_the_total_inexact(api, provider, traces):
    release = threading.Event()
    provider.play(Reply(wait=release.wait))
    api.client._calculate_retry_timeout = lambda *arguments: 0
    with traces.tracer.start_as_current_span("job"):
        await done(api.create(timeout=0.5))
    release.set()

    assert traces.of("attempt")[0].facts.category == "timeout"
    assert traces.one("model_call")["usage.source"] == "provider"
    assert traces.named("job")["total.exact"] is False


@pytest.mark.parametrize("kind", [Chat, Messages], ids=["openai", "anthropic"])
def test_a_call_that_never_left_costs_nothing(kind, provider, traces):
    api = kind(max_retries=1)
    provider.__exit__()
    with pytest.raises(api.module.APIConnectionError):
        api.create()
    call = traces.one("model_call")
    assert (call["usage.source"], call.facts.category, call["attempts"]) == ("none", "connection", 2)
    assert call.get("usage.uncertain") is None


@pytest.mark.parametrize("kind", [Chat, Messages], ids=["openai", "anthropic"])
async def test_a_call_cancelled_after_it_was_sent_is_estimated(kind, provider, traces):
    arrived, release = threading.Event(), threading.Event()
    provider.play(Reply(wait=lambda: (arrived.set(), release.wait())))
    task = asyncio.create_task(kind(is_async=True).create())
    await asyncio.to_thread(arrived.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()

    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"], call.is_error) == ("cancelled", "estimated", False)
    assert call["usage.estimated_input_tokens"] > 0


@each_api()
@pytest.mark.parametrize("truncated", [False, True])
async def test_usage_survives_a_parse_error(api, truncated, provider, traces):
    provider.play(Reply("not JSON", truncated=truncated))
    if api.package == "anthropic" and not hasattr(api.resource, "parse"):
        pytest.skip("this release of the client cannot parse")
    resource = api.resource if hasattr(api.resource, "parse") else api.client.beta.chat.completions
    option = {Chat: "response_format", Responses: "text_format", Messages: "output_format"}[type(api)]
    with pytest.raises((pydantic.ValidationError, getattr(api.module, "LengthFinishReasonError", ValueError))):
        await done(resource.parse(**api.arguments(**{option: Answer})))

    call = traces.one("model_call")
    assert (call["outcome"], call.facts.category) == ("incomplete" if truncated else "failed", "output")
    traces.check_bill(provider)


@each_api()
async def test_a_truncated_answer_is_incomplete(api, provider, traces):
    provider.play(Reply(truncated=True))
    await done(api.create())
    assert traces.outline() == [f"chat {api.model} [output_truncated]"]
    assert traces.one("model_call").is_error


@each_api()
async def test_missing_usage_is_estimated_and_not_zero(api, provider, traces):
    provider.play(Reply("word " * 100, reports_usage=False))
    await done(api.create())
    call = traces.one("model_call")
    assert (call["usage.source"], call.get("gen_ai.usage.input_tokens")) == ("estimated", None)
    assert 80 <= call["usage.estimated_output_tokens"] <= 130
    assert call["cost_usd"] > 0


@each_api()
async def test_a_reported_zero_is_kept(api, provider, traces):
    provider.play(Reply("", input=12, output=0))
    await done(api.create())
    call = traces.one("model_call")
    assert (call["usage.source"], call.tokens) == ("provider", (12, 0))


@each_api(Chat, Messages)
async def test_an_iterator_of_messages_reaches_the_provider_whole(api, provider, traces):
    provider.play(Reply(reports_usage=False))
    await done(api.create(iter([{"role": "user", "content": "word " * 100}])))
    assert len(provider.requests[0].question) == 500
    assert traces.one("model_call")["usage.estimated_input_tokens"] > 80


def test_the_model_in_extra_body_is_the_one_that_is_named(api, traces):
    api.create(extra_body={"model": "gpt-4o-mini"})
    assert traces.outline() == ["chat gpt-4o-mini"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_openai_on_azure_is_priced_by_the_model_behind_the_deployment(is_async, provider, traces):
    provider.play(Reply(model="gpt-4o-2024-08-06", input=1000, output=100))
    client = client_of("openai", is_async, "AzureOpenAI", azure_endpoint=provider.url, api_key="k", api_version="1")
    await done(client.chat.completions.create(model="my-deployment", messages=MESSAGES))
    call = traces.named("chat my-deployment")
    assert (call["gen_ai.provider.name"], call["cost_usd"]) == ("azure.ai.openai", 0.0035)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_legacy_completions_are_billed(api, stream, provider, traces):
    list(api.client.completions.create(model="gpt-3.5-turbo-instruct", prompt="Once", stream=stream))
    assert traces.outline() == ["text_completion gpt-3.5-turbo-instruct"]
    traces.check_bill(provider)


def test_embeddings_are_billed_but_are_not_model_calls(api, provider, traces):
    provider.play(Reply(input=1_000_000))
    with traces.tracer.start_as_current_span("job"):
        api.client.embeddings.create(model="text-embedding-3-small", input="text")
    job = traces.named("job")
    assert (job.tokens, job["total.cost_usd"], job["total.model_calls"]) == ((1_000_000, 0), 0.02, 0)


def test_a_route_that_bills_nothing_gets_no_span(provider, traces):
    Messages().resource.count_tokens(model="claude-haiku-4-5", messages=MESSAGES)
    assert len(provider.requests) == 1
    assert traces.spans == []
