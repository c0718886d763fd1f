"""Reads LangChain's messages and configuration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._core.facts import Answers, Reply, ToolRequest, Usage
from ..._otel import names
from ..._runtime.wrapping import Arguments, Keywords
from ..wire.openai_usage import read_usage
from ..wire.values import Json, count, field, items, table, tables, text

_CONVERSATION_KEYS = ("thread_id", "session_id", "conversation_id")
_FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_TIERS = ("priority", "flex")


def argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def keys_of(*sources: object) -> dict[str, Any]:
    """Budget keys and the conversation, from metadata. Later sources win."""
    keys: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, Mapping):
            keys.update(source)
    for name in _CONVERSATION_KEYS:
        if keys.get(name) is not None:
            keys[names.CONVERSATION] = keys[name]
            break
    return keys


def keys_of_config(*configs: object) -> dict[str, Any]:
    sources: list[object] = []
    for config in map(table, configs):
        configurable = table(config.get("configurable"))
        sources += [{k: configurable[k] for k in _CONVERSATION_KEYS if k in configurable}, config.get("metadata")]
    return keys_of(*sources)


def answers_in(messages: object) -> Answers:
    """Looks no further back than the model's last message."""
    answers = {}
    for message in reversed(items(messages)):
        kind = field(message, "type") or field(message, "role")
        if kind in ("ai", "AIMessageChunk", "assistant"):
            break
        if kind in ("tool", "ToolMessageChunk") and (call_id := text(field(message, "tool_call_id"))):
            answers[call_id] = field(message, "status") == "error"
    return answers


def tool_requests(message: object) -> list[ToolRequest]:
    calls = (*tables(field(message, "tool_calls")), *tables(field(message, "invalid_tool_calls")))
    return [ToolRequest(text(call.get("id")), text(call.get("name")) or "", call.get("args")) for call in calls]


def read_message(reply: Reply, message: Any, *infos: object) -> None:
    """Add a message, or one chunk of it. LangChain's chunks hold increments of usage."""
    content = getattr(message, "content", message)
    blocks = [content] if isinstance(content, str) else items(content)
    reply.text += filter(None, (text(block) or text(table(block).get("text")) for block in blocks))
    metadata = getattr(message, "response_metadata", None)
    for info in filter(None, map(table, (*infos, metadata))):
        reply.model = text(info.get("model_name") or info.get("model") or info.get("model_id")) or reply.model
        reply.id, reply.tier = text(info.get("id")) or reply.id, text(info.get("service_tier")) or reply.tier
        for key in _FINISH_KEYS:
            if reason := text(info.get(key)):
                reply.finish_reasons = [reason]
    if usage := table(getattr(message, "usage_metadata", None)):
        add_usage(reply, usage)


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


def read_legacy_usage(reply: Reply, *infos: object) -> None:
    """Text models, and chat models older than `usage_metadata`, pass on the provider's own object."""
    for info in map(table, infos):
        for usage in (info.get("token_usage"), info.get("usage"), info.get("usage_metadata")):
            if not reply.usage:
                read_usage(reply, table(usage))


def _detail(details: Json, name: str) -> int:
    """On some service tiers the key has the tier in front."""
    return sum(count(details.get(key)) or 0 for key in (name, *(f"{tier}_{name}" for tier in _TIERS)))
