"""Hands the app's settings on to the processes that it starts, and shares its budgets before it starts the first."""

import os
import shlex
import sys
import traceback
from contextlib import suppress
from itertools import islice
from typing import Any

from .._config import defaults
from .._config.handing_on import for_explicit_environment, for_inheriting
from .._config.settings import Settings
from .._operations import state, visits
from .._patching import Arguments, Keywords, Patches, argument, with_argument
from .._support import Target, contained
from .._support.processes import PROCESS_LIBRARIES
from . import distro, programs
from .programs import runs_own_python

_HANDING_ON = contained("hand the settings to a child process")
# These modules run a program only to ask about the system. `platform` runs `uname` for OpenAI's first request.
_SYSTEM_PROBES = ("platform", "ctypes.util", "uuid")
_FRAMES_TO_A_PROBE = 8

# The positions of these arguments of `Popen`.
_POPEN_EXECUTABLE = 2
_POPEN_SHELL = 8
_POPEN_CWD = 9
_POPEN_ENV = 10
# The position of the environment in `os.execve` and `os.posix_spawn`.
_OS_ENV = 2

_child_variables: dict[str, str] = {}
"""What we add to an environment that the app spells out for a Python child or an MCP server."""
_previous_values: dict[str, str | None] = {}
"""The earlier value of each variable that we have set in `os.environ`, or None if it was unset."""


def hand_on(settings: Settings) -> None:
    """Put the settings into the environment for later children, at once, as the app may copy it at any time."""
    PATCHES.apply()
    if defaults.is_isolated:
        return

    with _HANDING_ON:
        variables = state.family().environment() | for_inheriting(settings)
        for name, value in variables.items():
            if os.environ.get(name) != value:
                _previous_values.setdefault(name, os.environ.get(name))
                os.environ[name] = value

        _child_variables.update(for_explicit_environment(os.environ))
        # A child with an environment of its own does not set up the SDK. It is not given the exporters' settings, as
        # they can hold keys.
        _child_variables.pop(distro.SETS_UP_SDK, None)
        _child_variables.pop(visits.VARIABLE, None)  # Each child gets a ticket of its own.


def take_back() -> None:
    """Undo `hand_on`. A variable that the app has removed since stays removed."""
    PATCHES.remove()
    _child_variables.clear()

    while _previous_values:
        name, value = _previous_values.popitem()
        if value is None:
            os.environ.pop(name, None)
        elif name in os.environ:
            os.environ[name] = value


def _start(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a function that starts a process with the app's own environment."""
    state.share_budgets()
    return wrapped(*args, **kwargs)


def _system(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap `os.system`, which takes no environment, and so can carry no ticket."""
    with _HANDING_ON:
        programs.note_without_ticket(argument(args, kwargs, 0, "command"))
    return _start(wrapped, None, args, kwargs)


def _start_with_env(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a function of `os` that takes a program, its arguments and its environment."""
    with _HANDING_ON:
        program = argument(args, kwargs, 0, "path")
        given_env = argument(args, kwargs, _OS_ENV, "env")
        env = _completed_env(program, given_env, cwd=None)
        if not programs.has_a_new_ticket(given_env):  # `Popen` calls these functions too.
            command = argument(args, kwargs, 1, "argv")
            env = _with_ticket(env, given_env, program, command, cwd=None)
        if env is not None:
            args, kwargs = with_argument(args, kwargs, _OS_ENV, "env", env)
    return _start(wrapped, None, args, kwargs)


def _popen(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    with _HANDING_ON:
        is_probe = _is_a_system_probe()
        if not is_probe:
            state.share_budgets()

        program = argument(args, kwargs, _POPEN_EXECUTABLE, "executable")
        if argument(args, kwargs, _POPEN_SHELL, "shell") or program is None:
            program = _first_word(argument(args, kwargs, 0, "args"))

        given_env = argument(args, kwargs, _POPEN_ENV, "env")
        cwd = argument(args, kwargs, _POPEN_CWD, "cwd")
        env = _completed_env(program, given_env, cwd)
        if not is_probe:
            command = argument(args, kwargs, 0, "args")
            env = _with_ticket(env, given_env, program, command, cwd)
        if env is not None:
            args, kwargs = with_argument(args, kwargs, _POPEN_ENV, "env", env)
    return wrapped(*args, **kwargs)


def _mcp_environment(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Add our variables to the few that the `mcp` package gives a server."""
    return {**_child_variables, **wrapped(*args, **kwargs)}


def _with_ticket(completed_env: Any, given_env: Any, program: Any, command: Any, cwd: Any) -> Any:
    """Return the environment for a child with its ticket, or None if `given_env` is to stay as it is."""
    env = given_env if completed_env is None else completed_env
    with_ticket = programs.env_with_ticket(os.environ if env is None else env, program, command, cwd)
    return completed_env if with_ticket is None else with_ticket


def _is_a_system_probe() -> bool:
    """Return whether one of the nearest callers is in a module of `_SYSTEM_PROBES`."""
    # The frame is not an argument, because a function that is passed its caller's frame looks like a signal
    # handler to the fault guard.
    callers = islice(traceback.walk_stack(sys._getframe(1)), _FRAMES_TO_A_PROBE)
    return any(caller.f_globals.get("__name__") in _SYSTEM_PROBES for caller, _line in callers)


def _first_word(command: Any) -> Any:
    """Return the program of a command that is a list, a path or a line for the shell."""
    if isinstance(command, list | tuple):
        command = next(iter(command), None)

    if isinstance(command, str) and not os.path.exists(command):
        with suppress(ValueError, IndexError):
            return shlex.split(command, posix=os.name == "posix")[0]
    return command


def _completed_env(program: Any, env: Any, cwd: Any) -> dict[Any, Any] | None:
    """Return a child's environment with the variables of ours that it lacks, or None to leave it as it is."""
    if env is None:
        env = os.environ

    # Bad arguments are for the real function to complain of.
    with suppress(AttributeError, OSError, TypeError, ValueError):
        names = {os.fsdecode(name) for name in env}
        private_names = [name for name in _child_variables if name.startswith("_")]
        if names.issuperset(private_names):
            return None  # The environment comes from the app's own, so what it lacks was taken out on purpose.

        if runs_own_python(program, env, cwd):
            missing = {name: value for name, value in _child_variables.items() if name not in names}
            return {**env, **missing}
    return None


_UNSHARED = "a child process may not share its parent's budgets"
_MCP = Target("mcp.client.stdio", "get_default_environment", "an MCP server is not traced", package="mcp")
_OS_WRAPPERS = {
    "system": _system,
    "execv": _start,
    "execve": _start_with_env,
    "posix_spawn": _start_with_env,
    "posix_spawnp": _start_with_env,
}
PATCHES = Patches({
    Target("subprocess", "Popen.__init__", _UNSHARED): _popen,
    Target("gevent.subprocess", "Popen.__init__", _UNSHARED): _popen,
    **{Target(f"{library}.process", "BaseProcess.start", _UNSHARED): _start for library in PROCESS_LIBRARIES},
    _MCP: _mcp_environment,
    **{Target("os", name, _UNSHARED): wrapper for name, wrapper in _OS_WRAPPERS.items() if hasattr(os, name)},
})  # fmt: skip
