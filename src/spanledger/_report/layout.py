"""Lays rows out in columns. All text reaches the console through here: escaped, and with no figure ever cut."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from .._core.facts import PICO
from .spend import NOTHING, Spend
from .wording import printable

_ASCII_GUIDES = str.maketrans("├└│─", "|`|-")
_STYLES = {"completed": "green", "failed": "bold red", "incomplete": "bold red", "exhausted": "bold red"}
_LONGEST_TEXT = 400
_LONGEST_MESSAGE = 4000
_NARROWEST_LABEL = 24
_WIDEST_KEY, _BAR = 36, 20

GridRow = tuple[Sequence[str], bool, Sequence[str]]
"""Its cells, whether it differs, and lines to go below it."""


@dataclass
class Row:
    """One line of a table."""

    label: str
    spend: Spend = NOTHING
    outcome: str = ""
    note: str = ""
    guide: str = ""  # the tree's lines before the label
    guide_below: str = ""  # and before a note that needs a line of its own
    style: str = ""
    detail: str = ""  # goes before the note, and is no cause for concern
    across: bool = False  # It has no figures, so its note follows its label.


@dataclass
class Table:
    """Rows under a title."""

    title: str
    rows: list[Row]


@dataclass
class Gauge:
    """A line with a bar."""

    label: str
    share: float  # of the bar that is full, and over 1 past its end
    figures: str
    note: str
    style: str


class Terminal(Console):
    """A console that outlives its reader."""

    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, where `spanledger run` owes the app's own exit code."""
        self.quiet = True


class Page:
    """A console's text and tables, at a width that reads well."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._width = min(max(console.width, 60), 120)

    def say(self, text: str, style: str = "") -> None:
        for line in Text(self._escape(text), style).wrap(self._console, self._width):
            self._print(line)

    def notes(self, lines: Sequence[str]) -> None:
        """Prints a paragraph of footnotes, if there are any."""
        if lines:
            self._print(Text())
        for line in lines:
            self.say(line)

    def say_unbroken(self, text: str, style: str = "") -> None:
        """For a message that holds a path or a command."""
        self._print(Text(self._escape(text, _LONGEST_MESSAGE), style))

    def complain(self, messages: Iterable[str], style: str = "") -> None:
        for message in messages:
            self.say_unbroken(f"spanledger: {message}", style)

    def tables(self, tables: Sequence[Table]) -> None:
        """Prints tables on shared columns."""
        rows = [row for table in tables for row in table.rows]
        decimals = decimals_for(row.spend for row in rows)
        heads = ("tokens in", "out", "cost ")
        cells = [heads, *(_figures(row.spend, decimals) for row in rows)]
        widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
        outcomes = max(cell_len(self._outcome(row)) for row in rows)
        room = max(self._width - sum(widths) - 1 - outcomes, _NARROWEST_LABEL)
        longest = max(len(row.guide) + cell_len(self._escape(row.label)) for row in rows)
        label_width = min(room, max(longest, *(len(table.title) for table in tables)))

        def columns(figures: Sequence[str]) -> str:
            return "".join(cell.rjust(width) for cell, width in zip(figures, widths, strict=True))

        for table in tables:
            self._print(Text())
            self._print(Text(self._fit(self._escape(table.title), label_width) + columns(heads), "dim"))
            for row in table.rows:
                self._row(row, label_width, columns(_figures(row.spend, decimals)))

    def grid(self, title: str, heads: Sequence[str], rows: Sequence[GridRow], *, labels: int) -> None:
        """The first `labels` columns are text, and the others figures. No cell is cut."""
        table = [[self._escape(cell) for cell in cells] for cells in (heads, *(cells for cells, _, _ in rows))]
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]

        def line(cells: Sequence[str]) -> str:
            sized = enumerate(zip(cells, widths, strict=True))
            return "  ".join(
                set_cell_size(cell, width) if n < labels else cell.rjust(width) for n, (cell, width) in sized
            )

        self._print(Text())
        self.say(title, "bold")
        self._print(Text(line(table[0]), "dim"))
        for cells, (_, differs, notes) in zip(table[1:], rows, strict=True):
            self._print(Text.assemble(line(cells), ("  differs" * differs, "bold red")))
            for note in notes:
                self.say_unbroken(f"  {note}", "yellow")

    def gauges(self, title: str, rows: Sequence[Gauge], *, apart: bool) -> None:
        """A label is never cut, as it is what a reader types next."""
        if apart:
            self._print(Text())
        self.say_unbroken(title, "bold")
        labels = [self._escape(row.label) for row in rows]
        width = min(max(map(cell_len, labels)), _WIDEST_KEY)
        figures_width = max(len(row.figures) for row in rows)
        full, empty = "#." if self._console.options.ascii_only else "█░"
        for row, label in zip(rows, labels, strict=True):
            if cell_len(label) > width:
                self._print(Text(f"  {label}"))
                label = ""
            cells = int(min(row.share, 1) * _BAR)
            bar = (full * cells, row.style), (empty * (_BAR - cells), "dim")
            figures = f" {int(min(row.share, 9.99) * 100 + 1e-9):3}%  {row.figures:{figures_width}}  "
            self._print(Text.assemble(f"  {set_cell_size(label, width)}  ", *bar, figures, (row.note, row.style)))

    def _row(self, row: Row, label_width: int, figures: str) -> None:
        label, outcome = self._escape(row.label), self._outcome(row)
        line = Text.assemble((self._guide(row.guide), "dim"))
        if not row.guide and cell_len(label) > label_width:  # Outside the tree, a cut name could pass for another.
            self._print(Text(label, row.style))
            label = ""
        line.append(label if row.across else self._fit(label, label_width - len(row.guide)) + figures, row.style)
        if outcome:
            line.append(f" {outcome}", _STYLES.get(outcome, "yellow"))
        parts = (Text(self._escape(row.detail)), Text(self._escape(row.note), "yellow"))
        note = Text(", ").join(part for part in parts if part)
        if not note:
            self._print(line)
        elif (whole := Text.assemble(line, ": " if outcome else " ", note)).cell_len <= self._width:
            self._print(whole)
        else:
            self._print(line)
            indent = self._guide(row.guide_below) + "  "
            for part in note.wrap(self._console, self._width - len(indent)):
                self._print(Text.assemble((indent, "dim"), part))

    def _outcome(self, row: Row) -> str:
        return self._escape(row.outcome[:20])

    def _guide(self, guide: str) -> str:
        return guide.translate(_ASCII_GUIDES) if self._console.options.ascii_only else guide

    def _escape(self, text: str, longest: int = _LONGEST_TEXT) -> str:
        text = text if len(text) <= longest else text[:longest] + "..."
        return printable(text).encode(self._console.encoding, "backslashreplace").decode(self._console.encoding)

    def _fit(self, text: str, width: int) -> str:
        return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, max(width - 3, 0)) + "..."

    def _print(self, line: Text) -> None:
        line.rstrip()
        self._console.print(line, soft_wrap=True)


def decimals_for(spends: Iterable[Spend]) -> int:
    return 6 if any(0 < spend.cost < PICO // 10_000 for spend in spends) else 4


def money(spend: Spend, decimals: int) -> str:
    """`~` marks an estimate, and `+` a sum that leaves something out."""
    if spend.cost_usd is None:
        return "unpriced" if spend.unpriced_calls else "unmetered"
    figure = f"${spend.cost_usd:,.{decimals}f}"
    if 0 < spend.cost_usd < 10**-decimals:
        figure = f"<${10**-decimals:.{decimals}f}"
    return (
        "~" * bool(spend.estimated_calls)
        + figure
        + "+" * bool(spend.unpriced_calls or spend.uncertain_calls or spend.unmetered_calls)
    )


def _figures(spend: Spend, decimals: int) -> tuple[str, str, str]:
    if spend == NOTHING:
        return "", "", ""

    def tokens(reported: int, estimated: int) -> str:
        if spend.unknown_usage_calls and not reported + estimated:
            return "?"
        return f"{'~' * bool(estimated)}{reported + estimated:,}"

    cost = money(spend, decimals)
    return (
        tokens(spend.input_tokens, spend.estimated_input_tokens),
        tokens(spend.output_tokens, spend.estimated_output_tokens),
        cost if cost.endswith("+") else cost + " ",
    )
