"""Reads from a function's bytecode which queues it uses, for the cases where we cannot see that as it runs.

A queue is opaque if we cannot tell who has put an item into it, because it is written in C or sends pickles.
"""

import dis
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

from .._support.libraries import is_installed

_STANDARD_LIBRARY = os.path.join(os.path.dirname(dis.__file__), "")
_TAKING_METHODS = frozenset(("get", "get_nowait", "popleft"))
_PUTTING_METHODS = frozenset(("put", "put_nowait", "append"))
_OPAQUE_MODULES = ("_queue", "gevent.", "eventlet.", "multiprocessing.queues", "ray.util.queue")
_CACHE_SIZE = 512


class _QueueUses(NamedTuple):
    """The names of the variables and attributes that a function takes from, and of those that it puts to."""

    takes_from: frozenset[str]
    puts_to: frozenset[str]


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _queue_uses(code: CodeType) -> _QueueUses:
    """Return what a function takes from and puts to. Both are empty if it takes from nothing."""
    if _TAKING_METHODS.isdisjoint(code.co_names):
        return _QueueUses(takes_from=frozenset(), puts_to=frozenset())

    takes_from = set()
    puts_to = set()
    loads = (instruction for instruction in dis.get_instructions(code) if "LOAD_" in instruction.opname)
    for receiver, method in itertools.pairwise(loads):
        if method.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            continue

        name = receiver.argval
        if isinstance(name, tuple) and name:  # From Python 3.13, one instruction can load two variables.
            name = name[-1]

        if method.argval in _TAKING_METHODS:
            takes_from.add(str(name))
        elif method.argval in _PUTTING_METHODS:
            puts_to.add(str(name))
    return _QueueUses(takes_from=frozenset(takes_from), puts_to=frozenset(puts_to))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def is_library(file: str) -> bool:
    """Return whether this source file is Python's own, or is in an installed package."""
    if file.startswith(_STANDARD_LIBRARY):
        return True
    packages = [folder.name for folder in Path(file).parents if folder.name]
    return any(is_installed(file, package) for package in packages)


@functools.lru_cache(maxsize=_CACHE_SIZE)
def has_a_loop(code: CodeType) -> bool:
    """Return whether a function jumps back anywhere but in an `await`."""
    opnames = (instruction.opname for instruction in dis.get_instructions(code))
    return any("JUMP_BACKWARD" in opname and not opname.endswith("NO_INTERRUPT") for opname in opnames)


def borrows(code: CodeType) -> bool:
    """Return whether a function puts to a queue that it takes from, as code does that borrows from a pool."""
    if "task_done" in code.co_names:  # This is a worker, which puts a job back in order to retry it.
        return False
    uses = _queue_uses(code)
    return not uses.takes_from.isdisjoint(uses.puts_to)


def opaque_queue_scope(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Literal["shared", "local"] | None:
    """Return None unless this call would take jobs from an opaque queue in a loop.

    The queue is "shared" if it is a global or an attribute, which other code can reach, and otherwise "local".
    """
    if isinstance(function, functools.partial):
        return opaque_queue_scope(function.func, (*function.args, *args), {**function.keywords, **kwargs})

    attributes: Mapping[str, object] = {}
    if isinstance(function, MethodType):
        attributes = getattr(function.__self__, "__dict__", {})
        args = (function.__self__, *args)
        function = function.__func__
    if not isinstance(function, FunctionType):
        return None

    code = function.__code__
    uses = _queue_uses(code)
    if not uses.takes_from or not has_a_loop(code):
        return None

    for name in uses.takes_from - uses.puts_to:
        if _is_opaque(attributes.get(name)):
            return "shared"
        if name in code.co_names and _is_opaque(function.__globals__.get(name)):
            return "shared"

        value = _value_of_variable(function, name, args, kwargs)
        if _is_opaque(value):
            global_values = list(function.__globals__.values())
            is_global = any(global_value is value for global_value in global_values)
            return "shared" if is_global else "local"
    return None


def _value_of_variable(function: FunctionType, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Return the value that a closure variable or a parameter would have in this call, or None."""
    code = function.__code__
    if name in code.co_freevars and function.__closure__:
        cell = function.__closure__[code.co_freevars.index(name)]
        try:
            return cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return None

    parameters = code.co_varnames[: code.co_argcount]
    arguments = dict(zip(parameters, args, strict=False), **kwargs)
    return arguments.get(name)


def _is_opaque(value: object) -> bool:
    kind = type(value)
    if kind is deque:
        return True
    return kind.__name__.endswith("Queue") and kind.__module__.startswith(_OPAQUE_MODULES)
