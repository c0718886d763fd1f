"""Defines the keys that `--by` can name, and groups spend by them."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from . import period
from .bad_input import BadInput
from .span import Span
from .spend import Spend, SpendSum, add_up
from .wording import OUTSIDE_ANY_TURN, UNKNOWN_MODEL

MAX_KEYS = 16
TIME_KEYS = ("day", "month")
_TURN_KEYS = ("turn", "outcome")
_ATTRIBUTE_PREFIX = "attribute:"  # With this, a key can name an attribute that has the name of a built-in key.

_MAX_SUGGESTIONS = 3
_MAX_NAME_TO_MATCH = 100  # characters
_SPARE_GROUPS = 1000  # So many groups gather beyond twice those shown, so that they are not sorted for each call.

GroupKey = tuple[str | None, ...]
"""A group's value for each key of the grouping, with None where its calls have no value."""

_KeyGetter = Callable[[Span, str | None], str | None]
"""A function that returns one key's value, given a call and the model of one of its charges."""

_BUILT_IN_KEYS: dict[str, _KeyGetter] = {
    "model": lambda call, model: model,
    "provider": lambda call, model: call.provider,
    "turn": lambda call, model: call.turn.turn_name if call.turn else None,
    "outcome": lambda call, model: call.turn.outcome if call.turn else None,
    "tool": lambda call, model: call.tool,
    "day": lambda call, model: period.day_of(call.start) if call.start else None,
    "month": lambda call, model: period.day_of(call.start)[:7] if call.start else None,  # 2031-01 of 2031-01-31
    "call": lambda call, model: f"{call.trace_id}-{call.span_id}",
}
_LABELS_FOR_NO_VALUE = {
    "model": UNKNOWN_MODEL,
    "tool": "(outside any tool)",
    "turn": OUTSIDE_ANY_TURN,
    "outcome": OUTSIDE_ANY_TURN,
}


class Grouping:
    """The keys to group by, in order. Each is a built-in key or the name of an attribute.

    `attributes` lists the attributes whose values the reader keeps on each span, in the order of `Span.group_values`.
    By default they are those that `names` needs.
    """

    def __init__(self, names: Sequence[str], attributes: Sequence[str] | None = None) -> None:
        if attributes is None:
            attributes = [name.removeprefix(_ATTRIBUTE_PREFIX) for name in names if name not in _BUILT_IN_KEYS]
        self.names = names
        self.attributes = attributes
        self._getters = [self._getter_for(name) for name in names]

    @classmethod
    def parse(cls, text: str) -> "Grouping":
        """Parse the value of `--by`. A built-in key may be in any case, and a repeated key counts once."""
        given = []
        for word in text.split(","):
            name = word.strip()
            if name.lower() in _BUILT_IN_KEYS:
                given.append(name.lower())
            elif name:
                given.append(name)

        names = list(dict.fromkeys(given))
        if not 0 < len(names) <= MAX_KEYS:
            raise BadInput(f"--by takes 1 to {MAX_KEYS} keys with commas between them, such as tenant.id,day,model.")
        return cls(names)

    def __str__(self) -> str:
        return ",".join(self.names)

    def with_names(self, names: Sequence[str]) -> "Grouping":
        """Return a grouping by other keys, which works on the spans that were read for this grouping."""
        return Grouping(names, self.attributes)

    def key(self, call: Span, model: str | None) -> GroupKey:
        """Return the key of the group that a call's spend on `model` belongs to."""
        return tuple([getter(call, model) for getter in self._getters])

    def split(self, call: Span) -> list[tuple[GroupKey, Spend]]:
        """Return a call's spend by group. A call that billed several models is split only if the model is a key."""
        if "model" in self.names:
            return [(self.key(call, model), spend) for model, spend in call.charges]
        return [(self.key(call, None), call.own_spend)]

    def label(self, key: GroupKey) -> str:
        """Return the text that shows a group's key to people."""
        parts = []
        for name, value in zip(self.names, key, strict=True):
            if value is None:
                parts.append(_LABELS_FOR_NO_VALUE.get(name, "(not set)"))
            else:
                parts.append(value or '""')
        return " / ".join(parts)

    def _getter_for(self, name: str) -> _KeyGetter:
        if name in _BUILT_IN_KEYS:
            return _BUILT_IN_KEYS[name]

        index = self.attributes.index(name.removeprefix(_ATTRIBUTE_PREFIX))

        def get_attribute(call: Span, model: str | None) -> str | None:
            if call.group_values and call.group_values[index] is not None:
                return call.group_values[index]
            if call.resource_group_values:
                return call.resource_group_values[index]
            return None

        return get_attribute


def unknown_key_warning(name: str, seen: set[str]) -> str:
    """Return the warning for an attribute that no span has. It suggests similar built-in keys and `seen` attributes."""
    wanted = name.lower()
    keys_by_lower_case = {key.lower(): key for key in (*sorted(seen), *_BUILT_IN_KEYS)}
    similar = get_close_matches(wanted[:_MAX_NAME_TO_MATCH], keys_by_lower_case, n=_MAX_SUGGESTIONS, cutoff=0.6)
    containing = sorted((key for key in keys_by_lower_case if wanted in key), key=len)
    candidates = list(dict.fromkeys([*similar, *containing]))
    nearest = [keys_by_lower_case[key] for key in candidates[:_MAX_SUGGESTIONS]]

    if nearest:
        hint = f"The nearest keys are: {', '.join(nearest)}."
    else:
        hint = f"Use one of {', '.join(_BUILT_IN_KEYS)}, or name it in SPANLEDGER_SPAN_ATTRIBUTES where the app runs."
    return f"no span or resource has the attribute '{name}'. {hint}"


class Group(NamedTuple):
    """The spend of the calls that have one key."""

    key: GroupKey
    spend: Spend


class LeadingGroups(NamedTuple):
    """The groups that get a row each, and a sum of the others."""

    groups: list[Group]
    other_count: int
    other_spend: Spend


class GroupTotals:
    """The running total of each group of a grouping.

    `max_shown` is the number of groups that the report will show, or None for all. If each call is a group of its own,
    no group can grow, so those that fall behind the first `max_shown` are merged to save memory.
    """

    def __init__(self, grouping: Grouping, max_shown: int | None = None) -> None:
        self.grouping = grouping
        self._max_kept = max_shown if "call" in grouping.names else None
        self._shows_idle_turns = set(grouping.names) <= set(_TURN_KEYS)
        self._sums: dict[GroupKey, SpendSum] = {}
        self._merged_sum = SpendSum()
        self._merged_count = 0

    def add(self, call: Span) -> None:
        for key, spend in self.grouping.split(call):
            group_sum = self._sums.get(key)
            if group_sum is None:
                group_sum = SpendSum()
                self._sums[key] = group_sum
            group_sum.add(spend)

        if self._max_kept and len(self._sums) > 2 * self._max_kept + _SPARE_GROUPS:
            for key, spend in self.by_cost()[self._max_kept :]:
                self._merged_sum.add(spend)
                self._merged_count += 1
                del self._sums[key]

    def add_turn(self, turn: Span) -> None:
        """Give a turn a group even if it ended before its first call, provided that all keys are about turns."""
        if self._shows_idle_turns:
            self._sums.setdefault(self.grouping.key(turn, None), SpendSum())

    def by_cost(self) -> list[Group]:
        """Return the groups, most costly first."""
        groups = [Group(key, group_sum.value) for key, group_sum in self._sums.items()]
        return sorted(groups, key=_most_costly_group_first)

    def in_order(self) -> list[Group]:
        """Return the groups in the report's order: by time if the first key is a time, and then most costly first."""
        groups = self.by_cost()
        if self.grouping.names[0] in TIME_KEYS:
            groups.sort(key=lambda group: group.key[0] or "")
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


def _most_costly_group_first(group: Group) -> tuple[int, int, list[str]]:
    sortable_key = [value or "" for value in group.key]
    return -group.spend.cost, -group.spend.tokens, sortable_key
