"""`opentelemetry-instrument` exports with spanledger alone, and leaves the set-up to whoever else does it."""

import textwrap
from importlib.metadata import entry_points

import pytest
from cli_apps import CLIENT, SCRIPTS, app, finish, started
from cli_collector import collector

PRINTING_PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Printing(SpanProcessor):
    def on_end(self, span):
        print(span.name)

def set_provider():
    provider = TracerProvider()
    provider.add_span_processor(Printing())
    trace.set_tracer_provider(provider)
"""


def instrumented(command, received, **env):
    env |= received.environment | {"OTEL_LOGS_EXPORTER": "none"}
    with started(SCRIPTS / "opentelemetry-instrument", *command, env=env) as process:
        return finish(process)


@pytest.mark.slow
def test_no_distro_is_installed_with_spanledger():
    assert not entry_points(group="opentelemetry_distro")
    assert not entry_points(group="opentelemetry_configurator")


def test_with_no_distro_spans_and_metrics_are_exported_with_totals_on_the_apps_first_span(tmp_path, provider):
    source = """
        from opentelemetry import trace
        with trace.get_tracer("shop").start_as_current_span("request") as span:
            ask()
            print(span.attributes["spanledger.total.model_calls"])
    """
    with collector("grpc") as received:
        del received.environment["OTEL_EXPORTER_OTLP_PROTOCOL"]  # gRPC is the default
        assert instrumented(app(tmp_path, CLIENT, source), received, OTEL_SERVICE_NAME="shop") == (0, "1\n", "")
    assert (received.span_names, received.services) == (["chat gpt-4o", "request"], {"shop"})
    assert [*received.input_tokens().values()] == [provider.bill[0].input]


@pytest.mark.slow
def test_an_app_that_sets_its_own_provider_keeps_it(tmp_path, provider):
    with collector("grpc") as received:
        ended = instrumented(app(tmp_path, CLIENT, PRINTING_PROVIDER, "set_provider(); ask()"), received)
    assert (ended, received.span_names) == ((0, "chat gpt-4o\n", ""), [])


@pytest.mark.slow
def test_a_vendors_distro_decides_alone(tmp_path, provider):
    vendor = """
        class Configurator:
            def configure(self, **options):
                set_provider()
    """
    (tmp_path / "vendor.py").write_text(PRINTING_PROVIDER + textwrap.dedent(vendor))
    (tmp_path / "vendor-1.0.dist-info").mkdir()
    (tmp_path / "vendor-1.0.dist-info/METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    points = "[opentelemetry_configurator]\nvendor = vendor:Configurator\n"
    (tmp_path / "vendor-1.0.dist-info/entry_points.txt").write_text(points)
    with collector("grpc") as received:
        ended = instrumented(app(tmp_path, CLIENT, "ask()"), received, PYTHONPATH=str(tmp_path))
    assert (ended, received.span_names) == ((0, "chat gpt-4o\n", ""), [])
