"""Reads the bytes of an httpx or httpx2 response as they pass to the app."""

import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

from ..._recorder import CallHandle
from ..._support.relaying import relaying, relaying_async
from ..formats.base import REPLY_HEADERS, WireFormat
from ..formats.body import Body, Decompress
from ..formats.framing import SSE
from .calls import REQUEST_ID_HEADERS
from .stream_state import IncomingResponse, OnEnd, StreamState, follow_response

streams: WeakKeyDictionary[Any, StreamState] = WeakKeyDictionary()
"""The state of each streamed response of a Stainless client, by the response.

A state never refers to its response, so we notice when the app drops the response.
"""

_WANTED_HEADERS = {name.encode(): name for name in (*REPLY_HEADERS, *REQUEST_ID_HEADERS)}
_DECOMPRESS_STEP_BYTES = 1 << 14
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")


def headers_of(response: Any) -> dict[str, str]:
    """Return the few headers that we read from a successful response.

    One pass over all the headers is quicker than a look-up for each.
    """
    headers = {}
    for raw_name, raw_value in response.headers.raw:
        name = _WANTED_HEADERS.get(raw_name.lower())
        if name:
            headers[name] = raw_value.decode("latin-1")
    return headers


def whole_body(wire_format: type[WireFormat], response: Any, headers: dict[str, str]) -> Body:
    """Return the body of a response that the client has read in full."""
    reply_headers = None if headers.keys().isdisjoint(REPLY_HEADERS) else headers
    return Body.from_content(wire_format, reply_headers, response.content)


def incoming_of(response: Any) -> IncomingResponse:
    """Describe an httpx response in terms that need no knowledge of httpx."""
    content = response.content if response.is_closed else None
    headers = headers_of(response) if response.status_code < 300 else response.headers
    return IncomingResponse(response.status_code, headers, content, partial(_tap, response))


def follow_sdk_response(call: CallHandle, wire_format: type[WireFormat], response: Any, on_end: OnEnd) -> StreamState:
    """Follow a response of a Stainless client, and put its state in `streams` for our patch on its parsed stream."""
    state = follow_response(call, wire_format, incoming_of(response), on_end)
    streams[response] = state
    return state


def _tap(response: Any, state: StreamState) -> None:
    """Wrap the response's byte stream, so that `state` is given what the app reads."""
    encoding = response.headers.get("content-encoding", "identity")
    is_compressed = encoding != "identity"
    if is_compressed:
        state.body.decompress_with(_decompressor(type(response), encoding))
    response.stream = ResponseStream(response.stream, state, is_compressed=is_compressed)


class _UsageFilter:
    """A filter that takes the usage event that we asked for out of a stream that the app reads as bytes."""

    def __init__(self) -> None:
        self.partial_event = b""  # Held back until the rest of the event arrives.

    def apply(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes, without the usage event."""
        whole_events, self.partial_event = SSE.cut(self.partial_event + chunk)
        if b"_tokens" not in whole_events:
            return whole_events
        return b"".join(event for event in _EVENT_END.split(whole_events) if not self._is_usage(event))

    @staticmethod
    def _is_usage(event: bytes) -> bool:
        payload = SSE.read(SSE.split(event)[0])
        return bool(payload.get("usage")) and not payload.get("choices")


class ResponseStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a response's byte stream, which tells a `StreamState` what the app reads.

    If the app reads parsed items, the bytes are only stored, because the wrapper on those items tells how the stream
    ends. wrapt keeps an attribute on the proxy itself if its name starts with `_self_`.
    """

    def __init__(self, stream: Any, state: StreamState, *, is_compressed: bool) -> None:
        super().__init__(stream)
        self._self_state = state
        self._self_is_compressed = is_compressed

    def __iter__(self) -> Iterator[bytes]:
        state = self._self_state
        if state.app_reads_items:
            return state.body.tee(self.__wrapped__, state.bytes_arriving)
        return self._self_relay()

    def __aiter__(self) -> AsyncIterator[bytes]:
        state = self._self_state
        if state.app_reads_items:
            return state.body.tee_async(self.__wrapped__, state.bytes_arriving)
        return self._self_relay_async()

    def _self_relay(self) -> Iterator[bytes]:
        """Yield the chunks to an app that reads bytes, and tell the state of each chunk and of the end."""
        state = self._self_state
        usage_filter = self._self_usage_filter()
        add_chunk = None
        state.in_read = True
        try:
            with relaying(self.__wrapped__) as source:
                for chunk in source:
                    if add_chunk is None:
                        add_chunk = state.bytes_arriving()
                    add_chunk(chunk)
                    state.in_read = False
                    yield usage_filter.apply(chunk) if usage_filter else chunk
                    state.in_read = True
                    state.was_read = True
        except BaseException as error:
            state.bytes_ended(error)
            raise

        state.bytes_ended(None)
        if usage_filter:
            yield usage_filter.partial_event

    async def _self_relay_async(self) -> AsyncIterator[bytes]:
        state = self._self_state
        usage_filter = self._self_usage_filter()
        add_chunk = None
        state.in_read = True
        try:
            async with relaying_async(self.__wrapped__) as source:
                async for chunk in source:
                    if add_chunk is None:
                        add_chunk = state.bytes_arriving()
                    add_chunk(chunk)
                    state.in_read = False
                    yield usage_filter.apply(chunk) if usage_filter else chunk
                    state.in_read = True
                    state.was_read = True
        except BaseException as error:
            state.bytes_ended(error)
            raise

        state.bytes_ended(None)
        if usage_filter:
            yield usage_filter.partial_event

    def _self_usage_filter(self) -> _UsageFilter | None:
        if self._self_state.hides_usage and not self._self_is_compressed:
            return _UsageFilter()
        return None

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
        with suppress(AttributeError, ValueError):  # wrapt raises these if an interrupt has cut `__init__` short.
            self._self_state.closed()


def _decompressor(response_type: Any, encoding: str) -> Decompress:
    """Return a function that decompresses a body piece by piece, with httpx's own decoder for `encoding`."""
    # The decoder is private, but httpx's public way to decode a body cannot be fed a piece at a time.
    decoder = response_type(200, headers={"content-encoding": encoding})._get_content_decoder()  # noqa: SLF001
    decoding_error = sys.modules[response_type.__module__].DecodingError

    def decompress(data: bytes) -> Iterator[bytes]:
        with suppress(decoding_error):  # The client reports a damaged body itself.
            for start in range(0, len(data), _DECOMPRESS_STEP_BYTES):
                decoded = decoder.decode(data[start : start + _DECOMPRESS_STEP_BYTES])
                if isinstance(decoded, bytes):
                    yield decoded
                else:  # httpx2 gives several pieces.
                    yield from decoded

    return decompress
