"""Parses an `[[agent]]` table. A bad one raises a `ValueError` that names the cause and the fix."""

import re
from collections.abc import Mapping
from dataclasses import fields
from enum import Enum

from .._core.agents import AgentRow, Endings, Pattern
from .._support import parsing
from . import values

_ENDING_KEYS = tuple(field.name for field in fields(Endings))
_KEYS = ("run", "name", *_ENDING_KEYS)

_MAX_NAME = 64
_MAX_PATTERN_DEPTH = 16

_MODULE = re.compile(r"[\w-]+(\.[\w-]+)*")  # A script's name may have hyphens.
_RUN_EXAMPLE = 'Write it like run = "shop.agent:answer" or run = "shop.agent:Agent.run"'


def row(value: object) -> AgentRow:
    """Parse the table of one agent."""
    given = values.table(value, _KEYS)
    if "run" not in given:
        raise ValueError(f"run is missing. {_RUN_EXAMPLE}")
    module, path = _parse_run(given["run"])

    patterns = {}
    for key in _ENDING_KEYS:
        if given.get(key) is not None:
            patterns[key] = _parse_pattern(given[key], key, depth=0)

    return AgentRow(module=module, path=path, name=_parse_name(given.get("name")), endings=Endings(**patterns))


def label(value: object, number: int) -> str:
    """Return how a message names a table: by its number among the others, and by its `run` if it has one."""
    run = value.get("run") if isinstance(value, Mapping) else None
    if isinstance(run, str):
        return f"{number} ({parsing.quote(run)})"
    return str(number)


def _parse_run(value: object) -> tuple[str, str]:
    """Split text such as `shop.agent:Agent.run` into the module and the function's name in it."""
    if not isinstance(value, str):
        raise ValueError(f"run must be text, not {type(value).__name__}. {_RUN_EXAMPLE}")

    module, _, path = "".join(value.split()).partition(":")
    if module.endswith(".py") or "/" in module or "\\" in module:
        raise ValueError(f"run must name a module, and not a file. {_RUN_EXAMPLE}")

    is_a_name = all(part.isidentifier() for part in path.split("."))
    if not _MODULE.fullmatch(module) or not is_a_name:
        raise ValueError(f"run is not MODULE:FUNCTION. {_RUN_EXAMPLE}")
    return module, path


def _parse_name(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        name = value.strip()
        if 0 < len(name) <= _MAX_NAME and name.isprintable():
            return name
    raise ValueError(f"name must be text of 1 to {_MAX_NAME} characters, not {parsing.quote(value)}")


def _parse_pattern(value: object, what: str, depth: int) -> Pattern:
    """Return a copy of a pattern that holds only what JSON can hand to a child process. `what` names it in an error."""
    if depth > _MAX_PATTERN_DEPTH:
        raise ValueError(f"{what.partition('.')[0]} nests more than {_MAX_PATTERN_DEPTH} deep")
    if isinstance(value, Mapping | list | tuple) and not value:
        raise ValueError(f'{what} is empty. Say what the result has, as in {{ status = "done" }}, or leave it out')

    if isinstance(value, Mapping):
        items = values.table(value).items()
        return {key: _parse_pattern(item, f"{what}.{key}", depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [_parse_pattern(item, what, depth + 1) for item in value]
    if isinstance(value, Enum):
        value = value.value if isinstance(value, str | int) else value.name
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"{what} must be text, a number, true, false, a list or a table, not {type(value).__name__}")
