"""The table of budget counters that a process holds, with its bounds."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from .._core.budget import Budget
from .._support import LOCK, drop, warn_once
from .records import CounterId, span_of
from .rules import BudgetCounter, in_force

MAX_KEYS = 50_000
OVERFLOW = "(overflow)"


class _Window:
    """One budget's counters in one window, least recently used first."""

    def __init__(self, start: int, expires: float) -> None:
        self.start, self.expires = start, expires
        self.counters: OrderedDict[str | None, BudgetCounter] = OrderedDict()


class Counters:
    """Makes counters as they are needed, and forgets those of past windows and keys that have long been idle.

    `are_copies` says that a shared store has them too, so that forgetting one loses nothing.
    """

    def __init__(self, new_counter: Callable[[CounterId], BudgetCounter], *, are_copies: bool) -> None:
        self._new_counter, self._are_copies, self._sweep_at = new_counter, are_copies, 16
        self._windows: dict[tuple[str, str, str | None], _Window] = {}

    def get(self, budget: Budget, key: str | None, now: float) -> BudgetCounter:
        with LOCK:
            window = self._window(budget, now)
            counters = window.counters
            while counters and (oldest := next(iter(counters.values()))).expires <= now:
                del counters[oldest.key]
            if key not in counters and len(counters) >= MAX_KEYS:
                key = self._make_room(budget, counters, key)
            if key not in counters:
                id_ = CounterId(str(budget.name), budget.per, budget.window, window.start, key)
                counters[key] = self._new_counter(id_)
            counters.move_to_end(key)
            counter = counters[key]
            counter.expires = window.expires
            if counter.overrides:
                counter.overrides = in_force(counter.overrides, now)
            return counter

    def find(self, id_: CounterId, now: float) -> BudgetCounter | None:
        window = self._windows.get((id_.name, id_.per, id_.window))
        counter = window.counters.get(id_.key) if window else None
        return counter if counter and counter.expires > now else None

    def items(self) -> Iterator[tuple[CounterId, BudgetCounter]]:
        for identity, window in self._windows.items():
            for key, counter in window.counters.items():
                yield CounterId(*identity, window.start, key), counter

    def _window(self, budget: Budget, now: float) -> _Window:
        start, expires = span_of(budget.per, budget.window, now)
        identity = (str(budget.name), budget.per, budget.window)
        window = self._windows.get(identity)
        if window is None or window.start < start:  # A clock that steps back does not reopen a window.
            if len(self._windows) >= self._sweep_at:
                self._windows = {name: kept for name, kept in self._windows.items() if kept.expires > now}
                self._sweep_at = max(16, 2 * len(self._windows))
            window = self._windows[identity] = _Window(start, expires)
        window.expires = max(window.expires, expires)
        return window

    def _make_room(
        self, budget: Budget, counters: OrderedDict[str | None, BudgetCounter], key: str | None
    ) -> str | None:
        drop("budget_keys")
        # Traces and conversations come without end, and no window clears them: one bucket would soon refuse them all.
        if self._are_copies or (budget.per in ("trace", "conversation") and not budget.window):
            counters.popitem(last=False)
            return key
        message = "budget %r has over %d keys; new ones share one bucket. A shared store has no such bound."
        warn_once(("keys", budget.name), message, budget.name, MAX_KEYS)
        return OVERFLOW
