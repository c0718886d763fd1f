"""Records who puts each item into a queue, and tells `queue_takers` when it is taken. No item is touched.

Nothing is recorded for a queue until it is used in a context that has an owner, such as a turn. Here "queue" also
covers the memory channels of anyio and trio.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry.context import get_current

from .._operations.jobs import note_handed_on
from .._operations.ownership import has_owner
from .._patching import Arguments, Keywords, Table
from .._support import Target
from .._support.event_loops import current_runner, current_task
from .._support.identity import IdentityMap
from .queue_code import is_library
from .queue_log import QueueRecord
from .queue_takers import (
    FOLLOWING,
    NO_ITEM,
    QUEUE_MODULES,
    QUEUES,
    Asker,
    current_asker,
    note_got,
    note_taken,
    note_taken_for,
    users_frame,
)
from .workers import QueueOrigin

_RECORD_ATTRIBUTE = "_spanledger"

_channel_records: IdentityMap[object, QueueRecord] = IdentityMap()


def _record_of(queue: Any, origin: QueueOrigin | None = None) -> QueueRecord:
    """Return a queue's record, and make one if it has none."""
    if isinstance(queue, QUEUES):
        # A queue holds its own record, so that the two are collected together with any items that are left.
        record: QueueRecord | None = getattr(queue, _RECORD_ATTRIBUTE, None)
        if not record:
            record = QueueRecord(origin or QueueOrigin())
            vars(queue)[_RECORD_ATTRIBUTE] = record
        return record

    record = _channel_records.get(queue._state)  # The two ends of a channel share nothing public.
    if record is None:
        record = QueueRecord(origin or QueueOrigin())
        _channel_records.set(queue._state, record)
    return record


def _is_unfollowed(queue: Any) -> bool:
    """Return whether the queue has a record with no log, and the caller no context.

    This is the quick way out for the app's other traffic.
    """
    record = getattr(queue, _RECORD_ATTRIBUTE, None)
    return getattr(record, "log", True) is None and not get_current()


def _init(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> None:
    """Record where a new queue is made."""
    wrapped(*args, **kwargs)
    with FOLLOWING:
        makers_file = users_frame().f_code.co_filename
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
    with FOLLOWING:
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

    item = NO_ITEM
    try:
        item = wrapped(*args, **kwargs)
        return item
    finally:
        if record is not None and record.log is not None:
            with FOLLOWING:
                note_got(record, item, way=(args, tuple(kwargs.values())))


def _get_async(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Treat the task that makes the coroutine as the taker, since `wait_for` and `wait` can run it in another task."""
    if _is_unfollowed(queue) and not queue.empty():
        return wrapped(*args, **kwargs)

    record = _record_to_take_from(queue)
    if record is None:
        return wrapped(*args, **kwargs)
    return _receive(partial(wrapped, *args, **kwargs), record, current_asker())


async def _receive(get: Callable[[], Any], record: QueueRecord, asker: Asker) -> Any:
    item = NO_ITEM
    try:
        item = await get()
        return item
    finally:
        # `GeneratorExit` means that the garbage collector is closing this coroutine, in whatever context it runs.
        if record.log is not None and not isinstance(sys.exception(), GeneratorExit):
            with FOLLOWING:
                if asker.task is None or asker.task is current_task():
                    note_taken(record, item, current_runner(), way="awaited", asker=asker)
                else:
                    note_taken_for(asker, record, item, way="in another task")


def _record_to_take_from(queue: Any) -> QueueRecord | None:
    """Return a queue's record, with a log if the caller's context has an owner. Return None after a fault."""
    with FOLLOWING:
        record = _record_of(queue)
        if record.log is None:
            record.ensure_log(queue, get_current())
        return record
    return None


def _is_inner_call(*outer_names: str) -> bool:
    """Return whether the wrapped method was called by the queue's own async method, which we have wrapped too."""
    frame = sys._getframe(2)  # This is the caller of the wrapper that calls us.
    if frame.f_code.co_name == "__call__" and frame.f_back is not None:  # wrapt adds it if it has no C extension.
        frame = frame.f_back
    return frame.f_code.co_name in outer_names and frame.f_globals.get("__name__") in QUEUE_MODULES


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
