"""Checks the ids of a span."""

import re

from . import otlp

_TRACE_ID = "[0-9a-fA-F]{32}"
_SPAN_ID = "[0-9a-fA-F]{16}"
# One match checks a span's trace id, its own id and its optional parent id, joined by spaces.
match_ids = re.compile(f"{_TRACE_ID} {_SPAN_ID} (?:{_SPAN_ID})?").fullmatch


def describe_bad_id(raw: otlp.RawSpan) -> str:
    """Return the cause to report for the first of a span's three ids that is bad."""
    if not re.fullmatch(_TRACE_ID, raw.trace_id or ""):
        key = "traceId"
        value = raw.trace_id
    elif not re.fullmatch(_SPAN_ID, raw.span_id or ""):
        key = "spanId"
        value = raw.span_id
    else:
        key = "parentSpanId"
        value = raw.parent_span_id

    if value and value.endswith("="):
        return f"{key} is base64, not hex"
    return f"{key} is missing, or not a hex id of the right length"
