"""Reads Gemini's `generateContent` and embeddings, on the Gemini API and on Vertex."""

from collections import Counter

from ..._core.facts import EMBEDDINGS, OTHER, Answers, Endpoint, Prompt, Reply, Request, ToolRequest, Usage
from ..._core.finish_reasons import REFUSAL
from ..._core.providers import GEMINI
from . import gemini_usage, output_types, tool_choices
from .base import WireFormat, tool_call_alias
from .gemini_grounding import Grounding, search_unit, split_off_search_results
from .json_values import Json, as_dict, as_dicts, camel_or_snake, count, integer, number, text, wrap_single
from .modalities import flag_unpriced_media

_USAGE_KEYS = gemini_usage.UsageKeys(
    prompt="promptTokenCount",
    tool_prompts="toolUsePromptTokenCount",
    cached="cachedContentTokenCount",
    answer="candidatesTokenCount",
    thoughts="thoughtsTokenCount",
    total="totalTokenCount",
    prompt_details="promptTokensDetails",
    tool_prompts_details="toolUsePromptTokensDetails",
    cached_details="cacheTokensDetails",
    answer_details="candidatesTokensDetails",
)


def _output_type(config: object) -> str | None:
    """Return the type of output that a request's `generationConfig` asks for, or None."""
    named_types = [
        output_types.of_modalities(camel_or_snake(config, "response_modalities")),
        output_types.of_mime_type(camel_or_snake(config, "response_mime_type")),
    ]
    for response_format in as_dicts(wrap_single(camel_or_snake(config, "response_format"))):
        named_types.append(output_types.of_modalities(list(response_format)))
        named_types.append(output_types.of_mime_type(camel_or_snake(response_format.get("text"), "mime_type")))
    return output_types.most_specific(*named_types)


class GenerateContent(WireFormat):
    """The format of `:generateContent` and `:streamGenerateContent`, whose events are shaped like a whole response."""

    operation = "generate_content"
    provider = GEMINI

    def __init__(self) -> None:
        super().__init__()
        self._counts: Json = {}  # Only a stream's last counts are right. Even the prompt's can change on the way.
        self._counts_are_current = False  # Whether no candidate has arrived since those counts.
        self._finish_by_candidate: dict[int, str | None] = {}
        self._calls_by_tool: Counter[str] = Counter()
        self._grounding = Grounding()
        self._media_parts = 0
        self._fetched_urls = False
        self._ran_code = False

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        model = text(body.get("model"))
        contents = wrap_single(body.get("contents"))
        system = camel_or_snake(body, "system_instruction")
        system_parts = wrap_single(as_dict(system).get("parts", system))
        tools = wrap_single(body.get("tools"))
        config = camel_or_snake(body, "generation_config")
        calling_config = camel_or_snake(camel_or_snake(body, "tool_config"), "function_calling_config")
        request = Request(
            operation=cls.operation,
            endpoint=endpoint,
            model=model,
            prompt=Prompt(contents, system_parts, tools),
            stream=stream,
            answers_in=cls.answers_in,
            max_output=count(camel_or_snake(config, "max_output_tokens")),
            choices=count(camel_or_snake(config, "candidate_count")) or 1,
            temperature=number(camel_or_snake(config, "temperature")),
            top_p=number(camel_or_snake(config, "top_p")),
            tier=gemini_usage.tier_of(camel_or_snake(body, "service_tier")),
            offers_tools=bool(tools),
            has_stored_tools="cachedContent" in body or "cached_content" in body,
            continues=bool(camel_or_snake(body, "continuation_token")),
            seed=integer(as_dict(config).get("seed")),
            output_type=_output_type(config) if config else None,
            search_unit=search_unit(tools, model),
        )
        if calling_config:
            tool_choices.read_calling_config(request, calling_config)
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        parts: list[Json] = []
        for message in reversed(as_dicts(messages)):
            if message.get("role") == "model":
                break
            parts[:0] = as_dicts(wrap_single(message.get("parts")))

        answers = {}
        answers_by_tool: Counter[str] = Counter()
        for part in parts:
            result = as_dict(camel_or_snake(part, "function_response"))
            if not result:
                continue

            is_error = bool(as_dict(result.get("response")).get("error"))
            call_id = text(result.get("id"))
            if call_id:
                answers[call_id] = is_error

            name = text(result.get("name")) or ""
            answers_by_tool[name] += 1
            answers[tool_call_alias(answers_by_tool[name], name)] = is_error
        return answers

    def read_body(self, body: Json) -> None:
        self.read_event(body)
        self._reply.complete = True

    def read_event(self, event: Json) -> None:
        reply = self._reply
        reply.id = text(event.get("responseId")) or reply.id
        reply.model = text(event.get("modelVersion")) or reply.model

        counts = as_dict(event.get("usageMetadata"))
        if "promptTokenCount" in counts:
            self._counts = counts
            self._counts_are_current = True
        elif event.get("candidates"):
            self._counts_are_current = False

        for position, candidate in enumerate(as_dicts(event.get("candidates"))):
            index = count(candidate.get("index"))
            if index is None:
                index = position
            self._read_candidate(index, candidate)

        if as_dict(event.get("promptFeedback")).get("blockReason"):
            reply.hint(REFUSAL)
            reply.complete = True
        if event.get("error"):
            reply.error = "provider_error"

    def reply(self) -> Reply:
        reply = self._reply
        finishes = self._finish_by_candidate
        reply.finish_reasons = [reason for _, reason in sorted(finishes.items()) if reason]
        if finishes and all(finishes.values()):
            reply.complete = True

        counts = self._counts
        reply.tier = gemini_usage.tier_of(counts.get("serviceTier") or counts.get("trafficType"))
        usage = gemini_usage.usage_of(counts, _USAGE_KEYS)
        if usage is None:
            return reply

        self._grounding.add_fees(usage, reply.model)
        flag_unpriced_media(usage, self._media_parts)
        tool_tokens = count(counts.get(_USAGE_KEYS.tool_prompts)) or 0
        other_tools_ran = self._fetched_urls or self._ran_code or self._grounding.used_own_data
        reply.usage = split_off_search_results(usage, tool_tokens, other_tools_ran=other_tools_ran)
        reply.final_usage = reply.complete and self._counts_are_current
        reply.sources = self._grounding.sources
        return reply

    def _read_candidate(self, index: int, candidate: Json) -> None:
        finishes = self._finish_by_candidate
        finishes[index] = text(candidate.get("finishReason")) or finishes.get(index)
        self._grounding.read(candidate.get("groundingMetadata"))
        if candidate.get("urlContextMetadata"):
            self._fetched_urls = True

        for part in as_dicts(as_dict(candidate.get("content")).get("parts")):
            if "executableCode" in part:
                self._ran_code = True
            # An image that follows code which the server ran is the output of that code, and not of the model.
            if "inlineData" in part and not self._ran_code:
                self._media_parts += 1

            content = text(part.get("text"))
            if content and part.get("thought"):
                self._reply.thinking.append(content)
            elif content:
                self._reply.text.append(content)
            elif index == 0:
                self._read_function_call(as_dict(part.get("functionCall")))

    def _read_function_call(self, call: Json) -> None:
        name = text(call.get("name"))
        if not name:  # A part with no name continues the arguments of the call before it.
            return
        self._calls_by_tool[name] += 1
        alias = tool_call_alias(self._calls_by_tool[name], name)
        self._reply.tool_requests.append(ToolRequest(text(call.get("id")), name, call.get("args"), alias))


class EmbedContent(WireFormat):
    """The format of `:embedContent` and `:batchEmbedContents`, which often report no usage."""

    operation = EMBEDDINGS
    provider = GEMINI
    bulky_keys = WireFormat.bulky_keys | {b'"values"'}

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        contents = [request.get("content") for request in as_dicts(body.get("requests", [body]))]
        return Request(EMBEDDINGS, endpoint, text(body.get("model")), Prompt(contents))

    def read_body(self, body: Json) -> None:
        self._reply.complete = True
        counts = dict(as_dict(body.get("usageMetadata")))
        # The Gemini API spells this key without the first s, for embeddings alone.
        details = counts.setdefault("promptTokensDetails", counts.get("promptTokenDetails"))
        usage = gemini_usage.usage_of(counts, _USAGE_KEYS)
        if usage is None:
            return

        # Each modality has its own rate for embeddings, and the price list has none for documents.
        usage.add_unit("input_document_tokens", gemini_usage.by_modality(details).get("document", 0))
        self._reply.usage = [usage]
        self._reply.final_usage = True


class Predict(EmbedContent):
    """The format of Vertex's `:predict`. It has usage for an embedding model, and none for others such as Imagen."""

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        model = text(body.get("model"))
        texts = [text(instance.get("content")) for instance in as_dicts(body.get("instances"))]
        if texts and all(texts):
            return Request(EMBEDDINGS, endpoint, model, Prompt(texts))
        return Request(OTHER, endpoint, model, Prompt())

    def read_body(self, body: Json) -> None:
        self._reply.complete = True
        token_counts = []
        for prediction in as_dicts(body.get("predictions")):
            statistics = as_dict(as_dict(prediction.get("embeddings")).get("statistics"))
            tokens = count(statistics.get("token_count"))
            if tokens is None:
                return
            token_counts.append(tokens)

        if token_counts:
            self._reply.usage = [Usage(input=sum(token_counts))]
            self._reply.final_usage = True
