"""What we know of an exception, kept in a table beside it so that the app gets the exception untouched."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from .._core import classify
from .._core.failure import Category
from .._core.outcome import Ending
from .._core.report import Report
from .._support import LOCK, count_dropped

MAX_ERRORS = 16384
_FIRST_SWEEP = 16


@dataclass(slots=True)
class ExceptionInfo:
    """How an exception ended the last operation that it left, and the report of the last turn that it left."""

    # Built-in exceptions take no weak reference, and a strong one would keep the app's frames alive. An exception
    # keeps one `__dict__` for life, and that holds no frame, so we use the `__dict__` as the exception's identity.
    identity: dict[str, Any]
    ending: Ending | None = None
    root: int = 0  # the serial number of the outermost operation in which `ending` was seen
    report: Report | None = None


_infos: dict[int, ExceptionInfo] = {}  # by the id of the exception's `__dict__`, oldest first
_sweep_at = _FIRST_SWEEP  # the size at which the table is next swept


def find(error: BaseException) -> ExceptionInfo | None:
    """Return what is known of the exception, or None."""
    return _infos.get(id(vars(error)))


def find_or_add(error: BaseException) -> ExceptionInfo:
    """Return the exception's record, which is a new one if it has none."""
    with LOCK:
        info = find(error)
        if info is not None:
            return info
        if len(_infos) >= _sweep_at:
            _sweep()
        info = ExceptionInfo(vars(error))
        _infos[id(vars(error))] = info
        return info


def ending_of(error: BaseException, category: Category, root: int) -> Ending:
    """Return how `error` ends an operation under the root with this serial number.

    An exception keeps the failure facts that it had where it was first seen, and hands them on to an exception that
    is raised from it.
    """
    ending = classify.of_error(error, category)
    if ending.failure is None:
        return ending

    for cause in classify.causes(error):
        info = find(cause)
        if info is None or info.ending is None or info.root != root:
            continue
        if cause is error:
            return info.ending
        if info.ending.outcome == ending.outcome:
            return replace(ending, failure=info.ending.failure, origin=info.ending.origin)
    return ending


def remember(error: BaseException, ending: Ending, span_name: str, root: int) -> None:
    """Record how the exception has ended a span. The first span that it fails is its origin."""
    info = find_or_add(error)
    if ending.outcome == "failed" and ending.origin is None:
        ending = replace(ending, origin=span_name)
    info.ending = ending
    info.root = root


def _sweep() -> None:
    """Forget the exceptions that are gone, and the oldest of the rest if the table is still over half full."""
    global _sweep_at

    # An exception is gone when nothing but our record refers to its `__dict__`.
    references_when_gone = _references(ExceptionInfo({}))
    gone = [key for key, info in _infos.items() if _references(info) <= references_when_gone]
    for key in gone:
        del _infos[key]

    for key in list(_infos)[: -MAX_ERRORS // 2]:
        count_dropped("errors")
        del _infos[key]
    _sweep_at = max(_FIRST_SWEEP, 2 * len(_infos))


def _references(info: ExceptionInfo) -> int:
    return sys.getrefcount(info.identity)
