"""Reads Anthropic's Messages API."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from ..._core.facts import Answers, Endpoint, Reply, Request, ToolRequest, Usage
from ..._core.finish_reasons import REFUSAL
from . import output_types
from .base import EARLY_REFUSALS, MAX_UNIT_NAME, ChunkKind, RequestOption, WireFormat
from .json_values import Json, as_dict, as_dicts, count, field, items, merge_usage, text

# Whether Anthropic bills a refusal that comes before any output, by the refusal's category.
_IS_REFUSAL_BILLED: dict[str | None, bool] = {
    "bio": True,
    "frontier_llm": True,
    "reasoning_extraction": True,
    "cyber": False,
    "cryptanalysis": False,
    "general_harms": False,
    None: False,
}
_FREE_TOOLS = ("web_fetch_requests", "tool_search_requests")


class Messages(WireFormat):
    """The format of `/v1/messages`."""

    provider = "anthropic"
    event_markers = re.compile(rb"_(?:tokens|block_start|json_delta)")
    prompt_keys: ClassVar[tuple[str, ...]] = ("messages", "system", "tools")
    options = WireFormat.options | {
        "output_format": RequestOption("output_type", output_types.of_format),  # The beta uses this key.
        "output_config": RequestOption("output_type", output_types.of_config),
    }

    def __init__(self) -> None:
        super().__init__()
        self._usage: dict[str, Any] = {}
        self._has_closing_usage = False  # A stream's first event has usage too, but its counts are not final.
        self._open_tool_call: ToolRequest | None = None  # The call whose arguments are being streamed.
        self._refusal_category: str | None = None
        # The category of the refusal of each model that a fallback model took over from.
        self._declined_models: dict[str | None, str | None] = {}
        self._code_runs = 0

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        if "thread" in body and text(as_dict(body["thread"]).get("previous_message_id")):
            request.continues = True
            request.offers_tools = True  # A thread keeps its tools on the server.
            request.has_stored_tools = True
        if isinstance(body.get("compaction"), dict):
            request.wanted_finish = "compaction"
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        answers = {}
        for distance_from_end, message in enumerate(reversed(items(messages))):
            # An assistant message at the very end is a prefill, and does not count as the model's last message.
            if field(message, "role") == "assistant" and distance_from_end > 0:
                break
            for block in items(field(message, "content")):
                if field(block, "type") != "tool_result":
                    continue
                call_id = text(field(block, "tool_use_id"))
                if call_id:
                    answers[call_id] = field(block, "is_error") is True
        return answers

    @staticmethod
    def chunk_kind(item: Any) -> int:
        event_type = getattr(item, "type", None)
        if event_type == "message_delta" and field(field(item, "delta"), "stop_reason"):
            return ChunkKind.FINISH_WITH_USAGE
        if event_type == "message_stop":
            return ChunkKind.LAST
        return ChunkKind.CONTENT

    def read_body(self, body: Json) -> None:
        self._read_message(body)
        self._reply.complete = True
        self._has_closing_usage = True
        if body.get("type") == "error":
            self._reply.error = "provider_error"

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._read_message(as_dict(event.get("message")))
            case "content_block_start":
                self._read_block(as_dict(event.get("content_block")))
            case "content_block_delta":
                self._read_block_delta(as_dict(event.get("delta")))
            case "message_delta":
                self._read_stop_reason(as_dict(event.get("delta")))
                merge_usage(self._usage, as_dict(event.get("usage")))
                if event.get("usage"):
                    self._has_closing_usage = True
            case "message_stop":
                self._reply.complete = True
            case "error":
                self._reply.error = "provider_error"

    def reply(self) -> Reply:
        reply = self._reply
        usage = self._usage
        if reply.finish_reasons:
            reply.complete = True
        reply.tier = text(usage.get("service_tier"))
        reply.speed = text(usage.get("speed"))
        reply.region = text(usage.get("inference_geo"))
        self._read_cost(usage)

        has_input = count(usage.get("input_tokens")) is not None
        has_output = count(usage.get("output_tokens")) is not None
        if not (has_input or has_output):
            return reply

        # The iterations hold all that was billed, whereas the top level leaves out compaction and other models.
        iterations = list(as_dicts(usage.get("iterations")))
        if not any(iteration.get("type") in ("message", "fallback_message") for iteration in iterations):
            iterations.append(usage)

        reply.usage = [_usage_of(iteration) for iteration in iterations]
        self._add_tool_fees(reply.usage[-1])
        self._price_early_refusals(reply.usage)
        reply.final_usage = self._has_closing_usage and has_input and has_output
        return reply

    def _add_tool_fees(self, usage: Usage) -> None:
        """Add to `usage` the uses of the tools that the server ran."""
        uses = {name: count(runs) or 0 for name, runs in as_dict(self._usage.get("server_tool_use")).items()}
        usage.web_searches = uses.pop("web_search_requests", 0)

        # Running code is free in a call that also searches or fetches.
        code_runs = uses.pop("code_execution_requests", self._code_runs)
        if not (usage.web_searches or uses.get("web_fetch_requests")):
            usage.add_unit("code_executions", code_runs)

        for name, runs in uses.items():
            if name not in _FREE_TOOLS:
                usage.add_unit(name[:MAX_UNIT_NAME], runs)

    def _price_early_refusals(self, parts: Sequence[Usage]) -> None:
        """Waive each part that is a free refusal, and flag each refusal whose category is unknown.

        A refusal reports its tokens whether or not they are billed.
        """
        for part in parts:
            if part.output:
                continue

            is_last = part is parts[-1]
            if is_last and self._reply.finish_reasons == [REFUSAL]:
                category = self._refusal_category
            elif not is_last and self._declined_models:
                first_category = next(iter(self._declined_models.values()))
                category = self._declined_models.get(part.model, first_category)
            else:
                continue

            if category not in _IS_REFUSAL_BILLED:
                part.add_unit(EARLY_REFUSALS)
            elif not _IS_REFUSAL_BILLED[category]:
                part.stated_cost = 0

    def _read_message(self, message: Json) -> None:
        self._read_common_fields(message)
        self._read_stop_reason(message)
        merge_usage(self._usage, as_dict(message.get("usage")))
        for block in as_dicts(message.get("content")):
            self._read_block(block)

    def _read_stop_reason(self, fields: Json) -> None:
        reason = text(fields.get("stop_reason"))
        if reason:
            self._reply.finish_reasons = [reason]
            self._refusal_category = text(as_dict(fields.get("stop_details")).get("category"))

    def _read_block(self, block: Json) -> None:
        """Read a whole content block, or the start of a streamed one."""
        self._open_tool_call = None
        block_type = block.get("type")
        if block_type == "tool_use":
            call_id = text(block.get("id"))
            name = text(block.get("name")) or ""
            self._open_tool_call = ToolRequest(call_id, name, block.get("input") or "")
            self._reply.tool_requests.append(self._open_tool_call)
        elif block_type == "fallback":
            model = text(as_dict(block.get("from")).get("model"))
            self._declined_models[model] = text(as_dict(block.get("trigger")).get("category"))
        elif block_type == "server_tool_use" and "code_execution" in str(block.get("name")):
            self._code_runs += 1

        self._read_block_delta(block)

    def _read_block_delta(self, delta: Json) -> None:
        content = text(delta.get("text"))
        if content:
            self._reply.text.append(content)
            return

        thinking = text(delta.get("thinking"))
        if thinking:
            self._reply.thinking.append(thinking)
            return

        call = self._open_tool_call
        if call:
            more_arguments = text(delta.get("partial_json"))
            if more_arguments:
                call.arguments = f"{call.arguments}{more_arguments}"


def _usage_of(counts: Json) -> Usage:
    """Convert one of Anthropic's usage objects, whose `input_tokens` leaves out what the cache read and wrote."""
    uncached_input = count(counts.get("input_tokens")) or 0
    cache_read = count(counts.get("cache_read_input_tokens")) or 0
    cache_write = count(counts.get("cache_creation_input_tokens")) or 0

    # The plain rate for cache writes covers five minutes. Any lifetime but that and one hour becomes a unit.
    writes_by_lifetime = {name: count(tokens) or 0 for name, tokens in as_dict(counts.get("cache_creation")).items()}
    writes_by_lifetime.pop("ephemeral_5m_input_tokens", None)
    cache_write_1h = writes_by_lifetime.pop("ephemeral_1h_input_tokens", 0)
    units = {name[:MAX_UNIT_NAME]: tokens for name, tokens in writes_by_lifetime.items() if tokens}

    return Usage(
        input=uncached_input + cache_read + cache_write,
        output=count(counts.get("output_tokens")) or 0,
        cache_read=cache_read,
        cache_write=cache_write,
        cache_write_1h=cache_write_1h,
        reasoning=count(as_dict(counts.get("output_tokens_details")).get("thinking_tokens")) or 0,
        model=text(counts.get("model")),
        units=units or None,
    )
