"""The store for budgets that processes share. It sends the requests of concurrent calls together."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar, cast

from ..._core.budget import Budget, Need
from ..._support import LOCK, Completion, count_dropped
from ..._support.worker import BackgroundWorker
from .. import rules, uptime
from ..counters import CounterTable
from ..documents import Answer, DocumentRequest
from ..memory_store import MemoryStore
from ..records import Change, CounterId, Record
from ..rules import BudgetCounter, Override, ReservationLine
from ..store import INTERNAL_PREFIX, STORE_TIMEOUT_S, USING_STORE, Done
from . import outages, round_trips
from .backend import GRACE_S, Backend, ReservationRequest, ShardRequest
from .connection import Connection, Driver
from .copies import SharedCounter, apply_response, copy_of
from .round_trips import RoundTrips

LEASE_S = 30.0
"""How long the database keeps this process's reservations unless they are renewed."""
MAX_UNSYNCED = 200_000
"""How many counters are remembered, to be sent when an outage ends."""
MAX_QUEUE_S = 60.0
"""How long a request may be queued before that counts as an outage, even if the database answers quickly."""
MAX_BATCH = 256
"""How many requests go into one round trip. Redis serves nobody else meanwhile, which is up to 10 ms at this size."""

_RENEWALS_IN_A_LEASE = 3

T = TypeVar("T")


class _Job:
    """One call of `reserve` or `publish`, until it has its answer."""

    round_trips: RoundTrips | None = None  # is made just before the job's first round trip
    requests: Sequence[ReservationRequest] | None = None  # for the job's next round trip

    def __init__(self, lines: Sequence[ReservationLine], need: Need | None, done: Done) -> None:
        self.lines = lines
        self.need = need  # None for `publish`
        self.done = done
        self.queued_at = time.monotonic()


class _PendingRead(NamedTuple):
    """One call of `read`, until it has its answer."""

    counter: CounterId
    answer: Completion[Record | ConnectionError]


class SharedStore:
    """The `Store` for several processes, which keeps its counters in a database.

    One thread talks to the database. Whatever is asked while that thread waits for a response goes into its next round
    trip. This process's copies of the counters hold the last known figures, which decide in an outage.
    """

    def __init__(self, driver: Driver, *, on_outage: str, lease_s: float = LEASE_S) -> None:
        self.clock: Callable[[], float] = time.time
        self._driver = driver
        self._on_outage = on_outage
        self._lease_s = lease_s
        self._reset()

    def _reset(self) -> None:
        """Set up all that belongs to one process, with no counters and no requests."""
        # The threads hold the store weakly, so that they end once `instrument()` has replaced it.
        self._connection = self._new_connection()
        self._worker = BackgroundWorker(_weakly(self._catch_up), self._lease_s / _RENEWALS_IN_A_LEASE)
        # The store's thread closes the driver, as a finalizer can run under any lock and so must not wait for one.
        weakref.finalize(self, self._worker.stop, last_job=self._driver.close).atexit = False

        # Each adopted counter waits here until it is next used, and then moves to the table.
        self._adopted: dict[CounterId, BudgetCounter] = {}
        self._counters = CounterTable(partial(_adopted_or_new, self._adopted), are_copies=True)
        self._own_claims = MemoryStore()

        self._jobs: deque[_Job] = deque()
        self._reads: deque[_PendingRead] = deque()
        self._next_serve: Completion[None] | None = None
        self._sequence = 0
        # This is an ordered set of the counters that the database lacks changes to, or holds a lease on.
        self._unsynced: dict[SharedCounter, None] = {}
        self._to_send: list[SharedCounter] = []  # for the next round trip, though nobody waits for them

    def _new_connection(self) -> Connection:
        connection = Connection(
            self._driver,
            outage_message=outages.LOG_MESSAGES[self._on_outage],
            on_recovery=_weakly(self._recover),
        )
        weakref.finalize(self, connection.close).atexit = False
        return connection

    def set_on_outage(self, on_outage: str) -> None:
        """Follow another rule in outages. The last known figures stay, and so does what has yet to be sent."""
        if on_outage != self._on_outage:
            self._on_outage = on_outage
            self._connection.close()
            self._connection = self._new_connection()

    def start(self) -> None:
        """Start the store's thread. The caller must not hold the process lock."""
        self._worker.start()

    def adopt(
        self, counters: Mapping[CounterId, BudgetCounter], overrides: Mapping[CounterId, tuple[Override, ...]]
    ) -> None:
        """Take over the `SharedCounter`s that have counted in memory so far, with their accounts' overrides."""
        self._adopted.update(counters)
        for account, its_overrides in overrides.items():
            self.change(account.in_window_at(self.clock()), Change("set", its_overrides))

        for counter in counters.values():
            if counter.budget:  # A counter has no budget until some work has drawn on it.
                line = ReservationLine(counter.budget, counter, enforced=False)
                self.publish([line], lambda: None)

    def store_of(self, budget: Budget) -> "SharedStore":
        return self

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return self._counters.get(budget, key, self.clock())

    def known_counters(self) -> list[BudgetCounter]:
        return self._counters.current(self.clock())

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        self._enqueue(self._jobs, _Job(lines, need, done))

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        self._enqueue(self._jobs, _Job(lines, None, done))

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        synced = self._worker.submit(lambda: self._sync([copy_of(line) for line in lines]))
        synced.on_done(done)

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        answer: Completion[Record | ConnectionError] = Completion()
        self._enqueue(self._reads, _PendingRead(counter, answer))
        return answer

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        return self._worker.submit(lambda: self._apply_change(counter, change))

    def scan(self, name: str | None) -> Iterator[Record]:
        """Yield the records over a connection of their own, so that no call waits behind the scan."""
        now = self.clock()
        try:
            with closing(self._driver.connect()) as backend:
                for record in backend.scan(name, now, lambda account: account.in_window_at(now).start):
                    if not record.id.name.startswith(INTERNAL_PREFIX):
                        yield record
        except Exception as error:
            raise self._connection.error(self._driver.explain(error)) from None

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        own_parts = self._own_claims.claim(id_, part, value)
        if own_parts[part] != value:  # This process has claimed the part before.
            return own_parts

        stored_parts = self._use_and_wait(lambda backend: backend.claim(id_, part, value), timeout_s)
        if stored_parts is None:
            return own_parts
        return {**own_parts, **stored_parts}

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        found = self._use_and_wait(lambda backend: backend.claimed(ids, part), STORE_TIMEOUT_S)
        return found or ()

    def use_document(self, request: DocumentRequest) -> Completion[Answer]:
        return self._worker.submit(partial(self._use_document, request))

    def flush(self) -> None:
        if self._worker.started:
            self._worker.submit(self._finish_requests).wait(STORE_TIMEOUT_S)

    def after_fork(self) -> None:
        self._reset()  # The parent's spend is the parent's to report.

    def _enqueue(self, queue: deque[T], item: T) -> None:
        # The thread is started first. If that fails, the item is not left in the queue to run at some later time.
        self._worker.start()
        queue.append(item)
        self._schedule_serve()

    def _schedule_serve(self) -> None:
        """Have the store's thread run `_serve`, unless a run is already queued and has not begun.

        The run is remembered only after it is submitted, so an interrupt can cause one run too many, never one too few.
        """
        if self._next_serve is None or self._next_serve.begun:
            self._next_serve = self._worker.submit(self._serve)

    def _use_and_wait(self, work: Callable[[Backend], T], timeout_s: float) -> T | None:
        """Run `work` on the store's thread, and return its result, or None if there is none in time."""
        answer = self._worker.submit(lambda: self._use(work))
        return answer.result if answer.wait(timeout_s) else None

    def _recover(self) -> None:
        """Send what was spent in an outage that has just ended."""
        self._worker.submit(self._catch_up)

    # The remaining methods run on the store's thread.

    def _use(self, work: Callable[[Backend], T]) -> T | None:
        """Run `work` on the backend, and return its result, or None in an outage."""
        if self._connection.down:
            return None
        return self._connection.use(work)

    def _apply_change(self, counter: CounterId, change: Change) -> Record | ConnectionError:
        def change_and_read(backend: Backend) -> Record:
            backend.change(counter, change, self.clock())
            return backend.read([counter], self.clock())[0]

        self._serve()  # What this process has spent so far belongs before a reset.
        record = self._use(change_and_read)
        if record is None:
            return self._connection.error()

        copy = self._counters.find(counter, self.clock())
        if copy is not None:
            self._sync([cast(SharedCounter, copy)])
        return record

    def _use_document(self, request: DocumentRequest) -> Answer:
        answers = self._use(lambda backend: [backend.use_document(request)])  # The list tells None from an outage.
        if answers is None:
            return self._connection.error()
        return answers[0]

    def _finish_requests(self) -> None:
        # The number of round trips is bounded, as other threads may never stop asking.
        batches = len(self._jobs) // MAX_BATCH
        for _ in range(2 * round_trips.MAX_TRIES + batches):
            self._serve()
        self._catch_up(even_in_outage=True)

    def _serve(self) -> None:
        """Make one round trip for the jobs that are waiting, and one for the reads.

        Under gevent a signal's exception can land in either. Their callers are then answered as in an outage.
        """
        try:
            # A read that arrives during the jobs' round trip waits for the next run. Otherwise it would overtake the
            # jobs that arrived before it, and miss what they have settled.
            waiting_reads = len(self._reads)
            if self._jobs or self._to_send:
                self._serve_jobs(_take_batch(self._jobs, len(self._jobs)))
            if waiting_reads:
                self._serve_reads(_take_batch(self._reads, waiting_reads))
        finally:
            if self._jobs or self._reads or self._to_send:
                self._schedule_serve()

    def _serve_reads(self, reads: Sequence[_PendingRead]) -> None:
        records = None
        try:
            counters = [read.counter for read in reads]
            records = self._use(lambda backend: backend.read(counters, self.clock()))
        finally:
            for index, read in enumerate(reads):
                read.answer.set(records[index] if records else self._connection.error())

    def _serve_jobs(self, jobs: Sequence[_Job]) -> None:
        answered = None
        try:
            to_send = self._to_send
            self._to_send = []
            counters = list(to_send)
            for job in jobs:
                counters.extend(map(copy_of, job.lines))
            self._note_unsynced(counters)

            waited_s = time.monotonic() - jobs[0].queued_at if jobs else 0
            # A burst in a busy process queues too. Calling that an outage would lift the limits just when they matter.
            connection = self._connection
            max_wait_s = STORE_TIMEOUT_S if connection.slow else MAX_QUEUE_S
            if waited_s > max_wait_s and not connection.down:
                connection.begin_outage("it answers too slowly")

            answered = self._use(lambda backend: self._round_trip(backend, self._next_requests(jobs, backend), to_send))
        finally:
            self._advance(iter(jobs), answered=bool(answered))

    def _advance(self, jobs: Iterator[_Job], *, answered: bool) -> None:
        """Finish each job, or put it at the front of the queue if it needs another round trip.

        `jobs` is an iterator so that, after an interrupt, the remaining jobs can be advanced before it is raised again.
        """
        unfinished = []
        try:
            for job in jobs:
                job.requests = None
                try:
                    with USING_STORE:
                        if answered and job.round_trips:
                            job.requests = next(job.round_trips, None)
                        else:
                            self._decide_locally(job)
                finally:
                    if job.requests:
                        unfinished.append(job)
                    else:
                        with USING_STORE:
                            job.done()
        except (Exception, KeyboardInterrupt, SystemExit):
            self._advance(jobs, answered=answered)
            raise
        finally:
            self._jobs.extendleft(reversed(unfinished))

    def _next_requests(self, jobs: Sequence[_Job], backend: Backend) -> list[ReservationRequest]:
        """Return what the jobs ask for in the next round trip. A new job's round trips are planned here."""
        requests: list[ReservationRequest] = []
        for job in jobs:
            if job.round_trips is None:
                shards = round_trips.by_shard(job.lines, backend.shard_of)
                if job.need:
                    job.round_trips = round_trips.reserving(shards, job.need, self._send_soon)
                else:
                    job.round_trips = round_trips.publishing(shards)
                job.requests = next(job.round_trips)
            if job.requests:
                requests += job.requests
        return requests

    def _round_trip(
        self, backend: Backend, reservations: Sequence[ReservationRequest], other_counters: Iterable[SharedCounter]
    ) -> bool:
        """Send the reservations, with the states of their counters and of the others, and apply the responses.

        Return True, which `_use` tells from its None for an outage.
        """
        now = self.clock()
        with LOCK:
            requests = _shard_requests(backend, reservations, other_counters)
        self._sequence += 1
        responses = backend.execute(requests, self._sequence, now, self._lease_s)

        with LOCK:
            for request, response in zip(requests, responses, strict=True):
                apply_response(request, response)
                for counter in cast("Iterable[SharedCounter]", request.states):
                    if any(counter.reserved):  # Its lease will have to be renewed.
                        self._unsynced[counter] = None
                    else:
                        self._unsynced.pop(counter, None)
        return True

    def _decide_locally(self, job: _Job) -> None:
        """Answer a job from the last known figures, because the database has given no response."""
        with LOCK:
            if job.round_trips:
                job.round_trips.close()
            # If some line has taken its room, every shard has already agreed.
            if job.need and all(line.taken is None for line in job.lines):
                outages.reserve(job.lines, job.need, self._on_outage)
            rules.review(job.lines)

    def _send_soon(self, lines: Sequence[ReservationLine]) -> None:
        self._to_send.extend(map(copy_of, lines))

    def _note_unsynced(self, counters: Iterable[SharedCounter]) -> None:
        for counter in counters:
            if counter in self._unsynced or len(self._unsynced) < MAX_UNSYNCED:
                self._unsynced[counter] = None
            else:
                count_dropped("unsynced_budget_keys")

    def _sync(self, counters: Sequence[SharedCounter], *, even_in_outage: bool = False) -> None:
        """Send the counters' states, and bring their figures up to date.

        This raises no alert. An alert needs a turn to stand under, so one that comes due is left to the next call.
        """
        use = self._connection.use if even_in_outage else self._use
        for start in range(0, len(counters), MAX_BATCH):
            batch = counters[start : start + MAX_BATCH]
            answered = use(partial(self._round_trip, reservations=(), other_counters=batch))
            if not answered:
                return

    def _catch_up(self, *, even_in_outage: bool = False) -> None:
        """Renew the leases of calls in flight, and report what was spent in an outage."""
        uptime_s = uptime.seconds()
        current = [counter for counter in self._unsynced if counter.kept_until + GRACE_S > uptime_s]
        self._unsynced = dict.fromkeys(current)
        self._sync(current, even_in_outage=even_in_outage)


def _shard_requests(
    backend: Backend, reservations: Sequence[ReservationRequest], other_counters: Iterable[SharedCounter]
) -> list[ShardRequest]:
    """Return one request for each shard that has any of the counters. The caller holds the process lock."""
    by_shard: dict[Hashable, ShardRequest] = {}

    def add_state(counter: SharedCounter) -> ShardRequest:
        """Add a counter's state to the request for its shard, and return that request."""
        shard = backend.shard_of(counter.id)
        request = by_shard.get(shard)
        if request is None:
            request = ShardRequest({}, [])
            by_shard[shard] = request
        if counter not in request.states:
            request.states[counter] = counter.writer_state()
        return request

    for reservation in reservations:
        for line in reservation.lines:
            line.counter.budget = line.budget
            request = add_state(copy_of(line))
        request.reservations.append(reservation)  # All its lines are on one shard.
    for counter in other_counters:
        add_state(counter)
    return list(by_shard.values())


def _adopted_or_new(adopted: dict[CounterId, BudgetCounter], id_: CounterId) -> BudgetCounter:
    if id_ in adopted:
        return adopted.pop(id_)
    return SharedCounter(id_)


def _take_batch(queue: deque[T], count: int) -> list[T]:
    """Remove and return the first `count` items of a queue, or as many of them as fit in one round trip."""
    size = min(count, MAX_BATCH)
    return [queue.popleft() for _ in range(size)]


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls a method while its object lives, and does not keep that object alive."""
    reference = weakref.WeakMethod(method)

    def call_if_alive() -> None:
        alive = reference()
        if alive is not None:
            alive()

    return call_if_alive
