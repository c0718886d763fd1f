"""What `spanledger run` exports of tracers that would have had no provider without it."""

import sys
import textwrap

import pytest
from cli_apps import CLIENT, app, named, of_kind, run, spans_in
from cli_collector import collector
from scripted_provider import Reply

pytestmark = pytest.mark.slow

LIBRARY = """
from opentelemetry import trace
tracer = trace.get_tracer("agentkit")

def run(task, call=None):
    facts = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "claude-haiku-4-5", "agentkit.task": task}
    with tracer.start_as_current_span(task, attributes=facts) as span:
        span.add_event("said", {"text": task})
        if call:
            call()
        span.set_attributes({"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100})
        span.set_status(trace.StatusCode.ERROR, task)
    trace.get_current_span().set_attributes({"gen_ai.input.messages": task, "gen_ai.usage.input_tokens": 1000})
"""
REQUEST = """
import contextlib, spanledger
from opentelemetry import trace

with contextlib.suppress(KeyError), trace.get_tracer("shop").start_as_current_span("request") as span:
    span.set_attribute("tenant.id", "acme")
    span.add_event("checked", {"items": 3})
    with spanledger.turn():
        ask()
        trace.get_current_span().record_exception(KeyError("priv" + "ate"))
    raise KeyError("priv" + "ate")
"""


def install(tmp_path, name, source, folder="site-packages"):
    (tmp_path / folder / name).mkdir(parents=True)
    (tmp_path / folder / f"{name}-1.0.dist-info").mkdir()
    (tmp_path / folder / name / "__init__.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": str(tmp_path / folder)}


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
def test_a_library_exports_no_content_and_each_call_has_its_usage_once(folder, tmp_path, provider):
    provider.play(Reply(input=7))
    env = install(tmp_path, "agentkit", LIBRARY, folder) | {"SPANLEDGER_BACKEND": "mlflow"}
    source = """
        import agentkit, spanledger
        with spanledger.turn():
            agentkit.run("a private task", ask)
            agentkit.run("a private task")  # through a client that we do not trace
    """
    with collector() as received:
        ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, source), env=env | received.environment)
    spans = spans_in(tmp_path / "t")
    assert "private" not in (tmp_path / "t").read_text() + str(received._traces)
    assert [span for span in spans if "mlflow.llm.cost" in span] == of_kind(spans, "model_call")
    assert received.span_names == sorted(span["name"] for span in spans)
    with_usage = [span for span in spans if "gen_ai.usage.input_tokens" in span]
    assert [span["gen_ai.usage.input_tokens"] for span in with_usage] == [7, 1000]
    assert with_usage == of_kind(spans, "model_call")
    assert (with_usage[1]["cost_usd"], named(spans, "invoke_agent turn")["total.input_tokens"]) == (0.0015, 1007)
    assert ended.rows[0].endswith("for 2 model calls")


@pytest.mark.parametrize("installed", [False, True])
def test_the_apps_spans_keep_their_attributes_and_totals_but_no_exception_text(installed, tmp_path, provider):
    provider.play(Reply(input=7))
    if installed:
        env = install(tmp_path, "shop", CLIENT + REQUEST)
        (tmp_path / "site-packages/shop/__main__.py").touch()
        run("--out", tmp_path / "t", sys.executable, "-m", "shop", env=env)
    else:
        run("--out", tmp_path / "t", *app(tmp_path, CLIENT, REQUEST))
    request, written = named(spans_in(tmp_path / "t"), "request"), (tmp_path / "t").read_text()
    assert (request["tenant.id"], request["total.input_tokens"]) == ("acme", 7)
    assert [word in written for word in ("checked", "KeyError", "private", "Traceback")] == [True, True, False, False]


def test_content_capture_lets_the_apps_exception_text_out(tmp_path, provider):
    env = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only"}
    run("--out", tmp_path / "t", *app(tmp_path, CLIENT, REQUEST), env=env)
    assert "KeyError: 'private'" in (tmp_path / "t").read_text()


def test_true_for_content_capture_does_not_stop_the_app(tmp_path, provider):
    env = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, "ask('private')"), env=env)
    assert (ended.code, ended.err.count("none is captured")) == (0, 1)
    assert "private" not in (tmp_path / "t").read_text()
