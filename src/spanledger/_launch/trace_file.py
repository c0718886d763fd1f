"""Appends spans to a file as OTLP JSON lines.

OpenTelemetry's own file exporter is in beta and pins one SDK release, so it cannot be a dependency.
"""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor
from opentelemetry.trace import Link, SpanContext

from .._otel import names
from .._report import writers
from .._support import contained
from .._support.identity import IdentityMap
from .shared_file import SharedFile

# These are bits of OTLP's `SpanFlags`.
_HAS_IS_REMOTE = 0x100
_IS_REMOTE = 0x200

_WRITING = contained("write the trace file")

_key_values_by_resource: IdentityMap[Resource, list[dict[str, Any]]] = IdentityMap()


class FileProcessor(SpanProcessor):
    """A span processor that appends each sampled span to files as it ends, so that a crash loses no ended span.

    It holds no lock that a fork or a signal could catch, and no provider's shutdown stops it.
    """

    def __init__(self, files: Sequence[SharedFile]) -> None:
        self._files = files

    def on_end(self, span: ReadableSpan) -> None:
        files = [file for file in self._files if not file.full]
        if not (files and span.context and span.context.trace_flags.sampled):
            return

        with _WRITING:
            request = {"resourceSpans": [_resource_spans(span)]}
            line = _as_json(request) + b"\n"
            for file in files:
                with _WRITING:  # A failure of one file does not keep the span from the others.
                    file.append(line)


def _as_json(message: dict[str, Any]) -> bytes:
    """Return a message as JSON in ASCII. msgspec is many times quicker than `json`, but cannot escape other text."""
    with suppress(TypeError, ValueError):  # It also refuses subclasses of `str`, and text that is not valid UTF-8.
        encoded = msgspec.json.encode(message)
        if encoded.isascii():
            return encoded
    return json.dumps(message, separators=(",", ":")).encode()


def _resource_spans(span: ReadableSpan) -> dict[str, Any]:
    """Return an OTLP `ResourceSpans` message that holds this one span."""
    scope_spans = _message(spans=[_span(span)])
    scope = span.instrumentation_scope
    if scope:
        scope_message = _message(name=scope.name, version=scope.version, attributes=_key_values(scope.attributes))
        scope_spans |= _message(scope=scope_message, schemaUrl=scope.schema_url)

    resource_attributes = _resource_attributes(span.resource)
    if scope and scope.name == names.SCOPE:
        resource_attributes = resource_attributes + _key_values({names.PROCESS: writers.this_process()})

    resource = {"attributes": resource_attributes}
    return _message(resource=resource, scopeSpans=[scope_spans], schemaUrl=span.resource.schema_url)


def _resource_attributes(resource: Resource) -> list[dict[str, Any]]:
    """Return a resource's attributes as `KeyValue` messages. All its spans share the list, so it is never changed."""
    key_values = _key_values_by_resource.get(resource)
    if key_values is None:
        key_values = _key_values(resource.attributes)
        _key_values_by_resource.set(resource, key_values)
    return key_values


def _span(span: ReadableSpan) -> dict[str, Any]:
    """Return an OTLP `Span` message."""
    events = []
    for event in span.events:
        events.append(_message(timeUnixNano=str(event.timestamp), name=event.name, **_attribute_fields(event)))

    links = []
    for link in span.links:
        links.append(_message(**_id_fields(link.context), **_attribute_fields(link), flags=_flags(link.context)))

    context = span.context
    parent = span.parent
    message = _message(
        **_id_fields(context),
        traceState=context.trace_state.to_header() if context else None,
        parentSpanId=f"{parent.span_id:016x}" if parent else None,
        flags=_flags(parent),
        name=span.name,
        kind=span.kind.value + 1,  # OTLP keeps 0 for "unspecified", which the API does not have.
        startTimeUnixNano=str(span.start_time),
        endTimeUnixNano=str(span.end_time),
        **_attribute_fields(span),
        events=events,
        droppedEventsCount=span.dropped_events,
        links=links,
        droppedLinksCount=span.dropped_links,
    )
    # The status is written even if it is empty.
    message["status"] = _message(code=span.status.status_code.value, message=span.status.description)
    return message


def _message(**fields: object) -> dict[str, Any]:
    """Return an OTLP message with these fields, leaving out those that have their default value."""
    return {name: value for name, value in fields.items() if value}


def _attribute_fields(owner: ReadableSpan | Event | Link) -> dict[str, Any]:
    return {"attributes": _key_values(owner.attributes), "droppedAttributesCount": owner.dropped_attributes}


def _flags(parent_or_linked: SpanContext | None) -> int:
    """Return the flags that say whether a span's parent, or a link's span, is in another process."""
    if parent_or_linked and parent_or_linked.is_remote:
        return _HAS_IS_REMOTE | _IS_REMOTE
    return _HAS_IS_REMOTE


def _id_fields(context: SpanContext | None) -> dict[str, Any]:
    if not context:
        return {}
    return {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}"}


def _key_values(attributes: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Return attributes as a list of OTLP `KeyValue` messages."""
    if not attributes:
        return []
    return [{"key": key, "value": _any_value(value)} for key, value in attributes.items()]


def _any_value(value: object) -> dict[str, Any]:
    """Return a value as an OTLP `AnyValue` message, which is empty for a type that OTLP lacks."""
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            # JSON has no number for NaN and the infinities, so OTLP writes their names as strings.
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case bytes():
            return {"bytesValue": base64.b64encode(value).decode()}
        case Mapping():
            return {"kvlistValue": {"values": _key_values(value)}}
        case Sequence():
            return {"arrayValue": {"values": [_any_value(item) for item in value]}}
    return {}
