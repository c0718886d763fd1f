"""Passes an aiohttp response's bytes on to the app, and gives them to its `StreamState` too."""

import zlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import suppress
from typing import Any

import wrapt

from ..._support import contained
from ..formats.body import COMPACT_BYTES, Decompress
from ..http.stream_state import StreamState

_READING = contained("read usage")


def inflater() -> Decompress:
    """For an app that takes the bytes still compressed by gzip or deflate, as a proxy does."""
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)

    def decode(data: bytes) -> Iterator[bytes]:
        with suppress(zlib.error):  # That is the app's to complain of.
            while part := stream.decompress(data, COMPACT_BYTES):
                yield part
                data = stream.unconsumed_tail

    return decode


class Tap(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A stream that is passed through. The call ends, at the latest, when the app drops it."""

    def __init__(self, stream: Any, state: StreamState) -> None:
        super().__init__(stream)
        self._self_state = state

    def __del__(self) -> None:
        with suppress(AttributeError, ValueError):  # from wrapt, if an interrupt has cut `__init__` short
            self._self_state.closed()


class AiohttpTap(Tap):
    """The `content` of an aiohttp response."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        if name in ("read", "readany", "readline", "readuntil", "readexactly", "readchunk"):
            return lambda *args, **kwargs: self._self_read(found(*args, **kwargs))
        if name in ("iter_any", "iter_chunked", "iter_chunks"):
            return lambda *args, **kwargs: _Chunks(self, found(*args, **kwargs))
        return found

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _Chunks(self, aiter(self.__wrapped__))

    def read_nowait(self, n: int = -1) -> Any:
        return self._self_saw(self.__wrapped__.read_nowait(n))

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """How the response says that it is released or closed. What has come and is unread is then thrown away."""
        try:
            if not self._self_state.ended:
                with _READING, suppress(RuntimeError, TimeoutError):  # Another task is reading, or time is up.
                    self._self_state.add(self.__wrapped__.read_nowait())
            self.__wrapped__.set_exception(*args, **kwargs)
        finally:
            self._self_state.closed()

    async def _self_read(self, reading: Awaitable[Any]) -> Any:
        """A read that is cancelled loses nothing, and the app may read on."""
        try:
            self._self_state.in_read = True
            data = await reading
        except StopAsyncIteration:
            self._self_state.bytes_ended(None)
            raise
        except Exception as error:
            self._self_state.bytes_ended(error)
            raise
        finally:
            self._self_state.in_read = False
        return self._self_saw(data)

    def _self_saw(self, data: Any) -> Any:
        self._self_state.add(data[0] if isinstance(data, tuple) else data)
        if self.__wrapped__.at_eof():
            self._self_state.bytes_ended(None)
        return data


class _Chunks:
    """One of the iterators over an aiohttp response."""

    def __init__(self, tap: AiohttpTap, chunks: AsyncIterator[Any]) -> None:
        self._read, self._chunks = tap._self_read, chunks  # noqa: SLF001

    def __aiter__(self) -> "_Chunks":
        return self

    def __anext__(self) -> Any:
        return self._read(anext(self._chunks))


def tap_aiohttp(response: Any, state: StreamState) -> None:
    response.content = AiohttpTap(response.content, state)
