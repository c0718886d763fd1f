"""What is a model's route, what is unmetered, and what is left alone."""

import canned
import pytest
from calling import MESSAGES, Chat, Messages, done, each_api
from scripted_provider import Reply
from sending import Wire, each_sender

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._adapters.http import routes
from spanledger._core.providers import GATEWAY_FORMATS

LOOKALIKES = {
    "/v1/messages": {"to": "support", "text": "Hello"},
    "/v1/chat/completions": {"chat": 7},
    "/api/chat": {"messages": ["Hello"], "room": "lobby"},
    "/survey/responses": {"model": "Civic", "answers": [1]},
    "/search/completions": {"prompt": "wea"},
    "/v1/interactions": {"customer": 7, "input": "click"},
    "/v1/models/churn:predict": {"instances": [{"content": "x"}]},
    "/model/churn/invoke": {"input": 1},
    "/payroll/batches": {"requests": []},
    "/videos": {"title": "Holiday"},
}


def post(url, body, reply=None, method="POST"):
    """To any host, without leaving the process."""
    http = canned.http_of("openai")
    transport = http.MockTransport(lambda request: http.Response(200, json=reply or {}))
    return http.Client(transport=transport).request(method, url, json=body)


@each_sender
async def test_a_path_that_only_looks_like_a_models_is_left_alone(sender, provider, traces):
    provider.script = lambda asked: Reply(body=canned.chat())
    with spanledger.turn(budget=Budget(model_calls=0, action="stop")) as turn:
        for path, body in LOOKALIKES.items():
            await sender.send(provider.url + path, json=body)
        for path in ("/batches/7", "/survey/responses/7", "/v1/interactions/7", Wire.route):
            await sender.send(provider.url + path, method="GET")
    assert (traces.outline(), turn.report.usage.exact) == (["invoke_agent turn"], True)


def test_the_response_to_other_traffic_is_the_librarys_own(provider, traces):
    requests = pytest.importorskip("requests")
    provider.play(Reply(body={}))
    response = requests.post(f"{provider.url}/v1/messages", json={"to": "support"}, stream=True)
    assert (type(response.raw).__name__, response.raw.tell()) == ("HTTPResponse", 0)


@pytest.mark.parametrize(
    ("url", "template"),
    [
        ("https://api.cohere.com/v2/chat", "/v2/chat"),
        ("https://api.openai.com/v1/threads/thread_1/runs", "/v1/threads/{id}/runs"),
        ("https://api.openai.com/v1/threads/runs", "/v1/threads/runs"),
        ("https://api.openai.com/v1/vector_stores/vs_1/files", "/v1/vector_stores/{id}/files"),
        ("https://api.openai.com/v1/something_new?key=private", "/v1/something_new"),
        ("https://api.mistral.ai/v1/conversations", "/v1/conversations"),
        ("https://api.elevenlabs.io/v1/text-to-speech/Voice7", "/v1/text-to-speech/{id}"),
        (
            "https://generativelanguage.googleapis.com/v1/models/veo-3:predictLongRunning",
            "/models/{id}:predictLongRunning",
        ),
        ("https://gateway.test/v1/audio/speech", "/audio/speech"),
    ],
)
def test_a_billable_request_that_we_cannot_read_is_unmetered_and_named_once(url, template, traces, caplog):
    with spanledger.turn() as turn:
        for _ in range(2):
            post(url, {"model": "some-model", "input": "private"})
    spans = traces.of("model_call")
    assert [(span["usage.source"], span["url.template"], span.get("cost_usd")) for span in spans] == [
        ("unmetered", template, None)
    ] * 2
    assert (turn.report.completed, turn.report.usage.exact) == (True, False)
    assert caplog.text.count(template) == 1
    assert "private" not in f"{spans} {caplog.text}"
    ((labels, calls),) = traces.points("spanledger.inexact_calls")
    assert (labels["spanledger.inexact"], calls) == ("unmetered", 2)


@pytest.mark.parametrize(
    "url",
    [
        "https://api.openai.com/v1/files",
        "https://api.openai.com/v1/moderations",
        "https://api.openai.com/v1/responses/input_tokens",
        "https://api.openai.com/v1/traces/ingest",
        "https://api.openai.com/v1/conversations",
        "https://api.openai.com/v1/threads/thread_1/messages",
        "https://api.openai.com/v1/fine_tuning/jobs/ftjob-1/cancel",
        "https://api.anthropic.com/v1/messages/count_tokens",
        "https://api.anthropic.com/v1/oauth/token",
        "https://generativelanguage.googleapis.com/upload/v1beta/files",
        "https://generativelanguage.googleapis.com/v1/models/gemini-2.5-flash:countTokens",
        "https://aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict",
        "https://bedrock-runtime.us-east-1.amazonaws.com/model/amazon.nova-pro-v1/count-tokens",
    ],
)
def test_a_free_route_gets_nothing(url, traces):
    post(url, {"model": "gpt-4o", "messages": MESSAGES})
    assert traces.spans == []


def test_an_unmetered_route_of_a_client_can_be_refused_and_does_not_finish_a_turn(provider, traces):
    provider.play(Reply(truncated=True), Reply(body=b"audio"))
    api = Chat()
    speak = lambda: api.client.audio.speech.create(model="tts-1", voice="alloy", input="Hello")  # noqa: E731
    with spanledger.turn(budget=Budget(model_calls=2, action="stop")) as turn:
        api.create()
        assert speak().content == b"audio"
        assert traces.of("model_call")[1]["usage.source"] == "unmetered"
        with pytest.raises(BudgetExhausted):
            speak()
    assert (len(provider.requests), turn.report.usage.exact) == (2, False)


def test_an_unmetered_call_after_a_cut_answer_leaves_the_turn_unfinished(traces):
    with spanledger.turn() as turn:
        canned.send(canned.chat(finish="length"))
        post("https://api.openai.com/v1/audio/speech", {"model": "tts-1"})
    assert turn.report.reason == "output_truncated"


def test_another_instrumentors_usage_still_counts_around_a_call_that_we_cannot_read(traces):
    with spanledger.turn() as turn, traces.tracer.start_as_current_span("cohere.chat") as span:
        post("https://api.cohere.com/v2/chat", {"model": "command-r"})
        span.set_attributes({"gen_ai.usage.input_tokens": 70, "gen_ai.usage.output_tokens": 7})
    assert turn.report.usage.input_tokens == 70


@pytest.mark.parametrize(
    ("url", "provider_name", "model"),
    [
        ("https://shop.openai.azure.com/openai/deployments/mine/chat/completions", "azure.ai.openai", "mine"),
        ("https://api.groq.com/openai/v1/chat/completions", "groq", None),
        (
            "https://gateway.test/v1/projects/p/locations/l/publishers/mistralai/models/large:rawPredict",
            "gcp.vertex_ai",
            "large",
        ),
    ],
)
def test_the_address_names_the_provider_and_may_name_the_model(url, provider_name, model, traces):
    post(url, {"messages": MESSAGES}, canned.chat())
    span = traces.one("model_call")
    assert (span["gen_ai.provider.name"], span.get("gen_ai.request.model"), span.tokens) == (
        provider_name,
        model,
        (1000, 100),
    )


def test_a_setting_names_a_gateways_own_routes_and_can_take_one_out(traces, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_ROUTES", " https://LLM.test:8443/*/ask/ = OpenAI-Chat, /api/chat=none")
    traces.instrument()
    body = {"model": "gpt-4o", "messages": MESSAGES}
    for url in ("https://llm.test:8443/team/ask", "https://other.test/team/ask", "https://llm.test/api/chat"):
        post(url, body, canned.chat())
    assert traces.one("model_call").tokens == (1000, 100)


def test_the_setting_holds_for_a_clients_own_post_too(traces):
    traces.instrument(routes={"llm.test/v1/ask": "openai_chat"})
    client = canned.client("openai", canned.chat(), url="https://llm.test/v1")
    client.post("/ask", cast_to=object, body={"model": "gpt-4o", "messages": MESSAGES})
    assert traces.one("model_call").tokens == (1000, 100)


def test_every_format_that_the_setting_takes_has_a_row():
    assert {rule.name for rule in routes.ROUTE_RULES} - {None} == set(GATEWAY_FORMATS) - {"none"}


@each_api(Chat, Messages)
async def test_a_client_that_is_turned_off_is_not_traced_by_its_transport_instead(api, provider, traces, monkeypatch):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", f"spanledger_{api.package}")
    traces.instrument()
    await done(api.create())
    assert (len(provider.bill), traces.of("model_call")) == (1, [])


def test_openai_still_heeds_the_servers_word_when_a_body_breaks_off(traces):
    """It does so only while httpx's `send` is its own."""
    openai, http, sent = pytest.importorskip("openai", "3.76"), canned.http_of("openai"), []

    def broken():
        yield b"{"
        raise http.ReadError("gone")

    def answer(request):
        sent.append(request)
        return http.Response(200, headers={"x-should-retry": "false"}, content=broken())

    client = openai.OpenAI(api_key="unused", http_client=http.Client(transport=http.MockTransport(answer)))
    with pytest.raises(openai.APIConnectionError):
        client.chat.completions.create(model="gpt-4o", messages=MESSAGES)
    assert len(sent) == 1
