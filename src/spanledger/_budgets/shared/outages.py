"""Decides in this process which work may go ahead while its store is out."""

from collections.abc import Sequence

from ..._core.budget import NOTHING, POSITIONS, Need
from .. import rules
from ..rules import Denial, ReservationLine
from .copies import copy_of

RATIONS_IN_A_LIMIT = 20

MEANWHILE = {
    "ration": "this process may spend a twentieth of each stop limit, and then refuses calls",
    "refuse": "stop budgets refuse calls",
    "local": "budgets go on in this process",
}
"""What the log says of each value of `on_outage`."""


def reserve(lines: Sequence[ReservationLine], need: Need, on_outage: str) -> None:
    """Take room from every counter or from none, as `rules.reserve` does, but by the last known figures."""
    for line in lines:
        counter = copy_of(line)
        counter.reserved_elsewhere = counter.stalled_elsewhere = NOTHING  # No word of their release could arrive.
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
    drawn = counter.used.plus(counter.reserved).minus(counter.outage_start)
    for limit in line.limits:
        at = POSITIONS[limit.dimension]
        wanted = need.expected[at] if counter.reserved[at] else need.least[at]
        if wanted and drawn[at] > 0 and drawn[at] + wanted > limit.max // RATIONS_IN_A_LIMIT:
            return Denial(limit, "outage")
    return None
