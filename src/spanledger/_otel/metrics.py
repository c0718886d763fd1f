"""The metrics. Every label has a bounded number of values, and none holds a budget's key."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from .._core.facts import EMBEDDINGS, PICO
from .._core.ledger import Entry
from .._core.outcome import Ending
from .._core.report import BudgetUse
from .._support import LOCK, faults
from .._support.text import encodable
from . import names
from .internals import NO_SPAN, forget_sums
from .sums import Series, Sums

MAX_LABEL_VALUES = 200
_MAX_LABEL_LENGTH = 200
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_RECORDING = faults.contained("record a metric")

_COST, _CACHED = Sums(PICO), Sums()

_Labels = dict[str, str]


class Metrics:
    """Our instruments. They record under the lock, so that a fork never copies an SDK lock that we hold."""

    def __init__(self, provider: MeterProvider | None) -> None:
        self._given = provider
        self._values: defaultdict[str, set[str]] = defaultdict(set)
        self._labels = lru_cache(MAX_LABEL_VALUES)(self._find_labels)
        meter = metrics.get_meter(names.SCOPE, meter_provider=provider)
        self._tokens = meter.create_histogram(
            names.TOKEN_USAGE_METRIC, "{token}", "Tokens used", explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS
        )
        self._duration = meter.create_histogram(
            names.DURATION_METRIC, "s", "Duration of model calls", explicit_bucket_boundaries_advisory=_SECOND_BUCKETS
        )
        cached, cost = [_CACHED.callback(lambda: self.provider)], [_COST.callback(lambda: self.provider)]
        meter.create_observable_counter(names.CACHED_TOKENS_METRIC, cached, "{token}", "Input tokens read from a cache")
        meter.create_observable_counter(names.COST_METRIC, cost, "{USD}", "Cost of model calls, estimates included")
        self._inexact = meter.create_counter(
            names.INEXACT_CALLS_METRIC, "{call}", "Estimated, unpriced or unmetered calls"
        )
        self._turns = meter.create_counter(names.TURNS_METRIC, "{turn}", "Turns that ended")
        self._alerts = meter.create_counter(names.BUDGET_EVENTS_METRIC, "{event}", "Budget warnings and exhaustions")
        self._refusals = meter.create_counter(names.REFUSALS_METRIC, "{call}", "Calls and tools that were refused")
        self._unkeyed = meter.create_counter(names.MISSING_KEYS_METRIC, "{call}", "Work that lacked a budget's key")
        faulted, dropped = [_counts(faults.faults, names.STEP)], [_counts(faults.dropped, names.TABLE)]
        meter.create_observable_counter(names.FAULTS_METRIC, faulted, "{fault}", "Faults in spanledger itself")
        meter.create_observable_counter(names.DROPPED_METRIC, dropped, "{item}", "Detail dropped at a bound")

    @property
    def provider(self) -> MeterProvider:
        return metrics.get_meter_provider() if self._given is None else self._given

    def call(self, entry: Entry, requested: str | None, seconds: float | None, error_type: str | None) -> None:
        """`seconds` is `None` for a charge, and for a call whose own instrumentor records the histograms."""
        with _RECORDING, LOCK:
            labels = None
            for model, usage, cost, exact in entry.charges:
                labels, of_input, of_output, series = self._labels(entry.operation, entry.provider, requested, model)
                if entry.source in ("estimated", "unmetered"):
                    self._inexact.add(1, {**labels, names.INEXACT: entry.source}, NO_SPAN)
                elif seconds is not None:
                    self._tokens.record(usage.input, of_input)
                    if entry.operation != EMBEDDINGS:
                        self._tokens.record(usage.output, of_output)
                    if usage.cache_read:
                        _CACHED.add(self.provider, series, usage.cache_read)
                if (cost is None or not exact) and entry.source != "unmetered":
                    self._inexact.add(1, {**labels, names.INEXACT: "unpriced"}, NO_SPAN)
                if cost is not None:
                    _COST.add(self.provider, series, cost)
            if seconds is not None:
                labels = labels or self._labels(entry.operation, entry.provider, requested, None)[0]
                if error_type:
                    self._label(labels := dict(labels), names.ERROR_TYPE, error_type)
                self._duration.record(seconds, labels)

    def turn(self, ending: Ending) -> None:
        with _RECORDING, LOCK:
            labels: _Labels = {names.OUTCOME: ending.outcome}
            self._label(labels, names.FAILURE_REASON, ending.reason)
            self._turns.add(1, labels, NO_SPAN)

    def alert(self, state: str, use: BudgetUse) -> None:
        with _RECORDING, LOCK:
            labels = {names.BUDGET_STATE: state, names.BUDGET_DIMENSION: use.dimension}
            self._label(labels, names.BUDGET_NAME, use.name)
            self._label(labels, names.BUDGET_MAX, f"{use.max:.15g}")
            self._alerts.add(1, labels, NO_SPAN)

    def refusal(self, budget: str, cause: str) -> None:
        with _RECORDING, LOCK:
            labels = {names.BUDGET_CAUSE: cause}
            self._label(labels, names.BUDGET_NAME, budget)
            self._refusals.add(1, labels, NO_SPAN)

    def missing_key(self, budget: str | None) -> None:
        with _RECORDING, LOCK:
            labels: _Labels = {}
            self._label(labels, names.BUDGET_NAME, budget)
            self._unkeyed.add(1, labels, NO_SPAN)

    def after_fork(self) -> None:
        _COST.clear()
        _CACHED.clear()
        forget_sums(self.provider, names.SCOPE)

    def _find_labels(
        self, operation: str, provider: str | None, requested: str | None, model: str | None
    ) -> tuple[_Labels, _Labels, _Labels, Series]:
        """Those of a call, of its input and of its output, and the first again as a key."""
        labels = {names.OPERATION: operation}
        self._label(labels, names.PROVIDER, provider)
        self._label(labels, names.REQUEST_MODEL, requested)
        self._label(labels, names.RESPONSE_MODEL, model)
        of_input, of_output = {**labels, names.TOKEN_TYPE: "input"}, {**labels, names.TOKEN_TYPE: "output"}
        return labels, of_input, of_output, tuple(labels.items())

    def _label(self, labels: _Labels, name: str, value: str | None) -> None:
        if value is None:
            return
        if value not in (seen := self._values[name]):
            value = encodable(value[:_MAX_LABEL_LENGTH])
            if value in seen or len(seen) < MAX_LABEL_VALUES:
                seen.add(value)
            else:
                faults.drop("label_values")
                value = "(other)"
        labels[name] = value


def _counts(counts: Counter[str], label: str) -> Callable[[CallbackOptions], Iterable[Observation]]:
    return lambda options: [Observation(count, {label: value}, NO_SPAN) for value, count in counts.copy().items()]
