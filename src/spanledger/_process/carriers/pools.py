"""Carries a turn into the workers of process pools, and into the processes of `multiprocessing`.

A pool's worker serves many callers, so a ticket goes with each job. Any other process has one ticket for its life.
"""

from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context, create_key, get_value, set_value

from ..._operations import state
from ..._operations.visits import PROCESS_ATTRIBUTE
from ..._patching import Arguments, Keywords, Table, Wrapper
from ..._recorder.handoffs import (
    CHILD_PROCESS,
    HANDING_OFF,
    OTHER_PROGRAM,
    POOL_JOB,
    Serving,
    Ticket,
    for_no_caller,
    hand_off,
)
from ..._support import Target, contained
from .. import exits
from ..context import attached, within
from ..forks import FORK_HAS_A_TICKET
from ..queue_code import opaque_queue_scope
from .unknown_pools import wrap_starting_pool

_EARLIER_BATCH = create_key("spanledger.earlier_batch")


class PoolJob:
    """A job's function with its caller's ticket. It pickles if the function does."""

    def __init__(self, function: Callable[..., Any], ticket: str) -> None:
        self._function = function
        self.ticket = ticket
        self.__name__ = getattr(function, "__name__", type(function).__name__)  # A pool may log it.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with Serving(Ticket.from_text(self.ticket), POOL_JOB):
            return self._function(*args, **kwargs)


class _JobThatFlushes(PoolJob):
    """A job for a pool that kills its idle workers, which would lose the spans and metrics that they still hold."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            if state.has_traced:
                with contained("flush"):
                    exits.flush(exits.FLUSH_WAIT_S)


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


def _submit_to_unknown_pool(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap even a job that is nobody's, as the workers of such a pool have the ticket of the turn that started them."""
    if args and callable(args[0]) and not isinstance(args[0], type):
        job = with_ticket(args[0])
        if not isinstance(job, PoolJob):
            job = PoolJob(job, ticket="")
        args = (job, *args[1:])
    return wrapped(*args, **kwargs)


def _submit_joblibs_batch(wrapped: Any, backend: object, args: Arguments, kwargs: Keywords) -> Any:
    """Give all the batches of one call the same ticket.

    Each batch's callback submits a later one. It runs on the pool's thread, from which no hand-written loop is found.
    """
    callback = kwargs.get("callback")
    if getattr(backend, "uses_threads", False) or not args or callback is None:
        return wrapped(*args, **kwargs)

    ticket = get_value(_EARLIER_BATCH)
    job = PoolJob(args[0], ticket) if isinstance(ticket, str) else with_ticket(args[0])
    if isinstance(job, PoolJob):
        callback = within(set_value(_EARLIER_BATCH, job.ticket), callback)
    return wrapped(job, *args[1:], **{**kwargs, "callback": callback})


async def _run_in_anyios_worker(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    sent = hand_off(POOL_JOB) if args else None
    if sent:
        await sent.wait_async()
        args = (_JobThatFlushes(args[0], sent.ticket.to_text()), *args[1:])

    with attached(for_no_caller(Context())):
        return await wrapped(*args, **kwargs)


def _submit_source(wrapped: Any, server: object, args: Arguments, kwargs: Keywords) -> Any:
    """Withdraw `exact` for a job of ppft, which is behind pathos's `ParallelPool` and sends only source code."""
    sent = hand_off(OTHER_PROGRAM)
    if sent:
        sent.await_callee()
    return may_start_workers(wrapped, server, args, kwargs)


def _start_process(wrapped: Any, process: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Give a process its ticket as an attribute, which reaches it under every start method."""
    with HANDING_OFF:
        wrap_starting_pool(_submit_to_unknown_pool)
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


def _rows_for_a_library(library: str) -> Table:
    """Return the rows for `multiprocessing` or a fork of it. `threads.py` has those for its pool's jobs."""
    return {
        Target(f"{library}.process", "BaseProcess.start", _LOST): _start_process,
        Target(f"{library}.pool", "Pool.__init__", _LOST): may_start_workers,
    }


def _rows_for_loky(package: str) -> Table:
    return {
        Target(f"{package}.process_executor", "ProcessPoolExecutor.submit", _LOST): submitting("fn"),
        # This private method starts workers outside `submit`.
        Target(f"{package}.reusable_executor", "_ReusablePoolExecutor._resize", _LOST): may_start_workers,
    }


_LOST = "the calls of another process are outside their turn"
_JOBLIBS_METHODS = "LokyBackend.submit MultiprocessingBackend.submit"
TABLE: Table = {
    Target("concurrent.futures.process", "ProcessPoolExecutor.submit", _LOST): submitting("fn"),
    **_rows_for_a_library("multiprocessing"),
    **_rows_for_a_library("multiprocess"),
    **_rows_for_a_library("billiard"),
    **_rows_for_loky("loky"),
    **_rows_for_loky("joblib.externals.loky"),
    Target("joblib._parallel_backends", _JOBLIBS_METHODS, _LOST, since="1.5"): _submit_joblibs_batch,
    Target("pebble.pool.process", "ProcessPool.schedule", _LOST, package="pebble"): submitting("function"),
    # This private method starts workers outside `schedule`, and the thread that replaces them.
    Target("pebble.pool.process", "ProcessPool._start_pool", _LOST, package="pebble"): may_start_workers,
    Target("anyio.to_process", "run_sync", _LOST): _run_in_anyios_worker,
    Target("ppft", "Server.set_ncpus", _LOST): may_start_workers,
    Target("ppft", "Server.submit", _LOST): _submit_source,
}
