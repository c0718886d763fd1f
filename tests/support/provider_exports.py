"""The scripted provider's bill, in the shapes of the real providers' exports. No real export was at hand."""

import csv
import io
import json
from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import Decimal

DAY = 86400
RATES = {  # dollars for a million tokens of input, cached input and output, from the public price lists
    "gpt-4o-2024-08-06": ("2.5", "1.25", "10"),
    "gpt-4o-mini-2024-07-18": ("0.15", "0.075", "0.6"),
    "claude-haiku-4-5": ("1", "0.1", "5"),
}


def billed(bill, maker):
    """Each day's and model's requests and tokens."""
    sums = defaultdict(Counter)
    for reply in bill:
        if reply.model.startswith(maker):
            figures = {"requests": 1, "input": reply.input, "cached": reply.cached, "output": reply.output}
            sums[int(reply.billed_at) // DAY * DAY, reply.model].update(figures)
    return [(day, model, figures) for (day, model), figures in sorted(sums.items())]


def costs(bill, maker):
    for day, model, sums in billed(bill, maker):
        tokens = sums["input"] - sums["cached"], sums["cached"], sums["output"]
        for kind, count, rate in zip(("input", "cached input", "output"), tokens, RATES[model], strict=True):
            yield day, model, kind, count * Decimal(rate) / 10**6


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def table(rows):
    writer = csv.DictWriter(out := io.StringIO(), [*dict.fromkeys(name for row in rows for name in row)])
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def _buckets(results, times):
    days = sorted({day for day, _ in results})
    return [times(day) | {"results": [result for when, result in results if when == day]} for day in days]


def _unix(day):
    return {"start_time": day, "end_time": day + DAY}


def _rfc(day):
    return {"starting_at": iso(day), "ending_at": iso(day + DAY)}


def _page(data, **more):
    return json.dumps({"data": data, "has_more": False, "next_page": None, **more}, indent=2)


def _openai_usage(bill):
    for day, model, sums in billed(bill, "gpt"):
        counts = {"input_tokens": sums["input"], "output_tokens": sums["output"], "input_cached_tokens": sums["cached"]}
        yield day, {"project_id": None, "num_model_requests": sums["requests"], "model": model, **counts}


def _openai_row(day):
    return _unix(day) | {"start_time_iso": iso(day), "end_time_iso": iso(day + DAY)[:-1]}


def openai_usage_page(bill):
    results = [(day, {"object": "organization.usage.completions.result", **row}) for day, row in _openai_usage(bill)]
    return _page(_buckets(results, _unix), object="page")


def openai_usage_csv(bill):
    """With an idle day before it, and counts that read `13.0`."""
    rows = [
        _openai_row(day) | {name: float(value) if isinstance(value, int) else value for name, value in row.items()}
        for day, row in _openai_usage(bill)
    ]
    return table([_openai_row(rows[0]["start_time"] - DAY), *rows])


def openai_cost_page(bill):
    results = [
        (day, {"amount": {"value": float(dollars), "currency": "usd"}, "line_item": f"{model}, {kind}"})
        for day, model, kind, dollars in costs(bill, "gpt")
    ]
    return _page(_buckets(results, _unix), object="page")


def openai_cost_csv(bill):
    return table([
        _openai_row(day)
        | {"amount_value": dollars or "0E-6176", "amount_currency": "usd", "line_item": f"{model}, {kind}"}
        for day, model, kind, dollars in costs(bill, "gpt")
    ])  # fmt: skip


def _anthropic_usage(sums):
    written = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
    given = {"uncached_input_tokens": sums["input"] - sums["cached"], "cache_read_input_tokens": sums["cached"]}
    return given | {"cache_creation": written, "output_tokens": sums["output"]}


def analytics_usage_page(bill):
    rows = billed(bill, "claude")
    return _page(
        [_rfc(day) | {"group": {"model": model}, "usage": _anthropic_usage(sums)} for day, model, sums in rows]
    )


def analytics_cost_page(bill):
    """With a discount of a fifth."""
    return _page([
        _rfc(day)
        | {"group": {"model": model, "token_type": kind}}
        | {"cost": {"amount": str(dollars * 80), "list_amount": str(dollars * 100), "currency": "USD"}}
        for day, model, kind, dollars in costs(bill, "claude")
    ])  # fmt: skip


def legacy_usage_page(bill):
    results = [(day, {"model": model, **_anthropic_usage(sums)}) for day, model, sums in billed(bill, "claude")]
    return _page(_buckets(results, _rfc))


def legacy_cost_page(bill):
    results = [
        (day, {"amount": str(dollars * 100), "currency": "USD", "model": model, "token_type": kind})
        for day, model, kind, dollars in costs(bill, "claude")
    ]
    return _page(_buckets(results, _rfc))


def console_usage_csv(bill):
    return "\ufeff" + table([
        {
            "usage_date_utc": iso(day)[:10], "model_version": f"{model}-20251001", "api_key": "shop, live",
            "context_window": "≤ 200k", "usage_input_tokens_no_cache": sums["input"] - sums["cached"],
            "usage_input_tokens_cache_write_5m": 0, "usage_input_tokens_cache_write_1h": 0,
            "usage_input_tokens_cache_read": sums["cached"], "usage_output_tokens": sums["output"], "speed": "--",
        }
        for day, model, sums in billed(bill, "claude")
    ])  # fmt: skip


def console_cost_csv(bill):
    return table([
        {"usage_date_utc": iso(day)[:10], "model": "Claude Haiku 4.5", "token_type": kind, "cost_usd": f"{dollars:.2f}"}
        for day, _, kind, dollars in costs(bill, "claude")
    ])  # fmt: skip
