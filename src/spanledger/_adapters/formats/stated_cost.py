"""Reads what gateways and providers say that they billed for a call."""

from ..._core.facts import PICO
from .json_values import Json, as_dict, number

_TICKS_PER_DOLLAR = 10**10  # xAI states its cost in ticks.
LITELLM_HEADER = "x-litellm-response-cost"
HEADERS = (LITELLM_HEADER, "x-edenai-cost")


def in_fields(fields: Json) -> int | None:
    """Return the picodollars stated in a `usage` object, a whole response or a framework's copy of either, or None."""
    ticks = fields.get("cost_in_usd_ticks")
    if type(ticks) is int and ticks >= 0:
        return ticks * (PICO // _TICKS_PER_DOLLAR)

    stated = fields.get("cost", fields.get("estimated_cost"))  # The second is DeepInfra's name for what it bills.
    if stated is None and "provider_metadata" in fields:  # Vercel's gateway puts the cost here.
        gateway = as_dict(as_dict(fields["provider_metadata"]).get("gateway"))
        stated = gateway.get("cost")
    if isinstance(stated, dict):
        currency = str(stated.get("currency") or "usd")
        if currency.lower() != "usd":
            return None
        stated = stated.get("total_cost", stated.get("usd"))

    cost = dollars(stated)
    if cost is None:
        return None

    # With the user's own provider key (`is_byok`), OpenRouter's `cost` is its fee alone. LangChain drops that flag.
    upstream_cost = dollars(as_dict(fields.get("cost_details")).get("upstream_inference_cost")) or 0
    if fields.get("is_byok", upstream_cost > cost) is True:
        cost += upstream_cost
    return round(cost * PICO)


def in_headers(headers: Json) -> int | None:
    """Return the picodollars stated in a response's headers, or None.

    Do not use this for a stream, whose headers are sent before its cost is known.
    """
    for name in HEADERS:
        cost = dollars(headers.get(name))
        if cost:  # A cost of 0 is ignored, as LiteLLM states that for a model that it does not know.
            return round(cost * PICO)
    return None


def dollars(value: object) -> float | None:
    """Return an amount that is given as a number or a string, or None if it is not a valid one."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return None
    return number(value)
