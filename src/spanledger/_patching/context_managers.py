"""Patches a library's async context managers so that the names which the app has already imported are patched too."""

import inspect
from types import CellType
from typing import Any, cast

import wrapt

from .._support import LOCK, warn_once
from .patcher import Patches, Table
from .wrappers import Wrapper


class ContextManagerPatches(Patches):
    """A table whose targets may be made by `asynccontextmanager`. The wrapper for such a target is an async generator.

    An app runs `from mcp import stdio_client` before `instrument()`, and so would miss a wrapper under that name. We
    wrap the generator function that the decorator holds instead. Any other target is wrapped as usual.
    """

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._generators: dict[tuple[object, str], tuple[CellType, Any]] = {}  # each one's cell, and the original

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        if not inspect.isasyncgenfunction(wrapper):
            super().wrap(owner, name, wrapper)
            return

        cell = _generators_cell(getattr(owner, name))
        if cell is None:
            warn_once(name, "%s is no longer made by asynccontextmanager. Is its version a supported one?", name)
            return
        with LOCK:
            if self.active and (owner, name) not in self._generators:
                original = cell.cell_contents
                self._generators[owner, name] = (cell, original)
                cell.cell_contents = wrapt.FunctionWrapper(original, wrapper, enabled=cast(bool, self._switch))

    def remove(self) -> None:
        super().remove()
        with LOCK:
            while self._generators:
                _, (cell, original) = self._generators.popitem()
                cell.cell_contents = original


def _generators_cell(function: Any) -> CellType | None:
    """Return the cell in which `asynccontextmanager` keeps a function's generator, or None if it is not so made."""
    while function is not None:  # Another instrumentor may have wrapped the function.
        code = getattr(function, "__code__", None)
        if code is not None and code.co_qualname.startswith("asynccontextmanager."):
            return cast(CellType, function.__closure__[0])
        function = getattr(function, "__wrapped__", None)
    return None
