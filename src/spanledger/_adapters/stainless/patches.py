"""Wraps the methods of a Stainless client's base classes.

The wrapper on `request` begins an `SdkRequest` and puts it in `current_request`. The other wrappers run inside that
method, and tell the `SdkRequest` of each attempt and of the response.
"""

import io
import sys
from functools import partial
from typing import IO, Any, NamedTuple, cast
from urllib.parse import urlsplit

from opentelemetry import propagate

from ..._patching import Arguments, Keywords, Table, calls
from ..._recorder import enabled, gateways
from ..._support import contained
from ..formats import batch_plans
from ..formats.json_values import as_dict, parse, text
from ..formats.unmetered import Unmetered
from ..http import routes
from ..http.calls import call_as_metered, call_as_metered_async
from ..http.polls import Poll
from ..http.response_stream import incoming_of, streams
from . import internals
from .chunks import wrap_chunks
from .middleware import MiddlewareRequest
from .request import SdkRequest, body_of, current_request
from .sdks import Sdk

_OBSERVING = contained("observe a response", decides=True)
_ATTEMPTING = contained("record an attempt")
_PREPARING = contained("prepare a request")
_SPLITTING = contained("begin a span", decides=True)


def table(sdk: Sdk) -> Table:
    """Return the patches for one client library."""
    wrappers = _ClientWrappers(sdk)
    targets = internals.ClientTargets(sdk.package, sdk.since)
    patches: Table = {
        targets.request: (wrappers.request, wrappers.request_async),
        targets.build_request: _build_request,
        targets.should_retry: _should_retry,
        targets.sleep_for_retry: (_sleep_for_retry, _sleep_for_retry_async),
        targets.process_response: wrappers.process_response,
        targets.stream: _init_stream,
    }
    if sdk.has_middleware:
        patches[internals.ATTEMPT] = (wrappers.attempt, wrappers.attempt_async)
    return patches


class _MiddlewareAttempt(NamedTuple):
    """An HTTP request that a client with middleware is about to send."""

    request: MiddlewareRequest  # The logical request that it belongs to.
    needs_admission: bool


class _ClientWrappers:
    """The wrappers that need to know which client library they are on."""

    def __init__(self, sdk: Sdk) -> None:
        self._sdk = sdk
        self._traced, self._traced_async = calls(self._begin)

    def request(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        send = partial(_send_stream_request, wrapped) if kwargs.get("stream") else wrapped
        token = current_request.set(None)
        try:
            return call_as_metered(self._traced, send, client, args, kwargs)
        finally:
            current_request.reset(token)

    async def request_async(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        send = partial(_send_stream_request_async, wrapped) if kwargs.get("stream") else wrapped
        outer = current_request.get()
        current_request.set(None)
        try:
            return await call_as_metered_async(self._traced_async, send, client, args, kwargs)
        finally:
            current_request.set(outer)  # `reset` would fail when a pending task is destroyed.

    def attempt(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Wrap the sending of one HTTP request. This is the last place to refuse a request that middleware makes."""
        attempt = self._middleware_attempt(client, args, kwargs)
        if attempt is None:
            return call_as_metered(wrapped, *args, **kwargs)

        if attempt.needs_admission:
            attempt.request.admit()
        token = current_request.set(attempt.request)
        try:
            return call_as_metered(wrapped, *args, **kwargs)
        finally:
            current_request.reset(token)

    async def attempt_async(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        attempt = self._middleware_attempt(client, args, kwargs)
        if attempt is None:
            return await call_as_metered_async(wrapped, *args, **kwargs)

        outer = current_request.get()
        if attempt.needs_admission:
            await attempt.request.admit_async()
        current_request.set(attempt.request)
        try:
            return await call_as_metered_async(wrapped, *args, **kwargs)
        finally:
            current_request.set(outer)

    def process_response(self, wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        with _OBSERVING:
            self._observe(client, kwargs["options"], kwargs["response"], kwargs["stream"])
        return wrapped(*args, **kwargs)

    def _billable_route(self, client: Any, options: Any) -> routes.Route | None:
        """Return the route of a request, or None if the request is free or a poll."""
        route = routes.of_sdk(options.method, options.url)
        if route is None or route.poll_id is not None:
            return None

        if issubclass(route.wire_format, Unmetered) and gateways():
            base_url = urlsplit(self._sdk.endpoint(client).url or "")
            base_path = base_url.path.rstrip("/")
            relative_path = options.url.partition("?")[0].lstrip("/")
            return routes.override_from_settings(route, base_url.hostname or "", f"{base_path}/{relative_path}")
        return route

    def _middleware_attempt(self, client: Any, args: Arguments, kwargs: Keywords) -> _MiddlewareAttempt | None:
        """Tell a `MiddlewareRequest` that one of its HTTP requests is leaving. Return None if it belongs to none."""
        with _SPLITTING:
            options = args[0] if args else kwargs["options"]
            if not self._billable_route(client, options):
                return None
            request = MiddlewareRequest.find(options)
            if request:
                needs_admission = request.prepare_next_attempt(options)
                return _MiddlewareAttempt(request, needs_admission)
        return None

    def _begin(self, client: Any, args: Arguments, kwargs: Keywords) -> SdkRequest | None:
        """Begin the model call for a call of the client's `request`, or return None if it cannot be billed."""
        sdk = self._sdk
        options = args[1] if len(args) > 1 else kwargs["options"]
        stream = bool(kwargs.get("stream"))
        route = self._billable_route(client, options)
        if route is None:
            return None

        has_middleware = sdk.has_middleware and internals.has_middleware(client)
        request_class = MiddlewareRequest if has_middleware else SdkRequest
        request = request_class(sdk, route, client, options, stream)
        current_request.set(request)

        if stream or sdk.prepare:
            with _PREPARING:
                if sdk.prepare and sdk.prepare(client, options):
                    request.send_trace_context()
                if stream and request.wire_format.needs_usage_option and sdk.needs_usage_option:
                    request.ask_for_usage(options)
        return request

    def _observe(self, client: Any, options: Any, response: Any, stream: bool) -> None:
        """Give a response that the client is about to parse to the request that waits for it, if there is one."""
        request = current_request.get()
        if request is None and self._sdk.has_middleware:
            request = MiddlewareRequest.find(options)
        if isinstance(request, MiddlewareRequest) and not (self._billable_route(client, options) and request.open):
            request = None

        succeeded = 200 <= response.status_code < 300
        if request and not request.billed:
            if succeeded:
                request.receive(response, stream)
            else:
                request.record_response(response)
        elif succeeded:
            self._observe_unclaimed(client, options, response, stream)

    def _observe_unclaimed(self, client: Any, options: Any, response: Any, stream: bool) -> None:
        """Read a successful response for which no model call waits: an upload, a poll or a call that we missed."""
        if options.files and body_of(options).get("purpose") == "batch":
            _note_batch_file(options, response)
            return
        if not enabled():
            return

        route = routes.of_sdk(options.method, options.url)
        if route and route.poll_id:
            Poll(route, self._sdk.endpoint(client)).receive(incoming_of(response))
            return

        route = self._billable_route(client, options)
        if route:
            # No budget was asked about this request, as when middleware sends two at once.
            request = SdkRequest(self._sdk, route, client, options, stream)
            request.went_unasked()
            request.attempt_started()
            request.receive(response, stream)
            request.end()


def _note_batch_file(options: Any, response: Any) -> None:
    """Sample the requests in a file that was uploaded for a batch. The client has read any path into bytes by now."""
    content = dict(options.files).get("file")
    if isinstance(content, tuple):  # The file's name comes first.
        content = content[1]

    can_be_read_again = isinstance(content, bytes) or (isinstance(content, io.IOBase) and content.seekable())
    if not (can_be_read_again and response.is_closed):
        return

    file_id = text(as_dict(parse(response.content)).get("id"))
    if file_id:
        batch_plans.note_upload(file_id, cast(bytes | IO[bytes], content))


def _must_resend(error: Exception) -> bool:
    request = current_request.get()
    return request is not None and request.take_back_usage_option(error)


def _send_stream_request(wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    """Send a request for a stream. If the server refuses the usage option that we added, send it again without."""
    try:
        return wrapped(*args, **kwargs)
    except Exception as error:
        if not _must_resend(error):
            raise
    return wrapped(*args, **kwargs)


async def _send_stream_request_async(wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await wrapped(*args, **kwargs)
    except Exception as error:
        if not _must_resend(error):
            raise
    return await wrapped(*args, **kwargs)


def _build_request(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Start an attempt, as the client builds a new HTTP request for each."""
    http_request = wrapped(*args, **kwargs)
    request = current_request.get()
    if request:
        with _ATTEMPTING:
            if not request.billed:
                request.sending(args[0] if args else kwargs["options"])
            if request.sends_trace_context:
                propagate.inject(http_request.headers, request.context)
    return http_request


def _should_retry(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Record the failed response that the client is deciding whether to retry."""
    request = current_request.get()
    if request and not request.billed:
        with _ATTEMPTING:
            request.record_response(args[0] if args else kwargs["response"])
    return wrapped(*args, **kwargs)


def _record_failed_attempt() -> SdkRequest | None:
    """Record the attempt that has failed. Return its request if the budgets have to admit the next attempt."""
    request = current_request.get()
    if request:
        with _ATTEMPTING:
            # After an attempt that got no status, the client sleeps inside the `except` block that holds the cause.
            request.retrying(sys.exception())
            if request.waiting:
                return request
    return None


def _sleep_for_retry(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    request_to_admit = _record_failed_attempt()
    if request_to_admit:
        request_to_admit.admit()
    return wrapped(*args, **kwargs)


async def _sleep_for_retry_async(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    request_to_admit = _record_failed_attempt()
    if request_to_admit:
        await request_to_admit.admit_async()
    return await wrapped(*args, **kwargs)


def _init_stream(wrapped: Any, stream: Any, args: Arguments, kwargs: Keywords) -> None:
    """Wrap the items of a new parsed stream, if we follow its response."""
    wrapped(*args, **kwargs)
    with _OBSERVING:
        state = streams.get(stream.response)
        if state and not state.item_generator:
            internals.wrap_items(stream, partial(wrap_chunks, state))
