"""Tiers, regions and fees that one provider has. Each figure is worked out from its price pages."""

import codecs
import io
import json

import canned
import genai_prices
import pytest
import scripted_other_formats as other
from calling import MESSAGES
from report_spans import run_json
from scripted_provider import Reply
from sending import GeminiWire, InteractionsWire, InvokeWire, bedrock, streamed_or_not

import spanledger
from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor

GEMINI = "https://generativelanguage.googleapis.com/v1"
VERTEX = "https://aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/google"
FLASH = "gemini-3-flash-preview"  # 1,000 tokens in and 100 out cost $0.0008, and a search $0.014.
LITE = "gemini-2.5-flash-lite"  # They cost $0.00014 here, and a prompt that searches $0.035.
MEDIUM = "mistral-medium-latest"
PAGE = {"web": {"uri": "https://example.com"}}
SEARCHED = {"webSearchQueries": ["depot"], "groundingChunks": [PAGE]}


@pytest.fixture
def billed(traces, tmp_path, capsys):
    """Gives the cost of some work and whether it is exact, once a report that prices it again has agreed."""
    path = tmp_path / "spans.jsonl"
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(path)]))

    def run(work):
        with spanledger.turn() as turn:
            work()
        usage = turn.report.usage
        trace_id = f"{traces.spans[-1].raw.context.trace_id:032x}"
        again = run_json(capsys, path, "--reprice", "--trace", trace_id)["total"]
        assert (again["cost_usd"], again["exact"]) == (pytest.approx(usage.cost_usd), usage.exact)
        return pytest.approx(usage.cost_usd), usage.exact

    return run


def listed(model, provider, **usage):
    counts = genai_prices.Usage(**{"input_tokens": 1000, "output_tokens": 100, **usage})
    return float(genai_prices.calc_price(counts, model, provider_id=provider).total_price)


def post(url, body, answer, headers=None):
    http = canned.http_of("openai")
    given = {"json": answer} if isinstance(answer, dict) else {"content": answer}
    transport = http.MockTransport(lambda request: http.Response(200, headers=headers, **given))
    return lambda: http.Client(transport=transport).post(url, json=body)


def gemini(model=FLASH, *, at=GEMINI, tool=None, stream=False, headers=None, counts=None, **candidate):
    answer = other.gemini(canned.reply(model))
    answer["usageMetadata"] = {"promptTokenCount": 1000, "candidatesTokenCount": 100, **(counts or {})}
    answer["candidates"][0] |= candidate
    body = GeminiWire().body() | {"tools": [{tool: {}}] if tool else []}
    action = "streamGenerateContent" if stream else "generateContent"
    return post(f"{at}/models/{model}:{action}", body, other.sse(answer) if stream else answer, headers)


@streamed_or_not
def test_what_google_search_fetched_is_counted_but_not_charged(stream, billed, traces):
    fetched = {"toolUsePromptTokenCount": 20_000}
    assert billed(gemini(stream=stream, counts=fetched, groundingMetadata=SEARCHED)) == (0.0148, False)
    assert traces.one("model_call").tokens == (21_000, 100)


def test_what_other_tools_fetched_is_charged(billed):
    fetched = {"toolUsePromptTokenCount": 20_000}
    read = {"urlMetadata": [{"retrievedUrl": "https://example.com"}]}
    in_files = {"groundingChunks": [{"retrievedContext": {"text": "A manual"}}]}
    assert billed(gemini(counts=fetched, urlContextMetadata=read)) == (0.0108, True)
    assert billed(gemini(counts=fetched, tool="fileSearch", groundingMetadata=in_files)) == (0.0108, True)
    assert billed(gemini(counts=fetched, urlContextMetadata=read, groundingMetadata=SEARCHED)) == (0.0248, False)


@pytest.mark.parametrize(("step", "cost"), [("google_search_call", 0.0148), ("url_context_call", 0.0248)])
def test_an_interactions_search_results_are_treated_alike(step, cost, billed):
    answer = other.interaction(canned.reply(FLASH))
    answer["steps"].insert(0, {"type": step})
    answer["usage"] |= {"total_tool_use_tokens": 20_000, "total_tokens": 21_100}
    answer["usage"]["grounding_tool_count"] = [{"type": "google_search", "count": 1}]
    assert billed(post(f"{GEMINI}/interactions", InteractionsWire().body(model=FLASH), answer)) == (cost, False)


@pytest.mark.parametrize(
    ("model", "tool", "grounding", "expected"),
    [
        (FLASH, "googleSearch", SEARCHED, (0.0148, True)),
        (FLASH, "googleSearch", {"webSearchQueries": ["depot"]}, (0.0148, False)),
        (FLASH, None, {"retrievalQueries": ["depot"]}, (0.0008, False)),
        (FLASH, "retrieval", {"groundingChunks": [{"retrievedContext": {}}]}, (0.0008, False)),
        (FLASH, "retrieval", {}, (0.0008, True)),
        (FLASH, "enterpriseWebSearch", SEARCHED, (0.0148, True)),
        (LITE, "enterpriseWebSearch", SEARCHED, (0.03514, False)),
        (LITE, "enterprise_web_search", SEARCHED, (0.03514, False)),
        (LITE, "enterpriseWebSearch", {}, (0.00014, True)),
        (FLASH, "parallelAiSearch", {"groundingChunks": [PAGE]}, (0.0008, False)),
        (FLASH, "exaAiSearch", SEARCHED, (0.0148, False)),
    ],
)
def test_on_vertex_only_google_search_has_a_known_fee(model, tool, grounding, expected, billed):
    assert billed(gemini(model, at=VERTEX, tool=tool, groundingMetadata=grounding)) == expected


def test_a_retrieval_that_only_langchain_shows_is_flagged(billed):
    messages = pytest.importorskip("langchain_core.messages")
    fakes = pytest.importorskip("langchain_core.language_models.fake_chat_models")
    counts = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    metadata = {"model_name": FLASH, "grounding_metadata": {"retrieval_queries": ["depot"]}}
    said = messages.AIMessage("Here.", usage_metadata=counts, response_metadata=metadata)
    assert billed(lambda: fakes.GenericFakeChatModel(messages=iter([said])).invoke("Hello")) == (0.0008, False)


@pytest.mark.parametrize("host", ["aiplatform", "aiplatform.mtls", "us-central1-aiplatform"])
def test_vertex_keeps_its_price_for_a_model_that_the_gemini_api_reroutes(host, billed):
    assert billed(gemini("gemini-2.5-pro", at=VERTEX.replace("aiplatform", host))) == (0.00225, True)
    assert billed(gemini("gemini-2.5-pro")) == (listed("gemini-2.5-pro", "google"), True)


def test_geminis_tier_may_be_in_a_header_alone(billed):
    assert billed(gemini(headers={"x-gemini-service-tier": "standard"})) == (0.0008, True)
    assert billed(gemini(headers={"x-gemini-service-tier": "next_years"})) == (0.0008, False)


@pytest.mark.parametrize("counts", [{"candidatesTokensDetails": [{"modality": "AUDIO", "tokenCount": 100}]}, {}])
def test_a_speech_models_one_output_rate_is_for_audio(counts, billed):
    spoken = {"parts": [{"inlineData": {"mimeType": "audio/L16", "data": "AAAA"}}]}
    assert billed(gemini("gemini-2.5-flash-tts", counts=counts, content=spoken)) == (0.0015, True)
    assert billed(gemini(counts=counts, content=spoken)) == (0.0008, False)


@pytest.mark.parametrize("key", ["promptTokenDetails", "promptTokensDetails"])
@pytest.mark.parametrize(
    ("modality", "expected"),
    [("TEXT", (0.0002, True)), ("AUDIO", (0.0065, True)), ("VIDEO", (0.012, True)), ("DOCUMENT", (0.0002, False))],
)
def test_gemini_embeds_each_modality_at_its_own_rate(key, modality, expected, billed):
    answer = {"usageMetadata": {"promptTokenCount": 1000, key: [{"modality": modality, "tokenCount": 1000}]}}
    assert billed(post(f"{GEMINI}/models/gemini-embedding-2:embedContent", {"content": {}}, answer)) == expected


@pytest.mark.integration
@streamed_or_not
@pytest.mark.parametrize(
    ("headers", "exact"),
    [
        ({"X-Amzn-Bedrock-Service-Tier": "default", "X-Amzn-Bedrock-PerformanceConfig-Latency": "standard"}, True),
        ({"X-Amzn-Bedrock-Service-Tier": "priority"}, False),
        ({"X-Amzn-Bedrock-Service-Tier": "flex"}, False),
        ({"X-Amzn-Bedrock-PerformanceConfig-Latency": "optimized"}, False),
    ],
)
def test_invoke_model_has_its_tier_in_the_headers(headers, exact, stream, provider, billed):
    provider.play(Reply(input=1000, output=100, headers=headers))
    client = bedrock(provider)
    invoke = client.invoke_model_with_response_stream if stream else client.invoke_model
    options = {"modelId": InvokeWire.model, "body": json.dumps(InvokeWire().body())}
    assert billed(lambda: list(invoke(**options)["body"])) == (0.00165, exact)  # Haiku 4.5 and a tenth


@streamed_or_not
@pytest.mark.parametrize(("stop", "reason"), [("stop", None), ("length", "output_truncated")])
def test_on_bedrock_a_choice_may_end_with_a_stop_reason(stop, reason, stream, traces):
    answer = {"choices": [{"text": "Here", "stop_reason": stop}]}
    url = "http://127.0.0.1" + InvokeWire().path(stream, "deepseek.r1-v1:0")
    with spanledger.turn() as turn:
        post(url, {"prompt": "Hello"}, other.aws_chunk(answer) if stream else answer)()
    assert turn.report.reason == reason


def least_of(shape):
    """Return a value that botocore accepts for one of its shapes."""
    match shape.type_name:
        case "structure":
            needed = [next(iter(shape.members))] if shape.is_tagged_union else shape.required_members
            return {name: least_of(shape.members[name]) for name in needed}
        case "list":
            return [least_of(shape.member)]
        case "string":
            return "a".ljust(shape.metadata.get("min", 0), "a")
    return 1


@pytest.mark.integration
@pytest.mark.parametrize(
    ("service", "operation", "flagged"),
    [
        ("bedrock-agent-runtime", "AgenticRetrieveStream", True),
        ("bedrock-agent", "StartIngestionJob", True),
        ("bedrock-agent", "IngestKnowledgeBaseDocuments", True),
        ("bedrock-agent", "GetIngestionJob", False),
        ("bedrock-agentcore", "Evaluate", True),
        ("bedrock-agentcore", "CreateEvent", True),
        ("bedrock-agentcore", "RetrieveMemoryRecords", True),
        ("bedrock-agentcore", "ListEvents", False),
        ("bedrock-data-automation-runtime", "InvokeDataAutomationAsync", True),
        ("bedrock-data-automation-runtime", "GetDataAutomationStatus", False),
        ("nova-act", "InvokeActStep", True),
    ],
)
def test_bedrocks_other_billed_operations_are_unmetered(service, operation, flagged, provider, traces):
    client = bedrock(provider, service)
    aws = pytest.importorskip("botocore.awsrequest")
    body = pytest.importorskip("urllib3").HTTPResponse(io.BytesIO(b"{}"), preload_content=False)
    client.meta.events.register("before-send", lambda request, **event: aws.AWSResponse(request.url, 200, {}, body))
    method = next((name for name, known in client.meta.method_to_api_mapping.items() if known == operation), None)
    if method is None:
        pytest.skip("this release of botocore has no such operation")
    getattr(client, method)(**least_of(client.meta.service_model.operation_model(operation).input_shape))
    assert [span["usage.source"] for span in traces.spans] == ["unmetered"] * flagged


@pytest.mark.parametrize(
    ("host", "expected"),
    [("mtls", (0.004, True)), ("mtls-eu", (0.0044, True)), ("jp", (0.0044, True)), ("mtls-gov", (0.004, False))],
)
def test_openais_host_for_certificates_is_no_region(host, expected, billed):
    assert billed(lambda: canned.send(canned.chat("gpt-5.4"), url=f"https://{host}.api.openai.com/v1")) == expected


def mistral(model=MEDIUM, host="api", stream=False, **usage):
    answer = canned.chat(model, usage)
    url = f"https://{host}.mistral.ai/v1/chat/completions"
    return post(url, {"model": model, "messages": MESSAGES}, other.sse(answer) if stream else answer)


@streamed_or_not
@pytest.mark.parametrize(
    ("host", "tier", "times", "exact"),
    [
        ("api", "standard", 1, True),
        ("api", "priority", 1.75, True),
        ("api", "next_years", 1, False),
        ("api.eu", "standard", 1.1, True),
        ("api.us", "standard", 1.1, True),
        ("api.eu", "priority", 1.925, False),
        ("api.mars", "standard", 1, False),
    ],
)
def test_mistral_charges_more_for_priority_and_for_a_region(host, tier, times, exact, stream, billed, traces):
    assert billed(mistral(host=host, stream=stream, service_tier=tier)) == (listed(MEDIUM, "mistral") * times, exact)
    assert traces.one("model_call")["gen_ai.provider.name"] == "mistral_ai"


def test_mistral_bills_the_seconds_of_audio_in_a_chat(billed):
    model = "voxtral-small-latest"
    ten_minutes = 0.04  # at $0.24 an hour
    assert billed(mistral(model, prompt_audio_seconds=600)) == (listed(model, "mistral") + ten_minutes, True)
    assert not billed(mistral(model, host="api.eu", prompt_audio_seconds=600))[1]


@streamed_or_not
def test_a_tool_that_groq_ran_is_flagged_once(stream, billed, traces):
    model = "openai/gpt-oss-120b"
    ran = {"executed_tools": [{"index": 0, "type": "browser_search", "arguments": "{}"}]}
    answer = canned.chat(model, message=ran)
    if stream:
        words = [{"content": "word "}] * 9
        chunks = [{"model": model, "choices": [{"delta": delta}]} for delta in (*words, ran, ran, *words)]
        last = {"choices": [{"finish_reason": "stop"}], "x_groq": {"usage": answer["usage"]}}
        answer = b"".join(canned.events(*chunks, last))
    sent = post("https://api.groq.com/openai/v1/chat/completions", {"model": model, "messages": MESSAGES}, answer)
    assert billed(sent) == (listed(model, "groq"), False)
    assert json.loads(traces.one("model_call")["usage.units"]) == {"browser_search_uses": 1}


def test_a_byte_order_mark_does_not_hide_a_streams_first_event(traces):
    start = {"type": "message_start", "message": canned.message(usage={"output_tokens": 1}, stop=None)}
    stop = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}}
    data = codecs.BOM_UTF8 + b"".join(f"data: {json.dumps(event)}\n\n".encode() for event in (start, stop))
    post("https://api.anthropic.com/v1/messages", {"model": "m", "messages": MESSAGES}, data)()
    assert traces.one("model_call").tokens == (1000, 100)


@pytest.mark.parametrize(
    ("url", "flagged"),
    [
        (f"{VERTEX}/models/veo-3:fetchPredictOperation", False),
        (f"{GEMINI}/fileSearchStores", False),
        ("https://generativelanguage.googleapis.com/upload/v1/fileSearchStores/s:uploadToFileSearchStore", True),
        ("https://aiplatform.googleapis.com/upload/v1/projects/p/locations/l/ragCorpora/7/ragFiles:upload", True),
        ("https://api.mistral.ai/v1/libraries", False),
        ("https://api.mistral.ai/v1/libraries/7/documents", True),
        ("https://api.openai.com/v1/vector_stores", True),
        ("https://api.openai.com/v1/vector_stores/vs_1", False),
        ("https://api.openai.com/v1/vector_stores/vs_1/search", True),
        ("https://api.openai.com/v1/vector_stores/vs_1/files/file-1", False),
        ("https://api.openai.com/v1/fine_tuning/checkpoints/ft:gpt-4o:shop::1/permissions", False),
        ("https://api.openai.com/v1/agents/sessions", True),
        ("https://api.openai.com/v1/agents/sessions/session_1", False),
        ("https://api.openai.com/v1/agents/sessions/session_1/events", True),
        ("https://api.openai.com/v1/agents/automations/automation_1", False),
        ("https://api.openai.com/v1/agents/automations/automation_1/invocations", True),
        ("https://api.openai.com/v1/threads/thread_1/runs/run_1", False),
        ("https://api.anthropic.com/v1/deployments/deployment_1", False),
        ("https://api.anthropic.com/v1/deployments/deployment_1/run", True),
    ],
)
def test_indexing_is_unmetered_and_a_poll_or_a_change_of_settings_is_free(url, flagged, traces):
    post(url, {}, {})()
    assert [span["usage.source"] for span in traces.spans] == ["unmetered"] * flagged
