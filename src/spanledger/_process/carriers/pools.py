"""Carries a turn into the workers of process pools, and into the processes of `multiprocessing`.

A pool's worker serves many callers, so a ticket goes with each job. Any other process has one ticket for its life.
"""

from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context

from ..._operations.visits import PROCESS_ATTRIBUTE
from ..._patching import Arguments, Keywords, Table, Wrapper
from ..._recorder.handoffs import CHILD_PROCESS, OTHER_PROGRAM, POOL_JOB, Serving, Ticket, for_no_caller, hand_off
from ..._support import Target, contained
from ..context import within
from ..forks import FORK_HAS_A_TICKET
from ..queue_code import opaque_queue_scope

_CARRYING = contained("hand work to another process")


class PoolJob:
    """A job's function with its caller's ticket. It pickles if the function does."""

    def __init__(self, function: Callable[..., Any], ticket: str) -> None:
        self._function = function
        self._ticket = ticket

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with Serving(Ticket.from_text(self._ticket), POOL_JOB):
            return self._function(*args, **kwargs)


def with_ticket(function: Any) -> Any:
    """Return a function that runs in the caller's turn, in whichever process. Work that is nobody's stays as it is."""
    if isinstance(function, PoolJob) or not callable(function):
        return function
    sent = hand_off(POOL_JOB)
    if sent is None:
        return function
    sent.wait()
    return PoolJob(function, sent.ticket.to_text())


def may_start_workers(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Make a wrapped call that may start a pool's workers, which are no caller's."""
    return within(for_no_caller(Context()), wrapped)(*args, **kwargs)


def submitting(keyword: str) -> Wrapper:
    """Return the wrapper for a pool's method that takes a job's function first, or else under this keyword."""

    def submit(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
        if args:
            args = (with_ticket(args[0]), *args[1:])
        elif keyword in kwargs:
            kwargs = {**kwargs, keyword: with_ticket(kwargs[keyword])}
        return may_start_workers(wrapped, pool, args, kwargs)

    return submit


def _start_process(wrapped: Any, process: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Give a process its ticket as an attribute, which reaches it under every start method."""
    with _CARRYING:
        sent = hand_off(OTHER_PROGRAM if _serves_a_queue(process) else CHILD_PROCESS)
        setattr(process, PROCESS_ATTRIBUTE, sent.ticket.to_text() if sent else "")
        if sent:
            sent.wait()

    # A forked child goes on in this context, and must not take its copy of the turn for the turn itself.
    return within(Context({FORK_HAS_A_TICKET: True}), wrapped)(*args, **kwargs)


def _serves_a_queue(process: Any) -> bool:
    """Return whether a process loops over a queue that other callers can put jobs into."""
    attributes = vars(process)
    function = attributes.get("_target") or process.run
    return opaque_queue_scope(function, attributes.get("_args", ()), attributes.get("_kwargs", {})) == "shared"


_LOST = "the calls of another process are outside their turn"
TABLE: Table = {
    Target("concurrent.futures.process", "ProcessPoolExecutor.submit", _LOST): submitting("fn"),
    Target("multiprocessing.process", "BaseProcess.start", _LOST): _start_process,
    Target("multiprocessing.pool", "Pool.__init__", _LOST): may_start_workers,
}
