"""The wrappers on a Stainless client's base classes."""

import io
import sys
from functools import partial
from typing import IO, Any, cast
from urllib.parse import urlsplit

from opentelemetry import propagate

from ..._patching import Arguments, Keywords, Table, calls
from ..._recorder import enabled, gateways
from ..._support import contained
from ..formats import batch_plans
from ..formats.json_values import as_dict, parse, text
from ..formats.unmetered import Unmetered
from ..http import routes
from ..http.calls import metered, metered_async
from ..http.polls import Poll
from ..http.response_stream import incoming_of, streams
from . import internals
from .chunks import wrap_chunks
from .middleware import MiddlewareRequest
from .request import SdkRequest, body_of, current
from .sdks import Sdk

_OBSERVING, _ATTEMPTING = contained("observe a response", decides=True), contained("record an attempt")
_PREPARING, _SPLITTING = contained("prepare a request"), contained("begin a span", decides=True)


def table(sdk: Sdk) -> Table:
    client, targets = _ClientPatches(sdk), internals.Targets(sdk.package)
    return {
        targets.request: (client.request, client.request_async),
        targets.build_request: _build_request,
        targets.should_retry: _should_retry,
        targets.sleep_for_retry: (_sleep_for_retry, _sleep_for_retry_async),
        targets.process_response: client.process_response,
        targets.stream: _init_stream,
        **({internals.ATTEMPT: (client.attempt, client.attempt_async)} if sdk.has_middleware else {}),
    }


class _ClientPatches:
    """The wrappers that need to know which library they are on."""

    def __init__(self, sdk: Sdk) -> None:
        self._sdk = sdk
        self._traced, self._traced_async = calls(self._begin)

    def request(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        send, token = partial(_send, wrapped) if kwargs.get("stream") else wrapped, current.set(None)
        try:
            return metered(self._traced, send, client, args, kwargs)
        finally:
            current.reset(token)

    async def request_async(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        send, outer = partial(_send_async, wrapped) if kwargs.get("stream") else wrapped, current.get()
        current.set(None)
        try:
            return await metered_async(self._traced_async, send, client, args, kwargs)
        finally:
            current.set(outer)  # Not `reset`, which fails when a pending task is destroyed.

    def attempt(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The last place at which a request that middleware makes can be refused."""
        request, to_admit = self._request_for(client, args, kwargs)
        if request is None:
            return metered(wrapped, *args, **kwargs)
        if to_admit:
            request.admit()
        token = current.set(request)
        try:
            return metered(wrapped, *args, **kwargs)
        finally:
            current.reset(token)

    async def attempt_async(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        (request, to_admit), outer = self._request_for(client, args, kwargs), current.get()
        if request is None:
            return await metered_async(wrapped, *args, **kwargs)
        if to_admit:
            await request.admit_async()
        current.set(request)
        try:
            return await metered_async(wrapped, *args, **kwargs)
        finally:
            current.set(outer)

    def process_response(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        with _OBSERVING:
            self._observe(client, kwargs["options"], kwargs["response"], kwargs["stream"])
        return wrapped(*args, **kwargs)

    def _route(self, client: Any, options: Any) -> routes.Route | None:
        """Of a request that can be billed."""
        route = routes.of_sdk(options.method, options.url)
        if route and issubclass(route.wire_format, Unmetered) and gateways():
            base = urlsplit(self._sdk.endpoint(client).url or "")
            path = f"{base.path.rstrip('/')}/{options.url.partition('?')[0].lstrip('/')}"
            return routes.of_sdk_gateway(route, base.hostname or "", path)
        return route if route and route.poll_id is None else None

    def _request_for(self, client: Any, args: Arguments, kwargs: Keywords) -> tuple[SdkRequest | None, bool]:
        """The logical request that an HTTP one belongs to, and whether the budgets have yet to admit that."""
        with _SPLITTING:
            options = args[0] if args else kwargs["options"]
            if self._route(client, options) and (request := MiddlewareRequest.of(options)):
                return request, request.go_on(options)
        return None, False

    def _begin(self, client: Any, args: Arguments, kwargs: Keywords) -> SdkRequest | None:
        options, stream = args[1] if len(args) > 1 else kwargs["options"], bool(kwargs.get("stream"))
        if (route := self._route(client, options)) is None:
            return None
        kind = MiddlewareRequest if self._sdk.has_middleware and internals.has_middleware(client) else SdkRequest
        request = kind(self._sdk, route, client, options, stream)
        current.set(request)
        if stream or self._sdk.prepare:
            with _PREPARING:
                request.propagates = bool(self._sdk.prepare and self._sdk.prepare(client, options))
                if stream and request.wire_format.needs_usage_option and self._sdk.asks_for_usage:
                    request.ask_for_usage(options)
        return request

    def _observe(self, client: Any, options: Any, response: Any, stream: bool) -> None:
        request = current.get() or (MiddlewareRequest.of(options) if self._sdk.has_middleware else None)
        if isinstance(request, MiddlewareRequest) and not (self._route(client, options) and request.open):
            request = None
        if not 200 <= response.status_code < 300:
            if request and not request.billed:
                request.saw(response)
        elif request and not request.billed:
            request.receive(response, stream)
        elif options.files and body_of(options).get("purpose") == "batch":
            _note_batch_file(options, response)
        elif enabled() and (route := routes.of_sdk(options.method, options.url)) and route.poll_id:
            Poll(route, self._sdk.endpoint(client)).receive(incoming_of(response))
        elif enabled() and (route := self._route(client, options)):
            # No budget was asked about this one, as when middleware sends two requests at once.
            extra = SdkRequest(self._sdk, route, client, options, stream)
            extra.went_unasked()
            extra.attempt_started()
            extra.receive(response, stream)
            extra.end()


def _note_batch_file(options: Any, response: Any) -> None:
    """Look at the requests in a file that was uploaded for a batch. The client has read any path into bytes by now."""
    content = dict(options.files).get("file")
    if isinstance(content, tuple):  # its name comes first
        content = content[1]
    can_be_read_again = isinstance(content, bytes) or (isinstance(content, io.IOBase) and content.seekable())
    file_id = text(as_dict(parse(response.content)).get("id")) if response.is_closed else None
    if file_id and can_be_read_again:
        batch_plans.note_upload(file_id, cast(bytes | IO[bytes], content))


def _must_resend(error: Exception) -> bool:
    request = current.get()
    return request is not None and request.take_back_usage_option(error)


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
    http_request = wrapped(*args, **kwargs)
    if request := current.get():
        with _ATTEMPTING:
            if not request.billed:
                request.sending(args[0] if args else kwargs["options"])
            if request.propagates:
                propagate.inject(http_request.headers, request.context)
    return http_request


def _should_retry(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if (request := current.get()) and not request.billed:
        with _ATTEMPTING:
            request.saw(args[0] if args else kwargs["response"])
    return wrapped(*args, **kwargs)


def _retrying() -> SdkRequest | None:
    """Record the try that has failed. Returns its request if the budgets have to admit the next try."""
    request = current.get()
    if request:
        with _ATTEMPTING:
            # For a try that had no status, the client sleeps in the `except` block that holds the cause.
            request.retrying(sys.exception())
            return request if request.waiting else None
    return None


def _sleep_for_retry(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    request = _retrying()
    if request:
        request.admit()
    return wrapped(*args, **kwargs)


async def _sleep_for_retry_async(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    request = _retrying()
    if request:
        await request.admit_async()
    return await wrapped(*args, **kwargs)


def _init_stream(wrapped: Any, stream: Any, args: Arguments, kwargs: Keywords) -> None:
    wrapped(*args, **kwargs)
    with _OBSERVING:
        if (state := streams.get(stream.response)) and not state.items:
            internals.wrap_items(stream, partial(wrap_chunks, state))
