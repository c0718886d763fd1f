"""Decides in this process which work may go ahead while its store cannot be reached."""

from collections.abc import Sequence

from ..._core.budget import NOTHING, POSITIONS, Need
from .. import rules
from ..rules import Denial, ReservationLine
from .copies import copy_of

RATIONS_IN_A_LIMIT = 20
"""Under `on_outage="ration"`, a process may spend one part in this many of each limit."""

LOG_MESSAGES = {
    "ration": "this process may spend a twentieth of each stop limit, and then refuses calls",
    "refuse": "stop budgets refuse calls",
    "local": "budgets go on in this process",
}
"""What the log says will happen during an outage, for each value of `on_outage`."""


def reserve(lines: Sequence[ReservationLine], need: Need, on_outage: str) -> None:
    """Take room from every counter or from none, as `rules.reserve` does, but by the last known figures."""
    for line in lines:
        counter = copy_of(line)
        # Other processes' reservations are dropped, as we could not learn of their release.
        counter.reserved_elsewhere = NOTHING
        counter.stalled_elsewhere = NOTHING
        if counter.outage_start is None:
            counter.outage_start = counter.used.plus(counter.reserved)
        line.denial = _judge(line, need, on_outage) if line.enforced else None

    if not any(line.denial for line in lines):
        for line in lines:
            rules.take(line, need.expected)


def _judge(line: ReservationLine, need: Need, on_outage: str) -> Denial | None:
    if on_outage == "refuse":
        return Denial(line.limits[0], "outage")

    denial = rules.judge(line, need)
    if on_outage == "local":
        return denial
    if denial is None:
        return _judge_ration(line, need)
    if denial.cause == "reserved":  # No call waits in an outage.
        return Denial(denial.limit, "outage")
    return denial


def _judge_ration(line: ReservationLine, need: Need) -> Denial | None:
    """Deny work that would take this process past its share of a limit. The first work of an outage always fits."""
    counter = copy_of(line)
    assert counter.outage_start is not None
    taken_in_outage = counter.used.plus(counter.reserved).minus(counter.outage_start)

    for limit in line.limits:
        position = POSITIONS[limit.dimension]
        ration = limit.max // RATIONS_IN_A_LIMIT
        taken = taken_in_outage[position]
        wanted = need.expected[position] if counter.reserved[position] else need.least[position]
        if wanted and taken > 0 and taken + wanted > ration:
            return Denial(limit, "outage")
    return None
