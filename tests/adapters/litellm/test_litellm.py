"""LiteLLM, with its Router and the routes that it sends from Rust."""

import asyncio
from functools import partial

import pytest
from calling import CLAUDE, MESSAGES, done, drained
from scripted_provider import Reply
from sending import AWS, NOVA, streamed_or_not

import spanledger
from spanledger import Budget, BudgetExhausted

STOP_AT_ONCE = Budget(model_calls=0, action="stop")
sync_or_async = pytest.mark.parametrize("prefix", ["", "a"], ids=["sync", "async"])
pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def litellm(provider, traces, monkeypatch):
    module = pytest.importorskip("litellm")
    monkeypatch.setenv("ANTHROPIC_API_BASE", provider.url)
    monkeypatch.setattr(module, "suppress_debug_info", True)
    module.in_memory_llm_clients_cache.flush_cache()
    return module


def router(litellm, **options):
    models = {"first": {"model": "gpt-4o", "max_retries": 0}, "second": {"model": f"anthropic/{CLAUDE}"}}
    deployments = [{"model_name": name, "litellm_params": params} for name, params in models.items()]
    return litellm.Router(deployments, fallbacks=[{"first": ["second"]}], **options)


@pytest.mark.parametrize(
    ("model", "path"),
    [
        ("gpt-4o", "/v1"),
        (f"anthropic/{CLAUDE}", ""),
        ("gemini/gemini-2.5-flash", "/v1"),
        (f"bedrock/converse/{NOVA}", ""),
        ("ollama_chat/llama3.1", ""),
        ("hosted_vllm/mine", "/v1"),
    ],
)
@streamed_or_not
@sync_or_async
async def test_a_completion_is_counted_once(model, path, stream, prefix, litellm, provider, traces):
    keys = (
        {key.replace("region", "aws_region"): value for key, value in AWS.items()}
        if "bedrock" in model
        else {"api_key": "unused"}
    )
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with spanledger.turn() as turn:
        call = getattr(litellm, f"{prefix}completion")
        reply = await done(call(model=model, messages=MESSAGES, api_base=provider.url + path, **keys, **options))
        if stream:
            assert await drained(reply) if prefix else list(reply)
    assert (turn.report.outcome, turn.report.usage.model_calls) == ("completed", 1)
    traces.check_bill(provider)


@sync_or_async
async def test_responses_are_counted(prefix, litellm, provider, traces):
    await done(getattr(litellm, f"{prefix}responses")(model="gpt-4o", input="Hello"))
    assert len(provider.bill) == 1
    traces.check_bill(provider)


@streamed_or_not
def test_a_loop_that_answers_by_the_item_id_is_one_turn(stream, litellm, provider, traces):
    """LiteLLM does so where a Responses server numbers its calls afresh in each reply."""
    provider.play(*[Reply(tools=["lookup", "lookup"], call_ids=["call_0", "call_1"]) for _ in range(2)])
    messages, tools = list(MESSAGES), [{"type": "function", "function": {"name": "lookup", "parameters": {}}}]
    for _ in range(3):
        reply = litellm.completion(model="openai/responses/gpt-4o", messages=messages, tools=tools, stream=stream)
        said = (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message
        answers = [{"role": "tool", "tool_call_id": call.id, "content": "found"} for call in said.tool_calls or ()]
        messages += [said.model_dump(), *answers]
    assert provider.requests[-1].messages[-1]["call_id"] == "fc-call_1"
    assert traces.one("turn")["outcome"] == "completed"
    assert [tool["outcome"] for tool in traces.of("tool_call")] == ["completed"] * 4
    traces.check_bill(provider)


def test_a_tool_that_is_run_by_the_item_id_is_the_one_that_was_asked_for(litellm, provider, traces):
    lookup = pytest.importorskip("langchain_core.tools").tool("lookup", description="Looks up.")(lambda: "found")
    provider.play(Reply(tools=["lookup"], call_ids=["call_0"]))
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": {}}}]
    ask = partial(litellm.completion, model="openai/responses/gpt-4o", tools=tools)
    said = ask(messages=MESSAGES).choices[0].message
    answer = lookup.invoke({"type": "tool_call", "name": "lookup", "args": {}, "id": said.tool_calls[0].id})
    ask(messages=[*MESSAGES, said.model_dump(), {"role": "tool", "tool_call_id": answer.tool_call_id, "content": "x"}])
    assert answer.tool_call_id == "fc-call_0"
    assert traces.one("tool_call")["gen_ai.tool.call.id"] == "call_0"


@sync_or_async
async def test_a_routers_fallback_is_counted_in_its_turn_though_an_event_loop_is_running(
    prefix, litellm, provider, traces
):
    provider.play(Reply(status=500), Reply(input=212))
    with spanledger.turn() as turn:
        await done(getattr(router(litellm, num_retries=0), f"{prefix}completion")(model="first", messages=MESSAGES))
    assert (turn.report.completed, turn.report.usage.input_tokens, turn.report.usage.exact) == (True, 212, True)


@pytest.mark.parametrize("how", ["plain", "fallbacks", "router"])
@sync_or_async
async def test_a_refusal_is_not_retried_wrapped_or_fallen_back_from(how, prefix, litellm, provider, traces):
    caller = router(litellm, allowed_fails=0) if how == "router" else litellm
    options = {"plain": {"num_retries": 2}, "fallbacks": {"fallbacks": [f"anthropic/{CLAUDE}"]}, "router": {}}[how]
    model = "first" if how == "router" else "gpt-4o"
    call = partial(getattr(caller, f"{prefix}completion"), model=model, messages=MESSAGES, **options)
    with pytest.raises(BudgetExhausted) as raised, spanledger.turn(budget=STOP_AT_ONCE):
        await done(call())
    assert (provider.requests, len(traces.of("model_call"))) == ([], 1)
    assert raised.value.report.reason == "budget_exhausted"
    assert (await done(call())).model.startswith("gpt-4o")  # It has not been put on cooldown for others.


def test_a_refusal_is_found_behind_the_error_of_a_function_that_was_imported_before_us(litellm, provider, traces):
    spanledger.uninstrument()
    completion = litellm.completion
    traces.instrument(budgets=[Budget(per="all", model_calls=0, action="stop")])
    with pytest.raises(Exception, match="refused") as raised:
        completion(model=f"anthropic/{CLAUDE}", messages=MESSAGES)
    assert (provider.requests, spanledger.report_of(raised.value).reason) == ([], "budget_exhausted")


def messages(litellm, **options):
    return litellm.anthropic.messages.acreate(model=f"anthropic/{CLAUDE}", messages=MESSAGES, max_tokens=50, **options)


@streamed_or_not
async def test_messages_from_rust_are_counted(stream, litellm, provider, traces):
    provider.play(Reply(input=1000, output=100, truncated=True))
    with spanledger.turn() as turn:
        reply = await messages(litellm, stream=stream)
        if stream:
            assert b"message_stop" in b"".join(await drained(reply))
    usage = turn.report.usage
    assert (usage.cost_usd, usage.exact, turn.report.reason) == (0.0015, True, "output_truncated")
    traces.check_bill(provider)


async def test_messages_from_rust_can_fail_and_be_refused(litellm, provider, traces):
    provider.play(Reply(status=400))
    with spanledger.turn(budget=Budget(model_calls=1, action="stop")) as turn:
        with pytest.raises(litellm.BadRequestError):
            await messages(litellm)
        with pytest.raises(BudgetExhausted):
            await messages(litellm)
    assert (len(provider.requests), turn.report.usage.exact, turn.report.usage.cost_usd) == (1, True, None)


@pytest.mark.parametrize("how", ["python", "rust", "rust streamed"])
async def test_what_litellm_answers_itself_costs_nothing(how, litellm, provider, traces, monkeypatch):
    monkeypatch.setattr(litellm, "cache", litellm.Cache(type="local"))
    call = (
        partial(litellm.acompletion, f"anthropic/{CLAUDE}", MESSAGES) if how == "python" else partial(messages, litellm)
    )
    await call(mock_response="Hello", temperature=1)
    for asked in range(1, 1000):  # The cache is written in the background.
        await (drained(await call(stream=True)) if "streamed" in how else call())
        if len(provider.requests) < asked:
            break
        await asyncio.sleep(0.01)
    assert len(provider.requests) < asked
    traces.check_bill(provider)


async def test_ocr_is_priced_by_its_pages(litellm, provider, traces):
    pages = [{"index": 0, "markdown": "Hello", "images": [], "dimensions": None}]
    provider.play(Reply(body={"model": "mistral-ocr-2505", "pages": pages, "usage_info": {"pages_processed": 3}}))
    document = {"type": "document_url", "document_url": "data:application/pdf;base64,AAAA"}
    with spanledger.turn() as turn:
        await litellm.aocr(model="mistral/mistral-ocr-2505", document=document, api_base=provider.url, api_key="unused")
    assert (turn.report.usage.cost_usd, turn.report.usage.exact) == (0.003, True)
