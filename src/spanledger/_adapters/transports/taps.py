"""Defines taps: proxies that pass a response's bytes on to the app, and give them to its `StreamState` too."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import wrapt

from ..._support import contained
from ..http.stream_state import StreamState

_READING = contained("read usage")


class StreamTap(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a stream, whose call ends at the latest when the app drops it. A subclass reports what is read.

    wrapt keeps an attribute on the proxy itself if its name starts with `_self_`.
    """

    def __init__(self, stream: Any, state: StreamState) -> None:
        super().__init__(stream)
        self._self_state = state

    def __del__(self) -> None:
        with suppress(AttributeError, ValueError):  # wrapt raises these if an interrupt has cut `__init__` short.
            self._self_state.closed()


class _AiohttpTap(StreamTap):
    """The tap on the `content` of an aiohttp response."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(self.__wrapped__, name)
        if name in ("read", "readany", "readline", "readuntil", "readexactly", "readchunk"):
            return lambda *args, **kwargs: self._self_read(original(*args, **kwargs))
        if name in ("iter_any", "iter_chunked", "iter_chunks"):
            return lambda *args, **kwargs: _TappedIterator(original(*args, **kwargs), self._self_read)
        return original

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _TappedIterator(aiter(self.__wrapped__), self._self_read)

    def read_nowait(self, n: int = -1) -> Any:
        data = self.__wrapped__.read_nowait(n)
        self._self_record(data)
        return data

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """End the stream, as aiohttp calls this when the response is released or closed.

        Bytes that have arrived unread are then thrown away, so we take them first.
        """
        try:
            if not self._self_state.ended:
                # aiohttp raises these errors if another task is reading, or if the time is up.
                with _READING, suppress(RuntimeError, TimeoutError):
                    self._self_state.add(self.__wrapped__.read_nowait())
            self.__wrapped__.set_exception(*args, **kwargs)
        finally:
            self._self_state.closed()

    async def _self_read(self, pending_read: Awaitable[Any]) -> Any:
        """Await one read, and record its result. A cancelled read does not end the stream, as the app may read on."""
        try:
            self._self_state.in_read = True
            data = await pending_read
        except StopAsyncIteration:
            self._self_state.bytes_ended(None)
            raise
        except Exception as error:
            self._self_state.bytes_ended(error)
            raise
        finally:
            self._self_state.in_read = False

        self._self_record(data)
        return data

    def _self_record(self, data: Any) -> None:
        chunk = data[0] if isinstance(data, tuple) else data  # `readchunk` gives the bytes and a flag.
        self._self_state.add(chunk)
        if self.__wrapped__.at_eof():
            self._self_state.bytes_ended(None)


class _TappedIterator:
    """An iterator over an aiohttp response, each of whose reads is awaited by the response's tap."""

    def __init__(self, chunks: AsyncIterator[Any], await_read: Callable[[Awaitable[Any]], Any]) -> None:
        self._chunks = chunks
        self._await_read = await_read

    def __aiter__(self) -> "_TappedIterator":
        return self

    def __anext__(self) -> Any:
        return self._await_read(anext(self._chunks))


def tap_aiohttp(response: Any, state: StreamState) -> None:
    """Give `state` the bytes that the app reads from an aiohttp response."""
    response.content = _AiohttpTap(response.content, state)
