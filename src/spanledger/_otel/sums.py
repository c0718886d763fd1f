"""Keeps the sums of the counters that every call adds to. We add them up ourselves, because the SDK's `add` is slow."""

from collections.abc import Callable, Iterable

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from .._support import count_dropped
from .._support.identity import IdentityMap
from .internals import NO_SPAN

MAX_SERIES = 2000
_OVERFLOW_SERIES = (("otel.metric.overflow", True),)  # The SDK gives this label to the series past its own limit.

Series = tuple[tuple[str, str | bool], ...]
"""The labels of one series, as pairs of a name and a value."""

Callback = Callable[[CallbackOptions], Iterable[Observation]]


class Sums:
    """The running sums of one observable counter, as whole numbers.

    The sums are kept for each provider, because a provider uses only the first callback that it is given for a counter.
    """

    def __init__(self, parts_in_a_unit: int | None = None) -> None:
        """Start with no sums. If amounts come in a smaller unit, `parts_in_a_unit` of them make the counter's unit."""
        self._parts_in_a_unit = parts_in_a_unit
        self._by_provider: IdentityMap[MeterProvider, dict[Series, int]] = IdentityMap()

    def add(self, provider: MeterProvider, series: Series, amount: int) -> None:
        """Add `amount` to one series. Only one thread at a time may call this."""
        sums = self._by_provider.get(provider)
        if sums is None:
            sums = {}
            self._by_provider.set(provider, sums)

        if series not in sums and len(sums) >= MAX_SERIES:
            count_dropped("metric_series")
            series = _OVERFLOW_SERIES
        sums[series] = sums.get(series, 0) + amount

    def callback(self, provider: Callable[[], MeterProvider]) -> Callback:
        """Return the counter's callback, which reports the sums of whichever provider `provider()` then returns."""

        def observe(options: CallbackOptions) -> Iterable[Observation]:
            sums = self._by_provider.get(provider()) or {}
            for series, amount in sums.copy().items():
                value: float = amount
                if self._parts_in_a_unit:
                    value = amount / self._parts_in_a_unit
                yield Observation(value, dict(series), NO_SPAN)

        return observe

    def clear(self) -> None:
        self._by_provider.clear()
