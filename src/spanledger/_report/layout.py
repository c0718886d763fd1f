"""Lays text and tables out on a console. All output for people passes through here, so that it is always escaped.

A label may be cut to fit its column, but a figure never is.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console
from rich.text import Text

from .cells import COLUMN_GAP, column_widths, figure_cells, fit, grid_line, right_aligned
from .money import decimals_for
from .spend import NO_SPEND, Spend
from .wording import printable, printable_lines, shortened

_ASCII_GUIDES = str.maketrans("├└│─", "|`|-")
_OUTCOME_STYLES = {"completed": "green", "failed": "bold red", "incomplete": "bold red", "exhausted": "bold red"}
_FIGURE_HEADINGS = ("tokens in", "out", "cost ")  # A cost ends in a space or in a `+`.
_TIME_HEADINGS = ("start", "took")

# These are in characters.
_MIN_PAGE_WIDTH = 60
_MAX_PAGE_WIDTH = 120
_MAX_TEXT_LENGTH = 400
_MAX_MESSAGE_LENGTH = 4000
_MAX_OUTCOME_LENGTH = 20
_MIN_LABEL_ROOM = 24
_MAX_GAUGE_LABEL_WIDTH = 36
_BAR_WIDTH = 20

_MAX_GAUGE_SHARE = 9.99  # A gauge's percentage has three digits.


@dataclass
class TableRow:
    """One row of a table of spend. Its parts are printed in the order guide, label, figures, outcome, detail, note."""

    label: str
    spend: Spend = NO_SPEND
    outcome: str = ""
    note: str = ""  # It is highlighted, as a cause for concern.
    guide: str = ""  # the tree's lines before the label
    guide_below: str = ""  # the tree's lines before a note that needs a line of its own
    style: str = ""
    detail: str = ""  # Unlike the note, it is not highlighted.
    text_only: bool = False  # The row has no figures, so the rest of it directly follows its label.
    times: tuple[str, ...] = ()  # the cells under `_TIME_HEADINGS`, which all rows of the tables have or none has
    facts: list[str] = field(default_factory=list)  # Each that is not empty gets a line below the row.

    def figures(self, decimals: int) -> tuple[str, ...]:
        return *self.times, *figure_cells(self.spend, decimals)


@dataclass
class Table:
    """A table of spend: a title, and the rows under it."""

    title: str
    rows: list[TableRow]


class GridRow(NamedTuple):
    """One row of a grid, which is a table with any columns."""

    cells: Sequence[str]
    differs: bool = False  # The row is flagged with the word "differs".
    notes: Sequence[str] = ()  # Each gets a line below the row.


@dataclass
class Gauge:
    """A line with a bar that shows how much of a limit has been used."""

    label: str
    share: float  # the part of the bar that is full; above 1 if the limit has been passed
    figures: str
    note: str
    style: str


class Terminal(Console):
    """A console that falls silent if its pipe is closed.

    Rich would exit with status 1, but `spanledger run` must exit with the app's own status.
    """

    def on_broken_pipe(self) -> None:
        self.quiet = True


class ConsolePrinter:
    """A printer of text and tables on a console, at a width that reads well."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._width = min(max(console.width, _MIN_PAGE_WIDTH), _MAX_PAGE_WIDTH)

    def say(self, text: str, style: str = "") -> None:
        """Print a text, wrapped to the page's width."""
        styled = Text(self._escape(text), style)
        for line in styled.wrap(self._console, self._width):
            self._print(line)

    def say_unbroken(self, text: str, style: str = "") -> None:
        """Print a text on one line, so that a path or a command in it can be copied."""
        self._print(Text(self._escape(text, _MAX_MESSAGE_LENGTH), style))

    def complain(self, messages: Iterable[str], style: str = "") -> None:
        """Print each message on one line, after the program's name."""
        for message in messages:
            self.say_unbroken(f"spanledger: {message}", style)

    def notes(self, lines: Sequence[str], style: str = "") -> None:
        """Print a paragraph of footnotes, if there are any."""
        if lines:
            self._print_blank_line()
        for line in lines:
            self.say(line, style)

    def tables(self, tables: Sequence[Table]) -> None:
        """Print tables of spend, with the same column widths for all of them."""
        rows = [row for table in tables for row in table.rows]
        decimals = decimals_for(row.spend for row in rows)

        headings: tuple[str, ...] = _FIGURE_HEADINGS
        if rows[0].times:
            headings = (*_TIME_HEADINGS, *headings)
        cells_by_row = [row.figures(decimals) for row in rows]
        figure_widths = [width + len(COLUMN_GAP) for width in column_widths([headings, *cells_by_row])]
        outcome_width = 1 + max(cell_len(self._outcome(row)) for row in rows)  # A space goes before the outcome.

        room_for_labels = max(self._width - sum(figure_widths) - outcome_width, _MIN_LABEL_ROOM)
        longest_label = max(len(row.guide) + cell_len(self._escape(row.label)) for row in rows)
        longest_title = max(len(table.title) for table in tables)
        label_width = min(room_for_labels, max(longest_label, longest_title))

        for table in tables:
            title = fit(self._escape(table.title), label_width)
            self._print_blank_line()
            self._print(Text(title + right_aligned(headings, figure_widths), "dim"))
            for row in table.rows:
                figures = right_aligned(row.figures(decimals), figure_widths)
                self._print_table_row(row, label_width, figures)
                for fact in filter(None, row.facts):
                    self._print_below(row, Text(self._escape(fact)))

    def quote(self, label: str, text: str) -> None:
        """Print all of an untrusted text under a label. Each line has a bar before it, so none can pass for ours."""
        self._print(Text(f"  {self._escape(label)}", "dim"))
        if not text:
            return

        bar = self._guide("  │ ")
        for line in printable_lines(text):
            pieces = [self._encodable(line)]
            if line and self._console.is_terminal:  # A terminal would wrap a long line without the bar.
                pieces = chop_cells(pieces[0], self._width - len(bar))
            for piece in pieces:
                self._print(Text.assemble((bar, "dim"), piece))

    def grid(self, title: str, headings: Sequence[str], rows: Sequence[GridRow], *, text_columns: int) -> None:
        """Print a grid in which no cell is cut. The first `text_columns` columns are text, and the others figures."""
        heading_cells = self._escape_all(headings)
        cells_by_row = [self._escape_all(row.cells) for row in rows]
        widths = column_widths([heading_cells, *cells_by_row])

        self._print_blank_line()
        self.say(title, "bold")
        self._print(Text(grid_line(heading_cells, widths, text_columns), "dim"))
        for row, cells in zip(rows, cells_by_row, strict=True):
            line = Text(grid_line(cells, widths, text_columns))
            if row.differs:
                line.append("  differs", "bold red")
            self._print(line)
            for note in row.notes:
                self.say_unbroken(f"  {note}", "yellow")

    def gauges(self, title: str, rows: Sequence[Gauge], *, apart: bool) -> None:
        """Print gauges under a title, after a blank line if `apart` is true.

        A long label gets a line of its own. It is never cut, as the user may need to type it in the next command.
        """
        if apart:
            self._print_blank_line()
        self.say_unbroken(title, "bold")

        labels = self._escape_all(row.label for row in rows)
        label_width = min(max(map(cell_len, labels)), _MAX_GAUGE_LABEL_WIDTH)
        figures_width = max(len(row.figures) for row in rows)
        full_mark, empty_mark = "#." if self._console.options.ascii_only else "█░"

        for row, label in zip(rows, labels, strict=True):
            if cell_len(label) > label_width:
                self._print(Text(f"  {label}"))
                label = ""

            full_cells = int(min(row.share, 1) * _BAR_WIDTH)
            percent = int(min(row.share, _MAX_GAUGE_SHARE) * 100 + 1e-9)  # In floats, 0.29 * 100 is just below 29.
            line = Text.assemble(
                f"  {set_cell_size(label, label_width)}  ",
                (full_mark * full_cells, row.style),
                (empty_mark * (_BAR_WIDTH - full_cells), "dim"),
                f" {percent:3}%  {row.figures:{figures_width}}  ",
                (row.note, row.style),
            )
            self._print(line)

    def _print_table_row(self, row: TableRow, label_width: int, figures: str) -> None:
        label = self._escape(row.label)
        if not row.guide and cell_len(label) > label_width:
            # Outside the tree, a cut name could pass for another, so it gets a line of its own.
            self._print(Text(label, row.style))
            label = ""

        line = Text.assemble((self._guide(row.guide), "dim"))
        if row.text_only:
            line.append(label, row.style)
        else:
            line.append(fit(label, label_width - len(row.guide)) + figures, row.style)

        outcome = self._outcome(row)
        if outcome:
            line.append(f" {outcome}", _OUTCOME_STYLES.get(outcome, "yellow"))

        remark_parts = [Text(self._escape(row.detail)), Text(self._escape(row.note), "yellow")]
        remark = Text(", ").join(part for part in remark_parts if part)
        if not remark:
            self._print(line)
            return

        separator = ": " if outcome else " "
        line_with_remark = Text.assemble(line, separator, remark)
        if line_with_remark.cell_len <= self._width:
            self._print(line_with_remark)
            return

        self._print(line)
        self._print_below(row, remark)

    def _print_below(self, row: TableRow, remark: Text) -> None:
        indent = self._guide(row.guide_below) + "  "
        for remark_line in remark.wrap(self._console, self._width - len(indent)):
            self._print(Text.assemble((indent, "dim"), remark_line))

    def _outcome(self, row: TableRow) -> str:
        return self._escape(row.outcome[:_MAX_OUTCOME_LENGTH])

    def _guide(self, guide: str) -> str:
        """Return a tree's lines in characters that the console can show."""
        if self._console.options.ascii_only:
            return guide.translate(_ASCII_GUIDES)
        return guide

    def _escape(self, text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
        """Shorten an untrusted text, and spell out its control characters and those that the console cannot encode."""
        return self._encodable(printable(shortened(text, max_length)))

    def _encodable(self, text: str) -> str:
        encoding = self._console.encoding
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def _escape_all(self, texts: Iterable[str]) -> list[str]:
        return [self._escape(text) for text in texts]

    def _print_blank_line(self) -> None:
        self._print(Text())

    def _print(self, line: Text) -> None:
        line.rstrip()
        self._console.print(line, soft_wrap=True)
