"""Reads Anthropic's usage and cost exports: the Analytics API, the legacy reports, and the console's CSV files.

Wherever a function takes `net`, true asks for the cost after discounts, and false for the list price if there is one.
"""

from collections.abc import Sequence

from .._core.facts import PICO
from .._report.period import DAY, HOUR, MINUTE, Period
from .bill import BilledLine, ProviderExport
from .cells import ExportRow, parse_date_column

_LABEL_COLUMNS = (
    "model", "model_version", "description", "workspace", "workspace_id", "api_key", "api_key_id", "usage_type",
    "service_tier", "speed", "inference_geo", "context_window", "product", "cost_type", "token_type",
)  # fmt: skip
_API_PRODUCTS = (None, "messages_api", "message_batches_api", "managed_agents_api")

_CSV_USAGE_PREFIXES = ("usage_input", "usage_output", "model_version")
_CSV_UNCACHED_INPUT = "usage_input_tokens_no_cache"
_CSV_CACHE_READ = "usage_input_tokens_cache_read"
_CSV_INPUT_COLUMNS = (
    _CSV_UNCACHED_INPUT,
    _CSV_CACHE_READ,
    "usage_input_tokens_cache_write_5m",
    "usage_input_tokens_cache_write_1h",
)
_HALF_A_CENT = PICO // 200


def read_bucket(export: ProviderExport, bucket: ExportRow, results: Sequence[ExportRow], *, net: bool) -> None:
    """Add one time bucket of an API's page to `export`. In the Analytics API, a row is both bucket and result."""
    bucket.require_columns("starting_at", "ending_at")
    period = Period(bucket.date_time("starting_at"), bucket.date_time("ending_at"))
    if period.start >= period.end:
        raise bucket.error("ending_at", "is not after starting_at")
    export.periods.append(period)

    for row in results:
        is_cost = "amount" in row or "list_amount" in row
        export.measure = "cost" if is_cost else "tokens"

        product = row.text("product")
        if product not in _API_PRODUCTS:
            export.notes.append(f"Anthropic's product {product} is left out, as it is not API traffic.")
        elif is_cost:
            export.lines.append(_api_cost_line(row, period, net=net))
        else:
            export.lines.append(_api_usage_line(row, period))


def read_csv(export: ProviderExport, rows: Sequence[ExportRow], *, net: bool) -> None:
    """Add the rows of a CSV file from the console to `export`."""
    rows[0].require_columns("usage_date_utc")
    starts = parse_date_column(rows, "usage_date_utc")
    bucket_width = _bucket_width(starts)

    is_usage = any(name.startswith(_CSV_USAGE_PREFIXES) for name in rows[0].cells)
    export.measure = "tokens" if is_usage else "cost"
    export.lists_idle_periods = False

    for start, row in zip(starts, rows, strict=True):
        period = Period(start, start + bucket_width)
        export.periods.append(period)
        if is_usage:
            export.lines.append(_csv_usage_line(row, period))
        else:
            export.lines.append(_csv_cost_line(row, period, net=net))


def _bucket_width(starts: Sequence[int]) -> int:
    """Return the time that each CSV row covers. Rows give only a start, so take the longest unit that fits."""
    for width in (DAY, HOUR, MINUTE):
        if all(start % width == 0 for start in starts):
            return width
    return 1


def _api_usage_line(row: ExportRow, period: Period) -> BilledLine:
    row.require_values("uncached_input_tokens", "output_tokens")
    row.require_columns("cache_read_input_tokens")
    cache_write = row.count("ephemeral_5m_input_tokens") + row.count("ephemeral_1h_input_tokens")
    cache_read = row.count("cache_read_input_tokens")
    return BilledLine(
        period=period,
        model=row.text("model"),
        labels=row.labels(_LABEL_COLUMNS),
        input_tokens=row.count("uncached_input_tokens") + cache_read + cache_write,
        cached_tokens=cache_read,
        output_tokens=row.count("output_tokens"),
    )


def _api_cost_line(row: ExportRow, period: Period, *, net: bool) -> BilledLine:
    row.require_us_dollars("currency")
    column = _choose_cost_column(row, net_column="amount", list_column="list_amount", net=net)
    return BilledLine(
        period=period,
        model=row.text("model"),
        labels=row.labels(_LABEL_COLUMNS),
        cost=row.cost(column, in_cents=True),
    )


def _csv_usage_line(row: ExportRow, period: Period) -> BilledLine:
    row.require_columns("model_version", *_CSV_INPUT_COLUMNS)
    row.require_values(_CSV_UNCACHED_INPUT, "usage_output_tokens")
    return BilledLine(
        period=period,
        model=row.text("model_version"),
        labels=row.labels(_LABEL_COLUMNS),
        input_tokens=sum(row.count(name) for name in _CSV_INPUT_COLUMNS),
        cached_tokens=row.count(_CSV_CACHE_READ),
        output_tokens=row.count("usage_output_tokens"),
    )


def _csv_cost_line(row: ExportRow, period: Period, *, net: bool) -> BilledLine:
    row.require_columns("model")
    column = _choose_cost_column(row, net_column="cost_usd", list_column="list_price_usd", net=net)
    return BilledLine(
        period=period,
        model=row.text("model"),
        labels=row.labels(_LABEL_COLUMNS),
        cost=row.cost(column),
        rounding=_HALF_A_CENT,
    )


def _choose_cost_column(row: ExportRow, *, net_column: str, list_column: str, net: bool) -> str:
    if row.text(list_column) and not net:
        return list_column
    row.require_values(net_column)
    return net_column
