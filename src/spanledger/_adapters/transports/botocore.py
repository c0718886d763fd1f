"""botocore and aiobotocore. One API call is one model call, and its retries are attempts."""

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
from ..http.calls import Exchange, metered, metered_async
from ..http.response_stream import incoming_of
from ..http.routes import Route
from ..http.stream_state import Incoming, StreamState
from . import internals
from .file_tap import tap_file
from .outgoing import endpoint_at, read_body, request_to
from .taps import tap_aiohttp

_FORMATS: dict[str, type[WireFormat]] = {
    **dict.fromkeys(("Converse", "ConverseStream"), Converse),
    **dict.fromkeys(("InvokeModel", "InvokeModelWithResponseStream"), InvokeModel),
}
# The operations that can be billed, by service.
_BILLABLE = {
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
_ATTEMPTING, _ROUTING = contained("record an attempt"), contained("prepare a request")

_current: "ContextVar[_ApiCall | None]" = ContextVar("spanledger.api_call", default=None)


class _ApiCall(Exchange):
    """One call of a client's method. The client's own events tell it of each try."""

    _tried = False
    _error: BaseException | None = None  # of the latest try

    def trying(self) -> None:
        if self._tried:
            self.attempt_failed(self._error)
        self._tried, self._error = True, None
        self.attempt_started()

    def tried(self, error: BaseException | None, response: Any) -> None:
        self._error = error
        if response:
            self.saw(response["status_code"], response["headers"])

    def incoming(self, response: Any) -> Incoming:
        about = response.get("ResponseMetadata", {})
        status, headers = about.get("HTTPStatusCode", 200), about.get("HTTPHeaders", {})
        body = response.get("stream") or response.get("body")
        if body is None:
            return Incoming(status, headers, json.dumps(response, default=lambda value: None).encode())
        # botocore's `Stubber` can give anything for a stream.
        return (
            Incoming(status, headers, None, partial(_tap, body)) if _is_stream(body) else Incoming(status, headers, b"")
        )

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._error = None
        super().end(error, ending)

    def _leaving(self) -> None:
        pass  # The parameters may yet be found wrong.


def _is_stream(body: object) -> bool:
    return type(body).__module__.startswith(("botocore.", "aiobotocore."))


def _tap(body: Any, state: StreamState) -> None:
    raw = internals.raw_stream_of(body)
    if hasattr(raw, "aiter_bytes"):  # aiobotocore can send through httpx.
        incoming_of(raw).tap(state)
    elif hasattr(raw, "content"):
        tap_aiohttp(raw, state)
    elif raw is not None:
        tap_file(raw, state)


def _begin(client: Any, args: Arguments, kwargs: Keywords) -> _ApiCall | None:
    operation, params = _operation_of(args, kwargs), args[1] if len(args) > 1 else kwargs["api_params"]
    wire_format, url = _FORMATS.get(operation, Unmetered), urlsplit(client.meta.endpoint_url)
    body = (read_body(params.get("body")) or {}) if wire_format is InvokeModel else params
    route = Route(wire_format, f"/{operation}", stream=operation.endswith("Stream"))
    endpoint = endpoint_at(url.scheme, url.hostname, url.port, "", BEDROCK)
    if (request := request_to(route, endpoint, {**body, "model": params.get("modelId"), "stream": None})) is None:
        return None
    request.endpoint = endpoint
    request.timeout = client.meta.config.read_timeout
    client.meta.events.register("before-send", _before_send, unique_id="spanledger-before-send")
    client.meta.events.register("response-received", _received, unique_id="spanledger-response-received")
    _current.set(call := _ApiCall(wire_format, request))
    return call


def _before_send(**event: Any) -> None:
    if call := _current.get():
        with _ATTEMPTING:
            call.trying()


def _received(**event: Any) -> None:
    if call := _current.get():
        with _ATTEMPTING:
            call.tried(event["exception"], event["response_dict"])


def _operation_of(args: Arguments, kwargs: Keywords) -> str:
    return str(args[0] if args else kwargs["operation_name"])


def _is_billable(client: Any, args: Arguments, kwargs: Keywords) -> bool:
    with _ROUTING:
        operations = _BILLABLE.get(client.meta.service_model.service_name)
        return operations is not None and operations.match(_operation_of(args, kwargs)) is not None
    return False


_traced, _traced_async = calls(_begin)


def _call(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not _is_billable(client, args, kwargs):
        return wrapped(*args, **kwargs)
    token = _current.set(None)
    try:
        return metered(_traced, wrapped, client, args, kwargs)
    finally:
        _current.reset(token)


async def _call_async(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not _is_billable(client, args, kwargs):
        return await wrapped(*args, **kwargs)
    outer = _current.get()
    _current.set(None)
    try:
        return await metered_async(_traced_async, wrapped, client, args, kwargs)
    finally:
        _current.set(outer)  # Not `reset`, which fails when a pending task is destroyed.


PATCHES: Table = {internals.API_CALL: _call, internals.API_CALL_ASYNC: _call_async}
