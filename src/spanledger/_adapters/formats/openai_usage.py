"""Reads the `usage` object of OpenAI's APIs, and of the servers that imitate them."""

from ..._core.facts import Reply, Usage
from . import stated_cost
from .base import MAX_UNIT_NAME
from .json_values import Json, as_dict, count, number, text

PREVIEW_SEARCHES = "preview_web_searches"
"""The unit for the preview of web search on GPT-4 models, which costs more than the price list's rate for a search."""

# A usage object with only these keys needs no search for the keys of other vendors.
_OPENAI_KEYS = {
    "prompt_tokens",
    "prompt_tokens_details",
    "completion_tokens",
    "completion_tokens_details",
    "input_tokens",
    "input_tokens_details",
    "output_tokens",
    "output_tokens_details",
    "total_tokens",
}
_CACHE_READ_KEYS = ("prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens", "num_cached_tokens")
# The plain rate for cache writes covers the first two lifetimes, and the third has a rate of its own.
_PRICED_LIFETIMES = ("ttl_5m_tokens", "ttl_30m_tokens", "ttl_1h_tokens")


def read_usage(reply: Reply, usage: Json, *, output_expected: bool = True) -> None:
    """Set the reply's usage from a `usage` object, and its tier and cost if the object has them.

    Pass `output_expected=False` where a missing count of output means 0, as it does for embeddings.
    """
    input_tokens = count(usage.get("prompt_tokens"))
    if input_tokens is None:
        input_tokens = count(usage.get("input_tokens"))
    output_tokens = count(usage.get("completion_tokens"))
    if output_tokens is None:
        output_tokens = count(usage.get("output_tokens"))
    total = count(usage.get("total_tokens"))

    # A total with neither count can be taken for the input, but only as an estimate.
    has_a_count = input_tokens is not None or output_tokens is not None
    if output_tokens is None and not output_expected:
        output_tokens = 0

    if total is not None and input_tokens is not None:
        # Some servers count thinking only in the total.
        if output_tokens is None or output_tokens < total - input_tokens:
            output_tokens = max(0, total - input_tokens)
    elif total is not None and output_tokens is not None:
        input_tokens = max(0, total - output_tokens)

    if not _OPENAI_KEYS.issuperset(usage):
        reply.tier = text(usage.get("service_tier")) or reply.tier  # Mistral puts the tier in the usage.
        cost = stated_cost.in_fields(usage)
        if cost is not None:
            reply.stated_cost = cost

    if input_tokens is not None or output_tokens is not None:
        reply.usage = [_with_details(input_tokens or 0, output_tokens or 0, usage)]
        reply.final_usage = has_a_count and input_tokens is not None and output_tokens is not None


def _first_count(fields: Json, *keys: str) -> int:
    """Return the count under the first of `keys` that has one, or 0."""
    for key in keys:
        if key in fields:
            found = count(fields[key])
            if found is not None:
                return found
    return 0


def _with_details(input_tokens: int, output_tokens: int, usage: Json) -> Usage:
    """Return a `Usage` with these totals, and with the details that `usage` has under any vendor's keys."""
    input_details = as_dict(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    output_details = as_dict(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    has_details = any(input_details.values()) or any(output_details.values())
    if not has_details and _OPENAI_KEYS.issuperset(usage):
        return Usage(input_tokens, output_tokens)

    cache_write = _first_count(input_details, "cache_write_tokens", "cache_creation_tokens")
    if not cache_write:
        cache_write = _first_count(usage, "cache_creation_input_tokens")

    cache_write_1h = _first_count(as_dict(input_details.get("cache_write_tokens_details")), "ttl_1h_tokens")
    if not cache_write_1h:
        creation_details = as_dict(input_details.get("cache_creation_token_details"))
        cache_write_1h = _first_count(creation_details, "ephemeral_1h_input_tokens")

    web_searches = (
        _first_count(as_dict(usage.get("server_tool_use")), "web_search_requests")
        or _first_count(input_details, "web_search_requests")
        or _first_count(usage, "num_search_queries")
    )

    return Usage(
        input=input_tokens,
        output=output_tokens,
        cache_read=count(input_details.get("cached_tokens")) or _first_count(usage, *_CACHE_READ_KEYS),
        cache_write=cache_write,
        cache_write_1h=cache_write_1h,
        reasoning=count(output_details.get("reasoning_tokens")) or _first_count(usage, "reasoning_tokens"),
        input_audio=_first_count(input_details, "audio_tokens"),
        output_audio=_first_count(output_details, "audio_tokens"),
        web_searches=web_searches,
        units=_other_units(input_tokens, output_tokens, input_details, output_details, usage) or None,
    )


def _other_units(
    input_tokens: int, output_tokens: int, input_details: Json, output_details: Json, usage: Json
) -> dict[str, float]:
    """Return the billed amounts for which `Usage` has no field, by unit."""
    units: dict[str, float] = {
        "input_image_tokens": min(_first_count(input_details, "image_tokens"), input_tokens),
        "input_video_tokens": min(_first_count(input_details, "video_tokens"), input_tokens),
        "output_image_tokens": min(_first_count(output_details, "image_tokens"), output_tokens),
        "output_video_tokens": min(_first_count(output_details, "video_tokens"), output_tokens),
        "input_audio_seconds": number(usage.get("prompt_audio_seconds")) or 0,
        "output_citation_tokens": _first_count(usage, "citation_tokens"),
        "search_sources": _first_count(usage, "num_sources_used"),
    }
    for key, tokens in as_dict(input_details.get("cache_write_tokens_details")).items():
        if key not in _PRICED_LIFETIMES:
            lifetime = key.removeprefix("ttl_")[:MAX_UNIT_NAME]
            units[f"cache_write_{lifetime}"] = count(tokens) or 0
    return {unit: amount for unit, amount in units.items() if amount}
