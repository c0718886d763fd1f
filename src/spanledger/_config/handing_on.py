"""Passes the settings of a process to the processes that it starts. We never pass on a password or a webhook."""

import json
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from .._budgets.shared import WITHHELD
from .._core.budget import Budget, arguments_of
from .._support import warn_once
from .settings import ALERT_WEBHOOK, CONFIG, DISABLED, SERVICE_NAME, STORE_URL, VARIABLES, Settings
from .values import hide_password

CALLS = "_SPANLEDGER_CALLS"
"""This variable holds the arguments of each `instrument()` so far, oldest first. A child reads them as its own."""

AGENTS = "_SPANLEDGER_AGENTS"
"""This variable holds the `run` of each agent, with spaces between them. A child starts tracing for their modules."""

MAX_CALLS_BYTES = 30_000 if os.name == "nt" else 120_000  # A longer variable would keep any program from starting.
_MAX_CALLS = 100


def for_inheriting(settings: Settings) -> dict[str, str]:
    """Return the variables to set, so that a child which inherits them has these settings in any working folder."""
    # These two can hold relative paths, which `settings.variables` has made absolute.
    variables = {name: settings.variables[name] for name in (CONFIG, STORE_URL) if name in settings.variables}

    if settings.agents:
        variables[AGENTS] = " ".join(row.run for row in settings.agents)

    calls = _as_variable(settings.calls)
    if len(calls) > MAX_CALLS_BYTES:
        warn_once("calls", "the arguments of instrument() are too long to hand to child processes. Put them in a file.")
    elif any(call != "{}" for call in settings.calls):
        variables[CALLS] = calls
    return variables


def for_explicit_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` that a child needs to be traced and capped, if it inherits no variables."""
    setting_names = (CONFIG, SERVICE_NAME, DISABLED, *VARIABLES)
    variables = {}
    for name, value in environ.items():
        if name in setting_names or name.startswith("_SPANLEDGER_"):
            variables[name] = value

    if STORE_URL in variables:
        variables[STORE_URL] = without_password(variables[STORE_URL])
    if variables.get(ALERT_WEBHOOK):
        variables[ALERT_WEBHOOK] = WITHHELD
    return variables


def without_password(url: str) -> str:
    """Return a store's URL if it has no password, or else `WITHHELD`."""
    if hide_password(url) == url:
        return url
    return WITHHELD


def with_call(calls: tuple[str, ...], arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `calls` with the arguments of one more `instrument()` at the end, as JSON.

    An earlier call with the same arguments is removed. A call with no arguments matters only if it is the first.
    """
    if calls and not arguments:
        return calls

    latest = json.dumps(arguments, default=_to_json_value, separators=(",", ":"))
    kept = [call for call in calls if call != latest]
    kept.append(latest)
    return tuple(kept[-_MAX_CALLS:])


def received(environ: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the arguments of each `instrument()` that this process's ancestors called, oldest first."""
    try:
        calls = json.loads(environ[CALLS])["calls"]
        return [dict(arguments) for arguments in calls]
    except (KeyError, TypeError, ValueError):
        return []


def _as_variable(calls: tuple[str, ...]) -> str:
    """Return the value for `CALLS`. Each of `calls` is already JSON."""
    return '{"version":1,"calls":[' + ",".join(calls) + "]}"


def _to_json_value(value: object) -> object:
    """Convert an argument of `instrument()` that JSON has no form for."""
    if isinstance(value, Budget):
        return arguments_of(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value)
