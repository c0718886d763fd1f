"""Cuts a large JSON body down as it passes, to what says how the call ended and what it billed.

What makes a body large is vectors, log probabilities and encoded media. A JSON parser would build all of them first.
"""

import re

MAX_STRING = 1 << 19  # more than content capture keeps of a text
MAX_KEPT = 1 << 24

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_NEXT_STRING = re.compile(rb'[^"]*+(%s)(\s*:\s*(?=["\[{]))?' % _STRING, re.DOTALL)
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+' % _STRING, re.DOTALL)
BULKY = frozenset((b'"embedding"', b'"logprobs"', b'"prompt_logprobs"', b'"data"', b'"result"', b'"url"'))


class TooLarge(ValueError):
    """A body that is over the limit even after pruning."""


class JsonPruner:
    """A JSON text that is fed in pieces, and kept without its bulky values."""

    def __init__(self, bulky_keys: frozenset[bytes] = BULKY) -> None:
        self._bulky_keys = bulky_keys
        self._kept = bytearray()
        self._rest = b""  # a string that has not ended yet
        self._skipping = False  # the value of a bulky key
        self._depth = 0  # of brackets within that value

    def feed(self, data: bytes) -> None:
        if len(self._kept) > MAX_KEPT:
            return
        data, at = self._rest + data, 0
        while at < len(data) and (reached := (self._skip if self._skipping else self._keep)(data, at)) > at:
            at = reached
        self._rest = data[at:]
        if len(self._rest) > MAX_STRING:  # Its start is dropped, but for a backslash that escapes what comes next.
            backslashes = len(self._rest) - len(self._rest.rstrip(b"\\"))
            self._rest = b'"' + b"\\" * (backslashes % 2)

    def text(self) -> str:
        if len(self._kept) > MAX_KEPT:
            raise TooLarge(f"over {MAX_KEPT >> 20} MiB of the body is neither vectors nor media")
        return self._kept.decode("utf-8-sig", errors="replace")

    def _keep(self, data: bytes, at: int) -> int:
        found = _NEXT_STRING.match(data, at)
        if found is None:
            end = quote if (quote := data.find(b'"', at)) >= 0 else len(data)
            self._kept += data[at:end]
            return end
        if found.end(1) - found.start(1) > MAX_STRING:
            self._kept += data[at : found.start(1)] + b'""'
            return found.end(1)
        self._kept += found[0]
        if found[2] and found[1] in self._bulky_keys:
            self._kept += b"null"
            self._skipping = True
        return found.end()

    def _skip(self, data: bytes, at: int) -> int:
        if not self._depth and data[at] == ord('"'):
            found = _NEXT_STRING.match(data, at)
            self._skipping = found is None
            return found.end(1) if found else at
        found = _TO_BRACKET.match(data, at)
        assert found is not None
        end = found.end()
        if end == len(data) or data[end] == ord('"'):
            return end
        self._depth += 1 if data[end] in b"[{" else -1
        self._skipping = self._depth > 0
        return end + 1
