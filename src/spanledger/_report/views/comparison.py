"""Runs a comparison as a kind of report, and words the notes that its reader needs."""

import sys
import time
from collections.abc import Iterator, Sequence

from ..._core.prices import Prices
from .. import csv_report, json_report, period, wording
from ..compare import search
from ..compare.comparison import TOOL_RESULT, Breakdown, Comparison
from ..compare.result import ComparisonResult
from ..compare.text import show_comparison
from ..html.changes import render_changes
from ..html.markup import Markup
from ..period import Period
from ..reader import Detail, TraceReader
from ..receipt import BY_MODEL, footnotes
from ..span import Span
from ..summary import Summary
from .base import Options, View

_ROWS = 10
_MAX_KEYS_NAMED = 8
_MAX_UNCOVERED_SHARE = 0.1  # of a period, before the first span or after the last


class ComparisonView(View):
    """The report of `--compare`. `attributes` are those whose values the reader keeps."""

    _result: ComparisonResult

    def __init__(self, options: Options, periods: Sequence[Period], attributes: Sequence[str], prices: Prices) -> None:
        super().__init__(options)
        self.summary = Summary(BY_MODEL, groups=None, turns=0)
        self._periods = periods
        self._attributes = attributes
        self._prices = prices
        self._rows = options.rows or _ROWS
        self._sums_tool_results = options.by is None or list(options.by.names) == [TOOL_RESULT]

    def needed_detail(self) -> Detail:
        return "tools" if self._sums_tool_results else "turns"

    def page_section(self) -> Markup:
        return render_changes(self._result, self._rows)

    def notes_for_stderr(self) -> list[str]:
        notes = super().notes_for_stderr()
        if self._options.format == "csv":
            notes += self._result.notes
        return notes

    def write(self, reader: TraceReader) -> None:
        if self._options.format == "json":
            json_report.write_comparison(sys.stdout, reader, self.summary, self._result)
        elif self._options.format == "csv":
            csv_report.write_comparison(sys.stdout.buffer, self._result)
        else:
            show_comparison(self._printer, self._result, self._rows, list(footnotes(self.summary)))

    def _consume(self, roots: Iterator[Span], reader: TraceReader) -> None:
        by = self._options.by
        unsearched: list[str] = []
        if by is None:
            app_keys, unsearched = search.app_keys_to_search(reader.key_names)
            groupings = search.groupings_to_search(app_keys, self._attributes)
        elif self._sums_tool_results:
            groupings = []
        else:
            groupings = [by]

        comparison = Comparison(self._periods, groupings, self._prices, searches=self._sums_tool_results)
        for root in roots:
            comparison.add(root)

        total = comparison.total()
        breakdowns = list(comparison.breakdowns())
        if by is None:
            breakdowns = search.best_breakdowns(total, breakdowns)
        unsearched += [str(grouping) for grouping in comparison.given_up]

        before, after = self._periods
        traced = Period(reader.first_start, reader.last_end + 1)
        whole = self.summary.whole and before.overlaps(traced) and after.overlaps(traced)
        notes = [*_notes_on_periods(before, after, traced), *_notes_on_search(breakdowns, unsearched)]
        if not (whole and total.exact):
            notes.append("A change with ~ is not exact, and one with ? is unknown. Neither includes unpriced calls.")
        self._result = ComparisonResult(before, after, total, breakdowns, whole, notes)


def _notes_on_periods(before: Period, after: Period, traced: Period) -> Iterator[str]:
    """Yield a note for each way in which the periods are unlike. `traced` is the time that the files' spans cover."""
    now = time.time_ns()
    for each in (before, after):
        slack = _MAX_UNCOVERED_SHARE * each.length
        if not each.overlaps(traced):
            yield f"The files have no span of {each}, so its spend may not have been $0."
        elif each.contains(now):
            yield f"{each} is not over yet."
        elif traced.start > each.start + slack:
            yield f"The files begin only at {period.minute_of(traced.start)} {period.zone_name()}, in {each}."
        elif traced.end < each.end - slack:
            yield f"The files end at {period.minute_of(traced.end)} {period.zone_name()}, before {each} does."

    if before.length != after.length:
        lengths = " and ".join(f"{each.length / period.DAY:,.3g}" for each in (before, after))
        yield f"The periods have {lengths} days, which alone changes the volume."


def _notes_on_search(breakdowns: Sequence[Breakdown], unsearched: Sequence[str]) -> Iterator[str]:
    if len(breakdowns) > 1:
        yield "Each table divides the same change by another key. The first explains most."
    if any(TOOL_RESULT in breakdown.names for breakdown in breakdowns):
        yield f"{TOOL_RESULT} is the cost of a tool's results in later prompts, estimated from how the prompts grew."
    if unsearched:
        keys = wording.listed(*unsearched[:_MAX_KEYS_NAMED])
        yield f"There were too many keys or values to search them all. Try --by for: {keys}."
