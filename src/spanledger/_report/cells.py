"""Formats the cells of tables, and aligns them in columns."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from .money import format_cost
from .spend import NO_SPEND, Spend

COLUMN_GAP = "  "
_ELLIPSIS = "..."


def fit(text: str, width: int) -> str:
    """Pad a text to `width`, or cut it and end it with an ellipsis."""
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return set_cell_size(text, max(width - len(_ELLIPSIS), 0)) + _ELLIPSIS


def column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def right_aligned(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))


def grid_line(cells: Sequence[str], widths: Sequence[int], text_columns: int) -> str:
    aligned = []
    for column, cell in enumerate(cells):
        if column < text_columns:
            aligned.append(set_cell_size(cell, widths[column]))
        else:
            aligned.append(cell.rjust(widths[column]))
    return COLUMN_GAP.join(aligned)


def figure_cells(spend: Spend, decimals: int) -> tuple[str, str, str]:
    """Return the cells for the input tokens, the output tokens and the cost."""
    if spend == NO_SPEND:
        return "", "", ""

    has_unknown_usage = bool(spend.unknown_usage_calls)
    tokens_in = _format_tokens(spend.input_tokens, spend.estimated_input_tokens, has_unknown_usage)
    tokens_out = _format_tokens(spend.output_tokens, spend.estimated_output_tokens, has_unknown_usage)

    cost = format_cost(spend, decimals)
    if not cost.endswith("+"):
        cost += " "  # This keeps the digits in line with those of a cost that ends in `+`.
    return tokens_in, tokens_out, cost


def _format_tokens(reported: int, estimated: int, has_unknown_usage: bool) -> str:
    total = reported + estimated
    if has_unknown_usage and not total:
        return "?"
    return f"~{total:,}" if estimated else f"{total:,}"
