"""Records who puts each item into a queue, and tells `workers` when it is taken. The items themselves are not touched.

Nothing is recorded for a queue until it is used in a context that has an owner, such as a turn. Here "queue" also
covers the memory channels of anyio and trio.
"""

import asyncio
import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from queue import LifoQueue, Queue
from types import CodeType, FrameType
from typing import Any, NamedTuple

from opentelemetry.context import Context, get_current

from .._operations.jobs import note_handed_on
from .._operations.ownership import has_owner
from .._patching import Arguments, Keywords, Table
from .._support import Target, contained
from .._support.event_loops import current_runner, current_task, runner_of
from .._support.identity import IdentityMap
from . import workers
from .queue_code import is_library
from .queue_log import QueueLog
from .workers import QueueOrigin, Taker

_RECORD_ATTRIBUTE = "_spanledger"
_QUEUE_MODULES = ("queue", "asyncio.queues", "anyio.streams.memory", "anyio.abc._streams", "trio._channel", "trio._abc")
# The frames of these modules lie between a queue's user and our wrappers.
_INTERMEDIATE_MODULES = frozenset((
    *_QUEUE_MODULES, __name__, f"{__package__}.threads", "wrapt.wrappers",
    "anyio._core._streams", "asyncio.base_events", "asyncio.threads", "trio._util", "typing",
    "_spanledger_alone",  # `_launch/bootstrap` gives this name to the file that wraps `get` before tracing starts.
))  # fmt: skip
# These classes are read at import, as gevent may replace them later.
_QUEUES = (Queue, asyncio.Queue)
_STACKS = (LifoQueue, asyncio.LifoQueue)
_NO_ITEM = object()
_FOLLOWING = contained("follow a job through a queue")

_this_thread = threading.local()  # Its `gets_for` is the `GetForTask` that this thread is running.


class _Asker(NamedTuple):
    """The task that has asked for an item, with the code of the function that asked and of that function's caller."""

    task: Any
    code: CodeType
    callers_code: CodeType


class _QueueRecord:
    """What we keep for one queue: where it was made, and its log once it has one."""

    log: QueueLog | None = None

    def __init__(self, origin: QueueOrigin) -> None:
        self.origin = origin

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # A copy of the queue gets `False` in place of a record.

    def ensure_log(self, queue: Any, context: Context) -> QueueLog | None:
        """Return the log, or None. It begins when the queue is first used in a context that has an owner."""
        if self.log is None and context and not _is_a_pool(queue) and has_owner(context):
            vars(self).setdefault("log", QueueLog())  # If two threads get here at once, they share one log.
        return self.log


_channel_records: IdentityMap[object, _QueueRecord] = IdentityMap()


def _record_of(queue: Any, origin: QueueOrigin | None = None) -> _QueueRecord:
    """Return a queue's record, and make one if it has none."""
    if isinstance(queue, _QUEUES):
        # A queue holds its own record, so that the two are collected together with any items that are left.
        record: _QueueRecord | None = getattr(queue, _RECORD_ATTRIBUTE, None)
        if not record:
            record = _QueueRecord(origin or QueueOrigin())
            vars(queue)[_RECORD_ATTRIBUTE] = record
        return record

    record = _channel_records.get(queue._state)  # The two ends of a channel share nothing public.
    if record is None:
        record = _QueueRecord(origin or QueueOrigin())
        _channel_records.set(queue._state, record)
    return record


def _is_a_pool(queue: Any) -> bool:
    """Return whether this is a stack of bounded size, in which urllib3, redis and others keep spare connections."""
    return isinstance(queue, _STACKS) and queue.maxsize > 0


def _is_unfollowed(queue: Any) -> bool:
    """Return whether the queue has a record with no log, and the caller no context.

    This is the quick way out for the app's other traffic.
    """
    record = getattr(queue, _RECORD_ATTRIBUTE, None)
    return getattr(record, "log", True) is None and not get_current()


def _init(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> None:
    """Record where a new queue is made."""
    wrapped(*args, **kwargs)
    with _FOLLOWING:
        makers_file = _callers_frame().f_code.co_filename
        origin = QueueOrigin(current_runner(), has_owner(get_current()), is_library(makers_file))
        _record_of(queue, origin)


def _put(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> Any:
    if _is_unfollowed(queue) or _is_inner_call("send"):
        return wrapped(*args, **kwargs)

    undo = _note_sent(queue, args, kwargs)
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        if undo is not None:
            undo()
        raise


async def _put_async(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> Any:
    undo = _note_sent(queue, args, kwargs)
    try:
        return await wrapped(*args, **kwargs)
    except BaseException:
        if undo is not None:
            undo()
        raise


def _note_sent(queue: Any, args: Arguments, kwargs: Keywords) -> Callable[[], None] | None:
    """Log an item and return a function that undoes this, or return None if the queue has no log.

    This comes before the item is put, as a worker may take it at once.
    """
    with _FOLLOWING:
        context = get_current()
        log = _record_of(queue).ensure_log(queue, context)
        if log is not None:
            note_handed_on(context)
            item = args[0] if args else kwargs.get("item", kwargs.get("value"))
            sender = context if has_owner(context) else None
            sent = log.add(item, sender, getattr(queue, "qsize", None))
            return partial(log.withdraw, sent)
    return None


def _get(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> Any:
    if _is_unfollowed(queue):
        record = getattr(queue, _RECORD_ATTRIBUTE)  # The record may get a log while the caller waits.
    elif _is_inner_call("get", "receive"):
        record = None
    else:
        record = _record_to_take_from(queue)

    item = _NO_ITEM
    try:
        item = wrapped(*args, **kwargs)
        return item
    finally:
        if record is not None and record.log is not None:
            with _FOLLOWING:
                way = (args, tuple(kwargs.values()))
                job = getattr(_this_thread, "gets_for", None)
                if job is None:
                    _note_taken(record, item, current_runner(), way, asker=None)
                else:
                    job.note_taken(record, item, way)


class GetForTask:
    """A call of a queue's `get` that a pool's thread makes for a task. The task is the item's taker."""

    def __init__(self, get: Callable[..., Any]) -> None:
        self._get = get
        self._asker = _current_asker()
        self._taken: tuple[_QueueRecord, object, object] | None = None  # what the task has yet to be told of

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            _this_thread.gets_for = self
            return self._get(*args, **kwargs)
        finally:
            _this_thread.gets_for = None

    def note_taken(self, record: _QueueRecord, item: object, way: object) -> None:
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
            _note_taken(record, item, current_runner(), way, self._asker)
        else:
            _note_taken_for(self._asker, record, item, way)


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
    is_a_queues_get = isinstance(owner, _QUEUES) and function.__name__ == "get"
    if not is_a_queues_get or not asyncio.isfuture(current_task()):
        return job
    return GetForTask(job)


def _get_async(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Treat the task that makes the coroutine as the taker, since `wait_for` and `wait` can run it in another task."""
    if _is_unfollowed(queue) and not queue.empty():
        return wrapped(*args, **kwargs)

    record = _record_to_take_from(queue)
    if record is None:
        return wrapped(*args, **kwargs)
    return _receive(partial(wrapped, *args, **kwargs), record, _current_asker())


async def _receive(get: Callable[[], Any], record: _QueueRecord, asker: _Asker) -> Any:
    item = _NO_ITEM
    try:
        item = await get()
        return item
    finally:
        # `GeneratorExit` means that the garbage collector is closing this coroutine, in whatever context it runs.
        if record.log is not None and not isinstance(sys.exception(), GeneratorExit):
            with _FOLLOWING:
                if asker.task is None or asker.task is current_task():
                    _note_taken(record, item, current_runner(), way="awaited", asker=asker)
                else:
                    _note_taken_for(asker, record, item, way="in another task")


def _record_to_take_from(queue: Any) -> _QueueRecord | None:
    """Return a queue's record, with a log if the caller's context has an owner. Return None after a fault."""
    with _FOLLOWING:
        record = _record_of(queue)
        if record.log is None:
            record.ensure_log(queue, get_current())
        return record
    return None


def _note_taken_for(asker: _Asker, record: _QueueRecord, item: object, way: object) -> None:
    """Change the context of a task that is waiting for an item which another task or a thread has taken for it."""
    with _FOLLOWING:
        variables = _context_variables_of(asker.task)
        variables.run(_note_taken, record, item, runner_of(asker.task), way, asker)


def _note_taken(record: _QueueRecord, item: object, runner: Hashable, way: object, asker: _Asker | None) -> None:
    """Tell `workers` that an item was taken, or that none came if `item` is `_NO_ITEM`.

    `asker` is None if the function that asked is still on the call stack.
    """
    assert record.log is not None
    sent = None if item is _NO_ITEM else record.log.take(item, runner)
    if not workers.may_change_context(record.origin, runner, sent):
        return

    if asker is None:
        asker = _current_asker()
    taker = Taker(runner, _is_main(asker.task), asker.code, asker.callers_code, way)
    if item is _NO_ITEM:
        workers.note_empty(record.origin, taker)
    else:
        workers.note_taken(record.origin, taker, sent)


def _callers_frame() -> FrameType:
    """Return the frame of the code that is using the queue."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _INTERMEDIATE_MODULES:
        frame = frame.f_back
    return frame


def _current_asker() -> _Asker:
    task = current_task()
    frame = _callers_frame()
    outer_frame = frame.f_back or frame
    return _Asker(task, frame.f_code, outer_frame.f_code)


def _is_inner_call(*outer_names: str) -> bool:
    """Return whether the wrapped method was called by the queue's own async method, which we have wrapped too."""
    frame = sys._getframe(2)  # This is the caller of the wrapper that calls us.
    if frame.f_code.co_name == "__call__" and frame.f_back is not None:  # wrapt adds it if it has no C extension.
        frame = frame.f_back
    return frame.f_code.co_name in outer_names and frame.f_globals.get("__name__") in _QUEUE_MODULES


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


_LOST = "a queue's worker can charge one caller's job to another"
_ANYIO = "anyio.streams.memory"
_TRIO = "trio._channel"
TABLE: Table = {
    Target("queue", "Queue.__init__", _LOST): _init,
    Target("queue", "Queue.put Queue.get", _LOST): (_put, _get),
    Target("asyncio", "Queue.__init__", _LOST): _init,
    Target("asyncio", "Queue.put_nowait", _LOST): _put,
    Target("asyncio", "Queue.get_nowait Queue.get", _LOST): (_get, _get_async),
    Target(_ANYIO, "MemoryObjectReceiveStream.__init__", _LOST): _init,
    Target(_ANYIO, "MemoryObjectSendStream.send_nowait MemoryObjectSendStream.send", _LOST): (_put, _put_async),
    Target(_ANYIO, "MemoryObjectReceiveStream.receive_nowait", _LOST): _get,
    Target(_ANYIO, "MemoryObjectReceiveStream.receive", _LOST): _get_async,
    Target(_TRIO, "MemoryReceiveChannel.__init__", _LOST): _init,
    Target(_TRIO, "MemorySendChannel.send_nowait MemorySendChannel.send", _LOST): (_put, _put_async),
    Target(_TRIO, "MemoryReceiveChannel.receive_nowait MemoryReceiveChannel.receive", _LOST): (_get, _get_async),
}
