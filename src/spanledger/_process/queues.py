"""Notes who puts each item into a queue, and tells `workers` when it is taken. The items themselves are not touched.

Nothing is noted for a queue until work that has an owner uses it.
"""

import asyncio
import contextvars
import gc
import queue
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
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
from .workers import Origin, Sent, Taker

_RECORD = "_spanledger"
_QUEUE_MODULES = ("queue", "asyncio.queues", "anyio.streams.memory", "anyio.abc._streams", "trio._channel", "trio._abc")
_GO_BETWEENS = frozenset((
    *_QUEUE_MODULES, __name__, f"{__package__}.threads", "wrapt.wrappers",
    "anyio._core._streams", "asyncio.base_events", "asyncio.threads", "trio._util", "typing",
))  # fmt: skip
_QUEUES = (queue.Queue, asyncio.Queue)  # taken now, as gevent may replace them
_STACKS = (queue.LifoQueue, asyncio.LifoQueue)
_NOTHING = object()
_FOLLOWING = contained("follow a job through a queue")

_this_thread = threading.local()


class _Asker(NamedTuple):
    """The task and the code that have asked for an item."""

    task: Any
    code: CodeType
    callers_code: CodeType


class _Record:
    """What we keep for one queue: where it was made, and its log once it has one."""

    log: QueueLog | None = None

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # A copy of the queue has no record.

    def log_for(self, line: Any, context: Context) -> QueueLog | None:
        """Return the log, which begins when the queue is first used in a context that has an owner."""
        if self.log is None and context and not _is_a_pool(line) and has_owner(context):
            vars(self).setdefault("log", QueueLog())
        return self.log


_channels: IdentityMap[object, _Record] = IdentityMap()


def _record_of(line: Any, origin: Origin | None = None) -> _Record:
    """A queue holds its own record, so that the two are collected together with any items that are left."""
    if isinstance(line, _QUEUES):
        record: _Record | None = getattr(line, _RECORD, None)
        if not record:
            record = vars(line)[_RECORD] = _Record(origin or Origin())
        return record
    record = _channels.get(line._state)  # The two ends of a channel of anyio's or trio's share nothing public.
    if record is None:
        record = _Record(origin or Origin())
        _channels.set(line._state, record)
    return record


def _is_a_pool(line: Any) -> bool:
    """A stack of bounded size is how urllib3, redis and others keep their spare connections."""
    return isinstance(line, _STACKS) and line.maxsize > 0


def _is_idle(line: Any) -> bool:
    """Whether this queue has no log, and the caller no context. It is the quick way out for an app's other traffic."""
    return getattr(getattr(line, _RECORD, None), "log", True) is None and not get_current()


def _made(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> None:
    wrapped(*args, **kwargs)
    with _FOLLOWING:
        maker = _callers_frame().f_code
        _record_of(line, Origin(current_runner(), has_owner(get_current()), is_library(maker.co_filename)))


def _note_sent(line: Any, args: Arguments, kwargs: Keywords) -> tuple[QueueLog, Sent] | None:
    """This comes before the item is put, as a worker may take it at once."""
    with _FOLLOWING:
        context = get_current()
        log = _record_of(line).log_for(line, context)
        if log is not None:
            note_handed_on(context)
            item = args[0] if args else kwargs.get("item", kwargs.get("value"))
            sender = context if has_owner(context) else None
            return log, log.add(item, sender, getattr(line, "qsize", None))
    return None


def _put(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    if _is_idle(line) or _is_inner_call("send"):
        return wrapped(*args, **kwargs)
    noted = _note_sent(line, args, kwargs)
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        _withdraw(noted)
        raise


async def _put_async(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    noted = _note_sent(line, args, kwargs)
    try:
        return await wrapped(*args, **kwargs)
    except BaseException:
        _withdraw(noted)
        raise


def _withdraw(noted: tuple[QueueLog, Sent] | None) -> None:
    if noted is not None:
        log, sent = noted
        log.withdraw(sent)


def _get(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    if _is_idle(line):
        record = getattr(line, _RECORD)  # It may get a log while the caller waits.
    elif _is_inner_call("get", "receive"):
        record = None
    else:
        record = _record_to_take_from(line)
    item = _NOTHING
    try:
        item = wrapped(*args, **kwargs)
        return item
    finally:
        if record is not None and record.log is not None:
            with _FOLLOWING:
                way = args, tuple(kwargs.values())
                asker = getattr(_this_thread, "gets_for", None)
                if asker is None:
                    _note_taken(record, item, current_runner(), way, None)
                else:  # The loop runs this before it hands the item to the task.
                    with suppress(RuntimeError):  # It has been closed.
                        asker.task.get_loop().call_soon_threadsafe(_note_taken_for, asker, record, item, way)


def for_the_asking_task(job: Callable[..., Any]) -> Callable[..., Any]:
    """Return a pool's job. If it is a queue's `get`, as in `to_thread(jobs.get)`, the caller's task is the taker."""
    function: Any = job
    while isinstance(function, partial):
        is_in_a_context = isinstance(getattr(function.func, "__self__", None), contextvars.Context)
        function = function.args[0] if is_in_a_context and function.args else function.func
    line = getattr(function, "__self__", None)
    if not isinstance(line, _QUEUES) or function.__name__ != "get" or not asyncio.isfuture(current_task()):
        return job
    asker = _Asker(current_task(), *_asking_code())

    def get(*args: Any, **kwargs: Any) -> Any:
        try:
            _this_thread.gets_for = asker
            return job(*args, **kwargs)
        finally:
            _this_thread.gets_for = None

    return get


def _get_async(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The taker is the task that makes the coroutine, as `wait_for` and `wait` can run it in another."""
    if _is_idle(line) and not line.empty():
        return wrapped(*args, **kwargs)
    record = _record_to_take_from(line)
    if record is None:
        return wrapped(*args, **kwargs)
    return _receive(partial(wrapped, *args, **kwargs), record, _Asker(current_task(), *_asking_code()))


async def _receive(get: Callable[[], Any], record: _Record, asker: _Asker) -> Any:
    item = _NOTHING
    try:
        item = await get()
        return item
    finally:
        # A coroutine that is being collected is closed in whatever context that strikes.
        if record.log is not None and not isinstance(sys.exception(), GeneratorExit):
            with _FOLLOWING:
                if asker.task is None or asker.task is current_task():
                    _note_taken(record, item, current_runner(), "awaited", asker)
                else:
                    _note_taken_for(asker, record, item, "in another task")


def _note_taken_for(asker: _Asker, record: _Record, item: object, way: object) -> None:
    """Change the context of a task that is waiting for an item which another task or a thread has taken for it."""
    with _FOLLOWING:
        _variables_of(asker.task).run(_note_taken, record, item, runner_of(asker.task), way, asker)


def _record_to_take_from(line: Any) -> _Record | None:
    with _FOLLOWING:
        record = _record_of(line)
        if record.log is None:
            record.log_for(line, get_current())
        return record
    return None


def _note_taken(record: _Record, item: object, runner: Hashable, way: object, asker: _Asker | None) -> None:
    """`item` is `_NOTHING` if none came. Without `asker`, the function that has asked is still on the call stack."""
    assert record.log is not None
    sent = None if item is _NOTHING else record.log.take(item, runner)
    if not workers.may_move(record.origin, runner, sent):
        return
    asker = asker or _Asker(current_task(), *_asking_code())
    taker = Taker(runner, _is_main(asker.task), asker.code, asker.callers_code, way)
    if item is _NOTHING:
        workers.note_empty(record.origin, taker)
    else:
        workers.note_taken(record.origin, taker, sent)


def _callers_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame


def _asking_code() -> tuple[CodeType, CodeType]:
    """Return the code of the function that asks for an item, and that of its caller."""
    frame = _callers_frame()
    return frame.f_code, (frame.f_back or frame).f_code


def _is_inner_call(*outer_names: str) -> bool:
    """Whether the queue's own async method, which we have wrapped too, has called the caller's method."""
    frame = sys._getframe(2)
    if frame.f_code.co_name == "__call__" and frame.f_back is not None:  # wrapt, where it has no C extension
        frame = frame.f_back
    return frame.f_code.co_name in outer_names and frame.f_globals.get("__name__") in _QUEUE_MODULES


def _is_main(task: Any) -> bool:
    """Whether this is the main thread outside any task, or the task that its event loop was started to run."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    if task is None:
        return True
    if not asyncio.isfuture(task):
        return task.parent_nursery is not None and task.parent_nursery.parent_task.parent_nursery is None  # trio's
    # A loop stops when that task is done, and has no public way to name it.
    callbacks = getattr(task, "_callbacks", None) or ()
    return any("run_until_complete" in getattr(callback, "__qualname__", "") for callback, _ in callbacks)


def _variables_of(task: Any) -> contextvars.Context:
    """Return the context variables of a task that is waiting, or spare ones if it is not this loop's to change."""
    if not asyncio.isfuture(task) or task.get_loop() is not asyncio._get_running_loop():
        return contextvars.Context()
    if sys.version_info >= (3, 12):
        return task.get_context()  # type: ignore[attr-defined, no-any-return, unused-ignore]
    # Only the collector can show them, unless the task is written in Python, as under nest_asyncio.
    found = (each for each in gc.get_referents(task) if isinstance(each, contextvars.Context))
    return next(found, getattr(task, "_context", contextvars.Context()))


_LOST = "a queue's worker can charge one caller's job to another"
_ANYIO = "anyio.streams.memory"
_TRIO = "trio._channel"
TABLE: Table = {
    Target("queue", "Queue.__init__", _LOST): _made,
    Target("queue", "Queue.put Queue.get", _LOST): (_put, _get),
    Target("asyncio", "Queue.__init__", _LOST): _made,
    Target("asyncio", "Queue.put_nowait", _LOST): _put,
    Target("asyncio", "Queue.get_nowait Queue.get", _LOST): (_get, _get_async),
    Target(_ANYIO, "MemoryObjectReceiveStream.__init__", _LOST): _made,
    Target(_ANYIO, "MemoryObjectSendStream.send_nowait MemoryObjectSendStream.send", _LOST): (_put, _put_async),
    Target(_ANYIO, "MemoryObjectReceiveStream.receive_nowait", _LOST): _get,
    Target(_ANYIO, "MemoryObjectReceiveStream.receive", _LOST): _get_async,
    Target(_TRIO, "MemoryReceiveChannel.__init__", _LOST): _made,
    Target(_TRIO, "MemorySendChannel.send_nowait MemorySendChannel.send", _LOST): (_put, _put_async),
    Target(_TRIO, "MemoryReceiveChannel.receive_nowait MemoryReceiveChannel.receive", _LOST): (_get, _get_async),
}
