"""Runs a function just after the app has imported a module.

wrapt has such hooks too, but we cannot use them. As of wrapt 2.5, its loader passes an assignment on to the real
loader. An app's own import hook that wraps `spec.loader.exec_module` then calls itself for ever.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._support import LOCK

Hook = Callable[[ModuleType], None]

_hooks: dict[str, list[Hook]] = {}  # by the name of the module that they wait for


def when_imported(name: str, hook: Hook) -> None:
    """Call `hook` with the module of this name: at once if it is imported, or else as soon as it is."""
    with LOCK:
        module = sys.modules.get(name)
        if module is None:
            _hooks.setdefault(name, []).append(hook)
            if _FINDER not in sys.meta_path:
                sys.meta_path.insert(0, _FINDER)
            return
    hook(module)


def run_hooks(name: str, module: ModuleType) -> None:
    """Call the hooks that wait for a module which has just been imported."""
    with LOCK:
        hooks = _hooks.pop(name, [])
    for hook in hooks:
        hook(module)


class _Finder:
    """An import hook that lets the finders behind it find an awaited module, and wraps the loader that they give."""

    def __init__(self) -> None:
        # The modules that are being looked for. Another import hook may ask every finder, and so call this one again.
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _hooks or name in self._finding:
            return None

        try:
            self._finding.add(name)
            spec = self._ask_later_finders(name, path, target)
        finally:
            self._finding.discard(name)

        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec

    def _ask_later_finders(self, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
        start = 0
        if self in sys.meta_path:  # An import profiler may have put a wrapper in our place.
            start = sys.meta_path.index(self) + 1

        for finder in sys.meta_path[start:]:
            if hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None


class _Loader:
    """A stand-in for a module's loader, which runs the module's hooks once the real loader has loaded it."""

    def __init__(self, loader: Any, name: str) -> None:
        self._loader = loader
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Return the real loader's class, as some import hooks act only on a `SourceFileLoader`."""
        return self._loader.__class__  # type: ignore[no-any-return]

    def exec_module(self, module: ModuleType) -> None:
        """Give the module its real loader back, run the module, and then run its hooks."""
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        spec = getattr(module, "__spec__", None)
        if spec is not None and spec.loader is self:
            spec.loader = self._loader

        self._loader.exec_module(module)
        run_hooks(self._name, module)

    # `warnings` passes over frames with such a file name, so a module's warning still points at the app's import.
    exec_module.__code__ = exec_module.__code__.replace(co_filename="<spanledger, as importlib._bootstrap>")


_FINDER = _Finder()
