"""Where the standard OTEL_* variables send spans and metrics. With no endpoint among them, that is nowhere."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from .._support import parsing

SIGNALS = ("traces", "metrics")
_PROTOCOLS = ("http/protobuf", "grpc")
_GRPC_PORT = 4317


class Destination(NamedTuple):
    """A collector, and how to talk to it."""

    endpoint: str
    protocol: str


def read(environ: Mapping[str, str]) -> tuple[dict[str, Destination], list[str]]:
    """The destination of each signal that has one, and a message for each malformed variable."""
    found, problems = {}, []
    for signal in SIGNALS:
        exporters = environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() or "otlp"
        if setting(environ, signal, "ENDPOINT") and "otlp" in exporters and not sdk_disabled(environ):
            try:
                found[signal] = _destination(environ, signal)
            except ValueError as error:
                problems.append(str(error))
    return found, list(dict.fromkeys(problems))


def sdk_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def setting(environ: Mapping[str, str], signal: str, name: str) -> str | None:
    """The name of the variable that rules: the signal's own, or else the one for all signals."""
    variables = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next((variable for variable in variables if environ.get(variable, "").strip()), None)


def _destination(environ: Mapping[str, str], signal: str) -> Destination:
    variable = setting(environ, signal, "ENDPOINT") or ""
    endpoint = environ[variable].strip()
    # The endpoint is left out of the message, as it may hold a password.
    malformed = ValueError(f"{variable}: not a collector's URL. Write it like http://localhost:4318")
    try:
        parts = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        protocol = "grpc" if parts.port == _GRPC_PORT else "http/protobuf"
    except ValueError:
        raise malformed from None
    if chosen := setting(environ, signal, "PROTOCOL"):
        try:
            protocol = parsing.one_of(environ[chosen], _PROTOCOLS, "protocol")
        except ValueError as error:
            raise ValueError(f"{chosen}: {error}") from None
    if protocol != "grpc":  # gRPC has further forms of its own, such as host:port and unix:///path.
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise malformed
        if signal.upper() not in variable:
            endpoint = f"{endpoint.removesuffix('/')}/v1/{signal}"
    return Destination(endpoint, protocol)
