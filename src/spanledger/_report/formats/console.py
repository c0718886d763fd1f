"""Converts the spans and the log records that the Python SDK's console exporters print."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct

from .. import otlp, salvage
from . import building

Members = Mapping[str, str]
"""The JSON of each member of an object, by its key."""

START_OF_SPAN = re.compile(r'\{\s*"name": "[^"]*",\s*"context": \{\s*"trace_id": "0x')
"""The start of a span as the SDK prints it. A tool such as jq may have changed the spaces, or the order of the keys."""

_MAX_CACHED_RESOURCES = 256
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_PART_OF_SPAN = re.compile(
    r"""
    "(context|resource)": \s* \Z  # The objects in a torn span are whole, so the text before each ends at its key.
    | "parent_id":\ (null|"0x)
    | \A "name":\ "[^"\n]* (",? \s* ("[context"]*)?)? \s* \Z  # These two are spans that are torn before their context.
    | (\A "[name":]* | ^\{) \s* \Z
    | \x00  # A crash or a rotation leaves this where data was.
    """,
    re.MULTILINE | re.VERBOSE,
)


class _Context(Struct, gc=False):
    """The ids of a span, each with `0x` before it."""

    trace_id: str | None = None
    span_id: str | None = None


class _Status(Struct, gc=False):
    """A span's status."""

    status_code: str | None = None
    description: str | None = None


class _Event(Struct, gc=False):
    """An event of a span."""

    attributes: dict[str, Any] | None = None


class _Span(Struct, gc=False):
    """A span, as `ReadableSpan.to_json` writes it. It does not name its scope."""

    name: str | None = None
    context: _Context | None = None
    parent_id: str | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    status: _Status | None = None
    attributes: dict[str, Any] | None = None
    events: list[_Event] | None = None
    resource: Raw = building.NO_RESOURCE


class _LogRecord(_Context):
    """A log record, which can hold the content of a span."""

    attributes: dict[str, Any] | None = None


KEYS = frozenset((*_Span.__struct_fields__, *_LogRecord.__struct_fields__, "severity_number", "resource_metrics"))
"""The members that `to_request` needs of an object."""


def to_request(members: Members, problems: list[str]) -> otlp.ExportRequest | None:
    """Convert an object, or return None if no console exporter has printed it. Metrics give an empty request."""
    if "start_time" in members and '"span_id"' in members.get("context", ""):
        return span_request(_as_json(members), problems)
    if "severity_number" in members and "span_id" in members:
        return _log_request(_as_json(members))
    if "resource_metrics" in members:
        return otlp.ExportRequest()
    return None


def span_request(text: str, problems: list[str]) -> otlp.ExportRequest:
    """Convert the JSON of one span."""
    span: _Span = salvage.decode(text, _Span, "the span", problems) or _Span()
    context = span.context or _Context()
    raw = otlp.RawSpan(
        trace_id=_hex_id(context.trace_id),
        span_id=_hex_id(context.span_id),
        parent_span_id=_hex_id(span.parent_id),
        name=span.name,
        start_time_unix_nano=_nanoseconds(span.start_time),
        end_time_unix_nano=_nanoseconds(span.end_time),
        attributes=building.key_values(span.attributes or {}),
    )
    if span.status is not None and span.status.status_code == "ERROR":
        raw.status = building.error_status(span.status.description)
    if span.events:
        raw.events = building.events(event.attributes or {} for event in span.events)
    return building.request(raw, None, _resource(bytes(span.resource)))


def is_part_of_span(text: str) -> bool:
    """Return whether text between the whole objects of a file is left of a torn span, and not the app's own."""
    return _PART_OF_SPAN.search(text) is not None


def _as_json(members: Members) -> str:
    pairs = [f'"{key}":{value}' for key, value in members.items()]
    return "{" + ",".join(pairs) + "}"


@lru_cache(_MAX_CACHED_RESOURCES)
def _resource(printed: bytes) -> Raw:
    """Convert the JSON of a resource, which each span repeats."""
    attributes = salvage.decode(printed, dict[str, Any], "resource", []) or {}
    if isinstance(attributes.get("attributes"), dict):  # Old releases print the attributes alone.
        attributes = attributes["attributes"]
    return building.resource(attributes)


def _log_request(text: str) -> otlp.ExportRequest:
    record: _LogRecord = salvage.decode(text, _LogRecord, "the record", []) or _LogRecord()  # It holds no spend.
    converted = otlp.LogRecord(
        trace_id=_hex_id(record.trace_id),
        span_id=_hex_id(record.span_id),
        attributes=building.key_values(record.attributes or {}),
    )
    resource_logs = otlp.ResourceLogs(scope_logs=[otlp.ScopeLogs(log_records=[converted])])
    return otlp.ExportRequest(resource_logs=building.as_raw([resource_logs]))


def _hex_id(printed: str | None) -> str | None:
    return printed.removeprefix("0x") if printed else None


def _nanoseconds(time: datetime | None) -> int | None:
    """Return a time in nanoseconds since 1970, or None if it is missing or out of OTLP's range."""
    if time is None:
        return None
    if time.tzinfo is None:
        time = time.replace(tzinfo=UTC)

    nanoseconds = (time - _EPOCH) // _MICROSECOND * 1000
    return nanoseconds if 0 <= nanoseconds <= otlp.LAST_TIME else None
