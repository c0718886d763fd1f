"""The result of a reconciliation, for people and for scripts."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

from .._core.facts import PICO, Endpoint, Usage
from .._core.prices import Prices
from .._report import period, wording
from .._report.layout import Page, money
from .._report.period import Period
from .._report.spend import add_up
from .comparison import Figure, Row
from .statement import Statement

VERSION = 1
_WORDS = {"input_tokens": "input", "output_tokens": "output", "cache_read_tokens": "cached input", "cost_usd": "cost"}


class Result(NamedTuple):
    """One statement beside the traces."""

    statement: Statement
    period: Period
    rows: Sequence[Row]


def agree(results: Sequence[Result]) -> bool:
    return all(row.agrees for result in results for row in result.rows)


def show(page: Page, results: Sequence[Result], tolerance: float, notes: Sequence[str], prices: Prices) -> None:
    rows = [row for result in results for row in result.rows]
    differing = sum(not row.agrees for row in rows)
    verdict = f"differ from the bill in {differing:,} of" if differing else "agree with the bill in"
    headline = f"spanledger: the traces {verdict} {wording.count(len(rows), 'row')} (tolerance {tolerance * 100:g}%)"
    page.say(headline, "bold red" if differing else "bold green")
    for statement, common, compared in results:
        is_cost = statement.measure == "cost"
        heads = ["day", "model", "billed", "traced", "gap", "explained", *["traced cost"] * (not is_cost)]
        lines = [
            ([str(row.day), row.model, *_cells([row], is_cost)], not row.agrees, [*_details(row, statement, prices)])
            for row in compared
        ]
        if len(compared) > 1:
            lines.append((["Total", "", *_cells(compared, is_cost)], False, []))
        page.grid(f"{statement.title} in {'dollars' if is_cost else 'tokens'}, {common} UTC", heads, lines, labels=2)
    page.notes(notes)


def _cells(rows: Sequence[Row], is_cost: bool) -> list[str]:
    parts = [figure for row in rows for name, figure in row.figures.items() if name != "cache_read_tokens"]
    billed, traced, explained = (sum(figure[field] for figure in parts) for field in range(3))
    cells = [_amount(billed, is_cost), _amount(traced, is_cost), _signed(billed - traced, is_cost)]
    cells.append(_signed(explained, is_cost) if explained else "")
    return cells if is_cost else [*cells, money(add_up(row.traced for row in rows), 4)]


def _details(row: Row, statement: Statement, prices: Prices) -> Iterator[str]:
    is_cost = statement.measure == "cost"
    for name, figure in row.figures.items():
        if not figure.agrees:
            share = f" ({abs(figure.gap / figure.billed):.1%})" if figure.billed else ""
            way = "billed but not traced" if figure.gap > 0 else "traced but not billed"
            yield f"{_WORDS[name]}: {_amount(abs(figure.gap), is_cost)} {way}{share}"
    if not (row.agrees or is_cost) and (worth := _worth(row, statement, prices)):
        yield f"the gap is about {_signed(worth, True)} at standard rates"
    if (doubts := wording.doubts(row.traced)) and any(figure.explained for figure in row.figures.values()):
        yield f"explained by these calls: {doubts}"


def _worth(row: Row, statement: Statement, prices: Prices) -> int:
    def cost(side: str) -> int:
        given, written, cached = (getattr(row.figures.get(name), side, 0) for name in [*_WORDS][:3])
        return prices.price(Usage(given, written, cached), Endpoint(statement.provider), row.model).cost or 0

    return cost("billed") - cost("traced")


def _amount(value: int, is_cost: bool) -> str:
    return f"{'-' * (value < 0)}${abs(value) / PICO:,.4f}" if is_cost else f"{value:,}"


def _signed(value: int, is_cost: bool) -> str:
    text = _amount(abs(value), is_cost)
    return text if not text.strip("$0.") else "+-"[value < 0] + text


def write_json(out: TextIO, results: Sequence[Result], tolerance: float, notes: Sequence[str]) -> None:
    """Adding a key keeps the version; changing or removing one raises it."""
    exports = [
        {"provider": statement.provider, "measure": statement.measure, **_times(common), "rows": [*map(_row, rows)]}
        for statement, common, rows in results
    ]
    document = {
        "version": VERSION,
        "agrees": agree(results),
        "tolerance": tolerance,
        "exports": exports,
        "notes": notes,
    }
    print(json.dumps(document), file=out)


def _times(of: Period) -> dict[str, str]:
    return {"start": period.timestamp_of(of.start), "end": period.timestamp_of(of.end)}


def _row(row: Row) -> dict[str, object]:
    figures = {name: _figure(figure, name == "cost_usd") for name, figure in row.figures.items()}
    flags = ("estimated_calls", "uncertain_calls", "unpriced_calls", "unmetered_calls", "unknown_usage_calls")
    about = {"day": period.day_of(row.day.start), **_times(row.day), "model": row.model, "agrees": row.agrees}
    return (
        about | figures | {"traced_cost_usd": row.traced.cost_usd} | {name: getattr(row.traced, name) for name in flags}
    )


def _figure(figure: Figure, is_cost: bool) -> dict[str, object]:
    amounts = {name: getattr(figure, name) for name in ("billed", "traced", "gap", "explained")}
    return {name: amount / PICO if is_cost else amount for name, amount in amounts.items()} | {"agrees": figure.agrees}
