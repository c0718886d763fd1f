"""The table of budget counters that a process holds, with its bounds."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator

from .._core.budget import Budget
from .._support import LOCK, drop, warn_once
from . import uptime
from .records import CounterId, lifetime_of, span_of
from .rules import BudgetCounter, in_force

MAX_KEYS = 50_000
OVERFLOW = "(overflow)"
STEP_BACK_S = 30  # A clock that steps back by no more than this does not reopen a window.

_Identity = tuple[str, str, str | None]


class _Window:
    """One budget's counters in one window, least recently used first."""

    def __init__(self, identity: _Identity, now: float) -> None:
        _, per, window = identity
        self.start, end = span_of(per, window, now)
        self.expires = end if window else math.inf
        self.lifetime_s = lifetime_of(per, window, self.start)
        self.kept_until = 0.0  # by the uptime
        self.latest = now  # the latest date at which it was used
        self.counters: OrderedDict[str | None, BudgetCounter] = OrderedDict()
        self.left: dict[int, _Window] = {}  # by start: those that a clock which is put right may come back to

    def covers(self, now: float) -> bool:
        return self.start - STEP_BACK_S <= now < self.expires


class Counters:
    """Makes counters as they are needed, and forgets those of past windows and keys that have long been idle.

    The date only picks the window. What is forgotten goes by the uptime, so a wrong date loses nothing.
    `are_copies` says that a shared store has them too, so that forgetting one loses nothing.
    """

    def __init__(self, new_counter: Callable[[CounterId], BudgetCounter], *, are_copies: bool) -> None:
        self._new_counter = new_counter
        self._are_copies = are_copies
        self._sweep_at = 16
        self._uptime = 0.0
        self._uptime_date = -math.inf  # when the uptime was read
        self._windows: dict[_Identity, _Window] = {}

    def get(self, budget: Budget, key: str | None, now: float) -> BudgetCounter:
        identity = (str(budget.name), budget.per, budget.window)
        with LOCK:
            if not 0 <= now - self._uptime_date < 1:  # Reading the uptime is a system call.
                self._uptime = uptime.seconds()
                self._uptime_date = now
            seconds = self._uptime
            window = self._windows.get(identity)
            if window is None or not window.covers(now):
                window = self._change_window(identity, now, seconds)
            if now >= window.latest:
                window.latest = now
            elif now < window.latest - STEP_BACK_S:
                self._renew_overrides(identity, window)
                window.latest = now
            counters = window.counters
            while counters and not budget.window and (oldest := next(iter(counters.values()))).kept_until <= seconds:
                del counters[oldest.key]
            if key not in counters and len(counters) >= MAX_KEYS:
                key = self._make_room(budget, counters, key)
            if key not in counters:
                counters[key] = self._new_counter(CounterId(*identity, window.start, key))
            counters.move_to_end(key)
            counter = counters[key]
            counter.expires = window.expires
            counter.kept_until = window.kept_until = seconds + window.lifetime_s
            if counter.overrides:
                counter.overrides = in_force(counter.overrides, now)
            return counter

    def find(self, id_: CounterId, now: float) -> BudgetCounter | None:
        window = self._windows.get((id_.name, id_.per, id_.window))
        if window and not window.covers(now):
            window = window.left.get(id_.start)
        counter = window.counters.get(id_.key) if window else None
        return counter if counter and (id_.window or counter.kept_until > uptime.seconds()) else None

    def items(self) -> Iterator[tuple[CounterId, BudgetCounter]]:
        seconds = uptime.seconds()
        for identity, current in self._windows.items():
            for window in (*current.left.values(), current):
                for key, counter in window.counters.items():
                    id_ = CounterId(*identity, window.start, key)
                    if id_.window or counter.kept_until > seconds:
                        yield id_, counter

    def _change_window(self, identity: _Identity, now: float, seconds: float) -> _Window:
        known: dict[int, _Window] = {}
        last = self._windows.get(identity)
        if last:
            known = {each.start: each for each in (*last.left.values(), last) if each.kept_until > seconds}
            last.left = {}
        window = _Window(identity, now)
        if window.start in known:
            window = known.pop(window.start)
            self._renew_overrides(identity, window)
        window.left = known
        if len(self._windows) >= self._sweep_at:
            self._windows = {name: kept for name, kept in self._windows.items() if kept.kept_until > seconds}
            self._sweep_at = max(16, 2 * len(self._windows))
        self._windows[identity] = window
        return window

    def _renew_overrides(self, identity: _Identity, window: _Window) -> None:
        """Bring back overrides that ended only by a wrong date. A copy gets its own with the store's next answer."""
        if not self._are_copies:
            for key, counter in window.counters.items():
                counter.overrides = self._new_counter(CounterId(*identity, window.start, key)).overrides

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
