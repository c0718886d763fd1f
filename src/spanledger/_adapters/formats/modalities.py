"""Splits token counts by modality, for the APIs that report audio, images and video apart from text."""

from collections.abc import Mapping

from ..._core.facts import Usage

TokensByModality = Mapping[str, int]
"""Token counts by the name of their modality, in lower case."""


def add_modalities(
    usage: Usage, *, inputs: TokensByModality, cached: TokensByModality, outputs: TokensByModality
) -> None:
    """Record in `usage` how many of its tokens are audio, images and video. No part may exceed its total.

    `inputs` includes `cached`. A `Usage` keeps the two apart, as each has its own rate.
    """
    uncached_left = usage.input - usage.cache_read
    cached_left = usage.cache_read
    output_left = usage.output - usage.reasoning

    for modality in ("audio", "image", "video"):
        cached_tokens = min(cached.get(modality, 0), cached_left)
        uncached_tokens = min(max(0, inputs.get(modality, 0) - cached_tokens), uncached_left)
        output_tokens = min(outputs.get(modality, 0), output_left)
        cached_left -= cached_tokens
        uncached_left -= uncached_tokens
        output_left -= output_tokens

        if modality == "audio":
            usage.input_audio = uncached_tokens
            usage.output_audio = output_tokens
        else:
            usage.add_unit(f"input_{modality}_tokens", uncached_tokens)
            usage.add_unit(f"output_{modality}_tokens", output_tokens)
        if modality != "video":  # The price list has no separate rate for cached video.
            usage.add_unit(f"cache_{modality}_read_tokens", cached_tokens)


def flag_unpriced_media(usage: Usage, pieces: int) -> None:
    """Add a unit with no rate for the images and sounds in a reply, unless `usage` counts their tokens apart.

    They cost more than text, so they cannot be priced from the plain count of output tokens.
    """
    is_counted_apart = usage.output_audio or "output_image_tokens" in (usage.units or ())
    if not is_counted_apart:
        usage.add_unit("generated_media", pieces)
