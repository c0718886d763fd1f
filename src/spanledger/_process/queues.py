"""Notes who puts each item into a queue, and tells `workers` when it is taken. The items themselves are not touched.

Nothing is noted for a queue until work that has an owner uses it.
"""

import asyncio
import contextvars
import gc
import queue
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable
from types import CodeType, FrameType
from typing import Any

from opentelemetry.context import Context, get_current

from .._patching import Arguments, Keywords, Table
from .._runtime.jobs import current_runner, note_handed_on, runner_of
from .._runtime.ownership import has_owner
from .._support import Target, contained
from .._support.event_loops import current_task
from .._support.identity import IdentityMap
from .._support.lock import RLock
from . import workers
from .workers import Origin, Sent, Taker

_Codes = tuple[CodeType, CodeType]

_RECORD = "_spanledger"
_QUEUE_MODULES = ("queue", "asyncio.queues", "anyio.streams.memory", "anyio.abc._streams", "trio._channel", "trio._abc")
_GO_BETWEENS = frozenset((*_QUEUE_MODULES, __name__, "wrapt.wrappers"))
_QUEUES = (queue.Queue, asyncio.Queue)  # taken now, as gevent may replace them
_STACKS = (queue.LifoQueue, asyncio.LifoQueue)
_MAX_LENT = 256
_MAX_STALE = 1024
_NOTHING = object()
_FOLLOWING = contained("follow a job through a queue")


class _Log:
    """Who has sent the items that are in one queue."""

    def __init__(self) -> None:
        self._lock = RLock()  # not the shared one, whose holder may be waiting to log through a queue
        self._sent: OrderedDict[int, list[Sent]] = OrderedDict()  # by id; one object can be in a queue several times
        self._lent: OrderedDict[int, Hashable] = OrderedDict()  # who took each of the latest items

    def add(self, item: object, sender: Context | None, size: Callable[[], int] | None) -> Sent:
        # The app may have emptied the queue behind the back of its methods.
        has_stale = len(self._sent) > _MAX_STALE and size is not None and len(self._sent) > size() + _MAX_STALE
        with self._lock:
            if has_stale and self._sent:
                self._sent.popitem(last=False)
            taker = self._lent.pop(id(item), None)
            sent = Sent(item, sender, time.time_ns(), taker is not None and taker == current_runner())
            self._sent.setdefault(id(item), []).append(sent)
        return sent

    def withdraw(self, sent: Sent) -> None:
        with self._lock:
            others = [each for each in self._sent.pop(id(sent.item), ()) if each is not sent]
            if others:
                self._sent[id(sent.item)] = others

    def take(self, item: object, runner: Hashable) -> Sent | None:
        with self._lock:
            self._lent[id(item)] = runner
            if len(self._lent) > _MAX_LENT:
                self._lent.popitem(last=False)
            waiting = self._sent.get(id(item))
            if waiting is None:
                return None
            if len(waiting) == 1:
                del self._sent[id(item)]
            return waiting.pop(0)


class _Record:
    """What we keep for one queue: where it was made, and its log once it has one."""

    log: _Log | None = None

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # A copy of the queue has no record.

    def log_for(self, line: Any, context: Context) -> _Log | None:
        """Return the log, which begins when the queue is first used in a context that has an owner."""
        if self.log is None and context and not _is_a_pool(line) and has_owner(context):
            vars(self).setdefault("log", _Log())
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


def _made(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> None:
    wrapped(*args, **kwargs)
    with _FOLLOWING:
        _record_of(line, Origin(current_runner(), has_owner(get_current())))


def _note_sent(line: Any, args: Arguments, kwargs: Keywords) -> tuple[_Log, Sent] | None:
    """This comes before the item is put, as a worker may take it at once."""
    with _FOLLOWING:
        context = get_current()
        log = _record_of(line).log_for(line, context)
        if log is not None and not _is_inner_call():
            note_handed_on(context)
            item = args[0] if args else kwargs.get("item", kwargs.get("value"))
            return log, log.add(item, context if has_owner(context) else None, getattr(line, "qsize", None))
    return None


def _put(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    noted = _note_sent(line, args, kwargs)
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        if noted:
            noted[0].withdraw(noted[1])
        raise


async def _send(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    noted = _note_sent(line, args, kwargs)
    try:
        return await wrapped(*args, **kwargs)
    except BaseException:
        if noted:
            noted[0].withdraw(noted[1])
        raise


def _get(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    record = _before_taking(line)
    item = _NOTHING
    try:
        item = wrapped(*args, **kwargs)
        return item
    finally:
        if record is not None and record.log is not None and not _is_inner_call():
            with _FOLLOWING:
                way = args, tuple(kwargs.values())
                _note_taken(record, Taker(current_runner(), _is_main(current_task()), *_asking_code(), way), item)


def _get_async(wrapped: Any, line: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The taker is the task that makes the coroutine, as `wait_for` and `wait` can run it in another."""
    record = _before_taking(line)
    if record is None:
        return wrapped(*args, **kwargs)
    return _receive(wrapped, args, kwargs, record, current_task(), _asking_code())


async def _receive(wrapped: Any, args: Arguments, kwargs: Keywords, record: _Record, task: Any, code: _Codes) -> Any:
    item = _NOTHING
    try:
        item = await wrapped(*args, **kwargs)
        return item
    except GeneratorExit:
        task = None  # It is being collected, in whatever context that strikes.
        raise
    finally:
        if record.log is not None and task is not None:
            with _FOLLOWING:
                is_direct = task is current_task()
                taker = Taker(runner_of(task), _is_main(task), *code, is_direct)
                if is_direct:
                    _note_taken(record, taker, item)
                elif (variables := _variables_of(task)) is not None:
                    variables.run(_note_taken, record, taker, item)


def _before_taking(line: Any) -> _Record | None:
    with _FOLLOWING:
        record = _record_of(line)
        if record.log is None:
            record.log_for(line, get_current())
        return record
    return None


def _note_taken(record: _Record, taker: Taker, item: object) -> None:
    assert record.log is not None
    if item is _NOTHING:
        workers.note_empty(record.origin, taker)
    else:
        workers.note_taken(record.origin, taker, record.log.take(item, taker.runner))


def _callers_frame(go_betweens: Container[str]) -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in go_betweens:
        frame = frame.f_back
    return frame


def _asking_code() -> _Codes:
    """Return the code of the function that asks for an item, and that of its caller."""
    frame = _callers_frame(_GO_BETWEENS)
    return frame.f_code, (frame.f_back or frame).f_code


def _is_inner_call() -> bool:
    """Whether the queue's own async method, which we have wrapped too, has called this one."""
    frame = _callers_frame((__name__, "wrapt.wrappers"))
    return frame.f_code.co_name in ("get", "send", "receive") and frame.f_globals.get("__name__") in _QUEUE_MODULES


def _is_main(task: Any) -> bool:
    """Whether this is the main thread outside any task, or the task that its event loop was started to run."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    if task is None:
        return True
    if not isinstance(task, asyncio.Future):
        return task.parent_nursery is not None and task.parent_nursery.parent_task.parent_nursery is None  # trio's
    # A loop stops when that task is done, and has no public way to name it.
    callbacks = getattr(task, "_callbacks", None) or ()
    return any("run_until_complete" in getattr(callback, "__qualname__", "") for callback, _ in callbacks)


def _variables_of(task: Any) -> contextvars.Context | None:
    """Return the context variables of a task that is waiting. Before Python 3.12, only the collector can show them."""
    if not isinstance(task, asyncio.Future) or task.done() or task.get_loop() is not asyncio.get_running_loop():
        return None
    if hasattr(task, "get_context"):
        return task.get_context()  # type: ignore[no-any-return]
    if hasattr(task, "_context"):  # It is written in Python, as under nest_asyncio.
        return task._context  # type: ignore[no-any-return]
    return next((each for each in gc.get_referents(task) if isinstance(each, contextvars.Context)), None)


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
    Target(_ANYIO, "MemoryObjectSendStream.send_nowait MemoryObjectSendStream.send", _LOST): (_put, _send),
    Target(_ANYIO, "MemoryObjectReceiveStream.receive_nowait", _LOST): _get,
    Target(_ANYIO, "MemoryObjectReceiveStream.receive", _LOST): _get_async,
    Target(_TRIO, "MemoryReceiveChannel.__init__", _LOST): _made,
    Target(_TRIO, "MemorySendChannel.send_nowait MemorySendChannel.send", _LOST): (_put, _send),
    Target(_TRIO, "MemoryReceiveChannel.receive_nowait MemoryReceiveChannel.receive", _LOST): (_get, _get_async),
}
