"""Names the process that writes a span to a trace file, and later tells whether that process still runs.

A span is written only when it ends. So a turn that is running and a turn that was killed look alike in a file, and only
their process can tell them apart.
"""

import os
import re
from typing import Literal

from .._support import processes

WriterState = Literal["alive", "ended"] | None
"""What is known of a span's writer. It is None for a span from a Collector, or from another container."""

_PROCESS_NAME = re.compile(r"([1-9][0-9]{0,8})\.([0-9]+)\.[0-9]+")
_UNKNOWN_START_TIME = "0"

_name_by_pid: dict[int, str] = {}  # A forked child adds its own name to those of its ancestors.


def this_process() -> str:
    """Return the value of `spanledger.process` for the current process."""
    pid = os.getpid()
    if pid not in _name_by_pid:
        _name_by_pid[pid] = processes.name_of(pid)
    return _name_by_pid[pid]


def state_of(name: object) -> WriterState:
    """Return whether the process that `this_process` has named is alive or has ended, or None if that is unknown."""
    match = _PROCESS_NAME.fullmatch(str(name))
    if match is None:
        return None
    if processes.has_ended(match[0]):
        return "ended"

    pid, start_time = match.groups()
    # Without its start time, a process cannot be told from a later one with the same id.
    if start_time != _UNKNOWN_START_TIME and processes.name_of(int(pid)) == name:
        return "alive"
    return None
