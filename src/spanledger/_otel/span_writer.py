"""Defines `SpanWriter`, through which every write to one of our spans goes."""

from typing import Any

import msgspec
from opentelemetry.trace import Span, StatusCode

from .._support import contained
from .._support.text import encodable
from . import allowlist, backends, names
from .attributes import Attributes

_OUR_NAMES = frozenset(value for name, value in vars(names).items() if name.isupper()) | backends.NAMES
_encode_msgpack = msgspec.msgpack.Encoder().encode
_WRITING = contained("write to a span")
_ENDING = contained("end a span")


class SpanWriter:
    """The writer of one of our spans.

    It repairs text that is not valid UTF-8, because an exporter would reject a whole batch of spans for one such text.

    It also lists, in `spanledger.app_keys`, the names of the attributes that the app gave us. With that list, an
    allowlist can tell those attributes from any that a library wrote on whichever span was current.
    """

    __slots__ = ("_app_keys", "span")

    def __init__(self, span: Span, attrs: Attributes) -> None:
        """Wrap `span`, which was started with the attributes `attrs`."""
        self.span = span
        self._app_keys: tuple[str, ...] = ()
        self._note_app_keys(attrs)

    def set(self, attrs: Attributes) -> None:
        """Add attributes to the span."""
        with _WRITING:
            attrs = with_encodable_text(attrs)
            self._note_app_keys(attrs)
            self._write(attrs)

    def rename(self, name: str) -> None:
        with _WRITING:
            self.span.update_name(encodable(name))

    def end(self, attrs: Attributes, problem: str | None, at: int | None = None) -> None:
        """Add the last attributes and end the span, at `at` in Unix nanoseconds or else now.

        If `problem` is given, the span's status is an error with that description.
        """
        self.set(attrs)
        with _ENDING:
            if self._app_keys:
                self._write({names.APP_KEYS: self._app_keys})
            if problem:
                problem = encodable(problem)
            self._finish(problem, at)

    def _write(self, attrs: Attributes) -> None:
        if len(attrs) == 1:
            # This is quicker than `set_attributes`, where the SDK takes long to check the mapping.
            [(name, value)] = attrs.items()
            self.span.set_attribute(name, value)
        elif attrs:
            self.span.set_attributes(attrs)

    def _finish(self, problem: str | None, at: int | None) -> None:
        if problem:
            self.span.set_status(StatusCode.ERROR, problem)
        self.span.end(at)

    def _note_app_keys(self, attrs: Attributes) -> None:
        """Remember the names in `attrs` that the allowlist would drop, except ours, such as those of content."""
        if _OUR_NAMES.issuperset(attrs):
            return

        for name in attrs:
            is_unlisted = isinstance(name, str) and not allowlist.allows_attribute(name)
            if is_unlisted and name not in _OUR_NAMES and name not in self._app_keys:
                self._app_keys += (name,)


def with_encodable_text(attrs: Attributes) -> Attributes:
    """Return the attributes with all their text valid as UTF-8. They are copied only if some may be invalid."""
    try:
        _encode_msgpack(attrs)  # This fails on invalid text, and is many times quicker than checking each value.
    except (ValueError, TypeError, OverflowError):
        return {_encodable_value(name): _encodable_value(value) for name, value in attrs.items()}
    return attrs


def _encodable_value(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [encodable(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, str):
        return encodable(value)
    return value
