"""Plans the round trips of one reservation: one, unless its stop budgets lie on several shards of a cluster.

No script can span shards. So those shards are asked one after another to hold the room tentatively, and the room is
taken when all have agreed. A limit is therefore never passed, and a call that one budget refuses raises no alert on
another. A reservation across several stores works differently: see `routing_store.py`.
"""

from collections.abc import Callable, Generator, Hashable, Sequence

from ..._core.budget import METERED_DIMENSIONS, Need
from ..._support import LOCK
from .. import rules
from ..records import CounterId
from ..rules import ReservationLine
from .backend import ReservationRequest
from .copies import copy_of

MAX_TRIES = 10
"""How many times a reservation asks its shards while only other calls' tentative holds are in its way."""

_Lines = Sequence[ReservationLine]

RoundTrips = Generator[Sequence[ReservationRequest], None, None]
"""Yields the requests of each round trip, and is resumed when their lines have the answers. An outage closes it."""


def by_shard(lines: _Lines, shard_of: Callable[[CounterId], Hashable]) -> list[_Lines]:
    """Return the lines in groups, one for each shard."""
    if len(lines) == 1:
        return [lines]

    shards: dict[Hashable, list[ReservationLine]] = {}
    for line in lines:
        shard = shard_of(copy_of(line).id)
        shards.setdefault(shard, []).append(line)
    return list(shards.values())


def publishing(shards: Sequence[_Lines]) -> RoundTrips:
    """Yield the one round trip that sends the lines' counters to their shards and looks for alerts."""
    yield [ReservationRequest(lines) for lines in shards]


def reserving(shards: Sequence[_Lines], need: Need, send_soon: Callable[[_Lines], None]) -> RoundTrips:
    """Yield the round trips that take room on all the shards or on none.

    `send_soon` has some lines' counters sent with the store's next round trip, which this reservation does not wait
    for.
    """
    if len(shards) == 1:
        yield from _asking(shards, need, send_soon)
        return

    deciding = [lines for lines in shards if any(line.enforced for line in lines)]
    is_tentative = len(deciding) > 1
    if is_tentative:
        deciding.sort(key=lambda lines: _asking_order(lines, need))
    granted = yield from _asking(deciding, need, send_soon)
    if not granted:
        return

    # A shard that decided alone has taken its room. All other room is taken here, and its shards are told afterwards.
    untaken: list[ReservationLine] = []
    for lines in shards:
        if is_tentative or lines not in deciding:
            untaken += lines
    with LOCK:
        for line in untaken:
            rules.take(line, need.expected)

    if is_tentative:
        yield from publishing(shards)
    else:
        send_soon(untaken)


def _asking(
    shards: Sequence[_Lines], need: Need, send_soon: Callable[[_Lines], None]
) -> Generator[Sequence[ReservationRequest], None, bool]:
    """Yield a round trip to each shard in order, and return whether all have agreed.

    A single shard takes the room outright. Several only hold it, and the caller must take it before it next yields.
    """
    is_tentative = len(shards) > 1
    tries = 0
    while True:
        tries += 1
        held: list[ReservationLine] = []
        denied: list[ReservationLine] = []
        try:
            for lines in shards:
                yield [ReservationRequest(lines, need, is_tentative)]
                denied = [line for line in lines if line.denial]
                if denied:
                    break
                if is_tentative:
                    held += lines
        finally:
            # Before the counters' states are next sent, the holds are either gone for good or have been taken.
            _release(held, need)
        if not denied:
            return True

        send_soon(held)
        if tries >= MAX_TRIES or not all(_is_behind_a_hold(line) for line in denied):
            return False
        for line in denied:
            line.denial = None


def _asking_order(lines: _Lines, need: Need) -> tuple[bool, bool, str]:
    """Return the sort key of a shard's lines. The order avoids holds that a later shard's refusal would waste.

    A budget that will likely refuse comes first, and a budget that all tenants draw on comes last.
    """
    has_room = not any(rules.judge(line, need) for line in lines if line.enforced)
    counter = copy_of(lines[0])
    is_for_all = counter.key is None
    return has_room, is_for_all, counter.id.name


def _release(held: _Lines, need: Need) -> None:
    """Remove tentative holds from this process's copies of the counters."""
    for line in held:
        with LOCK:
            line.counter.reserved = line.counter.reserved.minus(need.expected)


def _is_behind_a_hold(line: ReservationLine) -> bool:
    """Return whether only a tentative hold is in a line's way, so that asking again may succeed.

    A count is reserved only tentatively, so the next round trips will show whether it is used.
    """
    denial = line.denial
    return denial is not None and denial.cause == "reserved" and denial.limit.dimension not in METERED_DIMENSIONS
