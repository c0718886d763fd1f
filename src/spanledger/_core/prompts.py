"""Measures and recognises a prompt. It reads strings, lists, mappings and known fields, and never an iterator."""

import re
import string
from collections.abc import Mapping, Sequence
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
_BARE_MESSAGES = (int, str, list)  # An embedding's input, or a prompt's tokens, which have no role around them.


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
    return _size_of(_parts(value))


def measure(prompt: Prompt) -> Measure:
    messages = messages_of(prompt)
    said = _parts(messages)
    parts = said + _parts(prompt.system)
    framing = MESSAGE_TOKENS * len([message for message in messages if not isinstance(message, _BARE_MESSAGES)])
    with_tools = list(parts)
    _add_schema(with_tools, prompt.tools)
    long_texts = [part for part in parts if type(part) is str and len(part) > _LONG_TEXT]
    long_texts.sort(key=len, reverse=True)
    return Measure(
        size=framing + _size_of(with_tools),
        media=list(map(type, parts)).count(_Media),
        messages=len(messages),
        digest=_hash(said),
        long_texts=[hash(text[:_LONG_TEXT]) for text in long_texts],
    )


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


def _parts(value: object) -> list[object]:
    """Return the texts, numbers and media that the model is given."""
    parts: list[object] = []
    _add_parts(parts, value, None, 0)
    return parts


def _add_parts(parts: list[object], value: object, key: object, depth: int) -> None:
    if isinstance(value, str):
        is_text = key in _TEXT_KEYS or not _ENCODED.match(value)
        parts.append(value if is_text else _Media(value))
    elif value is None:
        return
    elif isinstance(value, (int, float)):
        parts.append(value)
    elif isinstance(value, (bytes, bytearray, memoryview)):
        parts.append(_Media(value))
    elif depth > _MAX_DEPTH:
        return
    elif isinstance(value, (list, tuple)):
        for item in value:
            _add_parts(parts, item, key, depth + 1)
    elif not isinstance(value, (dict, Mapping)):  # `dict` is named first, as it is much quicker to check.
        fields = getattr(value, "__dict__", {})
        for name in _FIELDS:
            if name in fields:
                _add_parts(parts, fields[name], name, depth + 1)
    elif isinstance(kind := value.get("type"), str) and kind in _MEDIA:
        parts.append(_Media(value))
    else:
        for name, item in value.items():
            if name not in _UNSEEN:
                _add_parts(parts, item, name, depth + 1)


def _size_of(parts: Sequence[object]) -> float:
    texts = []
    tokens = 0
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif type(part) is _Media:
            tokens += MEDIA_TOKENS
        else:
            tokens += 1
    return tokens + text_size("".join(texts))


def _hash(parts: Sequence[object]) -> int:
    return hash(tuple([_digest_of(part.block) if type(part) is _Media else part for part in parts]))


def _digest_of(media: object, depth: int = 0) -> int:
    if isinstance(media, Mapping) and depth < _MAX_DEPTH:
        return hash(tuple(_digest_of(item, depth + 1) for item in media.values()))
    return hash(media) if isinstance(media, str | bytes) else 0


def _add_schema(parts: list[object], value: object, depth: int = 0) -> None:
    """Add the parts of tools' definitions. The model is given their keys as well as their values."""
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, str):
        parts.append(value)
    elif isinstance(value, (list, tuple)):
        for item in value:
            _add_schema(parts, item, depth + 1)
    elif isinstance(value, (dict, Mapping)):
        for key, item in value.items():
            parts += (key, 1)  # A number counts as one token, which stands for the marks around the key.
            _add_schema(parts, item, depth + 1)
    else:
        _add_parts(parts, value, None, 0)
