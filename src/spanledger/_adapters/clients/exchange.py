"""One logical request of a client: its tries, the response that was billed, and the call that they belong to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..._core.facts import Endpoint, Request
from ..._core.faults import contained
from ..._core.outcome import ABANDONED, Ending
from ..._runtime import background
from ..._runtime.layers import CallLayer
from ..wire.api import Api
from ..wire.body import Body
from ..wire.values import Json, number
from . import queued
from .watch import Watch

MAX_SERVERS = 256

current: ContextVar[Exchange | None] = ContextVar("spanledger.exchange", default=None)
refuses_usage_option: set[str | None] = set()
"""The base URLs whose servers have refused `stream_options`."""


@dataclass(frozen=True)
class Sdk:
    """What differs between the clients."""

    package: str
    routes: Mapping[str, type[Api]]
    endpoint: Callable[[Any], Endpoint]
    request_id_header: str
    prepare: Callable[[Any, Any], bool] | None = None
    """Adjusts the options of a traced request. True if the trace context is to be sent with it."""


def body_of(options: Any) -> Json:
    body = options.json_data if isinstance(options.json_data, (dict, Mapping)) else {}
    return {**body, **options.extra_json} if options.extra_json else body


class Exchange(CallLayer):
    propagates = False
    billed = False
    successor: Exchange | None = None
    _watch: Watch | None = None
    _unasked: tuple[Any, Any, Any] | None = None  # the options and the body that the app gave, once we have added to it

    def __init__(self, sdk: Sdk, api: type[Api], client: Any, options: Any, stream: bool) -> None:
        self.sdk, self.api = sdk, api
        super().__init__(api.request(body_of(options), sdk.endpoint(client), stream), framework=False)

    @property
    def request(self) -> Request:
        return self.operation.request

    def ask_for_usage(self, options: Any) -> None:
        given = body_of(options).get("stream_options") or {}
        headers = options.headers or {}
        if (
            self.operation.runtime.settings.stream_usage
            and self.request.endpoint.url not in refuses_usage_option
            and isinstance(given, Mapping)
            and given.get("include_usage") is None
            and headers.get("X-Stainless-Raw-Response") != "stream"
        ):
            self._unasked = options, options.json_data, options.extra_json
            options.extra_json = {**(options.extra_json or {}), "stream_options": {**given, "include_usage": True}}

    def take_back_usage_option(self, error: Exception) -> bool:
        """True if the server refused what we added, so that the request must be sent again as the app made it."""
        if self._unasked is None or getattr(error, "status_code", None) not in (400, 422):
            return False
        if not any(word in f"{error} {getattr(error, 'body', '')}" for word in ("stream_options", "include_usage")):
            return False
        options, body, extra = self._unasked
        options.json_data, options.extra_json, self._unasked = body, extra, None
        with contained("record an attempt"):
            if len(refuses_usage_option) < MAX_SERVERS:
                refuses_usage_option.add(self.request.endpoint.url)
            self.retrying(error)
        return True

    def sending(self, options: Any) -> None:
        """By now the client has read any iterator that the caller gave, so the prompt is whole."""
        request = self.operation.request
        if not isinstance(request.prompt.messages, (list, str)) and self.operation.open:
            request.prompt = self.api.request(body_of(options), request.endpoint, request.stream).prompt
        self.operation.attempts.begin()

    def saw(self, response: Any) -> None:
        headers, wait = response.headers, None
        if response.status_code >= 300:
            wait = _seconds(headers.get("retry-after-ms"), 1000) or _seconds(headers.get("retry-after"), 1)
        self.operation.attempts.responded(response.status_code, headers.get(self.sdk.request_id_header), wait)

    def retrying(self, error: BaseException | None) -> None:
        if not self.billed:
            self._saw_error(error)
            self.operation.attempts.retry(self.operation, error)

    def receive(self, response: Any, stream: bool) -> None:
        """A successful response, before the client parses it: parsing can fail after the bill is run up."""
        call, self.billed = self.operation, True
        self.saw(response)
        if response.is_closed and not stream:
            body = Body(self.api, response.content)
        else:
            background.start()
            hide = self._unasked is not None
            self._watch = Watch(self, self.api, response, lambda _, *end: self._end_or_queue(*end), hide_usage=hide)
            body, call.streaming = self._watch.body, True
        call.read = body.reply

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """The client's `request` has returned or raised."""
        watch, self._watch = self._watch, None
        if self.successor:
            self.successor.end(error)
            error = None
        elif not self.billed:
            self._saw_error(error)
        if watch is None:
            self._end_or_queue(error, ending)
        elif error or not (watch.unread or watch.relayed):
            watch.end(error)

    def _saw_error(self, error: BaseException | None) -> None:
        response = getattr(error, "response", None)
        if self.operation.attempts.status is None and isinstance(getattr(response, "status_code", None), int):
            self.saw(response)

    def _end_or_queue(self, error: BaseException | None, ending: Ending | None) -> None:
        """A background response runs on, whatever became of the connection."""
        read = self.operation.read
        if self.owner and read and self.api.has_background:
            with contained("read usage"):
                if (reply := read()).queued and reply.id:
                    self.operation.streaming = False
                    queued.keep(reply.id, _Parked(self))
                    return
        super().end(error, ending)


class _Parked(CallLayer):
    """The call of a background response, apart from the request that began it."""

    def __init__(self, exchange: Exchange) -> None:
        self.operation, self.owner, self.context = exchange.operation, True, exchange.context


def receive_poll(layer: CallLayer, api: type[Api], response: Any, stream: bool) -> None:
    finish = partial(_poll_ended, layer)
    if stream or not response.is_closed:
        watch = Watch(layer, api, response, finish, hide_usage=False)
        if not watch.unread:
            watch.end()
    else:
        finish(Body(api, response.content), None, None)


def _poll_ended(layer: CallLayer, body: Body, error: BaseException | None, ending: Ending | None) -> None:
    reply = body.reply()
    if reply.complete:
        queued.forget(reply.id)
        layer.operation.read = body.reply
        layer.end()
    elif reply.id and ending is not ABANDONED:
        queued.keep(reply.id, layer)


def _seconds(header: str | None, per_second: int) -> float | None:
    try:
        wait = number(float(header or ""))
    except ValueError:
        return None
    return None if wait is None else wait / per_second
