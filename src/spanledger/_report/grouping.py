"""Defines the keys that `--by` can name, and finds their values for a call."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches

from .._otel import names as attribute_names
from . import period
from .bad_input import BadInput
from .span import Span
from .spend import Spend
from .wording import OUTSIDE_ANY_TURN, UNKNOWN_MODEL

MAX_KEYS = 16
TIME_KEYS = ("hour", "day", "month")
CALL_KEYS = ("model", "provider", "tool", "step")
"""The keys that have a value only on the calls in a turn, and not on the turn itself."""
ID_KEYS = ("call", "trace")
"""The keys whose groups never reach beyond one trace."""
TURN_KEYS = ("turn", "outcome")
ATTRIBUTE_PREFIX = "attribute:"  # With this, a key can name an attribute that has the name of a built-in key.

_MAX_SUGGESTIONS = 3
_MAX_NAME_TO_MATCH = 100  # characters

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
    "hour": lambda call, model: period.hour_of(call.start) if call.start else None,
    "day": lambda call, model: period.day_of(call.start) if call.start else None,
    "month": lambda call, model: period.day_of(call.start)[:7] if call.start else None,  # 2031-01 of 2031-01-31
    "call": lambda call, model: f"{call.trace_id}-{call.span_id}",
    "trace": lambda call, model: call.trace_id,
}
_ATTRIBUTES_BY_SHORT_NAME = {"conversation": attribute_names.CONVERSATION, "step": attribute_names.STEP}
_KEY_NAMES = (*_BUILT_IN_KEYS, *_ATTRIBUTES_BY_SHORT_NAME)
_LABELS_FOR_NO_VALUE = {
    "model": UNKNOWN_MODEL,
    "tool": "(outside any tool)",
    "step": "(outside any step)",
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
            attributes = attributes_for(names)
        self.names = names
        self.attributes = attributes
        self._getters = [self._getter_for(name) for name in names]

    @classmethod
    def parse(cls, text: str) -> "Grouping":
        """Parse the value of `--by`. A built-in key may be in any case, and a repeated key counts once."""
        given = [canonical_key(word) for word in text.split(",") if word.strip()]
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

        index = self.attributes.index(_attribute_for(name))

        def get_attribute(call: Span, model: str | None) -> str | None:
            if call.group_values and call.group_values[index] is not None:
                return call.group_values[index]
            if call.resource_group_values:
                return call.resource_group_values[index]
            return None

        return get_attribute


class KeyGrouping(Grouping):
    """A grouping by one of the spans' own `keys`, which the reader keeps without being given their names."""

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute
        super().__init__([key_for_attribute(attribute)])

    def _getter_for(self, name: str) -> _KeyGetter:
        return lambda call, model: call.keys.get(self._attribute) if call.keys else None


def canonical_key(word: str) -> str:
    """Return a key as the user has typed it, but in lower case if it is a built-in one."""
    name = word.strip()
    return name.lower() if name.lower() in _KEY_NAMES else name


def key_for_attribute(attribute: str) -> str:
    """Return the key by which `--by` and `--where` know an attribute."""
    if attribute == attribute_names.CONVERSATION:
        return "conversation"
    if attribute.lower() in _KEY_NAMES:
        return ATTRIBUTE_PREFIX + attribute
    return attribute


def attributes_for(keys: Sequence[str]) -> list[str]:
    """Return the attributes that the reader has to keep for these keys."""
    attributes = [_attribute_for(key) for key in keys if key not in _BUILT_IN_KEYS]
    return list(dict.fromkeys(attributes))


def _attribute_for(key: str) -> str:
    return _ATTRIBUTES_BY_SHORT_NAME.get(key) or key.removeprefix(ATTRIBUTE_PREFIX)


def unknown_key_warning(name: str, seen: set[str]) -> str:
    """Return the warning for an attribute that no span has. It suggests similar built-in keys and `seen` attributes."""
    if name == attribute_names.STEP:
        return "no span has a step. Only the nodes of a graph, middleware and the members of a team are steps."
    if name == attribute_names.CONVERSATION:
        return "no span has a conversation. Give turn() a conversation_id, or LangChain's config a thread_id."

    wanted = name.lower()
    keys_by_lower_case = {key.lower(): key for key in (*sorted(seen), *_KEY_NAMES)}
    similar = get_close_matches(wanted[:_MAX_NAME_TO_MATCH], keys_by_lower_case, n=_MAX_SUGGESTIONS, cutoff=0.6)
    containing = sorted((key for key in keys_by_lower_case if wanted in key), key=len)
    candidates = list(dict.fromkeys([*similar, *containing]))
    nearest = [keys_by_lower_case[key] for key in candidates[:_MAX_SUGGESTIONS]]

    if nearest:
        hint = f"The nearest keys are: {', '.join(nearest)}."
    else:
        hint = f"Use one of {', '.join(_KEY_NAMES)}, or name it in SPANLEDGER_SPAN_ATTRIBUTES where the app runs."
    return f"no span or resource has the attribute '{name}'. {hint}"
