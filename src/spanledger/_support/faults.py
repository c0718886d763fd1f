"""Keeps faults, which are exceptions in our own code, away from the app. Each is counted, and logged once."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import TypeVar

from .interrupts import is_interrupt

MAX_WARNINGS = 1024
T = TypeVar("T")

log = logging.getLogger("spanledger")
faults: Counter[str] = Counter()  # by the step that failed
dropped: Counter[str] = Counter()  # by the table that was full
_said: set[Hashable] = set()  # the topics that have had their warning

fault_hooks: list[Callable[[bool], None]] = []
"""Functions to call when a fault is swallowed. Each is told whether the fault may have hidden how some work ended."""


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    """Log a warning, unless this topic has had one or `MAX_WARNINGS` have been logged."""
    if topic not in _said and len(_said) < MAX_WARNINGS:
        _said.add(topic)
        log.warning("spanledger: " + message, *args)


def count_dropped(table: str, count: int = 1) -> None:
    """Count pieces of detail that were given up because `table` has reached its size limit."""
    dropped[table] += count


class contained:
    """The fault guard: a context manager that swallows a fault in its block, and lets an interrupt pass.

    Put it around our own code, never around the app's call. It holds no state, so one instance can serve many threads.

    Args:
        step: What the block does, worded to follow "could not" in the warning, such as "read usage".
        decides: True for a step without which we cannot say that the work around it completed.
    """

    __slots__ = ("_decides", "_step")

    def __init__(self, step: str, *, decides: bool = False) -> None:
        self._step = step
        self._decides = decides

    # Entering does nothing. A guard is entered often, and a built-in function costs no Python call.
    __enter__ = staticmethod(bool)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return error is not None and swallow(self._step, error, decides=self._decides)


def swallow(step: str, error: BaseException, *, decides: bool = False) -> bool:
    """Count and log a fault, and return True. Return False for an interrupt, which the caller must raise again."""
    if is_interrupt(error):
        return False

    faults[step] += 1
    # The exception's message could quote a prompt, so it shows only at debug level.
    message = "could not %s (%s). The app is not affected; the 'spanledger' logger has details at DEBUG level."
    warn_once(("fault", step), message, step, type(error).__name__)
    log.debug("spanledger: could not %s", step, exc_info=error)

    for hook in fault_hooks:
        try:
            hook(decides)
        except Exception as hook_error:
            if is_interrupt(hook_error):
                raise
            log.debug("spanledger: could not flag the totals", exc_info=hook_error)
    return True


def run_contained(step: str, action: Callable[[], T]) -> T | None:
    """Call `action` under the fault guard. Return its result, or None if it had a fault."""
    with contained(step):
        return action()
    return None
