"""What the context of a queue's worker says about the job that the worker is on."""

from collections.abc import Iterable
from typing import Any, Protocol

from opentelemetry.context import Context, create_key

from . import state
from .node import Node, note_fault

JOB_KEY = create_key("spanledger.job")


class Sender(Protocol):
    """The work that a job is done for: a turn or another operation, a web request, or a span of the app's."""

    open: bool


def note_handed_on(context: Context) -> None:
    """Record that the job in this context was handed to another thread, so that it is not taken as part of a batch."""
    job = context.get(JOB_KEY)
    if isinstance(job, Job):
        job.used = True


def withdraw_exactness(work: object) -> None:
    """Mark the totals of `work` as not exact, because some of it has gone where we cannot follow."""
    if isinstance(work, Node):
        note_fault((work, *work.ancestors), decides=False)


class Job:
    """The job that a worker is on."""

    used = False  # whether the worker has begun an operation for the job, or has handed the job on
    _possible_senders: tuple[object, ...] = ()

    def may_be_for(self, senders: Iterable[Sender | None]) -> None:
        """Record who may have sent the job. They are not charged for its calls, so a call makes them not exact."""
        self._possible_senders = tuple(senders)

    def adjust(self, context: Context) -> Context:
        """Return the context in which to place the job's work, given a `context` that has no operation."""
        return context

    def note_work(self, *, has_owner: bool) -> None:
        """Record that an operation begins. `has_owner` says that it has a parent, or budget keys of its own."""
        self.used = True
        for sender in self._possible_senders:
            withdraw_exactness(sender)


class UnknownJobs(Job):
    """The jobs of a worker whose queue we cannot see into, so that any open turn may have sent them.

    They are charged to the work that started the worker, but only while no other caller could have sent them.
    """

    def __init__(self, starter: Context, starters_work: Sender | None, *, is_shared: bool) -> None:
        """Remember the worker's starter. `is_shared` says that code outside its work can reach the queue."""
        self._starter = starter
        self._starters_work = starters_work
        self._is_shared = is_shared

    def adjust(self, context: Context) -> Context:
        work = self._starters_work
        if work is None or not work.open:
            return context
        if self._is_shared and not _is_the_only_caller(work):
            return context
        return Context({**self._starter, **context})

    def note_work(self, *, has_owner: bool) -> None:
        if not has_owner:
            for turn in _open_turns():
                withdraw_exactness(turn)


def _open_turns() -> list[Any]:
    return [operation for operation in list(state.open_operations) if operation.kind == "turn"]


def _is_the_only_caller(work: Sender) -> bool:
    """Return whether every open turn is `work` itself, or is above or below it."""
    if not isinstance(work, Node):
        return False  # It is a web request, and we keep no table of the other requests.
    return all(turn is work or turn in work.ancestors or work in turn.ancestors for turn in _open_turns())
