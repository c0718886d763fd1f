"""Recognises a file that is not OTLP JSON lines by its first bytes, and tells the user what to do about it.

Each message is the rest of a sentence that starts with the file's path.
"""

import re
from collections.abc import Sequence

_ADVICE = "Write OTLP JSON lines with `spanledger run --out FILE` or the Collector's file exporter."

# Both tables pair a pattern with its message. The first pattern that matches decides.
_CONTAINERS = (
    (rb"\A.{257}ustar", "is a tar archive. Unpack it first."),
    (rb"\A(.{4})?\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it, or unset the file exporter's `compression`."),
    (rb"\ABZh\d1AY", "is compressed with bzip2. Unpack it first."),
    (rb"\A\xfd7zXZ", "is compressed with xz. Unpack it first."),
    (rb"\APK\x03\x04", "is a zip archive. Unpack it first."),
    (rb'\A[^{]{0,3}\[\s*\{\s*"resourceSpans"', "is a JSON array. Put each item on a line: jq -c '.[]' FILE"),
)
_OTHER_FORMATS = (
    (rb"\A\x00+\Z", "has NUL bytes in place of its data."),
    (rb"\A(\x00.{3})?\n.*[\x00-\x08\x0e-\x1a]", "looks like protobuf. Set `format: json` on the file exporter."),
    (rb"[\x00-\x08]", f"is not UTF-8 text. {_ADVICE}"),
    (rb'"traceID"', f"is Jaeger's own JSON. {_ADVICE}"),
    (rb'"context":\s*\{\s*"trace_id"', f"is the output of the SDK's console exporter. {_ADVICE}"),
    (rb'\{\s*\n\s*"resourceSpans"', "is indented JSON. Put each object on one line: jq -c . FILE"),
    (rb'"resource_spans"', "has snake_case keys, where OTLP JSON has `resourceSpans`."),
    (rb"\A[^\n{\[]+[,;\t][^\n{]+\n[^\n{]+[,;\t]", f"looks like CSV. {_ADVICE}"),
)
_BEGINS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[|\{\s*(\}|"[^"]*"\s*:))')
_NAME_IN_A_TRACE = re.compile(rb'"(traceId|spanId|stringValue|resourceSpans)"')


def describe_container(head: bytes) -> str | None:
    """Return the message for a file that may hold OTLP JSON but cannot be read line by line, or None for any other."""
    return _first_match(_CONTAINERS, head)


def describe_unreadable(head: bytes, line_number: int) -> str:
    """Return the message for a file in which no line could be read. `line_number` is that of the first bad line."""
    unknown = f"is not OTLP JSON lines: line {line_number} is not a UTF-8 JSON object with `resourceSpans`. {_ADVICE}"
    return _first_match(_OTHER_FORMATS, head) or unknown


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
