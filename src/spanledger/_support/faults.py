"""Keeps our own faults away from the app: each is counted, and logged the first time."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import TypeVar

from .interrupts import is_interrupt

MAX_WARNINGS = 1024
T = TypeVar("T")

log = logging.getLogger("spanledger")
faults: Counter[str] = Counter()
dropped: Counter[str] = Counter()
_said: set[Hashable] = set()

fault_hooks: list[Callable[[bool], None]] = []
"""Each is called where a fault was swallowed, and told whether it may have hidden how some work ended."""


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    if topic not in _said and len(_said) < MAX_WARNINGS:
        _said.add(topic)
        log.warning("spanledger: " + message, *args)


def drop(table: str) -> None:
    """Count detail that was given up because `table` is at its bound."""
    dropped[table] += 1


class contained:
    """The fault guard. It is put around our own code, never the app's call.

    It holds no state, so one instance can serve many threads. `decides` marks a step without which we cannot say
    that the work around it completed.
    """

    __slots__ = ("_decides", "_step")

    def __init__(self, step: str, *, decides: bool = False) -> None:
        self._step, self._decides = step, decides

    __enter__ = staticmethod(bool)  # Does nothing, and without a Python call: a guard is entered often.

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return error is not None and swallow(self._step, error, decides=self._decides)


def swallow(step: str, error: BaseException, *, decides: bool = False) -> bool:
    """Count and log a fault. False for an interrupt, which must go on to the app."""
    if is_interrupt(error):
        return False
    faults[step] += 1
    # The message could quote a prompt, so it shows only at debug level.
    message = "could not %s (%s). The app is not affected; the 'spanledger' logger has details at DEBUG level."
    warn_once(("fault", step), message, step, type(error).__name__)
    log.debug("spanledger: could not %s", step, exc_info=error)
    for hook in fault_hooks:
        try:
            hook(decides)
        except Exception as second:
            if is_interrupt(second):
                raise
            log.debug("spanledger: could not flag the totals", exc_info=second)
    return True


def run_contained(step: str, action: Callable[[], T]) -> T | None:
    with contained(step):
        return action()
    return None
