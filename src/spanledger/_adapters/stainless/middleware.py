"""A logical request of Anthropic's client whose middleware can turn it into several billed ones.

Middleware resumes a paused turn, or falls back to another model, inside `request` or while the app reads a stream that
joins the responses. The call always stands for the latest request, which is put to the budgets before it is sent. Each
earlier one is split off as a call below it, so all draw on the same budgets, and the last decides the outcome.
"""

from typing import Any
from weakref import WeakValueDictionary

from ..._core.outcome import Ending
from ..formats.body import Body
from ..http.response_stream import follow_parsed, streams
from ..http.stream_state import StreamState
from .request import SdkRequest, body_of, current

_by_key: "WeakValueDictionary[str, MiddlewareRequest]" = WeakValueDictionary()
"""By idempotency key, which every request that middleware makes from the first one keeps."""


class MiddlewareRequest(SdkRequest):
    """The request of a client that has middleware."""

    _split = False
    _open_ended = True  # whether a response can end with another to follow
    _latest_end: tuple[BaseException | None, Ending | None] | None = None
    _joined_stream: StreamState | None = None

    @staticmethod
    def of(options: Any) -> "MiddlewareRequest | None":
        """The one that an HTTP request belongs to, wherever it is made from."""
        request, key = current.get(), options.idempotency_key or ""
        if not isinstance(request, MiddlewareRequest):
            request = _by_key.get(key)
        elif key:
            _by_key[key] = request
        return request if request and request.open else None

    def go_on(self, options: Any) -> bool:
        """An HTTP request is about to be sent. True if the budgets have yet to admit it."""
        if self.billed:
            following = self.wire_format.request(body_of(options), self.request.endpoint, self.request.stream)
            earlier, stream, ended = self.split_off(following), self._stream, self._latest_end
            self.billed, self._split, self._stream, self._latest_end = False, True, None, None
            if stream is None or ended or stream.body.reply().complete:
                earlier.end(*ended or ())
            if stream:
                stream.finish = lambda body, error, ending: earlier.end(error, ending)
        elif self._split and self.status is not None:
            self.retrying(None)  # The middleware tries again by itself.
        return self._split and self.waiting

    def returned(self, value: Any) -> None:
        fields = getattr(value, "__dict__", {}) if self.request.stream else {}
        response = fields.get("http_response") or fields.get("response")
        if response is not None and response not in streams and not response.is_closed:
            self._joined_stream = follow_parsed(self, self.wire_format, response, self._joined_ended)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self._joined_stream and error is None:
            return
        self._open_ended = False
        if self._latest_end:
            self._end_or_queue(error or self._latest_end[0], self._latest_end[1])
        else:
            super().end(error, ending)

    def _stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        if self._open_ended:
            self._latest_end = error, ending
        else:
            self._end_or_queue(error, ending)

    def _joined_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        self._joined_stream = self._stream = self._latest_end = None
        if not self.billed:
            self._saw_error(error)
        self._end_or_queue(error, ending)
