"""Reads Bedrock's InvokeModel API. Its bodies are in the model's own format, and Bedrock adds its own token counts."""

import re
from collections.abc import Sequence

from ..._core.facts import EMBEDDINGS, OTHER, Endpoint, Prompt, Reply, Request, Usage
from ..._core.providers import BEDROCK
from .anthropic_messages import Messages
from .base import BEDROCK_COUNT_HEADERS, WireFormat
from .bedrock_converse import GUARDRAILS, Converse
from .json_values import Json, as_dict, as_dicts, count, integer, text
from .openai_chat import Chat

# These models bill by the image or the query.
_MODELS_WITHOUT_TOKENS = re.compile(r"image-generator|canvas|stability\.|rerank")
_NOVA_KEYS = ("schemaVersion", "inferenceConfig", "toolConfig")
_METRIC_KEYS = ("inputTokenCount", "outputTokenCount", "cacheReadInputTokenCount", "cacheWriteInputTokenCount")

# The names that the older models use for the same things.
_MAX_OUTPUT_KEYS = ("max_tokens", "max_tokens_to_sample", "max_gen_len", "maxTokenCount")
_CHOICES_KEYS = ("results", "generations", "outputs", "completions")
_FINISH_KEYS = ("stop_reason", "completionReason", "finish_reason", "finishReason")
_TEXT_KEYS = ("completion", "generation", "outputText", "text")


class _LegacyCompletion(WireFormat):
    """The formats of the older models, which have a text and a finish reason under various names."""

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        prompt = Prompt(body.get("prompt") or body.get("inputText") or body.get("message"))
        request = Request("text_completion", endpoint, text(body.get("model")), prompt, stream)

        config = {**body, **as_dict(body.get("textGenerationConfig"))}
        request.seed = integer(config.get("seed"))
        for key in _MAX_OUTPUT_KEYS:
            max_output = count(config.get(key))
            if max_output:
                request.max_output = max_output
                break
        return request

    def read_body(self, body: Json) -> None:
        self.read_event(body)
        self._reply.complete = True

    def read_event(self, event: Json) -> None:
        self._read_choice(event)
        for key in _CHOICES_KEYS:
            for choice in as_dicts(event.get(key)):
                self._read_choice(choice)

        if self._reply.finish_reasons:
            self._reply.complete = True
        if event.get("type") == "error":
            self._reply.error = "provider_error"

    def _read_choice(self, choice: Json) -> None:
        for key in _TEXT_KEYS:
            content = text(choice.get(key))
            if content:
                self._reply.text.append(content)

        for key in _FINISH_KEYS:
            finish = choice.get(key)  # This is either the reason or an object that holds it.
            reason = text(as_dict(finish).get("reason", finish))
            if reason:
                self._reply.finish_reasons.append(reason)


class _BedrockChat(Chat):
    """OpenAI's chat format as models on Bedrock use it. DeepSeek and Mistral call the finish reason `stop_reason`."""

    def _read_choice(self, choice: Json) -> None:
        reason = choice.get("finish_reason", choice.get("stop_reason"))
        super()._read_choice({**choice, "finish_reason": reason})


class InvokeModel(WireFormat):
    """The format of `/model/ID/invoke` and `invoke-with-response-stream`.

    It works out which format the model uses from the body, and leaves most of the reading to that format.
    """

    provider = BEDROCK
    usage_follows_finish = True
    bulky_keys = WireFormat.bulky_keys | {b'"embeddings"', b'"embeddingsByType"', b'"images"', b'"tokens"'}

    def __init__(self) -> None:
        super().__init__()
        self._model_reader: WireFormat | None = None
        self._metrics: Json = {}
        self._guardrail_action: str | None = None

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        model = text(body.get("model"))
        model_name = model or ""
        if _MODELS_WITHOUT_TOKENS.search(model_name):
            return Request(OTHER, endpoint, model, Prompt())
        if "embed" in model_name:
            return Request(EMBEDDINGS, endpoint, model, Prompt(body.get("inputText") or body.get("texts")))
        if "messages" not in body:
            return _LegacyCompletion.request(body, endpoint, stream)
        if "anthropic_version" in body:
            return Messages.request(body, endpoint, stream)
        if "nova" in model_name or not body.keys().isdisjoint(_NOVA_KEYS):
            return Converse.request(body, endpoint, stream)
        return Chat.request(body, endpoint, stream)

    def read_body(self, body: Json) -> None:
        reader = self._read_bedrock_fields(body)
        reader.read_body(body)

    def read_event(self, event: Json) -> None:
        reader = self._read_bedrock_fields(event)
        reader.read_event(event)

    def trim_text(self) -> None:
        if self._model_reader:
            self._model_reader.trim_text()

    def reply(self) -> Reply:
        reply = self._model_reader.reply() if self._model_reader else self._reply
        if self._guardrail_action:
            reply.hint(GUARDRAILS)  # The unit is added with the counts, which may come only with the headers.
        if self._guardrail_action == "INTERVENED":
            reply.hint("guardrail_intervened")
            reply.complete = True
        _apply_bedrock_counts(reply, [self._metrics.get(key) for key in _METRIC_KEYS])
        return reply

    @classmethod
    def read_headers(cls, reply: Reply, headers: Json, *, streamed: bool) -> None:
        super().read_headers(reply, headers, streamed=streamed)
        _apply_bedrock_counts(reply, [headers.get(name) for name in BEDROCK_COUNT_HEADERS])

    def _read_bedrock_fields(self, event: Json) -> WireFormat:
        """Read what Bedrock has added to a body or an event, and return the reader for the rest of it."""
        self._metrics = as_dict(event.get("amazon-bedrock-invocationMetrics")) or self._metrics
        if self._guardrail_action != "INTERVENED":
            self._guardrail_action = text(event.get("amazon-bedrock-guardrailAction")) or self._guardrail_action

        if self._model_reader is None:
            self._model_reader = _reader_for(event)
        return self._model_reader


def _reader_for(first_event: Json) -> WireFormat:
    """Return a new reader of the format that a whole body, or a stream's first event, is in."""
    if first_event.get("type") in ("message", "message_start"):
        return Messages()
    if "choices" in first_event:
        return _BedrockChat()
    if "output" in first_event or "messageStart" in first_event:
        return Converse()
    return _LegacyCompletion()


def _apply_bedrock_counts(reply: Reply, counts: Sequence[object]) -> None:
    """Set the reply's usage from Bedrock's counts of input, output, cache reads and cache writes, in that order.

    Bedrock's counts are what it bills. The model's own counts have more detail, so they are kept if they agree.
    """
    input_tokens, output_tokens, cache_read, cache_write = map(count, counts)
    if input_tokens is None:
        return

    keep_model_counts = False
    units = None
    if reply.usage:
        own = reply.usage[-1]
        inputs_agree = input_tokens in (own.input, own.input - own.cache_read - own.cache_write)
        outputs_agree = output_tokens in (None, own.output)
        keep_model_counts = (inputs_agree and outputs_agree) or len(reply.usage) > 1
        units = own.units

    if not keep_model_counts:
        cache_read = cache_read or 0
        cache_write = cache_write or 0
        usage = Usage(
            input=input_tokens + cache_read + cache_write,
            output=output_tokens or 0,
            cache_read=cache_read,
            cache_write=cache_write,
            units=units,
        )
        reply.usage = [usage]

    if GUARDRAILS in reply.hints and GUARDRAILS not in (reply.usage[-1].units or ()):
        reply.usage[-1].add_unit(GUARDRAILS)
    reply.complete = True
    reply.final_usage = True
