"""Works out the settings in force. Arguments override the environment, and the environment overrides the file."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._budgets.shared import WITHHELD
from . import handing_on, values
from .reader import SettingsReader
from .settings import ALERT_WEBHOOK, CONFIG, SERVICE_NAME, STORE_URL, VARIABLES, Settings

_IN_PLACE_OF = "in_place_of"
"""When a `config` argument is handed on, this key goes with it, and holds the file that SPANLEDGER_CONFIG named."""


def load(
    environ: Mapping[str, str] = os.environ, *, earlier: Settings | None = None, **arguments: Any
) -> tuple[Settings, list[str]]:
    """Return the settings without any that are malformed, and a message for each malformed setting.

    All of the `earlier` settings stay, except those that an argument names or that a variable has changed since.
    With no earlier settings, a child process begins with the arguments that its parent was given.
    """
    calls = []
    if earlier is None:
        calls = handing_on.received(environ)
    calls.append({name: value for name, value in arguments.items() if value is not None})

    settings = Settings()
    if earlier is not None and not earlier.budget_problems:
        settings = earlier

    problems: list[str] = []
    for call in calls:
        settings, call_problems = _load_call(environ, settings, call)
        problems += [problem for problem in call_problems if problem not in problems]
    return settings, problems


def _load_call(
    environ: Mapping[str, str], earlier: Settings, arguments: Mapping[str, Any]
) -> tuple[Settings, list[str]]:
    """Apply one call of `instrument()`, this process's or an ancestor's, to the `earlier` settings."""
    variables = _our_variables(environ)
    absolute_variables = _with_absolute_paths(variables)
    file_in_variable = absolute_variables.get(CONFIG)

    given = dict(arguments)
    config = given.pop("config", None)
    replaced_file = given.pop(_IN_PLACE_OF, file_in_variable)

    # A parent's `config` replaced the file that the parent's variable named. If the child's variable names another
    # file, that file is not replaced, so it is read first.
    problems: list[str] = []
    if replaced_file != file_in_variable and not earlier.calls:
        earlier, problems = _load_call(environ, earlier, {})

    # The parent withheld a secret URL, and the child has a URL of its own.
    for variable in (STORE_URL, ALERT_WEBHOOK):
        setting = VARIABLES[variable]
        if given.get(setting) == WITHHELD and variable in variables:
            del given[setting]

    reader = SettingsReader(earlier, problems)
    _read_file_and_variables(reader, earlier, config, variables, absolute_variables)
    reader.check_variable_names(environ)
    for name, value in given.items():
        reader.read(f"instrument({name}=...)", name, value)
    reader.require_redis()

    settings = replace(reader.settings, variables=absolute_variables, arguments=earlier.arguments.union(given))

    # Once a budget with a window is in use, the app keeps its default file, or the totals would be left behind.
    if not any(budget.window for budget in earlier.budgets):
        settings = replace(settings, app=_identify_app(environ, settings))

    if not reader.problems:
        handed_on = _arguments_to_hand_on(given, settings, has_config=bool(config))
        settings = replace(settings, calls=handing_on.with_call(earlier.calls, handed_on))
    return settings, reader.problems


def _read_file_and_variables(
    reader: SettingsReader,
    earlier: Settings,
    config: str | os.PathLike[str] | None,
    variables: Mapping[str, str],
    absolute_variables: Mapping[str, str],
) -> None:
    """Read the file and the variables that are new since the `earlier` settings. An earlier argument still wins."""
    to_read = {}
    for variable, value in variables.items():
        if earlier.variables.get(variable) != absolute_variables[variable]:
            to_read[variable] = value

    path = config or to_read.get(CONFIG)
    if path:
        reader.read_file(Path(path), "config" if config else CONFIG)
        to_read = dict(variables)  # All variables are read again, because they take precedence over the file.

    for variable, setting in VARIABLES.items():
        if variable in to_read and setting not in earlier.arguments:
            reader.read(variable, setting, to_read[variable])


def _arguments_to_hand_on(given: Mapping[str, Any], settings: Settings, *, has_config: bool) -> dict[str, Any]:
    """Return a call's arguments as a child gets them: with absolute paths, and with no secret or function."""
    arguments = dict(given)
    if "store_url" in arguments and settings.store_url:
        arguments["store_url"] = handing_on.without_password(settings.store_url)
    if "alert_webhook" in arguments:
        arguments["alert_webhook"] = WITHHELD if settings.alert_webhook else ""
    if "on_budget" in arguments:
        arguments["on_budget"] = WITHHELD
    if has_config:
        arguments["config"] = settings.file
        arguments[_IN_PLACE_OF] = settings.variables.get(CONFIG)
    return arguments


def _identify_app(environ: Mapping[str, str], settings: Settings) -> str | None:
    """Return text that identifies the app by its service name, or else by its settings file. Else return None."""
    service = environ.get(SERVICE_NAME, "").strip()
    if service:
        return f"service {service}"
    if settings.file:
        return f"file {settings.file}"
    return None


def _with_absolute_paths(variables: Mapping[str, str]) -> dict[str, str]:
    absolute = dict(variables)
    with suppress(OSError, ValueError):  # A bad value is reported when its variable is read.
        if CONFIG in variables:
            absolute[CONFIG] = os.path.abspath(os.path.expanduser(variables[CONFIG]))
        if STORE_URL in variables:
            absolute[STORE_URL] = values.store_url(variables[STORE_URL], Path())
    return absolute


def _our_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of our variables that are set, without spaces and quotes around their values."""
    variables = {}
    for variable in (CONFIG, *VARIABLES):
        value = environ.get(variable, "").strip().strip("\"'").strip()
        if value:
            variables[variable] = value
    return variables
