"""Tallies that a fleet shares through Redis. The tallies of the memory store serve as its last known figures."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib.resources import files
from typing import Any, cast
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .._core import tally as rules
from .._core.budget import DIMENSIONS, METERED, NOTHING, Amounts, Budget
from .._core.faults import faults, log
from .._core.lane import Lane, start_daemon
from .._core.lock import LOCK
from .._core.tally import Claim, Denial, State, Tally
from .memory import MemoryStore

PREFIX = "spanledger:v1"
LEASE_S = 30.0
TIMEOUT_S = 1.0
PATIENCE_S = 5.0  # how long a call may queue behind a Redis that answers, but slowly
PROBE_S = 0.25
_GRACE_S = 3600  # a key outlives its window, for calls in flight and clocks that differ
_BATCH = 100
_STATES: tuple[State, ...] = ("warning", "exhausted")


class _SharedTally(Tally):
    __slots__ = ("budget", "name", "others_hold", "spent", "writer")

    def __init__(self, budget: Budget, key: str | None, start: int) -> None:
        super().__init__(key)
        parts = (budget.name, budget.per, budget.window, start, key)
        self.budget = budget
        self.name = ":".join([PREFIX, *(quote(str(part or ""), safe="", errors="replace") for part in parts)])
        self.writer = uuid.uuid4().hex
        self.spent = list(NOTHING)  # by this writer alone
        self.others_hold = [0] * METERED

    def spend(self, dimension: int, amount: int) -> None:
        super().spend(dimension, amount)
        self.spent[dimension] += amount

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
        self._redis = redis.Redis.from_url(
            self._url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            # One more try finds a connection that went stale while idle. The script is safe to repeat.
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            retry_on_error=[redis.ConnectionError],
            decode_responses=True,
        )
        self._script = self._redis.register_script(files(__package__).joinpath("budget.lua").read_text("utf-8"))
        self._lane = Lane(self._catch_up, self._lease_s / 3)
        self._sequence = 0
        self._down = self._said_down = False
        self._unsynced: set[_SharedTally] = set()  # what Redis has not heard of, or holds on a lease

    def submit(self, job: Callable[[], object]) -> Future[None]:
        return self._lane.submit(job)

    def reserve(self, claims: Sequence[Claim], want: Amounts) -> bool:
        if self._exchange(claims, want):
            return not any(claim.denial for claim in claims)
        enforced = [claim for claim in claims if claim.enforced]
        if self._refuse_in_outage and enforced:
            enforced[0].denial = Denial(enforced[0].budget._limits[0], "outage")
            return False
        return super().reserve(claims, want)

    def publish(self, claims: Sequence[Claim]) -> None:
        if not self._exchange(claims, NOTHING, judge=False):
            super().publish(claims)

    def flush(self) -> None:
        if self._lane.started:
            self._lane.submit(self._recover).exception(PATIENCE_S)

    def after_fork(self) -> None:
        self._tables.clear()  # The parent's spend is the parent's to report.
        self._start()

    def _new_tally(self, budget: Budget, key: str | None, start: int) -> Tally:
        return _SharedTally(budget, key, start)

    def _exchange(self, claims: Sequence[Claim], want: Amounts, *, judge: bool = True, alert: bool = True) -> bool:
        """One round trip. False if Redis is out."""
        tallies = [cast(_SharedTally, claim.tally) for claim in claims]
        self._unsynced.update(tallies)
        if not self._down and self._lane.delay_s > PATIENCE_S:
            self._lose("it answers too slowly")
        if self._down:
            return False
        self._sequence += 1
        with LOCK:
            described = [self._describe(claim, judge, alert) for claim in claims]
        request = {
            "sequence": self._sequence,
            "lease_ms": round(self._lease_s * 1000),
            "dimensions": DIMENSIONS,
            "want": want,
            "claims": described,
        }
        try:
            keys = [key for tally in tallies for key in (tally.name, f"{tally.name}:held")]
            replies = cast(list[Any], self._script(keys, [json.dumps(request)]))
        except redis.RedisError as error:
            self._lose(type(error).__name__)
            return False
        if self._said_down:
            self._said_down = False
            log.info("spanledger: the budget store is back.")
        granted = not any(denial for _, _, denial, *_ in replies)
        for claim, sent, reply in zip(claims, described, replies, strict=True):
            self._absorb(claim, sent["spent"], want if granted else NOTHING, reply)
        return True

    def _describe(self, claim: Claim, judge: bool, alert: bool) -> dict[str, Any]:
        tally = cast(_SharedTally, claim.tally)
        limits = claim.budget._limits if alert else ()
        return {
            "writer": tally.writer,
            "spent": list(tally.spent),
            "held": list(tally.held),
            "ttl_s": max(1, round(tally.expires - self._clock()) + _GRACE_S),
            "announced": list(tally.announced),
            "enforced": judge and claim.enforced,
            "wrapping_up": claim.wrapping_up,
            "limits": [{**limit._asdict(), "ceiling": claim.ceiling(limit)} for limit in limits],
        }

    def _absorb(self, claim: Claim, sent: list[int], taken: Amounts, reply: list[Any]) -> None:
        """`reply` names limits from 1. For a state, 0 is not reached and -1 announced earlier or elsewhere."""
        used, others_hold, denial, *states = reply
        tally, limits = cast(_SharedTally, claim.tally), claim.budget._limits
        with LOCK:
            since = [now - then for now, then in zip(tally.spent, sent, strict=True)]  # settled during the round trip
            rules.take(tally, taken)
            tally.used = [total + late for total, late in zip(used, since, strict=True)]
            tally.others_hold = others_hold
            claim.denial = Denial(limits[denial[0] - 1], denial[1]) if denial else None
            for state, standing in zip(_STATES, states, strict=True):
                if standing > 0:
                    claim.announce(state, limits[standing - 1])
                elif standing < 0:
                    tally.announced.add(state)
            if not any(tally.held):
                self._unsynced.discard(tally)

    def _catch_up(self) -> None:
        """Renew the leases of calls in flight, and report what was spent in an outage."""
        now = self._clock()
        self._unsynced = {tally for tally in self._unsynced if tally.expires + _GRACE_S > now}
        claims = [Claim(tally.budget, tally, enforced=False) for tally in self._unsynced]
        for start in range(0, len(claims), _BATCH):
            # An alert needs a turn to stand under, so one that comes due here is left to the next call.
            self._exchange(claims[start : start + _BATCH], NOTHING, alert=False)

    def _lose(self, cause: str) -> None:
        self._down = True
        faults["reach the budget store"] += 1
        if not self._said_down:
            self._said_down = True
            plan = "stop budgets refuse calls" if self._refuse_in_outage else "budgets go on in this process"
            log.warning("spanledger: the Redis budget store is unavailable (%s). Until it is back, %s.", cause, plan)
        start_daemon(self._probe, "spanledger-redis-probe")

    def _probe(self) -> None:
        """Off the lane, so that no call waits on a server that is known to be out."""
        while self._down:
            time.sleep(PROBE_S)
            try:
                self._redis.ping()
            except redis.RedisError:
                continue
            self._lane.submit(self._recover)
            return

    def _recover(self) -> None:
        self._down = False
        self._catch_up()
