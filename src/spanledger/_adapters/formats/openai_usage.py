"""The `usage` object of OpenAI's APIs, and of the servers that imitate them."""

from __future__ import annotations

from ..._core.facts import Reply, Usage
from . import stated_cost
from .json_values import Json, count, table

PREVIEW_SEARCHES = "preview_web_searches"
"""The preview of web search costs more on GPT-4 models than the one rate that the list has for a search."""

_OPENAI_KEYS = {"total_tokens"} | {
    f"{part}_tokens{more}" for part in ("prompt", "completion", "input", "output") for more in ("", "_details")
}
_CACHE_HIT_KEYS = ("prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens", "num_cached_tokens")
_SHORT_LIFETIMES = ("ttl_5m_tokens", "ttl_30m_tokens")  # which the plain rate for cache writes is for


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
    if not _OPENAI_KEYS.issuperset(usage) and (cost := stated_cost.in_fields(usage)) is not None:
        reply.stated_cost = cost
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
        cache_write_1h=_first(table(read.get("cache_write_tokens_details")), "ttl_1h_tokens")
        or _first(table(read.get("cache_creation_token_details")), "ephemeral_1h_input_tokens"),
        web_searches=_first(table(usage.get("server_tool_use")), "web_search_requests")
        or _first(read, "web_search_requests")
        or _first(usage, "num_search_queries"),
        units=_units(given, written, read, wrote, usage) or None,
    )


def _units(given: int, written: int, read: Json, wrote: Json, usage: Json) -> dict[str, int]:
    units = {
        "input_image_tokens": min(_first(read, "image_tokens"), given),
        "input_video_tokens": min(_first(read, "video_tokens"), given),
        "output_image_tokens": min(_first(wrote, "image_tokens"), written),
        "output_video_tokens": min(_first(wrote, "video_tokens"), written),
        "output_citation_tokens": _first(usage, "citation_tokens"),
        "search_sources": _first(usage, "num_sources_used"),
    }
    for lifetime, tokens in table(read.get("cache_write_tokens_details")).items():
        if lifetime not in (*_SHORT_LIFETIMES, "ttl_1h_tokens"):
            units[f"cache_write_{lifetime.removeprefix('ttl_')[:40]}"] = count(tokens) or 0
    return {unit: amount for unit, amount in units.items() if amount}
