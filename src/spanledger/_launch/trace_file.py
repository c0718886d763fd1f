"""Appends spans to a file as OTLP JSON lines.

OpenTelemetry's own file exporter is in beta and pins one SDK release, so it cannot be a dependency.
"""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor
from opentelemetry.trace import Link, SpanContext

from .._support import contained
from .shared_file import SharedFile

_KNOWS_IF_REMOTE, _IS_REMOTE = 0x100, 0x200
_WRITING = contained("write the trace file")


class FileProcessor(SpanProcessor):
    """Appends each sampled span to files as it ends, so that a crash loses no ended span.

    It holds no lock for a fork or a signal to catch, and no provider's shutdown stops it.
    """

    def __init__(self, files: Sequence[SharedFile]) -> None:
        self._files = files

    def on_end(self, span: ReadableSpan) -> None:
        files = [file for file in self._files if not file.full]
        if not (files and span.context and span.context.trace_flags.sampled):
            return
        with _WRITING:
            line = json.dumps({"resourceSpans": [_resource_spans(span)]}, separators=(",", ":")).encode() + b"\n"
            for file in files:
                with _WRITING:
                    file.append(line)


def _resource_spans(span: ReadableSpan) -> dict[str, Any]:
    scoped = _message(spans=[_span(span)])
    if scope := span.instrumentation_scope:
        named = _message(name=scope.name, version=scope.version, attributes=_pairs(scope.attributes))
        scoped |= _message(scope=named, schemaUrl=scope.schema_url)
    resource = {"attributes": _pairs(span.resource.attributes)}
    return _message(resource=resource, scopeSpans=[scoped], schemaUrl=span.resource.schema_url)


def _span(span: ReadableSpan) -> dict[str, Any]:
    return _message(
        **_ids(span.context),
        traceState=span.context and span.context.trace_state.to_header(),
        parentSpanId=span.parent and f"{span.parent.span_id:016x}",
        flags=_flags(span.parent),
        name=span.name,
        kind=span.kind.value + 1,
        startTimeUnixNano=str(span.start_time),
        endTimeUnixNano=str(span.end_time),
        **_attributes(span),
        events=[_message(timeUnixNano=str(e.timestamp), name=e.name, **_attributes(e)) for e in span.events],
        droppedEventsCount=span.dropped_events,
        links=[_message(**_ids(link.context), **_attributes(link), flags=_flags(link.context)) for link in span.links],
        droppedLinksCount=span.dropped_links,
    ) | {"status": _message(code=span.status.status_code.value, message=span.status.description)}


def _message(**fields: object) -> dict[str, Any]:
    """Without the fields that have their default value."""
    return {name: value for name, value in fields.items() if value}


def _attributes(owner: ReadableSpan | Event | Link) -> dict[str, Any]:
    return {"attributes": _pairs(owner.attributes), "droppedAttributesCount": owner.dropped_attributes}


def _flags(other: SpanContext | None) -> int:
    return _KNOWS_IF_REMOTE | (_IS_REMOTE if other and other.is_remote else 0)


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
