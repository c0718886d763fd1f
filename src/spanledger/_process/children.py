"""Hands the app's settings on to the processes that it starts, and shares its budgets before the first of them."""

import os
import shlex
import shutil
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from .._config import defaults
from .._config.handing_on import for_inheriting, for_spelled_out
from .._config.settings import Settings
from .._operations import state
from .._patching import Arguments, Keywords, Patches, argument
from .._support import Target, contained
from . import distro

_HANDING_ON = contained("hand the settings to a child process")
# These ask a program about the system, as `platform` runs `uname` for the first request of OpenAI's client.
_SYSTEM_PROBES = ("platform", "ctypes.util", "uuid")
_FRAMES_TO_A_PROBE = 8
# The places of these among the arguments of `Popen`.
_EXECUTABLE = 2
_SHELL = 8
_CWD = 9
_ENV = 10

_handed_on: dict[str, str] = {}  # what an environment that the app spelled out gets, if it gets anything
_replaced: dict[str, str | None] = {}  # what the variables that we have set were before


def hand_on(settings: Settings) -> None:
    """Tell later children of these settings. It is done at once, as the app may copy its environment at any time."""
    PATCHES.apply()
    if defaults.is_isolated:
        return
    with _HANDING_ON:
        for name, value in (state.family().environment() | for_inheriting(settings)).items():
            if os.environ.get(name) != value:
                _replaced.setdefault(name, os.environ.get(name))
                os.environ[name] = value
        _handed_on.update(for_spelled_out(os.environ))
        _handed_on.pop(distro.SETS_UP_SDK, None)  # The exporters' settings are not handed on, as they can hold keys.


def take_back() -> None:
    PATCHES.remove()
    _handed_on.clear()
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        elif name in os.environ:
            os.environ[name] = value


def _start(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    state.share_budgets()
    return wrapped(*args, **kwargs)


def _popen(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    with _HANDING_ON:
        callers = islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_A_PROBE)
        if not any(frame.f_globals.get("__name__") in _SYSTEM_PROBES for frame, _line in callers):
            state.share_budgets()
        command = argument(args, kwargs, 0, "args")
        program = argument(args, kwargs, _EXECUTABLE, "executable")
        if argument(args, kwargs, _SHELL, "shell") or program is None:
            program = _first_word(command)
        env = _env_for(program, argument(args, kwargs, _ENV, "env"), argument(args, kwargs, _CWD, "cwd"))
        if env is not None:
            args, kwargs = _with_argument(args, kwargs, _ENV, "env", env)
    return wrapped(*args, **kwargs)


def _start_with_env(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a function of `os` whose arguments are a program, its arguments and its environment."""
    with _HANDING_ON:
        env = _env_for(argument(args, kwargs, 0, "path"), argument(args, kwargs, 2, "env"), None)
        if env is not None:
            args, kwargs = _with_argument(args, kwargs, 2, "env", env)
    return _start(wrapped, None, args, kwargs)


def _mcp_environment(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    return {**_handed_on, **wrapped(*args, **kwargs)}


def _with_argument(args: Arguments, kwargs: Keywords, position: int, name: str, value: object) -> tuple[Any, Any]:
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def _first_word(command: Any) -> Any:
    if isinstance(command, list | tuple):
        command = next(iter(command), None)
    if isinstance(command, str) and not os.path.exists(command):
        with suppress(ValueError, IndexError):
            return shlex.split(command, posix=os.name == "posix")[0]
    return command


def _env_for(program: Any, env: Any, cwd: Any) -> dict[Any, Any] | None:
    """Return the environment with what it lacks of ours, or None to leave it as it is."""
    given = os.environ if env is None else env
    # Bad arguments are for the real function to complain of.
    with suppress(AttributeError, OSError, TypeError, ValueError):
        names = {os.fsdecode(name) for name in given}
        if names.issuperset(name for name in _handed_on if name.startswith("_")):
            return None  # It comes from the app's own, and what it lacks was taken out on purpose.
        if _is_own_python(os.fsdecode(program), given, os.fsdecode(cwd or "")):
            return {**given, **{name: value for name, value in _handed_on.items() if name not in names}}
    return None


def _is_own_python(program: str, env: Mapping[str, str], cwd: str) -> bool:
    """Return whether a program is this environment's interpreter, or a script whose first line names that."""
    if os.path.dirname(program):
        path = os.path.join(cwd, program)
    else:
        path = shutil.which(program, path=os.pathsep.join(os.get_exec_path(env))) or ""
    if _is_interpreter(path):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as script:
        line = os.fsdecode(script.readline(4096))
    if not line.startswith("#!"):
        return False
    interpreter, *rest = line[2:].split()
    if os.path.basename(interpreter) == "env" and rest:
        interpreter = shutil.which(rest[0], path=os.pathsep.join(os.get_exec_path(env))) or ""
    return _is_interpreter(interpreter)


def _is_interpreter(path: str) -> bool:
    """The folders are compared too, since the interpreters of all virtual environments link to one file."""
    folder = os.path.dirname(os.path.abspath(path))
    return os.path.samefile(folder, os.path.dirname(sys.executable)) and os.path.samefile(path, sys.executable)


_UNSHARED = "a child process may not share its parent's budgets"
_MCP = Target("mcp.client.stdio", "get_default_environment", "an MCP server is not traced", package="mcp")
_STARTS = {
    "system": _start,
    "execv": _start,
    "execve": _start_with_env,
    "posix_spawn": _start_with_env,
    "posix_spawnp": _start_with_env,
}
PATCHES = Patches({
    Target("subprocess", "Popen.__init__", _UNSHARED): _popen,
    Target("gevent.subprocess", "Popen.__init__", _UNSHARED): _popen,
    Target("multiprocessing.process", "BaseProcess.start", _UNSHARED): _start,
    _MCP: _mcp_environment,
    **{Target("os", name, _UNSHARED): wrapper for name, wrapper in _STARTS.items() if hasattr(os, name)},
})  # fmt: skip
