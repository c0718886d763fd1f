"""Makes the report of `--turns`."""

import sys
from collections.abc import Iterator
from contextlib import closing

from .. import csv_report, json_report, wording
from ..money import decimals_for, format_cost
from ..reader import TraceReader
from ..receipt import (
    BY_MODEL,
    budget_notes,
    footnotes,
    show_headline,
)
from ..span import Span
from ..summary import Summary
from ..turn_list import TurnList, show_turns
from .base import Options, View

_LISTED_TURN_ROWS = 50  # unless `--rows` is given


class TurnsView(View):
    """The list of `--turns`."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.summary = Summary(BY_MODEL, groups=None, turns=0)
        self._turn_list = TurnList(options.by)

    def write(self, reader: TraceReader) -> None:
        with closing(self._turn_list):
            if self._options.format == "json":
                json_report.write_turns(sys.stdout, reader, self.summary, self._turn_list)
            elif self._options.format == "csv":
                csv_report.write_turns(sys.stdout.buffer, self._turn_list, whole=not self.summary.skipped)
            else:
                show_headline(self._printer, self.summary)
                rows = self._options.rows or _LISTED_TURN_ROWS
                show_turns(self._printer, self._turn_list, rows=rows, id_digits=self.summary.id_digits)
                self._printer.notes([*self._unlisted_notes(), *budget_notes(self.summary), *footnotes(self.summary)])

    def notes_for_stderr(self) -> list[str]:
        notes = super().notes_for_stderr()
        if self._options.format == "csv":
            notes += self._unlisted_notes()
        return notes

    def _unlisted_notes(self) -> Iterator[str]:
        outside = self._turn_list.outside_turns
        if wording.calls(outside):
            cost = format_cost(outside, decimals_for([outside]))
            yield f"Outside any turn, and so not listed: {wording.calls(outside)}, {cost}."

    def _consume(self, roots: Iterator[Span], reader: TraceReader) -> None:
        for root in roots:
            self._turn_list.add(root)
