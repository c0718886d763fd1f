"""Follows the file from which the app reads a response of requests or botocore, such as urllib3's `HTTPResponse`.

The app keeps that very object. Its class becomes a subclass of the same name, which overrides only the few methods that
take bytes from the connection. Every other way to read, such as `data`, `readline` or `with`, goes through those.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from io import BytesIO
from typing import Any

from ..._patching import Arguments, Keywords
from ..._patching.observers import argument
from ..._support.relaying import relaying
from ..http.stream_state import StreamState
from .taps import inflater

_TAP = "_spanledger_tap"


def tap_file(file: object, state: StreamState) -> None:
    """Give the bytes that the app reads from `file` to `state`. The call ends at the latest as the file is dropped."""
    base: type = type(file)
    try:
        file.__class__ = _tapped_class(base)
    except TypeError:  # A transport adapter has answered with a built-in file.
        if isinstance(file, BytesIO):
            state.add(file.getvalue())
        weakref.finalize(file, state.closed)
    else:
        setattr(file, _TAP, _FileTap(file, state))


class _FileTap:
    """Tells a `StreamState` what is read from one file. It does not refer to the file, and is dropped with it."""

    def __init__(self, file: Any, state: StreamState) -> None:
        self._state = state
        self._is_encoded = getattr(file, "headers", {}).get("content-encoding", "identity") != "identity"

    def __del__(self) -> None:
        self._state.closed()

    def read(self, file: Any, read: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self._state.in_read:  # One of the file's methods reads through another.
            return read(file, *args, **kwargs)
        self._choose_decoding(file, args, kwargs)
        data = self._step(lambda: read(file, *args, **kwargs))
        self._state.add(data)
        amount = argument(args, kwargs, 0, "amt")
        asked_for_all = amount in (None, -1) and read.__name__ == "read"
        if asked_for_all or (amount != 0 and not data):
            self._state.bytes_ended(None)
        return data

    def read_chunked(self, file: Any, read_chunked: Any, args: Arguments, kwargs: Keywords) -> Iterator[bytes]:
        self._choose_decoding(file, args, kwargs)
        with relaying(read_chunked(file, *args, **kwargs)) as chunks:
            while (chunk := self._step(lambda: next(chunks, None))) is not None:
                self._state.add(chunk)
                yield chunk
        self._state.bytes_ended(None)

    def stream(self, file: Any, stream: Any, args: Arguments, kwargs: Keywords) -> Iterator[bytes]:
        """Its bytes come through the two methods above, which cannot tell that it has ended or was left."""
        try:
            yield from stream(file, *args, **kwargs)
        except BaseException as error:
            self._state.bytes_ended(error)
            raise
        self._state.bytes_ended(None)

    def close(self, file: Any, close: Any, args: Arguments, kwargs: Keywords) -> None:
        try:
            close(file, *args, **kwargs)
        finally:
            if not self._state.in_read:  # urllib3 closes the file before it raises a read's error.
                self._state.closed()

    def _step(self, read: Callable[[], Any]) -> Any:
        try:
            self._state.in_read = True
            return read()
        except BaseException as error:
            self._state.bytes_ended(error)
            raise
        finally:
            self._state.in_read = False

    def _choose_decoding(self, file: Any, args: Arguments, kwargs: Keywords) -> None:
        """The first read says whether urllib3 is to decompress."""
        if self._is_encoded:
            self._is_encoded = False
            decodes = argument(args, kwargs, 1, "decode_content")
            if decodes is None:
                decodes = getattr(file, "decode_content", False)
            if not decodes:
                self._state.body.decompress_with(inflater())


_OVERRIDES = {
    "read": _FileTap.read,
    "read1": _FileTap.read,
    "read_chunked": _FileTap.read_chunked,
    "stream": _FileTap.stream,
    "close": _FileTap.close,
}


@lru_cache(maxsize=32)
def _tapped_class(base: type) -> type:
    members: dict[str, object] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    for name, wrapper in _OVERRIDES.items():
        if hasattr(base, name):  # requests asks whether there is a `stream`.
            members[name] = _override(getattr(base, name), wrapper)
    return type(base.__name__, (base,), members)


def _override(original: Any, wrapper: Any) -> Callable[..., Any]:
    def method(file: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(getattr(file, _TAP), file, original, args, kwargs)

    return method
