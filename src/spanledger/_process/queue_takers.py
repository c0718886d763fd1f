"""Finds the thread or task that an item was taken from a queue for, and tells `workers` of it in that one's context."""

import asyncio
import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from queue import Queue
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._support import contained
from .._support.event_loops import current_runner, current_task, runner_of
from .._support.stack import frame_outside
from . import workers
from .queue_log import QueueRecord
from .workers import Taker

QUEUE_MODULES = ("queue", "asyncio.queues", "anyio.streams.memory", "anyio.abc._streams", "trio._channel", "trio._abc")
# The frames of these modules lie between a queue's user and our wrappers.
_INTERMEDIATE_MODULES = tuple(f"{module}." for module in (
    *QUEUE_MODULES, __name__, f"{__package__}.queues", f"{__package__}.threads", "wrapt.wrappers",
    "anyio._core._streams", "asyncio.base_events", "asyncio.threads", "trio._util", "typing",
    "_spanledger_alone",  # `_launch/bootstrap` gives this name to the file that wraps `get` before tracing starts.
))  # fmt: skip
QUEUES = (Queue, asyncio.Queue)  # These classes are read at import, as gevent may replace them later.
NO_ITEM = object()
FOLLOWING = contained("follow a job through a queue")

_this_thread = threading.local()  # Its `gets_for` is the `GetForTask` that this thread is running.


class Asker(NamedTuple):
    """The task that has asked for an item, with the code of the function that asked and of that function's caller."""

    task: Any
    code: CodeType
    callers_code: CodeType


class GetForTask:
    """A call of a queue's `get` that a pool's thread makes for a task. The task is the item's taker."""

    def __init__(self, get: Callable[..., Any]) -> None:
        self._get = get
        self._asker = current_asker()
        self._taken: tuple[QueueRecord, object, object] | None = None  # what the task has yet to be told of

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            _this_thread.gets_for = self
            return self._get(*args, **kwargs)
        finally:
            _this_thread.gets_for = None

    def note_taken(self, record: QueueRecord, item: object, way: object) -> None:
        """Have the task's loop change the task's context. It does so before it wakes the task with the item."""
        self._taken = (record, item, way)
        with suppress(RuntimeError):  # The loop has been closed.
            self._asker.task.get_loop().call_soon_threadsafe(self._tell_task)

    def tell_task_now(self) -> None:
        """Change the task's context at once, if the task is the caller."""
        if current_task() is self._asker.task:
            self._tell_task()

    def _tell_task(self) -> None:
        if self._taken is None:
            return
        record, item, way = self._taken
        self._taken = None

        if current_task() is self._asker.task:
            note_taken(record, item, current_runner(), way, self._asker)
        else:
            note_taken_for(self._asker, record, item, way)


def for_the_asking_task(job: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that a thread pool should run for `job`.

    If the job is a queue's `get`, as in `to_thread(jobs.get)`, that function makes the calling task the item's taker.
    Any other job is returned as it is.
    """
    function: Any = job
    while isinstance(function, partial):
        is_context_run = isinstance(getattr(function.func, "__self__", None), contextvars.Context)
        function = function.args[0] if is_context_run and function.args else function.func

    owner = getattr(function, "__self__", None)
    is_a_queues_get = isinstance(owner, QUEUES) and function.__name__ == "get"
    if not is_a_queues_get or not asyncio.isfuture(current_task()):
        return job
    return GetForTask(job)


def note_got(record: QueueRecord, item: object, way: object) -> None:
    """Record that a plain `get` has ended on this thread, which may have made it for a task."""
    job = getattr(_this_thread, "gets_for", None)
    if job is None:
        note_taken(record, item, current_runner(), way, asker=None)
    else:
        job.note_taken(record, item, way)


def note_taken_for(asker: Asker, record: QueueRecord, item: object, way: object) -> None:
    """Change the context of a task that is waiting for an item which another task or a thread has taken for it."""
    with FOLLOWING:
        variables = _context_variables_of(asker.task)
        variables.run(note_taken, record, item, runner_of(asker.task), way, asker)


def note_taken(record: QueueRecord, item: object, runner: Hashable, way: object, asker: Asker | None) -> None:
    """Tell `workers` that an item was taken, or that none came if `item` is `NO_ITEM`.

    `asker` is None if the function that asked is still on the call stack.
    """
    assert record.log is not None
    sent = None if item is NO_ITEM else record.log.take(item, runner)
    if not workers.may_change_context(record.origin, runner, sent):
        return

    if asker is None:
        asker = current_asker()
    taker = Taker(runner, _is_main(asker.task), asker.code, asker.callers_code, way)
    if item is NO_ITEM:
        workers.note_empty(record.origin, taker)
    else:
        workers.note_taken(record.origin, taker, sent)


def users_frame() -> FrameType:
    """Return the frame of the code that is using the queue."""
    return frame_outside(_INTERMEDIATE_MODULES)


def current_asker() -> Asker:
    task = current_task()
    frame = users_frame()
    outer_frame = frame.f_back or frame
    return Asker(task, frame.f_code, outer_frame.f_code)


def _is_main(task: Any) -> bool:
    """Return whether this is the main thread outside any task, or the task that its event loop was started to run."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    if task is None:
        return True

    if not asyncio.isfuture(task):  # The task is trio's, whose main task is a child of the root task.
        return task.parent_nursery is not None and task.parent_nursery.parent_task.parent_nursery is None

    # An asyncio loop has no public way to name its main task, but it adds a callback that stops it when that is done.
    callbacks = getattr(task, "_callbacks", None) or ()
    return any("run_until_complete" in getattr(callback, "__qualname__", "") for callback, _context in callbacks)


def _context_variables_of(task: Any) -> contextvars.Context:
    """Return the context variables of a waiting task, or a throwaway set if the task is not this loop's to change."""
    if not asyncio.isfuture(task) or task.get_loop() is not asyncio._get_running_loop():
        return contextvars.Context()
    if sys.version_info >= (3, 12):
        return task.get_context()  # type: ignore[attr-defined, no-any-return, unused-ignore]

    # Before 3.12, only the garbage collector can show them, unless the task is written in Python, as with nest_asyncio.
    for referent in gc.get_referents(task):
        if isinstance(referent, contextvars.Context):
            return referent
    return getattr(task, "_context", contextvars.Context())
