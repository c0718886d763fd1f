"""Applies a table of wrappers to libraries when the app imports them, and takes off our layer alone."""

from __future__ import annotations

import copy
import pkgutil
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, cast

import wrapt

from .._support.faults import contained, warn_once
from .._support.lock import LOCK
from .wrappers import Wrapper


class Patch(NamedTuple):
    module: str
    target: str
    wrapper: Wrapper
    optional: bool = False  # some supported releases do not have it


class _Method(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """Apps hand `chain.invoke` to process pools and copy what holds it, which wrapt's proxies refuse."""

    def __reduce_ex__(self, protocol: object) -> Any:
        if self._self_instance is None:
            return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
        return getattr, (self._self_instance, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self._self_instance is None:
            return self
        return getattr(copy.deepcopy(self._self_instance, memo), self.__name__)


class _Function(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _Method

    def __reduce_ex__(self, protocol: object) -> Any:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)


class Patches:
    def __init__(self, table: Iterable[Patch]) -> None:
        self._table = tuple(table)
        self._applied: dict[tuple[object, str], Any] = {}
        self._awaited: set[str] = set()
        self._switch: set[bool] = set()  # True while it holds something, which wrapt tests without a Python call.

    @property
    def active(self) -> bool:
        return bool(self._switch)

    def apply(self) -> None:
        self._switch.add(True)
        for module in dict.fromkeys(patch.module for patch in self._table):
            if module not in self._awaited:
                self._awaited.add(module)
                wrapt.register_post_import_hook(partial(self._patch_module, module), module)

    def remove(self) -> None:
        """A wrapper that another has since been put around stays where it is, switched off."""
        self._switch.clear()
        with LOCK:
            for (owner, name), wrapper in list(self._applied.items()):
                original = wrapper.__wrapped__
                if vars(owner).get(name) is wrapper:
                    setattr(owner, name, original)
                    del self._applied[owner, name]

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Wrap `name` where it is defined, which for a class may be a base."""
        owner = next(base for base in getattr(owner, "__mro__", (owner,)) if name in vars(base))
        with LOCK:
            if self.active and (owner, name) not in self._applied:
                wrapped = _Function(vars(owner)[name], wrapper, enabled=cast(bool, self._switch))
                self._applied[owner, name] = wrapped
                setattr(owner, name, wrapped)

    def _patch_module(self, name: str, module: object) -> None:
        self._awaited.discard(name)
        for patch in self._table:
            if patch.module == name and self.active:
                with contained("patch a library"):
                    self._patch(module, patch)

    def _patch(self, module: object, patch: Patch) -> None:
        class_name, _, name = patch.target.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if owner is not None and hasattr(owner, name):
            self.wrap(owner, name, patch.wrapper)
        elif not patch.optional:
            message = "%s has no %s, so some of its work will not be traced. Is its version a supported one?"
            warn_once(patch[:2], message, patch.module, patch.target)
