"""What belongs to the whole process: the settings and services in force, and the tables that modules share."""

import os
from collections import OrderedDict, deque
from dataclasses import replace
from typing import Any, NamedTuple

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import ProxyTracerProvider, TracerProvider

from .._alerts import dispatch
from .._budgets import utilization
from .._budgets.routing_store import TOTAL, RunBudget
from .._budgets.shared.folders import SharedFolder
from .._budgets.store import Store
from .._config.family import Family
from .._config.loading import load
from .._config.settings import Settings
from .._core import price_updates, variants
from .._core.budget import SCOPES_WITHOUT_KEY, Budget
from .._core.history import PriceTrials, PromptCounts, ReplyLengths
from .._core.ledger import Entry
from .._core.prices import Prices
from .._otel.attributes import own_name
from .._otel.backends import Backends
from .._otel.content import ON_SPANS
from .._otel.metrics import Metrics, utilization_sources
from .._otel.span_copies import SpanSink
from .._otel.spans import Spans
from .._support import LOCK, contained, count_dropped, warn_once
from .listeners import LISTENERS
from .node import Node
from .stores import AppStores

MAX_OPEN_SPANS = 65536
MAX_RECENT_CALLS = 512

MALFORMED = Budget(name="malformed-settings", model_calls=0, action="stop")
"""A budget that stands in for those that could not be read, and refuses every model call."""


class Total(NamedTuple):
    """The budget of a `spanledger run --total`, which holds whatever settings the app chooses."""

    budget: RunBudget
    store: Store
    folder: SharedFolder
    is_in_redis: bool = False  # whether it holds on other machines too


open_operations: dict[Any, None] = {}
"""The open operations, oldest first. Whoever removes one ends it, so it ends once."""

open_spans: OrderedDict[int, Node] = OrderedDict()
"""The open nodes by span id, for work that is given only a span as its parent. Each use is atomic, with no lock."""

recent_calls: deque[tuple[int, str | None, Entry]] = deque(maxlen=MAX_RECENT_CALLS)
"""The end time, requested model and entry of the latest calls, by which we know another instrumentor's duplicate."""

has_traced = False
"""Whether this process has begun an operation. If it has not, it has nothing to send when it exits."""

traced_libraries: set[str] = set()
"""The libraries whose instrumentors are on."""

span_sink: SpanSink | None = None
"""Under `spanledger run`, the files to which the spans of the app's own tracer provider are copied."""

totals: list[Total] = []
"""One total for each `spanledger run --total` that this process is in."""


def register_span(node: Node) -> int:
    """Add a node to `open_spans`, and return its span's id, which is 0 for a span that has none."""
    span_id = node.span.get_span_context().span_id
    if span_id:
        open_spans.setdefault(span_id, node)
        if len(open_spans) > MAX_OPEN_SPANS:
            count_dropped("open_spans")
            open_spans.popitem(last=False)
    return span_id


class Runtime:
    """The settings, and the services built from them. `instrument()` replaces it as a whole.

    An operation keeps the runtime that its root began under, so new settings never change a turn that is running.
    """

    def __init__(
        self,
        settings: Settings,
        tracers: TracerProvider | None = None,
        meters: MeterProvider | None = None,
        earlier: "Runtime | None" = None,
    ) -> None:
        """Build the services. What an `earlier` runtime has learnt and spent is kept, as are providers not given."""
        self.settings = settings
        for warning in settings.warnings:
            warn_once(warning, "%s", warning)
        self.captures = settings.content != "no_content"
        self.captures_on_spans = settings.content in ON_SPANS
        self.named_keys = _keys_named_in(settings)

        self._tracers: TracerProvider | None = tracers
        self._meters: MeterProvider | None = meters
        self.tools_cost: bool = bool(settings.tool_costs)  # whether tools are put to the limits on cost
        self.reply_lengths: ReplyLengths = ReplyLengths()
        if earlier is not None:
            self._carry_over(earlier)

        self.prices = Prices(settings.prices)
        self.price_trials = PriceTrials()
        self.prompt_counts = PromptCounts()
        self.spans = Spans(self._tracers, _on_provider)
        self.backends = Backends(settings.backend, lambda: self.spans.provider)
        self.metrics = Metrics(self._meters)
        self.receivers = dispatch.Receivers(settings, family)

        self.budgets = variants.grouped(settings.budgets)
        if settings.budget_problems:
            self.budgets.insert(0, (MALFORMED,))
        stores_of_totals = self._add_totals()
        self.found_budgets: dict[str, variants.Variants] = {}  # by name, for `account()`, which may search the store

        if earlier is not None and earlier.app_stores.can_serve(settings):
            self.app_stores: AppStores = earlier.app_stores
        else:
            self.app_stores = AppStores(settings, family)
        self.store = self.app_stores.store_for(settings, stores_of_totals)
        self.update_prices()

    def update_prices(self) -> None:
        """Start keeping the price list fresh, if the settings ask for that."""
        if self.settings.update_prices:
            price_updates.keep_fresh(self.prices)

    def note_tools_cost(self) -> None:
        """Record that the app charges costs of its own, so that a spent limit on cost refuses tools from now on."""
        self.tools_cost = True

    def _carry_over(self, earlier: "Runtime") -> None:
        if self._tracers is None:
            self._tracers = earlier._tracers
        if self._meters is None:
            self._meters = earlier._meters
        self.tools_cost |= earlier.tools_cost
        self.reply_lengths = earlier.reply_lengths

    def _add_totals(self) -> dict[RunBudget, Store]:
        """Add the budget of each `--total` under a name that no other budget has, and return their stores."""
        stores = {}
        for total in totals:
            taken_names = [group[0].name for group in self.budgets]
            budget = replace(total.budget, name=variants.free_name(TOTAL, taken_names))
            self.budgets.append((budget,))
            stores[budget] = total.store
        return stores


_current: Runtime | None = None
_family: Family | None = None


def current() -> Runtime:
    """Return the runtime. Without `instrument()` its settings are the environment's, and a malformed one is logged."""
    global _current
    runtime = _current
    if runtime is not None:
        return runtime

    settings, problems = load()
    if settings.budget_problems:
        problems.append("every model call is refused until these settings are mended, as a limit might not hold.")
    runtime = Runtime(replace(settings, warnings=(*problems, *settings.warnings)))
    with LOCK:
        if _current is None:  # Another thread may have made one meanwhile.
            _current = runtime
        return _current


def existing() -> Runtime | None:
    """Return the runtime if there is one, without making it."""
    return _current


def configure(settings: Settings, tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None) -> None:
    """Put new settings in force, for work that begins from now on."""
    global _current
    _current = Runtime(settings, tracer_provider, meter_provider, earlier=_current)


def reset() -> None:
    """Forget the settings, and what was spent of the budgets that end with this process."""
    global _current, _family
    _current = None
    if _family and _family.founder == os.getpid():
        _family.folder.leave()
        _family = None


def family() -> Family:
    """Return this process's family: the processes with which it shares the budgets that have no window."""
    global _family
    with LOCK:
        if _family is None:
            _family = Family.find()
        return _family


def share_budgets() -> None:
    """Share the budgets that have no window and the receivers of alerts, as this process is about to start another."""
    with contained("share budgets with a child process"):
        if _family:
            _family.is_alone = False
        if _current:
            _current.app_stores.share()
            _current.receivers.serve_children()


def leave_folders() -> None:
    """Leave the folders in which this process has counted with others. The last process to leave removes them.

    Every kind of exit comes here last. So this first sends the last alerts, which children leave in those folders too.
    """
    dispatch.close()
    if _family:
        _family.folder.leave()
    for total in totals:
        total.folder.leave()


def _budget_utilization() -> dict[tuple[str, str], float]:
    """Return how full each budget is in the store that is in force, for the metrics."""
    if _current is None:
        return {}
    return utilization.of_fullest_keys(_current.store)


utilization_sources.append(_budget_utilization)


def _on_provider(provider: TracerProvider) -> SpanSink | None:
    """Tell the listeners of a provider that we are about to use, and return the sink for copies of our spans."""
    for listener in LISTENERS:
        listener.on_tracer_provider(provider)
    if isinstance(provider, ProxyTracerProvider):  # The app has set none, so the launcher's own writes the files.
        return None
    return span_sink


def _keys_named_in(settings: Settings) -> set[str]:
    """Return the names of the app's attributes that budgets are counted by, and those of `span_attributes`."""
    keys = set(settings.span_attributes)
    for budget in settings.budgets:
        keys.add(budget.per)
        keys.update(budget.when or ())
    keys -= {*SCOPES_WITHOUT_KEY, "conversation"}
    return {own_name(key) for key in keys}
