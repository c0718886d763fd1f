"""Decides whose work a thread or task does once it has taken an item from a queue.

A job belongs to its sender. But queues also carry results, chunks and pooled clients, and whoever takes one of those
goes on with its own work. Nothing marks an item as a job, so `_is_a_job` judges by who takes it, and from whom.

A runner is a thread or a task. A context has an owner if it is in a turn or a web request, or has a budget's key.
"""

import inspect
from collections.abc import Hashable
from types import CodeType
from typing import NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._operations.jobs import JOB_KEY, Job
from .._operations.operation import OPERATION_KEY, Operation
from .._operations.ownership import Work, has_owner, is_own_work, is_within, work_of
from .queue_code import borrows, has_a_loop, is_library

MAX_BATCH = 256
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class QueueOrigin(NamedTuple):
    """Where a queue was made. The defaults stand for a queue that was made before we were installed."""

    runner: Hashable = None
    has_owner: bool = False
    made_by_library: bool = False


class SentItem(NamedTuple):
    """What is known of one item in a queue."""

    item: object  # It is kept so that no other object gets its id.
    context: Context | None  # The sender's context, if that had an owner.
    sent_at: int  # In nanoseconds since the epoch.
    is_given_back: bool  # Whether the sender had itself taken the item from this queue.


class Taker(NamedTuple):
    """A thread or task that has asked a queue for an item."""

    runner: Hashable
    is_main: bool  # Whether it is the program's main thread or task.
    code: CodeType  # The code of the function that asked.
    callers_code: CodeType  # The code of the function that called the one that asked.
    # How it asked, such as the arguments of its `get`. A worker that collects a batch waits for the first job, and
    # asks for the rest in another way.
    way: object


class _TakenJob(Job):
    """A job that a worker has taken from a queue."""

    is_last = False  # Whether the job may be the last of its batch, as it is once the queue has been found empty.

    def __init__(
        self, origin: QueueOrigin, taker: Taker, idle_context: Context, batch: tuple[Work | None, ...]
    ) -> None:
        self.origin = origin
        self.runner = taker.runner
        self.way = taker.way  # How the worker asked for its first job.
        self.idle_context = idle_context  # The worker's context for a job that belongs to nobody.
        self.batch = batch  # The senders of the jobs that the worker has taken since it last did any work.


def may_change_context(origin: QueueOrigin, runner: Hashable, sent: SentItem | None) -> bool:
    """Return whether taking this item could change the taker's context. This is a quick test, for streams' chunks."""
    context = otel_context.get_current()
    if JOB_KEY in context:
        return True
    if sent is None:
        return False

    operation = context.get(OPERATION_KEY)
    if not isinstance(operation, Operation):
        if sent.context is not None:
            return True
        return bool(context) and not origin.made_by_library

    # A runner stays in an open operation if it made the queue, or began that operation itself.
    if operation.open and (origin.runner == runner or getattr(operation, "runner", None) == runner):
        return False
    return sent.context is not None or not origin.made_by_library


def note_taken(origin: QueueOrigin, taker: Taker, sent: SentItem | None) -> None:
    """Put the taker in the context of the item's sender, if the item is a job. `sent` is None if we missed the put."""
    context = otel_context.get_current()
    previous = _current_job_from(origin, taker, context)
    is_known_worker = previous is not None
    if not is_known_worker and (sent is None or not _is_a_job(origin, taker, sent, context)):
        return
    if is_own_work(context, taker.runner):
        return

    sender_context = sent.context if sent else None
    sender = work_of(sender_context) if sender_context else None
    if previous is None:
        _begin_first_job(origin, taker, context, sender, sender_context)
    else:
        _begin_next_job(previous, taker, sender, sender_context)


def note_empty(origin: QueueOrigin, taker: Taker) -> None:
    """Record that a worker has found no further job. It next works for the jobs that it holds, or else for nobody."""
    context = otel_context.get_current()
    previous = _current_job_from(origin, taker, context)
    if previous is None or is_own_work(context, taker.runner):
        return

    previous.is_last = True
    if previous.used:
        if taker.way == previous.way:
            no_job = _TakenJob(origin, taker, previous.idle_context, batch=())
            _attach(no_job, sender_context=None)
    elif len(set(previous.batch)) > 1:  # The worker holds the jobs of several senders.
        previous.may_be_for(previous.batch)
        _attach(previous, sender_context=None)


def _begin_first_job(
    origin: QueueOrigin, taker: Taker, context: Context, sender: Work | None, sender_context: Context | None
) -> None:
    """Begin the first job that a worker takes from this queue. `context` is the one that it had until now."""
    idle_context = Context() if has_owner(context) else context
    job = _TakenJob(origin, taker, idle_context, batch=(sender,))
    if sender_context is None:  # Whoever started the worker may have had the queue filled for it.
        job.may_be_for([work_of(context)])
    _attach(job, sender_context)


def _begin_next_job(previous: _TakenJob, taker: Taker, sender: Work | None, sender_context: Context | None) -> None:
    """Begin a worker's next job, which is in one batch with the previous job if that has not been worked on."""
    is_same_way = taker.way == previous.way
    begins_a_batch = previous.used or (is_same_way and previous.is_last)
    batch: tuple[Work | None, ...] = (sender,)
    if not begins_a_batch:
        batch = (*previous.batch[-MAX_BATCH:], sender)

    job = _TakenJob(previous.origin, taker._replace(way=previous.way), previous.idle_context, batch)
    job.is_last = not is_same_way

    if is_same_way or len(set(batch)) == 1:
        _attach(job, sender_context)
    else:  # A batch of several senders' jobs is charged to none of them.
        job.may_be_for(batch)
        _attach(job, sender_context=None)


def _attach(job: _TakenJob, sender_context: Context | None) -> None:
    """Make a job's context current.

    It is never detached: the next job's takes its place, and the last one ends with the thread or task.
    """
    context = sender_context or job.idle_context
    otel_context.attach(Context({**context, JOB_KEY: job}))


def _current_job_from(origin: QueueOrigin, taker: Taker, context: Context) -> _TakenJob | None:
    """Return the taker's current job if it came from the same queue, or else None."""
    job = context.get(JOB_KEY)
    if isinstance(job, _TakenJob) and job.origin is origin and job.runner == taker.runner:
        return job
    return None


def _is_a_job(origin: QueueOrigin, taker: Taker, sent: SentItem, context: Context) -> bool:
    """Return whether an item is a job, for a taker that is not yet known to be this queue's worker."""
    if sent.is_given_back:
        return False

    taker_made_the_queue = origin.runner == taker.runner
    if not has_owner(context):
        return sent.context is not None and not taker_made_the_queue and _looks_like_a_worker(origin, taker)

    # The taker is in some work already, usually that of whoever started it.
    starter = work_of(context)
    starter_is_open = starter is not None and starter.open
    was_queued_before_starter = sent.sent_at < getattr(starter, "started", 0)

    if sent.context is None:
        # These items are not jobs: None, which is a signal; input that was queued before the starter began; and input
        # that is fed into a queue which the starter made.
        if sent.item is None or was_queued_before_starter or (starter_is_open and origin.has_owner):
            return False
        return _looks_like_a_worker(origin, taker)

    if is_within(sent.context, starter):
        is_result_of_nested_turn = starter_is_open and origin.has_owner and work_of(sent.context) is not starter
        if is_result_of_nested_turn:
            return False
        return not taker_made_the_queue and _looks_like_a_worker(origin, taker)

    if taker_made_the_queue and starter_is_open:  # The taker has subscribed to what others publish.
        return False
    is_from_a_pool = was_queued_before_starter and borrows(taker.code)
    return not is_from_a_pool


def _looks_like_a_worker(origin: QueueOrigin, taker: Taker) -> bool:
    """Return whether the taker is a loop of the app's own, in a thread or task that was started for it.

    Other takers have other purposes: the main program collects results, a generator relays a stream, and a library
    passes its own messages, as Hypercorn does a request's body.
    """
    if taker.is_main or taker.code.co_flags & _GENERATOR_FLAGS:
        return False
    if origin.made_by_library or is_library(taker.code.co_filename):
        return False
    return has_a_loop(taker.code) or has_a_loop(taker.callers_code)
