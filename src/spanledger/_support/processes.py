"""What the system says of this process and its relatives. Only Linux says all of it, through `/proc`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "linux":
    import resource  # It is loaded now, as an app that gives up root may be unable to read it later.

# Places in /proc/PID/stat, counted from the field after the program's name.
_STATE = 0
_FLAGS = 6
_START_TIME = 19
_FORKED_WITHOUT_EXEC = 0x40


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def user_id() -> int:
    """Return the effective user's id. Windows has none, and gives 0 as the owner of every file."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def name_of(pid: int) -> str:
    """Return a name for a process, which neither a later one nor one in another container has."""
    status = _status(pid)
    start_time = status[_START_TIME] if status else "0"
    return f"{pid}.{start_time}.{_container()}"


def has_ended(name: str) -> bool:
    """Return whether the process of this name is known to have ended."""
    pid, _, container = name.split(".")
    if sys.platform == "win32" or container != _container():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # It is another user's, which `/proc` may hide.
        return False
    status = _status(int(pid))
    return bool(status) and (status[_STATE] == "Z" or name_of(int(pid)) != name)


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
    return bool(children()) or resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0


def command_line(pid: int) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def master() -> int | None:
    """Return the id of the process whose worker this is: one of `multiprocessing`, or a fork such as gunicorn's."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    parent = multiprocessing.parent_process() if multiprocessing else None
    if parent is not None:
        return int(parent.pid)
    status = _status(os.getpid())
    is_fork = status and int(status[_FLAGS]) & _FORKED_WITHOUT_EXEC
    # A daemon is a fork too, but its parent is another program.
    if is_fork and _program(os.getppid()) == _program(os.getpid()):
        return os.getppid()
    return None


def _program(pid: int) -> bytes:
    """Return the first word of a process's title, which a worker keeps also where the rest is rewritten."""
    return command_line(pid).replace(b"\0", b" ").partition(b" ")[0]


def _status(pid: int) -> list[str]:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def _container() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid").strip("pid:[]")
    return "0"
