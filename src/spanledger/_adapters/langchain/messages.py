"""Reads LangChain's messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.facts import Answers, Reply, ToolRequest, Usage
from ..._core.finish_reasons import PAUSED, REFUSAL
from ..formats import stated_cost
from ..formats.base import WireFormat, flag_early_refusal
from ..formats.gemini_usage import billed_searches
from ..formats.json_values import Json, as_dict, as_dicts, count, field, items, text
from ..formats.modalities import flag_untold_media
from ..formats.openai_usage import read_usage

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "finishReason", "completionReason")
_MEDIA_BLOCKS = ("image", "image_url", "audio", "video", "media")
_TIERS = ("priority", "flex")
_MADE_UP_IDS = ("lc_", "run-")  # LangChain's own, for a reply that came without one
_ROLES = {"human": "user", "ai": "assistant"}


def as_prompt(given: object) -> object:
    """What `stream` was given, without converting it as the model will: that may use up an iterator."""
    given = getattr(given, "messages", None) or text(getattr(given, "text", None)) or given
    if not isinstance(given, list):
        return given
    return [
        {"role": _ROLES.get(m[0], m[0]), "content": m[1]} if type(m) is tuple and len(m) == 2 and text(m[0]) else m
        for m in given
    ]


def answers_in(messages: object) -> Answers:
    """Looks no further back than the model's last message."""
    answers = {}
    for message in reversed(items(messages)):
        fields = message if isinstance(message, dict) else getattr(message, "__dict__", {})
        kind = fields.get("role") or fields.get("type")
        if kind in ("ai", "AIMessageChunk", "assistant"):
            break
        if kind in ("tool", "ToolMessageChunk") and (call_id := text(fields.get("tool_call_id"))):
            answers[call_id] = fields.get("status") == "error"
    return answers


def tool_requests(message: object) -> list[ToolRequest]:
    calls = (*as_dicts(field(message, "tool_calls")), *as_dicts(field(message, "invalid_tool_calls")))
    return [ToolRequest(text(call.get("id")), text(call.get("name")) or "", call.get("args")) for call in calls]


def asked_with(messages: object, call_id: str | None) -> Sequence[ToolRequest]:
    """All the calls of the latest reply that asked for tools, if this call is one of them."""
    for message in reversed(items(messages)):
        if requests := tool_requests(message):
            return requests if any(request.id == call_id for request in requests) else ()
    return ()


def read_message(reply: Reply, message: Any, *infos: object) -> None:
    """Add a message, or one chunk of it. LangChain's chunks hold increments of usage."""
    content = getattr(message, "content", message)
    for block in [content] if isinstance(content, str) else items(content):
        read_block(reply, block)
    if (id_ := text(getattr(message, "id", None))) and not id_.startswith(_MADE_UP_IDS):
        reply.id = id_
    read_metadata(reply, *infos, getattr(message, "response_metadata", None))
    if usage := as_dict(getattr(message, "usage_metadata", None)):
        add_usage(reply, usage)
    if text(as_dict(getattr(message, "additional_kwargs", None)).get("refusal")):
        reply.hint(REFUSAL)


def read_block(reply: Reply, block: object) -> None:
    fields = as_dict(block)
    if fields.get("type") == "refusal":
        reply.hint(REFUSAL)
    if said := text(block) or text(fields.get("text")):
        reply.text.append(said)
    elif thought := text(fields.get("reasoning")) or text(fields.get("thinking")):
        reply.thinking.append(thought)


def read_metadata(reply: Reply, *infos: object) -> None:
    for info in filter(None, map(as_dict, infos)):
        reply.model = text(info.get("model_name") or info.get("model") or info.get("model_id")) or reply.model
        reply.id, reply.tier = text(info.get("id")) or reply.id, text(info.get("service_tier")) or reply.tier
        reply.tier = text(as_dict(info.get("serviceTier")).get("type")) or reply.tier  # Bedrock's
        if as_dict(info.get("performanceConfig")).get("latency") == "optimized":
            reply.speed = "optimized"
        if reasons := read_ending(reply, info):
            reply.finish_reasons = reasons
        for fields in (info, *(as_dict(info.get(key)) for key in ("token_usage", "usage"))):
            if (cost := stated_cost.in_fields(fields)) is not None:
                reply.stated_cost = cost
        if headers := as_dict(info.get("headers")):
            WireFormat.read_headers(reply, headers, streamed=False)


def read_ending(reply: Reply, info: Json) -> list[str]:
    """Returns the finish reason, if there is one, and notes whatever else says how the reply ended."""
    reply.hint(info.get("normalized_finish_reason"))
    reply.hint(info.get("native_finish_reason"))
    if info.get("finish_state") == "suspended":
        reply.hint(PAUSED)
    if info.get("status") in ("incomplete", "cancelled"):  # of a Response
        reply.hint(as_dict(info.get("incomplete_details")).get("reason"))
        reply.hint(info["status"])
    if as_dict(info.get("prompt_feedback")).get("block_reason"):  # Gemini has blocked the prompt.
        reply.hint(REFUSAL)
    reasons = [reason for key in _FINISH_KEYS if (reason := text(info.get(key)))]
    return reasons[:1] or (["other"] if info.get("normalized_finish_reason") == "other" else [])


def units_in(message: object) -> dict[str, int]:
    """What a message shows to have been billed beside its tokens, where its usage does not say."""
    grounding = as_dict(as_dict(getattr(message, "response_metadata", None)).get("grounding_metadata"))
    queries = {query for key in ("web_search_queries", "image_search_queries") for query in items(grounding.get(key))}
    media = sum(block.get("type") in _MEDIA_BLOCKS for block in as_dicts(getattr(message, "content", None)))
    media += "audio" in as_dict(getattr(message, "additional_kwargs", None))
    return {unit: number for unit, number in (("searches", len(queries - {""})), ("media", media)) if number}


def add_units(reply: Reply, units: Mapping[str, int]) -> None:
    usage = reply.usage[0]
    if searches := units.get("searches"):
        usage.web_searches = billed_searches(searches, reply.model)
    flag_untold_media(usage, units.get("media", 0))
    flag_early_refusal(reply)


def add_usage(reply: Reply, usage: Json) -> None:
    given, written = count(usage.get("input_tokens")), count(usage.get("output_tokens"))
    if given is None and written is None:
        return
    read, wrote = as_dict(usage.get("input_token_details")), as_dict(usage.get("output_token_details"))
    known = reply.usage[0] if reply.usage else Usage()
    lifetimes = _detail(read, "ephemeral_5m_input_tokens") + _detail(read, "ephemeral_1h_input_tokens")
    summed = Usage(
        input=known.input + (given or 0),
        output=known.output + max(written or 0, (count(usage.get("total_tokens")) or 0) - (given or 0)),
        cache_read=known.cache_read + _detail(read, "cache_read"),
        cache_write=known.cache_write + (_detail(read, "cache_creation") or lifetimes),
        cache_write_1h=known.cache_write_1h + _detail(read, "ephemeral_1h_input_tokens"),
        reasoning=known.reasoning + _detail(wrote, "reasoning"),
        input_audio=known.input_audio + _detail(read, "audio"),
        output_audio=known.output_audio + _detail(wrote, "audio"),
        units=known.units,
    )
    summed.add_unit("input_image_tokens", _detail(read, "image"))
    summed.add_unit("output_image_tokens", _detail(wrote, "image"))
    reply.usage = [summed]


def read_provider_usage(reply: Reply, *infos: object) -> None:
    """The provider's own object. Text models have no other, and it alone shows some of what is billed."""
    for info in map(as_dict, infos):
        for key in ("token_usage", "usage", "usage_metadata"):
            usage = as_dict(info.get(key))
            if usage and not reply.usage:
                read_usage(reply, usage)
            elif usage:
                read_usage(own := Reply(), usage)
                reply.region = text(usage.get("inference_geo")) or reply.region
                for part in own.usage:
                    reply.usage[0].web_searches = part.web_searches
                    reply.usage[0].units = part.units or reply.usage[0].units


def _detail(details: Json, name: str) -> int:
    """On some service tiers the key has the tier in front."""
    return sum(count(details.get(key)) or 0 for key in (name, *(f"{tier}_{name}" for tier in _TIERS))) if details else 0
