"""OpenAI's usage and cost exports. The API's pages and the dashboard's CSV files name their fields alike."""

import re
from collections.abc import Sequence

from .._report.bad_input import BadInput
from .._report.period import Period
from .bill import Export, Line, Measure
from .cells import Row

_LABELS = (
    "model", "line_item", "project_id", "user_id", "api_key_id", "batch", "service_tier", "api_source",
    "completion_window", "token_type", "api_model_family",
)  # fmt: skip
_SIGNS_OF_USE = ("_tokens", "_requests", "amount_value", "model", "line_item")
_COSTS = ("amount_value", "amount_currency", "line_item")
_MEASURES: dict[str, Measure] = {
    "organization.usage.completions.result": "tokens",
    "organization.usage.embeddings.result": "embeddings",
    "organization.costs.result": "cost",
}
# Such as `gpt-4o, cached input` or `batch api | gpt-4o, output`. No source gives the grammar.
_MODEL_IN_LINE_ITEM = re.compile(r"(?:[^|]*\|)?\s*(?P<model>[\w.:-]+)(?: [^,|]*)?,.*|(?P<embedding>text-embedding-\S+)")


def read_bucket(export: Export, bucket: Row, results: Sequence[Row]) -> None:
    period = _period(bucket)
    export.periods.append(period)
    for row in results:
        if (kind := row.text("object")) and kind not in _MEASURES:
            advice = "Give the usage of completions or embeddings, or the costs, which cover everything."
            raise BadInput(f"{export.path} has results of the kind {kind!r}, which traces do not count. {advice}")
        named = Row(row.place, {f"amount_{k}" if k in ("value", "currency") else k: v for k, v in row.cells.items()})
        _add(export, period, named, _MEASURES[kind] if kind else _measure(named))


def read_csv(export: Export, rows: Sequence[Row]) -> None:
    for row in rows:
        export.periods.append(period := _period(row))
        if any(row.text(name) for name in row.cells if name.endswith(_SIGNS_OF_USE)):  # An idle day has a row too.
            _add(export, period, row, _measure(row))


def _period(row: Row) -> Period:
    row.need_values("start_time", "end_time")
    if (period := Period(row.unix_time("start_time"), row.unix_time("end_time"))).start >= period.end:
        raise row.error("end_time", "is not after start_time")
    return period


def _measure(row: Row) -> Measure:
    if any(name in row for name in _COSTS):
        return "cost"
    of_completions = any(name.startswith(("output_", "input_cached")) or name == "batch" for name in row.cells)
    return "tokens" if of_completions or "embedding" not in (row.text("model") or "embedding") else "embeddings"


def _add(export: Export, period: Period, row: Row, measure: Measure) -> None:
    export.measure, labels = measure, row.labels(_LABELS)
    if measure == "cost":
        row.need_values("amount_value")
        row.in_dollars("amount_currency")
        found = _MODEL_IN_LINE_ITEM.fullmatch(row.text("line_item") or "")
        model = found["model"] or found["embedding"] if found else None
        export.lines.append(Line(period, model, labels, cost=row.dollars("amount_value")))
        return
    row.need_values("input_tokens", *["output_tokens"] * (measure == "tokens"))
    cached = row.count("input_cached_tokens") if row.text("input_cached_tokens") else None
    counts = row.count("input_tokens"), cached, row.count("output_tokens")
    export.lines.append(Line(period, row.text("model"), labels, *counts))
