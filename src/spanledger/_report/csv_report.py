"""Writes the report as CSV, for a spreadsheet or a data warehouse.

The writers take `whole`, which says that none of the input was lost. If some was, no row is marked as exact, as the
lost spend could belong to any row.
"""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from io import StringIO
from typing import BinaryIO

from .._core.facts import PICO
from . import period, scratch, wording
from .compare.comparison import AMOUNT_NAMES
from .compare.result import ComparisonResult
from .grouping import ATTRIBUTE_PREFIX, Grouping
from .groups import GroupTotals
from .linking import walk
from .span import Span
from .spend import EXPORTED_COUNTS, EXPORTED_FIGURES, Spend
from .turn_list import CONVERSATION, TurnList

_KEYS_OF_EVERY_CALL = ("provider", "model", "turn", "outcome", "tool")
_TURN_COLUMNS = ("time", "duration_s", "turn", "outcome", "reason", CONVERSATION)
_SIDE_COLUMNS = ("before_cost_usd", "before_turns", "before_tokens", "after_cost_usd", "after_turns", "after_tokens")
# A spreadsheet would run a formula, and would change a number with a leading zero, an exponent or over 15 digits.
_NOT_TAKEN_AS_TEXT = re.compile(r"\s*([-=+@'\uff0b\uff0d\uff1d\uff20]|(0\d+|\d{16,}|[\d.]+[eE][-+]?\d+)\s*$)")
# In many countries a spreadsheet splits lines at semicolons, so a formula can also start after one.
_FORMULA_AFTER_SEMICOLON = re.compile(r"(?<=;)(?=\s*[-=+@])")


def write_groups(out: BinaryIO, groups: GroupTotals, *, whole: bool) -> None:
    """Write a row for each group."""
    lines = [_encode_row([*groups.grouping.names, *EXPORTED_FIGURES, "turns", "cost_per_turn_usd"])]
    for group in groups.in_order():
        each = group.spend_per_turn
        cost_per_turn = None if each is None else _cost(each)
        lines.append(_encode_row(group.key, [*_figures(group.spend, whole), group.turns, cost_per_turn]))
    _write_lines(out, lines)


def write_calls(out: BinaryIO, grouping: Grouping, roots: Iterable[Span], *, whole: bool) -> None:
    """Write a row for each call, in the order of time. The rows are sorted on disk, as there may be millions."""
    extra_keys = grouping.with_names([name for name in _KEYS_OF_EVERY_CALL if name not in grouping.names])
    header = _encode_row([*grouping.names, *EXPORTED_FIGURES, "time", *extra_keys.names, "trace_id", "response_id"])
    is_ascii = header.isascii()

    with closing(scratch.TimedRows()) as rows:
        for call in _calls_below(roots):
            main_model, _ = call.charges[0]
            details = [_time(call.start), *extra_keys.key(call, main_model), call.trace_id, call.response_id]
            for key, spend in grouping.split(call):
                line = _encode_row(key, _figures(spend, whole), details)
                is_ascii = is_ascii and line.isascii()
                rows.add(call.start, line)

        _write_byte_order_mark(out, is_ascii=is_ascii)
        out.write(header)
        out.writelines(rows.in_order())


def write_turns(out: BinaryIO, turn_list: TurnList, *, whole: bool) -> None:
    """Write a row for each turn, in the order of time."""
    keys = turn_list.key_columns()
    own_columns = [*_TURN_COLUMNS, *EXPORTED_FIGURES, "trace_id", "span_id"]
    key_headings = [ATTRIBUTE_PREFIX + key if key in own_columns else key for key in keys]

    _write_byte_order_mark(out, is_ascii=turn_list.is_ascii)
    out.write(_encode_row([*_TURN_COLUMNS, *key_headings, *EXPORTED_FIGURES, "trace_id", "span_id"]))
    for turn in turn_list.turns():
        duration = None if turn.duration is None else f"{turn.duration / period.SECOND:.3f}"
        texts = [_time(turn.start), duration, turn.name, turn.outcome, turn.reason]
        texts += [turn.keys.get(key) for key in (CONVERSATION, *keys)]
        out.write(_encode_row(texts, _figures(turn.total, whole and turn.whole), [turn.trace_id, turn.span_id]))


def write_comparison(out: BinaryIO, result: ComparisonResult) -> None:
    """Write a row for each change of the first breakdown. The others are of the same spend, and would add it again."""
    breakdown = result.breakdowns[0]
    lines = [_encode_row([*breakdown.names, *AMOUNT_NAMES, *_SIDE_COLUMNS, "exact"])]
    for change in breakdown.changes:
        figures: list[object] = [_dollars(amount) for amount in change.amounts().values()]
        for tally in (change.before, change.after):
            figures += [_cost(tally.spend), tally.turns, tally.spend.tokens]
        figures.append(_boolean(result.is_exact(change, breakdown)))
        lines.append(_encode_row(change.key, figures))
    _write_lines(out, lines)


def _write_lines(out: BinaryIO, lines: Sequence[bytes]) -> None:
    _write_byte_order_mark(out, is_ascii=all(line.isascii() for line in lines))
    out.writelines(lines)


def _calls_below(roots: Iterable[Span]) -> Iterator[Span]:
    for root in roots:
        for span in walk([root]):
            if span.charges:
                yield span


def _write_byte_order_mark(out: BinaryIO, *, is_ascii: bool) -> None:
    """Write the mark that Excel needs to read UTF-8. Scripts trip over it, so a file in plain ASCII gets none."""
    if not is_ascii:
        out.write(codecs.BOM_UTF8)


def _encode_row(
    keys: Sequence[str | None], figures: Sequence[object] = (), details: Sequence[str | None] = ()
) -> bytes:
    """Return one line of CSV. The `keys` and the `details` are untrusted text, and are escaped."""
    line = StringIO()
    csv.writer(line).writerow([*map(_escape_cell, keys), *figures, *map(_escape_cell, details)])
    return line.getvalue().encode()


def _figures(spend: Spend, whole: bool) -> list[object]:
    """Return the cells for `EXPORTED_FIGURES`."""
    counts = [getattr(spend, name) for name in EXPORTED_COUNTS]
    return [_cost(spend), *counts, _boolean(spend.exact and whole)]


def _cost(spend: Spend) -> str | None:
    return None if spend.cost_usd is None else _dollars(spend.cost)


def _dollars(amount: int | None) -> str | None:
    """Write picodollars as dollars, exactly, without going through a float."""
    if amount is None:
        return None
    sign = "-" if amount < 0 else ""
    dollars, picodollars = divmod(abs(amount), PICO)
    return f"{sign}{dollars}.{picodollars:012}".rstrip("0").rstrip(".")


def _boolean(value: bool) -> str:
    return "true" if value else "false"


def _time(at: int) -> str | None:
    return period.timestamp_of(at) if at else None


def _escape_cell(value: str | None) -> str | None:
    """Put an apostrophe wherever a spreadsheet would otherwise run or change a text."""
    if value is None:
        return None

    escaped = _FORMULA_AFTER_SEMICOLON.sub("'", wording.printable(value))
    if _NOT_TAKEN_AS_TEXT.match(value):
        return "'" + escaped
    return escaped
