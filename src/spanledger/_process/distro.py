"""Sets up the SDK under `opentelemetry-instrument`, if no distro is installed to do that.

That command uses the first distro that it finds, so one that came with spanledger could displace a vendor's. Our set-up
waits for the first span, by which time an app that makes its own tracer provider has set it.
"""

import contextvars
import os
import sys
import threading
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from .._otel.internals import GET_PROXY_TRACER, FallbackTracer
from .._patching import Arguments, Keywords, Patches
from .._support import Target, contained

_CONFIGURATOR = Target("opentelemetry.sdk._configuration", "_OTelSDKConfigurator", "nothing is exported with no distro")
# These are the defaults of opentelemetry-distro.
_DEFAULTS = {
    "OTEL_TRACES_EXPORTER": "otlp",
    "OTEL_METRICS_EXPORTER": "otlp",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
}

SETS_UP_SDK = "_SPANLEDGER_SETS_UP_SDK"
"""The variable that tells a child whose PYTHONPATH was replaced that `opentelemetry-instrument` started the app."""

_lock = threading.RLock()
_has_tried = False


def stand_in() -> None:
    """Do a distro's job if none is installed. `opentelemetry-instrument` calls this before loading instrumentors."""
    os.environ[SETS_UP_SDK] = "1"
    if not entry_points(group="opentelemetry_configurator"):
        set_up_sdk()


def set_up_sdk() -> None:
    """Have the SDK set up from the environment: at the first span, or at once under gevent."""
    if "gevent.monkey" in sys.modules:
        # The SDK's fork hooks can let the app's greenlets run on in a subprocess. That is more likely if the SDK is
        # set up while the app's first calls are running.
        _configure_once()
    else:
        Patches({GET_PROXY_TRACER: _get_tracer}).apply()


def _get_tracer(wrapped: Any, provider: object, args: Arguments, kwargs: Keywords) -> FallbackTracer:
    """Return a tracer that sets up the SDK when it is first used, unless the app has set a provider by then."""
    return FallbackTracer(_configure_once, *args, **kwargs)


def _configure_once() -> None:
    global _has_tried
    with _lock, contained("set up OpenTelemetry's SDK"):
        if not _has_tried:
            _has_tried = True
            contextvars.Context().run(_configure)  # The exporters' threads must not inherit the current turn.


def _configure() -> None:
    configurator_class = _CONFIGURATOR.read(import_module(_CONFIGURATOR.module))
    if configurator_class is None:
        return

    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    configurator_class().configure()
