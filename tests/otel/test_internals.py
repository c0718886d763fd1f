"""A release of OpenTelemetry in which a private name that we use has changed. Each app runs in a process of its own."""

import sys

import pytest
from cli_apps import CLIENT, app, finish, started

TRACED = """
import spanledger
from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
spanledger.instrument(tracer_provider=provider)
with spanledger.turn(), provider.get_tracer("app").start_as_current_span("job"):
    ask()
    with suppress_instrumentation():
        ask()
call, job, turn = exporter.get_finished_spans()
print(call.parent.span_id == job.context.span_id, job.parent.span_id == turn.context.span_id)
print(job.attributes["spanledger.total.model_calls"])
"""
TWO_KEYS_FOR_A_SPAN = """
from opentelemetry import context, trace
set_span = trace.set_span_in_context
trace.set_span_in_context = lambda span, outer=None: context.set_value("another", 1, set_span(span, outer))
"""
PROBE_FAILS = """
from opentelemetry.instrumentation import utils
suppress, utils.suppress_instrumentation = utils.suppress_instrumentation, None
import spanledger
utils.suppress_instrumentation = suppress
"""
NO_HOOK_BEFORE_THE_END = """
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
SimpleSpanProcessor._on_ending = SpanProcessor._on_ending
del SpanProcessor._on_ending
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (TWO_KEYS_FOR_A_SPAN, ""),
        (PROBE_FAILS, ""),
        (NO_HOOK_BEFORE_THE_END, "spanledger: opentelemetry.sdk.trace has no SpanProcessor._on_ending"),
    ],
    ids=["span key", "suppression keys", "hook"],
)
def test_calls_are_still_traced_under_their_true_parents(change, warning, provider, tmp_path):
    with started(*app(tmp_path, change, CLIENT, TRACED)) as process:
        ended = finish(process)
    assert (ended.code, ended.out, ended.err.partition(",")[0]) == (0, "True True\n1\n", warning)


def test_a_fork_warns_when_the_parents_sums_cannot_be_cleared():
    source = """
import os, spanledger
from opentelemetry.sdk.metrics import MeterProvider
meters = MeterProvider()
spanledger.instrument(meter_provider=meters)
del meters._measurement_consumer._reader_storages
if not os.fork():
    os._exit(0)
os.wait()
os._exit(0)
"""
    with started(sys.executable, "-c", source) as process:
        assert "so a forked worker repeats its parent's metrics" in finish(process).err
