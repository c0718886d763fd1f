"""Keeps budget counters in this process."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

from .._core.budget import NOTHING, Budget, Need
from .._support import LOCK, Completion, count_dropped
from . import rules, uptime
from .counters import CounterTable, next_sweep_size
from .documents import Answer, DocumentRequest
from .records import Change, CounterId, Record
from .rules import BudgetCounter, Override, ReservationLine
from .store import INTERNAL_PREFIX, Done

MAX_CLAIMS = 50_000
MAX_DOCUMENTS = 50_000


def _plain_counter(id_: CounterId) -> BudgetCounter:
    return BudgetCounter(id_.key)


class MemoryStore:
    """The `Store` for one process. It runs the rules under the process lock, and answers at once."""

    def __init__(self, make_counter: Callable[[CounterId], BudgetCounter] = _plain_counter) -> None:
        self.clock: Callable[[], float] = time.time
        self._make_counter = make_counter
        self._counters = CounterTable(self._new_counter, are_copies=False)
        self._overrides: dict[CounterId, tuple[Override, ...]] = {}  # by account
        self._sweep_size = next_sweep_size(0)
        self._claims: OrderedDict[str, dict[str, str]] = OrderedDict()  # each id's parts, least recently claimed first
        # Each document's fields, and the uptime at which it expires. The least recently used comes first.
        self._documents: OrderedDict[str, tuple[dict[str, str], float]] = OrderedDict()

    def store_of(self, budget: Budget) -> "MemoryStore":
        return self

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return self._counters.get(budget, key, self.clock())

    def known_counters(self) -> list[BudgetCounter]:
        return self._counters.current(self.clock())

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        with LOCK:
            rules.reserve(lines, need)
            rules.review(lines)
        done()

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        with LOCK:
            for line in lines:
                line.counter.used = rules.not_negative(line.counter.used)
            rules.review(lines)
        done()

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        done()

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        answer: Completion[Record | ConnectionError] = Completion()
        return answer.set(self._record(counter))

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        now = self.clock()
        with LOCK:
            before = self._overrides.pop(counter.account, ())
            overrides = change.applied_to(before)
            self._sweep_overrides(now)
            if overrides:
                self._overrides[counter.account] = overrides

            found = self._counters.find(counter, now)
            if found is not None:
                found.overrides = overrides
                found.note_change(is_reset=change.verb == "reset")
        return self.read(counter)

    def scan(self, name: str | None) -> Iterable[Record]:
        now = self.clock()
        ids: dict[CounterId, CounterId] = {}  # For each account, an id that has the calendar which it used last.
        with LOCK:
            for id_, counter in self.current_counters().items():
                if not id_.window or id_.end == counter.expires:
                    ids[id_.account] = id_
            for account, overrides in self._overrides.items():
                if rules.in_force(overrides, now):
                    ids.setdefault(account, account)

        records = []
        for account, id_ in ids.items():
            is_wanted = name is None or account.name == name
            if is_wanted and not account.name.startswith(INTERNAL_PREFIX):
                records.append(self._record(id_.in_window_at(now)))
        return records

    def claim(self, id_: str, part: str, value: str, timeout_s: float = 0) -> Mapping[str, str]:
        with LOCK:
            parts = self._claims.setdefault(id_, {})
            parts.setdefault(part, value)
            self._claims.move_to_end(id_)
            if len(self._claims) > MAX_CLAIMS:
                count_dropped("charged_ids")
                self._claims.popitem(last=False)
            return dict(parts)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return [id_ for id_ in ids if part in self._claims.get(id_, ())]

    def use_document(self, request: DocumentRequest) -> Completion[Answer]:
        answer: Completion[Answer] = Completion()
        now = uptime.seconds()
        with LOCK:
            fields, expires = self._documents.pop(request.id, ({}, now))
            if expires <= now:
                fields = {}
                if not request.creates:
                    return answer.set(None)

            fields.update(request.fields)
            if request.ttl_s is not None:
                expires = now + request.ttl_s
            if expires > now:
                self._documents[request.id] = (fields, expires)
            if len(self._documents) > MAX_DOCUMENTS:
                count_dropped("documents")
                self._documents.popitem(last=False)
            return answer.set(request.wanted_of(fields))

    def flush(self) -> None:
        pass

    def after_fork(self) -> None:
        for _, counter in self._counters.items():
            counter.reserved = NOTHING
            counter.stalled = NOTHING

    def current_counters(self) -> dict[CounterId, BudgetCounter]:
        """Return the counters whose window has not ended. The caller holds the process lock."""
        now = self.clock()
        return {id_: counter for id_, counter in self._counters.items() if counter.expires > now}

    def overrides_by_account(self) -> dict[CounterId, tuple[Override, ...]]:
        """Return each account's overrides. The caller holds the process lock."""
        return dict(self._overrides)

    def _new_counter(self, id_: CounterId) -> BudgetCounter:
        counter = self._make_counter(id_)
        counter.overrides = self._overrides.get(id_.account, ())
        return counter

    def _sweep_overrides(self, now: float) -> None:
        """Forget the accounts whose overrides have all ended, if the table has grown enough since the last sweep."""
        if len(self._overrides) < self._sweep_size:
            return
        self._overrides = {
            account: overrides for account, overrides in self._overrides.items() if rules.in_force(overrides, now)
        }
        self._sweep_size = next_sweep_size(len(self._overrides))

    def _record(self, id_: CounterId) -> Record:
        now = self.clock()
        with LOCK:
            counter = self._counters.find(id_, now) or BudgetCounter()
            overrides = self._overrides.get(id_.account, ())
            return Record(
                id=id_,
                used=counter.used,
                overrides=rules.in_force(overrides, now),
                changes=counter.changes,
                refused=counter.refused,
                budget=counter.budget,
            )
