"""Reads Ollama's own API. Its streams are JSON lines, each shaped like a whole response."""

from typing import ClassVar

from ..._core.facts import EMBEDDINGS, Answers, Endpoint, Prompt, Request, ToolRequest, Usage
from . import output_types
from .base import WireFormat, tool_call_alias
from .json_values import Json, as_dict, as_dicts, count, integer, number, text


class OllamaChat(WireFormat):
    """The format of `/api/chat`."""

    provider = "ollama"
    is_json_lines = True
    prompt_keys: ClassVar[tuple[str, ...]] = ("messages", "system", "tools")

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        # Ollama streams unless it is told not to.
        request = super().request(body, endpoint, stream=body.get("stream") is not False)
        if body.get("format"):  # The format is either the word `json` or a schema.
            request.output_type = output_types.JSON

        options = as_dict(body.get("options"))
        request.max_output = count(options.get("num_predict")) or None
        request.temperature = number(options.get("temperature"))
        request.top_p = number(options.get("top_p"))
        request.seed = integer(options.get("seed"))
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        tool_messages = []
        for message in reversed(as_dicts(messages)):
            if message.get("role") == "assistant":
                break
            if message.get("role") == "tool":
                tool_messages.append(message)

        # Ollama's own client drops a call's id, and an answer need not name its tool. Such answers match by order.
        answers = {}
        for position, message in enumerate(reversed(tool_messages), start=1):
            call_id = text(message.get("tool_call_id")) or tool_call_alias(position)
            answers[call_id] = False
        return answers

    def read_body(self, body: Json) -> None:
        reply = self._reply
        message = as_dict(body.get("message"))
        self._read_common_fields(body)

        content = text(message.get("content") or body.get("response"))
        if content:
            reply.text.append(content)
        thinking = text(message.get("thinking") or body.get("thinking"))
        if thinking:
            reply.thinking.append(thinking)

        for call in as_dicts(message.get("tool_calls")):
            function = as_dict(call.get("function"))
            name = text(function.get("name")) or ""
            alias = tool_call_alias(len(reply.tool_requests) + 1)
            reply.tool_requests.append(ToolRequest(text(call.get("id")), name, function.get("arguments"), alias))

        if body.get("error"):
            reply.error = "provider_error"
        if body.get("done") is True:
            self._read_last_line(body)

    def _read_last_line(self, body: Json) -> None:
        reply = self._reply
        reason = text(body.get("done_reason"))
        reply.complete = True
        reply.finish_reasons = [reason] if reason else []

        # The server leaves out a count of 0. Older servers also leave out the count of a prompt that they had cached.
        input_tokens = count(body.get("prompt_eval_count"))
        output_tokens = count(body.get("eval_count"))
        if input_tokens is not None or output_tokens is not None or reason in ("load", "unload"):
            cache_read = count(body.get("prompt_eval_cached_count")) or 0
            reply.usage = [Usage(input=input_tokens or 0, output=output_tokens or 0, cache_read=cache_read)]
            reply.final_usage = True


class OllamaGenerate(OllamaChat):
    """The format of `/api/generate`."""

    operation = "text_completion"
    prompt_keys = ("prompt", "system")


class OllamaEmbed(WireFormat):
    """The format of `/api/embed`, and of the older `/api/embeddings`, which has no counts."""

    operation = EMBEDDINGS
    provider = "ollama"
    bulky_keys = WireFormat.bulky_keys | {b'"embeddings"'}

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        prompt = Prompt(body.get("input", body.get("prompt")))
        return Request(EMBEDDINGS, endpoint, text(body.get("model")), prompt)

    def read_body(self, body: Json) -> None:
        self._read_common_fields(body)
        self._reply.complete = True

        input_tokens = count(body.get("prompt_eval_count"))
        if input_tokens is not None:
            self._reply.usage = [Usage(input=input_tokens)]
            self._reply.final_usage = True
