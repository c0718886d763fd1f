"""The clients of Google, Ollama, Groq, Mistral and Hugging Face."""

import pytest
from calling import MESSAGES, done, drained
from scripted_provider import Reply, agent_script
from sending import gemini, streamed_or_not

import spanledger
from spanledger import Budget, BudgetExhausted

pytestmark = pytest.mark.integration

FLASH = "gemini-2.5-flash"
sync_or_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def search(query: str) -> str:
    """Searches."""
    return "found"


def by_gemini(provider, stream, is_async, **options):
    client = gemini(provider)
    models = (client.aio if is_async else client).models
    return client, (models.generate_content_stream if stream else models.generate_content)(
        model=FLASH, contents="Hi", **options
    )


def by_interactions(provider, stream, is_async):
    client = gemini(provider)
    return client, (client.aio if is_async else client).interactions.create(model=FLASH, input="Hi", stream=stream)


def by_ollama(provider, stream, is_async):
    ollama = pytest.importorskip("ollama")
    client = (ollama.AsyncClient if is_async else ollama.Client)(host=provider.url)
    return client, client.chat("llama3.1", MESSAGES, stream=stream)


def by_groq(provider, stream, is_async):
    groq = pytest.importorskip("groq")
    client = (groq.AsyncGroq if is_async else groq.Groq)(base_url=provider.url, api_key="unused")
    provider.play(Reply(input=9, output=4, extra={"x_groq": {"usage": {"prompt_tokens": 9, "completion_tokens": 4}}}))
    return client, client.chat.completions.create(model="llama-3.3-70b-versatile", messages=MESSAGES, stream=stream)


def by_mistral(provider, stream, is_async):
    client = pytest.importorskip("mistralai.client").Mistral(server_url=provider.url, api_key="unused")
    provider.play(
        Reply(input=9, output=4, extra={"usage": {"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 13}})
    )
    method = getattr(client.chat, ("stream" if stream else "complete") + "_async" * is_async)
    return client, method(model="mistral-small-latest", messages=MESSAGES)


def by_hugging_face(provider, stream, is_async):
    hub = pytest.importorskip("huggingface_hub")
    client = (hub.AsyncInferenceClient if is_async else hub.InferenceClient)(base_url=provider.url, token="unused")
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    return client, client.chat_completion(MESSAGES, model="some/model", **options)


each_client = pytest.mark.parametrize(
    "call", [by_gemini, by_interactions, by_ollama, by_groq, by_mistral, by_hugging_face]
)


async def finish(call, provider, stream, is_async, **options):
    _client, result = call(provider, stream, is_async, **options)  # Some clients close when they are dropped.
    result = await done(result)
    return await drained(result) if stream else result


@each_client
@streamed_or_not
@sync_or_async
async def test_a_call_is_counted_once(call, stream, is_async, provider, traces):
    with spanledger.turn() as turn:
        assert await finish(call, provider, stream, is_async)
    assert (turn.report.outcome, turn.report.usage.model_calls) == ("completed", 1)
    traces.check_bill(provider)


@each_client
@sync_or_async
async def test_a_refusal_reaches_the_app_as_itself(call, is_async, provider, traces):
    with pytest.raises(BudgetExhausted) as raised, spanledger.turn(budget=Budget(model_calls=0, action="stop")):
        await finish(call, provider, False, is_async)
    assert (provider.requests, spanledger.report_of(raised.value).reason) == ([], "budget_exhausted")
    assert len(traces.of("model_call")) == 1


@streamed_or_not
@sync_or_async
async def test_geminis_automatic_function_calling_is_a_turn(stream, is_async, provider, traces):
    provider.script = agent_script(rounds=2)
    await finish(by_gemini, provider, stream, is_async, config={"tools": [search]})
    call, round_ = f"  generate_content {FLASH}", ["  tool_round", "    execute_tool search"]
    assert traces.outline() == ["invoke_agent loop", call, *round_, call, *round_, call]
    traces.check_bill(provider)


def test_a_refusal_that_a_library_wraps_without_a_cause_is_still_found(provider, traces):
    traces.instrument(budgets=[Budget(per="all", model_calls=0, action="stop")])

    def library():
        try:
            by_ollama(provider, False, False)
        except Exception:
            raise OSError("the provider is down")  # noqa: B904

    with pytest.raises(OSError, match="down") as raised:
        library()
    assert spanledger.report_of(raised.value).reason == "budget_exhausted"
