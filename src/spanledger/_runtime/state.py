"""What belongs to the whole process: the settings and services in force, the shared tables, and the hooks."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from .._budgets.memory_store import MemoryStore
from .._budgets.store import Store
from .._config.settings import Settings, load
from .._core import price_updates
from .._core.ledger import Entry
from .._core.outcome import Ending
from .._core.prices import Prices
from .._otel.content import ON_SPANS
from .._otel.metrics import Metrics
from .._otel.spans import Spans
from .._support import LOCK, drop, warn_once
from .node import Node

MAX_OPEN_SPANS = 65536

open_operations: dict[Any, None] = {}
"""Each open `Operation`, oldest first. Whoever removes one ends it, so it ends once."""
open_spans: dict[int, Node] = {}
"""By span id, for work that is given only a span as its parent."""
recent_calls: deque[tuple[int, str | None, Entry]] = deque(maxlen=512)
"""When each call ended, the model that it asked for, and its entry, to know another instrumentor's record of it."""
has_traced = False  # A process that has begun no operation has nothing to send when it exits.

# Each is called with a tracer provider, before our first span on it.
provider_hooks: list[Callable[[TracerProvider], None]] = []
# Each is told how an outermost turn ended, or a lone call that was incomplete, whatever the sampler decided.
outcome_hooks: list[Callable[[Ending], None]] = []
# Each gives further providers to flush.
flush_hooks: list[Callable[[], Iterable[Any]]] = []


def register_span(node: Node) -> int:
    """Returns the span's id."""
    if span_id := node.span.get_span_context().span_id:
        with LOCK:
            open_spans.setdefault(span_id, node)
            if len(open_spans) > MAX_OPEN_SPANS:
                drop("open_spans")
                del open_spans[next(iter(open_spans))]
    return span_id


def release_span(span_id: int) -> Node | None:
    with LOCK:
        return open_spans.pop(span_id, None)


class Runtime:
    """The settings, and the services built from them. `instrument()` replaces it as a whole."""

    def __init__(
        self, settings: Settings, tracers: TracerProvider | None, meters: MeterProvider | None, store: Store | None
    ) -> None:
        self.settings = settings
        for warning in settings.warnings:
            warn_once(warning, "%s", warning)
        self.captures, self.captures_on_spans = settings.content != "no_content", settings.content in ON_SPANS
        self.prices = Prices(settings.prices)
        self.tools_cost = bool(settings.tool_costs)  # also once the app has called `charge`
        self.spans = Spans(tracers, _run_provider_hooks)
        self.metrics = Metrics(meters)
        self.store = store or _open_store(settings)
        self.update_prices()

    def update_prices(self) -> None:
        if self.settings.update_prices:
            price_updates.keep_fresh(self.prices)


_current: Runtime | None = None


def current() -> Runtime:
    """Without `instrument()` the settings are the environment's, and a malformed one is logged and left out."""
    global _current
    if runtime := _current:
        return runtime
    settings, problems = load()
    runtime = Runtime(replace(settings, warnings=(*problems, *settings.warnings)), None, None, None)
    with LOCK:
        runtime = _current = _current or runtime
    return runtime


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


def _run_provider_hooks(provider: TracerProvider) -> None:
    for hook in provider_hooks:
        hook(provider)


def _open_store(settings: Settings) -> Store:
    if settings.store_url is None:
        return MemoryStore()
    from .._budgets.redis_store import RedisStore

    return RedisStore(settings.store_url, refuse_in_outage=settings.on_outage == "refuse")
