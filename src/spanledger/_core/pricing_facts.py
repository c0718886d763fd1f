"""Writes and reads the attribute `spanledger.usage.pricing`, which lets a report price a call again.

The attribute holds, as JSON, what the call's price depends on beyond the span's other attributes.
"""

import json
from dataclasses import asdict
from typing import Any

from . import price_list
from .facts import Endpoint, Reply, Usage
from .ledger import Entry

_USAGE_DEFAULTS = asdict(Usage())


def encode(entry: Entry, reply: Reply, endpoint: Endpoint) -> str | None:
    """Return the attribute's value for a call, or None if the span's other attributes are enough to price the call."""
    if not entry.charges:
        return None
    # The costs are compared because an estimate may not have used the stated one.
    if reply.stated_cost is not None and entry.charges[-1].cost == reply.stated_cost:
        return '{"stated":true}'

    facts: dict[str, object] = {}
    if reply.tier not in price_list.STANDARD:
        facts["tier"] = reply.tier
    if reply.speed not in price_list.STANDARD:
        facts["speed"] = reply.speed
    if reply.region not in price_list.ANY_REGION:
        facts["region"] = reply.region
    if endpoint.url:
        seller = price_list.seller_by_path(endpoint.url)
        if seller:
            facts["seller"] = seller

    # The usage is written out in full if the span's other attributes leave out some of it. They have no place for the
    # rare fields, and they give an estimate only as its input and output.
    usage = entry.charges[0].usage
    has_rare_fields = usage.cache_write_1h or usage.input_range or usage.model or usage.stated_cost is not None
    is_detailed_estimate = entry.source == "estimated" and (usage.cache_read or usage.cache_write or usage.reasoning)
    if has_rare_fields or is_detailed_estimate or len(entry.charges) > 1:
        facts["parts"] = [_fields_that_are_set(charge.usage) for charge in entry.charges]

    if not facts:
        return None
    return json.dumps(facts, separators=(",", ":"))


def decode(text: str, model: str | None, usage: Usage, endpoint: Endpoint) -> tuple[Reply, Endpoint] | None:
    """Return the reply and the endpoint by which to price a call again, or None if its response stated the cost.

    `text` is the attribute's value. `model`, `usage` and `endpoint` come from the span's other attributes.
    """
    facts = json.loads(text)
    if facts.get("stated"):
        return None

    parts = [Usage(**part) for part in facts.get("parts", ())]
    reply = Reply(
        model=model,
        tier=facts.get("tier"),
        speed=facts.get("speed"),
        region=facts.get("region"),
        usage=parts or [usage],
    )
    seller = facts.get("seller", endpoint.provider)
    return reply, endpoint._replace(provider=seller)


def _fields_that_are_set(usage: Usage) -> dict[str, Any]:
    return {name: value for name, value in asdict(usage).items() if value != _USAGE_DEFAULTS[name]}
