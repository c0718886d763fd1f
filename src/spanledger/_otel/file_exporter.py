"""Appends spans to a file as OTLP JSON lines.

OpenTelemetry's own file exporter is in beta and pins one SDK release, so it cannot be a dependency.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import SpanContext

from .._core.faults import contained


class FileExporter(SpanExporter):
    """Each line is one unbuffered append, so processes can share a file and a crash loses no ended span."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        line = json.dumps({"resourceSpans": [_resource_spans(span) for span in spans]}, separators=(",", ":"))
        written = 0
        for path in self._paths:
            with contained("write the trace file"), open(path, "ab", buffering=0) as file:
                written += file.write(line.encode() + b"\n") > len(line)
        return SpanExportResult.SUCCESS if written == len(self._paths) else SpanExportResult.FAILURE


class FileProcessor(SpanProcessor):
    """Writes each sampled span as it ends. Any number of providers can share one, and none can shut it down.

    The SDK's `SimpleSpanProcessor` takes locks, which a fork or a signal could catch in another thread's hands.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._exporter = FileExporter(paths) if paths else None

    def on_end(self, span: ReadableSpan) -> None:
        if self._exporter and span.context and span.context.trace_flags.sampled:
            with contained("write the trace file"):
                self._exporter.export((span,))


def _resource_spans(span: ReadableSpan) -> dict[str, Any]:
    scope = span.instrumentation_scope
    record = {
        **_ids(span.context),
        "parentSpanId": f"{span.parent.span_id:016x}" if span.parent else "",
        "name": span.name,
        "kind": span.kind.value + 1,
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _pairs(span.attributes),
        "events": [
            {"timeUnixNano": str(event.timestamp), "name": event.name, "attributes": _pairs(event.attributes)}
            for event in span.events
        ],
        "links": [{**_ids(link.context), "attributes": _pairs(link.attributes)} for link in span.links],
        "status": {"code": span.status.status_code.value, "message": span.status.description},
    }
    record["status"] = _without_defaults(record["status"])
    named = _without_defaults({"name": scope.name, "version": scope.version} if scope else {})
    return {
        "resource": {"attributes": _pairs(span.resource.attributes)},
        "scopeSpans": [{"scope": named, "spans": [_without_defaults(record)]}],
    }


def _without_defaults(message: Any) -> dict[str, Any]:
    return {name: value for name, value in message.items() if value}


def _ids(context: SpanContext | None) -> dict[str, Any]:
    return {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}"} if context else {}


def _pairs(attributes: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()]


def _value(value: object) -> dict[str, Any]:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case bytes():
            return {"bytesValue": base64.b64encode(value).decode()}
        case Mapping():
            return {"kvlistValue": {"values": _pairs(value)}}
        case Sequence():
            return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {}
