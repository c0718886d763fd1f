"""A count of 0 that cannot be true is estimated. A 0 that can be true is kept, and a gateway's cache hit is free."""

import canned
import pytest
import scripted_other_formats as other
from calling import MESSAGES, Chat, done, each_api
from scripted_provider import Reply
from sending import NOVA, ConverseWire, Sender, Wire, _httpx, each_sender, each_wire, streamed_or_not

import spanledger
from spanledger import Budget, BudgetExhausted, UsageMissing

LONG = "word " * 200  # about 215 tokens
GATEWAY = "http://127.0.0.1:9/v1"
HTTPX = Sender("httpx", _httpx, is_async=False)


def estimate_of(call):
    assert (call["usage.source"], call.get("gen_ai.usage.input_tokens")) == ("estimated", None)
    return call["usage.estimated_input_tokens"], call["usage.estimated_output_tokens"]


def post(url, body, answer, headers=None):
    http = canned.http_of("openai")
    transport = http.MockTransport(lambda request: http.Response(200, json=answer, headers=headers))
    http.Client(transport=transport).post(url, json=body)


@each_wire
@streamed_or_not
async def test_zeros_beside_text_are_estimated_from_all_of_the_text(wire, stream, provider, traces):
    provider.play(Reply(LONG, input=0, output=0))
    with spanledger.turn() as turn:
        await HTTPX.ask(provider, wire, stream, question=LONG)
    assert estimate_of(traces.one("model_call")) == (pytest.approx(215, abs=30), pytest.approx(215, abs=30))
    assert (turn.report.completed, turn.report.usage.exact) == (True, False)


@each_wire
@streamed_or_not
async def test_the_count_beside_a_placeholder_is_kept(wire, stream, provider, traces):
    provider.play(Reply(LONG, input=0, output=90), Reply(LONG, input=70, output=0))
    for _ in range(2):
        await HTTPX.ask(provider, wire, stream, question=LONG)
    no_input, no_output = map(estimate_of, traces.of("model_call"))
    assert no_input == (pytest.approx(215, abs=30), 90)
    assert no_output == (70, pytest.approx(215, abs=30))


@each_api()
async def test_a_stop_on_cost_refuses_though_every_usage_is_zeros(api, provider, traces):
    provider.script = lambda asked: Reply(LONG * 2, input=0, output=0)

    async def ask_thirty_times():
        for _ in range(30):
            await done(api.create())

    # About 430 tokens out cost $0.002 on Haiku and $0.004 on GPT-4o.
    with pytest.raises(BudgetExhausted), spanledger.turn(budget=Budget(cost_usd=0.01, action="stop")):
        await ask_thirty_times()
    assert 1 <= len(provider.requests) <= 5


@pytest.mark.parametrize("reply", [Reply(tools=["search"], input=70, output=0), Reply("", input=0, output=0)])
def test_a_tool_call_and_a_prompt_take_tokens_too(reply, api, provider, traces):
    provider.play(reply)
    api.create()
    assert estimate_of(traces.one("model_call"))[0] > 0


def test_zeros_are_missing_usage_where_usage_is_required(api, provider, traces):
    traces.instrument(require_usage=True)
    provider.play(Reply(input=0, output=0))
    with pytest.raises(UsageMissing):
        api.create()


def test_a_stated_cost_beside_zeros_counts_unless_it_is_zero_too(traces):
    for cost in (0.25, 0):
        canned.send(canned.chat(input=0, output=0, text=LONG, usage={"cost": cost}))
    stated, placeholder = traces.of("model_call")
    assert stated["cost_usd"] == 0.25
    assert placeholder["cost_usd"] == pytest.approx(215 * 10e-6, rel=0.2)


def test_a_prompt_count_that_ollama_leaves_out_is_estimated(traces):
    answer = {"model": "m", "response": "Hi", "done": True, "eval_count": 4}
    post("http://127.0.0.1/api/generate", {"model": "m", "prompt": LONG}, answer)
    assert estimate_of(traces.one("model_call")) == (pytest.approx(215, abs=30), 4)


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        ("/v1/embeddings", {"input": LONG}, {"usage": {"prompt_tokens": 0, "total_tokens": 0}}),
        ("/api/embed", {"input": LONG}, {"prompt_eval_count": 0}),
        ("/models/m:embedContent", {"content": LONG}, {"usageMetadata": {"promptTokenCount": 0}}),
    ],
)
def test_an_embedding_of_zero_tokens_is_estimated(path, body, answer, traces):
    post(f"http://127.0.0.1{path}", {"model": "m", **body}, answer)
    assert estimate_of(traces.one("model_call")) == (pytest.approx(215, abs=30), 0)


@pytest.mark.parametrize(
    ("path", "model", "given"),
    [
        ("images/generations", "gpt-image-1", 0),
        ("images/generations", "gpt-image-1", 30),
        ("audio/transcriptions", "gpt-4o-transcribe", 0),
    ],
)
def test_media_that_took_no_tokens_is_not_exact(path, model, given, traces):
    answer = {"usage": {"input_tokens": given, "output_tokens": 0}}
    with spanledger.turn() as turn:
        post(f"https://api.openai.com/v1/{path}", {"model": model}, answer)
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (1, False)


def test_zeros_are_kept_for_a_call_that_the_model_never_began(traces):
    canned.send(canned.chat(input=0, output=0, text="", finish="content_filter"))
    post("http://127.0.0.1/api/chat", {"model": "m", "messages": []}, {"done": True, "done_reason": "load"})
    blocked = other.converse(canned.reply(NOVA, input=0, output=0)) | {"stopReason": "guardrail_intervened"}
    post("http://127.0.0.1" + ConverseWire().path(), ConverseWire().body(), blocked)
    assert [(call["usage.source"], call.tokens) for call in traces.of("model_call")] == [("provider", (0, 0))] * 3


def test_a_failed_response_that_wrote_something_is_not_free(traces):
    zeros = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    canned.send(canned.response(usage=zeros, status="failed"))
    assert min(estimate_of(traces.one("model_call"))) > 0


@streamed_or_not
def test_zeros_in_langchains_usage_are_estimated(stream, provider, traces):
    pytest.importorskip("langchain_openai")
    model = pytest.importorskip("langchain_models").ChatOther(server=provider)
    provider.play(Reply(LONG, input=0, output=0))
    list(model.stream(LONG) if stream else model.invoke(LONG))
    assert estimate_of(traces.one("model_call")) == (pytest.approx(215, abs=30), pytest.approx(215, abs=30))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", ["hosted_vllm/mine", "anthropic/claude-haiku-4-5"])
def test_zeros_through_litellm_are_estimated(model, provider, traces):
    provider.play(Reply(LONG, input=0, output=0))
    pytest.importorskip("litellm").completion(model=model, messages=MESSAGES, api_base=provider.url, api_key="unused")
    assert estimate_of(traces.one("model_call"))[1] == pytest.approx(215, abs=30)


@pytest.mark.parametrize(
    "headers",
    [
        {"cf-aig-cache-status": "HIT"},
        {"Helicone-Cache": "HIT"},
        {"X-AI-Cache-Status": "HIT"},
        {"X-Cache-Status": "Hit"},
        {"X-OpenRouter-Cache-Status": "HIT"},
        {"x-portkey-cache-status": "SEMANTIC HIT"},
        {"x-litellm-cache-key": "5f2c", "x-litellm-response-cost": "0.0"},
    ],
)
@streamed_or_not
@pytest.mark.parametrize("tokens", [0, 1000])
def test_a_reply_from_a_gateways_cache_is_free(headers, stream, tokens, provider, traces):
    provider.play(Reply(input=tokens, output=tokens, headers=headers))
    with spanledger.turn() as turn:
        list(Chat().create(stream=stream))
    usage = turn.report.usage
    assert (turn.report.completed, usage.exact, usage.input_tokens, usage.model_calls) == (True, True, 0, 0)
    assert (traces.one("model_call")["usage.source"], traces.one("model_call")["cost_usd"]) == ("cache", 0)


@each_sender
async def test_cache_hits_by_any_transport_leave_a_budget_untouched(sender, provider, traces):
    provider.script = lambda asked: Reply(input=1000, output=100, headers={"CF-AIG-Cache-Status": "HIT"})
    with spanledger.turn(budget=Budget(cost_usd=0.005, action="stop")):
        for _ in range(4):
            await sender.ask(provider, Wire())
    assert [call["usage.source"] for call in traces.of("model_call")] == ["cache"] * 4


@pytest.mark.parametrize(
    "headers",
    [
        {"cf-aig-cache-status": "MISS"},
        {"x-portkey-cache-status": "SEMANTIC MISS"},
        {"x-litellm-cache-key": "5f2c", "x-litellm-response-cost": "0.0035"},
    ],
)
def test_a_cache_miss_is_charged(headers, traces):
    canned.send(canned.chat(), url=GATEWAY, headers=headers)
    assert traces.one("model_call")["cost_usd"] == 0.0035


def test_a_poll_that_a_cache_answers_still_shows_the_bill(traces):
    body = canned.response("gpt-4o", background=True, id="resp_polled")
    canned.client("openai", body, headers={"x-cache-status": "HIT"}).responses.retrieve("resp_polled")
    assert traces.one("model_call")["cost_usd"] == 0.0035
