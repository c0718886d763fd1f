"""Measures and recognises a prompt. It reads strings, lists, mappings and known fields, and never an iterator."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .facts import Prompt

MESSAGE_TOKENS = 4
MEDIA_TOKENS = 800
_MAX_DEPTH = 32
_LONG_TEXT = 1000  # characters
_WORDS = (string.ascii_letters + " ").encode()
_ASCII = bytes(range(128))
# Blocks that are media even where they only refer to it, by a URL or a file's id.
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio", "file", "input_file", "base64"}
_ENCODED = re.compile(r"data:[\w.+/=;-]*;base64,|[A-Za-z0-9+/_\r\n-]{512}")
_TEXT_KEYS = {None, "text", "content", "output", "arguments", "input", "thinking"}  # The model reads these as they are.
_UNSEEN = {
    "role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "signature", "encrypted_content", "status",
    "cache_control", "encrypted_index", "thought_signature", "thoughtSignature", "toolUseId",
}  # fmt: skip
# The fields of a client's or a framework's message objects that reach the model.
_FIELDS = ("content", "text", "thinking", "tool_calls", "function", "name", "arguments", "input", "output")


class _Media(NamedTuple):
    """An image, a file or audio in a prompt, which is not sized as text."""

    block: object


class Measure(NamedTuple):
    """What an estimate needs to know of a prompt."""

    size: float  # roughly, in tokens
    media: int  # how many images, files and the like are in that
    messages: int
    digest: int  # of those messages
    long_texts: Sequence[int] = ()  # a digest of how each begins, the longest first


def text_size(text: str) -> float:
    """Words pack about 4.6 characters into a token, digits and marks far fewer, other scripts about 3 bytes."""
    data = text.encode(errors="replace")
    marks = data.translate(None, _WORDS)
    other = len(marks.translate(None, _ASCII))
    return (len(data) - len(marks)) / 4.6 + (len(marks) - other) * 0.8 + other / 3


def size(value: object) -> float:
    return sum(map(_size_of, _parts(value)))


def measure(prompt: Prompt) -> Measure:
    messages = messages_of(prompt)
    said = [*_parts(messages)]
    parts = [*said, *_parts(prompt.system)]
    framing = MESSAGE_TOKENS * sum(not isinstance(message, int | str | list) for message in messages)
    total = framing + sum(map(_size_of, parts)) + _schema_size(prompt.tools)
    long_texts = sorted((part for part in parts if type(part) is str and len(part) > _LONG_TEXT), key=len, reverse=True)
    openings = [hash(text[:_LONG_TEXT]) for text in long_texts]
    return Measure(total, sum(type(part) is _Media for part in parts), len(messages), _hash(said), openings)


def messages_of(prompt: Prompt) -> Sequence[object]:
    return prompt.messages if isinstance(prompt.messages, list | tuple) else [prompt.messages]


def digest(value: object) -> int:
    """The same for the same words and media, whichever API's shape they are in."""
    return _hash(_parts(value))


def fingerprint(prompt: Prompt) -> str:
    """The same for a request that is sent again, to whichever model."""
    return f"resend {digest([prompt.system, prompt.messages])}"


def opening(prompt: Prompt) -> int:
    """The same for each request of one conversation: its instructions and the first thing that the user said."""
    messages = messages_of(prompt)
    first = next((n for n, message in enumerate(messages[:8]) if role_of(message) not in ("system", "developer")), 0)
    return digest([prompt.system, messages[: first + 1]])


def ends_with_a_question(prompt: Prompt) -> bool:
    """Whether its last message has the user's own words. Some formats put tools' answers in the user's messages too."""
    last = next(reversed(messages_of(prompt)), None)
    content = _fields(last).get("content") or _fields(last).get("parts")
    blocks = content if isinstance(content, list | tuple) else [content]
    has_words = any(isinstance(block, str) or _fields(block).get("text") for block in blocks)
    return has_words and role_of(last) in ("user", "human", "user_input")


def role_of(message: object) -> object:
    fields = _fields(message)
    return fields.get("role") or fields.get("type")


def _fields(value: object) -> Mapping[str, object]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _parts(value: object, key: object = None, depth: int = 0) -> Iterator[object]:
    """The texts, numbers and media that the model is given."""
    if isinstance(value, str):
        yield value if key in _TEXT_KEYS or not _ENCODED.match(value) else _Media(value)
    elif isinstance(value, int | float):
        yield value
    elif isinstance(value, bytes | bytearray | memoryview):
        yield _Media(value)
    elif value is None or depth > _MAX_DEPTH:
        return
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, key, depth + 1)
    elif not isinstance(value, Mapping):
        fields = getattr(value, "__dict__", {})
        for name in _FIELDS:
            if name in fields:
                yield from _parts(fields[name], name, depth + 1)
    elif isinstance(kind := value.get("type"), str) and kind in _MEDIA:
        yield _Media(value)
    else:
        for name, item in value.items():
            if name not in _UNSEEN:
                yield from _parts(item, name, depth + 1)


def _size_of(part: object) -> float:
    return text_size(part) if isinstance(part, str) else MEDIA_TOKENS if type(part) is _Media else 1


def _hash(parts: Iterable[object]) -> int:
    return hash(tuple(_digest_of(part.block) if type(part) is _Media else part for part in parts))


def _digest_of(media: object, depth: int = 0) -> int:
    if isinstance(media, Mapping) and depth < _MAX_DEPTH:
        return hash(tuple(_digest_of(item, depth + 1) for item in media.values()))
    return hash(media) if isinstance(media, str | bytes) else 0


def _schema_size(value: object, depth: int = 0) -> float:
    """The model is given a tool's keys as well as its values."""
    if depth > _MAX_DEPTH:
        return 0
    if isinstance(value, list | tuple):
        return sum(_schema_size(item, depth + 1) for item in value)
    if isinstance(value, Mapping):
        return sum(1 + size(key) + _schema_size(item, depth + 1) for key, item in value.items())
    return size(value)
