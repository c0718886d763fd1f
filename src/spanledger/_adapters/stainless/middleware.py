"""A logical request of Anthropic's client whose middleware can turn it into several billed ones.

Middleware resumes a paused turn, or falls back to another model, inside `request` or while the app reads a stream that
joins the responses. The call always stands for the latest request, which is put to the budgets before it is sent. Each
earlier one is split off as a call below it, so all draw on the same budgets, and the last decides the outcome.
"""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..._core.outcome import Ending
from ..._runtime.model_call import ModelCall
from ..formats.body import Body
from ..http.stream_state import StreamState, watches
from .request import SdkRequest, body_of, current

_by_key: WeakValueDictionary[str, MiddlewareRequest] = WeakValueDictionary()
"""By idempotency key, which every request that middleware makes from the first one keeps."""


class MiddlewareRequest(SdkRequest):
    _split = False
    _open_ended = True  # whether a response can end with another to follow
    _latest_end: tuple[BaseException | None, Ending | None] | None = None
    _joined: StreamState | None = None

    @staticmethod
    def of(options: Any) -> MiddlewareRequest | None:
        """The one that a request belongs to, wherever it is made from."""
        exchange, key = current.get(), options.idempotency_key or ""
        if not isinstance(exchange, MiddlewareRequest):
            exchange = _by_key.get(key)
        elif key:
            _by_key[key] = exchange
        return exchange if exchange and exchange.operation.open else None

    def go_on(self, options: Any) -> bool:
        """A request is about to be sent. True if it needs the budgets' leave."""
        call = self.operation
        if self.billed:
            request = self.wire_format.request(body_of(options), self.request.endpoint, self.request.stream)
            earlier, watch = call.split_off(request), self._watch
            ended = self._latest_end
            self.billed, self._split, self._watch, self._latest_end = False, True, None, None
            if watch is None or ended or watch.body.reply().complete:
                earlier.end(*ended or ())
            if watch:
                watch.finish = partial(_end_earlier, earlier)
        elif self._split and call.attempts.status is not None:
            self.retrying(None)  # The middleware tries again by itself.
            call.attempts.status = None
        return self._split and not call.in_flight

    def returned(self, value: Any) -> None:
        fields = getattr(value, "__dict__", {}) if self.request.stream else {}
        response = fields.get("http_response") or fields.get("response")
        if response is not None and response not in watches and not response.is_closed:
            self._joined = StreamState(self, self.wire_format, response, self._joined_ended)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self._joined and error is None:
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
        self._joined = self._watch = self._latest_end = None
        if not self.billed:
            self._saw_error(error)
        self._end_or_queue(error, ending)


def _end_earlier(call: ModelCall, body: Body, error: BaseException | None, ending: Ending | None) -> None:
    call.end(error, ending)
