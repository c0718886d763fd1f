"""Sums spend and counts turns for each group of a grouping."""

from typing import NamedTuple

from .._core.facts import PICO
from . import period
from .grouping import ID_KEYS, TIME_KEYS, TURN_KEYS, Grouping, GroupKey
from .span import Span
from .spend import Spend, SpendSum, add_up

_SPARE_GROUPS = 1000  # So many groups gather beyond twice those shown, so that they are not sorted for each trace.


class Group(NamedTuple):
    """The spend of the calls that have one key, and the number of outermost turns that those calls are in."""

    key: GroupKey
    spend: Spend
    turns: int
    turn_spend: Spend  # the part of `spend` that is in a turn

    @property
    def spend_per_turn(self) -> Spend | None:
        """The spend in turns with its cost divided among them, or None if the group has no turn."""
        if not self.turns:
            return None
        return self.turn_spend._replace(cost=self.turn_spend.cost // self.turns)

    @property
    def cost_per_turn_usd(self) -> float | None:
        """The mean cost of the group's turns in dollars, or None if it has no turn or their cost is unknown."""
        if not self.turns or self.turn_spend.cost_usd is None:
            return None
        return self.turn_spend.cost / self.turns / PICO


class LeadingGroups(NamedTuple):
    """The groups that get a row each, and a sum of the others."""

    groups: list[Group]
    other_count: int
    other_spend: Spend


class _GroupSum:
    """The running figures of one group. The calls of one turn must be added together."""

    __slots__ = ("_in_turns", "_latest_turn", "_outside_turns", "_turns")

    def __init__(self) -> None:
        self._in_turns = SpendSum()
        self._outside_turns = SpendSum()
        self._turns = 0
        self._latest_turn = 0

    def add(self, spend: Spend, turn_number: int | None) -> None:
        if turn_number is None:
            self._outside_turns.add(spend)
        else:
            self._in_turns.add(spend)
            self.count_turn(turn_number)

    def count_turn(self, turn_number: int) -> None:
        if turn_number != self._latest_turn:
            self._latest_turn = turn_number
            self._turns += 1

    def as_group(self, key: GroupKey) -> Group:
        turn_spend = self._in_turns.value
        return Group(key, add_up([turn_spend, self._outside_turns.value]), self._turns, turn_spend)


class GroupTotals:
    """The running total of each group of a grouping. Spans must be added depth first, one trace after another.

    `max_shown` is the number of groups that the report will show, or None for all. If no group reaches beyond one
    trace, those of earlier traces cannot grow, so those behind the first `max_shown` are merged to save memory.
    """

    def __init__(self, grouping: Grouping, max_shown: int | None = None) -> None:
        self.grouping = grouping
        self._max_kept = None if set(ID_KEYS).isdisjoint(grouping.names) else max_shown
        self._shows_idle_turns = set(grouping.names) <= set(TURN_KEYS)
        self._sums: dict[GroupKey, _GroupSum] = {}
        self._merged_sum = SpendSum()
        self._merged_count = 0
        self._trace_id = ""
        self._turn: Span | None = None
        self._turn_number = 0

    def add(self, call: Span) -> None:
        if self._max_kept and call.trace_id != self._trace_id:
            self._trace_id = call.trace_id
            self._merge_surplus(self._max_kept)

        turn_number = None if call.turn is None else self._number_of(call.turn)
        for key, spend in self.grouping.split(call):
            self._sum_for(key).add(spend, turn_number)

    def add_turn(self, turn: Span) -> None:
        """Give a turn a group even if it ended before its first call, provided that all keys are about turns."""
        if self._shows_idle_turns:
            self._sum_for(self.grouping.key(turn, None)).count_turn(self._number_of(turn))

    def by_cost(self) -> list[Group]:
        """Return the groups, most costly first."""
        groups = [group_sum.as_group(key) for key, group_sum in self._sums.items()]
        return sorted(groups, key=_most_costly_group_first)

    def in_order(self) -> list[Group]:
        """Return the groups in the report's order: by time if the first key is a time, and then most costly first."""
        groups = self.by_cost()
        if self.grouping.names[0] in TIME_KEYS:
            groups.sort(key=_start_of)
        return groups

    def leading(self, limit: int) -> LeadingGroups:
        """Return the first `limit` groups in the report's order, and a sum of the others."""
        groups = self.in_order()
        others = [group.spend for group in groups[limit:]]
        return LeadingGroups(
            groups=groups[:limit],
            other_count=len(others) + self._merged_count,
            other_spend=add_up([self._merged_sum.value, *others]),
        )

    def _sum_for(self, key: GroupKey) -> _GroupSum:
        group_sum = self._sums.get(key)
        if group_sum is None:
            group_sum = _GroupSum()
            self._sums[key] = group_sum
        return group_sum

    def _number_of(self, turn: Span) -> int:
        """Return a number for the turn. Groups remember that, as the turn itself would keep its spans in memory."""
        if turn is not self._turn:
            self._turn = turn
            self._turn_number += 1
        return self._turn_number

    def _merge_surplus(self, max_kept: int) -> None:
        if len(self._sums) > 2 * max_kept + _SPARE_GROUPS:
            for group in self.in_order()[max_kept:]:
                self._merged_sum.add(group.spend)
                self._merged_count += 1
                del self._sums[group.key]


def _most_costly_group_first(group: Group) -> tuple[int, int, list[str]]:
    sortable_key = [value or "" for value in group.key]
    return -group.spend.cost, -group.spend.tokens, sortable_key


def _start_of(group: Group) -> int:
    """Return when a group's hour, day or month begins. Its label would misplace an hour that the clocks show twice."""
    label = group.key[0]
    return period.named_by(label).start if label else 0
