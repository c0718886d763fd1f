"""The public instrumentors work as those of any OpenTelemetry instrumentation do."""

import inspect
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
from opentelemetry.instrumentation.distro import DefaultDistro
from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import spanledger
from spanledger import instrumentors
from spanledger._instrument import LIBRARIES
from spanledger.instrumentors import AnthropicInstrumentor, OpenAIInstrumentor, SpanledgerInstrumentor

ALL = [getattr(instrumentors, name) for name in instrumentors.__all__]
SINGLE = [kind for kind in ALL if kind is not SpanledgerInstrumentor]
ENTRY_POINTS = [point for point in entry_points(group="opentelemetry_instrumentor") if "spanledger" in point.name]

each_class = pytest.mark.parametrize("kind", ALL)
both_kinds = pytest.mark.parametrize("kind", [OpenAIInstrumentor, SpanledgerInstrumentor])


def own_provider():
    """Return a tracer provider such as an app builds, and the exporter that gets its spans."""
    exporter = InMemorySpanExporter()
    tracers = TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    return tracers, exporter


def turned_on():
    return {kind for kind in ALL if kind().is_instrumented_by_opentelemetry}


@both_kinds
def test_calls_go_to_the_given_providers_until_it_is_uninstrumented(kind, api, provider):
    tracers, exporter = own_provider()
    reader = InMemoryMetricReader()

    kind().instrument(tracer_provider=tracers, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    api.create()
    kind().uninstrument()
    api.create()

    (span,) = exporter.get_finished_spans()
    assert span.attributes["gen_ai.usage.input_tokens"] == provider.bill[0].input
    assert "gen_ai.client.token.usage" in reader.get_metrics_data().to_json()


def test_another_librarys_instrumentor_leaves_a_client_alone(api):
    tracers, exporter = own_provider()
    AnthropicInstrumentor().instrument(tracer_provider=tracers)
    api.create()
    assert exporter.get_finished_spans() == ()


@both_kinds
def test_a_second_call_changes_the_provider_and_patches_nothing_twice(kind, api):
    first, first_exporter = own_provider()
    second, second_exporter = own_provider()

    kind().instrument(tracer_provider=first)
    kind().instrument(tracer_provider=second)
    api.create()

    assert len(first_exporter.get_finished_spans()) == 0
    assert len(second_exporter.get_finished_spans()) == 1


def test_the_instrumentor_for_everything_takes_settings(api):
    SpanledgerInstrumentor().instrument(budgets=[spanledger.Budget(model_calls=0, action="stop")])
    with pytest.raises(spanledger.BudgetExhausted):
        api.create()


@pytest.mark.parametrize("kind", SINGLE)
def test_each_is_turned_on_and_off_alone(kind):
    kind().instrument()
    assert turned_on() == {kind}
    kind().uninstrument()
    assert turned_on() == set()


def test_the_classes_and_the_functions_agree_on_what_is_on():
    spanledger.instrument()
    assert turned_on() == set(ALL)

    OpenAIInstrumentor().uninstrument()
    assert turned_on() == set(SINGLE) - {OpenAIInstrumentor}

    SpanledgerInstrumentor().uninstrument()
    assert turned_on() == set()

    SpanledgerInstrumentor().instrument()
    spanledger.uninstrument()
    assert turned_on() == set()


def test_the_instrumentor_for_everything_leaves_out_what_the_environment_turns_off(monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_openai")
    SpanledgerInstrumentor().instrument()
    assert turned_on() == set(ALL) - {OpenAIInstrumentor}


@both_kinds
def test_uninstrumenting_what_is_off_only_warns(kind, caplog):
    kind().uninstrument()
    assert "already uninstrumented" in caplog.text


def test_each_library_has_a_class_and_an_entry_point():
    assert {point.name: point.load() for point in ENTRY_POINTS} == {f"spanledger_{k.library}": k for k in SINGLE}
    assert {kind.library for kind in SINGLE} == {library.name for library in LIBRARIES}


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"skip_dep_check": True},
        {"raise_exception_on_conflict": True},
        {"skip_dep_check": True, "enable_commenter": True, "logger_provider": None, "tracer_provider": None},
    ],
    ids=str,
)
def test_a_distro_can_load_them_with_keywords_of_its_own(keywords):
    for point in ENTRY_POINTS:
        DefaultDistro().load_instrumentor(point, **keywords)
    assert turned_on() == set(ALL)


@each_class
@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"tracer_provider": "otlp"}, "tracer_provider must be a TracerProvider, not str"),
        ({"tracer_provider": TracerProvider}, "not the class TracerProvider"),
        ({"meter_provider": TracerProvider(shutdown_on_exit=False)}, "must be a MeterProvider, not TracerProvider"),
        ({"trace_provider": None}, "Did you mean 'tracer_provider'?"),
        ({"hook": print}, "It takes tracer_provider, meter_provider"),
    ],
    ids=["text", "class", "swapped", "misspelt", "unknown"],
)
def test_a_wrong_argument_names_the_class_and_changes_nothing(kind, keywords, advice):
    with pytest.raises(TypeError, match=rf"^{kind.__name__}\.instrument\(\).*{re.escape(advice)}"):
        kind().instrument(**keywords)
    assert turned_on() == set()


@each_class
def test_logger_providers_are_accepted(kind):
    kind().instrument(logger_provider=object(), event_logger_provider=object())
    assert kind in turned_on()


@both_kinds
def test_a_provider_in_the_wrong_place_names_the_class(kind):
    tracers, _ = own_provider()
    with pytest.raises(TypeError, match=rf"^{kind.__name__}\(\) takes no arguments"):
        kind(tracer_provider=tracers)
    with pytest.raises(TypeError, match=rf"^{kind.__name__}\.instrument\(\) takes only keyword arguments"):
        kind().instrument(tracers)


def test_a_setting_that_is_given_to_one_library_says_where_it_belongs():
    with pytest.raises(TypeError, match=r"^OpenAIInstrumentor.*'budgets'.*SpanledgerInstrumentor"):
        OpenAIInstrumentor().instrument(budgets=[])


def test_a_malformed_setting_names_the_class():
    with pytest.raises(ValueError, match=r"^SpanledgerInstrumentor: .*Did you mean 'refuse'"):
        SpanledgerInstrumentor().instrument(on_outage="refuze")
    assert turned_on() == set()


def test_the_function_checks_its_providers_too():
    with pytest.raises(TypeError, match=r"^instrument\(\): tracer_provider must be a TracerProvider"):
        spanledger.instrument(tracer_provider="otlp")


@each_class
def test_each_is_an_instrumentor_with_source_and_documented_providers(kind):
    assert isinstance(kind(), BaseInstrumentor)
    assert inspect.getsource(kind).startswith(f"class {kind.__name__}(")
    assert "tracer_provider" in kind.__doc__
    assert "meter_provider" in kind.__doc__


@pytest.mark.parametrize("argument", inspect.signature(spanledger.instrument).parameters)
def test_every_argument_is_documented(argument):
    assert f" {argument}: " in spanledger.instrument.__doc__
    assert argument in SpanledgerInstrumentor.__doc__


def test_importing_the_module_patches_nothing_and_loads_no_client():
    source = """if True:
        import os, subprocess, sys, threading
        from opentelemetry.sdk.trace import TracerProvider

        def watched():
            methods = [vars(threading.Thread)["start"], vars(subprocess.Popen)["__init__"]]
            return [*methods, vars(TracerProvider)["get_tracer"], os._exit, *sys.meta_path]

        before = watched()
        from spanledger.instrumentors import *
        OpenAIInstrumentor()
        assert list(map(id, watched())) == list(map(id, before))
        print(*{name.split(".")[0] for name in sys.modules})
    """
    ended = subprocess.run([sys.executable, "-W", "error", "-c", source], capture_output=True, text=True, check=True)
    clients = {library.name for library in LIBRARIES} | {"langchain_core", "langgraph", "agents", "httpx2"}
    assert clients.isdisjoint(ended.stdout.split())
