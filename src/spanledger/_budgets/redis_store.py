"""Tallies that a fleet shares through Redis. The tallies of the memory store serve as its last known figures."""

from __future__ import annotations

import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from operator import sub
from typing import Any, cast
from urllib.parse import quote

from .._core.budget import DIMENSIONS, METERED, NOTHING, Amounts, Budget
from .._support.faults import drop
from .._support.lock import LOCK
from .._support.worker import BackgroundWorker, Completion
from . import rules
from .memory_store import STORE_TIMEOUT_S, MemoryStore
from .redis_connection import RedisConnection
from .rules import BudgetCounter, Denial, ReservationLine, State

PREFIX = "spanledger:v1"
LEASE_S = 30.0
FORGET_S = 86400.0  # how long Redis keeps the line of a writer that has gone quiet; its spend stays in the total
MAX_UNSYNCED = 200_000
MAX_QUEUE_S = 60.0
_GRACE_S = 3600  # a key outlives its window, for calls in flight and clocks that differ
_BATCH = 100
_STATES: tuple[State, ...] = ("warning", "exhausted")


class _SharedCounter(BudgetCounter):
    __slots__ = ("acknowledged", "acknowledged_at", "budget", "name", "others_reserved", "others_spent", "writer")

    def __init__(self, budget: Budget, key: str | None, start: int) -> None:
        super().__init__(key)
        parts = (budget.name, budget.per, budget.window, start, key)
        self.budget = budget
        self.name = ":".join([PREFIX, *(quote(str(part or ""), safe="") for part in parts)])
        self.writer = uuid.uuid4().hex
        self.others_spent: Sequence[int] = NOTHING
        self.acknowledged, self.acknowledged_at = (
            NOTHING,
            0,
        )  # how much of `spent` Redis has confirmed, and when by its clock
        self.others_reserved: Sequence[int] = NOTHING

    @property
    def spent(self) -> list[int]:
        """By this writer alone."""
        return [*map(sub, self.used, self.others_spent)]

    def reserved(self, dimension: int) -> int:
        return self.held[dimension] + self.others_reserved[dimension] if dimension < METERED else 0


class RedisStore(MemoryStore):
    """All requests go through one thread, in order, so a call's settlement comes before the next reservation."""

    def __init__(
        self, url: str, *, refuse_in_outage: bool, lease_s: float = LEASE_S, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(clock)
        self._url, self._refuse_in_outage, self._lease_s = url, refuse_in_outage, lease_s
        self._start()

    def _start(self) -> None:
        outage_message = "stop budgets refuse calls" if self._refuse_in_outage else "budgets go on in this process"
        # The threads hold the store weakly, so that they end once `instrument()` has replaced it.
        self._connection = RedisConnection(self._url, outage_message, _weakly(self._recover))
        self._worker = BackgroundWorker(_weakly(self._catch_up), self._lease_s / 3)
        for stop in (self._connection.close, self._worker.stop):
            weakref.finalize(self, stop).atexit = False
        self._sequence = 0
        self._unsynced: dict[_SharedCounter, None] = {}  # what Redis has not heard of, or holds on a lease

    def submit(self, job: Callable[[], object]) -> Completion:
        return self._worker.submit(job)

    def reserve(self, lines: Sequence[ReservationLine], requested: Amounts) -> bool:
        if self._exchange(lines, requested):
            return not any(line.denial for line in lines)
        enforced = [line for line in lines if line.enforced]
        if self._refuse_in_outage and enforced:
            enforced[0].denial = Denial(enforced[0].budget._limits[0], "outage")
            return False
        for line in lines:
            cast(_SharedCounter, line.counter).others_reserved = NOTHING  # No word of their release could arrive.
        return super().reserve(lines, requested)

    def publish(self, lines: Sequence[ReservationLine]) -> None:
        if not self._exchange(lines, NOTHING, judge=False):
            super().publish(lines)

    def flush(self) -> None:
        if self._worker.started:
            self._worker.submit(lambda: self._catch_up(last_chance=True)).wait(STORE_TIMEOUT_S)

    def after_fork(self) -> None:
        self._tables.clear()  # The parent's spend is the parent's to report.
        self._start()

    def _new_counter(self, budget: Budget, key: str | None, start: int) -> BudgetCounter:
        return _SharedCounter(budget, key, start)

    def _exchange(self, lines: Sequence[ReservationLine], requested: Amounts, *, judge: bool = True) -> bool:
        """False if Redis is out."""
        for line in lines:
            if line.counter in self._unsynced or len(self._unsynced) < MAX_UNSYNCED:
                self._unsynced[cast(_SharedCounter, line.counter)] = None
            else:
                drop("unsynced_budget_keys")
        # A burst in a busy process queues too. Calling that an outage would lift the limits just when they matter.
        if not self._connection.down and self._worker.delay_s > (
            STORE_TIMEOUT_S if self._connection.slow else MAX_QUEUE_S
        ):
            self._connection.lose("it answers too slowly")
        return not self._connection.down and self._round_trip(lines, requested, judge=judge, alert=True)

    def _round_trip(self, lines: Sequence[ReservationLine], requested: Amounts, *, judge: bool, alert: bool) -> bool:
        self._sequence += 1
        with LOCK:
            described = [self._describe(line, judge, alert) for line in lines]
        request = {
            "sequence": self._sequence,
            "lease_ms": round(self._lease_s * 1000),
            "forget_ms": round(FORGET_S * 1000),
            "dimensions": DIMENSIONS,
            "want": requested,
            "claims": described,
        }
        names = [cast(_SharedCounter, line.counter).name for line in lines]
        replies = self._connection.ask([key for name in names for key in (name, f"{name}:held")], request)
        if replies is None:
            return False
        granted = judge and not any(denial for denial, *_ in replies)
        for line, sent, reply in zip(lines, described, replies, strict=True):
            self._absorb(line, sent["spent"], requested if granted else None, reply)
        return True

    def _describe(self, line: ReservationLine, judge: bool, alert: bool) -> dict[str, Any]:
        counter = cast(_SharedCounter, line.counter)
        limits = line.budget._limits if alert else ()
        return {
            "writer": counter.writer,
            "spent": counter.spent,
            "held": list(counter.held),
            "heard": counter.acknowledged,
            "heard_at": counter.acknowledged_at,
            "ttl_s": max(1, round(counter.expires - self.clock()) + _GRACE_S),
            "announced": list(counter.announced),
            "enforced": judge and line.enforced,
            "wrapping_up": line.wrapping_up,
            "limits": [{**limit._asdict(), "ceiling": line.ceiling(limit)} for limit in limits],
        }

    def _absorb(self, line: ReservationLine, sent: list[int], taken: Amounts | None, reply: list[Any]) -> None:
        """`reply` names limits from 1. For a state, 0 is not due and -1 announced earlier or elsewhere."""
        denial, used, others_reserved, acknowledged, now, *states = reply
        counter, limits = cast(_SharedCounter, line.counter), line.budget._limits
        with LOCK:
            since = [spent - then for spent, then in zip(counter.spent, sent, strict=True)]  # settled in the meantime
            if taken is not None:
                rules.take(line, taken)
            counter.used = [total + late for total, late in zip(used, since, strict=True)]
            counter.others_spent = [*map(sub, used, acknowledged)]
            counter.others_reserved, counter.acknowledged, counter.acknowledged_at = (
                others_reserved,
                tuple(acknowledged),
                now,
            )
            line.denial = Denial(limits[denial[0] - 1], denial[1]) if denial else None
            for state, standing in zip(_STATES, states, strict=True):
                if standing > 0:
                    line.announce(state, limits[standing - 1])
                elif standing < 0:
                    counter.announced.add(state)
            if not any(counter.held):
                self._unsynced.pop(counter, None)

    def _recover(self) -> None:
        self._worker.submit(self._catch_up)

    def _catch_up(self, *, last_chance: bool = False) -> None:
        """Renew the leases of calls in flight, and report what was spent in an outage."""
        now = self.clock()
        self._unsynced = {counter: None for counter in self._unsynced if counter.expires + _GRACE_S > now}
        if self._connection.down and not last_chance:
            return
        lines = [ReservationLine(counter.budget, counter, enforced=False) for counter in self._unsynced]
        for start in range(0, len(lines), _BATCH):
            # An alert needs a turn to stand under, so one that comes due here is left to the next call.
            if not self._round_trip(lines[start : start + _BATCH], NOTHING, judge=False, alert=False):
                return


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call
