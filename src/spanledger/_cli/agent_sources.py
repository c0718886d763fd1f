"""Looks for an agent's function in its module's source, for `spanledger check`.

Nothing is imported, because importing an app's script may run its agent, and so spend money.
"""

import ast
import importlib.util
import os
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple

from .._core.agents import SCRIPT, AgentRow
from .._support.targets import find_module

_MAX_STEPS = 32  # Imports and base classes can lead in a circle.
_BASES_WITHOUT_METHODS = ("object", "ABC", "Generic", "Protocol")


class _Missing(Exception):
    """The source shows that the name does not exist. The message is a clause that says why."""


class _Undecided(Exception):
    """Only running the code would show whether the name exists. The message is a clause that says why."""


class _Module(NamedTuple):
    """A module's parsed source."""

    spec: ModuleSpec
    body: list[ast.stmt]


def describe(row: AgentRow) -> str:
    """Return a clause that says whether a row's function was found, and where or why not."""
    if row.module == SCRIPT:
        return "looked for in the script, when that runs"
    try:
        return f"found at {_find_in_module(row.module, row.path.split('.'), 0)}"
    except _Missing as cause:
        return f"not found, as {cause}"
    except _Undecided as cause:
        return f"looked for when the app runs, as {cause}"


def _find_in_module(name: str, path: Sequence[str], steps: int) -> str:
    """Return the file and line at which a module, or one that it imports from, defines the function at `path`."""
    return _find_global(_read(name), path, steps)


def _find_global(module: _Module, path: Sequence[str], steps: int) -> str:
    if steps > _MAX_STEPS:
        raise _Undecided("its imports or base classes lead too far")
    if not path:
        raise _Missing(f"{module.spec.name} is a module, and no function")

    name = path[0]
    found = _find_in_body(module, module.body, path, steps)
    if found:
        return found
    if _find_spec(f"{module.spec.name}.{name}"):
        return _find_in_module(f"{module.spec.name}.{name}", path[1:], steps + 1)

    bound_names = {bound for statement in _statements(module.body) for bound in _names_bound_by(statement)}
    if bound_names & {"*", "__getattr__"}:
        raise _Undecided(f"{module.spec.name} gets some of its names only then")
    raise _Missing(f"{module.spec.name} has no {name}")


def _find_in_body(module: _Module, body: list[ast.stmt], path: Sequence[str], steps: int) -> str | None:
    """Follow the last statement of a module or class that binds the first name of `path`. Return None if none does."""
    name = path[0]
    rest = path[1:]
    binding = [statement for statement in _statements(body) if name in _names_bound_by(statement)]
    if not binding:
        return None

    statement = binding[-1]
    if isinstance(statement, ast.ClassDef):
        return _find_in_class(module, statement, rest, steps)
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and not rest:
        return f"{module.spec.origin}:{statement.lineno}"
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        raise _Undecided(f"{name} gets its value only then")

    alias = next(alias for alias in statement.names if _name_bound_by(alias) == name)
    if isinstance(statement, ast.Import):
        return _find_in_module(alias.name if alias.asname else name, rest, steps + 1)

    try:
        source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), module.spec.parent)
    except ImportError:  # The app reaches this module under a longer name.
        raise _Undecided(f"{module.spec.name} imports {name} from a package above it") from None
    if rest and _find_spec(f"{source}.{alias.name}"):
        return _find_in_module(f"{source}.{alias.name}", rest, steps + 1)
    return _find_in_module(source, [alias.name, *rest], steps + 1)


def _find_in_class(module: _Module, definition: ast.ClassDef, path: Sequence[str], steps: int) -> str:
    if not path:
        raise _Missing(f"{definition.name} is a class. Name the method that runs it, as in {definition.name}.run")
    found = _find_in_body(module, definition.body, path, steps)
    if found:
        return found

    cause: Exception = _Missing(f"{definition.name} has no {path[0]}")
    for base in definition.bases:
        base_path = ast.unparse(base.value if isinstance(base, ast.Subscript) else base).split(".")
        if base_path[-1] in _BASES_WITHOUT_METHODS:
            continue
        try:
            return _find_global(module, [*base_path, *path], steps + 1)
        except _Undecided as undecided:
            cause = undecided
        except _Missing:
            continue
    raise cause


def _statements(body: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield the statements of one scope, with those in its `if`, `try` and other blocks."""
    for node in body:
        yield node
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            children = ast.iter_child_nodes(node)
            yield from _statements([child for child in children if isinstance(child, ast.stmt | ast.excepthandler)])


def _names_bound_by(statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [_name_bound_by(alias) for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []


def _name_bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _read(name: str) -> _Module:
    spec: Any = _find_spec(name)
    if spec is None:
        raise _Missing(f"no module {name} is installed or in the working folder")
    if spec.origin is None:  # This is a namespace package.
        return _Module(spec, [])

    try:
        source = spec.loader.get_source(name)
        if source is not None:
            return _Module(spec, ast.parse(source).body)
    except (AttributeError, ImportError, SyntaxError, ValueError):
        pass
    raise _Undecided(f"the source of {name} cannot be read")


def _find_spec(name: str) -> ModuleSpec | None:
    """Return a module's spec, or None. The working folder comes first, as it does for a script that is run there."""
    package, _, last_part = name.rpartition(".")
    if not package:
        local = PathFinder.find_spec(name, [os.getcwd()])
        if local and local.origin:
            return local
        return find_module(name) or local

    folders = getattr(_find_spec(package), "submodule_search_locations", None)
    found = PathFinder.find_spec(last_part, list(folders)) if folders else None
    if found is None:
        return None
    if found.origin is None:
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = list(found.submodule_search_locations or ())
        return spec
    return importlib.util.spec_from_file_location(name, found.origin)
