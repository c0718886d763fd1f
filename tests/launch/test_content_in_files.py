"""What `--out` and our own exporter keep of spans that are not ours, whoever provides the tracer."""

import json
import re
from pathlib import Path

import pytest
import yaml
from cli_apps import CLIENT, SPANLEDGER, app, finish, named, run, spans_in, started
from cli_collector import collector

from spanledger._otel import allowlist, names

OWN_PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Printing(SpanProcessor):
    def on_end(self, span):
        print(span.name, span.attributes.get("question"))

provider = TracerProvider(resource=Resource({"service.name": "shop", "process.command_args": ["ask", "Zorblatt"]}))
provider.add_span_processor(Printing())
trace.set_tracer_provider(provider)
"""
TRACED_APP = """
import contextlib, spanledger
from opentelemetry import trace

SECRET = "Zorb" + "latt"
NAMES = "question", "gcp.vertex.agent.llm_request", "pydantic_ai.all_messages", "llm.input_messages.0.message.content"
content = dict.fromkeys(NAMES, SECRET)
tracer = trace.get_tracer("shop", attributes=content)
with tracer.start_as_current_span("GET /orders/{id}", attributes={"user.id": "u7", "region": "eu"} | content) as span:
    span.add_event("asked", content)
    span.add_event(f"the user asked about {SECRET}")
    links = [trace.Link(span.get_span_context(), content)]
    with contextlib.suppress(KeyError), tracer.start_as_current_span(f"Find out all about {SECRET}", links=links):
        with spanledger.turn("support", attributes={"plan": "pro"}):
            trace.get_current_span().set_attributes(content)
            ask()
        raise KeyError(SECRET)
"""
each_provider = pytest.mark.parametrize("setup", ["", OWN_PROVIDER], ids=["ours", "the app's"])


@each_provider
def test_only_listed_attributes_and_the_apps_keys_are_kept(tmp_path, provider, setup):
    with collector() as received:
        env = received.environment | {"SPANLEDGER_SPAN_ATTRIBUTES": "region"}
        ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, setup, TRACED_APP), env=env)
    assert "Zorblatt" not in (tmp_path / "t").read_text() + str(received._traces) + ended.err
    spans = spans_in(tmp_path / "t")
    assert [span["name"] for span in spans] == ["chat gpt-4o", "invoke_agent support", "shop", "GET /orders/{id}"]
    assert (spans[-1]["region"], spans[-1]["total.model_calls"]) == ("eu", 1)
    with started(SPANLEDGER, "report", tmp_path / "t", "--json", "--by", "user.id,plan,region") as process:
        assert [group["key"] for group in json.loads(finish(process).out)["groups"]] == [["u7", "pro", "eu"]]


@pytest.mark.slow
def test_the_apps_own_exporter_gets_all_that_it_did(tmp_path, provider):
    ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, OWN_PROVIDER, TRACED_APP))
    assert ended.out.splitlines()[-2:] == ["Find out all about Zorblatt None", "GET /orders/{id} Zorblatt"]


@pytest.mark.slow
@each_provider
def test_content_is_kept_when_it_is_asked_for(tmp_path, provider, setup):
    env = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only"}
    run("--out", tmp_path / "t", *app(tmp_path, CLIENT, setup, TRACED_APP), env=env)
    spans = spans_in(tmp_path / "t")
    assert named(spans, "GET /orders/{id}")["question"] == "Zorblatt"
    assert "Hello" in named(spans, "chat gpt-4o")["gen_ai.input.messages"]


def test_all_of_our_own_names_are_listed_but_those_of_content():
    ours = {value for name, value in vars(names).items() if name.isupper() and "." in value}
    unlisted = {name for name in ours if not allowlist.allows_attribute(name)}
    not_on_spans = {names.TOKEN_TYPE, names.TOKEN_USAGE_METRIC, names.DURATION_METRIC, names.CONTENT_EVENT}
    messages = {names.INPUT_MESSAGES, names.OUTPUT_MESSAGES, names.SYSTEM_INSTRUCTIONS}
    assert unlisted - not_on_spans == messages | {names.TOOL_DEFINITIONS, names.TOOL_ARGUMENTS, names.TOOL_RESULT}


def test_the_collectors_archive_has_the_same_lists():
    config = yaml.safe_load((Path(__file__).parents[2] / "collector-config/collector-archive.yaml").read_text())
    statements = config["processors"]["transform/without_content"]["trace_statements"]
    texts = [json.loads(text) for statement in statements for text in re.findall(r'"(?:[^"\\]|\\.)*"', statement)]
    assert allowlist.ATTRIBUTE_PATTERN in texts
    assert allowlist.NAME_PATTERN in texts
