"""What a worker's context says about the job that it is on."""

from collections.abc import Iterable
from typing import Any, Protocol

from opentelemetry.context import Context, create_key

from . import state
from .node import Node, note_fault

JOB_KEY = create_key("spanledger.job")


class Work(Protocol):
    """What calls are made for: a turn or another operation, a web request, or a span of the app's."""

    open: bool


def note_handed_on(context: Context) -> None:
    """Record that work in this context was given to another thread, so that its job is no part of a batch."""
    job = context.get(JOB_KEY)
    if isinstance(job, Job):
        job.used = True


def withdraw_exactness(work: object) -> None:
    """Record that some of this work has gone where we cannot follow it."""
    if isinstance(work, Node):
        note_fault((work, *work.ancestors), decides=False)


class Job:
    """The job that a worker is on."""

    used = False  # whether the worker has begun an operation for it, or has handed it on
    _unfollowed: tuple[object, ...] = ()

    def may_be_for(self, senders: Iterable[Work | None]) -> None:
        """Record whose work this may be, though it is not charged to them. If it makes a call, they are not exact."""
        self._unfollowed = tuple(senders)

    def adjust(self, context: Context) -> Context:
        """Return the context in which to place the job's work, where `context` has no operation."""
        return context

    def note_work(self, *, has_owner: bool) -> None:
        """Record that an operation begins. `has_owner` says that it stands below another, or has keys of its own."""
        self.used = True
        for work in self._unfollowed:
            withdraw_exactness(work)


class UnknownJobs(Job):
    """The jobs of a worker whose queue we cannot see into, and which may so be from any open turn.

    They are its starter's only while no other caller is about. `starter` has the starter's context.
    """

    def __init__(self, starter: Context, starters_work: Work | None, *, is_shared: bool) -> None:
        self._starter = starter
        self._starters_work = starters_work
        self._is_shared = is_shared  # whether code outside the starter's work can reach the queue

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


def _is_the_only_caller(work: Work) -> bool:
    if not isinstance(work, Node):
        return False  # It is a web request, and we keep no table of the others.
    return all(turn is work or turn in work.ancestors or work in turn.ancestors for turn in _open_turns())
