"""Covers what the clients and transports below LiteLLM cannot, as they meter most of its calls.

`refusals.py` brings a refusal out of LiteLLM unchanged. `native.py` traces the calls that LiteLLM sends from Rust.
"""

from . import native, refusals

PATCHES = {**refusals.PATCHES, **native.PATCHES}
