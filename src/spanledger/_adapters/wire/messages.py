"""Anthropic's Messages API."""

from __future__ import annotations

from typing import Any

from ..._core.facts import Answers, Endpoint, Reply, Request, ToolRequest, Usage
from .api import Api, Role
from .values import Json, count, field, items, overwrite, table, tables, text


class Messages(Api):
    markers = (b"_tokens", b"content_block_start")
    prompt_keys = ("messages", "system", "tools")

    def __init__(self) -> None:
        super().__init__()
        self._usage: dict[str, Any] = {}
        self._closing_usage = False
        self._call: ToolRequest | None = None

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        if "thread" in body and text(table(body["thread"]).get("previous_message_id")):
            request.continues = request.offers_tools = True  # A thread keeps its tools on the server.
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        """A prefill at the very end does not count as the model's last message."""
        answers = {}
        for place, message in enumerate(reversed(items(messages))):
            if field(message, "role") == "assistant" and place:
                break
            for block in items(field(message, "content")):
                if field(block, "type") == "tool_result" and (call_id := text(field(block, "tool_use_id"))):
                    answers[call_id] = field(block, "is_error") is True
        return answers

    @staticmethod
    def role(item: Any) -> int:
        kind = getattr(item, "type", None)
        return Role.FINISH if kind == "message_delta" else Role.LAST if kind == "message_stop" else Role.BODY

    def read_body(self, body: Json) -> None:
        self._read_message(body)
        self._reply.complete = self._closing_usage = True
        if body.get("type") == "error":
            self._reply.error = "provider_error"

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._read_message(table(event.get("message")))
            case "content_block_start":
                self._read_block(table(event.get("content_block")))
            case "content_block_delta":
                self._read_block_delta(table(event.get("delta")))
            case "message_delta":
                self._read_stop(table(event.get("delta")))
                overwrite(self._usage, table(event.get("usage")))
                self._closing_usage |= bool(event.get("usage"))
            case "message_stop":
                self._reply.complete = True
            case "error":
                self._reply.error = "provider_error"

    def reply(self) -> Reply:
        reply, usage = self._reply, self._usage
        reply.complete |= bool(reply.finish_reasons)
        reply.tier, reply.speed = text(usage.get("service_tier")), text(usage.get("speed"))
        counts = [count(usage.get(name)) for name in ("input_tokens", "output_tokens")]
        if counts != [None, None]:
            # Iterations hold all that was billed, where the top level leaves out compaction and other models.
            iterations = list(tables(usage.get("iterations")))
            if not any(part.get("type") in ("message", "fallback_message") for part in iterations):
                iterations.append(usage)
            reply.usage = [_usage(part) for part in iterations]
            reply.usage[-1].web_searches = count(table(usage.get("server_tool_use")).get("web_search_requests")) or 0
            reply.final_usage = self._closing_usage and None not in counts
        return reply

    def _read_message(self, message: Json) -> None:
        self._read_identity(message)
        self._read_stop(message)
        overwrite(self._usage, table(message.get("usage")))
        for block in tables(message.get("content")):
            self._read_block(block)

    def _read_stop(self, holder: Json) -> None:
        if reason := text(holder.get("stop_reason")):
            self._reply.finish_reasons = [reason]

    def _read_block(self, block: Json) -> None:
        self._call = None
        if block.get("type") == "tool_use":
            self._call = ToolRequest(text(block.get("id")), text(block.get("name")) or "", block.get("input") or "")
            self._reply.tool_requests.append(self._call)
        self._read_block_delta(block)

    def _read_block_delta(self, delta: Json) -> None:
        if words := text(delta.get("text")):
            self._reply.text.append(words)
        elif thought := text(delta.get("thinking")):
            self._reply.thinking.append(thought)
        elif self._call and (part := text(delta.get("partial_json"))):
            self._call.arguments = f"{self._call.arguments}{part}"


def _usage(usage: Json) -> Usage:
    """Anthropic's `input_tokens` leaves out the cache."""
    read, written = (
        count(usage.get("cache_read_input_tokens")) or 0,
        count(usage.get("cache_creation_input_tokens")) or 0,
    )
    return Usage(
        input=(count(usage.get("input_tokens")) or 0) + read + written,
        output=count(usage.get("output_tokens")) or 0,
        cache_read=read,
        cache_write=written,
        cache_write_1h=count(table(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0,
        reasoning=count(table(usage.get("output_tokens_details")).get("thinking_tokens")) or 0,
        model=text(usage.get("model")),
    )
