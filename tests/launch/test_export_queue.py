"""The queue of spans for a collector, with the SDK's real exporters and a collector on loopback that fails."""

import logging
import random
import re
from collections import Counter

import pytest
from budget_redis import free_port
from cli_collector import Refusal, collector, environment_for
from google.rpc.error_details_pb2 import RetryInfo
from opentelemetry.sdk.trace import TracerProvider

from spanledger._launch import export_losses, export_queue, otlp_env, otlp_sender
from spanledger._launch.export_queue import ExportQueue
from spanledger._launch.otlp_env import QueueLimits
from spanledger._launch.otlp_export import SpanExport
from spanledger._launch.otlp_sender import Cause, SendFailure

HTTP = "http/protobuf"
WAIT_S = 60  # Only a hang reaches it.
CALL = {"spanledger.kind": "model_call", "spanledger.usage.source": "provider", "spanledger.cost_usd": 0.25}


@pytest.fixture(autouse=True)
def one_attempt_for_each_flush(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    monkeypatch.setattr(export_queue, "PATIENCE_S", 0)
    monkeypatch.setattr(export_queue, "STALL_S", WAIT_S)


class Exporting:
    """A tracer whose spans go to the collector that an environment names."""

    def __init__(self, environment):
        self.export = SpanExport(otlp_env.read(environment).destinations["traces"])
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(self.export)
        self._tracer = provider.get_tracer("app")

    def record(self, *names, attributes=CALL):
        for name in names:
            self._tracer.start_span(name, attributes=attributes).end()

    def flush(self):
        return self.export.force_flush(WAIT_S * 1000)

    def exit(self):
        assert self.export.queue.start_flush().wait(WAIT_S)
        self.export.queue.give_up()


def warnings(caplog):
    """The warnings, without their prefix and the words that name the process."""
    said = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    return [re.sub(r"^spanledger: |the export of process \d+ ", "", line) for line in said]


@pytest.mark.parametrize("protocol", [HTTP, "grpc"])
def test_spans_wait_for_a_collector_that_restarts(protocol, caplog):
    port = free_port()
    app = Exporting(environment_for(port, protocol))
    for names in (["a", "b", "c"], ["d", "e"]):
        app.record(*names)
        assert [app.flush(), app.flush()] == [False, False]
        with collector(protocol, port=port) as received:
            assert app.flush()
        assert received.span_names == names

    app.exit()
    assert warnings(caplog) == []


@pytest.mark.parametrize(
    ("protocol", "status"),
    [*[(HTTP, status) for status in (429, 502, 503, 504)], ("grpc", "UNAVAILABLE"), ("grpc", "RESOURCE_EXHAUSTED")],
)
def test_spans_wait_for_a_collector_that_is_busy(protocol, status):
    with collector(protocol) as received:
        received.refuse = lambda path, data: Refusal(status)
        app = Exporting(received.environment)
        app.record("a", "b")
        assert not app.flush()
        received.refuse = lambda path, data: None
        assert app.flush()
    assert received.span_names == ["a", "b"]


@pytest.mark.parametrize("protocol", [HTTP, "grpc"])
def test_a_batch_that_hung_is_sent_again_and_no_flush_waits_for_it(protocol, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.3")
    monkeypatch.setattr(export_queue, "STALL_S", 0.2)
    port = free_port()
    app = Exporting(environment_for(port, protocol))
    app.record("a")
    with collector(protocol, port=port, answers=False):
        assert not app.flush()

    with collector(protocol, port=port) as received:
        assert not app.flush()
        while app.export.queue.is_behind:  # On a busy machine, an attempt can take longer than that timeout.
            app.export.queue.start_flush().wait(WAIT_S)
    assert set(received.span_names) == {"a"}


@pytest.mark.parametrize(
    ("protocol", "refusal"),
    [
        (HTTP, Refusal(429, (("Retry-After", "50"),))),
        (
            "grpc",
            Refusal(
                "UNAVAILABLE",
                (("google.rpc.retryinfo-bin", RetryInfo(retry_delay={"seconds": 50}).SerializeToString()),),
            ),
        ),
    ],
)
def test_a_collector_that_asks_for_a_pause_gets_it_until_the_exit(protocol, refusal):
    with collector(protocol) as received:
        answers = iter([refusal])
        received.refuse = lambda path, data: next(answers, None)
        app = Exporting(received.environment)
        app.record("a")
        assert ([app.flush(), app.flush()], received.span_names) == ([False, False], [])
        app.exit()
    assert received.span_names == ["a"]


@pytest.mark.parametrize(
    ("protocol", "status"),
    [(HTTP, 400), (HTTP, 401), (HTTP, 404), (HTTP, 500), ("grpc", "INVALID_ARGUMENT"), ("grpc", "UNAUTHENTICATED")],
)
def test_a_batch_that_is_refused_for_good_is_counted_and_later_ones_arrive(protocol, status, caplog):
    with collector(protocol) as received:
        received.refuse = lambda path, data: Refusal(status, details="sk-secret") if b"bad" in data else None
        app = Exporting(received.environment)
        for names in (["bad", "beside"], ["bad"], ["good"]):
            app.record(*names)
            assert app.flush()
        app.exit()

    answer = f"{'HTTP' if protocol == HTTP else 'gRPC'} {status}"
    assert received.span_names == ["good"]
    assert warnings(caplog) == [
        f"the collector has refused spans ({answer}). Those are dropped, and later ones are still sent.",
        f"dropped 3 model calls and $0.75 in all, on 3 spans (refused with {answer}).",
    ]


@pytest.mark.parametrize(
    ("protocol", "refusal"),
    [(HTTP, Refusal(413)), ("grpc", Refusal("RESOURCE_EXHAUSTED", details="grpc: received message larger than max"))],
)
def test_a_batch_that_is_too_large_is_split_and_only_a_span_that_never_fits_is_dropped(protocol, refusal, caplog):
    names = [f"span {number:02}" for number in range(40)]
    with collector(protocol) as received:
        received.refuse = lambda path, data: refusal if len(data) > 2000 else None
        app = Exporting(received.environment)
        app.record(*names[:25], "huge" * 1000, *names[25:])
        app.exit()
    assert received.span_names == names
    assert warnings(caplog)[-1].startswith("dropped 1 model call and $0.25 in all, on 1 span ")


def test_a_full_queue_drops_its_oldest_spans_and_says_so_once_the_collector_is_back(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "3")
    port = free_port()
    app = Exporting(environment_for(port))
    app.record(*"abcdefg")
    assert not app.flush()
    assert warnings(caplog) == []

    with collector(port=port) as received:
        assert app.flush()
        app.record(*"hij")  # A full batch starts a round of sending.
        assert app.flush()
    assert received.span_names == [*"efghij"]
    assert warnings(caplog) == [
        "dropped 4 model calls and $1 in all, on 4 spans (the queue was full; OTEL_BSP_MAX_QUEUE_SIZE sets its size)."
    ]


@pytest.mark.parametrize(
    ("attributes", "spend"),
    [
        (CALL, "2 model calls and $0.5"),
        ({"spanledger.kind": "charge", "spanledger.cost_usd": 0.05}, "1 model call and $0.3"),
        ({"spanledger.kind": "turn", "spanledger.total.cost_usd": 9.0}, "1 model call and $0.25"),
        (CALL | {"spanledger.usage.source": "none", "spanledger.cost_usd": 0.0}, "1 model call and $0.25"),
        ({"spanledger.kind": "model_call", "spanledger.unpriced": True}, "2 model calls and at least $0.25"),
        ({"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 5}, "2 model calls and at least $0.25"),
    ],
)
def test_an_exit_counts_the_calls_and_dollars_that_are_unsent(attributes, spend, caplog):
    app = Exporting(environment_for(free_port()))
    app.record("call")
    app.record("other", attributes=attributes)
    app.exit()
    assert warnings(caplog) == [f"gave up on the collector: dropped {spend} in all, on 2 spans (Connection refused)."]


def test_an_outage_that_lasts_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")  # Each span then starts a round of sending.
    monkeypatch.setattr(export_queue, "NOTICE_AFTER_S", 0)
    monkeypatch.setattr(export_queue, "MAX_PAUSE_S", 0)
    app = Exporting(environment_for(free_port()))
    for name in "abc":
        app.record(name)
        assert not app.flush()
    assert warnings(caplog) == [
        "the collector is not taking spans (Connection refused). Each process keeps its latest 10,000 until it does."
    ]


def test_a_day_of_losses_takes_a_line_an_hour(monkeypatch, caplog):
    losses = export_losses.SpanLosses(queue_size=1)
    span = TracerProvider(shutdown_on_exit=False).get_tracer("app").start_span("call", attributes=CALL)
    with monkeypatch.context() as patch:
        for second in range(0, 86400, 30):
            patch.setattr(export_losses.time, "monotonic", lambda now=second: now)
            losses.on_outage(SendFailure(Cause.BUSY, "HTTP 503"))
            losses.on_overflow(span)
            losses.on_round(is_up=False)
    losses.on_exit([], None)
    assert 24 < len(warnings(caplog)) < 32
    assert warnings(caplog)[-1].startswith("dropped 2,880 model calls and $720 in all")


@pytest.mark.parametrize("protocol", [HTTP, "grpc"])
def test_an_exporter_that_has_changed_inside_gets_a_warning_and_still_sends(protocol, monkeypatch, caplog):
    for name in ("_HTTP_REQUEST", "_HTTP_REQUEST_BEFORE_1_45", "_GRPC_STUB"):
        gone = getattr(otlp_sender, name)._replace(module="opentelemetry.exporter.otlp.proto.http", names="Exporter._x")
        monkeypatch.setattr(otlp_sender, name, gone)
    with collector(protocol) as received:
        app = Exporting(received.environment)
        app.record("a")
        assert app.flush()
    assert received.span_names == ["a"]
    assert "so spans are not kept while a collector is down" in caplog.text


class Ledger:
    """A queue's receiver of losses, which keeps every item that it is told of."""

    def __init__(self):
        self.lost = []
        self.unsent = []

    def on_overflow(self, item):
        self.lost.append(item)

    def on_refusal(self, batch, failure):
        self.lost += batch

    def on_exit(self, unsent, failure):
        self.unsent += unsent

    def on_outage(self, failure):
        pass

    def on_round(self, *, is_up):
        pass


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_collector_answers_each_item_is_taken_or_reported_once(seed):
    chance = random.Random(seed)
    answers = random.Random(seed)
    size = chance.randint(1, 30)
    taken = []

    def send(batch, is_in_outage):
        cause = answers.choice([None, None, None, *Cause])
        if cause is not None:
            return SendFailure(cause, "scripted")
        taken.extend(batch)
        return None

    ledger = Ledger()
    queue = ExportQueue(send, QueueLimits(size, chance.randint(1, size), delay_s=3600), ledger)
    for item in range(300):
        queue.put(item)
        if chance.random() < 0.1:
            queue.flush(WAIT_S)
    assert queue.start_flush().wait(WAIT_S)
    queue.give_up()

    assert Counter(taken + ledger.lost + ledger.unsent) == Counter(range(300))
    assert taken == sorted(taken)
    assert len(ledger.unsent) <= size


@pytest.mark.parametrize(
    ("variables", "has_content", "limits", "is_malformed"),
    [
        ({}, False, (10_000, 512, 5), False),
        ({}, True, (2048, 512, 5), False),
        ({"MAX_QUEUE_SIZE": "10", "SCHEDULE_DELAY": "0"}, True, (10, 10, 0.001), False),
        ({"MAX_QUEUE_SIZE": "0"}, False, (10_000, 512, 5), True),
        ({"MAX_EXPORT_BATCH_SIZE": "many"}, False, (10_000, 512, 5), True),
    ],
)
def test_the_standard_variables_set_the_bounds(variables, has_content, limits, is_malformed, caplog):
    environ = {f"OTEL_BSP_{name}": value for name, value in variables.items()}
    assert otlp_env.span_queue_limits(environ, has_content=has_content) == limits
    assert ("must be a whole number" in caplog.text) == is_malformed
