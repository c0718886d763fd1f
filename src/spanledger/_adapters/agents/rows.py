"""Waits for the function that each row names, in a module or in the script, and has it traced."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

from ..._config.family import Family
from ..._core.agents import SCRIPT, AgentRow
from ..._patching import Arguments, Keywords, Patches, definitions
from ..._patching.definitions import Namespace
from ..._patching.imports import when_imported
from ..._support import LOCK, Target, contained
from ..._support.classes import subclasses_of
from . import finding, notices, runs
from .finding import NotFound
from .runs import Route

_FINDING = contained("find an agent's function")

_watched_classes: dict[tuple[str, type], Callable[[], None]] = {}  # what undoes each watch, by row and class


def apply(rows: Sequence[AgentRow], find_family: Callable[[], Family]) -> None:
    """Put rows in force. Each function is traced at once if it is defined, or else as soon as it is."""
    for row in rows:
        earlier = runs.rows.get(row.run)
        runs.rows[row.run] = row
        with _FINDING:
            if earlier is None:
                notices.expect(row, find_family())
            if row is not earlier:  # A row that is given again is looked for again, as after a reload.
                _wait_for(row)


def remove() -> None:
    """Forget all rows, and leave their functions and classes as they were."""
    runs.rows.clear()
    definitions.stop_waiting()
    notices.forget()
    _CHILD_PATCHES.remove()
    runs.untrace_all()
    while _watched_classes:
        _, undo = _watched_classes.popitem()
        undo()


def _wait_for(row: AgentRow) -> None:
    if row.module != SCRIPT:
        when_imported(row.module, partial(_look_in_module, row))

    _CHILD_PATCHES.apply()
    if not definitions.is_before_script():
        for script in definitions.scripts():
            _look_in_script(row, script)
    elif _may_be_in_script(row):
        definitions.when_script_starts(partial(_look_in_script, row))


def _may_be_in_script(row: AgentRow) -> bool:
    """Return whether the command line may name the row's module as the script to run."""
    last_part = row.module.rpartition(".")[2]
    return last_part == SCRIPT or any(last_part in word for word in sys.orig_argv)


def _look_in_module(row: AgentRow, module: ModuleType) -> None:
    with _FINDING:
        first_name = row.path.partition(".")[0]
        definitions.when_defined(vars(module), first_name, partial(_look, row, lambda: module))


def _look_in_script(row: AgentRow, script: Namespace) -> None:
    if row.module == SCRIPT or _is_named(script, row.module):
        first_name = row.path.partition(".")[0]
        definitions.when_defined(script, first_name, partial(_look, row, partial(_as_module, script)))


def _is_named(script: Namespace, module: str) -> bool:
    """Return whether a script was run as this module by `python -m`, or from the file that this module would have."""
    if getattr(script.get("__spec__"), "name", None) == module:
        return True
    path = PurePath(str(script.get("__file__")))
    parts = tuple(module.split("."))
    return (*path.parent.parts, path.stem)[-len(parts) :] == parts


def _as_module(script: Namespace) -> object:
    """Return an object with a script's names. A tool that runs a script need not make a module of it."""
    module = SimpleNamespace()
    vars(module).update(script)
    return module


def _look(row: AgentRow, get_module: Callable[[], object], is_last_look: bool) -> None:
    """Trace a row's function if its module has it by now. If it never will, say so."""
    if row.run not in runs.rows:
        return
    try:
        _trace(row, get_module())
    except NotFound as error:
        if is_last_look:
            notices.missing(row, str(error))
    else:
        notices.found(row)


def _trace(row: AgentRow, module: object) -> None:
    """Trace a row's function, and every method that overrides it. Raise `NotFound` if there is no such function."""
    holder = module
    holders_name = row.module
    *outer_names, name = row.path.split(".")
    for outer_name in outer_names:
        holder = _member(holder, outer_name, holders_name)
        holders_name = outer_name
    _member(holder, name, holders_name)

    for entry in finding.entries_of(holder, name):
        runs.trace(Route(row.run, entry, holder))

    if isinstance(holder, type):
        trace_override = partial(_trace_override, row.run, holder, name)
        with LOCK:
            if (row.run, holder) not in _watched_classes:
                _watched_classes[row.run, holder] = finding.watch_subclasses(holder, trace_override)
        for subclass in subclasses_of(holder):
            trace_override(subclass)


def _member(holder: object, name: str, holders_name: str) -> object:
    try:
        return getattr(holder, name)
    except (AttributeError, ImportError):  # A package may import its names only when they are asked for.
        raise NotFound(f"{holders_name} has no {name}") from None


def _trace_override(run: str, base: type, name: str, subclass: type) -> None:
    if run not in runs.rows:
        return
    with suppress(NotFound):  # A subclass may set the name to None.
        for entry in finding.method_entries(subclass, name, base):
            runs.trace(Route(run, entry, base))


def _prepare_child(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Look for the rows' functions once a child of `multiprocessing` has loaded its parent's script."""
    result = wrapped(*args, **kwargs)
    with _FINDING:
        for row in list(runs.rows.values()):
            for script in definitions.scripts():
                _look_in_script(row, script)
    return result


_PREPARE_CHILD = Target("multiprocessing.spawn", "prepare", "an agent in the script is no turn in a child process")
_CHILD_PATCHES = Patches({_PREPARE_CHILD: _prepare_child})
