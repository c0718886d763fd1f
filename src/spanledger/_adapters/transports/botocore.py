"""Meters the Bedrock calls of botocore and aiobotocore. One API call is one model call, and its retries are attempts.

This adapter is not a `Transport`, because it wraps a client's operation and its parameters, and not an HTTP request.
"""

import json
import re
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..._core.outcome import Ending
from ..._core.providers import BEDROCK
from ..._patching import Arguments, Keywords, Table, calls
from ..._support import contained
from ..formats.base import WireFormat
from ..formats.bedrock_converse import Converse
from ..formats.bedrock_invoke import InvokeModel
from ..formats.unmetered import Unmetered
from ..http.calls import HttpExchange, call_as_metered, call_as_metered_async
from ..http.response_stream import incoming_of
from ..http.routes import Route
from ..http.stream_state import IncomingResponse, StreamState
from . import internals
from .file_tap import tap_file
from .outgoing import endpoint_at, parse_request_body, read_request
from .taps import tap_aiohttp

_FORMATS_BY_OPERATION: dict[str, type[WireFormat]] = {
    "Converse": Converse,
    "ConverseStream": Converse,
    "InvokeModel": InvokeModel,
    "InvokeModelWithResponseStream": InvokeModel,
}
# For each service, a pattern for how the names of its billable operations start.
_BILLABLE_OPERATIONS = {
    "bedrock-runtime": re.compile("Converse|Invoke|Start|Apply"),
    "bedrock-agent-runtime": re.compile("Invoke|Retrieve|Rerank|Generate|Optimize|StartFlow|Agentic"),
    "bedrock-agent": re.compile("StartIngestionJob|Ingest"),
    "bedrock-agentcore": re.compile(
        "Invoke|Evaluate|Start(BatchEvaluation|DatasetGeneration|Recommendation|MemoryExtraction)"
        "|CreateEvent|Ingest|(Retrieve|BatchCreate|BatchUpdate)MemoryRecords"
    ),
    "bedrock-data-automation": re.compile("Invoke"),
    "bedrock-data-automation-runtime": re.compile("Invoke"),
    "bedrock": re.compile(r"Create(?!ModelCopy|ModelImport)\w+Job|CreateProvisioned"),
    "nova-act": re.compile("Invoke"),
}
_ATTEMPTING = contained("record an attempt")
_ROUTING = contained("prepare a request")

_current_call: "ContextVar[_BotocoreCall | None]" = ContextVar("spanledger.api_call", default=None)


class _BotocoreCall(HttpExchange):
    """One call of a client's method. The client's own events tell it of each attempt."""

    _has_attempted = False
    _attempt_error: BaseException | None = None  # The error of the latest attempt.

    def before_send(self) -> None:
        """Start an attempt. If there was one before, it must have failed."""
        if self._has_attempted:
            self.attempt_failed(self._attempt_error)
        self._has_attempted = True
        self._attempt_error = None
        self.attempt_started()

    def response_received(self, error: BaseException | None, response: Any) -> None:
        """Record the error or the response with which an attempt ended."""
        self._attempt_error = error
        if response:
            self.record_response(response["status_code"], response["headers"])

    def incoming(self, response: Any) -> IncomingResponse:
        metadata = response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode", 200)
        headers = metadata.get("HTTPHeaders", {})

        body = response.get("stream") or response.get("body")
        if body is None:  # botocore has parsed the response, and a `Body` takes bytes.
            content = json.dumps(response, default=lambda value: None).encode()
            return IncomingResponse(status, headers, content)
        if not _is_botocore_stream(body):  # botocore's `Stubber` can give anything for a stream.
            return IncomingResponse(status, headers, b"")
        return IncomingResponse(status, headers, tap=partial(_tap, body))

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._attempt_error = None
        super().end(error, ending)

    def _after_admission(self) -> None:
        """Start no attempt yet, as botocore may still find the parameters wrong and send nothing."""


def _is_botocore_stream(body: object) -> bool:
    return type(body).__module__.startswith(("botocore.", "aiobotocore."))


def _tap(body: Any, state: StreamState) -> None:
    """Tap the HTTP library's stream from which an `EventStream` or a `StreamingBody` reads."""
    raw_stream = internals.raw_stream_of(body)
    if hasattr(raw_stream, "aiter_bytes"):  # aiobotocore can send through httpx.
        incoming_of(raw_stream).tap(state)
    elif hasattr(raw_stream, "content"):
        tap_aiohttp(raw_stream, state)
    elif raw_stream is not None:
        tap_file(raw_stream, state)


def _begin(client: Any, args: Arguments, kwargs: Keywords) -> _BotocoreCall | None:
    """Begin the model call for a billable operation, or return None if a library above counts it."""
    operation = _operation_name(args, kwargs)
    params = args[1] if len(args) > 1 else kwargs["api_params"]
    wire_format = _FORMATS_BY_OPERATION.get(operation, Unmetered)
    route = Route(wire_format, f"/{operation}", stream=operation.endswith("Stream"))
    url = urlsplit(client.meta.endpoint_url)
    endpoint = endpoint_at(url.scheme, url.hostname, url.port, "", BEDROCK)

    body = params
    if wire_format is InvokeModel:
        body = parse_request_body(params.get("body")) or {}
    request = read_request(route, endpoint, {**body, "model": params.get("modelId"), "stream": None})
    if request is None:
        return None
    request.endpoint = endpoint  # The provider is Bedrock even on a host that we do not know.
    request.timeout = client.meta.config.read_timeout

    client.meta.events.register("before-send", _before_send, unique_id="spanledger-before-send")
    client.meta.events.register("response-received", _response_received, unique_id="spanledger-response-received")
    call = _BotocoreCall(wire_format, request)
    _current_call.set(call)
    return call


def _before_send(**event: Any) -> None:
    call = _current_call.get()
    if call:
        with _ATTEMPTING:
            call.before_send()


def _response_received(**event: Any) -> None:
    call = _current_call.get()
    if call:
        with _ATTEMPTING:
            call.response_received(event["exception"], event["response_dict"])


def _operation_name(args: Arguments, kwargs: Keywords) -> str:
    return str(args[0] if args else kwargs["operation_name"])


def _is_billable(client: Any, args: Arguments, kwargs: Keywords) -> bool:
    with _ROUTING:
        pattern = _BILLABLE_OPERATIONS.get(client.meta.service_model.service_name)
        return pattern is not None and pattern.match(_operation_name(args, kwargs)) is not None
    return False


_traced, _traced_async = calls(_begin)


def _make_api_call(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not _is_billable(client, args, kwargs):
        return wrapped(*args, **kwargs)

    token = _current_call.set(None)
    try:
        return call_as_metered(_traced, wrapped, client, args, kwargs)
    finally:
        _current_call.reset(token)


async def _make_api_call_async(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not _is_billable(client, args, kwargs):
        return await wrapped(*args, **kwargs)

    outer = _current_call.get()
    _current_call.set(None)
    try:
        return await call_as_metered_async(_traced_async, wrapped, client, args, kwargs)
    finally:
        _current_call.set(outer)  # `reset` would fail when a pending task is destroyed.


PATCHES: Table = {
    internals.API_CALL: _make_api_call,
    internals.API_CALL_ASYNC: _make_api_call_async,
}
