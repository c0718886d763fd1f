"""Makes the receipt, the report by group, and the report on one trace."""

import sys
from collections.abc import Iterator

from .. import csv_report, json_report
from ..content import NONE_CAPTURED, has_content
from ..grouping import TIME_KEYS
from ..html.markup import Markup
from ..html.trace import render_trace
from ..reader import Detail, TraceReader
from ..receipt import (
    BY_MODEL,
    TREE_ROWS,
    show_content,
    show_groups,
    show_receipt,
)
from ..span import Span
from ..summary import Summary
from ..tree_rows import CallTree
from .base import Options, View

# The number of rows in each kind of table, unless `--rows` is given.
GROUP_ROWS = 20
TURN_ROWS = 5
_TIME_ROWS = 62
_TRACE_ROWS = 1000


class SpendView(View):
    """The receipt, the spend by group, or one trace."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._grouping = options.by or BY_MODEL
        self._has_csv_row_per_call = options.format == "csv" and "call" in self._grouping.names
        self._roots: list[Span] = []  # only of one trace

        default_rows = _TIME_ROWS if self._grouping.names[0] in TIME_KEYS else GROUP_ROWS
        self._group_rows = options.rows or default_rows
        self.summary = Summary(
            BY_MODEL if self._has_csv_row_per_call else self._grouping,
            groups=self._group_rows if options.format == "text" else None,
            turns=options.rows or TURN_ROWS,
            all_trouble=options.format == "json",
        )

        self._tree: CallTree | None = None
        if options.format == "text" and options.by is None:
            if options.is_one_trace:
                self._tree = CallTree(options.rows or _TRACE_ROWS, is_one_trace=True)
            elif not options.has_page:
                self._tree = CallTree(options.rows or TREE_ROWS)

    def needed_detail(self) -> Detail:
        if self._tree is not None or self._options.is_one_trace:
            return "all"
        return "tools" if self._has_csv_row_per_call else "turns"

    def page_section(self) -> Markup | None:
        if not self._roots:
            return None
        return render_trace(self._roots, with_content=self._options.with_content)

    def notes_for_stderr(self) -> list[str]:
        if self._options.format == "json" and self._options.with_content and not has_content(self._roots):
            return [NONE_CAPTURED]
        return super().notes_for_stderr()

    def write(self, reader: TraceReader) -> None:
        options = self._options
        if options.format == "json":
            roots = self._roots if options.is_one_trace else None
            json_report.write(sys.stdout, reader, self.summary, roots, with_content=options.with_content)
        elif options.format == "csv":
            if not self._has_csv_row_per_call:
                csv_report.write_groups(sys.stdout.buffer, self.summary.groups, whole=self.summary.whole)
        else:
            self._show()

    def _show(self) -> None:
        if self._tree is not None:
            show_receipt(self._printer, self.summary, self._tree)
        else:
            show_groups(self._printer, self.summary, self._group_rows)
        if self._options.with_content:
            show_content(self._printer, self._roots)

    def _consume(self, roots: Iterator[Span], reader: TraceReader) -> None:
        if self._has_csv_row_per_call:
            csv_report.write_calls(sys.stdout.buffer, self._grouping, roots, whole=not reader.files.skipped)
            return

        for root in roots:
            if self._tree is not None:
                self._tree.add(root)
            if self._options.is_one_trace:
                self._roots.append(root)
