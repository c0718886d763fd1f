"""Sends one batch once with the SDK's OTLP exporter, and tells why it failed.

The SDK's `export` says only that it failed, and first sleeps, retries and logs for ten seconds. It has no public way
to learn the collector's answer. So we watch the private method that makes each request, and leave at the first failure.
"""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from opentelemetry.instrumentation.utils import suppress_instrumentation

from .._support import Target
from .fork_gate import ForkGate
from .otlp_env import Destination

_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}

_LOST = "spans are not kept while a collector is down"
_HTTP_REQUEST = Target("opentelemetry.exporter.otlp.common.http", "_OTLPHTTPClient._submit", _LOST)
_HTTP_REQUEST_BEFORE_1_45 = Target("opentelemetry.exporter.otlp.proto.http", "OTLPSpanExporter._export", _LOST)
_GRPC_STUB = Target("opentelemetry.exporter.otlp.proto.grpc.exporter", "OTLPExporterMixin._client", _LOST)


class Cause(Enum):
    """Why a batch was not taken, which decides what becomes of it."""

    NO_ANSWER = auto()
    BUSY = auto()  # The collector, or a proxy before it, asks for the batch again later.
    TOO_LARGE = auto()  # A part of the batch may be taken.
    NOT_SERVED = auto()  # The endpoint does not take this signal.
    REFUSED = auto()


# The answers that OTLP's specification lets a client retry, and 408, are `BUSY` or `NO_ANSWER`. Any other is `REFUSED`.
_CAUSE_BY_HTTP_STATUS = {
    **dict.fromkeys((408, 429, 502, 503, 504), Cause.BUSY),
    **dict.fromkeys((404, 405, 501), Cause.NOT_SERVED),
    413: Cause.TOO_LARGE,
}
_CAUSE_BY_GRPC_STATUS = {
    **dict.fromkeys(("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"), Cause.NO_ANSWER),
    **dict.fromkeys(("RESOURCE_EXHAUSTED", "ABORTED", "OUT_OF_RANGE", "DATA_LOSS"), Cause.BUSY),
    "UNIMPLEMENTED": Cause.NOT_SERVED,
}
# gRPC has one status for a rate limit and for a size limit. Its servers in Go, C and Java describe the latter so.
_GRPC_SIZE_LIMITS = ("larger than max", "exceeds maximum size")


class SendFailure(NamedTuple):
    """A failed attempt to send a batch."""

    cause: Cause
    detail: str  # A status or the kind of error. It never quotes the server or the URL, which may hold a key.
    retry_after_s: float = 0  # How long the server has asked us to wait.

    @property
    def is_outage(self) -> bool:
        """Whether the same batch may be taken later."""
        return self.cause in (Cause.NO_ANSWER, Cause.BUSY)


class _Abort(BaseException):
    """Carries a failure out of the SDK's loop of retries, which would catch an `Exception`."""

    def __init__(self, failure: SendFailure) -> None:
        self.failure = failure


def make_exporter(signal: str, destination: Destination) -> Any:
    """Return an OTLP exporter. It reads its headers, certificates, compression and timeout from the environment."""
    module_name, class_name = _EXPORTERS[signal]
    transport = destination.protocol.partition("/")[0]  # This is "http" or "grpc".
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module_name}")
    return getattr(module, class_name)(endpoint=destination.endpoint)


class Sender:
    """The sender of one signal to one collector. Only one thread may use it."""

    def __init__(self, signal: str, destination: Destination) -> None:
        self._signal = signal
        self._destination = destination
        self._is_grpc = destination.protocol == "grpc"
        self._exporter: Any = self._open()
        self._fork_gate = ForkGate(cancel=self._close) if self._is_grpc else None

    def send(self, batch: object, is_in_outage: bool) -> SendFailure | None:
        """Send a list of spans, or one collection of metrics. Return None if the collector has taken it."""
        between_forks = self._fork_gate.exporting(is_in_outage=is_in_outage) if self._fork_gate else nullcontext()
        with suppress_instrumentation(), between_forks:
            try:
                exporter = self._exporter or self._open()
            except OSError as error:  # A certificate's file may be gone for a moment.
                return SendFailure(Cause.NO_ANSWER, _describe(error))
            self._exporter = exporter

            failure = _export(exporter, batch)
            if failure is None:
                return None
            if self._exporter is not exporter:
                return SendFailure(Cause.NO_ANSWER, "no answer before a fork")
            if self._is_grpc and failure.cause is Cause.NO_ANSWER:
                self._close()  # A gRPC channel that has failed does not connect again for up to two minutes.
            return failure

    def _close(self) -> None:
        """Close the exporter, which cancels a running call. The next batch gets a new one. Any thread may call this."""
        exporter = self._exporter
        self._exporter = None
        if exporter is not None:
            exporter.shutdown()

    def _open(self) -> Any:
        """Return a new exporter, which raises `_Abort` as soon as a request fails."""
        exporter = make_exporter(self._signal, self._destination)
        if self._is_grpc:
            stub = _GRPC_STUB.read(exporter)
            if stub is not None:
                stub.Export = partial(_grpc_request, stub.Export)
        elif hasattr(exporter, "_client"):
            _watch_http(exporter._client, _HTTP_REQUEST)
        else:
            _watch_http(exporter, _HTTP_REQUEST_BEFORE_1_45)
        return exporter


def _export(exporter: Any, batch: object) -> SendFailure | None:
    try:
        result = exporter.export(batch)
    except _Abort as abort:
        return abort.failure
    except Exception as error:  # Some exporters raise what they meet in a span that they cannot encode.
        return SendFailure(Cause.TOO_LARGE, type(error).__name__)

    if result.name == "SUCCESS":
        return None
    # No request has failed, so the batch is over the exporter's own limit, or has a span that it cannot encode.
    return SendFailure(Cause.TOO_LARGE, "the exporter's own error")


def _watch_http(owner: object, method: Target) -> None:
    request = method.read(owner)
    if request is not None:
        setattr(owner, method.names.rpartition(".")[2], partial(_http_request, request))


def _http_request(request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make a request. It gives a response of `requests` before 1.45, and since then a result of the SDK's own."""
    try:
        response = request(*args, **kwargs)
    except Exception as error:
        raise _Abort(SendFailure(Cause.NO_ANSWER, _describe(error))) from None

    status = response.status_code
    if status is None:
        raise _Abort(SendFailure(Cause.NO_ANSWER, _describe(response.error)))
    if 200 <= status < 300:
        return response

    headers = response.headers() if callable(response.headers) else response.headers
    retry_after = headers.get("retry-after", "").strip()
    retry_after_s = float(retry_after) if retry_after.isdecimal() else 0  # For a date, our own pauses do.
    cause = _CAUSE_BY_HTTP_STATUS.get(status, Cause.REFUSED)
    raise _Abort(SendFailure(cause, f"HTTP {status}", retry_after_s))


def _grpc_request(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rpc_error = importlib.import_module("grpc").RpcError
    try:
        return call(*args, **kwargs)
    except rpc_error as error:
        raise _Abort(_grpc_failure(error)) from None


def _grpc_failure(error: Any) -> SendFailure:
    status = error.code().name
    cause = _CAUSE_BY_GRPC_STATUS.get(status, Cause.REFUSED)
    if status == "RESOURCE_EXHAUSTED" and any(words in (error.details() or "") for words in _GRPC_SIZE_LIMITS):
        cause = Cause.TOO_LARGE

    encoded = dict(error.trailing_metadata() or ()).get("google.rpc.retryinfo-bin", b"")
    retry_info = importlib.import_module("google.rpc.error_details_pb2").RetryInfo.FromString(encoded)
    return SendFailure(cause, f"gRPC {status}", retry_info.retry_delay.ToTimedelta().total_seconds())


def _describe(error: BaseException) -> str:
    """Return the system's words for the error at the root of `error`, such as `Connection refused`, or its type."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    return getattr(error, "strerror", None) or type(error).__name__
