"""The views against `spanledger report`, on what the product itself writes."""

import contextlib
import json

import openai
import pytest
from calling import BetaMessages
from cli_apps import CLIENT, SPANLEDGER, app, run
from report_output import ask
from scripted_provider import Reply
from service_fixtures import running_service
from stack_runs import CALL_COST

import spanledger
from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor

SECRET = "Zorblatt"


@pytest.fixture
def written(tmp_path, traces, provider):
    """A function that returns the test's own spans, with nothing removed, as the lines of a trace file."""
    provider.script = lambda asked: Reply(input=1000, output=100)
    path = tmp_path / "written.jsonl"
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(path)]))
    return lambda: lines_of(path)


def lines_of(path):
    return path.read_text().splitlines(keepends=True)


def test_every_sort_of_call_is_as_in_the_report(history, written, provider):
    part = {"input_tokens": 1000, "output_tokens": 100}
    iterations = [part | {"type": "advisor_message", "model": "claude-opus-4-1"}, part | {"type": "message"}]
    provider.play(Reply(extra={"usage": part | {"iterations": iterations}}), Reply(input=900, cached=600))
    with spanledger.turn("exact", attributes={"tenant.id": "acme"}):
        BetaMessages().create()
        ask()
        openai.OpenAI().embeddings.create(model="text-embedding-3-small", input="Hello")
        spanledger.charge(0.25, name="search")

    provider.play(Reply(reports_usage=False), Reply(status=400), Reply(body=b"audio"))
    cap = spanledger.Budget(model_calls=4, action="stop")
    with spanledger.turn("inexact", attributes={"tenant.id": "globex"}, budget=cap):
        ask()
        with pytest.raises(openai.BadRequestError):
            ask()
        openai.OpenAI().audio.speech.create(model="tts-1", voice="alloy", input="Hello")
        ask(model="a-model-with-no-price")
        with pytest.raises(spanledger.BudgetExhausted):
            ask()

    history.add_lines(written())
    history.add_lines(written())
    groups = {key[1:]: (figures["cost_usd"], figures["exact"]) for key, figures in history.agreed().items()}
    assert groups["acme", "claude-opus-4-1"] == (0.0225, True)
    assert groups["acme", "charge search"] == (0.25, True)
    assert groups["globex", "a-model-with-no-price"] == (None, False)
    assert len(groups) == 9


def test_a_tenant_is_found_wherever_the_report_finds_it(history, written, traces):
    traces.instrument(span_attributes=["customer"])
    with traces.tracer.start_as_current_span("GET /", attributes={"tenant.id": "on the request", "customer": "c1"}):
        with spanledger.turn():
            ask()
        with spanledger.turn(attributes={"tenant.id": "on the turn"}):
            ask()
            with spanledger.turn(attributes={"tenant.id": 7}):
                ask()
    with traces.tracer.start_as_current_span("GET /") as request:
        ask()
        request.set_attribute("tenant.id", "set afterwards")
    ask()

    lines = [json.loads(text) for text in written()]
    for request in lines:
        on_resource = {"key": "tenant.id", "value": {"stringValue": "on the resource"}}
        request["resourceSpans"][0]["resource"]["attributes"].append(on_resource)
    history.add_lines([json.dumps(request) + "\n" for request in lines])

    tenants = ("on the request", "on the turn", "7", "set afterwards", "on the resource")
    assert history.costs("tenant.id") == dict.fromkeys(tenants, (CALL_COST, True))
    assert history.costs("customer") == {"c1": (0.0105, True), None: (0.007, True)}


def test_a_response_that_two_processes_polled_counts_once(history, provider, tmp_path):
    provider.script = lambda asked: Reply(id="job", input=1000, output=100, extra={"background": True})
    for number in range(2):
        out = tmp_path / f"poll-{number}.jsonl"
        assert run("--out", out, *app(tmp_path, CLIENT, "client.responses.retrieve('job')")).code == 0
        assert "spanledger.cost_usd" in out.read_text()
        history.add_lines(lines_of(out))

    assert history.costs("model") == {"gpt-4o-2024-08-06": (CALL_COST, True)}


def test_a_call_through_a_gateway_counts_once(history, written, traces, tmp_path):
    out = tmp_path / "gateway.jsonl"
    with running_service(tmp_path, "fastapi", launcher=(SPANLEDGER, "run", "--out", out)) as gateway:
        traces.instrument(**gateway.settings)
        with spanledger.turn(attributes={"tenant.id": "acme"}):
            client = openai.OpenAI(base_url=gateway.url("/passing"))
            client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hello"}])

    assert "spanledger.relayed" in out.read_text()
    history.add_lines(written() + lines_of(out))
    assert history.costs("tenant.id") == {"acme": (CALL_COST, True)}


def test_lost_calls_are_named_for_their_process_until_they_arrive(history, written):
    for _ in range(5):
        ask()
    with spanledger.turn():
        ask()
    first, second, third, fourth, fifth, last, turn = written()

    history.add_lines([second, second, fifth])
    history.add_lines([turn])
    (process,) = history.view("missing_calls")
    reported = history.reports.json()["input"]
    assert (process["missing_calls"], process["missing_cost_usd"]) == (4, 0.014)
    assert (reported["missing_calls"], reported["missing_cost_usd"]) == (4, 0.014)

    history.add_lines([last, first, third])
    assert history.costs("tenant.id") == {None: (0.0175, False)}
    history.add_lines([fourth])
    assert history.costs("tenant.id") == {None: (0.021, True)}
    assert history.view("missing_calls") == []


def test_no_content_reaches_the_table_or_the_queue(history, pipeline, written, traces, provider, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "span_only")
    spanledger.uninstrument()
    traces.instrument()
    names = ("gcp.vertex.agent.llm_request", "input.value", "url.full", "gen_ai.prompt.0.content", "gen_ai.agent.name")
    content = dict.fromkeys(names, SECRET)
    tracer = traces.tracer_provider.get_tracer("shop", attributes=content)
    provider.play(Reply(text=SECRET, input=1000, output=100), Reply(status=400, error=SECRET))

    with contextlib.suppress(KeyError), tracer.start_as_current_span(SECRET, attributes=content) as request:
        request.set_attribute("user.id", "u7")
        request.add_event(SECRET, content)
        request.add_event("", content)
        request.add_link(request.get_span_context(), content)
        with spanledger.turn("support", attributes={"plan": "pro"}):
            ask(SECRET)
            with contextlib.suppress(openai.BadRequestError):
                ask(SECRET)
            raise KeyError(SECRET)

    lines = written()
    assert all(SECRET in text for text in lines if '"gen_ai.request.model"' in text)
    history.add_lines(lines)
    assert history.costs("user.id") == {"u7": (CALL_COST, True)}
    assert history.costs("plan") == {"pro": (CALL_COST, True)}

    assert SECRET not in json.dumps(pipeline.database.rows("SELECT * FROM spanledger.otel_traces"))
    queue = b"".join(path.read_bytes() for path in pipeline.collector.queue_folder.iterdir())
    assert b"spanledger.kind" in queue
    assert SECRET.encode() not in queue
