"""Checks the attributes of our own spans against the types that reports expect, and clears the bad values."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from .._core.facts import Usage
from .._otel import names
from .otlp import DECODE_ERRORS
from .spend import as_amount

_MAX_AMOUNT = 10**12  # No call has as many tokens, or costs as many dollars.
_Count = Annotated[int, Meta(ge=0, le=_MAX_AMOUNT)] | Annotated[float, Meta(ge=0, le=_MAX_AMOUNT, multiple_of=1)]
_Amount = Annotated[float, Meta(ge=0, le=_MAX_AMOUNT)]
_Limit = Annotated[float, Meta(ge=0)]

SPEND_TYPES: Mapping[str, Any] = {
    names.USAGE_SOURCE: str,
    names.COST: _Amount,
    names.UNPRICED: bool,
    names.USAGE_UNCERTAIN: bool,
    names.INPUT_TOKENS: _Count,
    names.OUTPUT_TOKENS: _Count,
    names.CACHE_READ_TOKENS: _Count,
    names.CACHE_WRITE_TOKENS: _Count,
    names.ESTIMATED_INPUT_TOKENS: _Count,
    names.ESTIMATED_OUTPUT_TOKENS: _Count,
}
"""The attributes that a call's spend is read from. If one has a bad value, the call's figures are not exact."""

_ALL_TYPES: Mapping[str, Any] = {
    **SPEND_TYPES,
    names.KIND: str,
    names.DEPTH: _Count,
    names.PATH: str,
    names.OUTCOME: str,
    names.FAILURE_REASON: str,
    names.ERROR_TYPE: str,
    names.HTTP_STATUS: _Count,
    names.OPERATION: str,
    names.PROVIDER: str,
    names.SERVER_ADDRESS: str,
    names.REQUEST_MODEL: str,
    names.RESPONSE_MODEL: str,
    names.RESPONSE_ID: str,
    names.SERVICE_TIER: str,
    names.REASONING_TOKENS: _Count,
    names.USAGE_RETRIEVABLE: bool,
    names.USAGE_BY_MODEL: str,
    names.USAGE_UNITS: str,
    names.USAGE_PRICING: str,
    names.CHARGE_NAME: str,
    names.TOOL_NAME: str,
    names.TOOL_REPEATS: _Count,
    names.AGENT_NAME: str,
    names.WORKFLOW_NAME: str,
    names.TOTAL_MODEL_CALLS: _Count,
    names.TOTAL_BY_MODEL: str,
    names.TOTAL_FAULTED: bool,
    names.TOTAL_UNSEEN_HOSTS: list[str],
    names.TOTAL_HANDOFF_GAPS: list[str],
    names.PAUSED_AT: str,
    names.RESUMED_FROM: list[str],
    names.BUDGET_EXHAUSTED: bool,
    names.BUDGET_STATE: str,
    names.BUDGET_NAME: str,
    names.BUDGET_DIMENSION: str,
    names.BUDGET_ACTION: str,
    names.BUDGET_KEY: str,
    names.BUDGET_CAUSE: str,
    names.BUDGET_USED: _Limit,
    names.BUDGET_MAX: _Limit,
}

# This struct has an optional field for each attribute. One conversion to it checks them all, which is several times as
# fast as a loop.
_AllAttributes = msgspec.defstruct(
    "_AllAttributes",
    [(f"field_{index}", expected_type, None) for index, expected_type in enumerate(_ALL_TYPES.values())],
    rename={f"field_{index}": name for index, name in enumerate(_ALL_TYPES)},
    gc=False,
)


class _ModelShare(Struct):
    """One model's part of a call that billed several models."""

    input_tokens: _Count
    output_tokens: _Count
    cache_read_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    estimated_tokens: _Count = 0
    model_calls: _Count = 0
    cost_usd: _Amount | None = None


class _PricingFacts(Struct):
    """The facts that a call's price depends on, beyond its other attributes."""

    stated: bool = False
    tier: str | None = None
    speed: str | None = None
    region: str | None = None
    seller: str | None = None
    parts: list[Usage] = []


# These attributes are strings that hold JSON of the given type.
_JSON_TYPES: Mapping[str, Any] = {
    names.USAGE_BY_MODEL: dict[str, _ModelShare],
    names.USAGE_UNITS: dict[str, _Amount],
    names.USAGE_PRICING: _PricingFacts,
}


def clear_bad_values(attributes: dict[str, Any]) -> list[str]:
    """Set each of a span's attributes that is of the wrong type or size to None, and return their names."""
    bad_names = []
    if not _has_type(attributes, _AllAttributes):
        for name, expected_type in _ALL_TYPES.items():
            if name in attributes and not _has_type(attributes[name], expected_type):
                bad_names.append(name)

    if isinstance(attributes.get(names.USAGE_BY_MODEL), str) and has_bad_json(attributes, names.USAGE_BY_MODEL):
        bad_names.append(names.USAGE_BY_MODEL)

    for name in bad_names:
        attributes[name] = None
    return bad_names


def has_bad_json(attributes: Mapping[str, Any], name: str) -> bool:
    """Return whether an attribute that holds JSON is there and cannot be used, as when a length limit has cut it."""
    if name not in attributes:
        return False

    try:
        parsed = json.loads(
            attributes[name],
            parse_int=_parse_amount,
            parse_float=_parse_amount,
            parse_constant=_parse_amount,
        )
    except (TypeError, *DECODE_ERRORS):
        return True
    return not _has_type(parsed, _JSON_TYPES[name])


def _parse_amount(text: str) -> object:
    number = json.loads(text)
    if as_amount(number) is None:
        raise ValueError("not a count or a price")
    return number


def _has_type(value: object, expected_type: Any) -> bool:
    try:
        msgspec.convert(value, expected_type)
    except DECODE_ERRORS:
        return False
    return True
