"""Reads LangChain's messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._core.facts import Answers, Reply, ToolRequest, Usage
from ..wire.openai_usage import read_usage
from ..wire.values import Json, count, field, items, table, tables, text

_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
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
    calls = (*tables(field(message, "tool_calls")), *tables(field(message, "invalid_tool_calls")))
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
    if usage := table(getattr(message, "usage_metadata", None)):
        add_usage(reply, usage)


def read_block(reply: Reply, block: object) -> None:
    fields = table(block)
    if said := text(block) or text(fields.get("text")):
        reply.text.append(said)
    elif thought := text(fields.get("reasoning")) or text(fields.get("thinking")):
        reply.thinking.append(thought)


def read_metadata(reply: Reply, *infos: object) -> None:
    for info in filter(None, map(table, infos)):
        reply.model = text(info.get("model_name") or info.get("model") or info.get("model_id")) or reply.model
        reply.id, reply.tier = text(info.get("id")) or reply.id, text(info.get("service_tier")) or reply.tier
        for key in _FINISH_KEYS:
            if reason := text(info.get(key)):
                reply.finish_reasons = [reason]


def add_usage(reply: Reply, usage: Json) -> None:
    given, written = count(usage.get("input_tokens")), count(usage.get("output_tokens"))
    if given is None and written is None:
        return
    read, wrote = table(usage.get("input_token_details")), table(usage.get("output_token_details"))
    known = reply.usage[0] if reply.usage else Usage()
    lifetimes = _detail(read, "ephemeral_5m_input_tokens") + _detail(read, "ephemeral_1h_input_tokens")
    reply.usage = [
        Usage(
            input=known.input + (given or 0),
            output=known.output + max(written or 0, (count(usage.get("total_tokens")) or 0) - (given or 0)),
            cache_read=known.cache_read + _detail(read, "cache_read"),
            cache_write=known.cache_write + (_detail(read, "cache_creation") or lifetimes),
            cache_write_1h=known.cache_write_1h + _detail(read, "ephemeral_1h_input_tokens"),
            reasoning=known.reasoning + _detail(wrote, "reasoning"),
            input_audio=known.input_audio + _detail(read, "audio"),
            output_audio=known.output_audio + _detail(wrote, "audio"),
        )
    ]


def read_provider_usage(reply: Reply, *infos: object) -> None:
    """The provider's own object. Text models have no other, and it alone can hold a cost that a gateway states."""
    for info in map(table, infos):
        for key in ("token_usage", "usage", "usage_metadata"):
            usage = table(info.get(key))
            if usage and not reply.usage:
                read_usage(reply, usage)
            elif "cost" in usage:
                read_usage(stated := Reply(), usage)
                reply.usage[0].stated_cost = stated.usage[0].stated_cost if stated.usage else None


def _detail(details: Json, name: str) -> int:
    """On some service tiers the key has the tier in front."""
    return sum(count(details.get(key)) or 0 for key in (name, *(f"{tier}_{name}" for tier in _TIERS))) if details else 0
