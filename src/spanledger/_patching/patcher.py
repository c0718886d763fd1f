"""Applies a table of wrappers to libraries when the app imports them, and removes only our own wrappers."""

import copy
import os
import pkgutil
from collections import defaultdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import wrapt

from .._support import LOCK, Target, contained
from .._support.targets import find_module, is_expected, owner_of, warn_gone
from .imports import when_imported
from .wrappers import Wrapper

Table = dict[Target, Wrapper | tuple[Wrapper, Wrapper]]
"""The wrapper for each target. A target with two names has one wrapper for both, or a pair in the names' order."""

_PARENT_PACKAGES_AWAITED = 3


class _WrappedMethod(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """A wrapped method that can be pickled and copied.

    Apps hand `chain.invoke` to process pools and copy it, which wrapt's own class refuses.
    """

    def __reduce_ex__(self, protocol: object) -> Any:
        if self._self_instance is None:
            definer = getattr(self, "__objclass__", self)  # A method that is written in C has no module of its own.
            return pkgutil.resolve_name, (f"{definer.__module__}:{self.__qualname__}",)
        return getattr, (self._self_instance, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._self_instance is None:
            return self
        instance = copy.deepcopy(self._self_instance, memo)
        return getattr(instance, self.__name__)


class _WrappedFunction(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A wrapped function that pickles by its name, as a plain function does."""

    __bound_function_wrapper__ = _WrappedMethod

    def __reduce_ex__(self, protocol: object) -> Any:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


def is_wrapped(member: object) -> bool:
    """Return whether a member of a module or a class is a function that a table of ours has wrapped."""
    return type(member) is _WrappedFunction


class Patches:
    """A table of wrappers that can be applied and removed.

    Applying it imports nothing, and applying it twice is harmless. A target that the installed release should have and
    lacks is skipped with a warning.
    """

    def __init__(self, table: Table) -> None:
        self.targets: dict[str, dict[str, Target]] = defaultdict(dict)  # by module, then by name
        for target in table:
            for name in target.names.split():
                self.targets[target.module][name] = target

        self._table = table
        self._applied: dict[tuple[object, str], Any] = {}  # our wrapped functions, by owner and name
        self._awaited_modules: set[str] = set()
        self._checked_packages: set[str] = set()
        # The wrappers are on while this set is not empty. wrapt can test a set without a Python call.
        self._switch: set[bool] = set()

    @property
    def active(self) -> bool:
        return bool(self._switch)

    def apply(self) -> None:
        """Switch the wrappers on. Each target's module is patched at once if it is imported, or else when it is."""
        self._switch.add(True)
        for module in self._modules_to_await():
            if module not in self._awaited_modules:
                self._awaited_modules.add(module)
                when_imported(module, partial(self._on_import, module))

    def remove(self) -> None:
        """Put the original functions back. A wrapper that someone else has since wrapped stays, switched off."""
        self._switch.clear()
        with LOCK:
            for (owner, name), wrapped in list(self._applied.items()):
                original = wrapped.__wrapped__
                if vars(owner).get(name) is wrapped:
                    setattr(owner, name, original)
                    del self._applied[owner, name]

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Wrap one function of a module or class, unless we have wrapped it already or the patches are off.

        An inherited method is wrapped on the base class that defines it.
        """
        candidates = getattr(owner, "__mro__", (owner,))
        definer = next(candidate for candidate in candidates if name in vars(candidate))
        with LOCK:
            if self.active and (definer, name) not in self._applied:
                original = vars(definer)[name]
                wrapped = _WrappedFunction(original, wrapper, enabled=cast(bool, self._switch))
                self._applied[definer, name] = wrapped
                setattr(definer, name, wrapped)

    def _modules_to_await(self) -> list[str]:
        """Return each target's module and the packages above it.

        A module that was renamed is never imported, so only the import of its package can set off the warning.
        """
        modules = []
        for module in self.targets:
            for levels_up in range(_PARENT_PACKAGES_AWAITED + 1):
                name = module.rsplit(".", levels_up)[0]
                if name not in modules:
                    modules.append(name)
        return modules

    def _on_import(self, module_name: str, module: object) -> None:
        """Patch the targets in a module that has been imported, and warn of those that are missing."""
        self._awaited_modules.discard(module_name)
        if not self.active:
            return

        with contained("patch a library"):
            missing = {}
            for name, target in self.targets.get(module_name, {}).items():
                was_found = self._patch(module, name, target)
                if not was_found:
                    missing[name] = target
            warn_gone(module_name, missing)

            # An app that has given up root may be unable to see the library's files, which would all seem to be gone.
            module_file = getattr(module, "__file__", None) or ""
            if os.path.exists(module_file):
                package = module_name.partition(".")[0]
                self._warn_of_missing_modules(package, module_file)

    def _patch(self, module: object, name: str, target: Target) -> bool:
        """Wrap one of a target's names. Return False if the name is gone, or is not for the installed release."""
        if target.package and not is_expected(target):  # The app may have a package of its own named `agents`.
            return False
        owner = owner_of(module, name)
        if owner is None:
            return False

        wrapper = self._table[target]
        if isinstance(wrapper, tuple):
            position = target.names.split().index(name)
            wrapper = wrapper[position]

        member = name.rpartition(".")[2]
        with contained("patch a library"):
            self.wrap(owner, member, wrapper)
        return True

    def _warn_of_missing_modules(self, package: str, module_file: str) -> None:
        """Warn of the targets whose whole module is gone from a top-level package. Each package is checked once.

        `module_file` is the file of any module in that package.
        """
        if package in self._checked_packages:
            return
        self._checked_packages.add(package)

        modules = [module for module in self.targets if module.partition(".")[0] == package]
        missing = [module for module in modules if module != package and find_module(module) is None]
        has_none_of_them = missing == modules
        for module in missing:
            targets = self.targets[module]
            # An app's own `agent.py` hides a library's package of that name, even where the library is installed.
            is_apps_own = has_none_of_them and all(_is_outside(target, module_file) for target in targets.values())
            if not is_apps_own:
                warn_gone(module, targets)


def _is_outside(target: Target, file: str) -> bool:
    """Return whether a target names a distribution, and the file is not in the folder where that is installed."""
    if not target.package:
        return False
    if not is_expected(target):
        return True
    folder = metadata.distribution(target.package).locate_file("")
    return not Path(file).is_relative_to(str(folder))
