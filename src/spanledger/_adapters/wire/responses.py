"""The Responses API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._core.facts import Answers, Endpoint, Request, ToolRequest
from ..._otel import names
from .api import Api, Role
from .openai_usage import read_usage
from .values import Json, count, field, items, table, tables, text

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responses(Api):
    has_background = True
    markers = (b"_tokens", b"output_item.done")
    prompt_keys = ("input", "instructions", "tools")
    options = Api.options | {"max_output_tokens": ("max_output", count)}

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        conversation = text(table(body.get("conversation")).get("id") or body.get("conversation"))
        request.continues = bool(conversation or text(body.get("previous_response_id")))
        request.keys = {names.CONVERSATION: conversation} if conversation else None
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        answers = {}
        for item in reversed(items(messages)):
            if _is_answer(item):
                if call_id := text(field(item, "call_id")):
                    answers[call_id] = field(item, "status") == "failed"
            elif field(item, "role") not in ("user", "system", "developer"):
                break
        return answers

    @staticmethod
    def role(item: Any) -> int:
        return Role.LAST if getattr(item, "type", None) in _LAST_EVENTS else Role.BODY

    def read_body(self, body: Json) -> None:
        reply, status = self._reply, text(body.get("status")) or "completed"
        self._read_identity(body)
        running = status in ("queued", "in_progress")
        reply.queued = running and body.get("background") is not False
        if running:
            return
        reply.complete = True
        reason = text(table(body.get("incomplete_details")).get("reason")) or "max_output_tokens"
        if output := tables(body.get("output")):
            reply.text, reply.tool_requests = [], []
            self._read_output(output)
        finish = {"completed": "tool_calls" if reply.tool_requests else "stop", "incomplete": reason, "failed": "error"}
        reply.finish_reasons = [finish.get(status, status)]
        if status == "failed" or (body.get("error") and not output):
            reply.error = "response_failed"
        read_usage(reply, table(body.get("usage")))
        searches = count(table(table(body.get("tool_usage")).get("web_search")).get("num_requests"))
        for usage in reply.usage:
            usage.web_searches = (
                sum(i.get("type") == "web_search_call" for i in output) if searches is None else searches
            )

    def read_event(self, event: Json) -> None:
        kind = text(event.get("type")) or ""
        if response := table(event.get("response")):
            status = kind.removeprefix("response.") if kind in _LAST_EVENTS else "in_progress"
            if status == "completed":
                status = text(response.get("status")) or status
            self.read_body({**response, "status": status, "background": response.get("background") is True})
        elif kind == "response.output_item.done":
            self._read_tool_calls([table(event.get("item"))])
        elif kind == "error":
            self._reply.error = "provider_error"
        elif "audio" not in kind and (delta := text(event.get("delta"))):
            (self._reply.text if kind == "response.output_text.delta" else self._reply.thinking).append(delta)

    def _read_output(self, output: Sequence[Json]) -> None:
        self._reply.thinking = []
        for item in output:
            for part in tables(item.get("content")):
                if words := text(part.get("text") or part.get("refusal")):
                    (self._reply.thinking if item.get("type") == "reasoning" else self._reply.text).append(words)
        self._read_tool_calls(output)

    def _read_tool_calls(self, output: Sequence[Json]) -> None:
        """Those that the app must run: they have a call id, and the server has not answered them itself."""
        answered = [item.get("call_id") for item in output if _is_answer(item)]
        for item in output:
            call_id, kind = text(item.get("call_id")), text(item.get("type")) or ""
            if call_id and kind.endswith("_call") and call_id not in answered:
                name = text(item.get("name")) or kind.removesuffix("_call")
                self._reply.tool_requests.append(ToolRequest(call_id, name, item.get("arguments") or item.get("input")))


def _is_answer(item: object) -> bool:
    return (text(field(item, "type")) or "").endswith("_output")
