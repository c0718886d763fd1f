"""Packs a driver's settings into the environment of the workers that Ray or Spark starts for it.

An engine shows that environment to whoever can see the job, so it holds no password and no exporter's headers.
`_launch/engine_workers.py` unpacks it.
"""

import json
import os
import socket
from typing import NamedTuple, Self

from ..._config import defaults, handing_on, portable
from ..._config.settings import Settings
from ..._operations import state, visits
from ..._support import warn_once

VARIABLE = "_SPANLEDGER_DRIVER"
_EXPORT_VARIABLES = (
    "OTEL_SDK_DISABLED",
    "OTEL_RESOURCE_ATTRIBUTES",
    "OTEL_TRACES_SAMPLER",
    "OTEL_TRACES_SAMPLER_ARG",
    "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
    *(f"OTEL_{signal}_EXPORTER" for signal in ("TRACES", "METRICS", "LOGS")),
    *(
        f"OTEL_EXPORTER_OTLP_{signal}{option}"
        for signal in ("", "TRACES_", "METRICS_", "LOGS_")
        for option in ("ENDPOINT", "PROTOCOL", "INSECURE", "COMPRESSION", "TIMEOUT")
    ),
)
_MAX_CALLS_BYTES = handing_on.MAX_CALLS_BYTES // 3  # The variable can hold them twice, and an engine quotes it again.
_REFUSING_CALLS = [{"budget": "unknown, as the driver could not send its settings"}]
"""These calls are malformed on purpose, so that a worker which lacks the budgets refuses every model call."""

adopted: dict[str, str] | None = None
"""The variables that this worker has taken from its driver as tracing started, until `keep_adopted` has run."""


class DriverSettings(NamedTuple):
    """What a worker needs in order to be traced and capped as its driver is.

    Attributes:
        host: The name of the driver's machine.
        variables: Our variables as a child process would get them. Some name files on the driver's machine.
        calls: The same settings for a worker on another machine.
        exporting: OpenTelemetry's variables that say where spans and metrics go.
    """

    host: str
    variables: dict[str, str]
    calls: list[portable.Call]
    exporting: dict[str, str]

    @classmethod
    def received(cls) -> Self | None:
        """Return the settings that this process's driver has sent, or None if it is no worker."""
        if VARIABLE not in os.environ:
            return None
        fields = json.loads(os.environ[VARIABLE])
        return cls(*(fields[name] for name in cls._fields))  # A later release may send more.


def for_workers() -> dict[str, str]:
    """Return the variables to add to the environment of an engine's workers."""
    if defaults.is_isolated:
        return {}

    settings = state.current().settings
    state.share_budgets()
    state.family().folder.prepare()  # A worker that finds this folder knows that it is on the driver's machine.
    family_variable = state.family().environment()

    environ = {**os.environ, **settings.variables, **handing_on.for_inheriting(settings), **family_variable}
    variables = handing_on.for_explicit_environment(environ)
    variables.pop(visits.VARIABLE, None)  # Each task gets a ticket of its own.
    variables.pop(VARIABLE, None)

    packed = DriverSettings(socket.gethostname(), variables, _portable_calls(settings), _export_variables())
    text = json.dumps(packed._asdict()).replace("$", r"\u0024")  # Ray would expand what follows a dollar sign.
    return {VARIABLE: text, **family_variable}  # Our start-up code traces any Python that has the second.


def keep_adopted() -> None:
    """Put the variables that this worker has adopted into its environment for good, so that its children get them.

    The bootstrap code has put the environment back as it was before tracing started.
    """
    global adopted
    if adopted is not None:
        os.environ.pop(VARIABLE, None)
        os.environ.update(adopted | state.family().environment())
        adopted = None


def _portable_calls(settings: Settings) -> list[portable.Call]:
    if settings.budget_problems:
        return _REFUSING_CALLS

    try:
        calls = portable.as_calls(settings)
        if len(json.dumps(calls)) > _MAX_CALLS_BYTES:
            raise ValueError(f"they are longer than {_MAX_CALLS_BYTES:,} bytes")
    except ValueError as error:
        warn_once("portable", "workers on other machines get no settings, and refuse every model call: %s.", error)
        return _REFUSING_CALLS
    return calls


def _export_variables() -> dict[str, str]:
    """Return the exporters' variables, except for an endpoint whose user or query may be a secret."""
    variables = {}
    for name in _EXPORT_VARIABLES:
        value = os.environ.get(name, "")
        may_be_secret = name.endswith("ENDPOINT") and ("@" in value or "?" in value)
        if value and not may_be_secret:
            variables[name] = value
    return variables
