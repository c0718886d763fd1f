"""Reads from a function's code which queues it uses, where that cannot be seen as it runs."""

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
_TAKING = frozenset(("get", "get_nowait", "popleft"))
_PUTTING = frozenset(("put", "put_nowait", "append"))
# Their queues are written in C, or send pickles, so we cannot tell who has put an item.
_OPAQUE_MODULES = ("_queue", "gevent.", "eventlet.", "multiprocessing.queues")


class _Uses(NamedTuple):
    """The names of the variables and attributes that a function takes from, and of those that it puts to."""

    takes_from: frozenset[str]
    puts_to: frozenset[str]


@functools.lru_cache(maxsize=512)
def _uses(code: CodeType) -> _Uses:
    takes_from = set()
    puts_to = set()
    if not _TAKING.isdisjoint(code.co_names):
        loads = (each for each in dis.get_instructions(code) if "LOAD_" in each.opname)
        for receiver, method in itertools.pairwise(loads):
            if method.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                continue
            name = receiver.argval
            if isinstance(name, tuple) and name:  # From Python 3.13, one instruction can load two variables.
                name = name[-1]
            if method.argval in _TAKING:
                takes_from.add(str(name))
            elif method.argval in _PUTTING:
                puts_to.add(str(name))
    return _Uses(frozenset(takes_from), frozenset(puts_to))


@functools.lru_cache(maxsize=512)
def is_library(file: str) -> bool:
    """Whether this source file is Python's own, or is in an installed package."""
    packages = (folder.name for folder in Path(file).parents if folder.name)
    return file.startswith(_STANDARD_LIBRARY) or any(is_installed(file, package) for package in packages)


@functools.lru_cache(maxsize=512)
def has_a_loop(code: CodeType) -> bool:
    """Whether a function jumps back anywhere but in an `await`."""
    names = (each.opname for each in dis.get_instructions(code))
    return any("JUMP_BACKWARD" in name and not name.endswith("NO_INTERRUPT") for name in names)


def borrows(code: CodeType) -> bool:
    """Whether a function puts to a queue that it takes from, as one does that borrows from a pool."""
    uses = _uses(code)
    is_retrying = "task_done" in code.co_names
    return not uses.takes_from.isdisjoint(uses.puts_to) and not is_retrying


def opaque_queue_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Literal["shared", "local"] | None:
    """Say whether this call takes jobs from a queue that we cannot see into, and whether all code can reach that."""
    if isinstance(function, functools.partial):
        return opaque_queue_of(function.func, (*function.args, *args), {**function.keywords, **kwargs})
    attributes: Mapping[str, object] = {}
    if isinstance(function, MethodType):
        attributes = getattr(function.__self__, "__dict__", {})
        args = (function.__self__, *args)
        function = function.__func__
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    uses = _uses(code)
    if not uses.takes_from or not has_a_loop(code):
        return None
    for name in uses.takes_from - uses.puts_to:
        if _is_opaque(attributes.get(name)) or (name in code.co_names and _is_opaque(function.__globals__.get(name))):
            return "shared"
        value = _variable(function, name, args, kwargs)
        if _is_opaque(value):
            is_global = any(each is value for each in list(function.__globals__.values()))
            return "shared" if is_global else "local"
    return None


def _variable(function: FunctionType, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    code = function.__code__
    if name in code.co_freevars and function.__closure__:
        try:
            return function.__closure__[code.co_freevars.index(name)].cell_contents
        except ValueError:  # The variable has no value yet.
            return None
    return dict(zip(code.co_varnames[: code.co_argcount], args, strict=False), **kwargs).get(name)


def _is_opaque(value: object) -> bool:
    kind = type(value)
    return kind is deque or (kind.__name__.endswith("Queue") and kind.__module__.startswith(_OPAQUE_MODULES))
