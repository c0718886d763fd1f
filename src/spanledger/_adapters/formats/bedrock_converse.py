"""Reads Bedrock's Converse API. Amazon's Nova models use the same format through InvokeModel."""

from ..._core.facts import Answers, Endpoint, Prompt, Request, ToolRequest, Usage
from ..._core.providers import BEDROCK
from . import output_types, tool_choices
from .base import WireFormat
from .json_values import Json, as_dict, as_dicts, count, integer, number, text

GUARDRAILS = "guardrail_checks"
"""The unit for a guardrail, which bills by the length of the text that it checks. The price list has no rate for it."""

_MAX_LIFETIME_NAME = 20


class Converse(WireFormat):
    """The format of `/model/ID/converse` and `converse-stream`."""

    provider = BEDROCK
    usage_follows_finish = True

    def __init__(self) -> None:
        super().__init__()
        self._open_tool_call: ToolRequest | None = None  # The call whose arguments are being streamed.
        self._server_tool_uses = 0

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        config = as_dict(body.get("inferenceConfig"))
        tool_config = as_dict(body.get("toolConfig"))
        tools = tool_config.get("tools")
        tool_choice = as_dict(tool_config.get("toolChoice"))
        return Request(
            operation=cls.operation,
            endpoint=endpoint,
            model=text(body.get("model")),
            prompt=Prompt(body.get("messages"), body.get("system"), tools),
            stream=stream,
            answers_in=cls.answers_in,
            max_output=count(config.get("maxTokens", config.get("max_new_tokens"))),
            temperature=number(config.get("temperature")),
            top_p=number(config.get("topP")),
            tier=text(as_dict(body.get("serviceTier")).get("type")),
            offers_tools=bool(tools),
            forces_tool="any" in tool_choice or "tool" in tool_choice,
            allowed_tools=tool_choices.allowed_tools(tool_choice) if tool_choice else None,
            seed=integer(as_dict(body.get("additionalModelRequestFields")).get("seed")),
            output_type=output_types.of_format(as_dict(body.get("outputConfig")).get("textFormat")),
        )

    @staticmethod
    def answers_in(messages: object) -> Answers:
        answers = {}
        for distance_from_end, message in enumerate(reversed(as_dicts(messages))):
            # An assistant message at the very end is a prefill, and does not count as the model's last message.
            if message.get("role") == "assistant" and distance_from_end > 0:
                break
            for block in as_dicts(message.get("content")):
                result = as_dict(block.get("toolResult"))
                call_id = text(result.get("toolUseId"))
                if call_id:
                    answers[call_id] = result.get("status") == "error"
        return answers

    def read_body(self, body: Json) -> None:
        message = as_dict(as_dict(body.get("output")).get("message"))
        for block in as_dicts(message.get("content")):
            self._read_block(block)
        self._read_stop_reason(body)
        self._read_metadata(body)

    def read_event(self, event: Json) -> None:
        for event_type, payload in event.items():
            fields = as_dict(payload)
            match event_type:
                case "contentBlockStart":
                    self._read_block(as_dict(fields.get("start")))
                case "contentBlockDelta":
                    self._read_delta(as_dict(fields.get("delta")))
                case "messageStop":
                    self._read_stop_reason(fields)
                case "metadata":
                    self._read_metadata(fields)
                case "error":
                    self._reply.error = "provider_error"

    def _read_block(self, block: Json) -> None:
        """Read a whole content block, or the start of a streamed one."""
        self._open_tool_call = None
        tool_use = as_dict(block.get("toolUse"))
        if not tool_use:
            self._read_delta(block)
        elif tool_use.get("type") == "server_tool_use":
            self._server_tool_uses += 1
        else:
            call_id = text(tool_use.get("toolUseId"))
            name = text(tool_use.get("name")) or ""
            self._open_tool_call = ToolRequest(call_id, name, tool_use.get("input") or "")
            self._reply.tool_requests.append(self._open_tool_call)

    def _read_delta(self, delta: Json) -> None:
        content = text(delta.get("text"))
        if content:
            self._reply.text.append(content)
            return

        reasoning = as_dict(delta.get("reasoningContent"))
        thinking = text(as_dict(reasoning.get("reasoningText", reasoning)).get("text"))
        if thinking:
            self._reply.thinking.append(thinking)
            return

        call = self._open_tool_call
        if call:
            more_arguments = text(as_dict(delta.get("toolUse")).get("input"))
            if more_arguments:
                call.arguments = f"{call.arguments}{more_arguments}"

    def _read_stop_reason(self, fields: Json) -> None:
        reason = text(fields.get("stopReason"))
        self._reply.complete = True
        self._reply.finish_reasons = [reason] if reason else []

    def _read_metadata(self, fields: Json) -> None:
        reply = self._reply
        trace = as_dict(fields.get("trace"))
        reply.model = text(as_dict(trace.get("promptRouter")).get("invokedModelId")) or reply.model
        reply.tier = text(as_dict(fields.get("serviceTier")).get("type"))
        if as_dict(fields.get("performanceConfig")).get("latency") == "optimized":
            reply.speed = "optimized"

        usage = _usage_of(as_dict(fields.get("usage")))
        if usage is None:
            return
        if trace.get("guardrail") or "guardrail_intervened" in reply.finish_reasons:
            usage.add_unit(GUARDRAILS)
        usage.add_unit("server_tool_uses", self._server_tool_uses)
        reply.usage = [usage]
        reply.final_usage = True


def _usage_of(counts: Json) -> Usage | None:
    """Convert Bedrock's usage object, whose `inputTokens` leaves out the cache. Return None if it lacks a count."""
    uncached_input = count(counts.get("inputTokens"))
    output_tokens = count(counts.get("outputTokens"))
    if uncached_input is None or output_tokens is None:
        return None
    cache_read = count(counts.get("cacheReadInputTokens", counts.get("cacheReadInputTokenCount"))) or 0
    cache_write = count(counts.get("cacheWriteInputTokens", counts.get("cacheWriteInputTokenCount"))) or 0

    # The plain rate for cache writes covers five minutes. Any lifetime but that and one hour becomes a unit.
    writes_by_lifetime = {}
    for detail in as_dicts(counts.get("cacheDetails")):
        writes_by_lifetime[str(detail.get("ttl"))] = count(detail.get("inputTokens")) or 0
    writes_by_lifetime.pop("5m", None)
    cache_write_1h = writes_by_lifetime.pop("1h", 0)

    usage = Usage(
        input=uncached_input + cache_read + cache_write,
        output=output_tokens,
        cache_read=cache_read,
        cache_write=cache_write,
        cache_write_1h=cache_write_1h,
    )
    for lifetime, tokens in writes_by_lifetime.items():
        usage.add_unit(f"cache_write_{lifetime[:_MAX_LIFETIME_NAME]}_tokens", tokens)
    return usage
