"""The types that reports expect of the attributes of our own spans, and what happens to a value of another."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from .._core.facts import Usage
from .._otel import names
from .otlp import UNREADABLE
from .spend import amount

_MOST = 10**12  # No call has as many tokens, or costs as many dollars.
_Count = Annotated[int, Meta(ge=0, le=_MOST)] | Annotated[float, Meta(ge=0, le=_MOST, multiple_of=1)]
_Amount = Annotated[float, Meta(ge=0, le=_MOST)]
_Limit = Annotated[float, Meta(ge=0)]

OF_SPEND: Mapping[str, Any] = {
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
"""Without one of these, a call's own figures are in doubt."""
_TYPES: Mapping[str, Any] = {
    **OF_SPEND,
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
# One conversion checks them all, which is several times as fast as a loop.
_Checked = msgspec.defstruct(
    "_Checked",
    [(f"field_{place}", kind, None) for place, kind in enumerate(_TYPES.values())],
    rename={f"field_{place}": name for place, name in enumerate(_TYPES)},
    gc=False,
)


class _Share(Struct):
    """One model's part of a call that billed several."""

    input_tokens: _Count
    output_tokens: _Count
    cache_read_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    estimated_tokens: _Count = 0
    model_calls: _Count = 0
    cost_usd: _Amount | None = None


class _Pricing(Struct):
    """What a call's price depends on beyond its other attributes."""

    stated: bool = False
    tier: str | None = None
    speed: str | None = None
    region: str | None = None
    seller: str | None = None
    parts: list[Usage] = []


_IN_JSON: Mapping[str, Any] = {
    names.USAGE_BY_MODEL: dict[str, _Share],
    names.USAGE_UNITS: dict[str, _Amount],
    names.USAGE_PRICING: _Pricing,
}


def clear_bad_values(attributes: dict[str, Any]) -> list[str]:
    """Set each of a span's attributes that is of the wrong type or size to None, and return their names."""
    bad = []
    if not _is_a(_Checked, attributes):
        bad = [name for name, kind in _TYPES.items() if name in attributes and not _is_a(kind, attributes[name])]
    if isinstance(attributes.get(names.USAGE_BY_MODEL), str) and has_bad_json(attributes, names.USAGE_BY_MODEL):
        bad.append(names.USAGE_BY_MODEL)
    for name in bad:
        attributes[name] = None
    return bad


def has_bad_json(attributes: Mapping[str, Any], name: str) -> bool:
    """Return whether an attribute that holds JSON is there and cannot be used, as when a length limit has cut it."""
    if name not in attributes:
        return False
    try:
        plain = json.loads(attributes[name], parse_int=_number, parse_float=_number, parse_constant=_number)
    except (TypeError, *UNREADABLE):
        return True
    return not _is_a(_IN_JSON[name], plain)


def _number(text: str) -> object:
    number = json.loads(text)
    if amount(number) is None:
        raise ValueError("not a count or a price")
    return number


def _is_a(kind: Any, value: object) -> bool:
    try:
        msgspec.convert(value, kind)
    except UNREADABLE:
        return False
    return True
