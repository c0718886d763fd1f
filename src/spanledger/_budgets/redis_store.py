"""Budget counters that a fleet shares through Redis."""

import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote

from .._core.budget import DIMENSIONS, METERED, NOTHING, Amounts, Budget
from .._support import LOCK, Completion, drop
from .._support.worker import BackgroundWorker
from . import rules
from .memory_store import MemoryStore
from .redis_connection import CLAIMS, RedisConnection
from .rules import BudgetCounter, Denial, ReservationLine, State
from .store import STORE_TIMEOUT_S, T

PREFIX = "spanledger:v1"
LEASE_S = 30.0
FORGET_S = 86400.0  # how long Redis keeps the entry of a writer that has gone quiet; its spend stays in the total
CLAIM_S = 90 * 86400  # longer than providers keep a response or a batch's results
MAX_UNSYNCED = 200_000
MAX_QUEUE_S = 60.0
_GRACE_S = 3600  # a key outlives its window, for calls in flight and clocks that differ
_BATCH = 100
_STATES: tuple[State, ...] = ("warning", "exhausted")


class _SharedCounter(BudgetCounter):
    """This process's copy of a counter in Redis, to which it is one writer among others."""

    __slots__ = ("acknowledged", "acknowledged_at", "budget", "name", "spent_elsewhere", "writer")

    def __init__(self, budget: Budget, key: str | None, start: int) -> None:
        super().__init__(key)
        parts = (budget.name, budget.per, budget.window, start, key)
        self.name = ":".join([PREFIX, *(quote(str(part or ""), safe="") for part in parts)])
        self.budget, self.writer, self.spent_elsewhere = budget, uuid.uuid4().hex, NOTHING
        self.acknowledged, self.acknowledged_at = NOTHING, 0  # how much of `spent` Redis has, and when by its clock

    @property
    def spent(self) -> Amounts:
        """By this writer alone."""
        return self.used.minus(self.spent_elsewhere)


class RedisStore:
    """The `Store` for a fleet. A memory store holds its last known figures, and decides during an outage.

    All requests go through one thread, in order, so a call's settlement comes before the next reservation.
    """

    def __init__(self, url: str, *, refuse_in_outage: bool, lease_s: float = LEASE_S) -> None:
        self._url, self._refuse_in_outage, self._lease_s = url, refuse_in_outage, lease_s
        self.clock: Callable[[], float] = time.time
        self._start()

    def _start(self) -> None:
        meanwhile = "stop budgets refuse calls" if self._refuse_in_outage else "budgets go on in this process"
        # The threads hold the store weakly, so that they end once `instrument()` has replaced it.
        self._connection = RedisConnection(self._url, meanwhile, _weakly(self._recover))
        self._worker = BackgroundWorker(_weakly(self._catch_up), self._lease_s / 3)
        for stop in (self._connection.close, self._worker.stop):
            weakref.finalize(self, stop).atexit = False
        self._memory, self._sequence = MemoryStore(_SharedCounter), 0
        self._unsynced: dict[_SharedCounter, None] = {}  # what Redis has not heard of, or holds on a lease

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return self._memory.counter(budget, key, self.clock())

    def submit(self, job: Callable[[], T]) -> Completion[T]:
        return self._worker.submit(job)

    def reserve(self, lines: Sequence[ReservationLine], requested: Amounts) -> bool:
        if self._exchange(lines, requested):
            return not any(line.denial for line in lines)
        enforced = [line for line in lines if line.enforced]
        if self._refuse_in_outage and enforced:
            enforced[0].denial = Denial(enforced[0].limits[0], "outage")
            return False
        for line in lines:
            line.counter.reserved_elsewhere = NOTHING  # No word of their release could arrive.
        return self._memory.reserve(lines, requested)

    def publish(self, lines: Sequence[ReservationLine]) -> None:
        if not self._exchange(lines, NOTHING, judge=False):
            self._memory.publish(lines)

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        here = self._memory.claim(id_, part, value)
        if here[part] != value:
            return here
        shared = self._ask_of_claims([id_], {"part": part, "value": value, "ttl_s": CLAIM_S}, timeout_s)
        return {**here, **dict(zip(shared[::2], shared[1::2], strict=True))}

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        found = self._ask_of_claims(ids, {"part": part}, STORE_TIMEOUT_S)
        return [id_ for id_, has_it in zip(ids, found, strict=False) if has_it]

    def flush(self) -> None:
        if self._worker.started:
            self._worker.submit(lambda: self._catch_up(last_chance=True)).wait(STORE_TIMEOUT_S)

    def after_fork(self) -> None:
        self._start()  # The parent's spend is the parent's to report.

    def _ask_of_claims(self, ids: Sequence[str], request: Mapping[str, object], timeout_s: float) -> list[Any]:
        """Empty if Redis is out, or does not answer in time."""
        keys, connection = (
            [f"{PREFIX}:charged:{quote(id_, safe='', errors='replace')}" for id_ in ids],
            self._connection,
        )
        answer = self._worker.submit(lambda: None if connection.down else connection.ask(keys, request, CLAIMS))
        return (answer.wait(timeout_s) and answer.result) or []

    def _exchange(self, lines: Sequence[ReservationLine], requested: Amounts, *, judge: bool = True) -> bool:
        """False if Redis is out."""
        for line in lines:
            if line.counter in self._unsynced or len(self._unsynced) < MAX_UNSYNCED:
                self._unsynced[cast(_SharedCounter, line.counter)] = None
            else:
                drop("unsynced_budget_keys")
        connection = self._connection
        # A burst in a busy process queues too. Calling that an outage would lift the limits just when they matter.
        if not connection.down and self._worker.delay_s > (STORE_TIMEOUT_S if connection.slow else MAX_QUEUE_S):
            connection.lose("it answers too slowly")
        return not connection.down and self._round_trip(lines, requested, judge=judge, alert=True)

    def _round_trip(self, lines: Sequence[ReservationLine], requested: Amounts, *, judge: bool, alert: bool) -> bool:
        self._sequence += 1
        with LOCK:
            described = [self._describe(line, judge, alert) for line in lines]
        request = {
            "sequence": self._sequence,
            "lease_ms": round(self._lease_s * 1000),
            "forget_ms": round(FORGET_S * 1000),
            "dimensions": DIMENSIONS,
            "requested": requested,
            "lines": described,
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
        return {
            "writer": counter.writer,
            "spent": counter.spent,
            "reserved": [*map(counter.reserved.of, METERED)],
            "acknowledged": counter.acknowledged,
            "acknowledged_at": counter.acknowledged_at,
            "ttl_s": max(1, round(counter.expires - self.clock()) + _GRACE_S),
            "alerted": list(counter.alerted),
            "enforced": judge and line.enforced,
            "wrapping_up": line.wrapping_up,
            "limits": [{**limit._asdict(), "ceiling": line.ceiling(limit)} for limit in line.limits if alert],
        }

    def _absorb(self, line: ReservationLine, sent: Amounts, taken: Amounts | None, reply: list[Any]) -> None:
        """`reply` numbers the limits from 1. For a state, 0 is not due and -1 alerted earlier or elsewhere."""
        denial, *figures, now, warning, exhausted = reply
        used, reserved_elsewhere, acknowledged = (Amounts(*figure) for figure in figures)
        counter = cast(_SharedCounter, line.counter)
        with LOCK:
            settled_meanwhile = counter.spent.minus(sent)
            if taken is not None:
                rules.take(line, taken)
            counter.used, counter.spent_elsewhere = used.plus(settled_meanwhile), used.minus(acknowledged)
            counter.reserved_elsewhere = reserved_elsewhere
            counter.acknowledged, counter.acknowledged_at = acknowledged, now
            line.denial = Denial(line.limits[denial[0] - 1], denial[1]) if denial else None
            for state, standing in zip(_STATES, (warning, exhausted), strict=True):
                if standing > 0:
                    line.alert_once(state, line.limits[standing - 1])
                elif standing < 0:
                    counter.alerted.add(state)
            if not any(counter.reserved):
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

    return lambda: alive() if (alive := reference()) else None
