"""Opens a saved export, and finds out whose it is."""

import csv
import json
import re
from collections.abc import Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from .._report.bad_input import BadInput
from . import anthropic_exports, openai_exports
from .bill import Export
from .cells import Row, decimal_mark, times

MAX_BYTES = 256 * 2**20

_LINES_ABOVE_HEADER = 20
_COLUMNS = {  # any two of which make a line the header
    "openai": {"start_time", "end_time", "start_time_iso", "end_time_iso", "num_model_requests", "amount_value"},
    "anthropic": {"usage_date_utc", "model_version", "usage_output_tokens", "usage_type", "cost_usd", "token_type"},
}
_MONEY = ("amount_value", "cost_usd", "list_price_usd")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_WANTED = "Give a page of OpenAI's or Anthropic's usage or cost API, or a CSV file from their dashboards."
_SPACE = re.compile(r"\s*")


def read(path: Path, *, net: bool) -> list[Export]:
    """A folder stands for the JSON and CSV files in it."""
    if path.is_dir() and (files := [file for file in path.glob("[!.]*") if file.suffix.lower() in (".json", ".csv")]):
        return [export for file in sorted(files) for export in read(file, net=net)]
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Export it by day, with fewer groups.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise BadInput(f"{path} is a workbook or an archive. Unpack it, or save it as CSV.")
    text = data.decode(json.detect_encoding(data), "replace")  # Only names that we do not compare go beyond ASCII.
    if text.lstrip().startswith(("{", "[")):
        return [_read_page(path, number, page, net) for number, page in enumerate(_pages(path, text), 1)]
    try:
        return [_read_csv(path, text, net)]
    except csv.Error as error:
        raise BadInput(f"{path} is not valid CSV: {error}.") from None


def _pages(path: Path, text: str) -> Iterator[Any]:
    """One page, an array of them, or one after another."""
    at, decoder = 0, json.JSONDecoder(parse_float=str)
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} is not valid JSON: {error}.") from None
        yield from value if isinstance(value, list) and value else [value]


def _read_page(path: Path, number: int, page: Any, net: bool) -> Export:
    if not isinstance(page, dict) or not _is_list_of_objects(page.get("data")):
        given = page if isinstance(page, dict) else {}
        kind = "a trace file" if "resourceSpans" in given else "an API's error" if "error" in given else None
        raise BadInput(f"{path} is {kind or 'JSON with no list of objects named data'}. {_WANTED}")
    first: dict[str, Any] = next(iter(page["data"]), {})
    if "start_time" in first or page.get("object") == "page":
        export = Export(path, "openai", "the API")
    elif "results" in first:
        export = Export(path, "anthropic", "the legacy API")
    else:
        export = Export(path, "anthropic", "the Analytics API", lists_idle_periods=False, pages_by_time=False)
    export.has_more = page.get("has_more") is True
    if (top := Row(f"{path}, page {number}", page)).text("data_refreshed_at"):
        (export.refreshed_at,) = times([top], "data_refreshed_at")
    for index, item in enumerate(page["data"], 1):
        bucket = Row(f"{path}, page {number} item {index}", _flat(item))
        if not _is_list_of_objects(results := item.get("results") if export.pages_by_time else [item]):
            raise BadInput(f"{bucket.place} has no list of objects named results.")
        rows = [Row(bucket.place, _flat(result)) for result in results]
        if export.provider == "openai":
            openai_exports.read_bucket(export, bucket, rows)
        else:
            anthropic_exports.read_bucket(export, bucket, rows, net=net)
    return export


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _flat(item: dict[str, Any]) -> dict[str, object]:
    flat: dict[str, object] = {}
    waiting = [item]
    while waiting:
        for name, value in waiting.pop().items():
            if isinstance(value, dict):
                waiting.append(value)
            elif not isinstance(value, list):
                flat.setdefault(name, value)
    return flat


def _read_csv(path: Path, text: str, net: bool) -> Export:
    provider, rows = _table(path, text)
    if not rows:
        raise BadInput(f"{path} has no row below its header.")
    mark = decimal_mark(row.text(name) or "" for row in rows for name in _MONEY)
    for row in rows:
        row.decimal_mark = mark
    export = Export(path, provider, "the CSV")
    if provider == "openai":
        openai_exports.read_csv(export, rows)
    else:
        anthropic_exports.read_csv(export, rows, net=net)
    return export


def _table(path: Path, text: str) -> tuple[str, list[Row]]:
    """Whose it is, and the rows below its header. A title, empty rows and a row of totals are passed over."""
    unended = None if text.endswith(("\n", "\r")) else len(text)
    for delimiter in ",;\t|":
        lines = csv.reader(file := StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for header in islice(lines, _LINES_ABOVE_HEADER):
            names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
            for provider in (owner for owner, known in _COLUMNS.items() if len(known.intersection(names)) > 1):
                rows = (
                    _row(f"{path}, line {lines.line_num}", names, cells, file.tell() == unended)
                    for cells in lines
                    if cells != header
                )
                return provider, [row for row in rows if row]
    raise BadInput(f"{path} has no header with the column start_time or usage_date_utc. {_WANTED}")


def _row(place: str, names: list[str], cells: list[str], is_last: bool) -> Row | None:
    """`is_last` says that the file ends in this line, with no line end."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if not filled or _TOTAL.fullmatch(filled[0]):
        return None
    if any(cell.strip() for cell in cells[len(names) :]):
        raise BadInput(f"{place} has more cells than the header. A comma in a name or a number needs quotes.")
    if is_last and len(cells) < len(names):
        raise BadInput(f"{place} is cut short, as after a download that broke off.")
    return Row(place, dict(zip(names, [*cells, *[""] * len(names)], strict=False)))
