"""Reads trace files line by line, and remembers what it had to skip."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import opening, other_formats, otlp, salvage, wording
from .bad_input import BadInput
from .file_search import FileSearch, cannot_read
from .skipped import SkippedInput

AddSpans = Callable[[otlp.ExportRequest, list[str]], int]
"""A callback that stores a request's spans and returns how many. It appends to the list why it left anything out."""

_START_OF_LINE = b'{"resourceSpans"'
_TORN_LAST_LINE = "the last line is torn"
_TOO_LONG = "it is too long"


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
        self._warn(*search.warnings, *errors)

    def read(self, path: Path, add_spans: AddSpans) -> int:
        """Read one file and return how many spans it has. Raise `BadInput` if it is unreadable or in another format."""
        parser = _FileParser(path)
        try:
            with opening.open_trace_file(path) as file:
                container = other_formats.describe_container(file.head)
                if container:
                    raise BadInput(f"{path} {container}")

                for number, line in enumerate(file.lines(self.advance), 1):
                    parser.parse_line(number, line, add_spans)
                parser.raise_if_unusable(file.head)
        except opening.GZIP_ERRORS:
            self.skipped.lines += 1
            self._warn(f"{path}: the gzip data is cut short or damaged, so the rest was skipped.")
        except OSError as error:
            raise BadInput(cannot_read(path, error)) from None

        self.skipped.lines += parser.skipped_lines
        self._warn(*parser.warnings())
        return parser.span_count

    def _warn(self, *warnings: str) -> None:
        for warning in warnings:
            self.warnings.append(wording.printable(warning))


class _FileParser:
    """A parser for the lines of one file, which counts the spans that it reads and the problems that it meets."""

    def __init__(self, path: Path) -> None:
        self.span_count = 0
        self.skipped_lines = 0
        self._path = path
        self._is_otlp = False
        self._line_count_by_problem: Counter[str] = Counter()
        self._first_line_by_problem: dict[str, int] = {}

    def parse_line(self, number: int, line: bytes | None, add_spans: AddSpans) -> None:
        """Pass a line's spans to `add_spans`. `line` is None if it was too long to read."""
        if line is None:
            self._note_problems(number, [_TOO_LONG])
            return

        problems: list[str] = []
        clean = otlp.decode(line)
        requests = [clean] if clean else salvage.export_requests(line, problems)
        for request in requests:
            self._is_otlp = True
            self.span_count += add_spans(request, problems)

        if problems:
            if _begins_as_otlp(line):
                self._is_otlp = True
            if not line.endswith(b"\n"):
                problems = [_TORN_LAST_LINE if problem == salvage.TORN else problem for problem in problems]
            self._note_problems(number, problems)

    def raise_if_unusable(self, head: bytes) -> None:
        """Raise `BadInput` if lines were skipped and no span could be read, unless the file is only torn."""
        if self.span_count or not self.skipped_lines:
            return

        if _TOO_LONG in self._first_line_by_problem:
            raise BadInput(self._describe(_TOO_LONG))

        if not self._is_otlp:
            first_bad_line = min(self._first_line_by_problem.values())
            message = f"{self._path} {other_formats.describe_unreadable(head, first_bad_line)}"
            if other_formats.is_unrelated_json(head):
                raise _UnrelatedJson(message)
            raise BadInput(message)

        for problem, number in self._first_line_by_problem.items():
            if problem not in (salvage.TORN, salvage.NULS, _TORN_LAST_LINE):
                raise BadInput(f"{self._path}, line {number}, is not valid OTLP JSON: {problem}.")

    def warnings(self) -> Iterator[str]:
        """Yield one warning for each kind of problem in the file."""
        for problem, line_count in self._line_count_by_problem.items():
            warning = self._describe(problem)
            if line_count > 1:
                warning += f" The same goes for {wording.count(line_count - 1, 'later line')}."
            yield warning

    def _note_problems(self, number: int, problems: Sequence[str]) -> None:
        self.skipped_lines += 1
        for problem in dict.fromkeys(problems):
            self._line_count_by_problem[problem] += 1
            self._first_line_by_problem.setdefault(problem, number)

    def _describe(self, problem: str) -> str:
        number = self._first_line_by_problem[problem]
        if problem == _TORN_LAST_LINE:
            return f"{self._path}: the last line ({number}) is torn, and was skipped."
        if problem == salvage.TORN:
            return f"{self._path}: line {number} is torn or not OTLP JSON, and was skipped."
        if problem == _TOO_LONG:
            limit_mib = opening.MAX_LINE // 2**20
            advice = "Export smaller batches, one to a line."
            return f"{self._path}, line {number}, is longer than the limit of {limit_mib} MiB. {advice}"
        return f"{self._path}: part of line {number} was skipped: {problem}."


def _begins_as_otlp(line: bytes) -> bool:
    """Return whether a line starts like an export request, even if it is torn within its first key."""
    if _START_OF_LINE.startswith(line):
        return True
    return re.match(rb'\x00*\{"resource[SMLP]', line) is not None
