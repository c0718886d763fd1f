"""Follows a response of `http.client`, in the file from which it reads its socket.

Every way to read a response ends at that file. That includes urllib3's, which takes chunks from the file by itself. The
response keeps its class and its methods.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.errors import UsageMissing
from ..._core.outcome import failed
from ..._support import contained
from ..http.stream_state import IncomingResponse, StreamState
from . import internals
from .decompression import decompress_as_it_arrives, decompressed
from .file_tap import tap_file
from .taps import StreamTap
from .wire_body import ChunkedWireBody, WireBody

_CUT_SHORT = failed("http.client.IncompleteRead", "connection", retryable=True)
_READING = contained("read usage")


def incoming_of(response: Any) -> IncomingResponse:
    """Describe a response of `http.client`, urllib or urllib3, or what VCR.py gives in place of one."""
    status = response.status
    headers = response.headers
    if hasattr(response, "release_conn") and not internals.is_replayed(response):  # The response is urllib3's.
        if response.isclosed():
            return _with_content(response, response.data or b"", is_decoded=response.decode_content)
        source = internals.response_below(response)
        if source is None:  # The response reads from a test's or a plugin's file, or from urllib3-future's.
            return IncomingResponse(status, headers, tap=partial(tap_file, response))
        response = source

    if internals.is_replayed(response):
        return _with_content(response, response.data, is_decoded=False)
    if response.fp is None or getattr(response, "length", None) == 0:
        return IncomingResponse(status, headers, b"")
    if "chunked" not in vars(response):  # One of the app's handlers has given urllib a file as the response.
        return IncomingResponse(status, headers, tap=partial(tap_file, response.fp))
    return IncomingResponse(status, headers, tap=partial(_tap, response))


def _with_content(response: Any, content: bytes, *, is_decoded: bool) -> IncomingResponse:
    if not is_decoded:
        content = decompressed(content, response.headers.get("content-encoding"))
    return IncomingResponse(response.status, response.headers, content)


def _tap(response: Any, state: StreamState) -> None:
    decompress_as_it_arrives(state.body, response.headers.get("content-encoding"))
    response.fp = _WireTap(response, state)


class _WireTap(StreamTap):
    """The tap on a response's file. It sees the body as it is on the wire, with the sizes of any chunks."""

    def __init__(self, response: Any, state: StreamState) -> None:
        super().__init__(response.fp, state)
        self._self_response = weakref.ref(response)
        self._self_wire_body = ChunkedWireBody() if response.chunked else WireBody(response.length)

    def read(self, size: int | None = -1, /) -> Any:
        data = self._self_run(self.__wrapped__.read, size)
        self._self_record(data, is_at_end=size is None or size < 0 or len(data) < size)
        return data

    def readinto(self, buffer: Any, /) -> Any:
        count = self._self_run(self.__wrapped__.readinto, buffer)
        with memoryview(buffer) as view:
            data = bytes(view.cast("B")[:count])
            is_at_end = count < view.nbytes
        self._self_record(data, is_at_end=is_at_end)
        return count

    def read1(self, size: int = -1, /) -> Any:
        data = self._self_run(self.__wrapped__.read1, size)
        self._self_record(data, is_at_end=size != 0 and not data)
        return data

    def readline(self, size: int | None = -1, /) -> Any:
        data = self._self_run(self.__wrapped__.readline, size)
        self._self_record(data, is_at_end=size != 0 and not data)
        return data

    def peek(self, size: int = 0, /) -> Any:
        """Look ahead, which takes no bytes, but is where a read by lines waits and times out."""
        return self._self_run(self.__wrapped__.peek, size)

    def close(self) -> None:
        try:
            self.__wrapped__.close()
        finally:
            self._self_state.closed()

    def _self_run(self, read: Callable[[Any], Any], argument: object) -> Any:
        """Call `read` with the state marked as being read, and end the stream if it raises."""
        state = self._self_state
        try:
            state.in_read = True
            return read(argument)
        except BaseException as error:
            state.bytes_ended(error)
            raise
        finally:
            state.in_read = False

    def _self_record(self, data: bytes, *, is_at_end: bool) -> None:
        """Give the state the body's part of `data`. `is_at_end` is whether the connection has no more to give."""
        state = self._self_state
        wire_body = self._self_wire_body
        with _READING:
            state.add(wire_body.feed(data))

        if wire_body.is_complete or (is_at_end and wire_body.lasts_until_close):
            self._self_finish()
        elif is_at_end:  # The library raises its error only after this read has returned, if it does at all.
            state.end(None, _CUT_SHORT)

    def _self_finish(self) -> None:
        try:
            self._self_state.bytes_ended(None)
        except UsageMissing:
            # The response will not learn that it has been read to its end, and would keep its connection busy.
            response = self._self_response()
            if response is not None:
                response.close()
            raise
