"""Tells what kind of program a child process runs, and gives it the ticket of the turn that starts it."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from .._config import family
from .._operations import visits
from .._recorder.handoffs import CHILD_PROCESS, OTHER_PROGRAM, hand_off

_MAX_SHEBANG_BYTES = 4096
_PYTHON_IN_A_COMMAND = re.compile(r"(?:^|[\s/\\;&|(])python[\d.]*(?:\.exe)?(?:$|[\s\"'])")
_OPTION_FOR_NO_SITE = re.compile(r"-[bBdEiIOPqsuv]*S[a-zA-Z]*")


def env_with_ticket(env: Any, program: Any, command: Any, cwd: Any) -> dict[Any, Any] | None:
    """Return a child's environment with the ticket of the caller's work, or None to leave it as it is.

    A program that is no Python gets a ticket too, since it may start one. That ticket costs next to nothing.
    """
    # Bad arguments are for the real function to complain of.
    with suppress(AttributeError, TypeError, ValueError):
        names = {os.fsdecode(name) for name in env}
        has_our_variables = family.VARIABLE in names
        is_own_python = runs_own_python(program, env, cwd)
        is_python = is_own_python or _names_a_python(program)
        if not (has_our_variables or is_python):
            return None

        sent = hand_off(CHILD_PROCESS if is_python or _names_a_python(command) else OTHER_PROGRAM)
        is_surely_traced = has_our_variables and is_own_python and _loads_site(command)
        if sent and is_python and not is_surely_traced:
            sent.await_callee()  # Its silence would prove nothing.
        if not has_our_variables or (sent is None and visits.VARIABLE not in names):
            return None

        new_env = {name: value for name, value in env.items() if os.fsdecode(name) != visits.VARIABLE}
        if sent:
            sent.wait()
            new_env[visits.VARIABLE] = sent.ticket.to_text()
        return new_env
    return None


def has_a_new_ticket(env: Any) -> bool:
    """Return whether a child's environment has a ticket that is not simply this process's own."""
    return isinstance(env, dict) and env.get(visits.VARIABLE) not in (None, os.environ.get(visits.VARIABLE))


def note_without_ticket(command: Any) -> None:
    """Withdraw `exact` from the caller's totals, if a command that can be given no ticket runs a Python."""
    with suppress(TypeError):
        if _names_a_python(command):
            sent = hand_off(OTHER_PROGRAM)
            if sent:
                sent.await_callee()


def runs_a_python(command: Sequence[str], env: Mapping[str, str], cwd: Any) -> bool:
    """Return whether a command is seen to run Python code, as `uv run server.py` is."""
    names_a_script = any(word.endswith(".py") for word in command)
    return names_a_script or _names_a_python(command) or runs_own_python(command[0], env, cwd)


def _names_a_python(command: Any) -> bool:
    """Return whether a Python is among the words of a command, as in `uv run python job.py`."""
    words = command if isinstance(command, list | tuple) else [command]
    return any(_PYTHON_IN_A_COMMAND.search(os.fsdecode(word)) for word in words)


def _loads_site(command: Any) -> bool:
    """Return whether a Python's command leaves the `site` module on, through which a child is traced."""
    words = map(os.fsdecode, command[1:] if isinstance(command, list | tuple) else ())
    options = takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words)
    return not any(_OPTION_FOR_NO_SITE.fullmatch(option) for option in options)


def runs_own_python(program: Any, env: Mapping[str, str], cwd: Any) -> bool:
    """Return whether a program is this environment's interpreter, or a script whose first line names it."""
    with suppress(OSError):  # There is no such program.
        return _is_own_python(os.fsdecode(program), env, os.fsdecode(cwd or ""))
    return False


def _is_own_python(program: str, env: Mapping[str, str], cwd: str) -> bool:
    path = os.path.join(cwd, program) if os.path.dirname(program) else _find_on_path(program, env)
    if _is_own_interpreter(path):
        return True
    if not os.path.isfile(path):
        return False

    with open(path, "rb") as script:
        first_line = os.fsdecode(script.readline(_MAX_SHEBANG_BYTES))
    if not first_line.startswith("#!"):
        return False

    interpreter, *arguments = first_line.removeprefix("#!").split()
    if os.path.basename(interpreter) == "env" and arguments:
        interpreter = _find_on_path(arguments[0], env)
    return _is_own_interpreter(interpreter)


def _find_on_path(program: str, env: Mapping[str, str]) -> str:
    """Return where the PATH of `env` finds a program, or an empty string."""
    search_path = os.pathsep.join(os.get_exec_path(env))
    return shutil.which(program, path=search_path) or ""


def _is_own_interpreter(path: str) -> bool:
    # The folders are compared too, since the interpreters of all virtual environments link to one file.
    folder = os.path.dirname(os.path.abspath(path))
    return os.path.samefile(folder, os.path.dirname(sys.executable)) and os.path.samefile(path, sys.executable)
