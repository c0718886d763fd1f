"""Generates trace and span ids that do not come from the app's random generator.

The SDK draws its ids from the `random` module. An app that seeds that would get the same ids again, and our spans would
change the numbers that the app draws.
"""

import os

from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Tracer


class SystemIdGenerator(RandomIdGenerator):
    """An id generator that draws from the operating system, so that neither a seed nor a fork can repeat an id.

    An id of 0 is not valid, so 1 takes its place.
    """

    def generate_span_id(self) -> int:
        return int.from_bytes(os.urandom(8)) or 1

    def generate_trace_id(self) -> int:
        return int.from_bytes(os.urandom(16)) or 1


SYSTEM_IDS = SystemIdGenerator()


def use_system_ids(tracer: Tracer) -> None:
    """Replace the SDK's default generator on one of our tracers. A generator that the app chose is kept."""
    if type(getattr(tracer, "id_generator", None)) is RandomIdGenerator:
        tracer.id_generator = SYSTEM_IDS  # type: ignore[attr-defined]
