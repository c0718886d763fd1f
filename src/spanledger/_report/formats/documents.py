"""Finds the spans in JSON documents of any layout and size, one span at a time.

An object is known by its keys, wherever it stands. So a file can have several documents in a row, in several formats.
"""

import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from msgspec import Raw

from .. import ids, otlp, salvage
from . import building, console, jaeger, problems
from .json_cursor import JsonCursor, Malformed, TooDeep, TooLarge
from .problems import InputProblems

AddSpans = Callable[[otlp.ExportRequest, list[str]], int]
"""A callback that stores a request's spans and returns how many. It appends to the list why it left anything out."""

# The values of these keys hold the objects that have the spans. Jaeger has the first two, and Tempo the next two.
_WRAPPERS = frozenset(("data", "result", "trace", "batches", "resourceSpans"))
_SCOPE_LISTS = ("scopeSpans", "instrumentationLibrarySpans")  # OTLP had the second name until 2022.
_SCOPE_KEYS = ("scope", "instrumentationLibrary")
_OTHER_SIGNALS = frozenset(("resourceMetrics", "resourceLogs", "resourceProfiles"))
_KEPT_KEYS = frozenset(("resource", "processes", "error", "errors", "status", "resourceLogs", *console.KEYS))
_KEYS_OF_EMPTY_BATCH = frozenset(("resource", "schemaUrl"))

_MAX_DEPTH = 16  # of wrappers and arrays
_MAX_HELD_BYTES = 4 * 2**20
_START_OF_DOCUMENT = re.compile(r'(?:\[\s*)?\{\s*"')
_START_OF_UNINDENTED_DOCUMENT = re.compile(r"(?<=\n)[{\[]")
_NOWHERE = re.compile(r"(?!)")
_NOTHING = re.compile(r"(?:[\s\ufeff]|\{\s*\}|\[\s*\])*+")
_NO_ERRORS = re.compile(r"null|\[\s*\]")


class _SpanText(NamedTuple):
    """The JSON of a span, and the line where it begins."""

    line: int
    json: str
    is_jaegers: bool = False
    scope: otlp.InstrumentationScope | None = None


class _Object:
    """What has been read of one JSON object.

    Jaeger writes a trace's processes after its spans. So spans may have to wait, which they do on disk if need be.
    """

    def __init__(self) -> None:
        self.members: dict[str, str] = {}  # the JSON of those in `_KEPT_KEYS`
        self.is_known = False  # It has a key under which a trace format has its data.
        self.has_other_keys = False  # It has a key that an OTLP batch without spans does not have.
        self._held: SpooledTemporaryFile[bytes] | None = None
        self._held_count = 0

    def resource(self) -> Raw:
        return Raw(salvage.as_bytes(self.members.get("resource", "null")))

    def hold(self, span: _SpanText) -> None:
        if self._held is None:
            self._held = SpooledTemporaryFile(_MAX_HELD_BYTES)  # noqa: SIM115 (`release` closes it.)
        pickle.dump(tuple(span), self._held)
        self._held_count += 1

    def release(self) -> Iterator[_SpanText]:
        """Yield the spans that have waited."""
        if self._held is None:
            return
        with self._held:
            self._held.seek(0)
            for _ in range(self._held_count):
                yield _SpanText(*pickle.load(self._held))


class DocumentReader:
    """A reader of the documents in some text, which begins at `line`. It passes each span to `add_spans`."""

    def __init__(self, blocks: Iterable[bytes], line: int, add_spans: AddSpans, found: InputProblems) -> None:
        self._cursor = JsonCursor(blocks, line)
        self._add_spans = add_spans
        self._problems = found
        self._document_has_spans = False
        self._is_after_damage = False  # What follows may be the rest of a document whose loss has been noted.

    def read(self) -> None:
        while self._find_document():
            self._document_has_spans = False
            try:
                self._read_value(depth=0)
            except Malformed:
                self._skip_malformed_text()
            except TooLarge:
                self._skip_to(_START_OF_UNINDENTED_DOCUMENT, problems.TOO_LARGE)
            except TooDeep:  # To look for documents within it would parse it again at each level.
                self._skip_to(_NOWHERE, problems.TOO_DEEP)

    def _find_document(self) -> bool:
        """Step over any text before the next document, and return whether there is one."""
        for text in self._cursor.text_before(_START_OF_DOCUMENT):
            if console.is_part_of_span(text):
                self._note_damage()
            elif not _NOTHING.fullmatch(text):
                self._note_other_text()
        return self._cursor.peek() != ""

    def _skip_malformed_text(self) -> None:
        """Note a document that is not JSON, and go back into it, as whole documents may have been appended to it."""
        if self._document_has_spans:
            self._note_damage()
        else:
            self._note_other_text()
        self._cursor.rewind()

    def _skip_to(self, pattern: re.Pattern[str], cause: str) -> None:
        self._problems.note(self._cursor.line, [cause])
        self._cursor.rewind()
        for _ in self._cursor.text_before(pattern):
            pass

    def _read_value(self, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise Malformed

        first_character = self._cursor.peek()
        if self._cursor.is_at(console.START_OF_SPAN):  # In one piece, it is read much faster than member by member.
            causes: list[str] = []
            self._add_console_record(console.span_request(self._cursor.value(), causes), causes)
        elif first_character == "{":
            self._read_object(depth)
        elif first_character == "[":
            for _ in self._cursor.items():
                self._read_value(depth + 1)
        elif self._cursor.value() != "null":
            self._note_other_text()

    def _read_object(self, depth: int) -> None:
        current = _Object()
        try:
            for key in self._cursor.members():
                self._read_member(key, current, depth)
        finally:  # The whole spans of a torn object count too.
            self._add_held_spans(current)
        self._finish_object(current)

    def _read_member(self, key: str, current: _Object, depth: int) -> None:
        if key == "resourceSpans" or key in _SCOPE_LISTS:
            self._begin_spans()

        if key in _WRAPPERS:
            current.is_known = True
            self._read_value(depth + 1)
        elif key in _SCOPE_LISTS:
            current.is_known = True
            for _ in self._cursor.items():
                self._read_scope(current)
        elif key == "spans" and self._cursor.peek() == "[":
            current.is_known = True
            self._read_jaeger_spans(current)
        else:
            text = self._cursor.value()
            if key in _KEPT_KEYS:
                current.members[key] = text
            if key in _OTHER_SIGNALS:
                current.is_known = True
            elif key not in _KEYS_OF_EMPTY_BATCH:
                current.has_other_keys = True

    def _read_scope(self, batch: _Object) -> None:
        """Read the OTLP spans of one scope."""
        scope = None
        for key in self._cursor.members():
            if key in _SCOPE_KEYS:
                scope = salvage.decode(self._cursor.value(), otlp.InstrumentationScope | None, key, [])
            elif key == "spans":
                for line, text in self._span_texts():
                    span = _SpanText(line, text, scope=scope)
                    if "resource" in batch.members:
                        self._add_otlp_span(span, batch.resource())
                    else:
                        batch.hold(span)
            else:
                self._cursor.value()

    def _read_jaeger_spans(self, trace: _Object) -> None:
        for line, text in self._span_texts():
            if jaeger.is_span(text):
                self._begin_spans()
                trace.hold(_SpanText(line, text, is_jaegers=True))
            else:
                self._note_other_text()

    def _span_texts(self) -> Iterator[tuple[int, str]]:
        """Yield the line and the JSON of each item of a list. The mark follows, so that none is read twice."""
        for _ in self._cursor.items():
            self._cursor.peek()
            self._cursor.mark()
            text = self._cursor.value()
            yield self._cursor.line, text
            self._cursor.mark()

    def _add_held_spans(self, owner: _Object) -> None:
        resources_by_key = None
        for span in owner.release():
            if not span.is_jaegers:
                self._add_otlp_span(span, owner.resource())
                continue

            causes: list[str] = []
            if resources_by_key is None:
                resources_by_key = jaeger.resources(owner.members.get("processes", "null"), causes)
            self._add(jaeger.span_request(span.json, resources_by_key, causes), span.line, causes)

    def _add_otlp_span(self, span: _SpanText, resource: Raw) -> None:
        causes: list[str] = []
        raw = salvage.decode(span.json, otlp.RawSpan, "spans", causes)
        if raw is None:
            self._problems.note(span.line, causes)
            return

        ids.respell([raw])
        self._add(building.request(raw, span.scope, resource), span.line, causes)

    def _finish_object(self, finished: _Object) -> None:
        """Use the members of an object that has ended, or note that it is of no known format."""
        members = finished.members
        causes: list[str] = []
        request = console.to_request(members, causes)
        if request is not None:
            self._add_console_record(request, causes)
        elif _says_it_is_partial(members):
            self._problems.note_unless_printed(self._cursor.line, problems.SERVER_ERROR)
        elif "resourceLogs" in members:
            logs = Raw(salvage.as_bytes(members["resourceLogs"]))
            self._add(otlp.ExportRequest(resource_logs=logs), self._cursor.line, causes)
        elif finished.has_other_keys and not finished.is_known:
            self._note_other_text()

    def _add_console_record(self, request: otlp.ExportRequest, causes: list[str]) -> None:
        self._problems.has_traces = True
        self._problems.has_console_output = True
        self._is_after_damage = False
        self._add(request, self._cursor.line, causes)
        self._cursor.mark()

    def _add(self, request: otlp.ExportRequest, line: int, causes: list[str]) -> None:
        self._add_spans(request, causes)
        if causes:
            self._problems.note(line, causes)

    def _begin_spans(self) -> None:
        self._problems.has_traces = True
        self._document_has_spans = True
        self._is_after_damage = False

    def _note_damage(self) -> None:
        if not self._is_after_damage:
            self._problems.note(self._cursor.line, [salvage.TORN])
        self._is_after_damage = True

    def _note_other_text(self) -> None:
        if not self._is_after_damage:
            self._problems.note_unless_printed(self._cursor.line, salvage.TORN)


def _says_it_is_partial(members: console.Members) -> bool:
    """Return whether a server's answer has Jaeger's `error` or `errors`, or the status of a trace that Tempo cut."""
    for key in ("error", "errors"):
        if key in members and not _NO_ERRORS.fullmatch(members[key]):
            return True
    return members.get("status") == '"PARTIAL"'
