"""Puts the settings in a form that holds on another machine: with no file to read, and with no secret."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._budgets.shared import MEMORY, SQLITE
from . import handing_on
from .loading import IN_PLACE_OF
from .reader import portable_sections
from .settings import CONFIG, VARIABLES, Settings

Call = dict[str, Any]
"""The arguments of one `instrument()`."""


def as_calls(settings: Settings) -> list[Call]:
    """Return the calls of `instrument()` that give these settings. A file that cannot be read raises `ValueError`."""
    variables = handing_on.for_explicit_environment(settings.variables)
    from_variables = {VARIABLES[name]: value for name, value in variables.items() if name in VARIABLES}

    calls = []
    if CONFIG in variables:
        calls.append(portable_sections(Path(variables[CONFIG])))
    calls.append(from_variables)

    for arguments in handing_on.received(handing_on.for_inheriting(settings)):
        arguments.pop(IN_PLACE_OF, None)
        file = arguments.pop("config", None)
        if file:
            calls.append(portable_sections(Path(file)))
            calls.append(from_variables)  # Variables take precedence over a file, but not over an earlier argument.
        calls.append(arguments)
        from_variables = _without(from_variables, *arguments)

    calls = [_without(call, "store_url") for call in calls]
    calls.append(_store_arguments(settings))
    return [call for call in calls if call]


def reaches_other_machines(store_url: str | None) -> bool:
    """Return whether a store's URL names a Redis, or stands for one whose password was withheld."""
    return store_url is not None and not store_url.startswith((SQLITE, MEMORY))


def _store_arguments(settings: Settings) -> Call:
    """Return the arguments that name the store. A SQLite file is left out, as another machine cannot share it."""
    arguments: Call = {"on_outage": settings.on_outage}
    if settings.store_namespace:
        arguments["store_namespace"] = settings.store_namespace
    if settings.store_url and not settings.store_url.startswith(SQLITE):
        arguments["store_url"] = handing_on.without_password(settings.store_url)
    return arguments


def _without(call: Mapping[str, Any], *names: str) -> Call:
    return {name: value for name, value in call.items() if name not in names}
