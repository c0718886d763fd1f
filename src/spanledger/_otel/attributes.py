"""Converts requests, replies, totals, endings and budgets into span attributes."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.context import create_key, get_value

from .._core import pricing_facts
from .._core.facts import EMBEDDINGS, PICO, RESERVED_PREFIXES, Endpoint, Reply, Request, Usage
from .._core.ledger import Entry, Ledger, Totals
from .._core.outcome import Ending, explain, format_amount, format_use
from .._core.providers import AZURE
from .._core.report import BudgetUse
from . import names

Attributes = dict[str, Any]

STEP_KEY = create_key("spanledger.step")
"""The context key of the name of the graph's node, or of the middleware, that is running."""

_EXPORTABLE_TYPES = (str, bool, int, float, list, tuple)


def without_none(attributes: Attributes) -> Attributes:
    """Return the attributes whose value is not None."""
    return {name: value for name, value in attributes.items() if value is not None}


def of_request(request: Request) -> Attributes:
    """Return the attributes that a model call's span starts with: the request's facts, and the current step."""
    endpoint = request.endpoint
    attributes: Attributes = {names.OPERATION: request.operation, names.PROVIDER: endpoint.provider}
    if request.model:
        attributes[names.REQUEST_MODEL] = request.model
    if endpoint.host:
        attributes[names.SERVER_ADDRESS] = endpoint.host
        attributes[names.SERVER_PORT] = endpoint.port
    if request.stream:
        attributes[names.REQUEST_STREAM] = True
    if request.max_output is not None:
        attributes[names.REQUEST_MAX_TOKENS] = request.max_output
    if request.choices > 1:
        attributes[names.REQUEST_CHOICES] = request.choices
    if request.temperature is not None:
        attributes[names.REQUEST_TEMPERATURE] = float(request.temperature)
    if request.top_p is not None:
        attributes[names.REQUEST_TOP_P] = float(request.top_p)
    if request.seed is not None:
        attributes[names.REQUEST_SEED] = request.seed
    if request.output_type:
        attributes[names.OUTPUT_TYPE] = request.output_type

    step = get_value(STEP_KEY)
    if step is not None:
        attributes[names.STEP] = step
    return attributes


def of_call(entry: Entry, reply: Reply, endpoint: Endpoint) -> Attributes:
    """Return the attributes that a model call's span ends with: the facts of its response, its usage and its cost."""
    attributes: Attributes = {names.USAGE_SOURCE: entry.source}
    if reply.model:
        attributes[names.RESPONSE_MODEL] = reply.model
    if reply.id:
        attributes[names.RESPONSE_ID] = reply.id
    if reply.finish_reasons:
        attributes[names.FINISH_REASONS] = reply.finish_reasons
    if reply.tier and entry.provider in ("openai", AZURE):
        attributes[names.SERVICE_TIER] = reply.tier
    if entry.http_status:
        attributes[names.HTTP_STATUS] = entry.http_status
    if entry.request_id:
        attributes[names.REQUEST_ID] = entry.request_id
    if entry.uncertain:
        attributes[names.USAGE_UNCERTAIN] = True
    if reply.retrievable:
        attributes[names.USAGE_RETRIEVABLE] = True

    pricing = pricing_facts.encode(entry, reply, endpoint)
    if pricing:
        attributes[names.USAGE_PRICING] = pricing
    return attributes | of_usage(entry)


def of_usage(entry: Entry) -> Attributes:
    """Return the attributes for the cost and the usage of one model call or charge."""
    attributes: Attributes = {}
    if len(entry.charges) == 1:
        _, usage, cost, exact = entry.charges[0]
    else:
        # The call billed nothing, or it billed several parts, which are summed.
        total = Ledger()
        total.add(entry)
        usage = Usage(
            input=total.input,
            output=total.output,
            cache_read=total.cache_read,
            cache_write=total.cache_write,
            reasoning=total.reasoning,
        )
        cost = total.cost if entry.charges else 0
        exact = not total.unpriced_calls
        if len(total.by_model) > 1:
            attributes[names.USAGE_BY_MODEL] = by_model(total.by_model)

    if cost is None or not exact:
        attributes[names.UNPRICED] = True
    if cost is not None:
        attributes[names.COST] = attributes[names.USAGE_COST] = cost / PICO

    other_units = [Counter(charge.usage.other_units()) for charge in entry.charges if charge.usage.has_other_units]
    if other_units:
        unit_totals: Counter[str] = sum(other_units, Counter())
        attributes[names.USAGE_UNITS] = json.dumps(unit_totals, separators=(",", ":"))

    if entry.source == "provider":
        attributes[names.INPUT_TOKENS] = usage.input
        if entry.operation != EMBEDDINGS:
            attributes[names.OUTPUT_TOKENS] = usage.output
        if usage.cache_read:
            attributes[names.CACHE_READ_TOKENS] = usage.cache_read
        if usage.cache_write:
            attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write
        if usage.reasoning:
            attributes[names.REASONING_TOKENS] = usage.reasoning
    elif entry.source == "estimated":
        attributes[names.ESTIMATED_INPUT_TOKENS] = usage.input
        attributes[names.ESTIMATED_OUTPUT_TOKENS] = usage.output
    return attributes


def of_totals(totals: Totals) -> Attributes:
    """Return the attributes for the sums of all that is below a span."""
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
    if totals.faulted:
        attributes[names.TOTAL_FAULTED] = True
    if totals.unseen_hosts:
        attributes[names.TOTAL_UNSEEN_HOSTS] = totals.unseen_hosts
    if totals.handoff_gaps:
        attributes[names.TOTAL_HANDOFF_GAPS] = totals.handoff_gaps
    return attributes


def by_model(models: Mapping[str, Totals]) -> str:
    """Return each model's totals as a JSON object, which is the value of the `by_model` attributes."""
    rows = {}
    for model, totals in models.items():
        row: dict[str, float] = {
            "input_tokens": totals.input,
            "output_tokens": totals.output,
            "estimated_tokens": totals.estimated_tokens,
            "model_calls": totals.model_calls,
        }
        if totals.cache_read:
            row["cache_read_tokens"] = totals.cache_read
        if totals.cache_write:
            row["cache_write_tokens"] = totals.cache_write
        if totals.cost is not None:
            row["cost_usd"] = totals.cost / PICO
        rows[model] = row
    return json.dumps(rows, separators=(",", ":"), sort_keys=True)


def of_failure(ending: Ending) -> Attributes:
    """Return the attributes that say why an operation did not complete."""
    attributes: Attributes = {}
    if ending.error_type is not None:
        attributes[names.ERROR_TYPE] = ending.error_type
    if ending.reason is not None:
        attributes[names.FAILURE_REASON] = ending.reason
    if ending.failure is not None:
        attributes[names.FAILURE_FACTS] = ending.failure.to_json()
    return attributes


def of_budget(use: BudgetUse) -> Attributes:
    """Return the attributes for how much of one limit is used."""
    return {
        names.BUDGET_NAME: use.name,
        names.BUDGET_DIMENSION: use.dimension,
        names.BUDGET_USED: use.used,
        names.BUDGET_MAX: use.max,
    }


def of_keys(keys: Iterable[tuple[str, str | None]]) -> Attributes:
    """Return the attributes for budgets' keys, given each budget's `per` and key.

    The first key is `spanledger.budget.key`. Each key also goes under its own name, so that one search finds a tenant.
    """
    attributes: Attributes = {}
    for per, key in keys:
        if key is None or per == "trace":
            continue
        attributes.setdefault(names.BUDGET_KEY, key)
        if per != "conversation":
            attributes[own_name(per)] = key
    return attributes


def own_name(key: str) -> str:
    """Return the attribute name for a key as a budget's `per` spells it, which may have a prefix."""
    return key.removeprefix("baggage:").removeprefix("attribute:")


def exportable(given: Mapping[str, object]) -> Attributes:
    """Return the app's attributes, with text in place of each value whose type a span cannot hold."""
    return {name: value if isinstance(value, _EXPORTABLE_TYPES) else str(value) for name, value in given.items()}


def as_labels(given: Mapping[str, object]) -> Attributes:
    """Return those of the app's attributes that also go on the spans below: all whose names are not reserved."""
    return {name: value for name, value in exportable(given).items() if not str(name).startswith(RESERVED_PREFIXES)}


def description(ending: Ending, totals: Totals | None) -> str:
    """Return the description for a span's error status: why the operation stopped, and what it had spent."""
    why = _why_it_stopped(ending)
    if totals is None or not totals.has_calls:
        return why
    return f"{why}; {_what_it_spent(totals)}"


def _why_it_stopped(ending: Ending) -> str:
    if ending.budget is not None and ending.used is not None and ending.max is not None:
        return f"stopped by budget '{ending.budget}' (used {format_use(ending.used, ending.max, ending.dimension)})"

    why = explain(ending).removeprefix("it ")
    if ending.outcome == "incomplete":
        return f"incomplete: {why}"
    if ending.origin:
        return f"{why} in {ending.origin}"
    return why


def _what_it_spent(totals: Totals) -> str:
    cost = "an unknown cost"
    if totals.cost is not None:
        cost = format_amount(totals.cost / PICO, "cost_usd")
    tokens = totals.input + totals.output + totals.estimated_tokens
    noun = "model call" if totals.model_calls == 1 else "model calls"

    text = f"spent {cost} and {tokens:,} tokens in {totals.model_calls} {noun}"
    if not totals.exact:
        text += " (not exact)"
    return text
