"""One logical request of a client: its tries, the response that was billed, and the call that they belong to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._core.facts import Endpoint, Request
from ..._core.outcome import ABANDONED, Ending
from ..._runtime import background_calls
from ..._runtime.handles import CallHandle
from ..._support import deferred
from ..._support.faults import contained
from ..formats.base import WireFormat
from ..formats.body import Body
from ..formats.json_values import Json
from ..http import retry_hints
from ..http.stream_state import StreamState, headers_of

MAX_SERVERS = 256

current: ContextVar[SdkRequest | None] = ContextVar("spanledger.exchange", default=None)
refuses_usage_option: set[tuple[str | None, str | None]] = set()
"""Each base URL and model that refused a request with our `stream_options`, and then took it without."""


@dataclass(frozen=True)
class Sdk:
    """What differs between the clients."""

    package: str
    routes: Mapping[str, type[WireFormat]]
    endpoint: Callable[[Any], Endpoint]
    request_id_header: str
    prepare: Callable[[Any, Any], bool] | None = None
    """Adjusts the options of a traced request. True if the trace context is to be sent with it."""
    has_middleware: bool = False


def body_of(options: Any) -> Json:
    body = options.json_data if isinstance(options.json_data, (dict, Mapping)) else {}
    return {**body, **options.extra_json} if options.extra_json else body


class SdkRequest(CallHandle):
    propagates = False
    billed = False
    _usage_follows = _resent = False
    _watch: StreamState | None = None
    _unasked: tuple[Any, Any, Any] | None = None  # the options and the body that the app gave, once we have added to it

    def __init__(self, sdk: Sdk, wire_format: type[WireFormat], client: Any, options: Any, stream: bool) -> None:
        self.sdk, self.wire_format = sdk, wire_format
        super().__init__(wire_format.request(body_of(options), sdk.endpoint(client), stream), framework=False)

    @property
    def request(self) -> Request:
        return self.operation.request

    def ask_for_usage(self, options: Any) -> None:
        given = body_of(options).get("stream_options") or {}
        if not isinstance(given, Mapping):
            return
        self._usage_follows = bool(given.get("include_usage"))
        if (
            self.operation.runtime.settings.stream_usage
            and (self.request.endpoint.url, self.request.model) not in refuses_usage_option
            and given.get("include_usage") is None
            and (options.headers or {}).get("X-Stainless-Raw-Response") != "stream"
        ):
            self._unasked, self._usage_follows = (options, options.json_data, options.extra_json), True
            options.extra_json = {**(options.extra_json or {}), "stream_options": {**given, "include_usage": True}}

    def take_back_usage_option(self, error: Exception) -> bool:
        """True if the server may have refused what we added. The request is then sent as the app made it."""
        if self._unasked is None or getattr(error, "status_code", None) not in (400, 422):
            return False
        if not any(word in f"{error} {getattr(error, 'body', '')}" for word in ("stream_options", "include_usage")):
            return False
        options, body, extra = self._unasked
        options.json_data, options.extra_json, self._unasked = body, extra, None
        self._usage_follows, self._resent = False, True
        with contained("record an attempt"):
            self.retrying(error)
        return True

    def sending(self, options: Any) -> None:
        """By now the client has read any iterator that the caller gave, so the prompt is whole."""
        request = self.operation.request
        if not isinstance(request.prompt.messages, (list, str)) and self.operation.open:
            request.prompt = self.wire_format.request(body_of(options), request.endpoint, request.stream).prompt
        self.operation.attempts.begin()

    def saw(self, response: Any) -> None:
        headers, wait, again = response.headers, None, None
        if response.status_code >= 300:
            wait, again = retry_hints.wait_s(headers), retry_hints.should_retry(headers)
        self.operation.attempts.responded(response.status_code, headers.get(self.sdk.request_id_header), wait, again)

    def retrying(self, error: BaseException | None) -> None:
        if not self.billed:
            self._saw_error(error)
            self.operation.attempts.retry(self.operation, error)

    def receive(self, response: Any, stream: bool) -> None:
        """A successful response, before the client parses it: parsing can fail after the bill is run up."""
        call, self.billed = self.operation, True
        self.saw(response)
        if self._resent and len(refuses_usage_option) < MAX_SERVERS:
            refuses_usage_option.add((self.request.endpoint.url, self.request.model))
        if response.is_closed and not stream:
            body = _whole_body(self.wire_format, response)
        else:
            deferred.start()
            usage = {"usage_follows": self._usage_follows, "hide_usage": self._unasked is not None}
            self._watch = StreamState(self, self.wire_format, response, self._stream_ended, **usage)
            body, call.streaming = self._watch.body, True
        call.read = body.reply

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """The client's `request` has returned or raised."""
        watch, self._watch = self._watch, None
        if not self.billed:
            self._saw_error(error)
        if watch is None:
            self._end_or_queue(error, ending)
        elif error or not (watch.unread or watch.relayed):
            watch.end(error)

    def _stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        self._end_or_queue(error, ending)

    def _saw_error(self, error: BaseException | None) -> None:
        response = getattr(error, "response", None)
        if self.operation.attempts.status is None and isinstance(getattr(response, "status_code", None), int):
            self.saw(response)

    def _end_or_queue(self, error: BaseException | None, ending: Ending | None) -> None:
        """A background response runs on, whatever became of the connection."""
        read = self.operation.read
        if self.owner and read and self.wire_format.has_background:
            with contained("read usage"):
                if (reply := read()).queued and reply.id:
                    self.operation.streaming = False
                    background_calls.keep(reply.id, _Parked(self))
                    return
        super().end(error, ending)


class _Parked(CallHandle):
    """The call of a background response, apart from the request that began it."""

    def __init__(self, exchange: SdkRequest) -> None:
        self.operation, self.owner, self.context = exchange.operation, True, exchange.context


def receive_poll(layer: CallHandle, wire_format: type[WireFormat], response: Any, stream: bool) -> None:
    finish = partial(_poll_ended, layer)
    if stream or not response.is_closed:
        watch = StreamState(layer, wire_format, response, finish)
        if not watch.unread:
            watch.end()
    else:
        finish(_whole_body(wire_format, response), None, None)


def _poll_ended(layer: CallHandle, body: Body, error: BaseException | None, ending: Ending | None) -> None:
    reply = body.reply()
    if reply.complete:
        background_calls.forget(reply.id)
        layer.operation.read = body.reply
        layer.end()
    elif reply.id and ending is not ABANDONED:
        background_calls.keep(reply.id, layer)


def _whole_body(wire_format: type[WireFormat], response: Any) -> Body:
    body = Body(wire_format, headers_of(response))
    body.add(response.content)
    return body
