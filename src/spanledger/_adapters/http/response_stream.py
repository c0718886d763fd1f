"""Reads the bytes of an httpx or httpx2 response as they pass to the app."""

import re
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

from ..._recorder import CallHandle
from ..._support.relaying import relaying, relaying_async
from ..formats.base import REPLY_HEADERS, WireFormat
from ..formats.body import Body
from ..formats.framing import SSE
from .calls import REQUEST_IDS
from .stream_state import Finish, Incoming, StreamState, follow

streams: WeakKeyDictionary[Any, StreamState] = WeakKeyDictionary()
"""By HTTP response. A state never refers to its response, so dropping that is noticed."""

_HEADERS = {name.encode(): name for name in (*REPLY_HEADERS, *REQUEST_IDS)}
_DECODE_BYTES = 1 << 14
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")


def whole_body(wire_format: type[WireFormat], response: Any, headers: dict[str, str]) -> Body:
    return Body.from_content(
        wire_format, None if headers.keys().isdisjoint(REPLY_HEADERS) else headers, response.content
    )


def incoming_of(response: Any) -> Incoming:
    content = response.content if response.is_closed else None
    headers = headers_of(response) if response.status_code < 300 else response.headers
    return Incoming(response.status_code, headers, content, partial(_tap, response))


def follow_parsed(call: CallHandle, wire_format: type[WireFormat], response: Any, finish: Finish) -> StreamState:
    """For a client whose parsed stream we wrap too, and which finds the state in `streams`."""
    state = streams[response] = follow(call, wire_format, incoming_of(response), finish)
    return state


def _tap(response: Any, state: StreamState) -> None:
    if encoded := (encoding := response.headers.get("content-encoding", "identity")) != "identity":
        state.body.decompress_with(_decoder(type(response), encoding))
    response.stream = ResponseStream(response.stream, state, encoded=encoded)


class _UsageFilter:
    """Takes the usage event that we asked for out of a stream that the app reads as bytes."""

    def __init__(self) -> None:
        self.rest = b""

    def __call__(self, chunk: bytes) -> bytes:
        whole, self.rest = SSE.cut(self.rest + chunk)
        if b"_tokens" not in whole:
            return whole
        return b"".join(event for event in _EVENT_END.split(whole) if not self._is_usage(event))

    @staticmethod
    def _is_usage(event: bytes) -> bool:
        payload = SSE.read(SSE.split(event)[0])
        return bool(payload.get("usage")) and not payload.get("choices")


class ResponseStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The response's byte stream, passed through."""

    def __init__(self, stream: Any, state: StreamState, *, encoded: bool) -> None:
        super().__init__(stream)
        self._self_state, self._self_encoded = state, encoded

    def __iter__(self) -> Iterator[bytes]:
        """Under a parsed stream the bytes are only kept, as its items tell how it ends."""
        state = self._self_state
        return state.body.tee(self.__wrapped__, state.first_bytes) if state.parsed else self._self_relay()

    def __aiter__(self) -> AsyncIterator[bytes]:
        state = self._self_state
        return state.body.tee_async(self.__wrapped__, state.first_bytes) if state.parsed else self._self_relay_async()

    def _self_relay(self) -> Iterator[bytes]:
        state, hide, add = self._self_state, self._self_filter(), None
        state.in_read = True
        try:
            with relaying(self.__wrapped__) as source:
                for chunk in source:
                    (add := add or state.first_bytes())(chunk)
                    state.in_read = False
                    yield hide(chunk) if hide else chunk
                    state.in_read = state.was_read = True
        except BaseException as error:
            state.bytes_ended(error)
            raise
        state.bytes_ended(None)
        if hide:
            yield hide.rest

    async def _self_relay_async(self) -> AsyncIterator[bytes]:
        state, hide, add = self._self_state, self._self_filter(), None
        state.in_read = True
        try:
            async with relaying_async(self.__wrapped__) as source:
                async for chunk in source:
                    (add := add or state.first_bytes())(chunk)
                    state.in_read = False
                    yield hide(chunk) if hide else chunk
                    state.in_read = state.was_read = True
        except BaseException as error:
            state.bytes_ended(error)
            raise
        state.bytes_ended(None)
        if hide:
            yield hide.rest

    def _self_filter(self) -> _UsageFilter | None:
        state = self._self_state
        return _UsageFilter() if state.hides_usage and not self._self_encoded else None

    def close(self) -> None:
        try:
            self.__wrapped__.close()
        finally:
            self._self_state.closed()

    async def aclose(self) -> None:
        try:
            await self.__wrapped__.aclose()
        finally:
            self._self_state.closed()

    def __del__(self) -> None:
        with suppress(AttributeError, ValueError):  # from wrapt, if an interrupt has cut `__init__` short
            self._self_state.closed()


def headers_of(response: Any) -> dict[str, str]:
    """The few that a successful response is read from. One pass over them is quicker than a look-up for each."""
    return {name: value.decode("latin-1") for key, value in response.headers.raw if (name := _HEADERS.get(key.lower()))}


def _decoder(response_type: Any, encoding: str) -> Callable[[bytes], Iterable[bytes]]:
    """Our one use of a private name of httpx, whose public way to decode a body cannot be fed a piece at a time."""
    decoder = response_type(200, headers={"content-encoding": encoding})._get_content_decoder()  # noqa: SLF001
    damaged = sys.modules[response_type.__module__].DecodingError

    def decode(data: bytes) -> Iterator[bytes]:
        with suppress(damaged):  # That is the client's to complain of.
            for at in range(0, len(data), _DECODE_BYTES):
                parts = decoder.decode(data[at : at + _DECODE_BYTES])
                yield from [parts] if isinstance(parts, bytes) else parts  # httpx2 gives several

    return decode
