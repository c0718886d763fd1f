"""Checks the ids of a span, and reads those that are not spelt as OTLP JSON prescribes."""

import base64
import re
from collections.abc import Iterable

from . import otlp

_TRACE_ID = "[0-9a-fA-F]{32}"
_SPAN_ID = "[0-9a-fA-F]{16}"
# One match checks a span's trace id, its own id and its optional parent id, joined by spaces.
match_ids = re.compile(f"{_TRACE_ID} {_SPAN_ID} (?:{_SPAN_ID})?").fullmatch
# The base64 of a trace id or of a span id, in either alphabet. Both end in padding, which no hex id has.
_BASE64_ID = re.compile(r"[\w+/-]{22}==|[\w+/-]{11}=", re.ASCII)
_NO_PARENT = "0" * 16


def respell(spans: Iterable[otlp.RawSpan]) -> None:
    """Give spans hex ids in place of base64, and no parent in place of one of zeros, which Grafana writes."""
    for raw in spans:
        raw.trace_id = as_hex(raw.trace_id or "")
        raw.span_id = as_hex(raw.span_id or "")
        raw.parent_span_id = as_hex(raw.parent_span_id or "")
        if raw.parent_span_id == _NO_PARENT:
            raw.parent_span_id = None


def as_hex(text: str) -> str:
    """Return an id in lower-case hex, also if it is in base64, as protobuf's own JSON printer writes it."""
    if _BASE64_ID.fullmatch(text):
        return base64.urlsafe_b64decode(text).hex()
    return text.lower()


def describe_bad_id(raw: otlp.RawSpan) -> str:
    """Return the cause to report for the first of a span's three ids that is bad."""
    if not re.fullmatch(_TRACE_ID, raw.trace_id or ""):
        key = "traceId"
    elif not re.fullmatch(_SPAN_ID, raw.span_id or ""):
        key = "spanId"
    else:
        key = "parentSpanId"
    return f"{key} is missing, or not a hex id of the right length"
