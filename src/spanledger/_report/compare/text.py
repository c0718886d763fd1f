"""Prints a comparison for people."""

from collections.abc import Sequence

from ..layout import ConsolePrinter, GridRow
from .comparison import Breakdown, Change
from .result import PART_MEANINGS, ComparisonResult, describe_inexact_calls, describe_turns

_FIGURE_HEADINGS = ("turns", "before", "after", "change", *PART_MEANINGS)


def show_comparison(printer: ConsolePrinter, result: ComparisonResult, rows: int, footnotes: Sequence[str]) -> None:
    """Print the whole change with its parts, and then the largest changes of each breakdown."""
    printer.say_unbroken(f"spanledger: {result.headline()}", "bold")

    _, *parts = result.format_amounts(result.total)
    width = max(map(len, parts))
    for amount, (name, meaning) in zip(parts, PART_MEANINGS.items(), strict=True):
        line = f"  {amount:>{width}} from {name}: {meaning}"
        if name == "volume" and describe_turns(result.total):
            line += f" ({describe_turns(result.total)})"
        printer.say_unbroken(line)

    for breakdown, changes in result.shown(rows):
        if not changes:
            continue
        grid_rows = [_row(result, breakdown, change) for change in changes]
        printer.grid(breakdown.title, ["", *_FIGURE_HEADINGS], grid_rows, text_columns=1)
        rest = result.describe_rest(breakdown, len(changes))
        if rest:
            printer.say(rest, "dim")

    printer.notes([*result.notes, *footnotes])


def _row(result: ComparisonResult, breakdown: Breakdown, change: Change) -> GridRow:
    label = change.label
    if change.status:
        label += f" ({change.status})"

    cells = [
        label,
        describe_turns(change),
        result.format_cost(change.before.spend),
        result.format_cost(change.after.spend),
        *result.format_amounts(change, breakdown),
    ]
    note = describe_inexact_calls(change)
    return GridRow(cells, notes=[note] if note else [])
