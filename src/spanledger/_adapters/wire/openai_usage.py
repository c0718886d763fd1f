"""The `usage` object of OpenAI's APIs, and of the servers that imitate them."""

from __future__ import annotations

from ..._core.facts import PICO, Reply, Usage
from .values import Json, count, number, table

_OPENAI_KEYS = {"total_tokens"} | {
    f"{part}_tokens{more}" for part in ("prompt", "completion", "input", "output") for more in ("", "_details")
}
_CACHE_HIT_KEYS = ("prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens", "num_cached_tokens")


def _first(usage: Json, *names: str) -> int:
    for name in names:
        if name in usage and (found := count(usage[name])) is not None:
            return found
    return 0


def read_usage(reply: Reply, usage: Json, *, output_expected: bool = True) -> None:
    if (given := count(usage.get("prompt_tokens"))) is None:
        given = count(usage.get("input_tokens"))
    if (written := count(usage.get("completion_tokens"))) is None:
        written = count(usage.get("output_tokens"))
    total = count(usage.get("total_tokens"))
    stated = given is not None or written is not None  # A bare total is taken for the input, as an estimate.
    if written is None and not output_expected:
        written = 0
    if total is not None and given is not None:
        if written is None or written < total - given:  # Some servers show thinking tokens only in the total.
            written = max(0, total - given)
    elif total is not None and written is not None:
        given = max(0, total - written)
    if given is not None or written is not None:
        reply.usage = [_with_details(given or 0, written or 0, usage)]
        reply.final_usage = stated and given is not None and written is not None


def _with_details(given: int, written: int, usage: Json) -> Usage:
    read = table(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    wrote = table(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    if not (any(read.values()) or any(wrote.values())) and _OPENAI_KEYS.issuperset(usage):
        return Usage(given, written)
    return Usage(
        input=given,
        output=written,
        cache_read=count(read.get("cached_tokens")) or _first(usage, *_CACHE_HIT_KEYS),
        cache_write=_first(read, "cache_write_tokens", "cache_creation_tokens")
        or _first(usage, "cache_creation_input_tokens"),
        reasoning=count(wrote.get("reasoning_tokens")) or _first(usage, "reasoning_tokens"),
        input_audio=_first(read, "audio_tokens"),
        output_audio=_first(wrote, "audio_tokens"),
        stated_cost=_stated_cost(usage) if "cost" in usage else None,
    )


def _stated_cost(usage: Json) -> int | None:
    cost = number(table(usage["cost"]).get("total_cost", usage["cost"]))
    if cost is not None and usage.get("is_byok") is True:
        # With the user's own provider key, OpenRouter's `cost` is its fee alone.
        cost += number(table(usage.get("cost_details")).get("upstream_inference_cost")) or 0
    return None if cost is None else round(cost * PICO)
