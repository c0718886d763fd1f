"""What we know of an exception, kept beside it so that the exception itself stays untouched."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from .._core.outcome import Ending
from .._core.report import Report
from .._support.faults import drop
from .._support.lock import LOCK

MAX_ERRORS = 16384
_FIRST_SWEEP = 16


@dataclass(slots=True)
class ExceptionInfo:
    # Built-in exceptions take no weak reference, and a strong one would keep the app's frames alive. An exception's
    # `__dict__` is its own for life and holds no frame, so that stands for it.
    identity: dict[str, Any]
    ending: Ending | None = None
    tree: int = 0  # the outermost operation in which `ending` was seen
    report: Report | None = None


_infos: dict[int, ExceptionInfo] = {}
_sweep_at = _FIRST_SWEEP


def find(error: BaseException) -> ExceptionInfo | None:
    return _infos.get(id(vars(error)))


def of(error: BaseException) -> ExceptionInfo:
    with LOCK:
        if info := find(error):
            return info
        if len(_infos) >= _sweep_at:
            _sweep()
        info = _infos[id(vars(error))] = ExceptionInfo(vars(error))
        return info


def _sweep() -> None:
    """Forget the exceptions that are gone: nothing but their cargo refers to their `__dict__`."""
    global _sweep_at
    alone = _references(ExceptionInfo({}))
    for key in [key for key, info in _infos.items() if _references(info) <= alone]:
        del _infos[key]
    for key in list(_infos)[: -MAX_ERRORS // 2]:
        drop("errors")
        del _infos[key]
    _sweep_at = max(_FIRST_SWEEP, 2 * len(_infos))


def _references(info: ExceptionInfo) -> int:
    return sys.getrefcount(info.identity)
