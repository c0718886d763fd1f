"""The requests of a client."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from ..._core.facts import OTHER
from ..._core.outcome import Ending
from ..._support import contained
from ..formats.json_values import Json
from ..http.calls import HttpCall
from ..http.response_stream import follow_parsed, headers_of, whole_body
from ..http.routes import Route
from .sdks import Sdk

MAX_SERVERS = 256

current: "ContextVar[SdkRequest | None]" = ContextVar("spanledger.request", default=None)
refuses_usage_option: set[tuple[str | None, str | None]] = set()
"""Each base URL and model that refused a request with our `stream_options`, and then took it without."""


def body_of(options: Any) -> Json:
    body = options.json_data if isinstance(options.json_data, (dict, Mapping)) else {}
    return {**body, **options.extra_json} if options.extra_json else body


class SdkRequest(HttpCall):
    """One logical request of a client: its HTTP tries, and the response that was billed."""

    propagates = False  # whether the trace context is sent with it
    _usage_follows = _resent = False
    _original_options: tuple[Any, Any, Any] | None = None  # with the body that the app gave, once we have added to it

    def __init__(self, sdk: Sdk, route: Route, client: Any, options: Any, stream: bool) -> None:
        self.sdk, self.wire_format = sdk, route.wire_format
        request = route.wire_format.request(body_of(options), sdk.endpoint(client), stream)
        request.route = route.template
        request.timeout = options.timeout or client.timeout
        super().__init__(request, framework=False)

    def ask_for_usage(self, options: Any) -> None:
        given = body_of(options).get("stream_options") or {}
        if not isinstance(given, Mapping):
            return
        self._usage_follows = bool(given.get("include_usage"))
        refused = (self.request.endpoint.url, self.request.model) in refuses_usage_option
        raw = (options.headers or {}).get("X-Stainless-Raw-Response") == "stream"
        if self.wants_stream_usage and given.get("include_usage") is None and not (refused or raw):
            self._original_options, self._usage_follows = (options, options.json_data, options.extra_json), True
            options.extra_json = {**(options.extra_json or {}), "stream_options": {**given, "include_usage": True}}

    def take_back_usage_option(self, error: Exception) -> bool:
        """True if the server may have refused what we added. The request is then sent as the app made it."""
        if self._original_options is None or getattr(error, "status_code", None) not in (400, 422):
            return False
        if not any(word in f"{error} {getattr(error, 'body', '')}" for word in ("stream_options", "include_usage")):
            return False
        options, *original = self._original_options
        options.json_data, options.extra_json = original
        self._original_options, self._usage_follows, self._resent = None, False, True
        with contained("record an attempt"):
            self.retrying(error)
        return True

    def sending(self, options: Any) -> None:
        """By now the client has read any iterator that the caller gave, so the prompt is whole."""
        request, prompt = self.request, None
        if not isinstance(request.prompt.messages, (list, str)):
            prompt = self.wire_format.request(body_of(options), request.endpoint, request.stream).prompt
        self.attempt_started(prompt)

    def saw(self, response: Any) -> None:
        self._answered(response.status_code, response.headers, response.headers.get(self.sdk.request_id_header))

    def retrying(self, error: BaseException | None) -> None:
        if not self.billed:
            self._saw_error(error)
            self.attempt_failed(error)

    def receive(self, response: Any, stream: bool) -> None:
        """A successful response, before the client parses it: parsing can fail after the bill is run up."""
        self.billed, headers = True, headers_of(response)
        self.attempt_answered(response.status_code, headers.get(self.sdk.request_id_header), None, None)
        if self._resent and len(refuses_usage_option) < MAX_SERVERS:
            refuses_usage_option.add((self.request.endpoint.url, self.request.model))
        if self.request.operation == OTHER:
            self._responded_unread(headers)
        elif response.is_closed and not stream:
            self._responded_with(whole_body(self.wire_format, response, headers))
        else:
            state = self._stream = follow_parsed(self, self.wire_format, response, self._stream_ended)
            state.usage_follows, state.hides_usage = self._usage_follows, self._original_options is not None
            self._responded_with(state.body)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """The client's `request` has returned or raised."""
        stream, self._stream = self._stream, None
        if not self.billed:
            self._saw_error(error)
        if stream is None:
            self._end_or_queue(error, ending)
        elif error or not (stream.unread or stream.items):
            stream.end(error)

    def _saw_error(self, error: BaseException | None) -> None:
        response = getattr(error, "response", None)
        if self.status is None and isinstance(getattr(response, "status_code", None), int):
            self.saw(response)
