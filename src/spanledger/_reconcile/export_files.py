"""Opens a saved export, finds out which provider's it is, and passes its rows to the reader for that provider."""

import csv
import json
import re
from collections.abc import Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from .._report.bad_input import BadInput
from .._report.file_search import cannot_read
from . import anthropic_exports, openai_exports
from .bill import ProviderExport
from .cells import ExportRow, detect_decimal_mark

MAX_BYTES = 256 * 2**20

_ADVICE = "Give a page of OpenAI's or Anthropic's usage or cost API, or a CSV file from their dashboards."
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip or .xlsx, .xls, and gzip
_NOT_SPACE = re.compile(r"\S")

_DELIMITERS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 20
# A line that has any two of a provider's columns is the header.
_COLUMNS_BY_PROVIDER = {
    "openai": {"start_time", "end_time", "start_time_iso", "end_time_iso", "num_model_requests", "amount_value"},
    "anthropic": {"usage_date_utc", "model_version", "usage_output_tokens", "usage_type", "cost_usd", "token_type"},
}
_MONEY_COLUMNS = ("amount_value", "cost_usd", "list_price_usd")
_TOTALS_LABEL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)


def read(path: Path, *, net: bool) -> list[ProviderExport]:
    """Return the exports in a file, or in the JSON and CSV files of a folder. Raise `BadInput` for a bad file.

    `net` asks for Anthropic's cost after discounts, in place of its list price.
    """
    if path.is_dir():
        files = [file for file in path.glob("[!.]*") if file.suffix.lower() in (".json", ".csv")]
        if files:  # Otherwise, reading the folder as a file raises the error.
            exports = []
            for file in sorted(files):
                exports += read(file, net=net)
            return exports

    text = _read_text(path)
    if text.lstrip().startswith(("{", "[")):
        pages = _json_pages(path, text)
        return [_read_page(path, number, page, net=net) for number, page in enumerate(pages, 1)]

    try:
        return [_read_csv(path, text, net=net)]
    except csv.Error as error:
        raise BadInput(f"{path} is not valid CSV: {error}.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(cannot_read(path, error)) from None

    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB. Export it by day, with fewer groups.")
    if data.startswith(_BINARY_SIGNATURES):
        raise BadInput(f"{path} is a workbook or an archive. Unpack it, or save it as CSV.")

    # Replacing bad bytes is safe, as only names that we do not compare go beyond ASCII.
    return data.decode(json.detect_encoding(data), "replace")


def _json_pages(path: Path, text: str) -> Iterator[Any]:
    """Yield the pages in a text that holds one page, an array of pages, or one page after another."""
    decoder = json.JSONDecoder(parse_float=str)  # As text, an amount of money stays exact.
    position = 0
    while True:
        next_value = _NOT_SPACE.search(text, position)
        if next_value is None:
            return

        try:
            value, position = decoder.raw_decode(text, next_value.start())
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} is not valid JSON: {error}.") from None

        if isinstance(value, list) and value:
            yield from value
        else:
            yield value


def _read_page(path: Path, number: int, page: Any, *, net: bool) -> ProviderExport:
    if not isinstance(page, dict) or not _is_list_of_objects(page.get("data")):
        raise BadInput(f"{path} is {_describe_other_json(page)}. {_ADVICE}")

    export = _empty_export_for(path, page)
    export.has_more = page.get("has_more") is True
    page_fields = ExportRow(f"{path}, page {number}", page)
    if page_fields.text("data_refreshed_at"):
        export.refreshed_at = page_fields.date_time("data_refreshed_at")

    for index, item in enumerate(page["data"], 1):
        location = f"{path}, page {number} item {index}"
        # The Analytics API, whose pages are not by time, has no buckets: each item is one result with its own times.
        results = item.get("results") if export.pages_by_time else [item]
        if not _is_list_of_objects(results):
            raise BadInput(f"{location} has no list of objects named results.")

        bucket = ExportRow(location, _flatten(item))
        rows = [ExportRow(location, _flatten(result)) for result in results]
        if export.provider == "openai":
            openai_exports.read_bucket(export, bucket, rows)
        else:
            anthropic_exports.read_bucket(export, bucket, rows, net=net)
    return export


def _describe_other_json(value: object) -> str:
    if isinstance(value, dict):
        if "resourceSpans" in value:
            return "a trace file"
        if "error" in value:
            return "an API's error"
    return "JSON with no list of objects named data"


def _empty_export_for(path: Path, page: dict[str, Any]) -> ProviderExport:
    """Tell from a page's shape which API it is from, and return an export for that API that has no lines yet."""
    first_item = page["data"][0] if page["data"] else {}
    if "start_time" in first_item or page.get("object") == "page":
        return ProviderExport(path, "openai", "the API")
    if "results" in first_item:
        return ProviderExport(path, "anthropic", "the legacy API")
    return ProviderExport(path, "anthropic", "the Analytics API", lists_idle_periods=False, pages_by_time=False)


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _flatten(item: dict[str, Any]) -> dict[str, object]:
    """Return the scalars of a JSON object and of the objects in it, each under its last key. Lists are dropped."""
    scalars: dict[str, object] = {}
    stack = [item]
    while stack:
        for name, value in stack.pop().items():
            if isinstance(value, dict):
                stack.append(value)
            elif not isinstance(value, list):
                scalars.setdefault(name, value)
    return scalars


def _read_csv(path: Path, text: str, *, net: bool) -> ProviderExport:
    provider, rows = _find_table(path, text)
    if not rows:
        raise BadInput(f"{path} has no row below its header.")

    decimal_mark = detect_decimal_mark(_amounts_of_money(rows))
    rows = [ExportRow(row.location, row.cells, decimal_mark) for row in rows]

    export = ProviderExport(path, provider, "the CSV")
    if provider == "openai":
        openai_exports.read_csv(export, rows)
    else:
        anthropic_exports.read_csv(export, rows, net=net)
    return export


def _amounts_of_money(rows: list[ExportRow]) -> Iterator[str]:
    for row in rows:
        yield from row.labels(_MONEY_COLUMNS)


def _find_table(path: Path, text: str) -> tuple[str, list[ExportRow]]:
    """Find the delimiter and the header of a CSV file, and return its provider and the rows below the header.

    A title above the header, repeats of the header, empty rows and rows of totals are left out.
    """
    lacks_final_newline = not text.endswith(("\n", "\r"))
    for delimiter in _DELIMITERS:
        file = StringIO(text, newline="")
        lines = csv.reader(file, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        for header in islice(lines, _LINES_SEARCHED_FOR_HEADER):
            names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
            provider = _provider_with_columns(names)
            if provider is None:
                continue

            rows = []
            for cells in lines:
                if cells != header and _has_data(cells):
                    may_be_cut = lacks_final_newline and file.tell() == len(text)
                    rows.append(_csv_row(f"{path}, line {lines.line_num}", names, cells, may_be_cut=may_be_cut))
            return provider, rows

    raise BadInput(f"{path} has no header with the column start_time or usage_date_utc. {_ADVICE}")


def _provider_with_columns(names: list[str]) -> str | None:
    for provider, columns in _COLUMNS_BY_PROVIDER.items():
        if len(columns.intersection(names)) >= 2:
            return provider
    return None


def _has_data(cells: list[str]) -> bool:
    """Return whether a line is neither empty nor a row of totals."""
    for cell in cells:
        text = cell.strip()
        if text:
            return not _TOTALS_LABEL.fullmatch(text)
    return False


def _csv_row(location: str, names: list[str], cells: list[str], *, may_be_cut: bool) -> ExportRow:
    """Return a line's cells by name. `may_be_cut` says that the file ends in this line, without a line end."""
    if any(cell.strip() for cell in cells[len(names) :]):
        raise BadInput(f"{location} has more cells than the header. A comma in a name or a number needs quotes.")
    if may_be_cut and len(cells) < len(names):
        raise BadInput(f"{location} is cut short, as after a download that broke off.")

    padding = [""] * (len(names) - len(cells))
    return ExportRow(location, dict(zip(names, cells + padding, strict=False)))
