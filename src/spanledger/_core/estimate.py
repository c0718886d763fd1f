"""Token estimates that need no tokenizer: a rough size, corrected by the usage that a turn has reported."""

from __future__ import annotations

import string
from collections.abc import Mapping
from typing import NamedTuple

from .facts import Prompt, Reply, Request

MAX_MODELS = 64
_MAX_DEPTH = 32
_MESSAGE_TOKENS = 4
_MEDIA_TOKENS = 800
_PRIOR_TOKENS = 16  # how much evidence it takes to move halfway from the rough size
_WORDS = (string.ascii_letters + " ").encode()
_ASCII = bytes(range(128))
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio", "file", "input_file", "base64"}
_UNSEEN = {"role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "signature", "encrypted_content", "status"}
# The fields of a client's or a framework's message objects that reach the model.
_FIELDS = ("content", "text", "thinking", "tool_calls", "function", "name", "arguments", "input", "output")


def text_size(text: str) -> float:
    """Words pack about 4.6 characters into a token, digits and marks far fewer, other scripts about 3 bytes."""
    data = text.encode(errors="replace")
    marks = data.translate(None, _WORDS)
    other = len(marks.translate(None, _ASCII))
    return (len(data) - len(marks)) / 4.6 + (len(marks) - other) * 0.8 + other / 3


def _size(value: object, depth: int = 0, schema: bool = False) -> float:
    """Reads only strings, lists, mappings and known fields: an iterator belongs to the caller."""
    if isinstance(value, str):
        return text_size(value)
    if isinstance(value, int | float):
        return 1
    if value is None or depth > _MAX_DEPTH:
        return 0
    if isinstance(value, list | tuple):
        return sum(_size(item, depth + 1, schema) for item in value)
    if not isinstance(value, Mapping):
        return sum(_size(getattr(value, "__dict__", {}).get(name), depth + 1) for name in _FIELDS)
    if schema:
        return sum(1 + _size(key) + _size(item, depth + 1, schema) for key, item in value.items())
    if isinstance(kind := value.get("type"), str) and kind in _MEDIA:
        return _MEDIA_TOKENS
    return sum(_size(item, depth + 1) for key, item in value.items() if key not in _UNSEEN)


def prompt_size(prompt: Prompt) -> float:
    messages = prompt.messages if isinstance(prompt.messages, list | tuple) else [prompt.messages]
    framing = _MESSAGE_TOKENS * sum(not isinstance(message, int | str | list) for message in messages)
    return framing + _size(messages) + _size(prompt.system) + _size(prompt.tools, schema=True)


def output_tokens(reply: Reply) -> int:
    calls = sum(_MESSAGE_TOKENS + _size(call.name) + _size(call.arguments) for call in reply.tool_requests)
    return round(text_size("".join(reply.text + reply.thinking)) + calls)


def fingerprint(prompt: Prompt) -> str:
    """The same for a request that is sent again, to whichever model."""
    messages = prompt.messages if isinstance(prompt.messages, list | tuple) else [prompt.messages]
    last = messages[-1] if messages else None
    content = last.get("content") if isinstance(last, Mapping) else getattr(last, "content", last)
    return f"resend {len(messages)} {hash(content if isinstance(content, str) else _size(content))}"


class _Seen(NamedTuple):
    size: float
    input: int
    output: int
    grown_size: float  # how the prompt has grown from call to call, by size and by the provider's count
    grown_tokens: float


class Estimator:
    """A turn's memory of its calls. A loop's next prompt is its last one, whose count is known, and a little more."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str | None, bool], _Seen] = {}
        self._longest: dict[str | None, int] = {}

    def input_tokens(self, request: Request, size: float) -> int:
        seen = self._seen.get(_thread_of(request))
        if seen is None and request.offers_tools:
            # The loop has fallen back on another model, or a framework and its client name the model differently.
            seen = next((other for (_, loops), other in list(self._seen.items()) if loops), None)
        if seen is None:
            return max(1, round(size))
        rate = (seen.grown_tokens + _PRIOR_TOKENS) / (seen.grown_size + _PRIOR_TOKENS)
        if request.continues:
            return round(seen.input + seen.output + size * rate)
        if size < seen.size:
            return max(1, round(size * seen.input / seen.size))
        return max(1, round(seen.input + (size - seen.size) * rate))

    def output_tokens(self, request: Request) -> int:
        if request.max_output is not None:
            return request.max_output * request.choices
        return self._longest.get(request.model) or max(self._longest.values(), default=0)

    def learn(self, request: Request, size: float, input_tokens: int, output_tokens: int) -> None:
        thread = _thread_of(request)
        seen = self._seen.get(thread)
        if seen is None and len(self._seen) >= MAX_MODELS:
            return
        grown = (0.0, 0.0)
        if seen is not None:
            grown = (seen.grown_size, seen.grown_tokens)
            if size > seen.size and input_tokens > seen.input and not request.continues:
                grown = (grown[0] + size - seen.size, grown[1] + input_tokens - seen.input)
        self._seen[thread] = _Seen(size, input_tokens, output_tokens, *grown)
        self._longest[request.model] = max(output_tokens, self._longest.get(request.model, 0))


def _thread_of(request: Request) -> tuple[str | None, bool]:
    """Keeps a loop's calls apart from side calls to the same model."""
    return request.model, request.offers_tools
