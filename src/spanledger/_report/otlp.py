"""Decodes one line of OTLP JSON. The classes mirror OTLP's messages, with only the fields that reports use."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Raw, Struct

T = TypeVar("T")

LAST_TIME = 2**63 - 1
_Time = Annotated[int, msgspec.Meta(ge=0, le=LAST_TIME)]


class _OtlpMessage(Struct, gc=False, rename="camel"):
    """The base of all messages. In OTLP JSON any field may be missing or null, and a number may be in quotes."""


class AnyValue(_OtlpMessage):
    """An attribute's value, which is in the field for its type."""

    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: str | None = None
    array_value: "ArrayValue | None" = None
    kvlist_value: "KeyValueList | None" = None


class ArrayValue(_OtlpMessage):
    """An attribute's value that is a list."""

    values: list[AnyValue] | None = None


class KeyValue(_OtlpMessage):
    """One attribute."""

    key: str = ""
    value: AnyValue | None = None


class KeyValueList(_OtlpMessage):
    """An attribute's value that is a mapping."""

    values: list[KeyValue] | None = None


class SpanStatus(_OtlpMessage):
    """A span's status. Exporters write its code as a number or as a name."""

    code: int | str | None = None
    message: Raw = Raw()  # It can be content, so only `--content` decodes it.


class Event(_OtlpMessage):
    """An event of a span, such as an exception."""

    attributes: list[KeyValue] | None = None


class RawSpan(_OtlpMessage):
    """A span as the file has it, before the reader reduces it to a `Span`."""

    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: _Time | None = None
    end_time_unix_nano: _Time | None = None
    attributes: list[KeyValue] | None = None
    status: SpanStatus | None = None
    events: Raw = Raw()  # Only `--content` decodes them.


class InstrumentationScope(_OtlpMessage):
    """The library that wrote some spans."""

    name: str | None = None
    version: str | None = None


class ScopeSpans(_OtlpMessage):
    """The spans that one library wrote."""

    scope: InstrumentationScope | None = None
    spans: list[RawSpan] | None = None


class Resource(_OtlpMessage):
    """The attributes of the service that some spans came from."""

    attributes: list[KeyValue] | None = None


class ResourceSpans(_OtlpMessage):
    """The spans of one resource."""

    resource: Raw = Raw(b"null")  # Most lines repeat the previous line's resource, so the reader decodes and caches it.
    scope_spans: list[ScopeSpans] | None = None


class LogRecord(_OtlpMessage):
    """A log record, which can hold the content of a span."""

    trace_id: str | None = None
    span_id: str | None = None
    attributes: list[KeyValue] | None = None


class ScopeLogs(_OtlpMessage):
    """The log records that one library wrote."""

    log_records: list[LogRecord] | None = None


class ResourceLogs(_OtlpMessage):
    """The log records of one resource."""

    scope_logs: list[ScopeLogs] | None = None


class ExportRequest(_OtlpMessage):
    """One batch from an exporter, which is one line of a file. Metrics and logs are recognised but not decoded."""

    resource_spans: list[ResourceSpans] | None = None
    resource_metrics: Raw = Raw()
    resource_logs: Raw = Raw()


DECODE_ERRORS = (ValueError, RecursionError, msgspec.DecodeError)  # In msgspec 0.19, DecodeError is no ValueError.
_decode_request = msgspec.json.Decoder(ExportRequest, strict=False).decode


def decode(line: bytes) -> ExportRequest | None:
    """Return the export request on a line, or None if the line holds anything else or has a bad value."""
    try:
        request = _decode_request(line)
    except DECODE_ERRORS:
        return None

    if request.resource_spans is not None or request.resource_metrics or request.resource_logs:
        return request
    return None


def decode_part(raw: Raw, expected_type: type[T]) -> T | None:
    """Decode a field that was left as JSON. Return None if it is absent or has a bad value."""
    try:
        return msgspec.json.decode(raw, type=expected_type, strict=False)
    except DECODE_ERRORS:
        return None


def as_dict(pairs: list[KeyValue] | None) -> dict[str, Any]:
    """Convert OTLP attributes to a dictionary of plain Python values."""
    attributes: dict[str, Any] = {}
    for pair in pairs or ():
        value = pair.value
        if value is None:
            attributes[pair.key] = None
        else:
            # Most values are scalars that are not zero or empty. This finds those without a function call.
            attributes[pair.key] = value.string_value or value.int_value or value.double_value or _plain_value(value)
    return attributes


def _plain_value(value: AnyValue) -> object:
    if value.int_value is not None:
        return value.int_value
    if value.string_value is not None:
        return value.string_value
    if value.bool_value is not None:
        return value.bool_value
    if value.double_value is not None:
        return value.double_value
    if value.array_value is not None:
        return list(map(_plain_value, value.array_value.values or ()))
    if value.kvlist_value is not None:
        return as_dict(value.kvlist_value.values)
    return value.bytes_value
