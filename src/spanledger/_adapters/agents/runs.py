"""Traces the functions that rows name, and decides which of their calls begin a turn."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from ..._core.agents import AgentRow, Endings
from ..._core.outcome import SUSPENDED, Ending
from ..._patching import Arguments, Keywords
from ..._patching.decorators import hand_over
from ..._patching.in_place import trace_in_place
from ..._patching.patcher import is_wrapped
from ..._support import LOCK, warn_once
from .. import frameworks, langchain
from ..frameworks.runs import RowRun
from . import lazy_results
from .finding import Entry


class Route(NamedTuple):
    """One way into the runs of a row."""

    run: str  # the key of the row in `rows`
    entry: Entry
    holder: object  # the module, class or object in which the row's name was found


rows: dict[str, AgentRow] = {}
"""The rows in force, by their `run`. A call looks its row up here, so that new settings need no new patches."""

_FRAMEWORK_PACKAGES = {
    module.partition(".")[0] for patches in (*frameworks.PATCHES, *langchain.PATCHES) for module in patches.targets
}

_RETURNED_TOO_SOON = (
    "the agent %s returned a %s before it had called a model, so its turn does not cover what that object does later. "
    "Name the method that does the work, such as that class's __iter__, or a function of yours that uses the object."
)

_routes: dict[FunctionType, list[Route]] = {}
_undo: list[Callable[[], None]] = []


def trace(route: Route) -> None:
    """Begin a turn for the calls that come by a route. Doing this twice is harmless."""
    function = route.entry.function
    with LOCK:
        if function not in _routes:
            _undo.append(trace_in_place(function, partial(_begin_run, function)))
            _routes[function] = []
        if not any(_is_same(route, known) for known in _routes[function]):
            _routes[function] = [route, *_routes[function]]


def untrace_all() -> None:
    with LOCK:
        _routes.clear()
        while _undo:
            _undo.pop()()


class _NamedRun(RowRun):
    """A run of an agent that the settings name."""

    app_runs_tools = True
    _outlasts_its_function = False  # whether the next call of `end` only says that the function has returned
    _future: Future[Any] | None = None  # what the function has returned, if a pool does its work

    def __init__(self, row: AgentRow, entry: Entry, runner: object) -> None:
        self.row = row
        self.entry = entry
        super().__init__(runner, row.name or _default_name(row, entry, runner), row.endings)

    def returned(self, result: object) -> None:
        """Judge a finished result. A lazy one is not read, since a property of it may run the whole agent."""
        if isinstance(result, Future):
            self._future = result
        elif self.has_called_a_model or result is self.runner or isinstance(result, asyncio.Future):
            super().returned(result)
        elif lazy_results.wrap_held_work(result, partial(hand_over, self)):
            self._outlasts_its_function = True
        elif lazy_results.is_lazy(result):
            self.ending = SUSPENDED
            results_class = type(result)
            class_name = f"{results_class.__module__}:{results_class.__qualname__}"
            warn_once(("lazy agent", self.row.run), _RETURNED_TOO_SOON, self.row.run, class_name)
        else:
            super().returned(result)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        future = self._future
        if future is not None:  # It may end the run at once, so we wait for it only after the function's own end.
            self._future = None
            super().returned(future)
        elif self._outlasts_its_function:
            self._outlasts_its_function = False
        else:
            super().end(error, ending or self.ending)

    def goes_on_in(self, row: AgentRow, entry: Entry, runner: object) -> bool:
        """Return whether a call is this same run on its way to a base class's method, or through a decorator."""
        if entry.function is self.entry.function:
            return False  # The run has called itself.
        if self.runner is None:
            return row.run == self.row.run
        return runner is self.runner and _member_name(row) == _member_name(self.row)


def _begin_run(function: FunctionType, _: None, args: Arguments, kwargs: Keywords) -> _NamedRun | None:
    first_argument = args[0] if args else None
    routes = [route for route in _routes.get(function, ()) if route.run in rows and route.entry.accepts(first_argument)]
    if not routes:
        return None

    route = max(routes, key=_specificity)
    row = rows[route.run]
    if _belongs_to_a_framework(route.holder, _member_name(row)):
        if row.name or row.endings != Endings():
            message = "the agent %s is part of a framework that spanledger knows, which names and ends its turns."
            warn_once(("agent", row.run), message, row.run)
        return None

    runner = first_argument if route.entry.owner else None
    outer = _NamedRun.current()
    if outer and outer.goes_on_in(row, route.entry, runner):
        return None
    return _NamedRun(row, route.entry, runner)


def _is_same(route: Route, other: Route) -> bool:
    """Compare routes without calling the `__eq__` of an object of the app's."""
    same_calls = route.entry.owner is other.entry.owner and route.entry.receiver is other.entry.receiver
    return route.run == other.run and same_calls


def _specificity(route: Route) -> tuple[bool, int]:
    """Return a sort key by which a row for one object is the greatest, and a subclass's is above its base's."""
    owner = route.entry.owner
    return route.entry.receiver is not None, len(owner.__mro__) if owner else 0


def _member_name(row: AgentRow) -> str:
    return row.path.rpartition(".")[2]


def _default_name(row: AgentRow, entry: Entry, runner: object) -> str:
    """Return the name of the class that a method was called on, or else the function's name as the row has it."""
    if entry.owner is None:
        return row.path
    runners_class = runner if isinstance(runner, type) else type(runner)
    return runners_class.__name__


def _belongs_to_a_framework(holder: object, name: str) -> bool:
    """Return whether this is a framework's function that an adapter wraps, or a method of a class that one patches.

    A framework's entry points call each other, and its adapter wraps the one that they all pass through.
    """
    if not isinstance(holder, type):
        return is_wrapped(getattr(holder, "__dict__", {}).get(name))

    package = _package_of(getattr(holder, name, None))
    if package not in _FRAMEWORK_PACKAGES:
        return False
    members = [member for base in holder.__mro__ for member in vars(base).values()]
    return any(is_wrapped(member) and _package_of(member) == package for member in members)


def _package_of(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]
