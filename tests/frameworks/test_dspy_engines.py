# needs: dspy litellm lm15
"""The engines that send DSPy's requests: lm15, which is also a package of its own, and LiteLLM."""

import asyncio
import gzip
import importlib
import json
import socket
import threading
from contextlib import contextmanager

import pytest
from conversations import NAME
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted, UsageMissing
from spanledger._operations import state

dspy = pytest.importorskip("dspy")

ANSWER = Reply(text="<answer>\nHere is the answer.\n</answer>")
# The model, the path of its base URL and DSPy's options, by the part of the path that shows the wire format.
FORMATS = {
    "/chat/completions": ("openai/gpt-4o", "/v1", {"model_type": "chat"}),
    "/responses": ("openai/gpt-4o", "/v1", {"model_type": "responses"}),
    "/messages": ("anthropic/claude-haiku-4-5", "/v1", {}),
    "enerateContent": ("gemini/gemini-2.5-flash", "/v1beta", {}),
}
BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def make_lm(provider):
    made = []

    def make(route="/chat/completions", **options):
        model, base, usual = FORMATS[route]
        defaults = {"api_base": provider.url + base, "api_key": "unused", "cache": False, "num_retries": 0}
        made.append(dspy.LM(model, **{**defaults, **usual, **options}))
        return made[-1]

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    provider.script = lambda asked: ANSWER
    yield make
    for lm in made:
        lm.close()


def predictor(lm):
    predict = dspy.Predict("question -> answer")
    predict.set_lm(lm)
    return predict


def called(lm):
    return predictor(lm)(question="Why?")


def awaited(lm):
    return asyncio.run(predictor(lm).acall(question="Why?"))


def streamed(lm, **options):
    return list(dspy.streamify(predictor(lm), async_streaming=False, **options)(question="Why?"))[-1]


def streamed_async(lm):
    return streamed(lm, is_async_program=True)


each_way = pytest.mark.parametrize("ask", [called, awaited, streamed, streamed_async])
each_engine = pytest.mark.parametrize("engine", ["lm15", "litellm"])


def total(**limits):
    return Budget(name=NAME, per="all", action="stop", **limits)


@contextmanager
def held_reply(provider, **options):
    """Have the provider send nothing more, from the point that `options` names, until the block ends."""
    release = threading.Event()
    provider.play(Reply(**{name: lambda: release.wait(60) for name in options}))
    try:
        yield
    finally:
        release.set()


@each_way
@pytest.mark.parametrize("route", FORMATS)
def test_a_call_in_each_format_is_counted_once(route, ask, make_lm, provider, traces):
    assert ask(make_lm(route, engine="lm15")).answer == "Here is the answer."
    (asked,) = provider.requests
    call = traces.one("model_call")
    assert route in asked.path
    assert asked.streams == (ask in (streamed, streamed_async))
    assert (call["outcome"], call["cost_usd"] > 0, len(traces.spans)) == ("completed", True, 1)
    assert not state.open_operations
    traces.check_bill(provider)


@each_way
def test_a_call_through_litellm_is_counted_once(ask, make_lm, provider, traces):
    ask(make_lm(engine="litellm"))
    assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)


def test_a_decision_by_typesafe_is_counted(provider, traces):
    lm15 = dspy.lm15
    usage = {"input_tokens": 120, "output_tokens": 3}
    answers = {"urgent": {"type": "noul", "noul": 0.9}}
    provider.play(Reply(body={"model": "jev-1.16.0", "answers": answers, "usage": usage}))
    schema = {"type": "object", "properties": {"urgent": {"type": "boolean", "description": "Is it urgent?"}}}
    config = lm15.Config(response_format={"type": "json_schema", "name": "triage", "schema": schema})
    lm = dspy.LM("typesafe:jev-1.16.0", api_base=provider.url, api_key="unused", cache=False)
    lm(lm15.Request(model=lm.model, messages=(lm15.Message.user("The site is down."),), config=config))
    lm.close()
    call = traces.one("model_call")
    assert (call.tokens, call["gen_ai.provider.name"], call["cost_usd"] > 0) == ((120, 3), "typesafe", True)


@each_way
@each_engine
def test_a_refusal_reaches_the_app_with_no_retry_or_fallback(engine, ask, make_lm, provider, traces):
    traces.instrument(budgets=[total(model_calls=0)])
    with pytest.raises(BudgetExhausted, match=NAME):
        ask(make_lm(engine=engine, num_retries=3))
    assert (len(provider.requests), len(traces.of("model_call"))) == (0, 1)


@each_engine
def test_an_answer_from_the_cache_costs_nothing(engine, make_lm, provider, traces):
    traces.instrument(budgets=[total(model_calls=1)])
    lm = make_lm(engine=engine, cache=True)
    assert called(lm).answer == called(lm).answer
    assert len(traces.of("model_call")) == 1
    traces.check_bill(provider)


@each_way
def test_a_retry_is_a_call_of_its_own_and_only_the_reply_is_billed(ask, make_lm, provider, traces):
    provider.play(Reply(status=429, headers={"retry-after": "0"}))
    with spanledger.turn() as turn:
        ask(make_lm(num_retries=1))
    failed, answered = traces.of("model_call")
    assert (failed.facts.category, failed["usage.source"], answered["outcome"]) == ("rate_limit", "none", "completed")
    assert (turn.report.outcome, turn.report.usage.exact) == ("completed", True)
    traces.check_bill(provider)


def test_the_second_request_after_an_unreadable_reply_is_counted(make_lm, provider, traces):
    provider.play(Reply(text="Nonsense"), Reply(text='{"answer": "Yes"}'))
    assert called(make_lm()).answer == "Yes"
    assert len(provider.bill) == 2
    traces.check_bill(provider)


@pytest.mark.parametrize(("status", "category"), [(400, "provider"), (429, "rate_limit"), (500, "provider")])
def test_a_providers_error_fails_the_turn_with_its_category(status, category, make_lm, provider, traces):
    provider.play(Reply(status=status))
    with pytest.raises(dspy.LMError), spanledger.turn():
        called(make_lm())
    assert traces.one("turn").facts.category == traces.one("model_call").facts.category == category


@pytest.mark.parametrize("ask", [called, awaited])
def test_a_call_that_times_out_is_estimated(ask, make_lm, provider, traces):
    with held_reply(provider, wait=True), pytest.raises(dspy.LMError):
        ask(make_lm(timeout=0.05))
    call = traces.one("model_call")
    assert (call.facts.category, call["usage.source"]) == ("timeout", "estimated")


@pytest.mark.parametrize("ask", [called, awaited])
def test_a_call_that_cannot_connect_costs_nothing(ask, make_lm, traces):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(dspy.LMError):
            ask(make_lm(api_base=f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1"))
    call = traces.one("model_call")
    assert (call.facts.category, call["usage.source"]) == ("connection", "none")


@pytest.mark.parametrize("ask", [streamed, streamed_async])
def test_a_stream_that_breaks_off_is_estimated(ask, make_lm, provider, traces):
    provider.play(Reply(cut=True))
    with pytest.raises(dspy.LMError):
        ask(make_lm())
    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"]) == ("failed", "estimated")


async def test_a_cancelled_call_is_estimated(make_lm, provider, traces):
    with held_reply(provider, wait=True):
        task = asyncio.create_task(make_lm().acall("Why?"))
        while not (provider.requests or task.done()):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
    call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"]) == ("cancelled", "estimated")


@each_way
def test_missing_usage_reaches_the_app_if_usage_is_required(ask, make_lm, provider, traces):
    traces.instrument(require_usage=True)
    provider.play(Reply(text=ANSWER.text, reports_usage=False))
    with pytest.raises(UsageMissing):
        ask(make_lm(num_retries=3))
    assert len(provider.requests) == 1


@pytest.fixture(params=["lm15", "dspy._vendor.lm15"])
def transports(request):
    return importlib.import_module(f"{request.param}.transports")


def chat(transports, provider, **fields):
    body = json.dumps({**BODY, **fields}).encode()
    return transports.TransportRequest("POST", f"{provider.url}/v1/chat/completions", body=body)


def test_the_app_gets_the_librarys_own_response_and_a_compressed_one_is_read(transports, provider, traces):
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    body = json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": usage}).encode()
    provider.play(Reply(body=gzip.compress(body), headers={"Content-Encoding": "gzip"}))
    with transports.StdlibTransport() as transport, transport.stream(chat(transports, provider)) as response:
        assert (type(response), response.read()) == (transports.TransportResponse, body)
    assert traces.one("model_call").tokens == (7, 2)


@pytest.mark.parametrize("reads", [False, True])
def test_a_stream_that_is_closed_early_ends_then(reads, transports, provider, traces):
    with held_reply(provider, stall=True), transports.StdlibTransport() as transport:
        with transport.stream(chat(transports, provider, stream=True)) as response:
            chunks = iter(response)
            if reads:
                next(chunks)
        call = traces.one("model_call")
    assert (call["outcome"], call["usage.source"]) == ("cancelled", "estimated")


async def test_an_async_stream_that_is_closed_early_ends_then(transports, provider, traces):
    with held_reply(provider, stall=True):
        async with transports.StdlibAsyncTransport() as transport:
            response = await transport.stream(chat(transports, provider, stream=True))
            chunks = aiter(response)
            await anext(chunks)
            await response.aclose()
            call = traces.one("model_call")
            await chunks.aclose()
    assert (call["outcome"], call["usage.source"]) == ("cancelled", "estimated")


def test_a_request_on_a_closed_transport_costs_nothing(transports, provider, traces):
    transport = transports.StdlibTransport()
    transport.close()
    with pytest.raises(transports.TransportError):
        transport.stream(chat(transports, provider))
    assert traces.one("model_call")["usage.source"] == "none"


def test_other_requests_are_left_alone(transports, provider, traces):
    provider.play(Reply(body={"data": []}))
    request = transports.TransportRequest("GET", f"{provider.url}/v1/models")
    with transports.StdlibTransport() as transport, transport.stream(request) as response:
        assert response.read() == b'{"data": []}'
    assert not traces.spans
