"""The round trips that one reservation takes: one, unless its stop budgets lie on several shards of a cluster.

No script can span shards. So those are asked in turn to hold the room tentatively, and it is taken when all have
agreed. A limit is therefore never passed, and a call that one budget refuses raises no alert on another.
"""

from collections.abc import Callable, Generator, Hashable, Sequence

from ..._core.budget import METERED, Need
from ..._support import LOCK
from .. import rules
from ..records import CounterId
from ..rules import ReservationLine
from .backend import Ask
from .copies import copy_of

MAX_TRIES = 10

Lines = Sequence[ReservationLine]
Steps = Generator[Sequence[Ask], None, None]
"""Yields the asks of each round trip, and is resumed when their lines have the answers. An outage closes it."""


def by_shard(lines: Lines, shard_of: Callable[[CounterId], Hashable]) -> list[Lines]:
    if len(lines) == 1:
        return [lines]
    shards: dict[Hashable, list[ReservationLine]] = {}
    for line in lines:
        shards.setdefault(shard_of(copy_of(line).id), []).append(line)
    return list(shards.values())


def publishing(shards: Sequence[Lines]) -> Steps:
    yield [Ask(lines) for lines in shards]


def reserving(shards: Sequence[Lines], need: Need, restate: Callable[[Lines], None]) -> Steps:
    """`restate` has lines sent to the store soon, with nobody waiting."""
    stops = [*shards] if len(shards) == 1 else [lines for lines in shards if any(line.enforced for line in lines)]
    if tentative := len(stops) > 1:
        stops.sort(key=lambda lines: _order(lines, need))
    for tries_left in reversed(range(MAX_TRIES)):
        held: list[ReservationLine] = []
        denied: list[ReservationLine] = []
        try:
            for lines in stops:
                yield [Ask(lines, need, tentative)]
                if denied := [line for line in lines if line.denial]:
                    break
                held += lines if tentative else ()
        finally:
            # Before the next statement is made, the holds are either gone for good or have been taken.
            _release(held, need)
        if not denied:
            break
        restate(held)
        if not (tries_left and all(map(_is_only_held_up, denied))):
            return
        for line in denied:
            line.denial = None
    if len(shards) == 1:
        return
    untaken = [line for lines in shards if tentative or lines not in stops for line in lines]
    with LOCK:
        for line in untaken:
            rules.take(line, need.expected)
    if tentative:
        yield from publishing(shards)
    else:
        restate(untaken)


def _order(lines: Lines, need: Need) -> tuple[bool, bool, str]:
    """A budget that will likely refuse comes first, and one that all tenants draw on last, to spare vain holds."""
    has_room = not any(rules.judge(line, need) for line in lines if line.enforced)
    return has_room, lines[0].counter.key is None, copy_of(lines[0]).id.name


def _release(held: Lines, need: Need) -> None:
    for line in held:
        with LOCK:
            line.counter.reserved = line.counter.reserved.minus(need.expected)


def _is_only_held_up(line: ReservationLine) -> bool:
    """A count is reserved only tentatively, so the next round trips will show whether it is used."""
    return line.denial is not None and line.denial.cause == "reserved" and line.denial.limit.dimension not in METERED
