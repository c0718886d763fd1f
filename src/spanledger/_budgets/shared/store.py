"""The store for budgets that processes share. It sends the requests of concurrent calls together."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar, cast

from ..._core.budget import Budget, Need
from ..._support import LOCK, Completion, drop
from ..._support.worker import BackgroundWorker
from .. import rules, uptime
from ..counters import Counters
from ..memory_store import MemoryStore
from ..records import Change, CounterId, Record, span_of
from ..rules import BudgetCounter, Override, ReservationLine
from ..store import INTERNAL, STORE_TIMEOUT_S, USING_STORE, Done
from . import outages, steps
from .backend import GRACE_S, Ask, Backend, Exchange, Statement
from .connection import Connection, Driver
from .copies import SharedCounter, absorb, copy_of

LEASE_S = 30.0
MAX_UNSYNCED = 200_000
MAX_QUEUE_S = 60.0
MAX_BATCH = 256  # Redis serves nobody else while it runs a batch, which takes up to 10 ms at this size.

T = TypeVar("T")
_Read = tuple[CounterId, Completion[Record | ConnectionError]]


class _Job:
    """A reservation or a publication, until it has its answer."""

    steps: "steps.Steps | None" = None
    asks: Sequence[Ask] | None = None  # of its next round trip

    def __init__(self, lines: Sequence[ReservationLine], need: Need | None, done: Done) -> None:
        self.lines, self.need, self.done, self.queued_at = lines, need, done, time.monotonic()


class SharedStore:
    """The `Store` for several processes. Copies of the counters hold the last known figures, and decide in an outage.

    One thread talks to the store. Whatever is asked while it waits for an answer goes into its next round trip.
    """

    def __init__(self, driver: Driver, *, on_outage: str, lease_s: float = LEASE_S) -> None:
        self._driver = driver
        self._on_outage = on_outage
        self._lease_s = lease_s
        self.clock: Callable[[], float] = time.time
        self._start()

    def _start(self) -> None:
        # The threads hold the store weakly, so that they end once `instrument()` has replaced it.
        self._connection = self._new_connection()
        self._worker = BackgroundWorker(_weakly(self._catch_up), self._lease_s / 3)
        weakref.finalize(self, self._worker.stop).atexit = False
        adopted: dict[CounterId, BudgetCounter] = {}  # each until it is next used
        self._adopted = adopted
        self._counters = Counters(lambda id_: adopted.pop(id_, None) or SharedCounter(id_), are_copies=True)
        self._own_claims = MemoryStore()
        self._jobs: deque[_Job] = deque()
        self._reads: deque[_Read] = deque()
        self._unsynced: dict[SharedCounter, None] = {}  # what the store has not heard of, or holds on a lease
        self._to_restate: list[SharedCounter] = []
        self._sequence = 0
        self._next_serve: Completion[None] | None = None

    def _new_connection(self) -> Connection:
        connection = Connection(self._driver, outages.MEANWHILE[self._on_outage], _weakly(self._recover))
        weakref.finalize(self, connection.close).atexit = False
        return connection

    def set_on_outage(self, on_outage: str) -> None:
        """Follow another rule in outages. The last known figures stay, and so does what the store has yet to hear."""
        if on_outage != self._on_outage:
            self._on_outage = on_outage
            self._connection.close()
            self._connection = self._new_connection()

    def start(self) -> None:
        """Start the store's thread, which must not be done under the lock."""
        self._worker.start()

    def adopt(
        self, counters: Mapping[CounterId, BudgetCounter], overrides: Mapping[CounterId, tuple[Override, ...]]
    ) -> None:
        """Take over the `SharedCounter`s that have counted in memory so far, with their accounts' overrides."""
        self._adopted.update(counters)
        for account, limits in overrides.items():
            start, _ = span_of(account.per, account.window, self.clock())
            self.change(account._replace(start=start), Change("set", limits))
        for counter in counters.values():
            if counter.budget:  # Else no call has drawn on it yet.
                self.publish([ReservationLine(counter.budget, counter, enforced=False)], lambda: None)

    def keeper_of(self, budget: Budget) -> "SharedStore":
        return self

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return self._counters.get(budget, key, self.clock())

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        self._enqueue(self._jobs, _Job(lines, need, done))

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        self._enqueue(self._jobs, _Job(lines, None, done))

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        self._worker.submit(lambda: self._state([*map(copy_of, lines)])).on_done(done)

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        answer: Completion[Record | ConnectionError] = Completion()
        self._enqueue(self._reads, (counter, answer))
        return answer

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        def make(backend: Backend) -> Record:
            backend.change(counter, change, self.clock())
            return backend.read([counter], self.clock())[0]

        def job() -> Record | ConnectionError:
            self._serve()  # What this process has spent so far belongs before a reset.
            if (record := self._use(make)) and (copy := self._counters.find(counter, self.clock())):
                self._state([cast(SharedCounter, copy)])
            return record or self._connection.error()

        return self._worker.submit(job)

    def scan(self, name: str | None) -> Iterator[Record]:
        """Over a connection of its own, so that no call waits behind it."""
        try:
            with closing(self._driver.connect()) as backend:
                records = backend.scan(name, self.clock())
                yield from (record for record in records if not record.id.name.startswith(INTERNAL))
        except Exception as error:
            raise self._connection.error(self._driver.explain(error)) from None

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        here = self._own_claims.claim(id_, part, value)
        if here[part] != value:
            return here
        return {**here, **(self._ask(lambda backend: backend.claim(id_, part, value), timeout_s) or {})}

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return self._ask(lambda backend: backend.claimed(ids, part), STORE_TIMEOUT_S) or ()

    def flush(self) -> None:
        def finish() -> None:
            for _ in range(2 * steps.MAX_TRIES + len(self._jobs) // MAX_BATCH):  # Other threads may never stop asking.
                self._serve()
            self._catch_up(last_chance=True)

        if self._worker.started:
            self._worker.submit(finish).wait(STORE_TIMEOUT_S)

    def after_fork(self) -> None:
        self._start()  # The parent's spend is the parent's to report.

    def _enqueue(self, queue: deque[T], item: T) -> None:
        self._worker.start()  # First, so that work whose thread cannot be started is not left to run some other day.
        queue.append(item)
        self._wake()

    def _wake(self) -> None:
        """Unless a `_serve` is queued that has not begun. In this order, an interrupt can only cause one too many."""
        if self._next_serve is None or self._next_serve.begun:
            self._next_serve = self._worker.submit(self._serve)

    def _ask(self, work: Callable[[Backend], T], timeout_s: float) -> T | None:
        answer = self._worker.submit(lambda: self._use(work))
        return answer.result if answer.wait(timeout_s) else None

    # The rest runs on the store's thread.

    def _use(self, work: Callable[[Backend], T]) -> T | None:
        return None if self._connection.down else self._connection.use(work)

    def _serve(self) -> None:
        """One round trip for the jobs that are waiting, and one for the reads.

        Under gevent a signal's exception can land in either. Their callers are then answered as in an outage.
        """
        try:
            if self._jobs or self._to_restate:
                self._serve_jobs(_take(self._jobs))
            if self._reads:
                self._serve_reads(_take(self._reads))
        finally:
            if self._jobs or self._reads or self._to_restate:
                self._wake()

    def _serve_reads(self, reads: Sequence[_Read]) -> None:
        records = None
        try:
            records = self._use(lambda backend: backend.read([counter for counter, _ in reads], self.clock()))
        finally:
            for number, (_, answer) in enumerate(reads):
                answer.set(records[number] if records else self._connection.error())

    def _serve_jobs(self, jobs: Sequence[_Job]) -> None:
        answered = None
        try:
            restated, self._to_restate = self._to_restate, []
            self._note_unsynced([*restated, *(copy_of(line) for job in jobs for line in job.lines)])
            connection, waited_s = self._connection, time.monotonic() - jobs[0].queued_at if jobs else 0
            # A burst in a busy process queues too. Calling that an outage would lift the limits just when they matter.
            if not connection.down and waited_s > (STORE_TIMEOUT_S if connection.slow else MAX_QUEUE_S):
                connection.lose("it answers too slowly")
            answered = self._use(lambda backend: self._round_trip(backend, self._asks_of(jobs, backend), restated))
        finally:
            self._advance(iter(jobs), bool(answered))

    def _advance(self, jobs: Iterator[_Job], answered: bool) -> None:
        """Finish each, or queue it for its next round trip."""
        unfinished = []
        try:
            for job in jobs:
                job.asks = None
                try:
                    with USING_STORE:
                        if answered and job.steps:
                            job.asks = next(job.steps, None)
                        else:
                            self._decide_here(job)
                finally:
                    if job.asks:
                        unfinished.append(job)
                    else:
                        with USING_STORE:
                            job.done()
        except (Exception, KeyboardInterrupt, SystemExit):
            self._advance(jobs, answered)
            raise
        finally:
            self._jobs.extendleft(reversed(unfinished))

    def _asks_of(self, jobs: Sequence[_Job], backend: Backend) -> list[Ask]:
        for job in jobs:
            if job.steps is None:
                shards = steps.by_shard(job.lines, backend.shard_of)
                job.steps = steps.reserving(shards, job.need, self._restate) if job.need else steps.publishing(shards)
                job.asks = next(job.steps)
        return [ask for job in jobs for ask in job.asks or ()]

    def _round_trip(self, backend: Backend, asks: Sequence[Ask], also: Iterable[SharedCounter]) -> bool:
        now, shards = self.clock(), dict[Hashable, tuple[dict[object, Statement], list[Ask]]]()

        def state(counter: SharedCounter) -> list[Ask]:
            shard = backend.shard_of(counter.id)
            statements, its_asks = shards.get(shard) or shards.setdefault(shard, ({}, []))
            if counter not in statements:
                statements[counter] = counter.statement()
            return its_asks

        with LOCK:
            for ask in asks:
                for line in ask.lines:
                    of_its_shard = state(copy_of(line))
                of_its_shard.append(ask)
            for counter in also:
                state(counter)
        self._sequence += 1
        exchanges = [Exchange(*shard) for shard in shards.values()]
        answers = backend.exchange(exchanges, self._sequence, now, self._lease_s)
        with LOCK:
            for exchange, answer in zip(exchanges, answers, strict=True):
                absorb(exchange, answer)
                for counter in cast(list[SharedCounter], exchange.statements):
                    if any(counter.reserved):
                        self._unsynced[counter] = None
                    else:
                        self._unsynced.pop(counter, None)
        return True

    def _decide_here(self, job: _Job) -> None:
        """The store is out."""
        with LOCK:
            if job.steps:
                job.steps.close()
            if job.need and all(line.taken is None for line in job.lines):  # Else every shard has agreed already.
                outages.reserve(job.lines, job.need, self._on_outage)
            rules.review(job.lines)

    def _restate(self, lines: Sequence[ReservationLine]) -> None:
        self._to_restate += map(copy_of, lines)

    def _note_unsynced(self, counters: Iterable[SharedCounter]) -> None:
        for counter in counters:
            if counter in self._unsynced or len(self._unsynced) < MAX_UNSYNCED:
                self._unsynced[counter] = None
            else:
                drop("unsynced_budget_keys")

    def _state(self, counters: Sequence[SharedCounter], *, last_chance: bool = False) -> None:
        """An alert needs a turn to stand under, so one that comes due here is left to the next call."""
        use = self._connection.use if last_chance else self._use
        for start in range(0, len(counters), MAX_BATCH):
            if not use(partial(self._round_trip, asks=(), also=counters[start : start + MAX_BATCH])):
                return

    def _recover(self) -> None:
        self._worker.submit(self._catch_up)

    def _catch_up(self, *, last_chance: bool = False) -> None:
        """Renew the leases of calls in flight, and report what was spent in an outage."""
        seconds = uptime.seconds()
        self._unsynced = {counter: None for counter in self._unsynced if counter.kept_until + GRACE_S > seconds}
        self._state([*self._unsynced], last_chance=last_chance)


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), MAX_BATCH))]


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    return lambda: alive() if (alive := reference()) else None
