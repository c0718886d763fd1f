"""Reads OpenAI's usage and cost exports. The API's pages and the dashboard's CSV files name their fields alike."""

import re
from collections.abc import Sequence

from .._report.bad_input import BadInput
from .._report.period import Period
from .bill import BilledLine, BillMeasure, ProviderExport
from .cells import ExportRow

_LABEL_COLUMNS = (
    "model", "line_item", "project_id", "user_id", "api_key_id", "batch", "service_tier", "api_source",
    "completion_window", "token_type", "api_model_family",
)  # fmt: skip
_COST_COLUMNS = ("amount_value", "amount_currency", "line_item")
# A CSV file also has a row for a day without usage. In that row, the columns whose names end like this are empty.
_ACTIVITY_SUFFIXES = ("_tokens", "_requests", "amount_value", "model", "line_item")
# The API nests these two keys under `amount`, and the CSV files prefix them.
_CSV_NAMES = {"value": "amount_value", "currency": "amount_currency"}
_MEASURES_BY_KIND: dict[str, BillMeasure] = {
    "organization.usage.completions.result": "tokens",
    "organization.usage.embeddings.result": "embeddings",
    "organization.costs.result": "cost",
}
# A line item looks like `gpt-4o, cached input` or `batch api | gpt-4o, output`. No source gives the grammar.
_MODEL_IN_LINE_ITEM = re.compile(r"(?:[^|]*\|)?\s*(?P<model>[\w.:-]+)(?: [^,|]*)?,.*|(?P<embedding>text-embedding-\S+)")


def read_bucket(export: ProviderExport, bucket: ExportRow, results: Sequence[ExportRow]) -> None:
    """Add one time bucket of an API's page to `export`."""
    period = _period_of(bucket)
    export.periods.append(period)

    for result in results:
        kind = result.text("object")
        if kind and kind not in _MEASURES_BY_KIND:
            advice = "Give the usage of completions or embeddings, or the costs, which cover everything."
            raise BadInput(f"{export.path} has results of the kind {kind!r}, which traces do not count. {advice}")

        cells = {_CSV_NAMES.get(name, name): value for name, value in result.cells.items()}
        row = ExportRow(result.location, cells)
        measure = _MEASURES_BY_KIND[kind] if kind else _guess_measure(row)
        _add_line(export, period, row, measure)


def read_csv(export: ProviderExport, rows: Sequence[ExportRow]) -> None:
    """Add the rows of a CSV file from the dashboard to `export`."""
    for row in rows:
        period = _period_of(row)
        export.periods.append(period)

        has_activity = any(row.text(name) for name in row.cells if name.endswith(_ACTIVITY_SUFFIXES))
        if has_activity:
            _add_line(export, period, row, _guess_measure(row))


def _period_of(row: ExportRow) -> Period:
    row.require_values("start_time", "end_time")
    period = Period(row.unix_time("start_time"), row.unix_time("end_time"))
    if period.start >= period.end:
        raise row.error("end_time", "is not after start_time")
    return period


def _guess_measure(row: ExportRow) -> BillMeasure:
    """Tell from a row's columns and its model what it counts."""
    if any(name in row for name in _COST_COLUMNS):
        return "cost"

    for name in row.cells:
        if name.startswith(("output_", "input_cached")) or name == "batch":  # Only completions have these.
            return "tokens"

    model = row.text("model")
    if model and "embedding" not in model:
        return "tokens"
    return "embeddings"


def _add_line(export: ProviderExport, period: Period, row: ExportRow, measure: BillMeasure) -> None:
    export.measure = measure
    if measure == "cost":
        export.lines.append(_cost_line(row, period))
    else:
        export.lines.append(_usage_line(row, period, has_output=measure == "tokens"))


def _cost_line(row: ExportRow, period: Period) -> BilledLine:
    row.require_values("amount_value")
    row.require_us_dollars("amount_currency")

    model = None
    match = _MODEL_IN_LINE_ITEM.fullmatch(row.text("line_item") or "")
    if match:
        model = match["model"] or match["embedding"]
    return BilledLine(period=period, model=model, labels=row.labels(_LABEL_COLUMNS), cost=row.cost("amount_value"))


def _usage_line(row: ExportRow, period: Period, *, has_output: bool) -> BilledLine:
    if has_output:
        row.require_values("input_tokens", "output_tokens")
    else:
        row.require_values("input_tokens")

    cached_tokens = None
    if row.text("input_cached_tokens"):
        cached_tokens = row.count("input_cached_tokens")
    return BilledLine(
        period=period,
        model=row.text("model"),
        labels=row.labels(_LABEL_COLUMNS),
        input_tokens=row.count("input_tokens"),
        cached_tokens=cached_tokens,
        output_tokens=row.count("output_tokens"),
    )
