"""Defines the handle of one model call by a Stainless client."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from ..._core.facts import OTHER
from ..._core.outcome import Ending
from ..._support import contained
from ..formats.json_values import Json
from ..http.calls import HttpCall
from ..http.response_stream import follow_sdk_response, headers_of, whole_body
from ..http.routes import Route
from .sdks import Sdk

MAX_SERVERS = 256

current_request: "ContextVar[SdkRequest | None]" = ContextVar("spanledger.request", default=None)
"""The request that the client is sending in this context."""

refuses_usage_option: set[tuple[str | None, str | None]] = set()
"""Each base URL and model that refused a request with our `stream_options`, and then accepted it without."""


def body_of(options: Any) -> Json:
    """Return the JSON body that the client will send for a request with these options."""
    body = options.json_data if isinstance(options.json_data, (dict, Mapping)) else {}
    if options.extra_json:
        return {**body, **options.extra_json}
    return body


class SdkRequest(HttpCall):
    """One logical request of a client, which covers its HTTP attempts and the response that was billed."""

    sends_trace_context = False
    _usage_follows = False  # Whether the request asks for a last chunk that has the usage.
    _was_resent = False  # Whether it was sent again without our usage option.

    # The client's options, while they hold our usage option, and the two parts of the body as the app gave them.
    _altered_options: Any = None
    _original_json_data: Any = None
    _original_extra_json: Any = None

    def __init__(self, sdk: Sdk, route: Route, client: Any, options: Any, stream: bool) -> None:
        self.sdk = sdk
        self.wire_format = route.wire_format
        request = route.wire_format.request(body_of(options), sdk.endpoint(client), stream)
        request.route = route.template
        request.timeout = options.timeout or client.timeout
        super().__init__(request, framework=False)

    def send_trace_context(self) -> None:
        """Have the trace context sent in the headers of each attempt."""
        self.sends_trace_context = True

    def ask_for_usage(self, options: Any) -> None:
        """Add `include_usage` to the options of a stream, unless the app has set it or it could do harm."""
        stream_options = body_of(options).get("stream_options") or {}
        if not isinstance(stream_options, Mapping):
            return

        apps_choice = stream_options.get("include_usage")
        self._usage_follows = bool(apps_choice)
        if apps_choice is not None or not self.wants_stream_usage:
            return

        server_refuses = (self.request.endpoint.url, self.request.model) in refuses_usage_option
        is_raw_stream = (options.headers or {}).get("X-Stainless-Raw-Response") == "stream"
        if server_refuses or is_raw_stream:
            return

        self._altered_options = options
        self._original_json_data = options.json_data
        self._original_extra_json = options.extra_json
        self._usage_follows = True
        options.extra_json = {**(options.extra_json or {}), "stream_options": {**stream_options, "include_usage": True}}

    def take_back_usage_option(self, error: Exception) -> bool:
        """Remove our usage option if `error` may be the server's refusal of it. Return whether to send again."""
        options = self._altered_options
        if options is None or getattr(error, "status_code", None) not in (400, 422):
            return False
        description = f"{error} {getattr(error, 'body', '')}"
        if "stream_options" not in description and "include_usage" not in description:
            return False

        options.json_data = self._original_json_data
        options.extra_json = self._original_extra_json
        self._altered_options = None
        self._original_json_data = None
        self._original_extra_json = None
        self._usage_follows = False
        self._was_resent = True
        with contained("record an attempt"):
            self.retrying(error)
        return True

    def sending(self, options: Any) -> None:
        """Record that an attempt is leaving."""
        request = self.request
        prompt = None
        # If the app gave its messages as an iterator, the client has read that by now, so the prompt can be read.
        if not isinstance(request.prompt.messages, (list, str)):
            prompt = self.wire_format.request(body_of(options), request.endpoint, request.stream).prompt
        self.attempt_started(prompt)

    def record_response(self, response: Any) -> None:
        """Record the status and the headers of a response that is not billed."""
        request_id = response.headers.get(self.sdk.request_id_header)
        self._record_status(response.status_code, response.headers, request_id)

    def retrying(self, error: BaseException | None) -> None:
        """Record that an attempt has failed, and that another will follow."""
        if not self.billed:
            self._record_response_in(error)
            self.attempt_failed(error)

    def receive(self, response: Any, stream: bool) -> None:
        """Take a successful response before the client parses it, since parsing can fail after the call is billed."""
        headers = headers_of(response)
        self.billed = True
        self.attempt_answered(response.status_code, headers.get(self.sdk.request_id_header), None, None)
        if self._was_resent and len(refuses_usage_option) < MAX_SERVERS:
            refuses_usage_option.add((self.request.endpoint.url, self.request.model))

        if self.request.operation == OTHER:
            self._responded_unmetered(headers)
        elif response.is_closed and not stream:
            self._responded_with(whole_body(self.wire_format, response, headers))
        else:
            state = follow_sdk_response(self, self.wire_format, response, self._stream_ended)
            self._stream = state
            state.usage_follows = self._usage_follows
            state.hides_usage = self._altered_options is not None
            self._responded_with(state.body)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """Note that the client's `request` has returned or raised. If it returned a stream, the call ends with that."""
        stream = self._stream
        self._stream = None
        if not self.billed:
            self._record_response_in(error)

        if stream is None:
            self._end_unless_queued(error, ending)
        elif error or not (stream.arrived_unread or stream.item_generator):
            stream.end(error)

    def _record_response_in(self, error: BaseException | None) -> None:
        """Record the response that an error of the client carries, unless the attempt has its status already."""
        response = getattr(error, "response", None)
        if self.progress.status is None and isinstance(getattr(response, "status_code", None), int):
            self.record_response(response)
