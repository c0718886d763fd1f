"""Model calls that are made over HTTP, whichever client or transport sends them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..._core.facts import OTHER, Reply, Request
from ..._core.outcome import Ending, failed
from ..._recorder import CallHandle
from ..._support import contained
from ..formats.base import WireFormat
from ..formats.body import Body
from . import retry_hints
from .stream_state import Incoming, StreamState, follow

already_metered: ContextVar[bool] = ContextVar("spanledger.already_metered", default=False)
"""True below a client or a transport that has taken charge of the request, so that those under it stay out."""

REQUEST_IDS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")


def metered(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with `already_metered` set. If an interrupt left that set, this thread's later calls would be missed."""
    outer = already_metered.get()
    try:
        already_metered.set(True)
        return function(*args, **kwargs)
    finally:
        already_metered.set(outer)


async def metered_async(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = already_metered.get()
    try:
        already_metered.set(True)
        return await function(*args, **kwargs)
    finally:
        already_metered.set(outer)  # Not `reset`, which fails when a pending task is destroyed.


class HttpCall(CallHandle):
    """A call whose response is read in a wire format, and may go on after the client has returned."""

    wire_format: type[WireFormat]
    billed = False
    _may_be_queued: Body | None = None  # a billed response that may turn out to be a background one
    _stream: StreamState | None = None

    def _answered(self, status: int, headers: Any, request_id: str | None) -> None:
        wait, again = None, None
        if status >= 300:
            wait, again = retry_hints.wait_s(headers), retry_hints.should_retry(headers)
        self.attempt_answered(status, request_id, wait, again)

    def _responded_with(self, body: Body) -> None:
        self._may_be_queued = body if self.wire_format.can_run_in_background else None
        self.responded(body.reply, streaming=self._stream is not None or self.request.stream)

    def _responded_unread(self, headers: Any) -> None:
        """For an unmetered request, whose body is left alone."""
        reply = Reply(complete=True)
        WireFormat.read_headers(reply, headers, streamed=False)
        self.responded(lambda: reply)

    def _stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        self._end_or_queue(error, ending)

    def _end_or_queue(self, error: BaseException | None, ending: Ending | None) -> None:
        """A background response runs on, whatever became of the connection."""
        if self.owner and (body := self._may_be_queued) and self.open:
            with contained("read usage"):
                if (reply := body.reply()).queued and reply.id:
                    self.responded(body.reply)
                    self.runs_in_background(reply.id)
                    return
        super().end(error, ending)


class Exchange(HttpCall):
    """One request and its response, by a library that we know only through its transport."""

    is_transport = admits = True
    _failure: Ending | None = None  # by its status, which a transport does not raise for

    def __init__(self, wire_format: type[WireFormat], request: Request, *, usage_follows: bool = False) -> None:
        self.wire_format, self._usage_follows = wire_format, usage_follows or wire_format.usage_follows_finish
        super().__init__(request, framework=False)

    def incoming(self, response: Any) -> Incoming:
        raise NotImplementedError

    def admit(self) -> None:
        if self.waiting:  # A framework above has asked already, unless this is its library's second request.
            super().admit()
        self._leaving()

    async def admit_async(self) -> None:
        if self.waiting:
            await super().admit_async()
        self._leaving()

    def saw(self, status: int, headers: Any) -> None:
        self._answered(status, headers, next(filter(None, map(headers.get, REQUEST_IDS)), None))

    def returned(self, response: Any) -> None:
        incoming = self.incoming(response)
        self.saw(incoming.status, incoming.headers)
        self.billed = 200 <= incoming.status < 300
        if not self.billed:
            self._failure = failed(str(incoming.status), "provider")
        elif self.request.operation == OTHER:
            self._responded_unread(incoming.headers)
        else:
            state = follow(self, self.wire_format, incoming, self._stream_ended)
            state.bytes_only, state.usage_follows = True, self._usage_follows
            self._stream = state if state.unread else None
            self._responded_with(state.body)
            if state.unread:
                state.watch()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """The transport has returned or raised."""
        stream, self._stream = self._stream, None
        if stream is None:
            self._end_or_queue(error, ending or (None if error else self._failure))
        elif error:
            stream.end(error)

    def _leaving(self) -> None:
        self.attempt_started()
