"""Tells which DSPy modules are agents, and finds the agents that a program holds."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from typing import Any

_MAX_ITEMS = 64  # A program may hold a whole corpus in a list, and is searched on every call.


class Kind(Enum):
    """The sorts of module that we tell apart."""

    REACT = auto()
    RLM = auto()
    PREDICTOR = auto()
    PICKER = auto()  # It tries another module several times, and returns the best answer.
    PROGRAM = auto()


AGENTS = (Kind.REACT, Kind.RLM)
PROGRAMS = (Kind.PICKER, Kind.PROGRAM)
_KINDS_BY_CLASS_NAME = {
    "ReAct": Kind.REACT,
    "RLM": Kind.RLM,
    "Predict": Kind.PREDICTOR,
    "BestOfN": Kind.PICKER,
    "Refine": Kind.PICKER,
    "Module": Kind.PROGRAM,
}


def kind_of(value: object) -> Kind | None:
    """Return what sort of DSPy module `value` is, or None if it is not one."""
    value_class: type = type(value)
    if type(value_class) is type:  # Modules have a metaclass, so this rules out plain data at once.
        return None
    return _kind_of_class(value_class)


def is_dspys_own(module_class: type) -> bool:
    """Return whether DSPy defines this class, and not the app."""
    return str(module_class.__module__).startswith("dspy.")


def agent_name(agent: Any) -> str:
    """Return the name of an agent's class if the app wrote that, or else of its signature's if the app wrote that."""
    agent_class = type(agent)
    if is_dspys_own(agent_class) and agent.signature.__name__ != "StringSignature":
        return str(agent.signature.__name__)
    return agent_class.__name__


def members_of(program: object) -> dict[int, str]:
    """Return the attribute that holds each agent in a program, and each inner program that has agents, by its id."""
    members = {}
    for attribute, module in _modules_in(program):
        if _has_an_agent(module, seen={id(program)}):
            members[id(module)] = attribute
    return members


def _has_an_agent(module: object, seen: set[int]) -> bool:
    kind = kind_of(module)
    if kind not in PROGRAMS:
        return kind in AGENTS
    if id(module) in seen:
        return False

    seen.add(id(module))
    return any(_has_an_agent(inner, seen) for _, inner in _modules_in(module))


def _modules_in(program: object) -> Iterator[tuple[str, object]]:
    """Yield the modules in a program's attributes, and in the lists and dicts there, each with its attribute's name.

    DSPy's own `named_sub_modules` would also read every prompt in every module's history.
    """
    for attribute, value in list(vars(program).items()):
        if isinstance(value, dict):
            items = list(islice(value.values(), _MAX_ITEMS))
        elif isinstance(value, list | tuple):
            items = list(islice(value, _MAX_ITEMS))
        else:
            items = [value]

        for item in items:
            if kind_of(item) is not None:
                yield attribute, item


@lru_cache(maxsize=256)
def _kind_of_class(value_class: type) -> Kind | None:
    for base in value_class.__mro__:
        if base.__name__ in _KINDS_BY_CLASS_NAME and is_dspys_own(base):
            return _KINDS_BY_CLASS_NAME[base.__name__]
    return None
