"""Tells loop inference where the caller is: in which operation, trace, and thread or task."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable
from contextvars import ContextVar

from opentelemetry import trace

from ..._support.event_loops import current_task
from ..context import ParentContext
from .matcher import Caller

_MAX_LINEAGE = 4
_serials = itertools.count(1)
_strand: ContextVar[tuple[int, tuple[int, ...]]] = ContextVar("spanledger.strand", default=(0, ()))


def strand() -> tuple[int, ...]:
    """A number for this thread or task, then those of the ones that started it. The system's own ids are reused."""
    task = current_task()
    runner = id(task) if task else threading.get_ident()
    owner, lineage = _strand.get()
    if owner != runner:
        lineage = (next(_serials), *lineage[: _MAX_LINEAGE - 1])
        _strand.set((runner, lineage))
    return lineage


def place_of(site: ParentContext, lineage: tuple[int, ...] | None = None) -> Caller:
    parent = site.parent
    if parent is not None:
        by_framework = parent.turn is not None and parent.turn.style != "loop" and not parent.shields
        return Caller(parent.turn if by_framework else parent, None, lineage or strand())
    # A sampled-out span is unknown to our processor, but its trace id serves as well.
    root: Hashable = site.above[-1] if site.above else trace.get_current_span(site.context).get_span_context().trace_id
    return Caller(None, root or None, lineage or strand())
