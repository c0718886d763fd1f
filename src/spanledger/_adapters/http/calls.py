"""Defines the handles of model calls that are made over HTTP, whichever client or transport sends them."""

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
from .stream_state import IncomingResponse, StreamState, follow_response

already_metered: ContextVar[bool] = ContextVar("spanledger.already_metered", default=False)
"""True while a client or a transport has taken charge of a request, so that the transports below it stay out."""

REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")


def call_as_metered(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with `already_metered` set."""
    outer = already_metered.get()
    try:
        # This is inside the `try`, because if an interrupt left the flag set, the thread's later calls would be missed.
        already_metered.set(True)
        return function(*args, **kwargs)
    finally:
        already_metered.set(outer)


async def call_as_metered_async(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call and await `function` with `already_metered` set."""
    outer = already_metered.get()
    try:
        already_metered.set(True)
        return await function(*args, **kwargs)
    finally:
        already_metered.set(outer)  # `reset` would fail when a pending task is destroyed.


class HttpCall(CallHandle):
    """A model call whose response is read in a wire format. The call may stay open after the client has returned."""

    wire_format: type[WireFormat]
    billed = False  # Whether a successful response has arrived.
    _stream: StreamState | None = None  # Follows a response whose body the app has yet to read.
    _possibly_queued_body: Body | None = None  # The body of a response that may turn out to run in the background.

    def _record_status(self, status: int, headers: Any, request_id: str | None) -> None:
        """Record the status of the current attempt and, if it failed, what its headers say about retrying."""
        wait_s = None
        should_retry = None
        if status >= 300:
            wait_s = retry_hints.wait_s(headers)
            should_retry = retry_hints.should_retry(headers)
        self.attempt_answered(status, request_id, wait_s, should_retry)

    def _responded_with(self, body: Body) -> None:
        """Record that the provider has taken the request, and that the reply is to be read from `body`."""
        self._possibly_queued_body = body if self.wire_format.can_run_in_background else None
        self.progress.responded(body.reply, streaming=self._stream is not None or self.request.stream)

    def _responded_unmetered(self, headers: Any) -> None:
        """Record that the provider has taken an unmetered request. Only the response's headers are read."""
        reply = Reply(complete=True)
        WireFormat.read_headers(reply, headers, streamed=False)
        self.progress.responded(lambda: reply)

    def _stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        self._end_unless_queued(error, ending)

    def _end_unless_queued(self, error: BaseException | None, ending: Ending | None) -> None:
        """End the call, unless it is a background response, which the provider runs even if the connection failed."""
        body = self._possibly_queued_body
        if self.owner and body and self.open:
            with contained("read usage"):
                reply = body.reply()
                if reply.queued and reply.id:
                    self.progress.responded(body.reply)
                    self.runs_in_background(reply.id)
                    return
        super().end(error, ending)


class HttpExchange(HttpCall):
    """One HTTP request and its response, sent by a library that we know only through its transport.

    A subclass implements `incoming` for its transport's type of response.
    """

    is_transport = True
    admits = True
    _status_failure: Ending | None = None  # Set by an error status, for which a transport raises nothing.

    def __init__(self, wire_format: type[WireFormat], request: Request, *, usage_follows: bool = False) -> None:
        """Begin the call. `usage_follows` is whether the request asks for a last chunk that has the usage."""
        self.wire_format = wire_format
        self._usage_follows = usage_follows or wire_format.usage_follows_finish
        super().__init__(request, framework=False)

    def incoming(self, response: Any) -> IncomingResponse:
        """Describe what the wrapped function returned."""
        raise NotImplementedError

    def admit(self) -> None:
        # A framework above has asked the budgets already, unless this is its library's second request.
        if self.waiting:
            super().admit()
        self._after_admission()

    async def admit_async(self) -> None:
        if self.waiting:
            await super().admit_async()
        self._after_admission()

    def record_response(self, status: int, headers: Any) -> None:
        """Record the status and the headers of a response, whether or not it is a success."""
        request_id = None
        for name in REQUEST_ID_HEADERS:
            value = headers.get(name)
            if value:
                request_id = value
                break
        self._record_status(status, headers, request_id)

    def returned(self, response: Any) -> None:
        incoming = self.incoming(response)
        self.record_response(incoming.status, incoming.headers)
        self.billed = 200 <= incoming.status < 300
        if not self.billed:
            self._status_failure = failed(str(incoming.status), "provider")
            return
        if self.request.operation == OTHER:
            self._responded_unmetered(incoming.headers)
            return

        state = follow_response(self, self.wire_format, incoming, self._stream_ended)
        state.sees_only_bytes = True
        state.usage_follows = self._usage_follows
        self._stream = state if state.arrived_unread else None
        self._responded_with(state.body)
        if state.arrived_unread:
            state.end_when_app_moves_on()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """Note that the transport has returned or raised. If it returned a stream, the call ends with that stream."""
        stream = self._stream
        self._stream = None
        if stream is None:
            if not (ending or error):
                ending = self._status_failure
            self._end_unless_queued(error, ending)
        elif error:
            stream.end(error)

    def _after_admission(self) -> None:
        """Start the attempt, as the request is sent straight after the budgets have admitted it."""
        self.attempt_started()
