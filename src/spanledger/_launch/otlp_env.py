"""Reads where the standard OTEL_* variables send spans and metrics. With no endpoint among them, nothing is sent."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from .._support import parsing, warn_once

SIGNALS = ("traces", "metrics")
_PROTOCOLS = ("http/protobuf", "grpc")
_GRPC_PORT = 4317
_OTLP_EXPORTERS = ("otlp", "otlp_proto_http", "otlp_proto_grpc")  # The SDK has all of these names.
_CONSOLE = "console"
_NONE = "none"

QUEUE_SIZE = 10_000
QUEUE_SIZE_WITH_CONTENT = 2048  # This is the SDK's default. A span that holds a prompt can be a hundred times as large.
_BATCH_SIZE = 512
_DELAY_MS = 5000


class Destination(NamedTuple):
    """A collector's endpoint, and the protocol by which to talk to it."""

    endpoint: str
    protocol: str


class ExportSettings(NamedTuple):
    """What the environment says about exporting."""

    destinations: dict[str, Destination]  # By signal, for each signal that is exported.
    problems: list[str]  # A message for each malformed variable.


class QueueLimits(NamedTuple):
    """How many items wait for a collector at most, how many are sent at once, and how often."""

    queue_size: int
    batch_size: int
    delay_s: float


def read(environ: Mapping[str, str]) -> ExportSettings:
    """Return where each signal is exported. A signal with a malformed variable has a problem and no destination."""
    destinations = {}
    problems = []
    for signal in SIGNALS:
        if not _is_exported(environ, signal):
            continue
        try:
            destinations[signal] = _destination(environ, signal)
        except ValueError as error:
            if str(error) not in problems:  # Both signals may use the same variable.
                problems.append(str(error))
    return ExportSettings(destinations, problems)


def span_queue_limits(environ: Mapping[str, str], *, has_content: bool) -> QueueLimits:
    """Return the limits of the queue of spans, from the variables of the SDK's batch processor."""
    default_size = QUEUE_SIZE_WITH_CONTENT if has_content else QUEUE_SIZE
    queue_size = _whole_number(environ, "OTEL_BSP_MAX_QUEUE_SIZE", default_size, least=1)
    batch_size = _whole_number(environ, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", _BATCH_SIZE, least=1)
    delay_ms = _whole_number(environ, "OTEL_BSP_SCHEDULE_DELAY", _DELAY_MS, least=0)
    return QueueLimits(queue_size, min(batch_size, queue_size), max(delay_ms, 1) / 1000)


def console_signals(environ: Mapping[str, str]) -> list[str]:
    """Return the signals that are to be printed by the console exporter."""
    if sdk_disabled(environ):
        return []
    return [signal for signal in SIGNALS if _CONSOLE in _exporters(environ, signal)]


def unserved_exporters(environ: Mapping[str, str]) -> list[str]:
    """Return a message for each exporter that the environment names, and that we will not start.

    These are not errors, as an app that sets up its own providers may read the same variables.
    """
    if sdk_disabled(environ):
        return []

    messages = []
    for signal in SIGNALS:
        variable = _exporter_variable(signal)
        for name in _exporters(environ, signal):
            if name not in (*_OTLP_EXPORTERS, _CONSOLE, _NONE):
                messages.append(
                    f"{variable}: `spanledger run` has no exporter {parsing.quote(name)}, only otlp, console and none. "
                    "For another, set up a provider in the app, or start the app with opentelemetry-instrument."
                )
            elif name in _OTLP_EXPORTERS and setting(environ, signal, "ENDPOINT") is None:
                messages.append(
                    f"{variable}: `spanledger run` sends nothing by {name} until OTEL_EXPORTER_OTLP_ENDPOINT is set."
                )
    return messages


def sdk_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def setting(environ: Mapping[str, str], signal: str, name: str) -> str | None:
    """Return the name of the variable that gives a setting: the signal's own, or the one for all signals, or None."""
    for variable in (f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"):
        if environ.get(variable, "").strip():
            return variable
    return None


def _whole_number(environ: Mapping[str, str], variable: str, default: int, *, least: int) -> int:
    """Return a variable's number. For a malformed one, warn and return the default, as OpenTelemetry specifies."""
    text = environ.get(variable, "").strip()
    if re.fullmatch(r"[0-9]{1,12}", text) and int(text) >= least:
        return int(text)

    if text:
        message = "%s must be a whole number of at least %d, not %s. Using %d."
        warn_once(variable, message, variable, least, parsing.quote(text), default)
    return default


def _is_exported(environ: Mapping[str, str], signal: str) -> bool:
    if sdk_disabled(environ) or setting(environ, signal, "ENDPOINT") is None:
        return False
    exporters = _exporters(environ, signal)
    return not exporters or any(name in _OTLP_EXPORTERS for name in exporters)


def _exporter_variable(signal: str) -> str:
    return f"OTEL_{signal.upper()}_EXPORTER"


def _exporters(environ: Mapping[str, str], signal: str) -> list[str]:
    """Return the names in a signal's list of exporters, each once. An env file may leave quotes around the list."""
    text = environ.get(_exporter_variable(signal), "").lower()
    names = re.findall(r"[^\s,;\"']+", text)
    return list(dict.fromkeys(names))


def _destination(environ: Mapping[str, str], signal: str) -> Destination:
    """Return the destination of a signal that has an endpoint. A malformed variable raises `ValueError`."""
    endpoint_variable = setting(environ, signal, "ENDPOINT") or ""
    endpoint = environ[endpoint_variable].strip()
    # The endpoint is left out of the message, as it may hold a password.
    malformed = ValueError(f"{endpoint_variable}: not a collector's URL. Write it like http://localhost:4318")

    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        port = url.port
    except ValueError:
        raise malformed from None

    protocol = _protocol(environ, signal, port)
    if protocol == "grpc":  # gRPC has further forms of endpoint, such as host:port and unix:///path.
        return Destination(endpoint, protocol)

    if url.scheme not in ("http", "https") or not url.hostname:
        raise malformed

    is_for_all_signals = signal.upper() not in endpoint_variable
    if is_for_all_signals:
        endpoint = f"{endpoint.removesuffix('/')}/v1/{signal}"
    return Destination(endpoint, protocol)


def _protocol(environ: Mapping[str, str], signal: str, port: int | None) -> str:
    """Return the protocol that the environment names, or else the one that is usual for the port."""
    variable = setting(environ, signal, "PROTOCOL")
    if variable is None:
        return "grpc" if port == _GRPC_PORT else "http/protobuf"

    try:
        return parsing.one_of(environ[variable], _PROTOCOLS, "protocol")
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None
