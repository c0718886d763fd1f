"""Reads the settings in the environment before tracing starts, and swaps them while it does.

`_spanledger_autostart.py` loads this file in every Python that the app starts, so it imports next to nothing.
"""

import os
import sys

_AGENTS_VARIABLE = "_SPANLEDGER_AGENTS"
# A child that `multiprocessing` starts with one of these commands goes on to load its parent's script.
_LOADERS_OF_A_SCRIPT = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")
_SETTING_PREFIXES = ("SPANLEDGER_", "_SPANLEDGER_", "OTEL_")
# OpenTelemetry reads these variables once, as it loads. If our start is what loads it, it must see the values that the
# app has set by then, and not those that the process began with.
_THE_APPS_SETTINGS = (
    "OTEL_PROPAGATORS",
    "OTEL_PYTHON_CONTEXT",
    "OTEL_PYTHON_METER_PROVIDER",
    "OTEL_PYTHON_TRACER_PROVIDER",
)
_MAX_SETTINGS_BYTES = 1 << 22


def read() -> "dict[str, str]":
    """Return the variables that configure spanledger and OpenTelemetry, except for `_THE_APPS_SETTINGS`."""
    names = [name for name in os.environ if name.startswith(_SETTING_PREFIXES) and name not in _THE_APPS_SETTINGS]
    return {name: os.environ[name] for name in names}


def differences(first: "dict[str, str]", second: "dict[str, str]") -> "list[str]":
    """Return the names of the variables in which two sets of settings differ."""
    return [name for name in {*first, *second} if first.get(name) != second.get(name)]


def put_in_place(settings: "dict[str, str]", names: "list[str]") -> None:
    """Give these variables the values that they have in `settings`, and unset those that have none there."""
    for name in names:
        if name in settings:
            os.environ[name] = settings[name]
        else:
            os.environ.pop(name, None)


def modules_of_agents() -> "list[str]":
    """Return the modules of the functions that `[[agent]]` tables name."""
    return [run.partition(":")[0] for run in os.environ.get(_AGENTS_VARIABLE, "").split()]


def may_have_web_table(settings: "dict[str, str]") -> bool:
    """Return whether the settings may have a `[web]` table. The look is rough, as a TOML parser is slow to load."""
    if '"web"' in settings.get("_SPANLEDGER_CALLS", ""):
        return True

    path = os.path.expanduser(settings.get("SPANLEDGER_CONFIG", "").strip("\"' "))
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            lines = file.read(_MAX_SETTINGS_BYTES).lower().splitlines()
    except OSError:  # Starting will say what is wrong.
        return True

    for line in lines:
        text = line.lstrip(b"\xef\xbb\xbf \t[\"'")  # A file may begin with a byte order mark.
        if text.startswith(b"web") and not text[3:4].isalpha():
            return True
    return False


def script_may_have_an_agent() -> bool:
    """Return whether this process may run an agent's module as its script, which no import hook would see."""
    command = " ".join(getattr(sys, "orig_argv", ()))
    for module in modules_of_agents():
        last_part = module.rpartition(".")[2]
        if last_part == "__main__" or any(text in command for text in (last_part, *_LOADERS_OF_A_SCRIPT)):
            return True
    return False
