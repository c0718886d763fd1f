"""Anthropic's usage and cost exports: the Analytics API, the legacy reports, and the console's CSV files."""

from collections.abc import Sequence

from .._core.facts import PICO
from .._report.period import DAY, HOUR, MINUTE, Period
from .bill import Export, Line
from .cells import Row, times

_LABELS = (
    "model", "model_version", "description", "workspace", "workspace_id", "api_key", "api_key_id", "usage_type",
    "service_tier", "speed", "inference_geo", "context_window", "product", "cost_type", "token_type",
)  # fmt: skip
_API_PRODUCTS = (None, "messages_api", "message_batches_api", "managed_agents_api")
_CSV_INPUTS = ("no_cache", "cache_read", "cache_write_5m", "cache_write_1h")
_HALF_A_CENT = PICO // 200


def read_bucket(export: Export, bucket: Row, results: Sequence[Row], *, net: bool) -> None:
    """A row of the Analytics API is a bucket, and its own only result. `net` takes the cost after discounts."""
    bucket.need("starting_at", "ending_at")
    period = Period(*times([bucket], "starting_at"), *times([bucket], "ending_at"))
    if period.start >= period.end:
        raise bucket.error("ending_at", "is not after starting_at")
    export.periods.append(period)
    for row in results:
        export.measure = "cost" if "amount" in row or "list_amount" in row else "tokens"
        if (product := row.text("product")) not in _API_PRODUCTS:
            export.notes.append(f"Anthropic's product {product} is left out, as it is not API traffic.")
        elif export.measure == "cost":
            row.in_dollars("currency")
            cost = row.dollars(_cost_column(row, "amount", "list_amount", net), in_cents=True)
            export.lines.append(Line(period, row.text("model"), row.labels(_LABELS), cost=cost))
        else:
            row.need_values("uncached_input_tokens", "output_tokens")
            row.need("cache_read_input_tokens")
            written = row.count("ephemeral_5m_input_tokens") + row.count("ephemeral_1h_input_tokens")
            cached = row.count("cache_read_input_tokens")
            counts = row.count("uncached_input_tokens") + cached + written, cached, row.count("output_tokens")
            export.lines.append(Line(period, row.text("model"), row.labels(_LABELS), *counts))


def read_csv(export: Export, rows: Sequence[Row], *, net: bool) -> None:
    rows[0].need("usage_date_utc")
    starts = times(rows, "usage_date_utc")
    width = next(width for width in (DAY, HOUR, MINUTE, 1) if not any(start % width for start in starts))
    of_usage = any(name.startswith(("usage_input", "usage_output", "model_version")) for name in rows[0].cells)
    export.measure, export.lists_idle_periods = "tokens" if of_usage else "cost", False
    inputs = [f"usage_input_tokens_{part}" for part in _CSV_INPUTS]
    for start, row in zip(starts, rows, strict=True):
        export.periods.append(period := Period(start, start + width))
        if of_usage:
            row.need("model_version", *inputs)
            row.need_values(inputs[0], "usage_output_tokens")
            counts = sum(map(row.count, inputs)), row.count(inputs[1]), row.count("usage_output_tokens")
            export.lines.append(Line(period, row.text("model_version"), row.labels(_LABELS), *counts))
        else:
            row.need("model")
            cost = row.dollars(_cost_column(row, "cost_usd", "list_price_usd", net))
            export.lines.append(Line(period, row.text("model"), row.labels(_LABELS), cost=cost, rounding=_HALF_A_CENT))


def _cost_column(row: Row, charged: str, listed: str, net: bool) -> str:
    if row.text(listed) and not net:
        return listed
    row.need_values(charged)
    return charged
