"""Reads files of OTLP JSON lines into spans, and says what is wrong with any other file."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from sys import intern
from typing import Any

from .span import Span

MAX_LINE = 64 * 2**20

_OPENING = b'{"resourceSpans"'
_BEFORE_OPENING = re.compile(b"(?=%s)" % re.escape(_OPENING))
_SIGNALS = ("resourceSpans", "resourceMetrics", "resourceLogs", "resourceProfiles")
_TRACE_ID = re.compile(r"[0-9a-fA-F]{32}")
_SPAN_ID = re.compile(r"[0-9a-fA-F]{16}")
_WANTED = "Write OTLP JSON lines with `spanledger run --out FILE` or the Collector's file exporter."
_OTHER_FORMATS = (
    (rb"\A\x1f\x8b", "is compressed with gzip. Unpack it first, or read it as <(gzip -dc FILE)."),
    (rb"\A(.{4})?\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it, or unset the file exporter's `compression`."),
    (rb"\APK\x03\x04", "is a zip archive. Unpack it first."),
    (rb"\A(\x00.{3})?\n.*[\x00-\x08\x0e-\x1a]", "looks like protobuf. Set `format: json` on the file exporter."),
    (rb"[\x00-\x08]", f"is not UTF-8 text. {_WANTED}"),
    (rb'"traceID"', f"is Jaeger's own JSON. {_WANTED}"),
    (rb'"context":\s*\{\s*"trace_id"', f"is the output of the SDK's console exporter. {_WANTED}"),
    (rb'\A[^{]{0,3}\[\s*\{\s*"resourceSpans"', "is a JSON array. Put each item on a line: jq -c '.[]' FILE"),
    (rb'\{\s*\n\s*"resourceSpans"', "is indented JSON. Put each object on one line: jq -c . FILE"),
    (rb'"resource_spans"', "has snake_case keys, where OTLP JSON has `resourceSpans`."),
    (rb"\A[^\n{\[]+[,;\t][^\n{]+\n[^\n{]+[,;\t]", f"looks like CSV. {_WANTED}"),
)


class BadInput(Exception):
    """A file or an option that cannot be used. The message names the cause, and may hold untrusted text."""


@dataclass
class Reader:
    """Collects the spans of any number of files, each span once."""

    attribute: str | None = None  # the one to keep for grouping
    advance: Callable[[int], None] = lambda size: None
    traces: dict[str, dict[int, Span]] = field(default_factory=dict)
    spans: int = 0
    duplicates: int = 0
    skipped_lines: int = 0
    warnings: list[str] = field(default_factory=list)

    def read(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                for number, request in self._requests(file, path):
                    try:
                        self._add(request)
                    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
                        cause = error if isinstance(error, _BadId) else "a field has the wrong type"
                        raise BadInput(f"{path}, line {number}, is not valid OTLP JSON: {cause}.") from None
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}.") from None

    def _requests(self, file: BufferedReader, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        head = file.peek()[:4096]
        recognised, damaged, first_damaged, number = False, 0, 0, 0
        torn_start = 0  # A file that `tail -c` or a log's rotation has cut begins in the middle of a line.
        while line := file.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                advice = "Export smaller batches, one to a line."
                raise BadInput(f"{path}, line {number}, is longer than the limit of {MAX_LINE >> 20} MiB. {advice}")
            self.advance(len(line))
            if line.isspace():
                continue
            requests = [_parse(line)]
            if requests[0] is None:
                # After a writer is killed, the next one appends to its torn line.
                requests = [_parse(part) for part in _BEFORE_OPENING.split(line) if part]
            if not recognised and requests[0] is None and not _begins_as_otlp(line):
                if torn_start or _other_format(head):
                    raise BadInput(f"{path} {_diagnose(head, torn_start or number)}")
                torn_start = number
            recognised = recognised or number != torn_start or any(requests)
            yield from ((number, request) for request in requests if request)
            if None in requests:
                self.skipped_lines += 1
                if line.endswith(b"\n"):
                    damaged, first_damaged = damaged + 1, first_damaged or number
                else:
                    self.warnings.append(f"{path}: the last line ({number}) is torn, and was skipped.")
        if torn_start and not recognised:
            raise BadInput(f"{path} {_diagnose(head, torn_start)}")
        if damaged:
            lines = f"line {first_damaged} is" if damaged == 1 else f"{damaged:,} lines, from line {first_damaged}, are"
            self.warnings.append(f"{path}: {lines} torn or not OTLP JSON, and skipped.")

    def _add(self, request: dict[str, Any]) -> None:
        for batch in request.get("resourceSpans") or ():
            resource = _attributes(batch.get("resource") or {})
            service, resource_value = intern(str(resource.get("service.name"))), self._group_value(resource)
            for scope in batch.get("scopeSpans") or ():
                for raw in scope.get("spans") or ():
                    if span := self._add_span(raw):
                        span.resource_value, span.service = resource_value, service

    def _add_span(self, raw: dict[str, Any]) -> Span | None:
        trace_id = intern(_hex(raw, "traceId", _TRACE_ID).lower())
        span_id = int(_hex(raw, "spanId", _SPAN_ID), 16)
        trace = self.traces.setdefault(trace_id, {})
        if span_id in trace:
            self.duplicates += 1
            return None
        self.spans += 1
        parent_id = int(_hex(raw, "parentSpanId", _SPAN_ID), 16) if raw.get("parentSpanId") else 0
        name, start = intern(raw.get("name") or "(no name)"), int(raw.get("startTimeUnixNano") or 0)
        attributes = _attributes(raw)
        span = trace[span_id] = Span(trace_id, span_id, parent_id, name, start, value=self._group_value(attributes))
        span.describe(attributes, error=(raw.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR"))
        if span.charges:
            span.end = int(raw.get("endTimeUnixNano") or 0)
        return span

    def _group_value(self, attributes: dict[str, object]) -> str | None:
        value = attributes.get(self.attribute) if self.attribute else None
        return None if value is None else intern(value if isinstance(value, str) else json.dumps(value))


class _BadId(ValueError):
    """A trace or span id that is not in OTLP's hex."""


def _hex(raw: dict[str, Any], key: str, pattern: re.Pattern[str]) -> str:
    value = raw.get(key)
    if isinstance(value, str) and pattern.fullmatch(value):
        return value
    base64 = isinstance(value, str) and value.endswith("=")
    raise _BadId(f"{key} is base64, not hex" if base64 else f"{key} is missing, or not a hex id of the right length")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        request = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    # An export with nothing in it is written as {}.
    return request if isinstance(request, dict) and (not request or any(key in request for key in _SIGNALS)) else None


def _begins_as_otlp(line: bytes) -> bool:
    return _OPENING.startswith(line) or re.match(rb'\{"resource[SMLP]', line) is not None


def _other_format(head: bytes) -> str | None:
    return next((message for pattern, message in _OTHER_FORMATS if re.search(pattern, head, re.DOTALL)), None)


def _diagnose(head: bytes, number: int) -> str:
    unknown = f"is not OTLP JSON lines: line {number} is not a UTF-8 JSON object with `resourceSpans`. {_WANTED}"
    return _other_format(head) or unknown


def _attributes(owner: dict[str, Any]) -> dict[str, object]:
    return {item.get("key"): _value(item.get("value") or {}) for item in owner.get("attributes") or ()}


def _value(value: dict[str, Any]) -> object:
    for kind, content in value.items():
        if content is None:
            break
        if kind == "intValue":
            return int(content)
        if kind == "doubleValue":
            return float(content)
        if kind == "arrayValue":
            return [_value(item) for item in content.get("values") or ()]
        if kind == "kvlistValue":
            return _attributes({"attributes": content.get("values")})
        return content
    return None
