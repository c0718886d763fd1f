"""Describes the names in other libraries that we depend on, and warns when one is gone."""

import ast
import importlib.util
import re
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple

from .faults import warn_once

_NEVER_IMPORTED = ("litellm", "crewai")  # Importing them can use the network.


class Target(NamedTuple):
    """A function or attribute of a library that we patch or read, or several that are alike.

    Attributes:
        module: The module that has the names.
        names: Each name as `function` or `Class.member`, with spaces between them. A sync function comes before its
            async twin.
        lost: What a user loses if a name is gone, worded to follow "so" in the warning.
        since: The first release of the library that has the names.
        until: The first release that no longer has them.
        package: The library's distribution, if that is not named as the module is. A target with a `package` is patched
            only where that distribution is installed, in a release from `since` to `until`.
    """

    module: str
    names: str
    lost: str
    since: str = "0"
    until: str | None = None
    package: str | None = None

    def read(self, owner: object) -> Any:
        """Return the attribute that this target names from `owner`. If it is gone, warn and return None."""
        attribute = self.names.rpartition(".")[2]
        try:
            return getattr(owner, attribute)
        except AttributeError:
            warn_gone(self.module, {self.names: self})
            return None


@cache
def is_expected(target: Target) -> bool:
    """Return whether the installed release of the target's library should have the target."""
    distribution = target.package or target.module.partition(".")[0]
    try:
        release = _version_numbers(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        if target.package:
            return False
        # The library is either not installed, or is in the standard library or a namespace package.
        parent = target.module.rpartition(".")[0] or target.module
        return find_module(parent) is not None

    if release < _version_numbers(target.since):
        return False
    return target.until is None or release < _version_numbers(target.until)


def find_module(name: str) -> ModuleSpec | None:
    """Return a module's spec, or None. Unlike `importlib.util.find_spec`, this does not import the packages above."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)

    package, _, last_part = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name)

    folders = getattr(find_module(package), "submodule_search_locations", None)
    if not folders:
        return None
    return PathFinder.find_spec(last_part, list(folders))


def owner_of(module: object, name: str) -> object:
    """Return the module or class that has `name`, which is `function` or `Class.member`. Return None if it is gone."""
    class_name, _, member = name.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    return owner if hasattr(owner, member) else None


def find_gone(module: str, targets: Mapping[str, Target]) -> dict[str, Target]:
    """Return those of a module's targets, by name, that the installed release should have and lacks.

    The module's source is read first. The module is imported only to look for a name that the source does not define.
    """
    spec: Any = find_module(module)
    source = spec.loader.get_source(spec.name) if spec else None
    defined = _names_defined_in(source or "")
    unseen = {}
    for name, target in targets.items():
        any_member = f"{name.partition('.')[0]}.*"
        if name not in defined and any_member not in defined and is_expected(target):
            unseen[name] = target

    if module.partition(".")[0] in _NEVER_IMPORTED:
        if "*" in defined:  # A star import may bring in any name.
            return {}
        return unseen

    loaded = None
    if unseen and spec:
        loaded = importlib.import_module(module)
    return {name: target for name, target in unseen.items() if owner_of(loaded, name) is None}


def describe_loss(module: str, gone: Mapping[str, Target]) -> str | None:
    """Return a sentence on which names a module lacks, and what the user loses by that.

    `gone` has the missing targets by name. Return None if the installed release was never meant to have any of them.
    """
    expected = {name: target for name, target in gone.items() if is_expected(target)}
    if not expected:
        return None

    distinct_losses = dict.fromkeys(target.lost for target in expected.values())
    losses = "; ".join(distinct_losses)
    if find_module(module):
        return f"{module} has no {', '.join(expected)}, so {losses}"
    return f"the module {module} is gone, so {losses}"


def warn_gone(module: str, gone: Mapping[str, Target]) -> None:
    """Warn once of the missing targets, given by name, that the installed release should have had."""
    loss = describe_loss(module, gone)
    if loss:
        warn_once(loss, "%s. Is its version a supported one?", loss)


def _version_numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def _names_defined_in(source: str) -> set[str]:
    """Return the functions, classes and `Class.member` names that a module defines, and the names that it imports."""
    defined = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                defined.add(alias.asname or alias.name)
                if not node.level and str(node.module).partition(".")[0] in sys.stdlib_module_names:
                    defined.add(f"{alias.asname or alias.name}.*")  # No release of the library changes its members.
        elif isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add(node.name)
            for member in ast.walk(node):  # The whole tree is searched, as some members are under an `if`.
                if hasattr(member, "name"):
                    defined.add(f"{node.name}.{member.name}")
    return defined
