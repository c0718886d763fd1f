"""How the settings of a process reach those that it starts. A store's password never does by our doing."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from .._budgets.shared import WITHHELD
from .._core.budget import Budget
from .._support import warn_once
from .settings import CONFIG, DISABLED, SERVICE_NAME, STORE_URL, VARIABLES, Settings
from .values import hide_password

CALLS = "_SPANLEDGER_CALLS"
"""The arguments of each `instrument()` so far, oldest first, which a child reads as if it had made those calls."""
MAX_CALLS_BYTES = 30_000 if os.name == "nt" else 120_000  # A longer variable would keep any program from starting.
_MAX_CALLS = 100


def for_inheriting(settings: Settings) -> dict[str, str]:
    """Return the variables to set, so that a child which inherits them has these settings in any working folder."""
    variables = {name: settings.variables[name] for name in (CONFIG, STORE_URL) if name in settings.variables}
    calls = as_variable(settings.calls)
    if len(calls) > MAX_CALLS_BYTES:
        warn_once("calls", "the arguments of instrument() are too long to hand to child processes. Put them in a file.")
    elif any(call != "{}" for call in settings.calls):
        variables[CALLS] = calls
    return variables


def for_spelled_out(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a child needs to be traced and capped, if it inherits none."""
    settings = (CONFIG, SERVICE_NAME, DISABLED, *VARIABLES)
    variables = {name: value for name, value in environ.items() if name in settings or name.startswith("_SPANLEDGER_")}
    if STORE_URL in variables:
        variables[STORE_URL] = without_password(variables[STORE_URL])
    return variables


def without_password(url: str) -> str:
    return url if hide_password(url) == url else WITHHELD


def with_call(calls: tuple[str, ...], arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the calls with this one at their end, as JSON. One that names nothing matters only as the first."""
    if calls and not arguments:
        return calls
    latest = json.dumps(arguments, default=_plain, separators=(",", ":"))
    return (*(call for call in calls if call != latest), latest)[-_MAX_CALLS:]


def as_variable(calls: tuple[str, ...]) -> str:
    return f'{{"version":1,"calls":[{",".join(calls)}]}}'


def received(environ: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the arguments of the calls that this process's ancestors made."""
    try:
        return [dict(call) for call in json.loads(environ[CALLS])["calls"]]
    except (KeyError, TypeError, ValueError):
        return []


def _plain(value: object) -> object:
    if isinstance(value, Budget):
        given = (field for field in fields(Budget) if getattr(value, field.name) != field.default)
        return {"action": value.action} | {field.name: getattr(value, field.name) for field in given}
    if isinstance(value, Mapping):
        return dict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
