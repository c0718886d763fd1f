"""Keeps budget counters in Redis. The work is done by two scripts, whose requests and replies are laid out here."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from ..._core.budget import DIMENSIONS, NOTHING, POSITIONS, Amounts, Budget, warning_shares
from ..documents import DocumentRequest, Fields
from ..records import Change, CounterId, Record, StartFinder, budget_from, terms_of
from ..rules import Override, in_force, limits_for, warning_kinds
from . import redis_keys
from .backend import CLAIM_S, GRACE_S, CounterUpdate, LineResult, ShardRequest, ShardResponse, ttl_of
from .connection import Driver
from .redis_carry_over import CarryOver
from .redis_servers import RECORDS, RULES, RedisServers, ScriptCall

FORGET_S = 86400.0
"""How long Redis keeps the subtotal of a writer that has gone quiet. Its spend stays in the counter's total."""
SCAN_PAGE = 200
"""How many keys a scan handles at a time, so that no server is kept busy for long."""

_RECORD_FIELDS = (*DIMENSIONS, "changes", "refused", "terms")
_PERMISSION_ERROR = re.compile(r"NOPERM|no permissions|ACL failure|can't run this command")


def driver(url: str) -> Driver:
    """Return the driver for the Redis at a URL."""
    return Driver(name="Redis", connect=partial(RedisBackend, url), explain=_explain)


def _explain(error: Exception) -> str:
    """Describe an error without the server's own words, which can quote a password."""
    if _PERMISSION_ERROR.search(str(error)):
        return "its user lacks a permission"
    return type(error).__name__


class RedisBackend:
    """The `Backend` for one primary, Sentinel, a cluster, or shards behind one address."""

    def __init__(self, url: str) -> None:
        self._servers = RedisServers(url)
        self._carry_over = CarryOver(self._servers) if self._servers.hides_shards else None

    def shard_of(self, counter: CounterId) -> Hashable:
        # Each account is treated as a shard, as a proxy need not find a key's slot the way that a cluster does.
        return counter.account if self._servers.is_sharded else None

    def execute(
        self, requests: Sequence[ShardRequest], sequence: int, now: float, lease_s: float
    ) -> Sequence[ShardResponse]:
        if self._carry_over:
            counters: list[CounterId] = []
            for request in requests:
                counters += [state.id for state in request.states.values()]
            self._carry_over.move(counters, now)

        calls = [self._rules_call(request, sequence, now, lease_s) for request in requests]
        return [_response_from(reply) for reply in self._servers.run(calls)]

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        if self._carry_over:
            self._carry_over.move(counters, now)

        request = {"verb": "read", "fields": _RECORD_FIELDS}
        calls = [self._records_call(counter, request) for counter in counters]
        records = []
        for counter, reply in zip(counters, self._servers.run(calls), strict=True):
            counter_fields, override_fields = reply
            records.append(_record_from(counter, counter_fields, _overrides_from(override_fields, now)))
        return records

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        if self._carry_over:
            self._carry_over.move([counter], now)

        request = {
            "verb": "change",
            "change": change.verb,
            "overrides": {override.dimension: _override_text(override) for override in change.overrides},
            "dimensions": DIMENSIONS,
            "now": now,
            "grace_s": GRACE_S,
            "ttl_s": ttl_of(counter),
        }
        self._servers.run([self._records_call(counter, request)])

    def scan(self, name: str | None, now: float, start_of: StartFinder) -> Iterator[Record]:
        has_totals = self._current_counters(name, start_of)
        counters = list(has_totals)
        for first in range(0, len(counters), SCAN_PAGE):
            for record in self.read(counters[first : first + SCAN_PAGE], now):
                if has_totals[record.id] or record.overrides:
                    yield record

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        request = {"verb": "claim", "part": part, "value": value, "ttl_s": CLAIM_S}
        (reply,) = self._servers.run([ScriptCall(RECORDS, [redis_keys.claim_key(id_)], request)])
        # The reply is a flat list, in which each part is followed by its value.
        return dict(zip(reply[::2], reply[1::2], strict=True))

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        request = {"verb": "read", "fields": [part]}
        calls = [ScriptCall(RECORDS, [redis_keys.claim_key(id_)], request) for id_ in ids]
        found = []
        for id_, reply in zip(ids, self._servers.run(calls), strict=True):
            value = reply[0][0]  # of the only key's only field
            if value:
                found.append(id_)
        return found

    def use_document(self, request: DocumentRequest) -> Fields | None:
        script_request = {
            "verb": "document",
            "fields": dict(request.fields),
            "wanted": request.wanted,
            "ttl_s": request.ttl_s,
            "creates": request.creates,
        }
        (reply,) = self._servers.run([ScriptCall(RECORDS, [redis_keys.document_key(request.id)], script_request)])
        if reply is False:
            return None
        return dict(reply)

    def probe(self) -> None:
        self._servers.probe()

    def close(self) -> None:
        self._servers.close()

    def _current_counters(self, name: str | None, start_of: StartFinder) -> dict[CounterId, bool]:
        """Return the current counter of each stored account, with whether it has totals and not only overrides."""
        has_totals: dict[CounterId, bool] = {}
        for counter, is_overrides in self._stored_keys(name):
            start = start_of(counter.account)
            if is_overrides:
                has_totals.setdefault(counter._replace(start=start), False)
            elif counter.start == start:
                has_totals[counter] = True
        return has_totals

    def _stored_keys(self, name: str | None) -> Iterator[redis_keys.ParsedKey]:
        """Yield the keys of counters and of overrides, including those that are still to be carried over."""
        layouts = [self._servers.is_sharded]
        if self._carry_over:
            layouts.append(False)

        for sharded in layouts:
            for key in self._servers.scan(redis_keys.pattern_for(name, sharded), SCAN_PAGE):
                parsed = redis_keys.parse(key, sharded)
                if parsed:
                    yield parsed

    def _records_call(self, counter: CounterId, request: object) -> ScriptCall:
        """Return a call of `records.lua` on a counter and its overrides."""
        keys = redis_keys.keys_of(counter, self._servers.is_sharded)
        return ScriptCall(RECORDS, (keys.counter, keys.overrides), request)

    def _rules_call(self, request: ShardRequest, sequence: int, now: float, lease_s: float) -> ScriptCall:
        """Return the call of `rules.lua` for one shard's request. The head of that script describes the layout."""
        keys: list[str] = []
        states = []
        for state in request.states.values():
            keys += redis_keys.keys_of(state.id, self._servers.is_sharded)
            states.append(state[1:])  # The keys stand for its id.

        budgets, reservations = _encode_reservations(request)
        lease_ms = round(lease_s * 1000)
        forget_ms = round(FORGET_S * 1000)
        return ScriptCall(RULES, keys, (sequence, now, lease_ms, forget_ms, budgets, states, reservations))


def _encode_reservations(request: ShardRequest) -> tuple[list[object], list[object]]:
    """Return the `budgets` and the `reservations` of a request to `rules.lua`.

    A line names its state and its budget by their numbers, from 1, so that each is sent only once.
    """
    state_numbers = {counter: number for number, counter in enumerate(request.states, 1)}
    budget_numbers: dict[int, int] = {}  # by the budget's `id()`
    budgets: list[object] = []
    reservations: list[object] = []

    for lines, need, tentative in request.reservations:
        encoded_lines: list[object] = []
        for line in lines:
            state_number = state_numbers[line.counter]
            budget_number = budget_numbers.get(id(line.budget))
            if budget_number is None:
                budgets.append(_encode_budget(line.budget))
                budget_number = len(budgets)
                budget_numbers[id(line.budget)] = budget_number

            if need:
                refused_under = line.refused_under or False  # Lua would take a JSON null for true.
                encoded_lines.append((state_number, budget_number, line.enforced, line.wrapping_up, refused_under))
            else:
                encoded_lines.append((state_number, budget_number))

        if need:
            reservations.append((encoded_lines, need.expected, need.least, tentative))
        else:
            reservations.append((encoded_lines,))
    return budgets, reservations


@lru_cache(maxsize=1024)
def _encode_budget(budget: Budget) -> object:
    limits = []
    for limit in limits_for(budget):
        dimension_number = POSITIONS[limit.dimension] + 1
        limits.append((dimension_number, limit.max, limit.warn, limit.soft_max))

    fields = [limits, warning_shares(budget)[0], budget.keep_back, terms_of(budget)]
    shares = list(warning_kinds(budget).items())
    if shares:
        fields.append(shares)
    return fields


def _response_from(reply: list[Any]) -> ShardResponse:
    """Return the response in a reply of `rules.lua`, where 0 stands for amounts that are all zero."""
    at_ms, encoded_updates, encoded_results = reply
    updates = []
    for spent, reserved, stalled, changes, overrides in encoded_updates:
        update = CounterUpdate(
            Amounts._make(spent) if spent else NOTHING,
            Amounts._make(reserved) if reserved else NOTHING,
            Amounts._make(stalled) if stalled else NOTHING,
            changes,
            tuple(map(Override._make, overrides)),
        )
        updates.append(update)

    results = list(map(LineResult._make, encoded_results))
    return ShardResponse(at_ms, updates, results)


def _record_from(counter: CounterId, fields: Sequence[Any], overrides: tuple[Override, ...]) -> Record:
    """Return the record for a counter's `_RECORD_FIELDS`. A field that is not stored comes as False."""
    *amounts, changes, refused, terms = fields
    used = Amounts._make([int(amount) for amount in amounts])
    budget = budget_from(counter.name, counter.per, counter.window, terms)
    return Record(counter, used, overrides, int(changes), refused or None, budget)


def _override_text(override: Override) -> str:
    """Return an override as Redis stores it: its limit, and then its end if it has one."""
    if override.until:
        return f"{override.max} {override.until:.3f}"
    return str(override.max)


def _overrides_from(fields: Sequence[Any], now: float) -> tuple[Override, ...]:
    """Return the overrides that are in force, given the `_RECORD_FIELDS` of an account's hash of overrides."""
    overrides = []
    for dimension, text in zip(DIMENSIONS, fields, strict=False):
        if text:
            maximum, _, until = text.partition(" ")
            overrides.append(Override(dimension, int(maximum), float(until) if until else None))
    return in_force(overrides, now)
