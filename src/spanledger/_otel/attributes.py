"""Facts, as span attributes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .._core.facts import EMBEDDINGS, PICO, Reply, Request, Usage
from .._core.ledger import Charge, Entry, Ledger, Totals
from .._core.outcome import Ending, amount, explain, used_of
from .._core.report import BudgetUse
from . import names

Attributes = dict[str, Any]


def present(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def of_request(request: Request) -> Attributes:
    provider, _, host, port = request.endpoint
    attributes: Attributes = {names.OPERATION: request.operation, names.PROVIDER: provider}
    if request.model:
        attributes[names.REQUEST_MODEL] = request.model
    if host:
        attributes[names.SERVER_ADDRESS], attributes[names.SERVER_PORT] = host, port
    if request.stream:
        attributes[names.REQUEST_STREAM] = True
    if request.max_output is not None:
        attributes[names.REQUEST_MAX_TOKENS] = request.max_output
    if request.choices > 1:
        attributes[names.REQUEST_CHOICES] = request.choices
    if request.temperature is not None:
        attributes[names.REQUEST_TEMPERATURE] = request.temperature
    if request.top_p is not None:
        attributes[names.REQUEST_TOP_P] = request.top_p
    return attributes


def of_call(entry: Entry, reply: Reply) -> Attributes:
    attributes: Attributes = {names.USAGE_SOURCE: entry.source}
    for name, value in (
        (names.RESPONSE_MODEL, reply.model),
        (names.RESPONSE_ID, reply.id),
        (names.FINISH_REASONS, reply.finish_reasons),
        (names.HTTP_STATUS, entry.http_status),
        (names.REQUEST_ID, entry.request_id),
        (names.USAGE_UNCERTAIN, entry.uncertain),
        (names.SERVICE_TIER, entry.provider in ("openai", "azure.ai.openai") and reply.tier),
    ):
        if value:
            attributes[name] = value
    _, usage, cost = entry.charges[0] if len(entry.charges) == 1 else _added_up(entry, attributes)
    if cost is None:
        attributes[names.UNPRICED] = True
    else:
        attributes[names.COST] = cost / PICO
    if entry.source == "estimated":
        attributes[names.ESTIMATED_INPUT_TOKENS], attributes[names.ESTIMATED_OUTPUT_TOKENS] = usage.input, usage.output
    elif entry.source == "provider":
        attributes[names.INPUT_TOKENS] = usage.input
        if entry.operation != EMBEDDINGS:
            attributes[names.OUTPUT_TOKENS] = usage.output
        if usage.cache_read:
            attributes[names.CACHE_READ_TOKENS] = usage.cache_read
        if usage.cache_write:
            attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write
        if usage.reasoning:
            attributes[names.REASONING_TOKENS] = usage.reasoning
    return attributes


def _added_up(entry: Entry, attributes: Attributes) -> Charge:
    """For a call that billed nothing, or several parts. If those are several models', `attributes` gets each."""
    total = Ledger()
    total.add(entry)
    if len(total.by_model) > 1:
        attributes[names.USAGE_BY_MODEL] = by_model(total.by_model)
    usage = Usage(total.input, total.output, total.cache_read, total.cache_write, reasoning=total.reasoning)
    return Charge("", usage, None if total.unpriced_calls else total.cost or 0)


def of_totals(totals: Totals) -> Attributes:
    attributes: Attributes = {
        names.TOTAL_INPUT_TOKENS: totals.input,
        names.TOTAL_OUTPUT_TOKENS: totals.output,
        names.TOTAL_ESTIMATED_TOKENS: totals.estimated_tokens,
        names.TOTAL_MODEL_CALLS: totals.model_calls,
        names.TOTAL_TOOL_CALLS: totals.tool_calls,
        names.TOTAL_TOOL_ROUNDS: totals.tool_rounds,
        names.TOTAL_ESTIMATED_CALLS: totals.estimated_calls,
        names.TOTAL_UNPRICED_CALLS: totals.unpriced_calls,
        names.TOTAL_EXACT: totals.exact,
    }
    if totals.cost is not None:
        attributes[names.TOTAL_COST] = totals.cost / PICO
    return attributes


def by_model(models: Mapping[str, Totals]) -> str:
    rows = {
        model: present({
            "input_tokens": totals.input,
            "output_tokens": totals.output,
            "estimated_tokens": totals.estimated_tokens,
            "model_calls": totals.model_calls,
            "cost_usd": None if totals.cost is None else totals.cost / PICO,
        })
        for model, totals in models.items()
    }  # fmt: skip
    return json.dumps(rows, separators=(",", ":"), sort_keys=True)


def of_ending(ending: Ending) -> Attributes:
    if ending.failure is None:
        return {names.OUTCOME: ending.outcome}
    return present({
        names.OUTCOME: ending.outcome,
        names.ERROR_TYPE: ending.error_type,
        names.FAILURE_REASON: ending.reason,
        names.FAILURE_FACTS: ending.failure.to_json(),
    })  # fmt: skip


def of_budget(use: BudgetUse) -> Attributes:
    return {
        names.BUDGET_NAME: use.name,
        names.BUDGET_DIMENSION: use.dimension,
        names.BUDGET_USED: use.used,
        names.BUDGET_MAX: use.max,
    }


def of_keys(uses: Sequence[BudgetUse]) -> Attributes:
    """Each key under its own name too, so that one search finds a tenant's turns and its budget spans."""
    attributes: Attributes = {}
    for use in uses:
        if use.key is not None and use.per != "trace":
            attributes.setdefault(names.BUDGET_KEY, use.key)
            if use.per != "conversation":
                attributes[use.per.removeprefix("baggage:").removeprefix("attribute:")] = use.key
    return attributes


def description(ending: Ending, totals: Totals | None) -> str:
    """The status description: why it stopped and what it had spent."""
    why = explain(ending).removeprefix("it ")
    if ending.budget is not None and ending.used is not None and ending.max is not None:
        why = f"stopped by budget '{ending.budget}' (used {used_of(ending.used, ending.max, ending.dimension)})"
    elif ending.outcome == "incomplete":
        why = f"incomplete: {why}"
    elif ending.origin:
        why = f"{why} in {ending.origin}"
    if totals is None or not totals.has_calls:
        return why
    tokens = totals.input + totals.output + totals.estimated_tokens
    cost = "an unknown cost" if totals.cost is None else amount(totals.cost / PICO, "cost_usd")
    calls = f"{totals.model_calls} model call{'s' * (totals.model_calls != 1)}"
    return f"{why}; spent {cost} and {tokens:,} tokens in {calls}{'' if totals.exact else ' (not exact)'}"
