"""Tells loop inference who is calling: in which operation, trace, and thread or task."""

import itertools
import threading
from collections.abc import Hashable
from contextvars import ContextVar

from opentelemetry import trace

from .._operations.operation import Position
from .._operations.turn import turn_of
from .._support.event_loops import current_task
from .matcher import Caller

_MAX_ANCESTRY = 4
_serials = itertools.count(1)
_task: ContextVar[tuple[int, tuple[int, ...]]] = ContextVar("spanledger.task", default=(0, ()))


def task_ancestry() -> tuple[int, ...]:
    """A number for this thread or task, then those of the ones that started it. The system's own ids are reused."""
    task = current_task()
    runner = id(task) if task else threading.get_ident()
    owner, ancestry = _task.get()
    if owner != runner:
        ancestry = (next(_serials), *ancestry[: _MAX_ANCESTRY - 1])
        _task.set((runner, ancestry))
    return ancestry


def caller_at(position: Position, ancestry: tuple[int, ...] | None = None) -> Caller:
    context, parent, above, *_ = position
    if parent is not None:
        turn = turn_of(parent)
        by_framework = turn is not None and not turn.policy.app_runs_tools and not parent.children_are_side_calls
        return Caller(turn if by_framework else parent, None, ancestry or task_ancestry())
    # A sampled-out span is unknown to our processor, but its trace id serves as well.
    root: Hashable = above[-1] if above else trace.get_current_span(context).get_span_context().trace_id
    return Caller(None, root or None, ancestry or task_ancestry())
