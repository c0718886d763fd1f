"""Steps through JSON text of any length, with only the current value in memory.

A streaming parser such as ijson stops for good at the first byte that is not JSON. Trace files have such bytes: an
app's prints, or a document that a crash has torn. This cursor can go back, and look for the next document.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator

MAX_VALUE = 64 * 2**20  # characters

_MAX_REWIND = 2**20
_LOOKAHEAD = 256  # A token or a match that ends this close to the end of the text may go on in the next block.
_SKIP_SPACE = re.compile(r"[ \t\r\n]*").match
_PLAIN_KEY = re.compile(r'[ \t\r\n]*"(\w*)":').match
# Only the end of a value is wanted, so each object is dropped as soon as it has been parsed.
_scan_value = json.JSONDecoder(strict=False, object_pairs_hook=len).raw_decode


class Malformed(Exception):
    """The error for text that is not JSON, or that ends too early."""


class TooLarge(Exception):
    """The error for a value that is longer than `MAX_VALUE`."""


class TooDeep(Exception):
    """The error for a value that is nested more deeply than Python can parse."""


class JsonCursor:
    """A position in UTF-8 text that arrives in blocks, with a mark to go back to. `line` is the line of the mark."""

    def __init__(self, blocks: Iterable[bytes], line: int) -> None:
        self.line = line
        self._blocks = codecs.iterdecode(blocks, "utf-8", "surrogateescape")
        self._text = ""
        self._position = 0
        self._mark = 0

    def mark(self) -> None:
        """Move the mark to the current position."""
        self.line += self._text.count("\n", self._mark, self._position)
        self._mark = self._position

    def rewind(self) -> None:
        """Go back to the character after the mark, so that what failed there is not tried again."""
        self._position = min(self._mark + 1, len(self._text))

    def peek(self) -> str:
        """Skip white space, and return the next character. It is empty at the end of the text."""
        character = self._text[self._position : self._position + 1]
        if character > " ":
            return character

        while True:
            space = _SKIP_SPACE(self._text, self._position)
            assert space is not None
            self._position = space.end()
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        """Return whether `pattern` matches here. It may fail to at the end of a block, so use it only as a shortcut."""
        return pattern.match(self._text, self._position) is not None

    def value(self) -> str:
        """Step over the next value, and return its text."""
        self.peek()
        end = self._end_of_value(is_last_block=False)
        while end is None:
            if len(self._text) - self._position > MAX_VALUE:
                raise TooLarge
            end = self._end_of_value(is_last_block=not self._read_more())
        if end - self._position > MAX_VALUE:
            raise TooLarge

        text = self._text[self._position : end]
        self._position = end
        return text

    def members(self) -> Iterator[str]:
        """Yield each key of the next object. The caller must step over the key's value."""
        for _ in self._parts("{", "}"):
            yield self._key()

    def items(self) -> Iterator[None]:
        """Stop before each item of the next array, which may be null. The caller must step over the item."""
        if self.peek() == "n":
            self.value()
            return iter(())
        return self._parts("[", "]")

    def text_before(self, pattern: re.Pattern[str]) -> Iterator[str]:
        """Step to the next match of `pattern` or to the end, and yield the text on the way, in pieces.

        The mark is at each piece's first character that is not white space, and afterwards at the match.
        """
        is_last_block = False
        while self.peek():
            self.mark()
            match = pattern.search(self._text, self._position)
            if match is not None:
                end = match.start()
            elif is_last_block:
                end = len(self._text)
            else:
                end = len(self._text) - _LOOKAHEAD

            if end > self._position:
                yield self._text[self._position : end]
                self._position = end
            if match is not None:
                break
            is_last_block = not self._read_more()
        self.mark()

    def _parts(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._position += 1
                yield
        self._take(closing)

    def _key(self) -> str:
        match = _PLAIN_KEY(self._text, self._position)
        if match is not None:
            self._position = match.end()
            return match[1]

        if self.peek() != '"':
            raise Malformed
        quoted_key = self.value()
        self._take(":")
        return quoted_key[1:-1]

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise Malformed
        self._position += 1

    def _end_of_value(self, *, is_last_block: bool) -> int | None:
        """Return where the value at the position ends, or None if that depends on text that has yet to be read."""
        safe_end = len(self._text) - _LOOKAHEAD
        try:
            _, end = _scan_value(self._text, self._position)
        except json.JSONDecodeError as error:
            may_go_on = error.pos > safe_end or error.msg.startswith("Unterminated string")
            if may_go_on and not is_last_block:
                return None
            raise Malformed from None
        except ValueError:  # Python limits the digits of a number.
            raise Malformed from None
        except RecursionError:
            raise TooDeep from None

        if end > safe_end and not is_last_block:
            return None
        return end

    def _read_more(self) -> bool:
        """Drop the text before the mark, and return whether there was more to read.

        The unread text is doubled, so that a long value is not scanned again for each block.
        """
        if self._position - self._mark > _MAX_REWIND:
            self.mark()

        unread = len(self._text) - self._position
        wanted = min(unread, MAX_VALUE - unread)
        blocks = []
        for block in self._blocks:
            blocks.append(block)
            wanted -= len(block)
            if wanted <= 0:
                break
        if not blocks:
            return False

        self._text = "".join([self._text[self._mark :], *blocks])
        self._position -= self._mark
        self._mark = 0
        return True
