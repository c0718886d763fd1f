"""Beside the real SDKs of Logfire, Phoenix, Langfuse, MLflow and Datadog. `make test-versions` installs them.

Each is loaded only in an app of its own, with its telemetry off, and sends to a receiver on loopback.
"""

import gzip
import importlib.util
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from cli_apps import CALLS, SCRIPTS, SPANLEDGER, app, finish, named, of_kind, spans_in, started
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from scripted_provider import agent_script

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ddtrace"), reason="needs the vendors' SDKs")

ONLY_LOOPBACK = """
import os, sys

def refuse_other_hosts(event, args):
    host = args[0] if event == "socket.getaddrinfo" else args[1][0] if event == "socket.connect" else None
    if host not in (None, "127.0.0.1"):
        print("the app tried to reach", host, file=sys.stderr)
        os._exit(9)

sys.addaudithook(refuse_other_hosts)
RECEIVER = os.environ["RECEIVER"]
"""
SETUPS = {
    "logfire": """
        import logfire
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        reader = InMemoryMetricReader()
        logfire.configure(
            send_to_logfire=False,
            console=False,
            additional_span_processors=[BatchSpanProcessor(OTLPSpanExporter(RECEIVER + "/v1/traces"))],
            metrics=logfire.MetricsOptions(additional_readers=[reader]),
        )
    """,
    "phoenix": """
        import phoenix.otel
        phoenix.otel.register(endpoint=RECEIVER + "/v1/traces", verbose=False)
    """,
    "langfuse": """
        import langfuse
        langfuse.Langfuse(public_key="dummy", secret_key="dummy", base_url=RECEIVER)
    """,
    "datadog": "import ddtrace.auto",
}
DATADOG_FEATURES = """
    AGENTLESS CRASHTRACKING EXPERIMENTAL_FLAGGING_PROVIDER FEATURE_FLAGS INSTRUMENTATION_TELEMETRY LLMOBS
    REMOTE_CONFIGURATION RUNTIME_METRICS SYMBOL_DATABASE_UPLOAD TRACE_STATS_COMPUTATION
"""
SETTINGS = """
[[budget]]
name = "tenant"
per = "tenant.id"
model_calls = 3
action = "stop"

[store]
url = "sqlite:///budgets.db"
"""
AGENT = """
import spanledger
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from opentelemetry import trace

def search(query: str = "") -> str:
    "Searches."
    return "found"

agent = create_agent(ChatOpenAI(model="gpt-4o", max_retries=0), [search], name="support")
tracer = trace.get_tracer("shop")
for tenant in ("acme", "acme", "globex"):
    with tracer.start_as_current_span("request", attributes={"tenant.id": tenant, "question": "Zorblatt"}):
        with tracer.start_as_current_span("handler"):
            try:
                agent.invoke({"messages": ["Hello"]})
                print("answered")
            except spanledger.BudgetExhausted as refusal:
                print("refused", refusal.key, refusal.report.usage.model_calls)
"""


class Sent(NamedTuple):
    name: str
    id: object
    parent: object
    text: str


class Receiver(BaseHTTPRequestHandler):
    """Takes OTLP, and what Datadog's tracer sends to its agent."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("/v1/traces"):
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    self.server.spans.append(Sent(span.name, span.span_id, span.parent_span_id, str(span)))
        elif self.path == "/v0.4/traces":
            for span in (span for trace in importlib.import_module("msgpack").unpackb(body) for span in trace):
                self.server.spans.append(Sent(span["resource"], span["span_id"], span.get("parent_id"), str(span)))
        answer = b"" if self.path.endswith("/v1/traces") else b"{}"
        self.send_response(200)
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The spans that the vendor's back end has received."""
    (tmp_path / "settings.toml").write_text(SETTINGS)
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server, socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {f"DD_{feature}_ENABLED": "false" for feature in DATADOG_FEATURES.split()} | {
            "RECEIVER": url,
            "SPANLEDGER_CONFIG": "settings.toml",
            "DD_TRACE_OTEL_ENABLED": "true",
            "DD_TRACE_AGENT_URL": url,
            "DD_TRACE_API_VERSION": "v0.4",
            "DD_DOGSTATSD_URL": f"udp://127.0.0.1:{statsd.getsockname()[1]}",
            "DO_NOT_TRACK": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield server.spans
        server.shutdown()


def ran(*command):
    with started(*command) as process:
        ended = finish(process)
    assert ended.code == 0, ended.err
    return ended


WAYS = {
    "run": ([SPANLEDGER, "run", "--out", "t"], "", ""),
    "instrument first": ([], "import spanledger; spanledger.instrument()", ""),
    "instrument last": ([], "", "import spanledger; spanledger.instrument()"),
    "opentelemetry-instrument": ([SCRIPTS / "opentelemetry-instrument"], "", ""),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("vendor", SETUPS)
def test_the_vendor_gets_whole_trees_and_budgets_hold(vendor, way, sent, provider, tmp_path):
    provider.script = agent_script()
    launcher, first, last = WAYS[way]
    ended = ran(*launcher, *app(tmp_path, ONLY_LOOPBACK, first, SETUPS[vendor], last, AGENT))
    assert (ended.out.splitlines(), len(provider.bill)) == (["answered", "refused acme 1", "answered"], 5)

    by_id = {span.id: span for span in sent}
    names = [span.name for span in sent]
    ours = ("invoke_agent support", "chat gpt-4o", "tool_round", "execute_tool search", "budget exhausted")
    assert [names.count(name) for name in ours] == [3, 6, 3, 3, 1]

    def nearest_of_ours(span):
        parent = by_id[span.parent]  # Datadog puts spans of its own between ours.
        return parent.name if parent.name in ours else nearest_of_ours(parent)

    assert {(span.name, nearest_of_ours(span)) for span in sent if span.name in ours[1:]} == {
        ("chat gpt-4o", "invoke_agent support"),
        ("tool_round", "invoke_agent support"),
        ("execute_tool search", "tool_round"),
        ("budget exhausted", "invoke_agent support"),
    }
    assert not [name for name in names if name.startswith(("BEGIN", "PRAGMA"))]  # our store's statements
    if vendor != "langfuse":  # It leaves out the app's plain spans, with us or without.
        assert ["Zorblatt" in span.text for span in sent if span.name == "request"] == [True] * 3

    if way == "run":
        assert "for 5 model calls, 1 refused" in ended.err
        assert "Zorblatt" not in (tmp_path / "t").read_text()
        report = json.loads(ran(SPANLEDGER, "report", "t", "--json", "--by", "tenant.id").out)
        assert {group["key"]: group["model_calls"] for group in report["groups"]} == {"acme": 3, "globex": 2}
        assert report["total"]["input_tokens"] == sum(reply.input for reply in provider.bill)
        assert (report["total"]["exact"], report["input"]["warnings"]) == (True, [])


OPEN_AT_EXIT = """
import openai
tools = [{"type": "function", "function": {"name": "search"}}]
openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}], tools=tools)
"""


@pytest.mark.parametrize("vendor", SETUPS)
def test_a_turn_that_is_open_at_exit_reaches_the_vendor_and_the_file(vendor, sent, provider, tmp_path):
    provider.script = agent_script()
    ran(SPANLEDGER, "run", "--out", "t", *app(tmp_path, ONLY_LOOPBACK, SETUPS[vendor], OPEN_AT_EXIT))
    assert named(spans_in(tmp_path / "t"), "invoke_agent loop")["outcome"] == "incomplete"
    assert {"invoke_agent loop", "chat gpt-4o"} < {span.name for span in sent}


MLFLOW = """
os.environ["MLFLOW_USE_DEFAULT_TRACER_PROVIDER"] = "false"
os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = RECEIVER + "/v1/traces"
os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
os.environ["MLFLOW_TRACKING_URI"] = RECEIVER
import mlflow
mlflow.tracing.enable()
"""
OWN_NAMES = {
    "langfuse": "langfuse.observation.cost_details",
    "logfire": "operation.cost",
    "mlflow": "mlflow.llm.cost",
    "phoenix": "llm.model_name",
}
ONE_CALL = "import spanledger; spanledger.instrument(); calls(1)"


def back_ends_of_calls(sent):
    calls = [span.text for span in sent if span.name == "chat gpt-4o"]
    return [[vendor for vendor, name in OWN_NAMES.items() if f'key: "{name}"' in text] for text in calls]


@pytest.mark.parametrize("vendor", [*SETUPS, "mlflow"])
def test_a_back_end_is_found_by_its_sdk(vendor, sent, provider, tmp_path):
    ran(*app(tmp_path, ONLY_LOOPBACK, SETUPS.get(vendor, MLFLOW), CALLS, ONE_CALL))
    assert back_ends_of_calls(sent) == [[vendor] if vendor in OWN_NAMES else []]


@pytest.mark.parametrize(("setting", "found"), [("", ["langfuse", "logfire"]), ("none", [])])
def test_an_sdk_that_joins_a_provider_late_is_found_too(setting, found, sent, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_BACKEND", setting)
    ran(*app(tmp_path, ONLY_LOOPBACK, SETUPS["logfire"], CALLS, ONE_CALL, SETUPS["langfuse"], "calls(1)"))
    assert sorted(back_ends_of_calls(sent), key=len) == [found[1:], found, found]  # Both SDKs send the second call.


def test_datadogs_launcher_can_stand_inside_ours(sent, provider, tmp_path):
    provider.script = agent_script()
    ended = ran(SPANLEDGER, "run", SCRIPTS / "ddtrace-run", *app(tmp_path, ONLY_LOOPBACK, AGENT))
    assert ended.out.splitlines() == ["answered", "refused acme 1", "answered"]
    assert "for 5 model calls, 1 refused" in ended.err
    assert [span.name for span in sent].count("invoke_agent support") == 3


def test_logfire_gets_our_metrics(sent, provider, tmp_path):
    show = """
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        (cost,) = [metric for scope in scopes for metric in scope.metrics if metric.name == "spanledger.cost"]
        print(sum(point.value for point in cost.data.data_points))
    """
    ended = ran(SPANLEDGER, "run", "--out", "t", *app(tmp_path, ONLY_LOOPBACK, SETUPS["logfire"], OPEN_AT_EXIT, show))
    (call,) = of_kind(spans_in(tmp_path / "t"), "model_call")
    assert float(ended.out) == call["cost_usd"] > 0


@pytest.mark.parametrize("launcher", [[], [SPANLEDGER, "run"]], ids=["bare", "run"])
def test_datadogs_own_spans_and_the_apps_nest_as_they_did(launcher, sent, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("DD_TRACE_OPENAI_ENABLED", "false")  # Its own span for the stream would be the parent.
    source = """
        import ddtrace, openai
        from opentelemetry import trace
        with ddtrace.tracer.trace("outer"), trace.get_tracer("shop").start_as_current_span("middle"):
            messages = [{"role": "user", "content": "Hi"}]
            stream = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages, stream=True)
            with ddtrace.tracer.trace("inner"):
                list(stream)
    """
    ran(*launcher, *app(tmp_path, ONLY_LOOPBACK, SETUPS["datadog"], source))
    names = {span.id: span.name for span in sent}
    parents = {span.name: names.get(span.parent) for span in sent}
    assert (parents["middle"], parents["inner"]) == ("outer", "middle")
