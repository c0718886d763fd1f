"""Meters a request of Anthropic's client whose middleware can turn it into several billed requests.

Middleware resumes a paused turn, or falls back to another model. It does so inside `request`, or while the app reads a
stream that joins the responses. Our call always stands for the latest HTTP request, which is put to the budgets before
it is sent. Each earlier request is split off as a call below it. So all of them draw on the same budgets, and the last
decides the outcome.
"""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ..._core.outcome import Ending
from ..formats.body import Body
from ..http.response_stream import follow_sdk_response, streams
from ..http.stream_state import StreamState
from .request import SdkRequest, body_of, current_request

# Every HTTP request that middleware derives from the first one keeps its idempotency key.
_by_idempotency_key: "WeakValueDictionary[str, MiddlewareRequest]" = WeakValueDictionary()


class _StreamEnd(NamedTuple):
    """How the stream of one response ended."""

    error: BaseException | None
    ending: Ending | None


class MiddlewareRequest(SdkRequest):
    """One logical request of a client that has middleware."""

    _was_split = False  # Whether an earlier billed request has been split off.
    _more_may_follow = True  # Whether middleware can still send another request when a response ends.
    _latest_end: _StreamEnd | None = None  # Is kept until we know whether another request follows.
    _joined_stream: StreamState | None = None  # The stream that middleware gave the app in place of a response's own.

    @staticmethod
    def find(options: Any) -> "MiddlewareRequest | None":
        """Return the open logical request that an HTTP request belongs to, wherever that is sent from, or None."""
        request = current_request.get()
        key = options.idempotency_key or ""
        if not isinstance(request, MiddlewareRequest):
            request = _by_idempotency_key.get(key)
        elif key:
            _by_idempotency_key[key] = request

        if request and request.open:
            return request
        return None

    def prepare_next_attempt(self, options: Any) -> bool:
        """Note that an HTTP request is about to be sent. Return whether the budgets have yet to admit it."""
        if self.billed:
            self._split_off_billed_request(options)
        elif self._was_split and self.progress.status is not None:
            self.retrying(None)  # The middleware is retrying by itself.
        return self._was_split and self.waiting

    def returned(self, value: Any) -> None:
        if not self.request.stream:
            return

        fields = getattr(value, "__dict__", {})
        response = fields.get("http_response") or fields.get("response")
        if response is not None and response not in streams and not response.is_closed:
            self._joined_stream = follow_sdk_response(self, self.wire_format, response, self._joined_stream_ended)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self._joined_stream and error is None:
            return

        self._more_may_follow = False
        if self._latest_end:
            self._end_unless_queued(error or self._latest_end.error, self._latest_end.ending)
        else:
            super().end(error, ending)

    def _split_off_billed_request(self, next_options: Any) -> None:
        """Give what has been sent so far a call of its own, and make this call stand for the next HTTP request."""
        next_request = self.wire_format.request(body_of(next_options), self.request.endpoint, self.request.stream)
        earlier_call = self.split_off(next_request)
        earlier_stream = self._stream
        earlier_end = self._latest_end

        self.billed = False
        self._was_split = True
        self._stream = None
        self._latest_end = None

        if earlier_end:
            earlier_call.end(earlier_end.error, earlier_end.ending)
        elif earlier_stream is None or earlier_stream.body.reply().complete:
            earlier_call.end()
        if earlier_stream:
            earlier_stream.on_end = lambda body, error, ending: earlier_call.end(error, ending)

    def _stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        if self._more_may_follow:
            self._latest_end = _StreamEnd(error, ending)
        else:
            self._end_unless_queued(error, ending)

    def _joined_stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        self._joined_stream = None
        self._stream = None
        self._latest_end = None
        if not self.billed:
            self._record_response_in(error)
        self._end_unless_queued(error, ending)
