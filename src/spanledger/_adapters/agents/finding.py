"""Finds the Python functions through which an agent's runs begin, given the name that its row has for them."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, partialmethod, singledispatchmethod
from types import FunctionType, MethodType
from typing import Any

from ..._support import contained

_MAX_DECORATORS = 32


class NotFound(Exception):
    """A row names nothing that can be traced. The message is a clause that says why."""


@dataclass(frozen=True, eq=False)
class Entry:
    """A function through which runs begin, and which of its calls are such runs."""

    function: Any  # a `FunctionType`, which type checkers would take for a method here
    owner: type | None = None  # Only a call on this class, a subclass or an instance of either is a run.
    receiver: object = None  # Only a call on this very object is a run.

    def accepts(self, first_argument: object) -> bool:
        if self.receiver is not None:
            return first_argument is self.receiver
        if self.owner is None:
            return True
        is_subclass = isinstance(first_argument, type) and self.owner in first_argument.__mro__
        return is_subclass or self.owner in type(first_argument).__mro__


def entries_of(owner: object, name: str) -> list[Entry]:
    """Return the entries for what a module, a class or an object has under a name, or raise `NotFound`."""
    if isinstance(owner, type):
        return method_entries(owner, name, owner)
    return _checked(name, getattr(owner, name))


def method_entries(defining: type, name: str, owner: type) -> list[Entry]:
    """Return the entries for the method that the class `defining` has or inherits, for calls on `owner`."""
    method = inspect.getattr_static(defining, name)
    entries = _checked(name, method)
    if isinstance(method, staticmethod):
        return entries
    return [replace(entry, owner=owner) if entry.receiver is None else entry for entry in entries]


def watch_subclasses(base: Any, hook: Callable[[type], None]) -> Callable[[], None]:
    """Call `hook` with each class that inherits from `base` from now on. Return a function that undoes this."""
    own = vars(base).get("__init_subclass__")

    def __init_subclass__(subclass: type, /, **options: Any) -> None:
        if own is None:
            super(base, subclass).__init_subclass__(**options)
        else:
            own.__get__(None, subclass)(**options)
        with contained("trace an agent's subclass"):
            hook(subclass)

    ours: Any = classmethod(__init_subclass__)
    type.__setattr__(base, "__init_subclass__", ours)

    def undo() -> None:
        if vars(base).get("__init_subclass__") is not ours:
            return
        if own is None:
            type.__delattr__(base, "__init_subclass__")
        else:
            type.__setattr__(base, "__init_subclass__", own)

    return undo


def _checked(name: str, value: object) -> list[Entry]:
    if isinstance(value, type):
        raise NotFound(f"{name} is a class. Name the method that runs it, as in {name}.run")
    entries = list(_entries_behind(value))
    if not entries:
        raise NotFound(f"{name} is a {type(value).__name__}, and no Python function")
    return entries


def _entries_behind(value: Any) -> Iterator[Entry]:
    """Yield the entry of a function, or those of an object that stands for one, such as a decorator's."""
    receiver = None
    for _ in range(_MAX_DECORATORS):
        if type(value) is FunctionType:
            yield Entry(value, receiver=receiver)
            return

        if type(value) is MethodType:
            receiver = value.__self__
            value = value.__func__
        elif type(value) in (partial, partialmethod, singledispatchmethod):
            value = value.func
        else:
            # The object's own `__call__` may do work that belongs to the run, such as trying it again.
            call = inspect.getattr_static(type(value), "__call__", None)
            is_proxy = value.__class__ is not type(value)
            if type(call) is FunctionType and not is_proxy:
                yield Entry(call, receiver=value)
            if not hasattr(value, "__wrapped__"):
                return
            value = value.__wrapped__
