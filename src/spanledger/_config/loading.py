"""Finds the settings in force. Arguments come before the environment, and that before the file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._budgets.shared import WITHHELD
from . import handing_on, values
from .reader import Reader
from .settings import CONFIG, SERVICE_NAME, STORE_URL, VARIABLES, Settings

_IN_PLACE_OF = "in_place_of"


def load(
    environ: Mapping[str, str] = os.environ, *, earlier: Settings | None = None, **arguments: Any
) -> tuple[Settings, list[str]]:
    """Return the settings, less each one that is malformed, and a message for each of those.

    All of the `earlier` settings stay, except those that an argument names or that a variable has changed since.
    A child process begins with the arguments that its parent was given.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    calls = [*handing_on.received(environ), given] if earlier is None else [given]
    settings = Settings() if earlier is None or earlier.budget_problems else earlier
    problems: list[str] = []
    for call in calls:
        settings, found = _load_call(environ, settings, call)
        problems += [problem for problem in found if problem not in problems]
    return settings, problems


def _load_call(
    environ: Mapping[str, str], earlier: Settings, arguments: Mapping[str, Any]
) -> tuple[Settings, list[str]]:
    problems: list[str] = []
    variables = _variables_in(environ)
    given = dict(arguments)
    config = given.pop("config", None)
    absolute = _with_absolute_paths(variables)
    # A parent's argument took the place of the file that its own variable named, and not of one that is the child's.
    if given.pop(_IN_PLACE_OF, absolute.get(CONFIG)) != absolute.get(CONFIG) and not earlier.calls:
        earlier, problems = _load_call(environ, earlier, {})
    reader = Reader(earlier, problems)
    if given.get("store_url") == WITHHELD and STORE_URL in variables:
        del given["store_url"]
    changed = {name: value for name, value in variables.items() if earlier.variables.get(name) != absolute[name]}
    path = config or changed.get(CONFIG)
    if path:
        reader.read_file(Path(path), "config" if config else CONFIG)
        changed = variables  # They come before the file.
    for variable, name in VARIABLES.items():
        if variable in changed and name not in earlier.arguments:
            reader.read(variable, name, changed[variable])
    reader.look_for_slips(environ)
    for name, value in given.items():
        reader.read(f"instrument({name}=...)", name, value)
    reader.require_redis()
    settings = replace(reader.settings, variables=absolute, arguments=earlier.arguments.union(given))
    if not any(budget.window for budget in earlier.budgets):  # Else its totals would be left behind.
        settings = replace(settings, app=_app(environ, settings))
    if "store_url" in given and settings.store_url:
        given["store_url"] = handing_on.without_password(settings.store_url)
    if config:
        given |= {"config": settings.file, _IN_PLACE_OF: absolute.get(CONFIG)}
    if not reader.problems:
        settings = replace(settings, calls=handing_on.with_call(earlier.calls, given))
    return settings, reader.problems


def _app(environ: Mapping[str, str], settings: Settings) -> str | None:
    service = environ.get(SERVICE_NAME, "").strip()
    if service:
        return f"service {service}"
    return f"file {settings.file}" if settings.file else None


def _with_absolute_paths(variables: Mapping[str, str]) -> dict[str, str]:
    absolute = dict(variables)
    with suppress(OSError, ValueError):  # It is named when the variable is read.
        if CONFIG in variables:
            absolute[CONFIG] = os.path.abspath(os.path.expanduser(variables[CONFIG]))
        if STORE_URL in variables:
            absolute[STORE_URL] = values.store_url(variables[STORE_URL], Path())
    return absolute


def _variables_in(environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of our variables that are set, without spaces and quotes around their values."""
    found = {variable: environ.get(variable, "").strip().strip("\"'").strip() for variable in (CONFIG, *VARIABLES)}
    return {variable: value for variable, value in found.items() if value}
