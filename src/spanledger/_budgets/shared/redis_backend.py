"""Budget counters in Redis."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from ..._core.budget import DIMENSIONS, NOTHING, POSITIONS, Amounts, Budget
from ..records import Change, CounterId, Record, budget_from, span_of, terms_of
from ..rules import Override, in_force, limits_for
from . import redis_keys
from .backend import CLAIM_S, GRACE_S, Answer, Exchange, Figures, Finding, ttl_of
from .connection import Driver
from .redis_carry_over import CarryOver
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
    """The `Backend` for one primary, Sentinel, a cluster, or shards behind one address."""

    def __init__(self, url: str) -> None:
        self._servers = RedisServers(url)
        self._carry_over = CarryOver(self._servers) if self._servers.hides_shards else None

    def shard_of(self, counter: CounterId) -> Hashable:
        """Each account stands for a shard, as a proxy need not find a key's slot the way that a cluster does."""
        return self._servers.is_sharded and counter.account

    def exchange(self, exchanges: Sequence[Exchange], sequence: int, now: float, lease_s: float) -> Sequence[Answer]:
        self._prepare((statement.id for each in exchanges for statement in each.statements.values()), now)
        head = sequence, now, round(lease_s * 1000), round(FORGET_S * 1000)
        return [*map(_answer, self._servers.run([self._call(exchange, head) for exchange in exchanges]))]

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        self._prepare(counters, now)
        request = {"verb": "read", "fields": _FIELDS}
        calls = [Call(RECORDS, (keys.counter, keys.overrides), request) for keys in map(self._keys, counters)]
        replies = zip(counters, self._servers.run(calls), strict=True)
        return [_record(counter, fields, _overrides(overrides, now)) for counter, (fields, overrides) in replies]

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        self._prepare([counter], now)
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
            "ttl_s": ttl_of(counter),
        }
        self._servers.run([Call(RECORDS, (keys.counter, keys.overrides), request)])

    def scan(self, name: str | None, now: float) -> Iterator[Record]:
        start_of = lru_cache(None)(lambda per, window: span_of(per, window, now)[0])
        has_totals: dict[CounterId, bool] = {}
        for counter, is_overrides in self._stored(name):
            start = start_of(counter.per, counter.window)
            if is_overrides:
                has_totals.setdefault(counter._replace(start=start), False)
            elif counter.start == start:
                has_totals[counter] = True
        counters = list(has_totals)
        for first in range(0, len(counters), SCAN_PAGE):  # A page at a time, so that no server is kept busy for long.
            for record in self.read(counters[first : first + SCAN_PAGE], now):
                if has_totals[record.id] or record.overrides:
                    yield record

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        request = {"verb": "claim", "part": part, "value": value, "ttl_s": CLAIM_S}
        (fields,) = self._servers.run([Call(RECORDS, [redis_keys.claim_key(id_)], request)])
        return dict(zip(fields[::2], fields[1::2], strict=True))

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        request = {"verb": "read", "fields": [part]}
        found = self._servers.run([Call(RECORDS, [redis_keys.claim_key(id_)], request) for id_ in ids])
        return [id_ for id_, [[value]] in zip(ids, found, strict=True) if value]

    def probe(self) -> None:
        self._servers.probe()

    def close(self) -> None:
        self._servers.close()

    def _keys(self, counter: CounterId) -> redis_keys.Keys:
        return redis_keys.keys_of(counter, self._servers.is_sharded)

    def _prepare(self, counters: Iterable[CounterId], now: float) -> None:
        if self._carry_over:
            self._carry_over.move(counters, now)

    def _stored(self, name: str | None) -> Iterator[tuple[CounterId, bool]]:
        """Yield what `redis_keys.parse` makes of each key, also of those that are still to be carried over."""
        layouts = (True, False) if self._carry_over else (self._servers.is_sharded,)
        for sharded in layouts:
            for key in self._servers.scan(redis_keys.pattern_for(name, sharded), SCAN_PAGE):
                parsed = redis_keys.parse(key, sharded)
                if parsed:
                    yield parsed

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
        return Call(RULES, [key for of_counter in keys for key in of_counter], request)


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
            _amounts(stalled) if stalled else NOTHING,
            changes,
            tuple(map(Override._make, overrides)) if overrides else (),
        )
        for spent, reserved, stalled, changes, overrides in counters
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
