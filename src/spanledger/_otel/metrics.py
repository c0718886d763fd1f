"""Records our metrics. Every label has a bounded number of values, and no label holds a budget's key."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

from opentelemetry import metrics
from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Meter, MeterProvider, Observation

from .._core.facts import EMBEDDINGS, PICO
from .._core.ledger import Entry
from .._core.outcome import Ending
from .._core.report import BudgetUse
from .._support import LOCK, faults
from .._support.text import encodable
from . import names
from .backlog import BACKLOG
from .internals import NO_SPAN, forget_sums, is_api_meter_provider, is_sdk_meter_provider
from .sums import Callback, Series, Sums

MAX_LABEL_VALUES = 200
_MAX_LABEL_LENGTH = 200
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_RECORDING = faults.contained("record a metric")

_COST_SUMS = Sums(parts_in_a_unit=PICO)
_CACHED_TOKEN_SUMS = Sums()

_Labels = dict[str, str]

utilization_sources: list[Callable[[], Mapping[tuple[str, str], float]]] = []
"""Functions that give the used share of each limit, by the budget's name and the dimension.

They belong to no `Metrics`, because the SDK keeps only the first callback that an instrument is given.
"""


class _CallLabels(NamedTuple):
    """The labels for calls to one model, in each form that an instrument needs. They are cached, so never changed."""

    call: _Labels
    input_tokens: _Labels
    output_tokens: _Labels
    series: Series  # the labels of `call`, as a key for `Sums`


class Metrics:
    """Our metric instruments. They record under `LOCK`, so that a fork never copies an SDK lock while we hold it.

    Calls go through the backlog, which also records them at the start of a collection.
    """

    def __init__(self, provider: MeterProvider | None) -> None:
        """Create the instruments on `provider`, or on the global provider if that is None."""
        self._given_provider = provider
        self._label_values: defaultdict[str, set[str]] = defaultdict(set)
        self._call_labels = lru_cache(MAX_LABEL_VALUES)(self._make_call_labels)

        meter = metrics.get_meter(names.SCOPE, meter_provider=provider)
        self._tokens = meter.create_histogram(
            names.TOKEN_USAGE_METRIC, "{token}", "Tokens used", explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS
        )
        self._duration = meter.create_histogram(
            names.DURATION_METRIC, "s", "Duration of model calls", explicit_bucket_boundaries_advisory=_SECOND_BUCKETS
        )
        self._observe_sums(meter)
        self._inexact_calls = meter.create_counter(
            names.INEXACT_CALLS_METRIC, "{call}", "Estimated, unpriced or unmetered calls"
        )
        self._turns = meter.create_counter(names.TURNS_METRIC, "{turn}", "Turns that ended")
        self._alerts = meter.create_counter(names.BUDGET_EVENTS_METRIC, "{event}", "Budget warnings and exhaustions")
        self._refusals = meter.create_counter(names.REFUSALS_METRIC, "{call}", "Calls and tools that were refused")
        self._missing_keys = meter.create_counter(
            names.MISSING_KEYS_METRIC, "{call}", "Work that lacked a budget's key"
        )
        meter.create_observable_gauge(
            names.BUDGET_UTILIZATION_METRIC, [self._observe_utilization], "1", "Share of a limit that is used"
        )
        _observe_faults_and_drops(meter)

    @property
    def provider(self) -> MeterProvider:
        """The provider that we were given, or else the global provider."""
        if self._given_provider is None:
            return metrics.get_meter_provider()
        return self._given_provider

    def call(self, entry: Entry, requested: str | None, seconds: float | None, error_type: str | None) -> None:
        """Record the tokens, cost and duration of a finished model call or charge.

        `requested` is the model that the request named. `seconds` is None for a charge, and for a call whose own
        instrumentor records the histograms.
        """
        with _RECORDING:
            provider = self.provider
            if self._given_provider is None and is_api_meter_provider(provider):
                return  # The app has set no provider, so the figures would go nowhere.
            recording = partial(self._record_call, entry, requested, seconds, error_type)
            BACKLOG.add(recording, may_wait=is_sdk_meter_provider(provider))

    def turn(self, ending: Ending) -> None:
        """Count a turn that has ended."""
        with _RECORDING, LOCK:
            labels: _Labels = {names.OUTCOME: ending.outcome}
            self._add_label(labels, names.FAILURE_REASON, ending.reason)
            self._turns.add(1, labels, NO_SPAN)

    def alert(self, state: str, use: BudgetUse) -> None:
        """Count a budget's warning or exhaustion."""
        with _RECORDING, LOCK:
            labels = {names.BUDGET_STATE: state, names.BUDGET_DIMENSION: use.dimension}
            self._add_label(labels, names.BUDGET_NAME, use.name)
            self._add_label(labels, names.BUDGET_MAX, f"{use.max:.15g}")
            self._alerts.add(1, labels, NO_SPAN)

    def refusal(self, budget: str, cause: str) -> None:
        """Count a call or a tool that a budget refused."""
        with _RECORDING, LOCK:
            labels = {names.BUDGET_CAUSE: cause}
            self._add_label(labels, names.BUDGET_NAME, budget)
            self._refusals.add(1, labels, NO_SPAN)

    def missing_key(self, budget: str | None) -> None:
        """Count work that lacked the key that a budget is counted per."""
        with _RECORDING, LOCK:
            labels: _Labels = {}
            self._add_label(labels, names.BUDGET_NAME, budget)
            self._missing_keys.add(1, labels, NO_SPAN)

    def after_fork(self) -> None:
        """Start from zero in a forked child, so that it does not export its parent's figures again."""
        BACKLOG.clear()
        _COST_SUMS.clear()
        _CACHED_TOKEN_SUMS.clear()
        forget_sums(self.provider, names.SCOPE)

    def _record_call(
        self, entry: Entry, requested: str | None, seconds: float | None, error_type: str | None, context: Context
    ) -> None:
        """Do the work of `call`, when the backlog comes to it."""
        labels = None
        for model, usage, cost, exact in entry.charges:
            labels = self._call_labels(entry.operation, entry.provider, requested, model)

            if entry.source in ("estimated", "unmetered"):
                self._inexact_calls.add(1, {**labels.call, names.INEXACT: entry.source}, NO_SPAN)
            elif seconds is not None:
                self._tokens.record(usage.input, labels.input_tokens, context)
                if entry.operation != EMBEDDINGS:
                    self._tokens.record(usage.output, labels.output_tokens, context)
                if usage.cache_read:
                    _CACHED_TOKEN_SUMS.add(self.provider, labels.series, usage.cache_read)

            if (cost is None or not exact) and entry.source != "unmetered":
                self._inexact_calls.add(1, {**labels.call, names.INEXACT: "unpriced"}, NO_SPAN)
            if cost is not None:
                _COST_SUMS.add(self.provider, labels.series, cost)

        if seconds is None:
            return

        # The duration has the labels of the last model that billed, or no response model if none did.
        if labels is None:
            labels = self._call_labels(entry.operation, entry.provider, requested, None)
        duration_labels = labels.call
        if error_type:
            duration_labels = dict(duration_labels)
            self._add_label(duration_labels, names.ERROR_TYPE, error_type)
        self._duration.record(seconds, duration_labels, context)

    def _observe_sums(self, meter: Meter) -> None:
        """Create the counters whose sums we keep ourselves."""
        cached = _CACHED_TOKEN_SUMS.callback(lambda: self.provider)
        # The SDK runs callbacks in the order in which it got them, and reads the other instruments after the last.
        callbacks = [BACKLOG.before_collection, cached]
        meter.create_observable_counter(
            names.CACHED_TOKENS_METRIC, callbacks, "{token}", "Input tokens read from a cache"
        )
        cost = _COST_SUMS.callback(lambda: self.provider)
        meter.create_observable_counter(names.COST_METRIC, [cost], "{USD}", "Cost of model calls, estimates included")

    def _observe_utilization(self, options: CallbackOptions) -> Iterable[Observation]:
        observations = []
        with _RECORDING:
            for source in utilization_sources:
                for (budget, dimension), share in source().items():
                    labels = {names.BUDGET_DIMENSION: dimension}
                    self._add_label(labels, names.BUDGET_NAME, budget)
                    observations.append(Observation(share, labels, NO_SPAN))
        return observations

    def _make_call_labels(
        self, operation: str, provider: str | None, requested: str | None, model: str | None
    ) -> _CallLabels:
        labels = {names.OPERATION: operation}
        self._add_label(labels, names.PROVIDER, provider)
        self._add_label(labels, names.REQUEST_MODEL, requested)
        self._add_label(labels, names.RESPONSE_MODEL, model)
        return _CallLabels(
            call=labels,
            input_tokens={**labels, names.TOKEN_TYPE: "input"},
            output_tokens={**labels, names.TOKEN_TYPE: "output"},
            series=tuple(labels.items()),
        )

    def _add_label(self, labels: _Labels, name: str, value: str | None) -> None:
        """Add a label unless `value` is None. Once the label has `MAX_LABEL_VALUES` values, a new one is `(other)`."""
        if value is None:
            return

        known_values = self._label_values[name]
        if value not in known_values:
            value = encodable(value[:_MAX_LABEL_LENGTH])
            if value in known_values or len(known_values) < MAX_LABEL_VALUES:
                known_values.add(value)
            else:
                faults.count_dropped("label_values")
                value = "(other)"
        labels[name] = value


def _observe_faults_and_drops(meter: Meter) -> None:
    """Create the counters of our own faults, and of the detail that we dropped at a bound."""
    faulted = _callback_for(faults.faults, names.STEP)
    meter.create_observable_counter(names.FAULTS_METRIC, [faulted], "{fault}", "Faults in spanledger itself")
    dropped = _callback_for(faults.dropped, names.TABLE)
    meter.create_observable_counter(names.DROPPED_METRIC, [dropped], "{item}", "Detail dropped at a bound")


def _callback_for(counts: Counter[str], label: str) -> Callback:
    """Return a callback that reports each of `counts` as a series, with its key as the value of `label`."""

    def observe(options: CallbackOptions) -> Iterable[Observation]:
        return [Observation(count, {label: key}, NO_SPAN) for key, count in counts.copy().items()]

    return observe
