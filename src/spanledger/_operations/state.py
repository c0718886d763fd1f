"""What belongs to the whole process: the settings and services in force, the shared tables, and the hooks."""

import os
from collections import OrderedDict, deque
from dataclasses import replace
from typing import Any, NamedTuple

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import ProxyTracerProvider, TracerProvider

from .._budgets.routing_store import TOTAL, RunBudget
from .._budgets.shared.folders import SharedFolder
from .._budgets.store import Store
from .._config.family import Family
from .._config.loading import load
from .._config.settings import Settings
from .._core import price_updates, variants
from .._core.budget import SCOPES_WITHOUT_KEY, Budget
from .._core.history import PriceTrials, ReplyLengths
from .._core.ledger import Entry
from .._core.prices import Prices
from .._otel.attributes import own_name
from .._otel.content import ON_SPANS
from .._otel.metrics import Metrics
from .._otel.span_copies import SpanSink
from .._otel.spans import Spans
from .._support import LOCK, contained, drop, warn_once
from .listeners import LISTENERS
from .node import Node
from .stores import AppStores

MAX_OPEN_SPANS = 65536

MALFORMED = Budget(name="malformed-settings", model_calls=0, action="stop")
"""Stands in for budgets that could not be read, and refuses every model call."""

open_operations: dict[Any, None] = {}
"""Each open `Operation`, oldest first. Whoever removes one ends it, so it ends once."""
open_spans: OrderedDict[int, Node] = OrderedDict()
"""By span id, for work that is given only a span as its parent. Each use is one step, so it needs no lock."""
recent_calls: deque[tuple[int, str | None, Entry]] = deque(maxlen=512)
"""When each call ended, the model that it asked for, and its entry, to know another instrumentor's record of it."""
has_traced = False  # A process that has begun no operation has nothing to send when it exits.
traced_libraries: set[str] = set()  # those whose instrumentors are on
span_sink: SpanSink | None = None
"""Under `spanledger run`, the files to which the spans of the app's own tracer provider are copied."""


class Total(NamedTuple):
    """The budget of a `spanledger run --total`. It holds whatever settings the app chooses."""

    budget: RunBudget
    store: Store
    folder: SharedFolder


totals: list[Total] = []  # one for each run that this process is in


def register_span(node: Node) -> int:
    """Returns the span's id."""
    if span_id := node.span.get_span_context().span_id:
        open_spans.setdefault(span_id, node)
        if len(open_spans) > MAX_OPEN_SPANS:
            drop("open_spans")
            open_spans.popitem(last=False)
    return span_id


class Runtime:
    """The settings, and the services built from them. `instrument()` replaces it as a whole."""

    def __init__(
        self,
        settings: Settings,
        tracers: TracerProvider | None = None,
        meters: MeterProvider | None = None,
        earlier: "Runtime | None" = None,
    ) -> None:
        """What the `earlier` runtime has learnt and spent is kept, and so are its providers unless others are given."""
        if earlier:
            tracers = earlier._tracers if tracers is None else tracers
            meters = earlier._meters if meters is None else meters
        self._tracers: TracerProvider | None = tracers
        self._meters: MeterProvider | None = meters
        self.settings = settings
        for warning in settings.warnings:
            warn_once(warning, "%s", warning)
        self.captures, self.captures_on_spans = settings.content != "no_content", settings.content in ON_SPANS
        self.prices = Prices(settings.prices)
        self.tools_cost: bool = bool(settings.tool_costs)  # also once the app has called `charge`
        if earlier and earlier.tools_cost:
            self.tools_cost = True
        self.spans = Spans(tracers, _on_provider)
        self.metrics = Metrics(meters)
        self.reply_lengths: ReplyLengths = earlier.reply_lengths if earlier else ReplyLengths()
        self.price_trials = PriceTrials()
        self.budgets = variants.grouped(settings.budgets)
        if settings.budget_problems:
            self.budgets.insert(0, (MALFORMED,))
        self.named_keys = _keys_named_in(settings)
        self.found_budgets: dict[str, variants.Variants] = {}  # by `account()`, which may have searched the store
        if earlier and earlier.app_stores.can_serve(settings):
            self.app_stores: AppStores = earlier.app_stores
        else:
            self.app_stores = AppStores(settings, family)
        stores_of_totals = {}
        for total in totals:
            name = variants.free_name(TOTAL, [group[0].name for group in self.budgets])
            budget = replace(total.budget, name=name)
            self.budgets.append((budget,))
            stores_of_totals[budget] = total.store
        self.store = self.app_stores.store_for(settings, stores_of_totals)
        self.update_prices()

    def update_prices(self) -> None:
        if self.settings.update_prices:
            price_updates.keep_fresh(self.prices)


_current: Runtime | None = None
_family: Family | None = None


def current() -> Runtime:
    """Return the runtime. Without `instrument()` its settings are the environment's, and a malformed one is logged."""
    global _current
    if runtime := _current:
        return runtime
    settings, problems = load()
    if settings.budget_problems:
        problems.append("every model call is refused until these settings are mended, as a limit might not hold.")
    runtime = Runtime(replace(settings, warnings=(*problems, *settings.warnings)))
    with LOCK:
        runtime = _current = _current or runtime
    return runtime


def existing() -> Runtime | None:
    return _current


def configure(settings: Settings, tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None) -> None:
    """Put new settings in force, for work that begins from now on."""
    global _current
    _current = Runtime(settings, tracer_provider, meter_provider, earlier=_current)


def reset() -> None:
    """Forget the settings, and what was spent of budgets that end with this process."""
    global _current, _family
    _current = None
    if _family and _family.founder == os.getpid():
        _family.folder.leave()
        _family = None


def family() -> Family:
    global _family
    with LOCK:
        _family = _family or Family.find()
        return _family


def share_budgets() -> None:
    """Share the budgets that have no window, as this process is about to start another."""
    with contained("share budgets with a child process"):
        if _family:
            _family.is_alone = False
        if _current:
            _current.app_stores.share()


def leave_folders() -> None:
    """Leave the folders in which this process has counted with others. The last process to leave removes them."""
    if _family:
        _family.folder.leave()
    for total in totals:
        total.folder.leave()


def _on_provider(provider: TracerProvider) -> SpanSink | None:
    """Run the hooks, and return the sink for copies of our spans. With no provider set, ours writes the files."""
    for listener in LISTENERS:
        listener.on_tracer_provider(provider)
    return None if isinstance(provider, ProxyTracerProvider) else span_sink


def _keys_named_in(settings: Settings) -> set[str]:
    """Return the names of the app's attributes that budgets are counted by, and those of `span_attributes`."""
    keys = set(settings.span_attributes)
    for budget in settings.budgets:
        keys.update(budget.when or (), [budget.per])
    return {own_name(key) for key in keys - {*SCOPES_WITHOUT_KEY, "conversation"}}
