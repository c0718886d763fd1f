"""Splits token counts by modality, for the APIs that report audio, images and video apart from text."""

from collections.abc import Mapping

from ..._core.facts import Usage

Counts = Mapping[str, int]
"""Tokens by modality, in lower case."""


def add_modalities(usage: Usage, given: Counts, cached: Counts, written: Counts) -> Usage:
    """`given` includes `cached`. In a `Usage` they stand apart, as each has its own rate."""
    room, cache_room, output_room = usage.input - usage.cache_read, usage.cache_read, usage.output - usage.reasoning
    for modality in ("audio", "image", "video"):
        from_cache = min(cached.get(modality, 0), cache_room)
        fresh = min(max(0, given.get(modality, 0) - from_cache), room)
        made = min(written.get(modality, 0), output_room)
        room, cache_room, output_room = room - fresh, cache_room - from_cache, output_room - made
        if modality == "audio":
            usage.input_audio, usage.output_audio = fresh, made
        else:
            usage.add_unit(f"input_{modality}_tokens", fresh)
            usage.add_unit(f"output_{modality}_tokens", made)
        if modality != "video":  # The list has no rate of its own for cached video.
            usage.add_unit(f"cache_{modality}_read_tokens", from_cache)
    return usage


def flag_untold_media(usage: Usage, pieces: int) -> None:
    """A reply's images and sound cost more than text, so they are unpriced unless their tokens are told apart."""
    if not (usage.output_audio or "output_image_tokens" in (usage.units or ())):
        usage.add_unit("generated_media", pieces)
