"""Tells whether tracing has to start before `Popen`, so that it can add our variables to the child's environment.

The look at the program is rough: it may start tracing for nothing, but must not miss a Python that
`_process/programs.py` knows. `_spanledger_autostart.py` loads this file, which can import nothing of spanledger's
without starting it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FAMILY_VARIABLE = "_SPANLEDGER_FAMILY"
_MAX_SHEBANG_BYTES = 4096


def may_need_our_variables(args: "tuple[Any, ...]", kwargs: "dict[str, Any]") -> bool:
    """Return whether these arguments of `Popen` may start a Python that would not know of the traced process."""
    env = kwargs.get("env")
    if not hasattr(env, "keys"):
        env = os.environ
    if _FAMILY_VARIABLE in map(str, env):  # type: ignore[arg-type]
        return False
    if len(args) > 1 or kwargs.get("shell") or kwargs.get("executable"):
        return True

    try:
        command = args[0] if args else kwargs["args"]
        program = os.fsdecode(command[0] if isinstance(command, (list, tuple)) else command)
        is_path = bool(os.path.dirname(program))
        folders = [os.fsdecode(kwargs.get("cwd") or "")] if is_path else os.get_exec_path(env)
        paths = [os.path.join(folder, program) for folder in folders]
        files = [path for path in paths if os.path.isfile(path)]
        return not files or any(_may_be_a_python(file) for file in files)
    except (LookupError, OSError, TypeError, ValueError):
        return True


def _may_be_a_python(file: str) -> bool:
    """Return whether a program is a Python's interpreter, or a script whose first line names one."""
    if "python" in os.path.basename(file).lower() or os.path.samefile(file, sys.executable):
        return True
    with open(file, "rb") as program:
        first_line = program.readline(_MAX_SHEBANG_BYTES)
    own_name = os.fsencode(os.path.basename(sys.executable))
    return first_line.startswith(b"#!") and (b"python" in first_line or own_name in first_line)
