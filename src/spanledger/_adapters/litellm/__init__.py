"""LiteLLM. Most of its calls are metered by the clients and transports below it, so little is left to do here."""

from . import native, refusals

PATCHES = {**refusals.PATCHES, **native.PATCHES}
