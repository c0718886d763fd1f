"""What we know of an exception, kept beside it so that the exception itself stays untouched."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from .._core import classify
from .._core.failure import Category
from .._core.outcome import Ending
from .._core.report import Report
from .._support import LOCK, drop

MAX_ERRORS = 16384
_FIRST_SWEEP = 16


@dataclass(slots=True)
class ExceptionInfo:
    """How an exception ended the operation that it last left, and the report of the last turn that it left."""

    # Built-in exceptions take no weak reference, and a strong one would keep the app's frames alive. An exception's
    # `__dict__` is its own for life and holds no frame, so that stands for it.
    identity: dict[str, Any]
    ending: Ending | None = None
    root: int = 0  # the serial number of the outermost operation in which `ending` was seen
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


def ending_of(error: BaseException, category: Category, root: int) -> Ending:
    """An exception keeps the facts that it had where it was first seen, also when another is raised from it."""
    ending = classify.of_error(error, category)
    for cause in classify.causes(error) if ending.failure else ():
        if (info := find(cause)) and info.ending and info.root == root:
            if cause is error:
                return info.ending
            if info.ending.outcome == ending.outcome:
                return replace(ending, failure=info.ending.failure, origin=info.ending.origin)
    return ending


def remember(error: BaseException, ending: Ending, span_name: str, root: int) -> None:
    info, first = of(error), ending.outcome == "failed" and ending.origin is None
    info.ending, info.root = replace(ending, origin=span_name) if first else ending, root


def _sweep() -> None:
    """Forget the exceptions that are gone: nothing but their info refers to their `__dict__`."""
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
