"""`OTEL_TRACES_EXPORTER` and `OTEL_METRICS_EXPORTER` under `spanledger run`."""

import json
import re

import pytest
from cli_apps import CALLS, app, run
from cli_collector import collector
from scripted_provider import Reply

from spanledger._launch import otlp_env

TRACES = "OTEL_TRACES_EXPORTER"
METRICS = "OTEL_METRICS_EXPORTER"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


def printed(output):
    """The JSON objects in an output."""
    return [json.loads(text) for text in re.findall(r"^\{$.*?^\}$", output, re.MULTILINE | re.DOTALL)]


@pytest.mark.slow
@pytest.mark.parametrize("own_provider", [False, True])
def test_console_prints_each_span_once_and_no_content(tmp_path, provider, own_provider):
    provider.play(Reply(text="private reply", input=1000))
    source = f"""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        if {own_provider}:
            trace.set_tracer_provider(TracerProvider())
        with trace.get_tracer("app").start_as_current_span("job", attributes={{"question": "private question"}}):
            calls(1)
    """
    ended = run("--quiet", *app(tmp_path, CALLS, source), env={TRACES: "console"})
    call, job = printed(ended.out)
    assert (call["name"], call["attributes"]["gen_ai.usage.input_tokens"], job["name"]) == ("chat gpt-4o", 1000, "job")
    assert "private" not in ended.out
    assert "Hello" not in ended.out
    assert ended.err == ""


@pytest.mark.slow
def test_console_and_otlp_both_get_both_signals(tmp_path, provider):
    with collector() as received:
        env = received.environment | {TRACES: "Console, otlp", METRICS: "otlp,console"}
        ended = run("--quiet", *app(tmp_path, CALLS, "calls(1)"), env=env)
    span, metrics = printed(ended.out)
    assert span["name"] == "chat gpt-4o"
    assert "spanledger.cost" in json.dumps(metrics["resource_metrics"])
    assert list(received.span_names) == ["chat gpt-4o"]


@pytest.mark.slow
def test_a_childs_spans_stay_out_of_the_output_that_the_app_captures(tmp_path, provider):
    source = """
        import subprocess, sys
        if sys.argv[1:]:
            calls(1)
        else:
            assert subprocess.check_output([sys.executable, __file__, "child"]) == b""
    """
    ended = run("--quiet", *app(tmp_path, CALLS, source), env={TRACES: "console", METRICS: "console"})
    assert (ended.code, len(printed(ended.out))) == (0, 2)


@pytest.mark.slow
def test_console_works_when_only_the_app_has_the_variable(tmp_path, provider):
    ended = run("--quiet", "env", f"{TRACES}=console", *app(tmp_path, CALLS, "calls(1)"))
    assert [span["name"] for span in printed(ended.out)] == ["chat gpt-4o"]


@pytest.mark.slow
def test_an_exporter_that_we_lack_is_named_and_the_app_runs():
    ended = run("--quiet", "echo", "ran", env={TRACES: "zipkin"})
    assert (ended.code, ended.out) == (0, "ran\n")
    assert f"{TRACES}: `spanledger run` has no exporter 'zipkin'" in ended.err


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, []),
        ({TRACES: "none", METRICS: '"console"'}, []),
        ({TRACES: "otlp_proto_http,console", **ENDPOINT}, []),
        ({TRACES: "zipkin", "OTEL_SDK_DISABLED": "true"}, []),
        ({METRICS: "prometheus,otlp", **ENDPOINT}, [f"{METRICS}: `spanledger run` has no exporter 'prometheus'"]),
        ({TRACES: "console,otlp"}, [f"{TRACES}: `spanledger run` sends nothing by otlp until"]),
    ],
)
def test_each_exporter_that_will_not_run_gets_a_message(environ, expected):
    messages = otlp_env.unserved_exporters(environ)
    assert len(messages) == len(expected)
    assert all(map(str.startswith, messages, expected))
