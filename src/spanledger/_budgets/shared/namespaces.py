"""Keeps the deployments that share a store apart, by putting a namespace before each key and claim."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

from ..records import Change, CounterId, Record
from .backend import Answer, Backend, Exchange
from .connection import Driver

_MARK = "\x1f"  # stands before and after a namespace, which is printable


def within(namespace: str | None, driver: Driver) -> Driver:
    """Return a driver that sees only this namespace. With none, keys are stored as they are."""
    prefix = f"{_MARK}{namespace}{_MARK}" if namespace else ""
    return driver._replace(connect=lambda: cast(Backend, _Namespaced(driver.connect(), prefix)))


class _Namespaced:
    """A `Backend` that adds a prefix to what it stores, and takes it off what it reads."""

    def __init__(self, backend: Backend, prefix: str) -> None:
        self._backend = backend
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def shard_of(self, counter: CounterId) -> Hashable:
        return self._backend.shard_of(self._stored(counter))

    def exchange(self, exchanges: Sequence[Exchange], sequence: int, now: float, lease_s: float) -> Sequence[Answer]:
        if self._prefix:
            exchanges = [self._stored_exchange(exchange) for exchange in exchanges]
        return self._backend.exchange(exchanges, sequence, now, lease_s)

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        records = self._backend.read([self._stored(counter) for counter in counters], now)
        return [record._replace(id=counter) for counter, record in zip(counters, records, strict=True)]

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        self._backend.change(self._stored(counter), change, now)

    def scan(self, name: str | None, now: float) -> Iterator[Record]:
        for record in self._backend.scan(name, now):
            key = record.id.key or ""
            if self._prefix and key.startswith(self._prefix):
                yield record._replace(id=record.id._replace(key=key.removeprefix(self._prefix) or None))
            elif not self._prefix and not key.startswith(_MARK):
                yield record

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        return self._backend.claim(self._prefix + id_, part, value)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        found = self._backend.claimed([self._prefix + id_ for id_ in ids], part)
        return [id_.removeprefix(self._prefix) for id_ in found]

    def _stored(self, counter: CounterId) -> CounterId:
        if not self._prefix:
            return counter
        return counter._replace(key=self._prefix + (counter.key or ""))

    def _stored_exchange(self, exchange: Exchange) -> Exchange:
        statements = exchange.statements.items()
        stored = {counter: statement._replace(id=self._stored(statement.id)) for counter, statement in statements}
        return exchange._replace(statements=stored)
