"""Shows the result of a reconciliation, as tables for people or as JSON for scripts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO

from .._core.facts import PICO, Endpoint, Usage
from .._core.prices import Prices
from .._report import period, wording
from .._report.layout import ConsolePrinter, GridRow
from .._report.money import USUAL_DECIMALS, format_cost
from .._report.period import Period
from .._report.spend import add_up
from .._support.text import counted
from .comparison import ComparedFigure, ComparedRow
from .statement import BillingStatement

VERSION = 1
"""The version of the JSON format. Adding a key keeps it; changing or removing a key raises it."""

_FIGURE_LABELS = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cache_read_tokens": "cached input",
    "cost_usd": "cost",
}


class ComparisonResult(NamedTuple):
    """The outcome of comparing one statement with the traces."""

    statement: BillingStatement
    period: Period  # the time that both sides cover
    rows: Sequence[ComparedRow]


def agree(results: Sequence[ComparisonResult]) -> bool:
    """Return whether the traces agree with the bill in every row."""
    return all(row.agrees for row in _all_rows(results))


def _all_rows(results: Sequence[ComparisonResult]) -> list[ComparedRow]:
    return [row for result in results for row in result.rows]


def show(
    printer: ConsolePrinter, results: Sequence[ComparisonResult], tolerance: float, notes: Sequence[str], prices: Prices
) -> None:
    """Print the verdict, a table for each result, and the notes. `prices` serves to put a price on a gap in tokens."""
    rows = _all_rows(results)
    differing_count = sum(not row.agrees for row in rows)
    scope = f"{counted(len(rows), 'row')} (tolerance {tolerance * 100:g}%)"
    if differing_count:
        printer.say(f"spanledger: the traces differ from the bill in {differing_count:,} of {scope}", "bold red")
    else:
        printer.say(f"spanledger: the traces agree with the bill in {scope}", "bold green")

    for result in results:
        _show_table(printer, result, prices)
    printer.notes(notes)


def _show_table(printer: ConsolePrinter, result: ComparisonResult, prices: Prices) -> None:
    statement = result.statement
    is_cost = statement.measure == "cost"
    headings = ["day", "model", "billed", "traced", "gap", "explained"]
    if not is_cost:
        headings.append("traced cost")

    grid_rows = []
    for row in result.rows:
        cells = [str(row.day), row.model, *_figure_cells([row], is_cost=is_cost)]
        notes = list(_explain_row(row, statement, prices))
        grid_rows.append(GridRow(cells, differs=not row.agrees, notes=notes))
    if len(result.rows) > 1:
        grid_rows.append(GridRow(["Total", "", *_figure_cells(result.rows, is_cost=is_cost)]))

    unit = "dollars" if is_cost else "tokens"
    printer.grid(f"{statement.title} in {unit}, {result.period} UTC", headings, grid_rows, text_columns=2)


def _figure_cells(rows: Sequence[ComparedRow], *, is_cost: bool) -> list[str]:
    """Return the cells, from "billed" on, for the sum of some rows."""
    billed = 0
    traced = 0
    explained = 0
    for row in rows:
        for name, figure in row.figures.items():
            if name != "cache_read_tokens":  # The input already includes these.
                billed += figure.billed
                traced += figure.traced
                explained += figure.explained

    cells = [
        _format_amount(billed, is_cost=is_cost),
        _format_amount(traced, is_cost=is_cost),
        _format_difference(billed - traced, is_cost=is_cost),
        _format_difference(explained, is_cost=is_cost) if explained else "",
    ]
    if not is_cost:
        traced_spend = add_up(row.traced for row in rows)
        cells.append(format_cost(traced_spend, USUAL_DECIMALS))
    return cells


def _explain_row(row: ComparedRow, statement: BillingStatement, prices: Prices) -> Iterator[str]:
    """Yield the lines below a row: which figures differ, what the gap is worth, and which calls explain it."""
    is_cost = statement.measure == "cost"
    for name, figure in row.figures.items():
        if figure.agrees:
            continue
        gap = _format_amount(abs(figure.gap), is_cost=is_cost)
        direction = "billed but not traced" if figure.gap > 0 else "traced but not billed"
        line = f"{_FIGURE_LABELS[name]}: {gap} {direction}"
        if figure.billed:
            line += f" ({abs(figure.gap / figure.billed):.1%})"
        yield line

    if not row.agrees and not is_cost:
        gap_cost = _price_of_gap(row, statement, prices)
        if gap_cost:
            yield f"the gap is about {_format_difference(gap_cost, is_cost=True)} at standard rates"

    inexact_calls = wording.inexact_calls(row.traced)
    if inexact_calls and any(figure.explained for figure in row.figures.values()):
        yield f"explained by these calls: {inexact_calls}"


def _price_of_gap(row: ComparedRow, statement: BillingStatement, prices: Prices) -> int:
    """Return what a row's billed tokens cost beyond its traced tokens, at standard rates."""

    def price(tokens: Mapping[str, int]) -> int:
        usage = Usage(
            input=tokens["input_tokens"],
            output=tokens["output_tokens"],
            cache_read=tokens.get("cache_read_tokens", 0),
        )
        return prices.price(usage, Endpoint(statement.provider), row.model).cost or 0

    billed = {name: figure.billed for name, figure in row.figures.items()}
    traced = {name: figure.traced for name, figure in row.figures.items()}
    return price(billed) - price(traced)


def _format_amount(value: int, *, is_cost: bool) -> str:
    if not is_cost:
        return f"{value:,}"
    sign = "-" if value < 0 else ""
    return f"{sign}${abs(value) / PICO:,.{USUAL_DECIMALS}f}"


def _format_difference(value: int, *, is_cost: bool) -> str:
    """Format an amount with its sign, unless it shows as zero."""
    text = _format_amount(abs(value), is_cost=is_cost)
    shows_as_zero = not text.strip("$0.")
    if shows_as_zero:
        return text
    sign = "-" if value < 0 else "+"
    return sign + text


def write_json(
    out: TextIO,
    results: Sequence[ComparisonResult],
    tolerance: float,
    notes: Sequence[str],
    trace_input: Mapping[str, object],
) -> None:
    """Write the comparison as one JSON object. `trace_input` says what the trace files held and lacked."""
    document = {
        "version": VERSION,
        "agrees": agree(results),
        "tolerance": tolerance,
        "exports": [_result_json(result) for result in results],
        "notes": notes,
        "input": trace_input,
    }
    print(json.dumps(document), file=out)


def _result_json(result: ComparisonResult) -> dict[str, object]:
    return {
        "provider": result.statement.provider,
        "measure": result.statement.measure,
        "start": period.timestamp_of(result.period.start),
        "end": period.timestamp_of(result.period.end),
        "rows": [_row_json(row) for row in result.rows],
    }


def _row_json(row: ComparedRow) -> dict[str, object]:
    figures = {name: _figure_json(figure, is_cost=name == "cost_usd") for name, figure in row.figures.items()}
    return {
        "day": period.day_of(row.day.start),
        "start": period.timestamp_of(row.day.start),
        "end": period.timestamp_of(row.day.end),
        "model": row.model,
        "agrees": row.agrees,
        **figures,
        "traced_cost_usd": row.traced.cost_usd,
        "estimated_calls": row.traced.estimated_calls,
        "uncertain_calls": row.traced.uncertain_calls,
        "unpriced_calls": row.traced.unpriced_calls,
        "unmetered_calls": row.traced.unmetered_calls,
        "unknown_usage_calls": row.traced.unknown_usage_calls,
    }


def _figure_json(figure: ComparedFigure, *, is_cost: bool) -> dict[str, object]:
    """Return a figure's amounts, in dollars if it is a cost."""
    amounts: dict[str, float] = {
        "billed": figure.billed,
        "traced": figure.traced,
        "gap": figure.gap,
        "explained": figure.explained,
    }
    if is_cost:
        amounts = {name: picodollars / PICO for name, picodollars in amounts.items()}
    return {**amounts, "agrees": figure.agrees}
