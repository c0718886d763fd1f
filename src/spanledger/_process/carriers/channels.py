"""Carries a turn with each item that the app sends to a worker through a queue or a pipe of `multiprocessing`.

The worker is in the sender's turn until it takes its next item from that channel. Channels also carry results, and
whoever takes one of those goes on with its own work. So an item is a job only for a child process that is in no work of
its own, and never for a process that the work has come through.
"""

import os
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from ..._operations import state
from ..._operations.operation import Position
from ..._operations.ownership import work_of
from ..._operations.position import AppSpan
from ..._operations.visits import VISIT_KEY, ProcessVisit
from ..._patching import Arguments, Keywords, Patches, argument, with_argument
from ..._recorder.handoffs import HANDING_OFF, POOL_JOB, Ticket, hand_off
from ..._support import Target
from ..._support.processes import multiprocessing_parent_pid
from ..._support.stack import frame_outside
from ..queue_code import is_library
from ..workers import MAX_BATCH

_IS_A_PIPE = "_spanledger_is_a_pipe"  # A connection without this attribute may lead to another host.
# The frames of these modules lie between a channel's user and this module.
_INTERMEDIATE_MODULES = ("spanledger.", "multiprocessing.queues", "multiprocessing.connection", "wrapt.")
_THREAD_POOL = "concurrent.futures.thread"


class _ItemWithTicket(NamedTuple):
    """An item on its way. It unpickles as the item alone.

    Attributes:
        passed: The ids of the processes that the work has come through, and of their parents.
    """

    item: object
    ticket: str
    passed: frozenset[int | None]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, tuple(self)


class _Job(ProcessVisit):
    """The visit for one item that a worker has taken.

    Attributes:
        idle_context: The worker's context when it has no job.
        channel: Where the item came from, or None if tracing began only as it arrived.
        way: How the worker asked for the first item of the batch. It waits for that one, and asks for the rest in
            another way.
        batch: The tickets of the items that the worker holds, one for each hand-off.
    """

    def __init__(self, ticket: Ticket, passed: frozenset[int | None], idle_context: Context) -> None:
        super().__init__(ticket)
        self.passed = passed
        self.idle_context = idle_context
        self.channel: object = None
        self.way: object = None
        self.batch = {ticket.token: ticket}
        self.is_used = False

    def enter(self, position: Position) -> Position:
        """Join the sender. A batch of several senders' jobs is charged to none of them."""
        self.is_used = True
        if len(self.batch) == 1:
            return super().enter(position)

        for ticket in self.batch.values():
            ticket.note_not_joined()
        return position

    def follow(self, previous: "_Job") -> None:
        """Take on the batch of the worker's previous job, if the worker is still collecting that."""
        if previous.is_used or previous.way in (None, self.way):
            return
        self.way = previous.way
        earlier = list(previous.batch.items())[-MAX_BATCH:]
        self.batch.update(earlier)


def _current_job() -> _Job | None:
    visit = otel_context.get_value(VISIT_KEY)
    return visit if isinstance(visit, _Job) else None


def _is_sent_by_the_app() -> bool:
    """Return False for a library's own messages, such as a process pool's or a logger's."""
    frame = frame_outside(_INTERMEDIATE_MODULES)
    return frame.f_globals.get("__name__") == _THREAD_POOL or not is_library(frame.f_code.co_filename)


def _put(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    with HANDING_OFF:
        item = argument(args, kwargs, 0, "obj")
        may_be_a_job = item is not None and _is_sent_by_the_app()  # None is a signal.
        sent = hand_off(POOL_JOB) if may_be_a_job else None
        if sent:
            sent.wait()
            job = _current_job()
            passed = job.passed if job else frozenset()
            passed |= {os.getpid(), multiprocessing_parent_pid()}
            args, kwargs = with_argument(args, kwargs, 0, "obj", _ItemWithTicket(item, sent.ticket.to_text(), passed))
    return wrapped(*args, **kwargs)


def _send(wrapped: Any, connection: object, args: Arguments, kwargs: Keywords) -> Any:
    if hasattr(connection, _IS_A_PIPE):
        return _put(wrapped, connection, args, kwargs)
    return wrapped(*args, **kwargs)


def _make_pipe(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    ends = wrapped(*args, **kwargs)
    with HANDING_OFF:
        for end in ends:
            setattr(end, _IS_A_PIPE, True)
    return ends


def _arrive(item: object, text: str, passed: frozenset[int | None]) -> object:
    """Return an item as it is unpickled, and begin its job if it is one.

    The job begins here and not in `_take`, because loading this module may be what starts tracing in the worker.
    """
    with HANDING_OFF:
        ticket = Ticket.from_text(text)
        if ticket is None or os.getpid() in passed or multiprocessing_parent_pid() is None:
            return item

        context = otel_context.get_current()
        if not isinstance(work_of(context), _Job | AppSpan | None):
            return item

        # A library that takes the item for the app may drop the context, as `asyncio.to_thread` does.
        if not state.traced_libraries or is_library(frame_outside(_INTERMEDIATE_MODULES).f_code.co_filename):
            ticket.note_not_joined()
            return item

        previous = _current_job()
        job = _Job(ticket, passed, previous.idle_context if previous else context)
        otel_context.attach(job.context(job.idle_context))  # The next job's context takes its place.
    return item


def _take(wrapped: Any, channel: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a method that takes an item. One with no ticket ends the job that came from the same channel."""
    previous = _current_job()
    item = wrapped(*args, **kwargs)

    with HANDING_OFF:
        job = _current_job()
        if job is None:
            return item

        if job is not previous:
            job.channel = channel
            job.way = (len(args), *kwargs)
            if previous is not None:
                job.follow(previous)
        elif job.channel in (channel, None) and work_of(otel_context.get_current()) is job:
            otel_context.attach(job.idle_context)
    return item


_LOST = "the calls of a worker process are outside the turn that sent it the job"
PATCHES = Patches({
    Target("multiprocessing.queues", "Queue.put JoinableQueue.put SimpleQueue.put", _LOST): _put,
    Target("multiprocessing.queues", "Queue.get SimpleQueue.get", _LOST): _take,
    Target("multiprocessing.connection", "Pipe", _LOST): _make_pipe,
    Target("multiprocessing.connection", "Connection.send", _LOST): _send,
    Target("multiprocessing.connection", "Connection.recv", _LOST): _take,
})  # fmt: skip
