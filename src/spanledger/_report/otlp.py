"""One line of OTLP JSON, decoded into the fields that reports use."""

import json
import re
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

_SIGNALS = ("resourceSpans", "resourceMetrics", "resourceLogs", "resourceProfiles")
LAST_TIME = 2**63 - 1
_Time = Annotated[int, msgspec.Meta(ge=0, le=LAST_TIME)]


class _Message(Struct, gc=False, rename="camel"):
    """In OTLP JSON any field may be missing or null, and a number may be in quotes."""


class AnyValue(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: str | None = None
    array_value: "ArrayValue | None" = None
    kvlist_value: "KeyValueList | None" = None


class ArrayValue(_Message):
    values: list[AnyValue] | None = None


class KeyValue(_Message):
    key: str = ""
    value: AnyValue | None = None


class KeyValueList(_Message):
    values: list[KeyValue] | None = None


class Status(_Message):
    code: int | str | None = None


class RawSpan(_Message):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: _Time | None = None
    end_time_unix_nano: _Time | None = None
    attributes: list[KeyValue] | None = None
    status: Status | None = None


class Scope(_Message):
    name: str | None = None
    version: str | None = None


class ScopeSpans(_Message):
    scope: Scope | None = None
    spans: list[RawSpan] | None = None


class Resource(_Message):
    attributes: list[KeyValue] | None = None


class ResourceSpans(_Message):
    resource: Raw = Raw(b"null")  # Most lines repeat the one before, so it is decoded apart.
    scope_spans: list[ScopeSpans] | None = None


class Request(_Message):
    resource_spans: list[ResourceSpans] | None = None


class WrongType(ValueError):
    """OTLP JSON in which some field is not what the format says."""


_decode = msgspec.json.Decoder(Request, strict=False).decode
_decode_resource = msgspec.json.Decoder(Resource | None, strict=False).decode
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)  # In msgspec 0.19 the last is no ValueError.
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode(line: bytes) -> Request | None:
    """`None` unless the line is a whole export, of any signal."""
    try:
        if (request := _decode(line)).resource_spans is not None:
            return request
    except _UNREADABLE:
        pass
    # Python's own parser also takes what Python writes: a bare NaN, and half of a surrogate pair.
    try:
        plain = json.loads(line.decode("utf-8-sig"), parse_constant=str)
    except _UNREADABLE:
        return None
    if not isinstance(plain, dict) or (plain and plain.keys().isdisjoint(_SIGNALS)):  # An empty export is {}.
        return None
    try:
        text = json.dumps({"resourceSpans": plain.get("resourceSpans")}, ensure_ascii=False)
        return _decode(_SURROGATE.sub(lambda half: "\\" + ascii(half[0])[1:-1], text))
    except _UNREADABLE as error:
        raise _wrong_type(error) from None


def resource_attributes(raw: bytes) -> dict[str, Any]:
    try:
        resource = _decode_resource(raw)
    except _UNREADABLE as error:
        raise _wrong_type(error) from None
    return as_dict(resource.attributes if resource else None)


def _wrong_type(error: Exception) -> WrongType:
    """The library's message can quote a value, so only the place is kept."""
    return WrongType("a field has the wrong type" + "".join(str(error).partition(" - at ")[1:]))


def as_dict(pairs: list[KeyValue] | None) -> dict[str, Any]:
    # Most values are a string or a count, which then need no call.
    return {p.key: p.value and (p.value.string_value or p.value.int_value or _plain(p.value)) for p in pairs or ()}


def _plain(value: AnyValue) -> object:
    if value.double_value is not None:
        return value.double_value
    if value.array_value:
        return [_plain(item) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return as_dict(value.kvlist_value.values)
    for simple in (value.string_value, value.int_value, value.bool_value):
        if simple is not None:
            return simple
    return value.bytes_value
