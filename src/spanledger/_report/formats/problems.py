"""Counts what could not be read of one file or one server's answers, and words the warnings."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..._support.text import counted
from .. import salvage
from . import json_cursor

TORN_LAST_LINE = "the last line is torn"
TOO_LARGE = "a value is too large"
TOO_DEEP = "a value is nested too deeply"
SERVER_ERROR = "the server reported an error"


class _Tally:
    """The number of lines with any problem, and for each problem its number of lines and the first of them."""

    def __init__(self) -> None:
        self.line_count = 0
        self.line_counts: Counter[str] = Counter()
        self.first_lines: dict[str, int] = {}
        self._latest_line = 0
        self._problems_of_latest_line: set[str] = set()

    def add(self, line: int, problems: Sequence[str]) -> None:
        if line != self._latest_line:
            self.line_count += 1
            self._latest_line = line
            self._problems_of_latest_line.clear()

        for problem in problems:
            if problem not in self._problems_of_latest_line:
                self._problems_of_latest_line.add(problem)
                self.line_counts[problem] += 1
                self.first_lines.setdefault(problem, line)


class InputProblems:
    """The problems of one input, whose `name` begins each warning.

    Text that is no trace counts as a loss, unless the input turns out to be console output, where an app prints too.
    """

    def __init__(self, name: str) -> None:
        self.has_traces = False  # Some of the input is in a format that we read, even if it gave no span.
        self.has_console_output = False
        self._name = name
        self._with_prints = _Tally()
        self._without_prints = _Tally()

    @property
    def skipped_lines(self) -> int:
        return self._tally.line_count

    @property
    def first_lines(self) -> dict[str, int]:
        """The first line that has each problem."""
        return self._tally.first_lines

    def note(self, line: int, problems: Sequence[str]) -> None:
        self._with_prints.add(line, problems)
        self._without_prints.add(line, problems)

    def note_unless_printed(self, line: int, problem: str) -> None:
        """Note a problem that is none if an app has printed the line."""
        self._with_prints.add(line, [problem])

    def warnings(self) -> Iterator[str]:
        """Yield one warning for each kind of problem."""
        for problem, line_count in self._tally.line_counts.items():
            warning = self.describe(problem)
            if line_count > 1:
                warning += f" The same goes for {counted(line_count - 1, 'later line')}."
            yield warning

    def describe(self, problem: str) -> str:
        line = self.first_lines[problem]
        if problem == TORN_LAST_LINE:
            return f"{self._name}: the last line ({line}) is torn, and was skipped."
        if problem == salvage.TORN:
            return f"{self._name}: line {line} is torn or not a trace, and was skipped."
        if problem == SERVER_ERROR:
            return f"{self._name}: the server's answer at line {line} reports an error, or says that it is partial."
        if problem == TOO_DEEP:
            return f"{self._name}, line {line}, has a value nested hundreds of levels deep, so the rest was skipped."
        if problem == TOO_LARGE:
            limit_mib = json_cursor.MAX_VALUE // 2**20
            return f"{self._name}, line {line}, has a span or other value longer than the limit of {limit_mib} MiB."
        return f"{self._name}: part of line {line} was skipped: {problem}."

    @property
    def _tally(self) -> _Tally:
        return self._without_prints if self.has_console_output else self._with_prints
