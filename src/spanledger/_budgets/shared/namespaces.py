"""Keeps the deployments that share a store apart, by putting a namespace before each key, claim and document."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from ..documents import DocumentRequest, Fields
from ..records import Change, CounterId, Record, StartFinder
from .backend import Backend, ShardRequest, ShardResponse
from .connection import Driver

_DELIMITER = "\x1f"  # stands before and after a namespace, which is printable and so cannot contain it


def within(namespace: str | None, driver: Driver) -> Driver:
    """Return a driver that sees only this namespace. With none, keys are stored as they are."""
    prefix = f"{_DELIMITER}{namespace}{_DELIMITER}" if namespace else ""
    return driver._replace(connect=lambda: _NamespacedBackend(driver.connect(), prefix))


class _NamespacedBackend:
    """A `Backend` that adds a prefix to what it stores, and takes the prefix off what it reads."""

    def __init__(self, backend: Backend, prefix: str) -> None:
        self._backend = backend
        self._prefix = prefix

    def shard_of(self, counter: CounterId) -> Hashable:
        return self._backend.shard_of(self._stored_id(counter))

    def execute(
        self, requests: Sequence[ShardRequest], sequence: int, now: float, lease_s: float
    ) -> Sequence[ShardResponse]:
        if self._prefix:
            requests = [self._with_stored_ids(request) for request in requests]
        return self._backend.execute(requests, sequence, now, lease_s)

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        records = self._backend.read([self._stored_id(counter) for counter in counters], now)
        return [record._replace(id=counter) for counter, record in zip(counters, records, strict=True)]

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        self._backend.change(self._stored_id(counter), change, now)

    def scan(self, name: str | None, now: float, start_of: StartFinder) -> Iterator[Record]:
        for record in self._backend.scan(name, now, start_of):
            stored_key = record.id.key or ""
            if not self._prefix:
                if not stored_key.startswith(_DELIMITER):
                    yield record
            elif stored_key.startswith(self._prefix):
                key = stored_key.removeprefix(self._prefix) or None
                yield record._replace(id=record.id._replace(key=key))

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        return self._backend.claim(self._prefix + id_, part, value)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        found = self._backend.claimed([self._prefix + id_ for id_ in ids], part)
        return [id_.removeprefix(self._prefix) for id_ in found]

    def use_document(self, request: DocumentRequest) -> Fields | None:
        return self._backend.use_document(request._replace(id=self._prefix + request.id))

    def probe(self) -> None:
        self._backend.probe()

    def close(self) -> None:
        self._backend.close()

    def _stored_id(self, counter: CounterId) -> CounterId:
        if not self._prefix:
            return counter
        return counter._replace(key=self._prefix + (counter.key or ""))

    def _with_stored_ids(self, request: ShardRequest) -> ShardRequest:
        states = {counter: state._replace(id=self._stored_id(state.id)) for counter, state in request.states.items()}
        return ShardRequest(states, request.reservations)
