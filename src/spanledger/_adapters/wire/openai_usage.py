"""The `usage` object of OpenAI's APIs, and of the servers that imitate them."""

from __future__ import annotations

from ..._core.facts import PICO, Reply, Usage
from .values import Json, count, number, table

_OPENAI_KEYS = {"total_tokens"} | {
    f"{part}_tokens{more}" for part in ("prompt", "completion", "input", "output") for more in ("", "_details")
}
_CACHE_HIT_KEYS = ("prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens", "num_cached_tokens")


def _first(usage: Json, *names: str) -> int | None:
    for name in names:
        if name in usage and (found := count(usage[name])) is not None:
            return found
    return None


def read_usage(reply: Reply, usage: Json, *, output_expected: bool = True) -> None:
    given = _first(usage, "prompt_tokens", "input_tokens")
    written = _first(usage, "completion_tokens", "output_tokens")
    total = count(usage.get("total_tokens"))
    stated = given is not None or written is not None  # A bare total is taken for the input, as an estimate.
    if written is None and not output_expected:
        written = 0
    if total is not None and given is not None:
        written = max(written or 0, total - given)  # Some servers show thinking tokens only in the total.
    elif total is not None and written is not None:
        given = max(0, total - written)
    if given is None and written is None:
        return
    read = table(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    wrote = table(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    cached = count(read.get("cached_tokens"))
    cache_write = _first(read, "cache_write_tokens", "cache_creation_tokens")
    reasoning = count(wrote.get("reasoning_tokens"))
    if not usage.keys() <= _OPENAI_KEYS:
        cached = cached or _first(usage, *_CACHE_HIT_KEYS)
        cache_write = cache_write or count(usage.get("cache_creation_input_tokens"))
        reasoning = reasoning or count(usage.get("reasoning_tokens"))
    reply.usage = [
        Usage(
            input=given or 0,
            output=written or 0,
            cache_read=cached or 0,
            cache_write=cache_write or 0,
            reasoning=reasoning or 0,
            input_audio=count(read.get("audio_tokens")) or 0,
            output_audio=count(wrote.get("audio_tokens")) or 0,
            stated_cost=_stated_cost(usage) if "cost" in usage else None,
        )
    ]
    reply.final_usage = stated and given is not None and written is not None


def _stated_cost(usage: Json) -> int | None:
    cost = number(table(usage["cost"]).get("total_cost", usage["cost"]))
    if cost is not None and usage.get("is_byok") is True:
        # With the user's own provider key, OpenRouter's `cost` is its fee alone.
        cost += number(table(usage.get("cost_details")).get("upstream_inference_cost")) or 0
    return None if cost is None else round(cost * PICO)
