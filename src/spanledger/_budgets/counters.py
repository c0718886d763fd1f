"""The table of budget counters that a process holds, and the rules that keep it bounded."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator

from .._core.budget import Budget, calendar_of
from .._core.windows import UTC_CALENDAR, Calendar
from .._support import LOCK, count_dropped, warn_once
from . import uptime
from .records import CounterId
from .rules import BudgetCounter, in_force

MAX_KEYS = 50_000
"""How many keys one budget may have in one window."""
OVERFLOW = "(overflow)"
"""The key that further keys share, where no counter can be evicted for them."""
STEP_BACK_S = 30
"""A clock that steps back by no more than this does not reopen a window."""

_MIN_SIZE_TO_SWEEP = 16

_BudgetId = tuple[str, str, str | None, Calendar]
"""A budget's name, `per`, window and calendar."""


def next_sweep_size(size: int) -> int:
    """Return the size at which to sweep a table again, given its size after a sweep."""
    return max(_MIN_SIZE_TO_SWEEP, 2 * size)


class _Window:
    """One budget's counters in one window. A budget that has no window has one of these, which never ends.

    Attributes:
        start: The Unix time at which it starts.
        expires: The Unix time at which it ends.
        lifetime_s: How long a counter is kept after its last use.
        kept_until: The uptime at which the whole window may be forgotten.
        last_used: The latest Unix time at which it was used.
        counters: Its counters by key, least recently used first.
        former: The windows that were current before this one, by their start. A clock that is put right may come back
            to one of them.
    """

    def __init__(self, budget_id: _BudgetId, now: float) -> None:
        name, per, window, calendar = budget_id
        self._id = CounterId(name, per, window, 0, None, calendar).in_window_at(now)
        self.start = self._id.start
        self.expires = self._id.end if window else math.inf
        self.lifetime_s = self._id.lifetime_s
        self.kept_until = 0.0
        self.last_used = now
        self.counters: OrderedDict[str | None, BudgetCounter] = OrderedDict()
        self.former: dict[int, _Window] = {}

    def covers(self, now: float) -> bool:
        return self.start - STEP_BACK_S <= now < self.expires

    def id_for(self, key: str | None) -> CounterId:
        """Return the id of a key's counter in this window."""
        return self._id._replace(key=key)

    def with_former(self) -> list["_Window"]:
        """Return the former windows, and then this one."""
        return [*self.former.values(), self]


class CounterTable:
    """A process's counters. It makes them as they are needed, and forgets those of past windows and long idle keys.

    The date only picks the window. What is forgotten goes by the uptime, so a wrong date loses nothing.

    Args:
        new_counter: Makes the counter for an id.
        are_copies: Whether a shared store has the counters too, so that forgetting one loses nothing.
    """

    def __init__(self, new_counter: Callable[[CounterId], BudgetCounter], *, are_copies: bool) -> None:
        self._new_counter = new_counter
        self._are_copies = are_copies
        self._windows: dict[_BudgetId, _Window] = {}  # the current window of each budget
        self._has_other_calendars = False  # whether some budget here is not on the UTC calendar
        self._sweep_size = next_sweep_size(0)
        self._uptime = 0.0
        self._uptime_read_at = -math.inf  # in Unix time

    def get(self, budget: Budget, key: str | None, now: float) -> BudgetCounter:
        """Return the counter of a budget and key at the date `now`, and make it if there is none."""
        budget_id = (str(budget.name), budget.per, budget.window, calendar_of(budget))
        with LOCK:
            # Reading the uptime is a system call, so one reading serves for a second.
            if not 0 <= now - self._uptime_read_at < 1:
                self._uptime = uptime.seconds()
                self._uptime_read_at = now
            uptime_s = self._uptime

            window = self._windows.get(budget_id)
            if window is None or not window.covers(now):
                window = self._change_window(budget_id, now, uptime_s)
            if now >= window.last_used:
                window.last_used = now
            elif now < window.last_used - STEP_BACK_S:
                self._restore_overrides(window)
                window.last_used = now

            counters = window.counters
            if not budget.window:  # No new window will clear these keys, so idle ones are forgotten here.
                while counters:
                    oldest = next(iter(counters.values()))
                    if oldest.kept_until > uptime_s:
                        break
                    del counters[oldest.key]

            if key not in counters and len(counters) >= MAX_KEYS:
                key = self._make_room(budget, window, key)
            if key not in counters:
                id_ = window.id_for(key)
                counters[key] = self._running_counter(id_, now) or self._new_counter(id_)
            counters.move_to_end(key)

            counter = counters[key]
            kept_until = uptime_s + window.lifetime_s
            counter.expires = window.expires
            counter.kept_until = kept_until
            window.kept_until = kept_until
            if counter.overrides:
                counter.overrides = in_force(counter.overrides, now)
            return counter

    def find(self, id_: CounterId, now: float) -> BudgetCounter | None:
        """Return the counter with this id, or None if the table has none. This does not count as a use of it."""
        window = self._windows.get(_budget_id_of(id_))
        if window is not None and not window.covers(now):
            window = window.former.get(id_.start)
        if window is None or id_.key not in window.counters:
            return self._running_counter(id_, now)

        counter = window.counters[id_.key]
        if _is_idle(id_, counter, uptime.seconds()):
            return None
        return counter

    def items(self) -> Iterator[tuple[CounterId, BudgetCounter]]:
        """Yield each counter with its id, including those of former windows."""
        uptime_s = uptime.seconds()
        for current in self._windows.values():
            for window in current.with_former():
                for key, counter in window.counters.items():
                    id_ = window.id_for(key)
                    if not _is_idle(id_, counter, uptime_s):
                        yield id_, counter

    def current(self, now: float) -> list[BudgetCounter]:
        """Return the counters of the windows that hold the date `now`.

        This takes no lock, because the SDK calls it under a lock of its own. Each table is copied in one step.
        """
        counters: list[BudgetCounter] = []
        for window in list(self._windows.values()):
            if window.covers(now):
                counters += window.counters.values()

        uptime_s = uptime.seconds()
        return [counter for counter in counters if counter.kept_until > uptime_s]

    def _running_counter(self, id_: CounterId, now: float) -> BudgetCounter | None:
        """Return the counter of the account's running window by another calendar, for a new one to take over, or None.

        `shared/running_windows.py` explains this, and does it for the stores whose counters are only copies here.
        """
        if self._are_copies or not (self._has_other_calendars or id_.calendar != UTC_CALENDAR):
            return None

        running = []
        for window in self._windows.values():
            if id_.key in window.counters and window.covers(now) and window.id_for(id_.key).account == id_.account:
                running.append(window.counters[id_.key])
        latest = max(running, key=lambda counter: counter.kept_until, default=None)

        own = self._windows.get(_budget_id_of(id_))
        if own and any(window.counters.get(id_.key) is latest for window in own.with_former()):
            return None
        return latest

    def _change_window(self, budget_id: _BudgetId, now: float, uptime_s: float) -> _Window:
        """Make the window around `now` the budget's current one, and return it. It may be a former window."""
        former: dict[int, _Window] = {}
        previous = self._windows.get(budget_id)
        if previous is not None:
            former = {window.start: window for window in previous.with_former() if window.kept_until > uptime_s}
            previous.former = {}

        current = _Window(budget_id, now)
        if current.start in former:
            current = former.pop(current.start)
            self._restore_overrides(current)
        current.former = former

        if len(self._windows) >= self._sweep_size:
            self._windows = {id_: window for id_, window in self._windows.items() if window.kept_until > uptime_s}
            self._sweep_size = next_sweep_size(len(self._windows))
        self._windows[budget_id] = current
        *_, calendar = budget_id
        if calendar != UTC_CALENDAR:
            self._has_other_calendars = True
        return current

    def _restore_overrides(self, window: _Window) -> None:
        """Bring back the overrides that ended only because the date was wrong."""
        if self._are_copies:  # A copy gets its overrides with the store's next answer.
            return
        for key, counter in window.counters.items():
            fresh = self._new_counter(window.id_for(key))
            counter.overrides = fresh.overrides

    def _make_room(self, budget: Budget, window: _Window, key: str | None) -> str | None:
        """Return the key to count a new key under in a full window: itself after an eviction, or else `OVERFLOW`."""
        count_dropped("budget_keys")
        # Traces and conversations come without end, and no window clears them: one bucket would soon refuse them all.
        has_endless_keys = budget.per in ("trace", "conversation") and not budget.window
        if self._are_copies or has_endless_keys:
            window.counters.popitem(last=False)
            return key

        message = "budget %r has over %d keys; new ones share one bucket. A shared store has no such bound."
        warn_once(("keys", budget.name), message, budget.name, MAX_KEYS)
        return OVERFLOW


def _budget_id_of(id_: CounterId) -> _BudgetId:
    return id_.name, id_.per, id_.window, id_.calendar


def _is_idle(id_: CounterId, counter: BudgetCounter, uptime_s: float) -> bool:
    """Return whether a counter with no window has gone unused for so long that it counts as forgotten."""
    return not id_.window and counter.kept_until <= uptime_s
