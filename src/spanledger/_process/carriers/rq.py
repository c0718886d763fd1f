"""Carries a turn to RQ's workers, in fields of each job's record in Redis. The job's `meta` is left to the app."""

from typing import Any

from ..._operations.tickets import TRACEPARENT
from ..._patching import Arguments, Keywords, Patches, argument
from ..._recorder.handoffs import HANDING_OFF, HEADER, QUEUED_JOB, Serving, Ticket
from ..._recorder.queued_jobs import await_jobs, ticket_for_job
from ..._support import Target

_ATTRIBUTE = "_spanledger_ticket"  # A `Job` has this if it is a turn's.
_ENDED = ("finished", "failed", "stopped")


def _ticket_of(job: object) -> Ticket | None:
    return getattr(job, _ATTRIBUTE, None)


def _create_job(wrapped: Any, queue: Any, args: Arguments, kwargs: Keywords) -> Any:
    job = wrapped(*args, **kwargs)
    with HANDING_OFF:
        # A job that repeats would draw on one turn's budgets for good.
        if queue.is_async and not getattr(job, "repeats_left", None):
            setattr(job, _ATTRIBUTE, ticket_for_job(job.id))
    return job


def _to_dict(wrapped: Any, job: object, args: Arguments, kwargs: Keywords) -> Any:
    record = wrapped(*args, **kwargs)
    with HANDING_OFF:
        ticket = _ticket_of(job)
        if ticket is not None:
            record.update(ticket.to_headers())
    return record


def _restore(wrapped: Any, job: object, args: Arguments, kwargs: Keywords) -> Any:
    with HANDING_OFF:
        record = argument(args, kwargs, 0, "raw_data")
        headers = {name: record.get(name.encode(), b"").decode() for name in (HEADER, TRACEPARENT)}
        setattr(job, _ATTRIBUTE, Ticket.from_headers(headers))
    return wrapped(*args, **kwargs)


def _perform(wrapped: Any, job: object, args: Arguments, kwargs: Keywords) -> Any:
    with Serving(_ticket_of(job), QUEUED_JOB):
        return wrapped(*args, **kwargs)


def _await(job: Any) -> None:
    with HANDING_OFF:
        if _ticket_of(job) is not None:
            await_jobs([job.id])


def _read_result(wrapped: Any, job: object, args: Arguments, kwargs: Keywords) -> Any:
    _await(job)
    return wrapped(*args, **kwargs)


def _get_status(wrapped: Any, job: object, args: Arguments, kwargs: Keywords) -> Any:
    """Take a poll for a wait. RQ reads the status itself as it queues a job, but without asking Redis."""
    status = wrapped(*args, **kwargs)
    asks_redis = argument(args, kwargs, 0, "refresh") is not False
    if asks_redis or status in _ENDED:
        _await(job)
    return status


_OUTSIDE = "a job's calls are outside the turn that queued it"
_UNNOTICED = "a turn that waits for a job may say exact without its calls"
PATCHES = Patches({
    Target("rq.queue", "Queue.create_job", _OUTSIDE, package="rq"): _create_job,
    Target("rq.job", "Job.to_dict", _OUTSIDE, package="rq"): _to_dict,
    Target("rq.job", "Job.restore", _OUTSIDE, package="rq"): _restore,
    Target("rq.job", "Job.perform", _OUTSIDE, package="rq"): _perform,
    Target("rq.job", "Job.latest_result Job.results", _UNNOTICED, since="1.12", package="rq"): _read_result,
    Target("rq.job", "Job.get_status", _UNNOTICED, package="rq"): _get_status,
})  # fmt: skip
