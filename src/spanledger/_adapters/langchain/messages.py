"""Reads LangChain's messages: their text, tool calls, usage and finish reasons."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.facts import Answers, Reply, ToolRequest, Usage
from ..._core.finish_reasons import PAUSED, REFUSAL
from ..formats import stated_cost
from ..formats.base import WireFormat, flag_early_refusal
from ..formats.gemini_usage import billed_searches
from ..formats.json_values import Json, as_dict, as_dicts, count, field, items, text
from ..formats.modalities import flag_unpriced_media
from ..formats.openai_usage import read_usage

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "finishReason", "completionReason")
_MEDIA_BLOCKS = ("image", "image_url", "audio", "video", "media")
_TIERS = ("priority", "flex")
_MADE_UP_ID_PREFIXES = ("lc_", "run-")  # LangChain makes up an id for a reply that came without one.
_ROLES = {"human": "user", "ai": "assistant"}


def as_prompt(model_input: object) -> object:
    """Return the messages or the text in the input to a model's `stream`.

    The input is not converted as the model will convert it, because that could use up an iterator.
    """
    # A prompt value holds either messages or text.
    prompt = getattr(model_input, "messages", None) or text(getattr(model_input, "text", None)) or model_input
    if not isinstance(prompt, list):
        return prompt

    messages = []
    for message in prompt:
        if type(message) is tuple and len(message) == 2 and text(message[0]):
            role, content = message
            messages.append({"role": _ROLES.get(role, role), "content": content})
        else:
            messages.append(message)
    return messages


def answers_in(messages: object) -> Answers:
    """Return the tool calls that are answered after the model's last message, and whether each answer is an error."""
    answers = {}
    for message in reversed(items(messages)):
        fields = message if isinstance(message, dict) else getattr(message, "__dict__", {})
        role = fields.get("role") or fields.get("type")
        if role in ("ai", "AIMessageChunk", "assistant"):
            break
        if role in ("tool", "ToolMessageChunk"):
            call_id = text(fields.get("tool_call_id"))
            if call_id:
                answers[call_id] = fields.get("status") == "error"
    return answers


def tool_requests(message: object) -> list[ToolRequest]:
    """Return the tool calls that a message asks for, including those that LangChain could not parse."""
    requests = []
    for key in ("tool_calls", "invalid_tool_calls"):
        for call in as_dicts(field(message, key)):
            call_id = text(call.get("id"))
            name = text(call.get("name")) or ""
            requests.append(ToolRequest(call_id, name, call.get("args")))
    return requests


def asked_with(messages: object, call_id: str | None) -> Sequence[ToolRequest]:
    """Return all the tool calls of the latest reply that asked for tools, or none if `call_id` is not among them."""
    for message in reversed(items(messages)):
        requests = tool_requests(message)
        if requests:
            has_call = any(request.id == call_id for request in requests)
            return requests if has_call else ()
    return ()


def read_message(reply: Reply, message: Any, *other_metadata: object) -> None:
    """Add a message, or one chunk of a message, to `reply`. A text model's message is a plain string."""
    content = getattr(message, "content", message)
    if isinstance(content, str):
        read_block(reply, content)
    else:
        for block in items(content):
            read_block(reply, block)

    message_id = text(getattr(message, "id", None))
    if message_id and not message_id.startswith(_MADE_UP_ID_PREFIXES):
        reply.id = message_id
    read_metadata(reply, *other_metadata, getattr(message, "response_metadata", None))

    usage = as_dict(getattr(message, "usage_metadata", None))
    if usage:
        add_usage(reply, usage)

    extra_fields = as_dict(getattr(message, "additional_kwargs", None))
    if text(extra_fields.get("refusal")):
        reply.hint(REFUSAL)


def read_block(reply: Reply, block: object) -> None:
    """Add one block of a message's content to `reply`. The block is a string or a dictionary."""
    fields = as_dict(block)
    if fields.get("type") == "refusal":
        reply.hint(REFUSAL)

    block_text = text(block) or text(fields.get("text"))
    if block_text:
        reply.text.append(block_text)
        return
    thinking = text(fields.get("reasoning")) or text(fields.get("thinking"))
    if thinking:
        reply.thinking.append(thinking)


def read_metadata(reply: Reply, *sources: object) -> None:
    """Read a reply's model, id, tier, finish reason and stated cost from dictionaries of metadata. Later ones win."""
    for source in sources:
        metadata = as_dict(source)
        if not metadata:
            continue

        model = metadata.get("model_name") or metadata.get("model") or metadata.get("model_id")
        reply.model = text(model) or reply.model
        reply.id = text(metadata.get("id")) or reply.id

        bedrock_tier = as_dict(metadata.get("serviceTier")).get("type")
        reply.tier = text(bedrock_tier) or text(metadata.get("service_tier")) or reply.tier
        if as_dict(metadata.get("performanceConfig")).get("latency") == "optimized":
            reply.speed = "optimized"

        reasons = read_ending(reply, metadata)
        if reasons:
            reply.finish_reasons = reasons

        for fields in (metadata, as_dict(metadata.get("token_usage")), as_dict(metadata.get("usage"))):
            cost = stated_cost.in_fields(fields)
            if cost is not None:
                reply.stated_cost = cost

        headers = as_dict(metadata.get("headers"))
        if headers:
            WireFormat.read_headers(reply, headers, streamed=False)


def read_ending(reply: Reply, metadata: Json) -> list[str]:
    """Return the finish reason in `metadata` as a list of at most one, and give `reply` any other sign of its end."""
    normalized_reason = metadata.get("normalized_finish_reason")
    reply.hint(normalized_reason)
    reply.hint(metadata.get("native_finish_reason"))
    if metadata.get("finish_state") == "suspended":
        reply.hint(PAUSED)
    if metadata.get("status") in ("incomplete", "cancelled"):  # These are statuses of OpenAI's Responses API.
        reply.hint(as_dict(metadata.get("incomplete_details")).get("reason"))
        reply.hint(metadata["status"])
    if as_dict(metadata.get("prompt_feedback")).get("block_reason"):  # Gemini has blocked the prompt.
        reply.hint(REFUSAL)

    for key in _FINISH_KEYS:
        reason = text(metadata.get(key))
        if reason:
            return [reason]
    if normalized_reason == "other":
        return ["other"]
    return []


def units_in(message: object) -> dict[str, int]:
    """Count the web searches and the media that a message shows. They are billed, but its usage leaves them out."""
    metadata = as_dict(getattr(message, "response_metadata", None))
    grounding = as_dict(metadata.get("grounding_metadata"))
    queries = {*items(grounding.get("web_search_queries")), *items(grounding.get("image_search_queries"))}
    queries.discard("")

    media = 0
    for block in as_dicts(getattr(message, "content", None)):
        if block.get("type") in _MEDIA_BLOCKS:
            media += 1
    if "audio" in as_dict(getattr(message, "additional_kwargs", None)):
        media += 1

    units = {}
    if queries:
        units["searches"] = len(queries)
    if media:
        units["media"] = media
    return units


def add_units(reply: Reply, units: Mapping[str, int]) -> None:
    """Add the counts from `units_in` to the usage of a reply that has ended."""
    usage = reply.usage[0]
    searches = units.get("searches")
    if searches:
        usage.web_searches = billed_searches(searches, reply.model)
    flag_unpriced_media(usage, units.get("media", 0))
    flag_early_refusal(reply)


def add_usage(reply: Reply, usage: Json) -> None:
    """Add a message's `usage_metadata` to the reply's usage. LangChain's chunks hold increments, not totals."""
    input_tokens = count(usage.get("input_tokens"))
    output_tokens = count(usage.get("output_tokens"))
    if input_tokens is None and output_tokens is None:
        return

    # Whatever the total has beyond the input is output, even if `output_tokens` leaves it out.
    input_tokens = input_tokens or 0
    total_tokens = count(usage.get("total_tokens")) or 0
    output_tokens = max(output_tokens or 0, total_tokens - input_tokens)

    input_details = as_dict(usage.get("input_token_details"))
    output_details = as_dict(usage.get("output_token_details"))
    cache_write_5m = _detail(input_details, "ephemeral_5m_input_tokens")
    cache_write_1h = _detail(input_details, "ephemeral_1h_input_tokens")
    cache_write = _detail(input_details, "cache_creation") or (cache_write_5m + cache_write_1h)

    known = reply.usage[0] if reply.usage else Usage()
    summed = Usage(
        input=known.input + input_tokens,
        output=known.output + output_tokens,
        cache_read=known.cache_read + _detail(input_details, "cache_read"),
        cache_write=known.cache_write + cache_write,
        cache_write_1h=known.cache_write_1h + cache_write_1h,
        reasoning=known.reasoning + _detail(output_details, "reasoning"),
        input_audio=known.input_audio + _detail(input_details, "audio"),
        output_audio=known.output_audio + _detail(output_details, "audio"),
        units=known.units,
    )
    summed.add_unit("input_image_tokens", _detail(input_details, "image"))
    summed.add_unit("output_image_tokens", _detail(output_details, "image"))
    reply.usage = [summed]


def read_provider_usage(reply: Reply, *sources: object) -> None:
    """Read the provider's own usage object from dictionaries of metadata.

    A text model has no other usage. For a chat model, it adds what is billed and is missing from LangChain's usage.
    """
    for source in sources:
        metadata = as_dict(source)
        for key in ("token_usage", "usage", "usage_metadata"):
            usage = as_dict(metadata.get(key))
            if not usage:
                continue
            if not reply.usage:
                read_usage(reply, usage)
                continue

            provider_reply = Reply()
            read_usage(provider_reply, usage)
            reply.region = text(usage.get("inference_geo")) or reply.region
            known = reply.usage[0]
            for provider_usage in provider_reply.usage:
                known.web_searches = provider_usage.web_searches
                known.units = provider_usage.units or known.units


def _detail(details: Json, name: str) -> int:
    """Return one count from a usage's details. On some service tiers its key has the tier in front."""
    if not details:
        return 0
    total = count(details.get(name)) or 0
    for tier in _TIERS:
        total += count(details.get(f"{tier}_{name}")) or 0
    return total
