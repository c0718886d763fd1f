"""Converts the JSON of Jaeger's web page and of its `/api/traces`, and undoes what Jaeger did to each OTLP span."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field

from ..._otel import names
from .. import otlp, salvage
from . import building

_MICROSECOND = 1000
_Microseconds = Annotated[int, Meta(ge=0, le=otlp.LAST_TIME // _MICROSECOND // 2)]  # The sum of two is a valid time.
_TRACE_ID_DIGITS = 32
_SPAN_ID_DIGITS = 16

_TYPES_BY_NAME: Mapping[str, type] = {"string": str, "int64": int, "float64": float, "bool": bool}
_OUR_PREFIX = "spanledger."
_OUR_LISTS = (names.APP_KEYS, names.RESUMED_FROM, names.TOTAL_HANDOFF_GAPS, names.TOTAL_UNSEEN_HOSTS)
_decode_list = msgspec.json.Decoder(list[str | int | float | bool | None]).decode


class _Tag(Struct, gc=False):
    """An attribute. A number may be in quotes, as Jaeger writes one that JavaScript could not hold."""

    key: str = ""
    type: str = "string"
    value: Any = None


class _Process(Struct, gc=False, rename="camel"):
    """A resource."""

    service_name: str | None = None
    tags: list[_Tag] | None = None


class _Reference(Struct, gc=False):
    """A span's parent, or one of its links."""

    type: str | None = field(default=None, name="refType")
    trace_id: str | None = field(default=None, name="traceID")
    span_id: str | None = field(default=None, name="spanID")


class _Log(Struct, gc=False):
    """An event of a span."""

    fields: list[_Tag] | None = None


class _Span(Struct, gc=False, rename="camel"):
    """A span. It has its process, or else the key of that among its trace's `processes`."""

    trace_id: str | None = field(default=None, name="traceID")
    span_id: str | None = field(default=None, name="spanID")
    parent_span_id: str | None = field(default=None, name="parentSpanID")  # Old releases have it beside `references`.
    references: list[_Reference] | None = None
    operation_name: str | None = None
    start_time: _Microseconds | None = None
    duration: _Microseconds | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None
    process_id: str = field(default="", name="processID")
    process: _Process | None = None


def is_span(text: str) -> bool:
    """Return whether the JSON of an item in a list of `spans` is Jaeger's."""
    return '"spanID"' in text


def resources(processes_json: str, problems: list[str]) -> dict[str, Raw]:
    """Return the resource for each key of a trace's `processes`."""
    processes = salvage.decode(processes_json, dict[str, Raw] | None, "processes", problems) or {}
    by_key = {}
    for key, raw in processes.items():
        process = salvage.decode(bytes(raw), _Process, "processes", problems)
        if process is not None:
            by_key[key] = _resource(process)
    return by_key


def span_request(text: str, resources_by_key: Mapping[str, Raw], problems: list[str]) -> otlp.ExportRequest:
    """Convert the JSON of one span."""
    span: _Span = salvage.decode(text, _Span, "spans", problems) or _Span()
    attributes = _attributes(span.tags)
    attributes.pop("span.kind", None)
    scope = _pop_scope(attributes)
    status = _pop_status(attributes)

    trace_id = _padded(span.trace_id, _TRACE_ID_DIGITS)
    raw = otlp.RawSpan(
        trace_id=trace_id,
        span_id=_padded(span.span_id, _SPAN_ID_DIGITS),
        parent_span_id=_padded(_parent_id(span, trace_id), _SPAN_ID_DIGITS),
        name=span.operation_name,
        attributes=building.key_values(attributes),
        status=status,
    )
    if span.start_time:
        raw.start_time_unix_nano = span.start_time * _MICROSECOND
        raw.end_time_unix_nano = (span.start_time + (span.duration or 0)) * _MICROSECOND
    if span.logs:
        raw.events = building.events(_attributes(log.fields) for log in span.logs)

    if span.process is not None:
        return building.request(raw, scope, _resource(span.process))
    return building.request(raw, scope, resources_by_key.get(span.process_id, building.NO_RESOURCE))


def _resource(process: _Process) -> Raw:
    return building.resource({**_attributes(process.tags), "service.name": process.service_name})


def _padded(hex_id: str | None, digits: int) -> str | None:
    """Return an id with the leading zeros that Jaeger drops, or None for one that is missing or zero."""
    if not hex_id or not hex_id.strip("0"):
        return None
    return hex_id.zfill(digits)


def _parent_id(span: _Span, trace_id: str | None) -> str | None:
    """Return a span's parent as Jaeger finds it: the first `CHILD_OF` in its trace, or else any other reference there.

    A parent that the span also links to has the link's type, which is `FOLLOWS_FROM`.
    """
    in_trace = []
    for reference in span.references or ():
        if reference.trace_id is None or _padded(reference.trace_id, _TRACE_ID_DIGITS) == trace_id:
            if reference.type == "CHILD_OF":
                return reference.span_id
            in_trace.append(reference.span_id)
    return in_trace[0] if in_trace else span.parent_span_id


def _pop_scope(attributes: dict[str, Any]) -> otlp.InstrumentationScope:
    """Take the tags that stand for a span's scope out of its attributes. Jaeger 1 calls the scope a library."""
    library_name = attributes.pop("otel.library.name", None)
    library_version = attributes.pop("otel.library.version", None)
    return otlp.InstrumentationScope(
        name=attributes.pop("otel.scope.name", library_name),
        version=attributes.pop("otel.scope.version", library_version),
    )


def _pop_status(attributes: dict[str, Any]) -> otlp.SpanStatus | None:
    """Take the tags that stand for a span's status out of its attributes, and return the status if it is an error."""
    code = attributes.pop("otel.status_code", None)
    description = attributes.pop("otel.status_description", None)
    has_error_tag = attributes.get("error") in (True, "true")
    if has_error_tag:
        del attributes["error"]

    if has_error_tag or code == "ERROR":
        return building.error_status(description)
    return None


def _attributes(tags: Sequence[_Tag] | None) -> dict[str, Any]:
    attributes = {}
    for tag in tags or ():
        value = tag.value
        stated_type = _TYPES_BY_NAME.get(tag.type, str)
        if type(value) is not stated_type:
            value = _converted(value, stated_type)
        elif isinstance(value, str) and value.startswith("["):
            value = _list_or_text(tag.key, value)
        attributes[tag.key] = value
    return attributes


def _converted(value: object, stated_type: type) -> object:
    """Return a value as the type that its tag states. If it does not fit, the reader judges it as it is."""
    try:
        return msgspec.convert(value, stated_type, strict=False)
    except otlp.DECODE_ERRORS:
        return value


def _list_or_text(name: str, text: str) -> object:
    """Return the list that Jaeger has turned into this text, or the text itself if it was no list.

    We know which of our own attributes are lists. Any other was one if it is spelt as Jaeger spells a list.
    """
    is_ours = name.startswith(_OUR_PREFIX)
    if is_ours and name not in _OUR_LISTS:
        return text

    try:
        items = _decode_list(text)
    except otlp.DECODE_ERRORS:
        return text
    if is_ours or msgspec.json.encode(items).decode() == text:
        return items
    return text
