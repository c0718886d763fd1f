"""Defines the part of the spend that a report covers: some periods of time, and the conditions of `--where`."""

import re
from collections.abc import Callable, Sequence

from .._support import parsing
from . import period, wording
from .bad_input import BadInput
from .grouping import CALL_KEYS, TIME_KEYS, Grouping, canonical_key
from .period import ALL_TIME, Period
from .span import MISSING, Span

_CONDITION = re.compile(r"([^=!<>,]+?)\s*(!=|==?)(.*)", re.DOTALL)
_COMMA_BEFORE_CONDITION = re.compile(r",(?=[^=,]*=)")  # Any other comma is part of a value.
_MAX_EXAMPLES = 5

_ValueTest = Callable[[str | None], bool]


class Condition:
    """A test of one key's value, such as `tenant.id=acme`. It holds if any of its `values` fits, unless `negated`."""

    def __init__(self, key: str, values: Sequence[str], *, negated: bool) -> None:
        self.key = key
        self._values = values
        self._negated = negated
        self._tests = [_value_test(key, value) for value in values]
        self._has_held = False
        self._other_values: set[str] = set()  # a few examples, for the warning

    def holds(self, value: str | None) -> bool:
        """Return whether the condition holds for a span that has this value for the key."""
        if any(test(value) for test in self._tests) != self._negated:
            self._has_held = True
            return True

        if value and len(self._other_values) < _MAX_EXAMPLES:
            self._other_values.add(value)
        return False

    def warning(self) -> str | None:
        """Return a warning that names some of the key's values, if the condition has held for none of them."""
        if self._has_held or self._negated or not self._other_values:
            return None
        examples = wording.listed(*sorted(self._other_values))
        return f"--where: nothing has {self}. Its values include {examples}. A * stands for any text."

    def __str__(self) -> str:
        operator = "!=" if self._negated else "="
        return f"{self.key}{operator}{','.join(self._values)}"


def parse_conditions(texts: Sequence[str]) -> list[Condition]:
    """Parse the values of `--where`. A key that is given twice may have either value."""
    values_by_test: dict[tuple[str, str], list[str]] = {}  # by key and operator
    for text in texts:
        for part in _COMMA_BEFORE_CONDITION.split(text.strip().rstrip(",")):
            match = _CONDITION.fullmatch(part.strip())
            if match is None:
                raise BadInput(f"--where takes KEY=VALUE or KEY!=VALUE, as in tenant.id=acme, and not '{part}'.")

            key, operator, value = match.groups()
            test = (canonical_key(key), operator.replace("==", "="))
            values_by_test.setdefault(test, []).append(value.strip())

    conditions = []
    for (key, operator), values in values_by_test.items():
        conditions.append(Condition(key, values, negated=operator == "!="))
    return conditions


def as_trace_prefix(text: str) -> str:
    """Return a trace id, or the start of one, as the reader spells it."""
    return text.strip().lower().removeprefix("0x")


def _value_test(key: str, wanted: str) -> _ValueTest:
    """Return a test for the text after a condition's `=`. With commas, it is one value or a choice of several."""
    if not wanted:
        return lambda value: not value

    choices = [choice.strip().strip("'\"") for choice in wanted.split(",")]
    if key in TIME_KEYS:
        periods = [period.parse(choice, "--where") for choice in choices]
        return lambda value: value is not None and any(period.named_by(value).overlaps(each) for each in periods)

    if key == "trace":
        choices = [as_trace_prefix(choice) + "*" for choice in choices]
    exact_values = {wanted, *choices}
    patterns = [choice for choice in choices if "*" in choice]
    if not patterns:
        return exact_values.__contains__

    def fits(value: str | None) -> bool:
        if value is None:
            return False
        return value in exact_values or any(parsing.matches(value, pattern) for pattern in patterns)

    return fits


class Selection:
    """The spend that a report covers: the calls that began in one of `periods`, and meet all `conditions`.

    `attributes` are those whose values the reader keeps, as for a `Grouping`.
    """

    def __init__(
        self,
        periods: Sequence[Period] = (ALL_TIME,),
        conditions: Sequence[Condition] = (),
        attributes: Sequence[str] | None = None,
    ) -> None:
        self.periods = periods
        self.conditions = conditions
        self.is_all_time = ALL_TIME in periods
        self._grouping = Grouping([condition.key for condition in conditions], attributes)

    def narrow(self, tree: Sequence[Span]) -> None:
        """Take the spend that is not selected off a tree's calls. They must have inherited their keys."""
        if self.is_all_time and not self.conditions:
            return

        for call in tree:
            if not call.charges:
                continue
            selected = []
            if self._covers(call.start):
                selected = [(model, spend) for model, spend in call.charges if self._meets_conditions(call, model)]
            if len(selected) < len(call.charges):
                call.exclude_from_report(keep=tuple(selected))

    def keeps_without_spend(self, span: Span) -> bool:
        """Return whether a span belongs in the report though no selected call is at or below it."""
        if span.kind is None or not self._covers(span.start):
            return False
        if not self.conditions:
            return True

        # The calls that such a span stands for could have any model, tool or step.
        may_hide_calls = span.kind in ("unseen", MISSING) or span.faulted or span.running or span.absent_calls
        for condition, value in zip(self.conditions, self._grouping.key(span, None), strict=True):
            if value is None and condition.key in CALL_KEYS:
                if not may_hide_calls:
                    return False
            elif not condition.holds(value):
                return False
        return True

    def _covers(self, at: int) -> bool:
        return self.is_all_time or any(each.contains(at) for each in self.periods)

    def _meets_conditions(self, call: Span, model: str | None) -> bool:
        if not self.conditions:
            return True
        values = self._grouping.key(call, model)
        # Every condition is asked, so that one which never holds can say so.
        results = [condition.holds(value) for condition, value in zip(self.conditions, values, strict=True)]
        return all(results)
