"""Keeps our own faults away from the app: each is counted, and logged the first time."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from types import TracebackType

MAX_WARNINGS = 1024

log = logging.getLogger("spanledger")
faults: Counter[str] = Counter()
dropped: Counter[str] = Counter()
_said: set[Hashable] = set()


def warn_once(topic: Hashable, message: str, *args: object) -> None:
    if topic not in _said and len(_said) < MAX_WARNINGS:
        _said.add(topic)
        log.warning("spanledger: " + message, *args)


def drop(table: str) -> None:
    """Count detail that was given up because `table` is at its bound."""
    dropped[table] += 1


class contained:
    """Guards our own code, never the app's call. It holds no state, so one instance can serve many threads."""

    __slots__ = ("_step",)

    def __init__(self, step: str) -> None:
        self._step = step

    __enter__ = staticmethod(bool)  # Does nothing, and without a Python call: a guard is entered often.

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        faults[self._step] += 1
        # The message could quote a prompt, so it shows only at debug level.
        warn_once(
            ("fault", self._step),
            "could not %s (%s). The app is not affected; the 'spanledger' logger has details at DEBUG level.",
            self._step,
            type(error).__name__,
        )
        log.debug("spanledger: could not %s", self._step, exc_info=error)
        return True


def attempt(step: str, action: Callable[[], object]) -> None:
    with contained(step):
        action()


def forget() -> None:
    """Start the counts again, as a forked child must."""
    faults.clear()
    dropped.clear()
