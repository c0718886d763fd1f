"""Cuts a large JSON body down, as it passes, to the parts that say how the call ended and what it billed.

What makes a body large is vectors, log probabilities and encoded media. A JSON parser would build all of them first.
"""

import re

MAX_STRING = 1 << 19  # This is more than content capture keeps of a text.
MAX_KEPT = 1 << 24

BULKY_KEYS = frozenset((b'"embedding"', b'"logprobs"', b'"prompt_logprobs"', b'"data"', b'"result"', b'"url"'))

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
# Matches through the next string, which is group 1. Group 2 is the colon, if a string, array or object follows one.
_NEXT_STRING = re.compile(rb'[^"]*+(%s)(\s*:\s*(?=["\[{]))?' % _STRING, re.DOTALL)
# Matches up to the next bracket outside a string, or up to a string that has not ended.
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+' % _STRING, re.DOTALL)


class TooLarge(ValueError):
    """A body is over the size limit even after pruning."""


class JsonPruner:
    """A JSON text that is fed in pieces, and kept without its bulky values.

    The value of a bulky key becomes `null`, and a string longer than `MAX_STRING` is emptied or loses its start.
    """

    def __init__(self, bulky_keys: frozenset[bytes] = BULKY_KEYS) -> None:
        self._bulky_keys = bulky_keys
        self._kept = bytearray()
        self._open_string = b""  # The start of a string whose closing quote has not arrived.
        self._is_skipping = False  # Whether the text is inside the value of a bulky key.
        self._depth = 0  # How many brackets are open inside that value.

    def feed(self, data: bytes) -> None:
        """Take the next piece of the text."""
        if len(self._kept) > MAX_KEPT:
            return

        data = self._open_string + data
        position = 0
        while position < len(data):
            step = self._skip if self._is_skipping else self._keep
            reached = step(data, position)
            if reached <= position:
                break
            position = reached

        self._open_string = data[position:]
        if len(self._open_string) > MAX_STRING:
            # Drop the string's start, except for a backslash that escapes the next byte to arrive.
            backslashes = len(self._open_string) - len(self._open_string.rstrip(b"\\"))
            self._open_string = b'"' + b"\\" * (backslashes % 2)

    def text(self) -> str:
        """Return the pruned text so far. Raise `TooLarge` if it is still over the limit."""
        if len(self._kept) > MAX_KEPT:
            raise TooLarge(f"over {MAX_KEPT >> 20} MiB of the body is neither vectors nor media")
        return self._kept.decode("utf-8-sig", errors="replace")

    def _keep(self, data: bytes, position: int) -> int:
        """Keep the bytes from `position` through the next whole string. Return the position that was reached."""
        match = _NEXT_STRING.match(data, position)
        if match is None:
            end = data.find(b'"', position)
            if end < 0:
                end = len(data)
            self._kept += data[position:end]
            return end

        string_start, string_end = match.span(1)
        if string_end - string_start > MAX_STRING:
            self._kept += data[position:string_start] + b'""'
            return string_end

        self._kept += match[0]
        if match[2] and match[1] in self._bulky_keys:
            self._kept += b"null"
            self._is_skipping = True
        return match.end()

    def _skip(self, data: bytes, position: int) -> int:
        """Pass over a bulky string, or through a bulky value's next bracket. Return the position that was reached."""
        if self._depth == 0 and data[position] == ord('"'):
            match = _NEXT_STRING.match(data, position)
            if match is None:
                return position
            self._is_skipping = False
            return match.end(1)

        match = _UP_TO_BRACKET.match(data, position)
        assert match is not None
        end = match.end()
        if end == len(data) or data[end] == ord('"'):
            return end

        if data[end] in b"[{":
            self._depth += 1
        else:
            self._depth -= 1
        self._is_skipping = self._depth > 0
        return end + 1
