"""Budget counters in Redis."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from ..._core.budget import DIMENSIONS, NOTHING, POSITIONS, Amounts, Budget
from ..records import Change, CounterId, Record, budget_from, span_of, terms_of
from ..rules import Override, in_force, limits_for
from . import redis_keys
from .backend import CLAIM_S, GRACE_S, Answer, Exchange, Figures, Finding
from .connection import Driver
from .redis_servers import RECORDS, RULES, Call, RedisServers

FORGET_S = 86400.0  # how long Redis keeps the line of a writer that has gone quiet; its spend stays in the total
SCAN_PAGE = 200

_FIELDS = (*DIMENSIONS, "changes", "refused", "terms")
_amounts = Amounts._make


def driver(url: str) -> Driver:
    return Driver("Redis", partial(RedisBackend, url), _explain)


def _explain(error: Exception) -> str:
    """Not in the server's words, which can quote a password."""
    denied = re.search(r"NOPERM|no permissions|ACL failure|can't run this command", str(error))
    return "its user lacks a permission" if denied else type(error).__name__


class RedisBackend:
    """The `Backend` for one primary, Sentinel or a cluster."""

    def __init__(self, url: str) -> None:
        self._servers = RedisServers(url)

    def shard_of(self, counter: CounterId) -> Hashable:
        return self._servers.is_cluster and self._keys(counter).slot

    def exchange(self, exchanges: Sequence[Exchange], sequence: int, now: float, lease_s: float) -> Sequence[Answer]:
        head = sequence, now, round(lease_s * 1000), round(FORGET_S * 1000)
        return [*map(_answer, self._servers.run([self._call(exchange, head) for exchange in exchanges]))]

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        request = {"verb": "read", "fields": _FIELDS}
        calls = [
            Call(RECORDS, keys.slot, (keys.counter, keys.overrides), request) for keys in map(self._keys, counters)
        ]
        replies = zip(counters, self._servers.run(calls), strict=True)
        return [_record(counter, fields, _overrides(overrides, now)) for counter, (fields, overrides) in replies]

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        keys = self._keys(counter)
        request = {
            "verb": "change",
            "change": change.verb,
            "overrides": {
                name: f"{most} {until:.3f}" if until else str(most) for name, most, until in change.overrides
            },
            "dimensions": DIMENSIONS,
            "now": now,
            "grace_s": GRACE_S,
            "ttl_s": round(span_of(counter.per, counter.window, now)[1] - now) + GRACE_S,
        }
        self._servers.run([Call(RECORDS, keys.slot, (keys.counter, keys.overrides), request)])

    def scan(self, name: str | None, now: float) -> Iterator[Record]:
        start_of = lru_cache(None)(lambda per, window: span_of(per, window, now)[0])
        counters: dict[CounterId, Sequence[Any]] = {}  # A scan can give a key twice.
        overrides: dict[CounterId, tuple[Override, ...]] = {}
        for key, fields in self._hashes(redis_keys.pattern_for(name, self._servers.is_cluster)):
            if parsed := redis_keys.parse(key, self._servers.is_cluster):
                counter, is_overrides = parsed
                start = start_of(counter.per, counter.window)
                if is_overrides and (found := _overrides(fields, now)):
                    overrides[counter._replace(start=start)] = found
                elif not is_overrides and counter.start == start:
                    counters[counter] = fields
        for counter, fields in counters.items():
            yield _record(counter, fields, overrides.pop(counter, ()))
        yield from (Record(counter, overrides=found) for counter, found in overrides.items())

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        key, slot = redis_keys.claim_key(id_, self._servers.is_cluster)
        request = {"verb": "claim", "part": part, "value": value, "ttl_s": CLAIM_S}
        (fields,) = self._servers.run([Call(RECORDS, slot, [key], request)])
        return dict(zip(fields[::2], fields[1::2], strict=True))

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        keys = (redis_keys.claim_key(id_, self._servers.is_cluster) for id_ in ids)
        found = self._servers.run(
            [Call(RECORDS, slot, [key], {"verb": "read", "fields": [part]}) for key, slot in keys]
        )
        return [id_ for id_, [[value]] in zip(ids, found, strict=True) if value]

    def probe(self) -> None:
        """Runs the script itself: a Redis that is failing over answers PING, yet holds back every write."""
        nothing = 0, 0, 0, 0, (), (), ()
        self._servers.run([Call(RULES, slot, (), nothing) for slot in self._servers.one_slot_of_each()])

    def close(self) -> None:
        self._servers.close()

    def _keys(self, counter: CounterId) -> redis_keys.Keys:
        return redis_keys.keys_of(counter, self._servers.is_cluster)

    def _call(self, exchange: Exchange, head: tuple[object, ...]) -> Call:
        """Lines name their statement and their budget by number, from 1. Lua's JSON has no null, so that is false."""
        numbers = {counter: number for number, counter in enumerate(exchange.statements, 1)}
        budgets: dict[int, tuple[int, object]] = {}
        asks = []
        for lines, need, tentative in exchange.asks:
            described = []
            for line in lines:
                if (budget := budgets.get(id(line.budget))) is None:
                    budget = budgets[id(line.budget)] = len(budgets) + 1, _describe(line.budget)
                manner = (line.enforced, line.wrapping_up, line.refused_under or False) if need else ()
                described.append((numbers[line.counter], budget[0], *manner))
            asks.append((described, *need, tentative) if need else (described,))
        keys = [self._keys(statement.id) for statement in exchange.statements.values()]
        statements = [statement[1:] for statement in exchange.statements.values()]
        request = *head, [budget for _, budget in budgets.values()], statements, asks
        return Call(RULES, keys[0].slot, [key for of_counter in keys for key in of_counter[:3]], request)

    def _hashes(self, pattern: str) -> Iterator[tuple[str, Sequence[Any]]]:
        """A page at a time from each primary, so that none is kept busy for long."""
        request = {"verb": "scan", "pattern": pattern, "count": SCAN_PAGE, "fields": _FIELDS}
        cursors = dict.fromkeys(self._servers.one_slot_of_each(), "0")
        while cursors:
            pages = self._servers.run(
                [Call(RECORDS, slot, (), request | {"cursor": at}) for slot, at in cursors.items()]
            )
            cursors = {slot: page[0] for slot, page in zip(cursors, pages, strict=True) if page[0] != "0"}
            for page in pages:
                yield from page[1:]


@lru_cache(maxsize=1024)
def _describe(budget: Budget) -> object:
    limits = [(POSITIONS[dimension] + 1, *figures) for dimension, *figures in limits_for(budget)]
    return limits, budget.warn_at, budget.keep_back, terms_of(budget)


def _answer(reply: list[Any]) -> Answer:
    at_ms, counters, findings = reply
    figures = [
        Figures(
            _amounts(spent) if spent else NOTHING,
            _amounts(reserved) if reserved else NOTHING,
            changes,
            tuple(map(Override._make, overrides)) if overrides else (),
        )
        for spent, reserved, changes, overrides in counters
    ]
    return Answer(at_ms, figures, [*map(Finding._make, findings)])


def _record(counter: CounterId, fields: Sequence[Any], overrides: tuple[Override, ...]) -> Record:
    *used, changes, refused, terms = fields
    budget = budget_from(counter.name, counter.per, counter.window, terms)
    return Record(counter, _amounts([int(amount) for amount in used]), overrides, int(changes), refused or None, budget)


def _overrides(fields: Sequence[Any], now: float) -> tuple[Override, ...]:
    stored = ((dimension, *text.partition(" ")) for dimension, text in zip(DIMENSIONS, fields, strict=False) if text)
    return in_force(
        (Override(name, int(most), float(until) if until else None) for name, most, _, until in stored), now
    )
