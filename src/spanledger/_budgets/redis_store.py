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
from .._support.worker import Completion, Lane
from . import rules
from .memory_store import PATIENCE_S, MemoryStore
from .redis_connection import Link
from .rules import Claim, Denial, State, Tally

PREFIX = "spanledger:v1"
LEASE_S = 30.0
FORGET_S = 86400.0  # how long Redis keeps the line of a writer that has gone quiet; its spend stays in the total
MAX_UNSYNCED = 200_000
MAX_QUEUE_S = 60.0
_GRACE_S = 3600  # a key outlives its window, for calls in flight and clocks that differ
_BATCH = 100
_STATES: tuple[State, ...] = ("warning", "exhausted")


class _SharedTally(Tally):
    __slots__ = ("budget", "heard", "heard_at", "name", "others_hold", "others_spent", "writer")

    def __init__(self, budget: Budget, key: str | None, start: int) -> None:
        super().__init__(key)
        parts = (budget.name, budget.per, budget.window, start, key)
        self.budget = budget
        self.name = ":".join([PREFIX, *(quote(str(part or ""), safe="") for part in parts)])
        self.writer = uuid.uuid4().hex
        self.others_spent: Sequence[int] = NOTHING
        self.heard, self.heard_at = NOTHING, 0  # how much of `spent` Redis has confirmed, and when by its clock
        self.others_hold: Sequence[int] = NOTHING

    @property
    def spent(self) -> list[int]:
        """By this writer alone."""
        return [*map(sub, self.used, self.others_spent)]

    def reserved(self, dimension: int) -> int:
        return self.held[dimension] + self.others_hold[dimension] if dimension < METERED else 0


class RedisStore(MemoryStore):
    """All requests go through one thread, in order, so a call's settlement comes before the next reservation."""

    def __init__(
        self, url: str, *, refuse_in_outage: bool, lease_s: float = LEASE_S, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(clock)
        self._url, self._refuse_in_outage, self._lease_s = url, refuse_in_outage, lease_s
        self._start()

    def _start(self) -> None:
        plan = "stop budgets refuse calls" if self._refuse_in_outage else "budgets go on in this process"
        # The threads hold the store weakly, so that they end once `instrument()` has replaced it.
        self._link = Link(self._url, plan, _weakly(self._recover))
        self._lane = Lane(_weakly(self._catch_up), self._lease_s / 3)
        for stop in (self._link.close, self._lane.stop):
            weakref.finalize(self, stop).atexit = False
        self._sequence = 0
        self._unsynced: dict[_SharedTally, None] = {}  # what Redis has not heard of, or holds on a lease

    def submit(self, job: Callable[[], object]) -> Completion:
        return self._lane.submit(job)

    def reserve(self, claims: Sequence[Claim], want: Amounts) -> bool:
        if self._exchange(claims, want):
            return not any(claim.denial for claim in claims)
        enforced = [claim for claim in claims if claim.enforced]
        if self._refuse_in_outage and enforced:
            enforced[0].denial = Denial(enforced[0].budget._limits[0], "outage")
            return False
        for claim in claims:
            cast(_SharedTally, claim.tally).others_hold = NOTHING  # No word of their release could arrive.
        return super().reserve(claims, want)

    def publish(self, claims: Sequence[Claim]) -> None:
        if not self._exchange(claims, NOTHING, judge=False):
            super().publish(claims)

    def flush(self) -> None:
        if self._lane.started:
            self._lane.submit(lambda: self._catch_up(last_chance=True)).wait(PATIENCE_S)

    def after_fork(self) -> None:
        self._tables.clear()  # The parent's spend is the parent's to report.
        self._start()

    def _new_tally(self, budget: Budget, key: str | None, start: int) -> Tally:
        return _SharedTally(budget, key, start)

    def _exchange(self, claims: Sequence[Claim], want: Amounts, *, judge: bool = True) -> bool:
        """False if Redis is out."""
        for claim in claims:
            if claim.tally in self._unsynced or len(self._unsynced) < MAX_UNSYNCED:
                self._unsynced[cast(_SharedTally, claim.tally)] = None
            else:
                drop("unsynced_budget_keys")
        # A burst in a busy process queues too. Calling that an outage would lift the limits just when they matter.
        if not self._link.down and self._lane.delay_s > (PATIENCE_S if self._link.slow else MAX_QUEUE_S):
            self._link.lose("it answers too slowly")
        return not self._link.down and self._round_trip(claims, want, judge=judge, alert=True)

    def _round_trip(self, claims: Sequence[Claim], want: Amounts, *, judge: bool, alert: bool) -> bool:
        self._sequence += 1
        with LOCK:
            described = [self._describe(claim, judge, alert) for claim in claims]
        request = {
            "sequence": self._sequence,
            "lease_ms": round(self._lease_s * 1000),
            "forget_ms": round(FORGET_S * 1000),
            "dimensions": DIMENSIONS,
            "want": want,
            "claims": described,
        }
        names = [cast(_SharedTally, claim.tally).name for claim in claims]
        replies = self._link.ask([key for name in names for key in (name, f"{name}:held")], request)
        if replies is None:
            return False
        granted = judge and not any(denial for denial, *_ in replies)
        for claim, sent, reply in zip(claims, described, replies, strict=True):
            self._absorb(claim, sent["spent"], want if granted else None, reply)
        return True

    def _describe(self, claim: Claim, judge: bool, alert: bool) -> dict[str, Any]:
        tally = cast(_SharedTally, claim.tally)
        limits = claim.budget._limits if alert else ()
        return {
            "writer": tally.writer,
            "spent": tally.spent,
            "held": list(tally.held),
            "heard": tally.heard,
            "heard_at": tally.heard_at,
            "ttl_s": max(1, round(tally.expires - self.clock()) + _GRACE_S),
            "announced": list(tally.announced),
            "enforced": judge and claim.enforced,
            "wrapping_up": claim.wrapping_up,
            "limits": [{**limit._asdict(), "ceiling": claim.ceiling(limit)} for limit in limits],
        }

    def _absorb(self, claim: Claim, sent: list[int], taken: Amounts | None, reply: list[Any]) -> None:
        """`reply` names limits from 1. For a state, 0 is not due and -1 announced earlier or elsewhere."""
        denial, used, others_hold, heard, now, *states = reply
        tally, limits = cast(_SharedTally, claim.tally), claim.budget._limits
        with LOCK:
            since = [spent - then for spent, then in zip(tally.spent, sent, strict=True)]  # settled in the meantime
            if taken is not None:
                rules.take(claim, taken)
            tally.used = [total + late for total, late in zip(used, since, strict=True)]
            tally.others_spent = [*map(sub, used, heard)]
            tally.others_hold, tally.heard, tally.heard_at = others_hold, tuple(heard), now
            claim.denial = Denial(limits[denial[0] - 1], denial[1]) if denial else None
            for state, standing in zip(_STATES, states, strict=True):
                if standing > 0:
                    claim.announce(state, limits[standing - 1])
                elif standing < 0:
                    tally.announced.add(state)
            if not any(tally.held):
                self._unsynced.pop(tally, None)

    def _recover(self) -> None:
        self._lane.submit(self._catch_up)

    def _catch_up(self, *, last_chance: bool = False) -> None:
        """Renew the leases of calls in flight, and report what was spent in an outage."""
        now = self.clock()
        self._unsynced = {tally: None for tally in self._unsynced if tally.expires + _GRACE_S > now}
        if self._link.down and not last_chance:
            return
        claims = [Claim(tally.budget, tally, enforced=False) for tally in self._unsynced]
        for start in range(0, len(claims), _BATCH):
            # An alert needs a turn to stand under, so one that comes due here is left to the next call.
            if not self._round_trip(claims[start : start + _BATCH], NOTHING, judge=False, alert=False):
                return


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call
