"""What `--by` can name, and spend grouped by it."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from . import period
from .bad_input import BadInput
from .span import Span
from .spend import Spend, Sum, add_up

MAX_KEYS = 16
TIMES, OF_TURNS = ("day", "month"), ("turn", "outcome")

Key = tuple[str | None, ...]
_Getter = Callable[[Span, str | None], str | None]  # from a call, and the model of one of its charges

_BUILT_IN: dict[str, _Getter] = {
    "model": lambda call, model: model,
    "provider": lambda call, model: call.provider,
    "turn": lambda call, model: call.turn.turn_name if call.turn else None,
    "outcome": lambda call, model: call.turn.outcome if call.turn else None,
    "tool": lambda call, model: call.tool,
    "day": lambda call, model: period.day_of(call.start) if call.start else None,
    "month": lambda call, model: period.day_of(call.start)[:7] if call.start else None,
    "call": lambda call, model: f"{call.trace_id}-{call.span_id}",
}
_UNSET = {"model": "(unknown model)", "tool": "(outside any tool)", **dict.fromkeys(OF_TURNS, "(outside any turn)")}
_ATTRIBUTE = "attribute:"


class Grouping:
    """The keys to group by, in order."""

    def __init__(self, names: Sequence[str], attributes: Sequence[str] | None = None) -> None:
        self.names = names
        own = [name.removeprefix(_ATTRIBUTE) for name in names if name not in _BUILT_IN]
        self.attributes = own if attributes is None else attributes  # whose values the reader keeps on each span
        self._getters = [_BUILT_IN.get(name) or self._getter(name.removeprefix(_ATTRIBUTE)) for name in names]

    @classmethod
    def parse(cls, text: str) -> "Grouping":
        words = filter(None, (word.strip() for word in text.split(",")))
        names = [*dict.fromkeys(word.lower() if word.lower() in _BUILT_IN else word for word in words)]
        if not 0 < len(names) <= MAX_KEYS:
            raise BadInput(f"--by takes 1 to {MAX_KEYS} keys with commas between them, such as tenant.id,day,model.")
        return cls(names)

    def __str__(self) -> str:
        return ",".join(self.names)

    def with_names(self, names: Sequence[str]) -> "Grouping":
        """Other keys, for spans that were read for this one."""
        return Grouping(names, self.attributes)

    def key(self, call: Span, model: str | None) -> Key:
        return tuple([getter(call, model) for getter in self._getters])

    def split(self, call: Span) -> list[tuple[Key, Spend]]:
        """A call that billed several models is one item, unless the model is a key."""
        if "model" in self.names:
            return [(self.key(call, model), spend) for model, spend in call.charges]
        return [(self.key(call, None), call.own_spend)]

    def label(self, key: Key) -> str:
        parts = zip(self.names, key, strict=True)
        return " / ".join(_UNSET.get(name, "(not set)") if value is None else value or '""' for name, value in parts)

    def _getter(self, attribute: str) -> _Getter:
        place = self.attributes.index(attribute)

        def get(call: Span, model: str | None) -> str | None:
            if call.values and (value := call.values[place]) is not None:
                return value
            return call.resource_values[place] if call.resource_values else None

        return get


def unknown_key(name: str, seen: set[str]) -> str:
    """The message for an attribute that no span has."""
    known = {key.lower(): key for key in (*sorted(seen), *_BUILT_IN)}
    containing = sorted((key for key in known if name.lower() in key), key=len)
    nearest = [*dict.fromkeys([*get_close_matches(name.lower()[:100], known, 3, 0.6), *containing])][:3]
    hint = f"The nearest keys are: {', '.join(known[key] for key in nearest)}."
    if not nearest:
        hint = f"Use one of {', '.join(_BUILT_IN)}, or name it in SPANLEDGER_SPAN_ATTRIBUTES where the app runs."
    return f"no span or resource has the attribute '{name}'. {hint}"


class Group(NamedTuple):
    key: Key
    spend: Spend


class Groups:
    """The spend of each key."""

    def __init__(self, grouping: Grouping, most: int | None = None) -> None:
        """With `most`, groups that cannot grow any more are summed into the rest when they fall out of the first."""
        self.grouping, self._most = grouping, most if "call" in grouping.names else None
        self._sums: dict[Key, Sum] = {}
        self._shows_idle_turns = set(grouping.names) <= set(OF_TURNS)
        self._dropped, self._dropped_count = Sum(), 0

    def add(self, call: Span) -> None:
        for key, spend in self.grouping.split(call):
            if (known := self._sums.get(key)) is None:
                known = self._sums[key] = Sum()
            known.add(spend)
        if self._most and len(self._sums) > 2 * self._most + 1000:
            for key, spend in self.by_cost()[self._most :]:
                self._dropped.add(spend)
                self._dropped_count += 1
                del self._sums[key]

    def add_turn(self, turn: Span) -> None:
        """So that one which ended before its first call has a row too."""
        if self._shows_idle_turns:
            self._sums.setdefault(self.grouping.key(turn, None), Sum())

    def by_cost(self) -> list[Group]:
        groups = (Group(key, total.value) for key, total in self._sums.items())
        return sorted(groups, key=lambda g: (-g.spend.cost, -g.spend.tokens, [value or "" for value in g.key]))

    def in_order(self) -> list[Group]:
        """Most costly first. If the first key is a time, in the order of that."""
        groups = self.by_cost()
        return sorted(groups, key=lambda group: group.key[0] or "") if self.grouping.names[0] in TIMES else groups

    def first(self, limit: int) -> tuple[list[Group], int, Spend]:
        """That many of `in_order`, how many others there are, and their spend."""
        groups = self.in_order()
        rest = [group.spend for group in groups[limit:]]
        return groups[:limit], len(rest) + self._dropped_count, add_up([self._dropped.value, *rest])
