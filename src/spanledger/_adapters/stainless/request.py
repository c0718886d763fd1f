"""The requests of a client, and the polls for its background responses."""

from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..._core.outcome import ABANDONED, Ending
from ..._runtime.recorder import CallHandle
from ..._support import contained, deferred
from ..formats.base import WireFormat
from ..formats.body import Body
from ..formats.json_values import Json
from ..http import retry_hints
from ..http.response_stream import follow, whole_body
from ..http.stream_state import StreamState
from .sdks import Sdk

MAX_SERVERS = 256

current: "ContextVar[SdkRequest | None]" = ContextVar("spanledger.request", default=None)
refuses_usage_option: set[tuple[str | None, str | None]] = set()
"""Each base URL and model that refused a request with our `stream_options`, and then took it without."""


def body_of(options: Any) -> Json:
    body = options.json_data if isinstance(options.json_data, (dict, Mapping)) else {}
    return {**body, **options.extra_json} if options.extra_json else body


class SdkRequest(CallHandle):
    """One logical request of a client: its HTTP tries, and the response that was billed."""

    propagates = False  # whether the trace context is sent with it
    billed = False
    _may_be_queued: Body | None = None  # a billed response that may turn out to be a background one
    _usage_follows = _resent = False
    _stream: StreamState | None = None
    _original_options: tuple[Any, Any, Any] | None = None  # with the body that the app gave, once we have added to it

    def __init__(self, sdk: Sdk, wire_format: type[WireFormat], client: Any, options: Any, stream: bool) -> None:
        self.sdk, self.wire_format = sdk, wire_format
        super().__init__(wire_format.request(body_of(options), sdk.endpoint(client), stream), framework=False)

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
        headers, wait, again = response.headers, None, None
        if response.status_code >= 300:
            wait, again = retry_hints.wait_s(headers), retry_hints.should_retry(headers)
        self.attempt_answered(response.status_code, headers.get(self.sdk.request_id_header), wait, again)

    def retrying(self, error: BaseException | None) -> None:
        if not self.billed:
            self._saw_error(error)
            self.attempt_failed(error)

    def receive(self, response: Any, stream: bool) -> None:
        """A successful response, before the client parses it: parsing can fail after the bill is run up."""
        self.billed = True
        self.saw(response)
        if self._resent and len(refuses_usage_option) < MAX_SERVERS:
            refuses_usage_option.add((self.request.endpoint.url, self.request.model))
        if response.is_closed and not stream:
            body = whole_body(self.wire_format, response)
        else:
            deferred.start()
            state = self._stream = follow(self, self.wire_format, response, self._stream_ended)
            state.usage_follows, state.hides_usage = self._usage_follows, self._original_options is not None
            body = state.body
        self._may_be_queued = body if self.wire_format.has_background else None
        self.responded(body.reply, streaming=self._stream is not None)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """The client's `request` has returned or raised."""
        stream, self._stream = self._stream, None
        if not self.billed:
            self._saw_error(error)
        if stream is None:
            self._end_or_queue(error, ending)
        elif error or not (stream.unread or stream.items):
            stream.end(error)

    def _stream_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        self._end_or_queue(error, ending)

    def _saw_error(self, error: BaseException | None) -> None:
        response = getattr(error, "response", None)
        if self.status is None and isinstance(getattr(response, "status_code", None), int):
            self.saw(response)

    def _end_or_queue(self, error: BaseException | None, ending: Ending | None) -> None:
        """A background response runs on, whatever became of the connection."""
        if self.owner and (body := self._may_be_queued) and self.open:
            with contained("read usage"):
                if (reply := body.reply()).queued and reply.id:
                    self.responded(body.reply)
                    self.runs_in_background(reply.id)
                    return
        super().end(error, ending)


def receive_poll(call: CallHandle, wire_format: type[WireFormat], response: Any, stream: bool) -> None:
    if response.is_closed and not stream:
        _poll_ended(call, whole_body(wire_format, response), None, None)
    elif not (state := follow(call, wire_format, response, partial(_poll_ended, call))).unread:
        state.end()


def _poll_ended(call: CallHandle, body: Body, error: BaseException | None, ending: Ending | None) -> None:
    reply = body.reply()
    if reply.complete:
        call.responded(body.reply)
        call.end()
    elif reply.id and ending is not ABANDONED:
        call.runs_in_background(reply.id)
