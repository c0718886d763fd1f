"""Work that cannot be done where it arises: what the garbage collector sets off, and idle checks.

The collector can strike inside any lock, the SDK's too, so a span that it ends is ended just afterwards.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable

from .._core.faults import attempt
from .._core.lane import Lane

CHECK_EVERY_S = 5
_LOCK_HOLDERS = ("opentelemetry", "spanledger", "logging", "threading", "queue", "concurrent")

chores: list[Callable[[], None]] = []
_deferred: deque[Callable[[], None]] = deque()
_collector: int | None = None


def collecting() -> bool:
    return _collector is not None and _collector == threading.get_ident()


def defer(job: Callable[[], None]) -> None:
    _deferred.append(job)


def drain() -> None:
    while _deferred:
        try:
            job = _deferred.popleft()
        except IndexError:
            return
        attempt("end a span", job)


def on_collection(phase: str, info: object) -> None:
    global _collector
    _collector = threading.get_ident() if phase == "start" else None
    if _deferred and phase == "stop" and not sys.is_finalizing():
        if _may_hold_a_lock():
            _lane.submit(drain)
        else:
            drain()


def start() -> None:
    _lane.start()


def after_fork() -> None:
    global _lane
    _deferred.clear()
    _lane = Lane(_do_chores, CHECK_EVERY_S)


def _may_hold_a_lock() -> bool:
    frame = sys._getframe(1).f_back
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCK_HOLDERS):
            return True
        frame = frame.f_back
    return False


def _do_chores() -> None:
    for chore in chores:
        chore()


_lane = Lane(_do_chores, CHECK_EVERY_S)
