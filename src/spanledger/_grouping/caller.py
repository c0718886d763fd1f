"""Tells loop inference who is calling: in which operation, in which trace, and on which thread or task."""

import itertools
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import trace

from .._operations.operation import Position
from .._operations.turn import turn_of
from .._support.event_loops import current_task
from .matcher import Caller

_MAX_ANCESTRY = 4
_serials = itertools.count(1)

# The system's id of the thread or task that set the value, and its ancestry. A new task inherits its starter's value.
_task: ContextVar[tuple[int, tuple[int, ...]]] = ContextVar("spanledger.task", default=(0, ()))


class _Token:
    """An object that can have weak references."""


class ThreadWatch:
    """Tells whether the thread that created it has ended. The thread's id cannot, as the system reuses ids."""

    _of_this_thread = threading.local()

    def __init__(self) -> None:
        # Python drops a thread's local values when the thread ends.
        token = vars(self._of_this_thread).setdefault("token", _Token())
        self._token = weakref.ref(token)

    @property
    def has_ended(self) -> bool:
        return self._token() is None


def task_ancestry() -> tuple[int, ...]:
    """Return a number for this thread or task, followed by the numbers of those that started it.

    We number them ourselves, because the system reuses its ids.
    """
    task = current_task()
    system_id = id(task) if task else threading.get_ident()
    set_by, ancestry = _task.get()
    if set_by != system_id:
        ancestry = (next(_serials), *ancestry[: _MAX_ANCESTRY - 1])
        _task.set((system_id, ancestry))
    return ancestry


@contextmanager
def started_by(ancestry: tuple[int, ...]) -> Iterator[None]:
    """Have this task count, during a block, as one that the task with this `task_ancestry` has started."""
    token = _task.set((0, ancestry))
    try:
        yield
    finally:
        _task.reset(token)


def caller_at(position: Position, ancestry: tuple[int, ...] | None = None) -> Caller:
    """Return who is calling from `position`. `ancestry` is that of another task, if the call is made for it."""
    ancestry = ancestry or task_ancestry()
    parent = position.parent
    if parent is not None:
        turn = turn_of(parent)
        if turn is not None and not turn.policy.app_runs_tools and not parent.children_are_side_calls:
            return Caller(turn, None, ancestry)  # All the steps of a framework's turn are one caller.
        return Caller(parent, None, ancestry)

    root: Hashable
    if position.ancestors:
        root = position.ancestors[-1]
    else:  # Our processor does not know a span that the sampler has dropped, but its trace id serves as well.
        root = trace.get_current_span(position.context).get_span_context().trace_id
    return Caller(None, root or None, ancestry)
