"""The wrappers on a Stainless client's base classes.

The targets are private. They are used because every resource, helper and raw or cloud variant passes through them,
also on a client that was made before patching, and because they see a response before parsing can fail.
"""

from __future__ import annotations

import re
import sys
from functools import partial
from typing import Any

from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..._patching import wrappers
from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords
from ..._runtime import background_calls, context
from ..._support.faults import contained
from ..formats.base import WireFormat
from ..http.stream_state import watches
from .middleware import MiddlewareRequest
from .request import Sdk, SdkRequest, current, receive_poll

_POLL = re.compile(r"/responses/([^/?]+)(/cancel)?($|\?)")
_OBSERVING, _ATTEMPTING = contained("observe a response", decides=True), contained("record an attempt")
_PREPARING, _SPLITTING = contained("prepare a request"), contained("begin a span", decides=True)
_TRACE_CONTEXT = TraceContextTextMapPropagator()


def patches(sdk: Sdk) -> list[Patch]:
    seam, base, streaming = _Seam(sdk), f"{sdk.package}._base_client", f"{sdk.package}._streaming"
    table = [
        Patch(base, "SyncAPIClient.request", seam.request),
        Patch(base, "AsyncAPIClient.request", seam.request_async),
        Patch(base, "BaseClient._build_request", _build_request),
        Patch(base, "BaseClient._should_retry", _should_retry),
        Patch(streaming, "Stream.__init__", _init_stream),
        Patch(streaming, "AsyncStream.__init__", _init_stream),
    ]
    for client in ("SyncAPIClient", "AsyncAPIClient"):
        table.append(Patch(base, f"{client}._process_response", seam.process_response))
        table.append(Patch(base, f"{client}._sleep_for_retry", _sleep_for_retry))
    if sdk.has_middleware:  # Releases with no middleware lack these.
        table.append(Patch(base, "SyncAPIClient._attempt_request", seam.attempt, optional=True))
        table.append(Patch(base, "AsyncAPIClient._attempt_request", seam.attempt_async, optional=True))
    return table


class _Seam:
    def __init__(self, sdk: Sdk) -> None:
        self._sdk = sdk
        self._traced = wrappers.function(self._begin)
        self._traced_async = wrappers.coroutine(self._begin)

    def request(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        token = current.set(None)
        try:
            return self._traced(partial(_send, wrapped) if kwargs.get("stream") else wrapped, client, args, kwargs)
        finally:
            current.reset(token)

    async def request_async(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        send, outer = partial(_send_async, wrapped) if kwargs.get("stream") else wrapped, current.get()
        current.set(None)
        try:
            return await self._traced_async(send, client, args, kwargs)
        finally:
            current.set(outer)  # Not `reset`, which fails when a pending task is destroyed.

    def attempt(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The last place at which a request that middleware makes can be refused."""
        exchange, to_admit = self._exchange_for(args, kwargs)
        if exchange is None:
            return wrapped(*args, **kwargs)
        if to_admit:
            exchange.admit()
        token = current.set(exchange)
        try:
            return wrapped(*args, **kwargs)
        finally:
            current.reset(token)

    async def attempt_async(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        (exchange, to_admit), outer = self._exchange_for(args, kwargs), current.get()
        if exchange is None:
            return await wrapped(*args, **kwargs)
        if to_admit:
            await exchange.admit_async()
        current.set(exchange)
        try:
            return await wrapped(*args, **kwargs)
        finally:
            current.set(outer)

    def process_response(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        with _OBSERVING:
            self._observe(client, kwargs["options"], kwargs["response"], kwargs["stream"])
        return wrapped(*args, **kwargs)

    def _open(self, client: Any, options: Any, stream: bool) -> SdkRequest | None:
        if (wire_format := self._route(options)) is None:
            return None
        kind = MiddlewareRequest if self._sdk.has_middleware and getattr(client, "_middleware", None) else SdkRequest
        return kind(self._sdk, wire_format, client, options, stream)

    def _route(self, options: Any) -> type[WireFormat] | None:
        return self._sdk.routes.get(options.url.partition("?")[0]) if options.method.lower() == "post" else None

    def _exchange_for(self, args: Arguments, kwargs: Keywords) -> tuple[SdkRequest | None, bool]:
        """The exchange that an HTTP request belongs to, and whether the budgets have yet to admit the request."""
        with _SPLITTING:
            options = args[0] if args else kwargs["options"]
            if self._route(options) and (exchange := MiddlewareRequest.of(options)):
                return exchange, exchange.go_on(options)
        return None, False

    def _begin(self, client: Any, args: Arguments, kwargs: Keywords) -> SdkRequest | None:
        options, stream = args[1] if len(args) > 1 else kwargs["options"], bool(kwargs.get("stream"))
        if (exchange := self._open(client, options, stream)) is None:
            return None
        current.set(exchange)
        if stream or self._sdk.prepare:
            with _PREPARING:
                exchange.propagates = bool(self._sdk.prepare and self._sdk.prepare(client, options))
                if stream and exchange.wire_format.needs_usage_option:
                    exchange.ask_for_usage(options)
        return exchange

    def _observe(self, client: Any, options: Any, response: Any, stream: bool) -> None:
        exchange = current.get() or (MiddlewareRequest.of(options) if self._sdk.has_middleware else None)
        if isinstance(exchange, MiddlewareRequest) and not (self._route(options) and exchange.operation.open):
            exchange = None
        if not 200 <= response.status_code < 300:
            if exchange and not exchange.billed:
                exchange.saw(response)
        elif exchange and not exchange.billed:
            exchange.receive(response, stream)
        elif (poll := _POLL.match(options.url)) and (layer := background_calls.find(poll[1])):
            receive_poll(layer, self._sdk.routes["/responses"], response, stream)
        elif context.enabled() and (wire_format := self._route(options)):
            self._observe_unannounced(SdkRequest(self._sdk, wire_format, client, options, stream), response, stream)

    def _observe_unannounced(self, extra: SdkRequest, response: Any, stream: bool) -> None:
        """A billed response that no budget was asked about, as when middleware sends two requests at once."""
        extra.operation.reserve(enforce=False)
        extra.operation.go_ahead()
        extra.operation.attempts.begin()
        extra.receive(response, stream)
        extra.end()


def _must_resend(error: Exception) -> bool:
    exchange = current.get()
    return exchange is not None and exchange.take_back_usage_option(error)


def _send(wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    """Once more as the app made it, if the server refuses the usage option that we add to a stream."""
    try:
        return wrapped(*args, **kwargs)
    except Exception as error:
        if not _must_resend(error):
            raise
    return wrapped(*args, **kwargs)


async def _send_async(wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await wrapped(*args, **kwargs)
    except Exception as error:
        if not _must_resend(error):
            raise
    return await wrapped(*args, **kwargs)


def _build_request(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    request = wrapped(*args, **kwargs)
    if exchange := current.get():
        with _ATTEMPTING:
            if not exchange.billed:
                exchange.sending(args[0] if args else kwargs["options"])
            if exchange.propagates:
                _TRACE_CONTEXT.inject(request.headers, exchange.context)
    return request


def _should_retry(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if (exchange := current.get()) and not exchange.billed:
        with _ATTEMPTING:
            exchange.saw(args[0] if args else kwargs["response"])
    return wrapped(*args, **kwargs)


def _sleep_for_retry(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if exchange := current.get():
        with _ATTEMPTING:
            # For a try that had no status, the client calls this from the `except` block that holds the cause.
            exchange.retrying(sys.exception())
    return wrapped(*args, **kwargs)


def _init_stream(wrapped: Any, stream: Any, args: Arguments, kwargs: Keywords) -> None:
    wrapped(*args, **kwargs)
    with _OBSERVING:
        if (watch := watches.get(stream.response)) and not watch.relayed:
            stream._iterator = watch.relay(stream._iterator)
