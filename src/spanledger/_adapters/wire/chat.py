"""Chat Completions, legacy Completions and Embeddings."""

from __future__ import annotations

from typing import Any

from ..._core.facts import EMBEDDINGS, Answers, Endpoint, Prompt, Reply, Request, ToolRequest
from .api import Api, Role
from .openai_usage import read_usage
from .values import Json, count, field, items, overwrite, table, tables, text


class Chat(Api):
    needs_usage_option = True

    def __init__(self) -> None:
        super().__init__()
        self._usage: dict[str, Any] = {}
        self._finishes: dict[int, str | None] = {}
        self._calls: dict[tuple[int, int | None], ToolRequest] = {}

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        messages, tools, choice = body.get("messages"), body.get("tools"), body.get("tool_choice")
        request.prompt = Prompt(messages or body.get("prompt"), None, tools)
        request.max_output = count(body.get("max_completion_tokens")) or request.max_output
        request.choices = count(body.get("n")) or 1
        request.offers_tools = bool(tools)
        request.forces_tool = is_forced(choice)
        request.answers = _answers(messages)
        return request

    @staticmethod
    def role(item: Any) -> int:
        try:
            return Role.FINISH if item.choices[0].finish_reason else Role.BODY
        except (AttributeError, LookupError, TypeError):
            return Role.USAGE if field(item, "usage") else Role.TRAILER

    def read_body(self, body: Json) -> None:
        self.read_event(body)
        self._reply.complete = True

    def read_event(self, event: Json) -> None:
        self._read_identity(event)
        if event.get("error") and not event.get("choices"):
            self._reply.error = "provider_error"
        for name, value in event.items():
            if name.startswith("x_"):  # a vendor's own key, such as Groq's
                overwrite(self._usage, table(table(value).get("usage")))
        for choice in tables(event.get("choices")):
            self._read_choice(choice)
        if usage := table(event.get("usage")):
            overwrite(self._usage, usage)
            self._reply.complete |= not event.get("choices") and bool(self._finishes)

    def read_done(self) -> None:
        self._reply.complete = True

    def reply(self) -> Reply:
        reply = self._reply
        reply.finish_reasons = list(filter(None, map(self._finishes.get, sorted(self._finishes))))
        reply.complete |= bool(self._finishes) and all(self._finishes.values())
        if "error" in reply.finish_reasons:
            reply.error = "provider_error"
        read_usage(reply, self._usage)
        reply.final_usage &= reply.complete
        return reply

    def _read_choice(self, choice: Json) -> None:
        index = count(choice.get("index")) or 0
        self._finishes[index] = text(choice.get("finish_reason")) or self._finishes.get(index)
        if "usage" in choice:
            overwrite(self._usage, table(choice["usage"]))
        message = table(choice.get("message") or choice.get("delta"))
        if words := text(message.get("content") or message.get("refusal") or choice.get("text")):
            self._reply.text.append(words)
        if thought := text(message.get("reasoning_content") or message.get("reasoning")):
            self._reply.thinking.append(thought)
        for call in tables(message.get("tool_calls")):
            self._read_tool_call(index, call, whole="message" in choice)

    def _read_tool_call(self, choice: int, call: Json, whole: bool) -> None:
        function, call_id = table(call.get("function") or call.get("custom")), text(call.get("id"))
        slot = (choice, count(call.get("index")))
        known = self._calls.get(slot)
        # Some servers give every call the same index, or none, so a new id also means a new call.
        if whole or known is None or (call_id and known.id and call_id != known.id):
            known = self._calls[slot] = ToolRequest(call_id, "")
            if choice == 0:  # An app goes on with one choice, which is nearly always the first.
                self._reply.tool_requests.append(known)
        known.id, known.name = known.id or call_id, known.name or text(function.get("name")) or ""
        known.arguments = f"{known.arguments}{text(function.get('arguments') or function.get('input')) or ''}"


class Completions(Chat):
    operation = "text_completion"

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        prompts = items(body.get("prompt"))
        if prompts and not isinstance(prompts[0], int):
            request.choices *= len(prompts)
        return request


class Embeddings(Api):
    operation = EMBEDDINGS

    def read_body(self, body: Json) -> None:
        self._read_identity(body)
        self._reply.complete = True
        read_usage(self._reply, table(body.get("usage")), output_expected=False)


def is_forced(choice: object) -> bool:
    """Whether `tool_choice`, in any of the APIs' spellings, leaves the model no way but to call a tool."""
    if isinstance(choice, dict):
        choice = table(choice.get("allowed_tools", choice)).get("mode") or choice.get("type") or "named"
    return choice is True or (isinstance(choice, str) and choice not in ("auto", "none"))


def _answers(messages: object) -> Answers:
    """Looks no further back than the model's last message."""
    answers = {}
    for message in reversed(items(messages)):
        if field(message, "role") == "assistant":
            break
        if call_id := text(field(message, "tool_call_id")):
            answers[call_id] = False
    return answers
