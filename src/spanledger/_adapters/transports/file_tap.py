"""Follows the file from which the app reads a response of requests or botocore, such as urllib3's `HTTPResponse`.

The app keeps the very same object. We change its class to a subclass of the same name, which overrides only the few
methods that take bytes from the connection. Every other way to read, such as `data`, `readline` or `with`, goes through
those methods.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from io import BytesIO
from typing import Any

from ..._patching import Arguments, Keywords, argument
from ..._support.relaying import relaying
from ..http.stream_state import StreamState
from .decompression import decompress_as_it_arrives

_TAP_ATTRIBUTE = "_spanledger_tap"


def tap_file(file: object, state: StreamState) -> None:
    """Give `state` the bytes that the app reads from `file`. The call ends, at the latest, when the file is dropped."""
    file_class: type = type(file)
    try:
        file.__class__ = _tapped_class(file_class)
    except TypeError:  # A transport adapter has answered with a built-in file, whose class cannot be changed.
        if isinstance(file, BytesIO):
            state.add(file.getvalue())
        weakref.finalize(file, state.closed)
    else:
        setattr(file, _TAP_ATTRIBUTE, _FileTap(file, state))


class _FileTap:
    """The wrappers that tell a `StreamState` what is read from one file. Each is given the file's own method.

    The file refers to its tap and not the reverse, so the tap is dropped along with the file.
    """

    def __init__(self, file: Any, state: StreamState) -> None:
        self._state = state
        self._encoding = getattr(file, "headers", {}).get("content-encoding", "identity")
        self._may_need_decompressing = self._encoding != "identity"

    def __del__(self) -> None:
        self._state.closed()

    def read(self, file: Any, read: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self._state.in_read:  # One of the file's methods is reading through another.
            return read(file, *args, **kwargs)

        self._set_up_decompression(file, args, kwargs)
        data = self._run_read(lambda: read(file, *args, **kwargs))
        self._state.add(data)

        amount = argument(args, kwargs, 0, "amt")
        asked_for_all = amount in (None, -1) and read.__name__ == "read"
        is_exhausted = amount != 0 and not data
        if asked_for_all or is_exhausted:
            self._state.bytes_ended(None)
        return data

    def read_chunked(self, file: Any, read_chunked: Any, args: Arguments, kwargs: Keywords) -> Iterator[bytes]:
        self._set_up_decompression(file, args, kwargs)
        with relaying(read_chunked(file, *args, **kwargs)) as chunks:
            while True:
                chunk = self._run_read(lambda: next(chunks, None))
                if chunk is None:
                    break
                self._state.add(chunk)
                yield chunk
        self._state.bytes_ended(None)

    def stream(self, file: Any, stream: Any, args: Arguments, kwargs: Keywords) -> Iterator[bytes]:
        """Report that the stream has ended, or that the app has left it.

        The bytes are recorded by `read` or `read_chunked`, which the stream calls. Those cannot tell how it ends.
        """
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

    def _run_read(self, read: Callable[[], Any]) -> Any:
        """Call `read` with the state marked as being read, and end the stream if it raises."""
        try:
            self._state.in_read = True
            return read()
        except BaseException as error:
            self._state.bytes_ended(error)
            raise
        finally:
            self._state.in_read = False

    def _set_up_decompression(self, file: Any, args: Arguments, kwargs: Keywords) -> None:
        """Decompress our copy of a compressed body, unless the app's first read tells urllib3 to do that."""
        if not self._may_need_decompressing:
            return
        self._may_need_decompressing = False

        urllib3_decompresses = argument(args, kwargs, 1, "decode_content")
        if urllib3_decompresses is None:
            urllib3_decompresses = getattr(file, "decode_content", False)
        if not urllib3_decompresses:
            decompress_as_it_arrives(self._state.body, self._encoding)


_OVERRIDES = {
    "read": _FileTap.read,
    "read1": _FileTap.read,
    "read_chunked": _FileTap.read_chunked,
    "stream": _FileTap.stream,
    "close": _FileTap.close,
}


@lru_cache(maxsize=32)
def _tapped_class(base: type) -> type:
    """Return a subclass of `base`, with the same name, whose ways to read go through the file's `_FileTap`."""
    members: dict[str, object] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    for name, wrapper in _OVERRIDES.items():
        if hasattr(base, name):  # No method is added, because requests checks whether the file has `stream`.
            members[name] = _override(getattr(base, name), wrapper)
    return type(base.__name__, (base,), members)


def _override(original: Any, wrapper: Any) -> Callable[..., Any]:
    def method(file: Any, *args: Any, **kwargs: Any) -> Any:
        tap = getattr(file, _TAP_ATTRIBUTE)
        return wrapper(tap, file, original, args, kwargs)

    return method
