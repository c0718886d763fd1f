"""Recognises a file's format by its first bytes, and tells the user what to do about one that we cannot read.

Each message is the rest of a sentence that starts with the file's path.
"""

import re
from collections.abc import Iterable, Sequence

_ADVICE = (
    "Give OTLP JSON, as from `spanledger run --out FILE` or the Collector's file exporter, "
    "a download from Jaeger or Tempo, or the output of the Python SDK's console exporter."
)

# Both tables pair a pattern with its message. The first pattern that matches decides.
_CONTAINERS = (
    (rb"\A.{257}ustar", "is a tar archive. Unpack it first."),
    (rb"\A(.{4})?\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it, or unset the file exporter's `compression`."),
    (rb"\ABZh\d1AY", "is compressed with bzip2. Unpack it first."),
    (rb"\A\xfd7zXZ", "is compressed with xz. Unpack it first."),
    (rb"\APK\x03\x04", "is a zip archive. Unpack it first."),
)
_OTHER_FORMATS = (
    (rb"\A\x00+\Z", "has NUL bytes in place of its data."),
    (rb"\A(\x00.{3})?\n.*[\x00-\x08\x0e-\x1a]", "looks like protobuf. Set `format: json` on the file exporter."),
    (rb"[\x00-\x08]", f"is not UTF-8 text, or UTF-16 with a byte order mark. {_ADVICE}"),
    (
        rb'"context": \{\r?\n *[^\s"][^\n]*"trace_id"',
        "has a prefix on each line of its spans. Save the log without it.",
    ),
    (rb'"errors?":[\s\[]*\{\s*"(code|httpCode)":\s*\d+,\s*"m', "is a server's error message, and has no trace."),
    (rb'"rootServiceName"', "is a list of Tempo's search results, which lacks the spans. Download each trace."),
    (rb'"localEndpoint"', f"is Zipkin's JSON. {_ADVICE}"),
    (rb'"resource_spans"', "has snake_case keys, where OTLP JSON has `resourceSpans`."),
    (rb"\A[^\n{\[]+[,;\t][^\n{]+\n[^\n{]+[,;\t]", f"looks like CSV. {_ADVICE}"),
)
_BEGINS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[|\{\s*(\}|"[^"]*"\s*:))')
_START_OF_SPANS = re.compile(
    rb"""
    (\A|\x00) (\xef\xbb\xbf)? [\s\[]* (\{ \s* "(result|trace)": \s*)? \{ \s* "resourceSpans"
    | \A (\xef\xbb\xbf)? \s* \{ \s* "(batches|data)": \s* \[ \s* \{ \s* "(resource|traceID)"
    | "context": \s* \{ \s* "trace_id": \s* "0x
    """,
    re.VERBOSE,
)
_MARKS_OF_CONSOLE_SPAN = (b'"trace_state": "', b'"kind": "SpanKind.')  # The end of a block can split only one of them.
_NAME_IN_A_TRACE = re.compile(rb'"(traceId|spanId|traceID|spanID|trace_state|stringValue|resourceSpans)"')


def describe_container(head: bytes) -> str | None:
    """Return the message for a file that may hold traces but must be unpacked first, or None for any other."""
    return _first_match(_CONTAINERS, head)


def describe_unreadable(head: bytes, line_number: int) -> str:
    """Return the message for a file in which no line could be read. `line_number` is that of the first bad line."""
    unknown = f"is not OTLP JSON lines: line {line_number} is in no format that spanledger reads. {_ADVICE}"
    return _first_match(_OTHER_FORMATS, head) or unknown


def has_spans(head: bytes) -> bool:
    """Return whether a file's first bytes show spans in a format that we read, whatever the file's name is."""
    return _START_OF_SPANS.search(head) is not None


def has_console_spans(blocks: Iterable[bytes]) -> bool:
    """Return whether a log has a span of the console exporter anywhere in it."""
    return any(mark in block for block in blocks for mark in _MARKS_OF_CONSOLE_SPAN)


def is_unrelated_json(head: bytes) -> bool:
    """Return whether a file is JSON with no sign of a trace in any format, as settings or a saved report are."""
    if not _BEGINS_AS_JSON.match(head):
        return False
    if _NAME_IN_A_TRACE.search(head):
        return False
    return _first_match(_OTHER_FORMATS, head) is None


def _first_match(formats: Sequence[tuple[bytes, str]], head: bytes) -> str | None:
    for pattern, message in formats:
        if re.search(pattern, head, re.DOTALL):
            return message
    return None
