"""Reads trace files, and remembers what it had to skip."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from . import ids, opening, other_formats, otlp, salvage, wording
from .bad_input import BadInput
from .file_search import FileSearch, cannot_read
from .formats import problems
from .formats.documents import AddSpans, DocumentReader
from .formats.problems import InputProblems
from .skipped import SkippedInput

_START_OF_LINE = b'{"resourceSpans"'
_OLDER_KEY = b'"instrumentationLibrarySpans"'  # Only a `DocumentReader` finds the spans under it.
_BEGINS_AS_DOCUMENT = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*\{|\{\s*"(?!resource[SMLP])\w+"\s*:)')
_ENDS_OF_OPEN_LINE = (b"{", b"[", b",")
_IN_CONSOLE_SPAN = b'"trace_id": "0x'


class _UnrelatedJson(BadInput):
    """The error for a JSON file that has nothing to do with traces."""


@dataclass
class TraceFiles:
    """The reading of a report's files, with its losses and warnings. A bad line or file loses only its own spans."""

    advance: Callable[[int], None] = lambda size: None  # It is called with the bytes read since its last call.
    skipped: SkippedInput = field(default_factory=SkippedInput)
    warnings: list[str] = field(default_factory=list)

    def read_all(self, search: FileSearch, add_spans: AddSpans) -> None:
        """Read the files that a search has found. A bad file raises `BadInput` only if the others have no span."""
        span_count = 0
        errors = []
        unrelated = []  # the errors of other JSON files in a folder, which are no loss
        for path in search.files:
            try:
                span_count += self.read(path, add_spans)
            except BadInput as error:
                if isinstance(error, _UnrelatedJson) and path not in search.named_files:
                    unrelated.append(str(error))
                else:
                    errors.append(str(error))

        if (errors and not span_count) or len(unrelated) == len(search.files):
            causes = [*errors, *search.warnings, *unrelated]
            raise BadInput(causes[0])

        self.skipped.files += search.unread_count + len(errors)
        self.warn(*search.warnings, *errors)

    def read(self, path: Path, add_spans: AddSpans) -> int:
        """Read one file and return how many spans it has. Raise `BadInput` if it is unreadable or in another format."""
        parser = _FileParser(path, add_spans)
        try:
            with opening.open_trace_file(path, self.advance) as file:
                container = other_formats.describe_container(file.head)
                if container:
                    raise BadInput(f"{path} {container}")

                parser.parse(file)
                parser.raise_if_unusable(file.head)
        except opening.GZIP_ERRORS:
            self.skipped.lines += 1
            self.warn(f"{path}: the gzip data is cut short or damaged, so the rest was skipped.")
        except OSError as error:
            raise BadInput(cannot_read(path, error)) from None

        self.add_problems(parser.problems)
        return parser.span_count

    def add_problems(self, found: InputProblems) -> None:
        """Count what was skipped of one input, and warn of it."""
        self.skipped.lines += found.skipped_lines
        self.warn(*found.warnings())

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            self.warnings.append(wording.printable(warning))


class _FileParser:
    """A parser for one file, which counts the spans that it reads and the problems that it meets.

    It decodes each line of OTLP in one call, which is the fastest way. From the first line that opens another kind of
    document, a `DocumentReader` reads the rest.
    """

    def __init__(self, path: Path, add_spans: AddSpans) -> None:
        self.span_count = 0
        self.problems = InputProblems(str(path))
        self._path = path
        self._add_spans = add_spans

    def parse(self, file: opening.OpenTraceFile) -> None:
        for number, line in file.lines():
            request = otlp.decode(line)
            if request is None:
                self._parse_other_line(file, number, line)
            else:
                self._add_request(number, line, request)

    def raise_if_unusable(self, head: bytes) -> None:
        """Raise `BadInput` if lines were skipped and no span could be read, unless the file is only torn."""
        first_lines = self.problems.first_lines
        if self.span_count or not first_lines:
            return

        message = f"{self._path} {other_formats.describe_unreadable(head, min(first_lines.values()))}"
        if not self.problems.has_traces and other_formats.is_unrelated_json(head):
            raise _UnrelatedJson(message)
        if problems.TOO_LARGE in first_lines:
            raise BadInput(self.problems.describe(problems.TOO_LARGE))
        if not self.problems.has_traces:
            raise BadInput(message)

        for problem, number in first_lines.items():
            if problem not in (salvage.TORN, salvage.NULS, problems.TORN_LAST_LINE):
                raise BadInput(f"{self._path}, line {number}, is not a valid trace: {problem}.")

    def _parse_other_line(self, file: opening.OpenTraceFile, number: int, line: bytes) -> None:
        """Parse a line that is long, is damaged, or is not OTLP."""
        if len(line) >= opening.BLOCK_BYTES and not _BEGINS_AS_DOCUMENT.match(line):
            line = file.finish_line(line)

        is_too_long = len(line) > opening.MAX_LINE
        request = None if is_too_long else otlp.decode(line)
        if request is not None:
            self._add_request(number, line, request)
        elif is_too_long or _opens_document(line):
            self._read_documents(file.blocks(line), number)
        else:
            self._salvage_line(number, line)

    def _add_request(self, number: int, line: bytes, request: otlp.ExportRequest) -> None:
        """Add a request that was decoded from a line."""
        self.problems.has_traces = True
        for batch in request.resource_spans or ():
            if batch.scope_spans is None and _OLDER_KEY in line:
                self._read_documents([line], number)
                return
            for scope in batch.scope_spans or ():
                if scope.spans and "=" in (scope.spans[0].trace_id or ""):
                    ids.respell(scope.spans)

        causes: list[str] = []
        self.span_count += self._add_spans(request, causes)
        if causes:
            self.problems.note(number, causes)

    def _salvage_line(self, number: int, line: bytes) -> None:
        if _OLDER_KEY in line:
            self._read_documents([line], number)
            return

        causes: list[str] = []
        requests = salvage.export_requests(line, causes)
        if not line.endswith(b"\n"):
            causes = [problems.TORN_LAST_LINE if cause == salvage.TORN else cause for cause in causes]
        for request in requests:
            self._add_request(number, line, request)

        if causes and (requests or _begins_as_otlp(line)):
            self.problems.has_traces = True
            self.problems.note(number, causes)
        elif salvage.NULS in causes:
            self.problems.note(number, causes)
        else:
            for cause in causes:
                self.problems.note_unless_printed(number, cause)

    def _read_documents(self, blocks: Iterable[bytes], number: int) -> None:
        DocumentReader(blocks, number, self._add_and_count, self.problems).read()

    def _add_and_count(self, request: otlp.ExportRequest, causes: list[str]) -> int:
        count = self._add_spans(request, causes)
        self.span_count += count
        return count


def _opens_document(line: bytes) -> bool:
    """Return whether a line begins JSON that goes on in the next line, or JSON that is no OTLP request."""
    if line.endswith(b"\n") and line.rstrip().endswith(_ENDS_OF_OPEN_LINE):
        return True
    return _BEGINS_AS_DOCUMENT.match(line) is not None or _IN_CONSOLE_SPAN in line


def _begins_as_otlp(line: bytes) -> bool:
    """Return whether a line starts like an export request, even if it is torn within its first key."""
    if _START_OF_LINE.startswith(line):
        return True
    return re.match(rb'\x00*\{"resource[SMLP]', line) is not None
