"""Describes an agent by the function that runs it, and tells from that function's result how a run has ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

SCRIPT = "__main__"

Pattern = Any
"""What a result must look like: a plain value, a list of patterns of which one must match, or a table of patterns for
the result's keys or attributes, of which all must match."""

Verdict = Literal["completed", "iteration_limit", "suspended", "stopped_early"]

_MISSING = object()


@dataclass(frozen=True, kw_only=True)
class Endings:
    """The pattern of the results that stand for each way in which an agent's run can end, or None if it has none."""

    completed: Pattern = None
    iteration_limit: Pattern = None
    suspended: Pattern = None

    def judge(self, result: object) -> Verdict | None:
        """Return what a result says of its run. Return None if it says nothing, as no pattern is for `completed`."""
        if self.iteration_limit is not None and matches(result, self.iteration_limit):
            return "iteration_limit"
        if self.suspended is not None and matches(result, self.suspended):
            return "suspended"
        if self.completed is None:
            return None
        if matches(result, self.completed):
            return "completed"
        return "stopped_early"


@dataclass(frozen=True, kw_only=True)
class AgentRow:
    """One `[[agent]]` table of the settings."""

    module: str
    path: str  # the function's name in its module, such as `Agent.run`
    name: str | None = None
    endings: Endings = Endings()

    @property
    def run(self) -> str:
        """The function as the settings name it, which identifies the row."""
        return f"{self.module}:{self.path}"


def matches(value: object, pattern: Pattern) -> bool:
    """Return whether a value matches a pattern."""
    if isinstance(pattern, Mapping):
        return all(matches(_member(value, key), inner) for key, inner in pattern.items())
    if isinstance(pattern, list | tuple):
        return any(matches(value, choice) for choice in pattern)
    if isinstance(value, Enum):
        return _equals(value.name, pattern) or _equals(value.value, pattern)
    return _equals(value, pattern)


def _equals(value: object, expected: object) -> bool:
    """Compare plain values. We call no `__eq__` of the app's, and never take a number for a boolean."""
    if value is None:
        return expected is None or expected is False  # TOML has no null.
    if isinstance(expected, bool):
        is_boolean = type(value).__name__ in ("bool", "bool_")  # NumPy has a class of its own.
        return is_boolean and bool(value) is expected
    if isinstance(value, float) and isinstance(expected, str):
        return str(float(value)) == expected  # A number with a point is read from a settings file as text.
    return isinstance(value, str | int | float) and not isinstance(value, bool) and value == expected


def _member(value: object, key: str) -> object:
    """Return the item or the attribute that a key names, or `_MISSING`. A key with dots leads through several."""
    if value is _MISSING:
        return _MISSING
    if isinstance(value, Mapping) and key in value:
        return value[key]

    first, dot, rest = key.partition(".")
    if dot:
        return _member(_member(value, first), rest)

    try:
        if isinstance(value, list | tuple) and key.removeprefix("-").isdecimal():
            return value[int(key)]
        return getattr(value, key)
    except Exception:  # A property may raise anything, as for a run that has no answer.
        return _MISSING
