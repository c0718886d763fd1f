"""Reads OpenAI's Chat Completions, legacy Completions and Embeddings APIs, which many other servers imitate."""

import re
from typing import Any, ClassVar

from ..._core.facts import EMBEDDINGS, Answers, Endpoint, Reply, Request, ToolRequest
from ..._core.finish_reasons import REFUSAL
from . import output_types, tool_choices
from .base import MAX_UNIT_NAME, ChunkKind, RequestOption, WireFormat, flag_early_refusal, tool_call_alias
from .json_values import Json, as_dict, as_dicts, count, field, integer, items, merge_usage, text
from .openai_usage import PREVIEW_SEARCHES, read_usage

# Such a model searches once in each call, for a fee.
_SEARCH_MODEL = re.compile(r"gpt-.*-search-(preview|api)")
# The keys of a choice under which gateways pass on the model's own finish reason.
_NATIVE_REASON_KEYS = {"native_finish_reason", "provider_specific_fields"}

_ToolSlot = tuple[int, int | None]
"""The index of a choice, and the index of a tool call in that choice."""


def _positive_count(value: object) -> int | None:
    return count(value) or None


class Chat(WireFormat):
    """The format of `/chat/completions`."""

    needs_usage_option = True
    event_markers = re.compile(rb"_(?:tokens|call|tools)")
    prompt_keys: ClassVar[tuple[str, ...]] = ("messages", "system", "tools")
    options = WireFormat.options | {
        "max_completion_tokens": RequestOption("max_output", _positive_count),
        "n": RequestOption("choices", _positive_count),
        "random_seed": RequestOption("seed", integer),  # Mistral uses this key.
        "modalities": RequestOption("output_type", output_types.of_modalities),
        "response_format": RequestOption("output_type", output_types.of_format),
    }

    def __init__(self) -> None:
        super().__init__()
        self._usage: dict[str, Any] = {}
        self._finish_by_choice: dict[int, str | None] = {}
        self._streamed_tool_calls: dict[_ToolSlot, ToolRequest] = {}
        self._server_tool_types: dict[_ToolSlot, str] = {}

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        if "functions" in body and body["functions"] and not request.offers_tools:  # the older form of tools
            request.prompt = request.prompt._replace(tools=body["functions"])
            request.offers_tools = True
            tool_choices.read(request, body.get("function_call"))
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        answers = {}
        for message in reversed(items(messages)):
            role = field(message, "role")
            if role == "assistant":
                break
            call_id = text(field(message, "tool_call_id"))
            if call_id:
                answers[call_id] = False
            elif role == "function":
                answers[tool_call_alias(1, text(field(message, "name")) or "")] = False
        return answers

    @staticmethod
    def chunk_kind(item: Any) -> int:
        try:
            if not item.choices[0].finish_reason:
                return ChunkKind.CONTENT
        except (AttributeError, LookupError, TypeError):
            return ChunkKind.USAGE if field(item, "usage") else ChunkKind.TRAILER

        for holder in (item, item.choices[0], field(item, "x_groq")):
            if field(field(holder, "usage"), "completion_tokens"):
                return ChunkKind.FINISH_WITH_USAGE
        return ChunkKind.FINISH

    def read_body(self, body: Json) -> None:
        self.read_event(body)
        self._reply.complete = True

    def read_event(self, event: Json) -> None:
        self._read_common_fields(event)
        choices = items(event.get("choices"))
        for choice in choices:
            if isinstance(choice, dict):
                self._read_choice(choice)
        if not choices and event.get("error"):
            self._reply.error = "provider_error"

        usage = as_dict(event.get("usage"))
        if usage:
            merge_usage(self._usage, usage)
            if self._finish_by_choice and not choices:  # A chunk with only usage, after the choices, ends the answer.
                self._reply.complete = True
            return

        for key, value in event.items():
            if key.startswith("x_"):  # A vendor may put the usage under a key of its own, such as `x_groq`.
                merge_usage(self._usage, as_dict(as_dict(value).get("usage")))

    def read_done(self) -> None:
        self._reply.complete = True

    def reply(self) -> Reply:
        reply = self._reply
        finishes = self._finish_by_choice
        reasons = []
        for _, reason in sorted(finishes.items()):
            if reason:
                reasons.append(reason)
        reply.finish_reasons = reasons
        if reasons and len(reasons) == len(finishes):
            reply.complete = True
        if "error" in reasons:
            reply.error = "provider_error"

        read_usage(reply, self._usage)
        if not reply.complete:
            reply.final_usage = False
        flag_early_refusal(reply)
        if not reply.usage:
            return reply

        usage = reply.usage[0]
        for tool_type in self._server_tool_types.values():
            usage.add_unit(f"{tool_type[:MAX_UNIT_NAME]}_uses")

        search_model = _SEARCH_MODEL.search(reply.model or "")
        if search_model:
            usage.web_searches = usage.web_searches or 1
            if search_model[1] == "preview":
                usage.add_unit(PREVIEW_SEARCHES)
        return reply

    def _read_choice(self, choice: Json) -> None:
        """Read a whole choice, or a streamed piece of one."""
        reply = self._reply
        index = count(choice.get("index")) or 0
        finish_reason = text(choice.get("finish_reason")) or self._finish_by_choice.get(index)
        self._finish_by_choice[index] = finish_reason

        message = as_dict(choice.get("message") or choice.get("delta"))
        if "usage" in choice:
            merge_usage(self._usage, as_dict(choice["usage"]))
        if "provider_metadata" in message:
            self._read_cost(message)

        refusal = message.get("refusal")
        if refusal and isinstance(refusal, str):
            reply.hint(REFUSAL)
        if finish_reason and not _NATIVE_REASON_KEYS.isdisjoint(choice):
            reply.hint(choice.get("native_finish_reason"))
            reply.hint(as_dict(choice.get("provider_specific_fields")).get("native_finish_reason"))

        content = message.get("content") or refusal or choice.get("text")
        if isinstance(content, str):
            reply.text.append(content)
        elif content:
            self._read_content_parts(content)
        thinking = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(thinking, str):
            reply.thinking.append(thinking)

        tool_calls = message.get("tool_calls")
        if tool_calls:
            for call in as_dicts(tool_calls):
                self._read_tool_call(index, call, is_streamed="message" not in choice)
        elif index == 0 and message.get("function_call"):
            self._read_function_call(as_dict(message["function_call"]))

        # Groq ran these tools itself. A stream names each of them a second time when it has the output.
        if "executed_tools" in message:
            for tool in as_dicts(message["executed_tools"]):
                slot = (index, count(tool.get("index")))
                self._server_tool_types[slot] = text(tool.get("type")) or "server_tool"

    def _read_content_parts(self, parts: object) -> None:
        """Read content that is a list, as that of Mistral's reasoning models is."""
        for part in as_dicts(parts):
            self._reply.text.append(text(part.get("text")) or "")
            for thought in as_dicts(part.get("thinking")):
                self._reply.thinking.append(text(thought.get("text")) or "")

    def _read_tool_call(self, choice_index: int, call: Json, *, is_streamed: bool) -> None:
        """Read a whole tool call, or a streamed piece that starts or continues one."""
        function = as_dict(call.get("function") or call.get("custom"))
        call_id = text(call.get("id"))
        name = text(function.get("name")) or ""
        given = function.get("arguments") or function.get("input")
        arguments = as_dict(given) or text(given) or ""  # Some servers send an object in place of its JSON text.
        request = ToolRequest(call_id, name, arguments)

        if is_streamed:
            slot = (choice_index, count(call.get("index")))
            earlier = self._streamed_tool_calls.get(slot)
            # Some servers give every call the same index, or none, so a different id also means a new call.
            if earlier and (call_id is None or earlier.id in (None, call_id)):
                earlier.id = earlier.id or call_id
                earlier.name = earlier.name or name
                earlier.arguments = f"{earlier.arguments}{arguments}"
                return
            self._streamed_tool_calls[slot] = request

        if choice_index == 0:  # An app goes on with one choice, which is nearly always the first.
            self._reply.tool_requests.append(request)

    def _read_function_call(self, function: Json) -> None:
        """Read a tool call in the older form, or a streamed piece of it. A reply has one such call, with no id."""
        requests = self._reply.tool_requests
        name = text(function.get("name"))
        if name and not requests:
            requests.append(ToolRequest(None, name, alias=tool_call_alias(1, name)))
        if requests and requests[0].alias:  # Some servers repeat one of their `tool_calls` in this form.
            requests[0].arguments = f"{requests[0].arguments}{text(function.get('arguments')) or ''}"


class Completions(Chat):
    """The format of the legacy `/completions`, which takes several prompts at once."""

    operation = "text_completion"
    prompt_keys = ("prompt",)

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        prompts = items(body.get("prompt"))
        if prompts and not isinstance(prompts[0], int):  # A list of integers is one prompt, given as tokens.
            request.choices *= len(prompts)
        return request


class Embeddings(WireFormat):
    """The format of `/embeddings`."""

    operation = EMBEDDINGS

    def read_body(self, body: Json) -> None:
        self._read_common_fields(body)
        self._reply.complete = True
        read_usage(self._reply, as_dict(body.get("usage")), output_expected=False)
