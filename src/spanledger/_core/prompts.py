"""Measures prompts, and recognises a prompt that is sent again.

It reads strings, lists, mappings and known fields of objects. It never consumes an iterator.
"""

import re
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .facts import Prompt

MESSAGE_TOKENS = 4  # for the role and the marks around each message
MEDIA_TOKENS = 800  # for each image, file or piece of audio

MODEL_ROLES = ("assistant", "ai", "AIMessageChunk", "model", "model_output")
_NOT_THE_USERS = (*MODEL_ROLES, "reasoning", "thought", "system", "developer")

_MAX_DEPTH = 32
_LONG_TEXT_CHARACTERS = 1000
_MAX_LEADING_INSTRUCTIONS = 8

# Words pack more characters into a token than digits and punctuation do. Other scripts are sized by their bytes.
_WORD_CHARACTERS_PER_TOKEN = 4.6
_TOKENS_PER_MARK = 0.8
_OTHER_BYTES_PER_TOKEN = 3
_WORD_BYTES = (string.ascii_letters + " ").encode()
_ASCII_BYTES = bytes(range(128))

# A block of one of these types is media, even if it only refers to the media by a URL or a file's id.
_MEDIA_TYPES = {"image", "image_url", "input_image", "input_audio", "audio", "file", "input_file", "base64"}
_BASE64 = re.compile(r"data:[\w.+/=;-]*;base64,|[A-Za-z0-9+/_\r\n-]{512}")

# The model reads the values of these keys as text, even if they look like base64.
_TEXT_KEYS = {None, "text", "content", "output", "arguments", "input", "thinking"}

# The model does not read the values of these keys as text.
_IGNORED_KEYS = {
    "role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "signature", "encrypted_content", "status",
    "cache_control", "encrypted_index", "thought_signature", "thoughtSignature", "toolUseId",
}  # fmt: skip

# These fields of a client's or a framework's message objects reach the model.
_OBJECT_FIELDS = ("content", "text", "thinking", "tool_calls", "function", "name", "arguments", "input", "output")

# A message of one of these types is an embedding's input or a prompt's tokens, and has no role around it.
_BARE_MESSAGES = (int, str, list)


class _Media(NamedTuple):
    """An image, a file or audio in a prompt. It is not sized as text."""

    block: object


class PromptSize(NamedTuple):
    """A prompt's rough size, with the digests by which an estimate can compare it to another prompt."""

    size: float  # in tokens
    media: int  # the number of images, files and the like that `size` includes
    messages: int  # the number of messages
    digest: int  # the digest of those messages
    long_texts: Sequence[int] = ()  # a hash of the beginning of each long text, with the longest text first


def text_size(text: str) -> float:
    """Return the rough number of tokens in a text."""
    data = text.encode(errors="replace")
    without_words = data.translate(None, _WORD_BYTES)

    word_bytes = len(data) - len(without_words)
    other_bytes = len(without_words.translate(None, _ASCII_BYTES))
    marks = len(without_words) - other_bytes
    return word_bytes / _WORD_CHARACTERS_PER_TOKEN + marks * _TOKENS_PER_MARK + other_bytes / _OTHER_BYTES_PER_TOKEN


def size(value: object) -> float:
    """Return the rough number of tokens in any part of a prompt or a reply."""
    return _size_of(_parts(value))


def measure(prompt: Prompt) -> PromptSize:
    """Measure a prompt's messages, instructions and tool definitions."""
    messages = messages_of(prompt)
    message_parts = _parts(messages)
    parts = message_parts + _parts(prompt.system)

    parts_with_tools = list(parts)
    _add_schema(parts_with_tools, prompt.tools)
    messages_with_role = [message for message in messages if not isinstance(message, _BARE_MESSAGES)]

    long_texts = [part for part in parts if type(part) is str and len(part) > _LONG_TEXT_CHARACTERS]
    long_texts.sort(key=len, reverse=True)

    return PromptSize(
        size=MESSAGE_TOKENS * len(messages_with_role) + _size_of(parts_with_tools),
        media=list(map(type, parts)).count(_Media),
        messages=len(messages),
        digest=_hash_parts(message_parts),
        long_texts=[hash(text[:_LONG_TEXT_CHARACTERS]) for text in long_texts],
    )


def messages_of(prompt: Prompt) -> Sequence[object]:
    """Return a prompt's messages as a sequence, also if the prompt is a single text."""
    if isinstance(prompt.messages, list | tuple):
        return prompt.messages
    return [prompt.messages]


def digest(value: object) -> int:
    """Return a hash that is the same for the same words and media, whichever API's shape they are in."""
    return _hash_parts(_parts(value))


def fingerprint(prompt: Prompt) -> str:
    """Return a key that is the same whenever this prompt is sent again, to whichever model."""
    return f"resend {digest([prompt.system, prompt.messages])}"


def opening(prompt: Prompt) -> int:
    """Return a hash of the instructions and the user's first message, which all requests of a conversation share."""
    messages = messages_of(prompt)
    opening_length = 1
    for count, message in enumerate(messages[:_MAX_LEADING_INSTRUCTIONS], 1):
        if role_of(message) not in ("system", "developer"):
            opening_length = count
            break
    return digest([prompt.system, messages[:opening_length]])


def ends_with_a_question(prompt: Prompt) -> bool:
    """Return whether the last message has the user's own words.

    The role alone does not show that, because some formats put tools' answers in the user's messages too.
    """
    last_message = next(reversed(messages_of(prompt)), None)
    fields = _fields_of(last_message)
    content = fields.get("content") or fields.get("parts")
    blocks = content if isinstance(content, list | tuple) else [content]

    has_words = any(isinstance(block, str) or _fields_of(block).get("text") for block in blocks)
    return has_words and role_of(last_message) in ("user", "human", "user_input")


def before_last_reply(prompt: Prompt) -> Sequence[object] | None:
    """Return the messages before a reply of the model's that ends the prompt, or None if it ends in no such reply.

    Further instructions may follow the reply, but no words of the user's.
    """
    messages = messages_of(prompt)
    length = len(messages)
    while length and role_of(messages[length - 1]) in _NOT_THE_USERS:
        length -= 1
    if any(role_of(message) in MODEL_ROLES for message in messages[length:]):
        return messages[:length]
    return None


def role_of(message: object) -> object:
    """Return a message's `role`, or its `type` if it has no role, as in LangChain's messages."""
    fields = _fields_of(message)
    return fields.get("role") or fields.get("type")


def _fields_of(value: object) -> Mapping[str, object]:
    if isinstance(value, dict):
        return value
    return getattr(value, "__dict__", {})


def _parts(value: object) -> list[object]:
    """Return the texts, numbers and media in `value` that the model is given."""
    parts: list[object] = []
    _add_parts(parts, value, None, 0)
    return parts


def _add_parts(parts: list[object], value: object, key: object, depth: int) -> None:
    """Append the texts, numbers and media in `value` to `parts`. `key` is the key that `value` was found under."""
    if isinstance(value, str):
        if key in _TEXT_KEYS or not _BASE64.match(value):
            parts.append(value)
        else:
            parts.append(_Media(value))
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
    elif isinstance(value, (dict, Mapping)):  # `dict` is named first, because it is much quicker to check.
        block_type = value.get("type")
        if isinstance(block_type, str) and block_type in _MEDIA_TYPES:
            parts.append(_Media(value))
            return
        for name, item in value.items():
            if name not in _IGNORED_KEYS:
                _add_parts(parts, item, name, depth + 1)
    else:
        fields = getattr(value, "__dict__", {})
        for name in _OBJECT_FIELDS:
            if name in fields:
                _add_parts(parts, fields[name], name, depth + 1)


def _add_schema(parts: list[object], value: object, depth: int = 0) -> None:
    """Append the parts of tools' definitions to `parts`. The model is given their keys as well as their values."""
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


def _size_of(parts: Sequence[object]) -> float:
    """Return the rough number of tokens in these texts, media and numbers."""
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


def _hash_parts(parts: Sequence[object]) -> int:
    hashable = [_hash_media(part.block) if type(part) is _Media else part for part in parts]
    return hash(tuple(hashable))


def _hash_media(media: object, depth: int = 0) -> int:
    """Hash the text and the bytes in a block of media. Its keys and any other values are ignored."""
    if isinstance(media, Mapping) and depth < _MAX_DEPTH:
        return hash(tuple(_hash_media(item, depth + 1) for item in media.values()))
    if isinstance(media, str | bytes):
        return hash(media)
    return 0
