"""Asks the system about this process, its parent and its children. Only Linux has all the answers, in `/proc`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

if sys.platform == "linux":
    import resource  # It is imported early, as an app that gives up root may be unable to read it later.

PROCESS_LIBRARIES = ("multiprocessing", "multiprocess", "billiard")
"""The standard library's package and its two forks, pathos's and Celery's, which have the same modules and classes."""

# Positions in /proc/PID/stat, counted from the field after the program's name.
_STATE = 0
_FLAGS = 6
_START_TIME = 19

_ZOMBIE = "Z"  # the state of a process that has ended and has not been waited for
_FORKED_WITHOUT_EXEC = 0x40  # one of the flags


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def user_id() -> int:
    """Return the effective user's id. Windows has none, and gives 0 as the owner of every file."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def name_of(pid: int) -> str:
    """Return a name for a process. No later process with the same id has it, nor does one in another container."""
    status = _status(pid)
    start_time = status[_START_TIME] if status else "0"
    return f"{pid}.{start_time}.{_container()}"


def has_ended(name: str) -> bool:
    """Return whether a process, given by its name from `name_of`, is known to have ended."""
    pid, _, container = name.split(".")
    if sys.platform == "win32" or container != _container():
        return False

    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # The process is another user's, which `/proc` may hide.
        return False

    status = _status(int(pid))
    if not status:
        return False
    if status[_STATE] == _ZOMBIE:
        return True
    return name_of(int(pid)) != name  # The id may have been given to a new process.


def children() -> list[int]:
    """Return the ids of this process's children."""
    found: list[int] = []
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, listing.read_text().split())
    return found


def may_have_had_children() -> bool:
    """Return whether this process may have started another, also as the program that it was before an `exec`."""
    if sys.platform != "linux":
        return True
    if children():
        return True
    usage_of_ended_children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage_of_ended_children.ru_maxrss > 0


def command_line(pid: int) -> bytes:
    """Return a process's arguments, separated by NUL bytes. The result is empty if they cannot be read."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def current_process_objects() -> list[Any]:
    """Return the `Process` that stands for this process in each of `PROCESS_LIBRARIES` that is loaded."""
    modules = [sys.modules.get(f"{library}.process") for library in PROCESS_LIBRARIES]
    return [module.current_process() for module in modules if module and hasattr(module, "_current_process")]


def multiprocessing_parent_pid() -> int | None:
    """Return the id of the process whose `multiprocessing` has started this one, or None."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return None if parent is None else int(parent.pid)


def master_pid() -> int | None:
    """Return the id of the process that this one is a worker of, or None.

    A worker is a child that `multiprocessing` has started, or a fork of the same program, as gunicorn makes.
    """
    parent = multiprocessing_parent_pid()
    if parent is not None:
        return parent

    status = _status(os.getpid())
    is_fork = status and int(status[_FLAGS]) & _FORKED_WITHOUT_EXEC
    # A daemon is a fork too, but its parent is another program.
    if is_fork and _program(os.getppid()) == _program(os.getpid()):
        return os.getppid()
    return None


def _program(pid: int) -> bytes:
    """Return the first word of a process's title, which a worker keeps even if it rewrites the rest."""
    title = command_line(pid).replace(b"\0", b" ")
    return title.partition(b" ")[0]


def _status(pid: int) -> list[str]:
    """Return the fields of `/proc/PID/stat` after the program's name. The list is empty if they cannot be read."""
    with suppress(OSError):
        stat = Path(f"/proc/{pid}/stat").read_bytes()
        after_name = stat.rpartition(b")")[2]
        return after_name.decode().split()
    return []


def _container() -> str:
    """Return the id of this process's PID namespace, or "0" if that is unknown."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid").strip("pid:[]")
    return "0"
