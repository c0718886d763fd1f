"""A busy process records its calls' metrics in batches. Whoever reads the metrics must not be able to tell."""

import gc
import json
import sys
import threading
import time
import weakref

import pytest
from cli_apps import finish, started
from hypothesis import given, settings
from hypothesis import strategies as st
from json_values import seeded
from opentelemetry import context, trace
from opentelemetry.metrics import MeterProvider as ApiMeterProvider
from opentelemetry.sdk.metrics import MeterProvider, TraceBasedExemplarFilter
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from scripted_provider import Reply

import spanledger
from spanledger._core.facts import Usage
from spanledger._core.ledger import Charge, Entry
from spanledger._otel import backlog
from spanledger._otel.metrics import Metrics
from spanledger._support import LOCK, deferred

DURATION = "gen_ai.client.operation.duration"
TOKENS = "gen_ai.client.token.usage"
ENTRY = Entry("provider", [Charge("m", Usage(10, 2, cache_read=4), 10**12)], counted=True, operation="chat")


class CountingFilter(TraceBasedExemplarFilter):
    """Counts the measurements that have reached the SDK, without a collection."""

    measurements = 0

    def should_sample(self, *args):
        self.measurements += 1
        return super().should_sample(*args)


class Meters:
    """A meter provider of the SDK's, with one reader."""

    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.filter = CountingFilter()
        self.provider = MeterProvider([self.reader], exemplar_filter=self.filter, shutdown_on_exit=False)

    def collect(self):
        """Return the data points of one collection, by the metric's name."""
        data = self.reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else ()
        return {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}

    def calls(self):
        return sum(point.count for point in self.collect().get(DURATION, ()))


@pytest.fixture(autouse=True)
def always_busy(monkeypatch):
    """After the first call, a call waits however slow the machine is."""
    monkeypatch.setattr(backlog, "BUSY_S", 3600)
    backlog.BACKLOG.clear()
    yield
    backlog.BACKLOG.clear()


@pytest.fixture
def meters():
    return Meters()


def end_calls(metrics, count):
    for _ in range(count):
        metrics.call(ENTRY, "m", 0.5, None)


@settings(seeded, max_examples=25)
@given(bursts=st.lists(st.integers(1, 3 * backlog.MAX_CALLS), min_size=1, max_size=4))
def test_each_collection_has_every_call_once_in_every_metric(bursts):
    meters = Meters()
    calls = 0
    for burst in bursts:
        end_calls(Metrics(meters.provider), burst)  # New settings make new instruments on the same provider.
        calls += burst
        points = meters.collect()
        assert [point.count for point in points[DURATION]] == [calls]
        assert sorted(point.sum for point in points[TOKENS]) == [2 * calls, 10 * calls]
        assert [point.value for point in points["spanledger.cost"]] == [calls]
        assert [point.value for point in points["spanledger.cached_tokens"]] == [4 * calls]


def test_no_more_than_one_batch_waits(meters):
    metrics = Metrics(meters.provider)
    waiting = []
    for calls in range(1, 100):
        end_calls(metrics, 1)
        waiting.append(calls - meters.filter.measurements // 3)
    assert 0 < max(waiting) < backlog.MAX_CALLS


def test_a_call_after_a_quiet_spell_does_not_wait(meters, monkeypatch):
    monkeypatch.setattr(backlog, "BUSY_S", 0)
    end_calls(Metrics(meters.provider), 3)
    assert meters.filter.measurements == 9


def test_no_call_waits_for_a_provider_that_is_not_the_sdks(meters):
    class VendorsProvider(ApiMeterProvider):
        def get_meter(self, *args, **kwargs):
            return meters.provider.get_meter(*args, **kwargs)

    end_calls(Metrics(VendorsProvider()), 3)
    assert meters.filter.measurements == 9


def test_calls_go_to_the_provider_that_they_ended_under(meters):
    other = Meters()
    end_calls(Metrics(meters.provider), 3)
    end_calls(Metrics(other.provider), 2)
    assert (other.calls(), meters.calls()) == (2, 3)


def test_threads_that_call_during_collections_lose_and_repeat_nothing(meters):
    metrics = Metrics(meters.provider)
    threads = [threading.Thread(target=end_calls, args=(metrics, 500)) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        meters.collect()
    assert meters.calls() == 2000


def test_a_collection_does_not_wait_for_the_process_lock(meters):
    """A signal handler that exits the process flushes on another thread, and may have interrupted the lock's holder."""
    end_calls(Metrics(meters.provider), 3)
    counts = []
    collecting = threading.Thread(target=lambda: counts.append(meters.calls()))
    with LOCK:
        collecting.start()
        collecting.join(30)
        assert counts == [3]


def test_an_exemplar_names_the_span_that_its_call_was_made_in(api, provider, meters):
    tracers = TracerProvider(shutdown_on_exit=False)
    spanledger.instrument(tracer_provider=tracers, meter_provider=meters.provider)
    expected = {}
    for tokens in (3, 30, 300):
        provider.play(Reply(input=tokens, output=tokens))
        with spanledger.turn():
            ids = trace.get_current_span().get_span_context()
            expected[tokens] = (ids.trace_id, ids.span_id)
            api.create()
    provider.play(Reply(input=3000, output=3000))
    api.create()  # This call is in no span.

    with tracers.get_tracer("app").start_as_current_span("scrape"):
        inputs, outputs = meters.collect()[TOKENS]
    for point in (inputs, outputs):
        assert {each.value: (each.trace_id, each.span_id) for each in point.exemplars} == expected


def test_the_background_thread_records_a_waiting_exemplar(traces, meters, monkeypatch):
    worker = deferred.BackgroundWorker(deferred._run_periodic_jobs, 0.01)
    monkeypatch.setattr(deferred, "_worker", worker)
    with traces.tracer.start_as_current_span("request"):
        end_calls(Metrics(meters.provider), 2)

    deadline = time.monotonic() + 30
    while meters.filter.measurements < 6 and time.monotonic() < deadline:
        time.sleep(0.01)
    worker.stop()
    assert meters.filter.measurements == 6


def test_a_waiting_call_keeps_nothing_of_the_apps_alive(meters):
    class Session:
        pass

    session = Session()
    reference = weakref.ref(session)
    token = context.attach(context.set_value("session", session))
    end_calls(Metrics(meters.provider), 2)
    context.detach(token)
    del session
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("leave", ["sys.exit()", "os._exit(0)"])
def test_a_process_and_its_fork_each_export_their_own_calls_as_they_end(leave, provider):
    source = f"""
import os, sys, openai, spanledger
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from spanledger._otel import backlog
backlog.BUSY_S = 3600

def calls_in(data):
    metrics = [metric for scope in data.resource_metrics[0].scope_metrics for metric in scope.metrics]
    return "".join(f"{{metric.data.data_points[0].count}}\\n" for metric in metrics if metric.name == {DURATION!r})

meters = MeterProvider([PeriodicExportingMetricReader(ConsoleMetricExporter(formatter=calls_in))])
spanledger.instrument(meter_provider=meters)

def call(times):
    with openai.OpenAI() as client:
        for _ in range(times):
            client.chat.completions.create(model="gpt-4o", messages=[])

call(5)
if os.fork():
    os.wait()
else:
    call(3)
{leave}
"""
    provider.play(*[Reply() for _ in range(8)])
    with started(sys.executable, "-c", source) as process:
        assert list(map(json.loads, finish(process).out.splitlines())) == [3, 5]
