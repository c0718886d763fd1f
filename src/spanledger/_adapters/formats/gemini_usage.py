"""Converts Gemini's token counts, for all of its APIs.

Gemini counts thoughts apart from the answer, though they are output. It counts the prompts of its own tools apart from
the app's prompt, though they are input.
"""

import re
from collections import Counter
from typing import NamedTuple

from ..._core.facts import Usage
from .json_values import Json, as_dicts, count, text
from .modalities import TokensByModality, add_modalities


class UsageKeys(NamedTuple):
    """The keys under which one of Gemini's APIs reports its counts. Each of the details splits a count by modality."""

    prompt: str
    tool_prompts: str
    cached: str
    answer: str
    thoughts: str
    total: str
    prompt_details: str
    tool_prompts_details: str
    cached_details: str
    answer_details: str


def is_billed_by_the_prompt(model: str | None) -> bool:
    """Return whether a prompt pays one fee however many searches it makes, as it does before Gemini 3."""
    return re.search(r"gemini-[12]\.", model or "") is not None


def billed_searches(queries: int, model: str | None) -> int:
    """Return how many searches are billed for a reply that ran this many queries."""
    if is_billed_by_the_prompt(model):
        return min(queries, 1)
    return queries


def tier_of(value: object) -> str | None:
    """Return the tier that the Gemini API's `serviceTier` or Vertex's `trafficType` names, or None."""
    name = (text(value) or "").lower()
    tier = re.sub(r"^(service_tier|traffic_type|on_demand)_", "", name)
    return None if tier in ("", "unspecified") else tier


def usage_of(counts: Json, keys: UsageKeys) -> Usage | None:
    """Convert one of Gemini's usage objects, or return None if it has no count for the prompt.

    Gemini leaves out any other count that is 0, but never that of the prompt.
    """
    prompt = count(counts.get(keys.prompt))
    if prompt is None:
        return None
    tool_prompts = count(counts.get(keys.tool_prompts)) or 0
    cached = count(counts.get(keys.cached)) or 0
    answer = count(counts.get(keys.answer)) or 0
    thoughts = count(counts.get(keys.thoughts)) or 0
    total = count(counts.get(keys.total)) or 0

    input_tokens = prompt + tool_prompts
    output_tokens = max(answer + thoughts, total - input_tokens)
    usage = Usage(input_tokens, output_tokens, cache_read=cached, reasoning=thoughts)

    in_prompt = Counter(by_modality(counts.get(keys.prompt_details)))
    in_tool_prompts = Counter(by_modality(counts.get(keys.tool_prompts_details)))
    add_modalities(
        usage,
        inputs=in_prompt + in_tool_prompts,
        cached=by_modality(counts.get(keys.cached_details)),
        outputs=by_modality(counts.get(keys.answer_details)),
    )
    return usage


def by_modality(details: object) -> TokensByModality:
    """Convert a list of objects such as `{"modality": "AUDIO", "tokenCount": 5}`."""
    tokens = {}
    for detail in as_dicts(details):
        modality = str(detail.get("modality")).lower()
        tokens[modality] = count(detail.get("tokenCount", detail.get("tokens"))) or 0
    return tokens
