"""The settings in force and the services built from them. `instrument()` replaces them as a whole."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from .._budgets.memory_store import MemoryStore
from .._config.settings import Settings, load
from .._core.prices import Prices
from .._otel.content import ON_SPANS
from .._otel.metrics import Metrics
from .._otel.spans import Spans
from .._support.faults import warn_once
from .._support.lock import LOCK

provider_hooks: list[Callable[[TracerProvider], None]] = []
"""Each is called with a tracer provider before our first span on it."""

has_traced = False
"""Whether this process has begun any operation. One that has not has nothing to send when it exits."""


class Runtime:
    def __init__(
        self,
        settings: Settings,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        store: MemoryStore | None = None,
    ) -> None:
        self.settings = settings
        for warning in settings.warnings:
            warn_once(warning, "%s", warning)
        self.captures, self.captures_on_spans = settings.content != "no_content", settings.content in ON_SPANS
        self.prices = Prices(settings.prices)
        self.spans = Spans(tracer_provider, _announce)
        self.metrics = Metrics(meter_provider)
        self.store = store or _open_store(settings)


_current: Runtime | None = None


def current() -> Runtime:
    return _current or _from_environment()


def existing() -> Runtime | None:
    return _current


def configure(settings: Settings, tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None) -> None:
    """What has been spent is kept, unless the store itself changes."""
    global _current
    was = _current
    same = was and (was.settings.store_url, was.settings.on_outage) == (settings.store_url, settings.on_outage)
    _current = Runtime(settings, tracer_provider, meter_provider, was.store if was and same else None)


def reset() -> None:
    global _current
    _current = None


def lenient_settings() -> Settings:
    """For the ways in that must not stop the app: a malformed setting is logged and left out."""
    settings, problems = load()
    for problem in problems:
        warn_once(problem, "%s", problem)
    return settings


def _from_environment() -> Runtime:
    global _current
    settings = lenient_settings()
    runtime = Runtime(settings)
    with LOCK:
        _current = _current or runtime
        return _current


def _announce(provider: TracerProvider) -> None:
    for hook in provider_hooks:
        hook(provider)


def _open_store(settings: Settings) -> MemoryStore:
    if settings.store_url is None:
        return MemoryStore()
    from .._budgets.redis_store import RedisStore

    return RedisStore(settings.store_url, refuse_in_outage=settings.on_outage == "refuse")
