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
class Cargo:
    # Built-in exceptions take no weak reference, and a strong one would keep the app's frames alive. An exception's
    # `__dict__` is its own for life and holds no frame, so that stands for it.
    identity: dict[str, Any]
    ending: Ending | None = None
    tree: int = 0  # the outermost operation in which `ending` was seen
    report: Report | None = None


_cargo: dict[int, Cargo] = {}
_sweep_at = _FIRST_SWEEP


def find(error: BaseException) -> Cargo | None:
    return _cargo.get(id(vars(error)))


def of(error: BaseException) -> Cargo:
    with LOCK:
        if cargo := find(error):
            return cargo
        if len(_cargo) >= _sweep_at:
            _sweep()
        cargo = _cargo[id(vars(error))] = Cargo(vars(error))
        return cargo


def _sweep() -> None:
    """Forget the exceptions that are gone: nothing but their cargo refers to their `__dict__`."""
    global _sweep_at
    alone = _references(Cargo({}))
    for key in [key for key, cargo in _cargo.items() if _references(cargo) <= alone]:
        del _cargo[key]
    for key in list(_cargo)[: -MAX_ERRORS // 2]:
        drop("errors")
        del _cargo[key]
    _sweep_at = max(_FIRST_SWEEP, 2 * len(_cargo))


def _references(cargo: Cargo) -> int:
    return sys.getrefcount(cargo.identity)
