"""Whose providers are used under `spanledger run`, and what is sent where."""

import json

import pytest
from cli_apps import CLIENT, app, named, of_kind, run, spans_in
from cli_collector import collector
from scripted_provider import Reply

from spanledger._launch import otlp_env

OWN_PROVIDERS = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter, reader = InMemorySpanExporter(), InMemoryMetricReader()
tracers, meters = TracerProvider(), MeterProvider([reader])
tracers.add_span_processor(SimpleSpanProcessor(exporter))

def show():
    print([span.name for span in exporter.get_finished_spans()])
    scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    found = [metric for scope in scopes for metric in scope.metrics if metric.name == "gen_ai.client.token.usage"]
    print(max(point.sum for point in found[0].data.data_points))
"""


def test_an_apps_api_spans_get_totals_and_with_no_endpoint_only_the_model_is_contacted(tmp_path, provider):
    provider.play(Reply(input=11), Reply(input=22))
    source = """
        import asyncio, sys
        from opentelemetry import trace
        ports = set()
        sys.addaudithook(lambda event, args: event == "socket.connect" and ports.add(args[1][1]))

        @trace.get_tracer("app").start_as_current_span("job")
        async def job():
            ask(), ask()

        asyncio.run(job())
        print(*ports, any(name.startswith("opentelemetry.exporter") for name in sys.modules))
    """
    env = {"OTEL_TRACES_EXPORTER": "otlp"}
    ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, source), env=env)
    assert ended.out == f"{provider.server_port} False\n"
    assert named(spans_in(tmp_path / "t"), "job")["total.input_tokens"] == 33
    assert any(row.startswith("job 33 ") for row in ended.rows)


@pytest.mark.slow
def test_an_app_keeps_providers_that_it_sets_after_its_first_call(tmp_path, provider):
    provider.play(Reply(input=100), Reply(input=200))
    source = """
        early = trace.get_tracer("app")
        ask()
        print(type(trace.get_tracer_provider()).__name__)
        trace.set_tracer_provider(tracers)
        metrics.set_meter_provider(meters)
        with early.start_as_current_span("request"):
            ask()
        show()
    """
    with collector() as received:
        ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, OWN_PROVIDERS, source), env=received.environment)
    assert ended.out.splitlines() == ["ProxyTracerProvider", "['chat gpt-4o', 'request']", "200"]
    assert ended.rows[0].endswith("for 2 model calls")
    assert named(spans_in(tmp_path / "t"), "request")["total.input_tokens"] == 200
    assert (received.span_names, [*received.input_tokens().values()]) == (["chat gpt-4o"], [100])


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [
        "spanledger.instrument(tracer_provider=tracers, meter_provider=meters, budgets=budgets)",
        "spanledger.instrument(budgets=budgets)\n"
        "metrics.set_meter_provider(meters); trace.set_tracer_provider(tracers)",
    ],
    ids=["with providers", "before providers"],
)
def test_an_app_that_instruments_itself_is_traced_once_with_its_own_settings(tmp_path, provider, setup):
    provider.play(Reply(input=100))
    budgets = "import spanledger; budgets = [spanledger.Budget(tokens=50)]"
    command = app(tmp_path, CLIENT, OWN_PROVIDERS, budgets, setup, "ask(); show()")
    with collector() as received:
        ended = run("--out", tmp_path / "t", *command, env=received.environment)
    names, tokens = ended.out.splitlines()
    assert (names.count("chat gpt-4o"), names.count("budget exhausted"), tokens) == (1, 1, "100")
    assert len(of_kind(spans_in(tmp_path / "t"), "model_call")) == 1
    assert (received.span_names, received.input_tokens()) == ([], {})


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_with_an_endpoint_each_process_sends_its_own_spend_once(tmp_path, provider, protocol):
    provider.script = lambda asked: Reply(input=int(asked.question))
    source = """
        import multiprocessing, os, sys

        def work(tokens):
            global client
            client = openai.OpenAI()
            ask(tokens)

        if __name__ == "__main__":
            ask("1")
            for method, tokens in ("fork", "20"), ("spawn", "300"):
                worker = multiprocessing.get_context(method).Process(target=work, args=[tokens])
                worker.start()
                worker.join()
            if os.fork() == 0:
                sys.exit(work("4000"))
            os.wait()
            ask("50000")
    """
    env = {"OTEL_SERVICE_NAME": "shop", "OTEL_EXPORTER_OTLP_HEADERS": "x-key=abc", "OTEL_METRIC_EXPORT_INTERVAL": "50"}
    with collector(protocol) as received:
        ended = run(*app(tmp_path, CLIENT, source), env=env | received.environment)
    assert received.span_names == ["chat gpt-4o"] * 5, ended.err
    assert sorted(received.input_tokens().values()) == [20, 300, 4000, 50001]
    assert (received.services, received.headers["x-key"]) == ({"shop"}, "abc")
    assert any(row.startswith("gpt-4o-2024-08-06 54,321 ") for row in ended.rows)


@pytest.mark.slow
def test_a_span_that_began_before_a_fork_is_sent_by_the_child_that_ends_it(tmp_path, provider):
    source = """
        import os
        from opentelemetry import trace

        span = trace.get_tracer("app").start_span("daemon")
        if os.fork():
            os.wait()
        else:
            span.end()
    """
    with collector() as received:
        run(*app(tmp_path, source), env=received.environment)
    assert received.span_names == ["daemon"]


@pytest.mark.slow
def test_a_fork_does_not_catch_grpc_in_the_middle_of_an_export(tmp_path, provider):
    source = """
        import os, time

        ask()
        for _ in range(40):
            time.sleep(0.003)
            if os.fork() == 0:
                os._exit(0)
            os.wait()
    """
    with collector("grpc") as received:
        ended = run(*app(tmp_path, CLIENT, source), env={"OTEL_METRIC_EXPORT_INTERVAL": "1"} | received.environment)
    assert received.input_tokens()
    assert "skipping fork() handlers" not in ended.err


@pytest.mark.slow
def test_a_thread_whose_first_call_comes_after_the_main_thread_has_ended_is_sent(tmp_path, provider):
    provider.play(Reply(input=7))
    source = "import threading; threading.Thread(target=lambda: (threading.main_thread().join(), ask())).start()"
    with collector() as received:
        run(
            *app(tmp_path, CLIENT, source),
            env=received.environment | {"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod"},
        )
    ((instance, tokens),) = received.input_tokens().items()
    assert (received.span_names, instance.rstrip("0123456789"), tokens) == (["chat gpt-4o"], "pod-", 7)


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_neither_calls_nor_the_exit(tmp_path, provider):
    env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "100000", "OTEL_BSP_SCHEDULE_DELAY": "1"}
    with collector(answers=False) as received:
        ended = run(*app(tmp_path, CLIENT, "for _ in range(20): ask()"), env=env | received.environment)
    assert (ended.code, received.paths) == (0, {"/v1/traces", "/v1/metrics"})
    assert "gave up on the collector" in ended.rows[0]
    assert ended.rows[1].endswith("for 20 model calls")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {}),
        ({"ENDPOINT": "http://c:4318/"}, {s: [f"http://c:4318/v1/{s}", "http/protobuf"] for s in otlp_env.SIGNALS}),
        ({"TRACES_ENDPOINT": "http://c:4317"}, {"traces": ["http://c:4317", "grpc"]}),
        ({"METRICS_ENDPOINT": "c:4317"}, {"metrics": ["c:4317", "grpc"]}),
        ({"TRACES_ENDPOINT": "https://c/in"}, {"traces": ["https://c/in", "http/protobuf"]}),
        (
            {"ENDPOINT": "http://c:4317", "PROTOCOL": "http/protobuf", "METRICS_PROTOCOL": "grpc"},
            {"traces": ["http://c:4317/v1/traces", "http/protobuf"], "metrics": ["http://c:4317", "grpc"]},
        ),
        ({"ENDPOINT": "c:4317", "OTEL_METRICS_EXPORTER": "none"}, {"traces": ["c:4317", "grpc"]}),
        ({"ENDPOINT": "c:4317", "OTEL_SDK_DISABLED": "true"}, {}),
    ],
)
def test_the_standard_variables_choose_endpoint_and_protocol(variables, expected):
    environ = {name if "OTEL" in name else f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    assert json.loads(json.dumps(otlp_env.read(environ))) == [expected, []]
