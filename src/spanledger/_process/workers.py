"""Decides whose work a thread or task does once it has taken an item from a queue.

A job is its sender's. But queues also carry results, chunks and pooled clients, and whoever takes one of those goes on
with its own work. Nothing marks an item as a job, so `_is_a_job` tells by who takes it, and from whom.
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

_MAX_BATCH = 256


class Origin(NamedTuple):
    """Where a queue was made."""

    runner: Hashable = None
    has_owner: bool = False
    is_librarys: bool = False


class Sent(NamedTuple):
    """What is known of one item in a queue."""

    item: object  # kept, so that no other object gets its id
    context: Context | None  # its sender's, if that had an owner
    at: int
    is_given_back: bool  # by one that had taken it from this queue


class Taker(NamedTuple):
    """A thread or task that has asked a queue for an item."""

    runner: Hashable
    is_main: bool  # the program's main thread or task
    code: CodeType  # of the function that asked
    callers_code: CodeType  # of the function that called that one
    way: object  # how it asked: a batch's first job is waited for, and the rest in another way


class _TakenJob(Job):
    """A job that a worker has taken from a queue."""

    is_last = False  # of its batch, as the queue has since been found empty

    def __init__(self, origin: Origin, taker: Taker, home: Context, batch: tuple[Work | None, ...]) -> None:
        self.origin = origin
        self.runner = taker.runner
        self.way = taker.way
        self.home = home  # the worker's context for a job that is nobody's
        self.batch = batch  # whose jobs it has taken since it last did any work


def may_move(origin: Origin, runner: Hashable, sent: Sent | None) -> bool:
    """Whether taking this item could change the taker's context. It is a quick test, for the chunks of streams."""
    context = otel_context.get_current()
    if JOB_KEY in context:
        return True
    if sent is None:
        return False
    operation = context.get(OPERATION_KEY)
    if not isinstance(operation, Operation):
        return sent.context is not None or (bool(context) and not origin.is_librarys)
    if operation.open and (origin.runner == runner or getattr(operation, "runner", None) == runner):
        return False
    return sent.context is not None or not origin.is_librarys


def note_taken(origin: Origin, taker: Taker, sent: Sent | None) -> None:
    """Put the taker in the context of the item's sender, if the item is a job. `sent` is `None` if that is unknown."""
    context = otel_context.get_current()
    previous = _job_from(origin, taker, context)
    if previous is None and (sent is None or not _is_a_job(origin, taker, sent, context)):
        return
    if is_own_work(context, taker.runner):
        return
    senders = sent.context if sent else None
    batch: tuple[Work | None, ...] = (work_of(senders) if senders else None,)
    if previous is None:
        job = _TakenJob(origin, taker, Context() if has_owner(context) else context, batch)
        if senders is None:  # The starter may have had the queue filled for it.
            job.may_be_for([work_of(context)])
        _begin(job, senders)
        return
    is_same_way = taker.way == previous.way
    if not previous.used and not (is_same_way and previous.is_last):
        batch = (*previous.batch[-_MAX_BATCH:], *batch)
    job = _TakenJob(origin, taker._replace(way=previous.way), previous.home, batch)
    job.is_last = not is_same_way
    if is_same_way or len(set(batch)) == 1:
        _begin(job, senders)
    else:
        job.may_be_for(batch)
        _begin(job, None)


def note_empty(origin: Origin, taker: Taker) -> None:
    """A worker has found no further job. What it does now is for the jobs that it has in hand, or else nobody's."""
    context = otel_context.get_current()
    previous = _job_from(origin, taker, context)
    if previous is None or is_own_work(context, taker.runner):
        return
    previous.is_last = True
    if previous.used and taker.way == previous.way:
        _begin(_TakenJob(origin, taker, previous.home, ()), None)
    elif not previous.used and len(set(previous.batch)) > 1:
        previous.may_be_for(previous.batch)
        _begin(previous, None)


def _begin(job: _TakenJob, senders: Context | None) -> None:
    """The context is not detached: the next job's takes its place, and the last goes with the thread or task."""
    otel_context.attach(Context({**(senders or job.home), JOB_KEY: job}))


def _job_from(origin: Origin, taker: Taker, context: Context) -> _TakenJob | None:
    """Return the taker's current job, if that is from the same queue."""
    job = context.get(JOB_KEY)
    if isinstance(job, _TakenJob) and job.origin is origin and job.runner == taker.runner:
        return job
    return None


def _is_a_job(origin: Origin, taker: Taker, sent: Sent, context: Context) -> bool:
    """Judge the item of a taker that is not yet known to be this queue's worker."""
    if sent.is_given_back:
        return False
    is_own_queue = origin.runner == taker.runner
    if not has_owner(context):
        return sent.context is not None and not is_own_queue and _looks_like_a_worker(origin, taker)
    starter = work_of(context)
    is_open = starter is not None and starter.open
    was_there_before = sent.at < getattr(starter, "started", 0)
    if sent.context is None:
        # These are the starter's own: a signal, input that lay ready for it, and a feed into a queue that it made.
        if sent.item is None or was_there_before or (is_open and origin.has_owner):
            return False
        return _looks_like_a_worker(origin, taker)
    if is_within(sent.context, starter):
        if is_open and origin.has_owner and work_of(sent.context) is not starter:  # It is a nested turn's result.
            return False
        return not is_own_queue and _looks_like_a_worker(origin, taker)
    if is_own_queue and is_open:  # It has subscribed to what others publish.
        return False
    return not (was_there_before and borrows(taker.code))


def _looks_like_a_worker(origin: Origin, taker: Taker) -> bool:
    """A worker is a loop of the app's own, in a thread or task that was started for it.

    The main program collects results, a generator relays a stream, and a library passes its own messages, as
    Hypercorn does a request's body.
    """
    if taker.is_main or taker.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    if origin.is_librarys or is_library(taker.code.co_filename):
        return False
    return has_a_loop(taker.code) or has_a_loop(taker.callers_code)
