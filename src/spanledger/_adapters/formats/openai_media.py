"""Reads OpenAI's Images and Transcriptions APIs, and the usage object that they share with the Realtime API."""

from ..._core.facts import Endpoint, Request, Usage
from . import output_types
from .base import WireFormat
from .json_values import Json, as_dict, count, number, text
from .modalities import TokensByModality, add_modalities, flag_unpriced_media


def _by_modality(details: object) -> TokensByModality:
    """Convert an object such as `{"audio_tokens": 5}` or `{"cached_audio_tokens": 5}`."""
    tokens = {}
    for key, value in as_dict(details).items():
        modality = key.removeprefix("cached_").removesuffix("_tokens")
        tokens[modality] = count(value) or 0
    return tokens


def media_usage(counts: Json, *, output_modality: str = "text", model: str | None = None) -> list[Usage]:
    """Convert a usage object to a list of one `Usage`, or to an empty list if the object lacks a count.

    `output_modality` is what the output is taken to be if the object does not split it. `model` names the model that
    billed the tokens, if that is not the one that replied.
    """
    input_tokens = count(counts.get("input_tokens"))
    output_tokens = count(counts.get("output_tokens"))
    if input_tokens is None or output_tokens is None:
        return []

    input_details = as_dict(counts.get("input_tokens_details") or counts.get("input_token_details"))
    output_details = as_dict(counts.get("output_tokens_details") or counts.get("output_token_details"))
    cache_counts = input_details if "cached_tokens" in input_details else counts
    usage = Usage(
        input=input_tokens,
        output=output_tokens,
        cache_read=count(cache_counts.get("cached_tokens")) or 0,
        reasoning=count(output_details.get("reasoning_tokens")) or 0,
        model=model,
    )

    input_modalities = {key: tokens for key, tokens in input_details.items() if key != "cached_tokens"}
    add_modalities(
        usage,
        inputs=_by_modality(input_modalities),
        cached=_by_modality(cache_counts.get("cached_tokens_details")),
        outputs=_by_modality(output_details) or {output_modality: output_tokens},
    )
    return [usage]


def image_usage(counts: Json, model: str | None = None) -> list[Usage]:
    """Convert the usage object of an image model, as `media_usage` does."""
    return media_usage(counts, output_modality="image", model=model)


def svg_usage(fields: Json) -> list[Usage]:
    """Return the usage of the text model that wrote an SVG, if any. It is billed beside that of the image model."""
    counts = as_dict(fields.get("svg_usage"))
    return media_usage(counts, model=text(counts.get("model")) or "unknown")


class _MediaFormat(WireFormat):
    """The base of the formats for images and transcriptions, whose streams end in events like a whole response."""

    prompt_keys = ("prompt",)

    def read_body(self, body: Json) -> None:
        reply = self._reply
        counts = as_dict(body.get("usage"))
        self._read_common_fields(body)
        self._read_cost(counts)
        reply.tier = text(counts.get("service_tier")) or reply.tier  # Mistral puts the tier in the usage.

        reply.usage = [*reply.usage, *self._usage_in(body)]
        reply.complete = True
        reply.final_usage = bool(reply.usage)
        if body.get("error"):
            reply.error = "provider_error"

    def read_event(self, event: Json) -> None:
        event_type = text(event.get("type")) or ""
        if event_type.endswith((".completed", ".done", "error")):
            self.read_body(event)

    def _usage_in(self, body: Json) -> list[Usage]:
        """Return the usage in a whole response, or in one of a stream's last events."""
        raise NotImplementedError


class Images(_MediaFormat):
    """The format of `/images/generations`, `edits` and `variations`."""

    operation = "image_generation"

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        request.output_type = output_types.IMAGE
        return request

    def _usage_in(self, body: Json) -> list[Usage]:
        parts = image_usage(as_dict(body.get("usage")))
        if not parts:
            return []

        usage = parts[0]
        if usage.input and not usage.output and not body.get("svg_usage"):
            flag_unpriced_media(usage, pieces=1)
        return [*svg_usage(body), usage]


class Transcriptions(_MediaFormat):
    """The format of `/audio/transcriptions`. A response in plain text or as subtitles has no usage."""

    operation = "transcription"

    _has_events = False

    def read_event(self, event: Json) -> None:
        self._has_events = True
        super().read_event(event)

    def read_end(self) -> None:
        if not self._has_events:
            self._reply.complete = True

    def _usage_in(self, body: Json) -> list[Usage]:
        counts = as_dict(body.get("usage"))
        seconds = number(counts.get("seconds", counts.get("prompt_audio_seconds")))
        if seconds is None:
            return media_usage(counts)

        # Mistral counts tokens too, though most of its models bill only the seconds.
        usage = Usage(input=count(counts.get("prompt_tokens")) or 0, output=count(counts.get("completion_tokens")) or 0)
        usage.add_unit("input_audio_seconds", seconds)
        return [usage]
