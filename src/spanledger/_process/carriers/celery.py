"""Carries a turn to Celery's workers, in the headers of each task's message."""

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from opentelemetry import context as otel_context

from ... import BudgetExhausted
from ..._operations.position import current_position
from ..._patching import Arguments, Keywords, Patches, argument
from ..._patching.imports import when_imported
from ..._recorder.handoffs import HANDING_OFF, HEADER, QUEUED_JOB, SERVING, Serving, Ticket
from ..._recorder.queued_jobs import acknowledge_unrun, await_jobs, for_job, ticket_for_job
from ..._support import Target, contained

_READY_STATES = ("SUCCESS", "FAILURE", "REVOKED")


class _ServedTask:
    """A task that this worker is running. The work is its caller's from when it is made until `leave`."""

    def __init__(self, request: Any) -> None:
        self.request = request
        self.ticket = Ticket.from_headers(request.headers or {})
        self.is_finished = False
        self._serving = Serving(self.ticket, QUEUED_JOB)
        self._context_token = otel_context.attach(self._serving.context)
        self._variable_token = _served.set(self)

    def is_continued_by(self, task_id: str) -> bool:
        """Return whether a task that is being published is a retry or a later step, whatever turn is open here."""
        if self.is_finished or task_id == self.request.id:
            return True
        # Celery publishes the next step just after the task's function returns, when only an inferred turn can be open.
        has_a_next_step = bool(self.request.chain or self.request.callbacks)
        return has_a_next_step and current_position().parent is None

    def ticket_for(self, task_id: str) -> Ticket | None:
        """Return the ticket for a task that continues this one."""
        if self.ticket is None:
            return None
        if not self.is_finished:
            self._serving.join()
        return for_job(self.ticket, task_id)

    def finish(self) -> None:
        """Send the totals back."""
        self.is_finished = True
        self._serving.finish()

    def leave(self) -> None:
        try:
            self.finish()
        finally:
            _served.reset(self._variable_token)
            otel_context.detach(self._context_token)


_served: ContextVar[_ServedTask | None] = ContextVar("spanledger.celery_task", default=None)


def _served_task(task_id: object) -> _ServedTask | None:
    """Return the task that is being served if it has this id. An eager task inside it has another."""
    served = _served.get()
    if served is not None and served.request.id == task_id:
        return served
    return None


def _on_publish(headers: dict[str, Any], body: Any, **_: object) -> None:
    if not PATCHES.active:
        return

    with HANDING_OFF:
        task_id = headers.get("id") or body["id"]  # Version 1 of the protocol has it in the body.
        served = _served.get()
        if served is not None and served.is_continued_by(task_id):
            ticket = served.ticket_for(task_id)
        else:
            ticket = ticket_for_job(task_id, has_a_worker_here="celery.worker.consumer" in sys.modules)

        headers.pop(HEADER, None)  # The app may have copied the headers of another task.
        if ticket is not None:
            for name, value in ticket.to_headers().items():
                headers.setdefault(name, value)


def _do_nothing(**_: object) -> None:
    """Receive a signal, since Celery does not send one that has no receiver."""


def _after_prerun(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Begin to serve a task after every receiver of `task_prerun`, as OpenTelemetry's replaces the whole context."""
    responses = wrapped(*args, **kwargs)
    with SERVING:
        request = kwargs["task"].request
        if not request.is_eager:
            _ServedTask(request)
    return responses


def _before_postrun(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    with SERVING:
        served = _served.get()
        if served is not None and served.request is kwargs["task"].request:
            served.leave()
    return wrapped(*args, **kwargs)


def _before_result(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Send a task's totals back before its result is stored. Celery's signals all come after that."""
    with SERVING:
        served = _served_task(argument(args, kwargs, 0, "task_id"))
        if served is not None:
            served.finish()
    return wrapped(*args, **kwargs)


def _before_failure(wrapped: Any, backend: object, args: Arguments, kwargs: Keywords) -> Any:
    """Answer also for the steps after a task that has failed. Its caller may wait for them, and they never run."""
    with SERVING:
        served = _served_task(argument(args, kwargs, 0, "task_id"))
        if served is not None and served.ticket is not None:
            later_steps = [served.request.chain, served.request.chord]
            acknowledge_unrun(served.ticket, set(_ids_of_signatures(later_steps)))
    return _before_result(wrapped, backend, args, kwargs)


def _ids_of_signatures(value: object) -> Iterator[str]:
    """Yield the id of each task in a signature or a list of them, with those inside chains, groups and chords."""
    if isinstance(value, list | tuple):
        for signature in value:
            yield from _ids_of_signatures(signature)
    elif isinstance(value, dict):
        options = value.get("options") or {}
        if options.get("task_id"):
            yield options["task_id"]
        yield from _ids_of_signatures([options.get("chain"), options.get("chord")])
        if value.get("subtask_type"):
            parts = value["kwargs"]
            yield from _ids_of_signatures([parts.get("tasks"), parts.get("header"), parts.get("body")])


def _wait(wrapped: Any, result: Any, args: Arguments, kwargs: Keywords) -> Any:
    with HANDING_OFF:
        if not getattr(result, "ignored", False):  # There is nothing to wait for, and Celery returns at once.
            await_jobs(_ids_of_results(result))
    return wrapped(*args, **kwargs)


def _look(wrapped: Any, result: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the method behind properties such as `state`. Only a caller that sees the task's end has waited for it."""
    meta = wrapped(*args, **kwargs)
    with HANDING_OFF:
        if meta and meta["status"] in _READY_STATES:
            await_jobs(_ids_of_results(result))
    return meta


def _ids_of_results(result: Any) -> Iterator[str]:
    """Yield the id of each task that a result depends on: its own, those of a group, and those of earlier steps."""
    results = sys.modules["celery.result"]
    seen = set()
    pending = [result]
    while pending:
        result = pending.pop()
        if result is None or id(result) in seen or isinstance(result, results.EagerResult):
            continue
        seen.add(id(result))
        pending.append(result.parent)
        if isinstance(result, results.ResultSet):
            pending.extend(result.results or ())
        else:
            yield result.id


def _prepare_exception(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Put a refusal's fields in its arguments, from which alone Celery rebuilds an exception that was not pickled."""
    prepared = wrapped(*args, **kwargs)
    with SERVING:
        error = argument(args, kwargs, 0, "exc")
        if type(error) is BudgetExhausted and isinstance(prepared, dict):
            prepared["exc_message"] = [error._to_json_value()]
    return prepared


class _CeleryPatches(Patches):
    """The patches of Celery, together with the receivers of its signals."""

    def apply(self) -> None:
        super().apply()
        when_imported("celery.signals", _connect)


def _connect(signals: Any) -> None:
    with contained("patch a library"):
        signals.before_task_publish.connect(_on_publish, weak=False)
        signals.task_prerun.connect(_do_nothing, weak=False)
        signals.task_postrun.connect(_do_nothing, weak=False)


def _target(module: str, names: str, lost: str) -> Target:
    return Target(f"celery.{module}", names, lost, package="celery")


_OUTSIDE = "a task's calls are outside the turn that queued it"
_LATE = "a turn that waits for a task may not be exact"
_UNNOTICED = "a turn that waits for a task may say exact without its calls"
PATCHES = _CeleryPatches({
    _target("app.trace", "send_prerun", _OUTSIDE): _after_prerun,
    _target("app.trace", "send_postrun", _OUTSIDE): _before_postrun,
    _target("backends.base", "Backend.mark_as_done Backend.mark_as_retry", _LATE): _before_result,
    _target("backends.base", "Backend.mark_as_failure", _LATE): _before_failure,
    _target("backends.base", "Backend.prepare_exception", "a task's refusal loses its fields"): _prepare_exception,
    _target("result", "AsyncResult.get AsyncResult.wait AsyncResult.ready", _UNNOTICED): _wait,
    _target("result", "ResultSet.join ResultSet.iter_native ResultSet.ready", _UNNOTICED): _wait,
    _target("result", "AsyncResult._get_task_meta", _UNNOTICED): _look,
})  # fmt: skip
