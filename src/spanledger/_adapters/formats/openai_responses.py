"""Reads OpenAI's Responses API."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from ..._core.facts import CONVERSATION, Answers, Endpoint, Request, ToolRequest, Usage
from ..._core.finish_reasons import AWAITS_APPROVAL, REFUSAL, UNFINISHED
from . import output_types
from .base import MAX_UNIT_NAME, ChunkKind, RequestOption, WireFormat
from .json_values import Json, as_dict, as_dicts, count, field, items, text
from .openai_media import image_usage, svg_usage
from .openai_usage import PREVIEW_SEARCHES, read_usage

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")

# The keys of an output item on which a fee can depend.
_FEE_KEYS = ("type", "action", "status", "call_id", "svg_usage")
# The keys under which the various types of tool call have their arguments.
_ARGUMENT_KEYS = ("arguments", "input", "action", "actions", "operation")
# The units of the tools that the server runs. Any other tool is billed under its own name, which has no rate.
_TOOL_UNITS = {
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    "shell_call": "code_executions",
    "x_search_call": "social_searches",
}
_FREE_TOOLS = ("mcp_call", "tool_search_call", "clock_call", "function_call", "custom_tool_call")


class Responses(WireFormat):
    """The format of `/responses`."""

    can_run_in_background = True
    event_markers = re.compile(rb"_(?:tokens|item\.done)")
    prompt_keys: ClassVar[tuple[str, ...]] = ("input", "instructions", "tools")
    options = WireFormat.options | {
        "max_output_tokens": RequestOption("max_output", count),
        "text": RequestOption("output_type", output_types.of_config),
    }

    def __init__(self) -> None:
        super().__init__()
        # The output items of a stream are kept for their fees, as some servers leave them out of its last event.
        self._streamed_items: list[Json] = []

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        conversation = body.get("conversation")  # This is either the id or an object that holds it.
        conversation_id = text(as_dict(conversation).get("id") or conversation)
        request.continues = bool(conversation_id or text(body.get("previous_response_id")))
        request.has_stored_tools = "prompt" in body and bool(as_dict(body["prompt"]).get("id"))
        if conversation_id:
            request.keys = {CONVERSATION: conversation_id}
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        answers = {}
        for item in reversed(items(messages)):
            if _is_tool_output(item):
                call_id = text(field(item, "call_id"))
                if call_id:
                    answers[call_id] = field(item, "status") == "failed"
            elif field(item, "role") not in ("user", "system", "developer"):
                break
        return answers

    @staticmethod
    def chunk_kind(item: Any) -> int:
        if getattr(item, "type", None) in LAST_EVENTS:
            return ChunkKind.LAST
        return ChunkKind.CONTENT

    def read_body(self, body: Json) -> None:
        reply = self._reply
        self._read_common_fields(body)

        status = text(body.get("status")) or "completed"
        is_running = status in ("queued", "in_progress")
        reply.queued = is_running and body.get("background") is not False
        if reply.queued or body.get("background") is True:
            reply.retrievable = True
        if is_running:
            return

        reply.complete = True
        output = as_dicts(body.get("output"))
        if output:
            self._read_output(output)

        reply.finish_reasons = [self._finish_reason(status, body)]
        if status == "failed" or (body.get("error") and not output):
            reply.error = "response_failed"
        if status == "incomplete":
            reply.hint(UNFINISHED)  # The response is unfinished whatever reason it gives.

        read_usage(reply, as_dict(body.get("usage")))
        if reply.usage:
            usage = reply.usage[0]
            other_models_usage = _add_tool_fees(usage, body, output or self._streamed_items)
            reply.usage = [*other_models_usage, usage]

    def read_event(self, event: Json) -> None:
        event_type = text(event.get("type")) or ""
        response = as_dict(event.get("response"))
        if response:
            if event_type == "response.completed":
                status = text(response.get("status")) or "completed"
            elif event_type in LAST_EVENTS:
                status = event_type.removeprefix("response.")
            else:
                status = "in_progress"
            self.read_body({**response, "status": status, "background": response.get("background") is True})
        elif event_type == "response.output_item.done":
            item = as_dict(event.get("item"))
            self._streamed_items.append({key: item[key] for key in _FEE_KEYS if key in item})
            self._read_tool_calls([item])
        elif event_type.startswith("response.refusal."):
            self._reply.hint(REFUSAL)
            self._reply.text.append(text(event.get("delta")) or "")
        elif event_type == "error":
            self._reply.error = "provider_error"
        elif "audio" not in event_type:
            delta = text(event.get("delta"))
            if delta and event_type == "response.output_text.delta":
                self._reply.text.append(delta)
            elif delta:
                self._reply.thinking.append(delta)

    def _finish_reason(self, status: str, body: Json) -> str:
        """Return the finish reason that the status of an ended response stands for. Its output must have been read."""
        if status == "completed":
            return "tool_calls" if self._reply.tool_requests else "stop"
        if status == "incomplete":
            return text(as_dict(body.get("incomplete_details")).get("reason")) or UNFINISHED
        if status == "failed":
            return "error"
        return status

    def _read_output(self, output: Sequence[Json]) -> None:
        """Read a response's whole output, in place of what a stream has sent of it in pieces."""
        reply = self._reply
        reply.text = []
        reply.thinking = []
        reply.tool_requests = []

        for item in output:
            for part in as_dicts(item.get("content")):
                if part.get("type") == "refusal":
                    reply.hint(REFUSAL)
                content = text(part.get("text") or part.get("refusal"))
                if content and item.get("type") == "reasoning":
                    reply.thinking.append(content)
                elif content:
                    reply.text.append(content)
        self._read_tool_calls(output)

    def _read_tool_calls(self, output: Sequence[Json]) -> None:
        """Read the tool calls that the app must run: those that have a call id, and no answer from the server."""
        answered_ids = [item.get("call_id") for item in output if _is_tool_output(item)]
        for item in output:
            item_type = text(item.get("type")) or ""
            if item_type == "mcp_approval_request":
                self._reply.hint(AWAITS_APPROVAL)

            call_id = text(item.get("call_id"))
            if call_id and item_type.endswith("_call") and call_id not in answered_ids:
                name = text(item.get("name")) or item_type.removesuffix("_call")
                # Where a server's call ids are mere counters, like Bedrock Mantle's, LiteLLM answers by the item's id.
                alias = text(item.get("id"))
                self._reply.tool_requests.append(ToolRequest(call_id, name, _arguments_of(item), alias))


def _arguments_of(tool_call: Json) -> object:
    for key in _ARGUMENT_KEYS:
        arguments = tool_call.get(key)
        if arguments:
            return arguments
    return None


def _add_tool_fees(usage: Usage, body: Json, output: Sequence[Json]) -> list[Usage]:
    """Add to `usage` the fees of the tools that the server ran. Return the usage of other models that they called."""
    stated_tool_usage = as_dict(body.get("tool_usage"))
    image_counts = as_dict(stated_tool_usage.get("image_gen"))
    image_model_usage = _image_model_usage(image_counts, body)
    free_tools: tuple[str, ...] = _FREE_TOOLS
    if image_model_usage:
        free_tools += ("image_generation_call",)

    searches = 0
    answered_ids = [item.get("call_id") for item in output if _is_tool_output(item)]
    for item in output:
        item_type = text(item.get("type")) or ""
        call_id = item.get("call_id")
        ran_on_server = call_id is None or call_id in answered_ids
        if item_type == "web_search_call":
            # Opening a page, or looking in one, has no fee.
            if as_dict(item.get("action")).get("type", "search") == "search":
                searches += 1
        elif item_type.endswith("_call") and ran_on_server and item_type not in free_tools:
            usage.add_unit(_TOOL_UNITS.get(item_type) or f"{item_type[:MAX_UNIT_NAME]}s")

    stated_searches = count(as_dict(stated_tool_usage.get("web_search")).get("num_requests"))
    if not usage.web_searches:
        usage.web_searches = searches if stated_searches is None else stated_searches
    if not image_model_usage:
        usage.add_unit("image_generation_tokens", count(image_counts.get("total_tokens")) or 0)

    tools = as_dicts(body.get("tools"))
    offers_preview = any(str(tool.get("type")).startswith("web_search_preview") for tool in tools)
    if offers_preview and str(body.get("model")).startswith("gpt-4"):
        usage.add_unit(PREVIEW_SEARCHES, usage.web_searches)

    other_models_usage = list(image_model_usage)
    for item in output:
        other_models_usage += svg_usage(item)
    return other_models_usage


def _image_model_usage(counts: Json, body: Json) -> list[Usage]:
    """Return the usage of the image tool's model. It is empty unless the response names that model, to price it by."""
    tools = [tool for tool in as_dicts(body.get("tools")) if tool.get("type") == "image_generation"]
    if len(tools) != 1:
        return []

    model = text(tools[0].get("model"))
    if model and count(counts.get("total_tokens")):
        return image_usage(counts, model)
    return []


def _is_tool_output(item: object) -> bool:
    item_type = text(field(item, "type")) or ""
    return item_type.endswith("_output")
