import base64
import json

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags, TraceState

from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor

VALUES = {
    "text": '名\n"',
    "empty": "",
    "no": False,
    "zero": 0,
    "large": 2**63 - 1,
    "float": 0.1,
    "infinite": float("-inf"),
    "list": ["a", "b"],
    "nothing": [],
}


def tracer(*paths, **options):
    provider = TracerProvider(resource=Resource({"service.name": "shop"}, "https://r"), **options)
    provider.add_span_processor(FileProcessor([SharedFile(path) for path in paths]))
    return provider.get_tracer("app", "1.2", "https://s", {"scope": 1})


def as_protobuf(line):
    """OTLP's JSON differs from protobuf's own only in its hex ids. An unknown field is an error."""

    def with_base64_ids(message):
        ids = message.keys() & {"traceId", "spanId", "parentSpanId"}
        return message | {key: base64.urlsafe_b64encode(bytes.fromhex(message[key])).decode() for key in ids}

    return ParseDict(json.loads(line, object_hook=with_base64_ids), ExportTraceServiceRequest())


@pytest.mark.parametrize("kind", SpanKind)
def test_each_line_equals_the_official_encoding(tmp_path, kind):
    app = tracer(tmp_path / "t", span_limits=SpanLimits(max_attributes=len(VALUES), max_events=1, max_links=1))
    remote = SpanContext(1, 2, True, TraceFlags(1), TraceState([("vendor", "x")]))
    context = trace.set_span_in_context(NonRecordingSpan(remote))
    too_many = {"more": 1, **VALUES, "yet more": 2}
    full = app.start_span("full", context, kind, too_many, [Link(remote, too_many)] * 2)
    for name in ("first", "second"):
        full.add_event(name, too_many)
    full.set_status(StatusCode.ERROR, "why")
    spans = [full, app.start_span("child", trace.set_span_in_context(full), attributes=VALUES), app.start_span("bare")]
    for span in spans:
        span.end()
    lines = (tmp_path / "t").read_text(encoding="ascii").splitlines()
    assert [as_protobuf(line) for line in lines] == [encode_spans([span]) for span in spans]


class Name(str):
    """A subclass of `str`, such as numpy's."""


@pytest.mark.parametrize("value", ['"quoted"\n', "line\u2028break", Name("acme"), 1e-07, 1e22, False])
def test_a_line_is_the_same_json_in_ascii_whatever_its_values(tmp_path, value):
    span = tracer(tmp_path / "t").start_span("one", attributes={"key": value})
    span.end()
    (line,) = (tmp_path / "t").read_text(encoding="ascii").splitlines()
    assert as_protobuf(line) == encode_spans([span])


def test_a_span_that_is_recorded_but_not_sampled_is_left_out(tmp_path):
    tracer(tmp_path / "t", sampler=StaticSampler(Decision.RECORD_ONLY)).start_span("quiet").end()
    assert not (tmp_path / "t").exists()


def test_a_file_that_cannot_be_written_costs_neither_the_app_nor_the_other_file(tmp_path, swallowed_faults):
    tracer(tmp_path / "gone" / "t", tmp_path / "t").start_span("kept").end()
    assert '"kept"' in (tmp_path / "t").read_text()
    assert swallowed_faults.pop("write the trace file") == 1
