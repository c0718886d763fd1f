"""Writes the report as CSV, for a spreadsheet or a data warehouse.

Both writers take `whole`, which says that none of the input was lost. If some was, no row is marked as exact, as the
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
from .grouping import Grouping, GroupTotals
from .linking import walk
from .span import Span
from .spend import EXPORTED_COUNTS, EXPORTED_FIGURES, Spend

_KEYS_OF_EVERY_CALL = ("provider", "model", "turn", "outcome", "tool")
# A spreadsheet would run a formula, and would change a number with a leading zero, an exponent or over 15 digits.
_NOT_TAKEN_AS_TEXT = re.compile(r"\s*([-=+@'\uff0b\uff0d\uff1d\uff20]|(0\d+|\d{16,}|[\d.]+[eE][-+]?\d+)\s*$)")
# In many countries a spreadsheet splits lines at semicolons, so a formula can also start after one.
_FORMULA_AFTER_SEMICOLON = re.compile(r"(?<=;)(?=\s*[-=+@])")


def write_groups(out: BinaryIO, groups: GroupTotals, *, whole: bool) -> None:
    """Write a row for each group."""
    lines = [_encode_row([*groups.grouping.names, *EXPORTED_FIGURES])]
    for key, spend in groups.in_order():
        lines.append(_encode_row(key, _figures(spend, whole)))

    _write_byte_order_mark(out, is_ascii=all(line.isascii() for line in lines))
    out.writelines(lines)


def write_calls(out: BinaryIO, grouping: Grouping, roots: Iterable[Span], *, whole: bool) -> None:
    """Write a row for each call, in the order of time. The rows are sorted on disk, as there may be millions."""
    extra_keys = grouping.with_names([name for name in _KEYS_OF_EVERY_CALL if name not in grouping.names])
    header = _encode_row([*grouping.names, *EXPORTED_FIGURES, "time", *extra_keys.names, "trace_id", "response_id"])
    is_ascii = header.isascii()

    def timed_lines() -> Iterator[tuple[int, bytes]]:
        nonlocal is_ascii
        for call in _calls_below(roots):
            time = period.timestamp_of(call.start) if call.start else None
            main_model, _ = call.charges[0]
            details = [time, *extra_keys.key(call, main_model), call.trace_id, call.response_id]
            for key, spend in grouping.split(call):
                line = _encode_row(key, _figures(spend, whole), details)
                is_ascii = is_ascii and line.isascii()
                yield call.start, line

    with closing(scratch.database("CREATE TABLE calls (start INTEGER, line BLOB)")) as disk:
        disk.executemany("INSERT INTO calls VALUES (?, ?)", timed_lines())

        _write_byte_order_mark(out, is_ascii=is_ascii)
        out.write(header)
        sorted_rows = disk.execute("SELECT line FROM calls ORDER BY start, rowid")
        out.writelines(line for (line,) in sorted_rows)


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
    """Return the cells for `EXPORTED_FIGURES`. The cost is written exactly, without going through a float."""
    cost = None
    if spend.cost_usd is not None:
        dollars, picodollars = divmod(spend.cost, PICO)
        cost = f"{dollars}.{picodollars:012}".rstrip("0").rstrip(".")

    counts = [getattr(spend, name) for name in EXPORTED_COUNTS]
    exact = "true" if spend.exact and whole else "false"
    return [cost, *counts, exact]


def _escape_cell(value: str | None) -> str | None:
    """Put an apostrophe wherever a spreadsheet would otherwise run or change a text."""
    if value is None:
        return None

    escaped = _FORMULA_AFTER_SEMICOLON.sub("'", wording.printable(value))
    if _NOT_TAKEN_AS_TEXT.match(value):
        return "'" + escaped
    return escaped
