"""Reads Gemini's Interactions API."""

from ..._core.facts import Answers, Endpoint, Request, ToolRequest
from ..._core.providers import GEMINI
from . import gemini_usage, output_types, tool_choices
from .base import MAX_UNIT_NAME, WireFormat
from .gemini_grounding import split_off_search_results
from .json_values import Json, as_dict, as_dicts, count, integer, number, text, wrap_single

_USAGE_KEYS = gemini_usage.UsageKeys(
    prompt="total_input_tokens",
    tool_prompts="total_tool_use_tokens",
    cached="total_cached_tokens",
    answer="total_output_tokens",
    thoughts="total_thought_tokens",
    total="total_tokens",
    prompt_details="input_tokens_by_modality",
    tool_prompts_details="tool_use_tokens_by_modality",
    cached_details="cached_tokens_by_modality",
    answer_details="output_tokens_by_modality",
)
_RUNNING_STATUSES = ("queued", "in_progress")
_TOOLS_WITH_BILLED_RESULTS = ("url_context", "code_execution", "file_search", "mcp_server", "retrieval")


def _output_type(body: Json) -> str | None:
    """Return the type of output that a request asks for, or None."""
    named_types = [
        output_types.of_modalities(body.get("response_modalities")),
        output_types.of_mime_type(body.get("response_mime_type")),
    ]
    for response_format in as_dicts(wrap_single(body.get("response_format"))):
        # An object that names no type of output is a JSON schema.
        named_types.append(output_types.of_format(response_format) or output_types.JSON)
        named_types.append(output_types.of_mime_type(response_format.get("mime_type")))
    return output_types.most_specific(*named_types)


class Interactions(WireFormat):
    """The format of `/interactions`."""

    operation = "generate_content"
    provider = GEMINI
    can_run_in_background = True
    prompt_keys = ("input", "system_instruction", "tools")

    _other_tools_ran = False  # Whether the server ran a tool whose results are billed, unlike those of a search.

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        request.model = request.model or text(body.get("agent"))
        request.continues = bool(body.get("previous_interaction_id") or body.get("continuation_token"))
        request.output_type = _output_type(body)

        config = as_dict(body.get("generation_config"))
        request.max_output = count(config.get("max_output_tokens"))
        request.temperature = number(config.get("temperature"))
        request.top_p = number(config.get("top_p"))
        request.seed = integer(config.get("seed"))
        if "tool_choice" in config:
            tool_choices.read(request, config["tool_choice"])
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        answers = {}
        for step in reversed(as_dicts(wrap_single(messages))):
            if step.get("type") in ("function_call", "model_output") or step.get("role") == "model":
                break
            for result in (step, *as_dicts(step.get("content"))):
                if result.get("type") != "function_result":
                    continue
                call_id = text(result.get("call_id"))
                if call_id:
                    answers[call_id] = result.get("is_error") is True
        return answers

    def read_body(self, body: Json) -> None:
        self._read_interaction(body)
        self._reply.queued = not self._reply.complete
        # An agent runs only in the background. Nothing else in a finished interaction says that it ran there.
        self._reply.retrievable = self._reply.queued or bool(body.get("agent"))

    def read_event(self, event: Json) -> None:
        reply = self._reply
        delta = as_dict(event.get("delta"))
        match event.get("event_type"):
            case "interaction.completed":
                interaction = as_dict(event.get("interaction"))
                self._read_interaction({"status": "completed", **interaction})
                reply.retrievable = bool(interaction.get("agent"))
            case "interaction.created":
                self._read_common_fields(as_dict(event.get("interaction")))
            case "interaction.status_update" if event.get("usage"):
                self._read_interaction(event)
            case "step.start":
                self._read_step(as_dict(event.get("step")))
            case "step.delta" if delta.get("type") == "arguments_delta" and reply.tool_requests:
                call = reply.tool_requests[-1]
                arguments_so_far = call.arguments or ""
                more_arguments = text(delta.get("arguments")) or ""
                call.arguments = f"{arguments_so_far}{more_arguments}"
            case "step.delta":
                reply.text.append(text(delta.get("text")) or "")
            case "error":
                reply.error = "provider_error"

    def _read_interaction(self, body: Json) -> None:
        reply = self._reply
        status = text(body.get("status")) or "completed"
        self._read_common_fields(body)
        if status in _RUNNING_STATUSES:
            return

        reply.complete = True
        reply.finish_reasons = [status]
        reply.tier = gemini_usage.tier_of(reply.tier)
        if status == "failed":
            reply.error = "response_failed"

        steps = as_dicts(body.get("steps") or body.get("outputs"))
        if steps:  # These repeat what a stream has sent in pieces.
            reply.text = []
            reply.tool_requests = []
        for step in steps:
            self._read_step(step)

        # With no tool call to answer, this status means that the interaction waits for something that we do not know.
        if status == "requires_action" and reply.tool_requests:
            reply.hint("tool_calls")
        self._read_usage(as_dict(body.get("usage")))

    def _read_step(self, step: Json) -> None:
        reply = self._reply
        step_type = step.get("type")
        if step_type in ("user_input", "function_result"):
            # A stored interaction repeats its input. Only the steps after the last input belong to this reply.
            reply.text = []
            reply.tool_requests = []
        elif step_type == "function_call":
            call_id = text(step.get("id"))
            name = text(step.get("name")) or ""
            reply.tool_requests.append(ToolRequest(call_id, name, step.get("arguments")))
        elif step_type in ("model_output", "text"):
            for part in (step, *as_dicts(step.get("content"))):
                reply.text.append(text(part.get("text")) or "")
        elif str(step_type).startswith(_TOOLS_WITH_BILLED_RESULTS):
            self._other_tools_ran = True

    def _read_usage(self, counts: Json) -> None:
        usage = gemini_usage.usage_of(counts, _USAGE_KEYS)
        if usage is None:
            return

        for tool in as_dicts(counts.get("grounding_tool_count")):
            tool_type = str(tool.get("type"))
            runs = count(tool.get("count")) or 0
            if tool_type == "google_search":
                usage.web_searches += gemini_usage.billed_searches(runs, self._reply.model)
            else:
                usage.add_unit(f"{tool_type[:MAX_UNIT_NAME]}_uses", runs)

        tool_tokens = count(counts.get(_USAGE_KEYS.tool_prompts)) or 0
        self._reply.usage = split_off_search_results(usage, tool_tokens, other_tools_ran=self._other_tools_ran)
        self._reply.final_usage = True
