"""Traces Inspect's samples and agents.

Inspect runs each in two nested blocks. The inner block begins the work, and knows its name. Only the outer block knows
how the work ended: it retries a sample, and it turns an agent's cancellation into a time limit. So the outer wrapper
makes a `_RunScope`, in which the inner wrapper begins the run.
"""

from typing import Any

from opentelemetry.context import Context, create_key, get_current, get_value, set_value

from ...._core import classify
from ...._core.outcome import Ending, cancelled
from ...._patching import (
    Arguments,
    Keywords,
    Table,
    argument,
    async_context_manager,
    before,
    context_manager,
    coroutine,
)
from ...._recorder import Handle, RunHandle, is_refusal, stop_withholding
from ...._recorder.sharing import SharedBudgets
from ..internals import INSPECT
from . import internals, retries

_RUN_SOLVERS = INSPECT.target("inspect_ai.solver", "Plan.__call__", "a sample that was aborted may look completed")

_SAMPLE_SCOPE = create_key("spanledger.inspect.sample_scope")
_AGENT_SCOPE = create_key("spanledger.inspect.agent_scope")

# The unit of each type of limit. A limit of any other type counts iterations.
_DIMENSIONS = {"message": "messages", "token": "tokens", "cost": "cost_usd", "time": "seconds", "working": "seconds"}
_STOPPED_BY_OPERATOR = cancelled("operator")


class _InspectRun(RunHandle):
    """One epoch of a sample with all its retries, or one run of an agent."""

    def reached(self, limit: Any) -> None:
        """Record the limit that has ended the run, given its `LimitExceededError` or its record in the log."""
        if limit.type == "operator":  # A person, an approver or a monitor has ended the sample.
            self.ending = _STOPPED_BY_OPERATOR
            return
        used = getattr(limit, "value", None)
        self.hit_limit(used, limit.limit, _DIMENSIONS.get(limit.type, "iterations"))


class _Block(Handle[Any]):
    """A block that runs in a given context, and has no operation of its own."""

    def __init__(self, context: Context | None) -> None:
        self.context = context


class _RunScope(_Block):
    """The outer block of a run. It ends the run, if one has begun in it."""

    run: _InspectRun | None = None

    def __init__(self, key: str) -> None:
        super().__init__(set_value(key, self))

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        run = self.run
        self.run = None
        self.context = None  # The context refers to this scope.
        if run:
            run.end(error, ending)

    end_regardless = end


class SampleScope(_RunScope):
    """All the attempts at a sample, and the time that it spends in the queue before them."""

    # The exception that has stopped the latest attempt. Inspect often logs it, and raises nothing.
    _raised: BaseException | None = None

    def __init__(self, eval_id: str, eval_set_id: str | None) -> None:
        self.outer_context = get_current()
        self.shared_budgets = SharedBudgets()
        self._is_in_a_run = RunHandle.is_inside()
        self._eval_id = eval_id
        self._eval_set_id = eval_set_id
        super().__init__(_SAMPLE_SCOPE)

    @staticmethod
    def current() -> "SampleScope | None":
        scope = get_value(_SAMPLE_SCOPE)
        return scope if isinstance(scope, SampleScope) else None

    def solvers_ended(self, error: BaseException | None) -> None:
        self._raised = error

    def failed(self, error: BaseException) -> None:
        """Record the error that Inspect is about to log for the last attempt."""
        self._raised = error
        refusal = classify.refusal_behind(error)
        if refusal is not None and not self._is_in_a_run:
            stop_withholding(refusal)  # No model reads the log, and its reader needs the budget's name.

    def logged(self, limit: Any, *, has_error: bool) -> None:
        """Record what the sample's log says of its ending."""
        if self.run is None or limit is None:
            return

        is_same_limit = _is_limit_error(self._raised) and limit.type != "operator"
        self.run.reached(self._raised if is_same_limit else limit)
        if not has_error:
            self._raised = None  # Limits on time stop the solvers by cancelling them.

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        error = error or self._raised
        self._raised = None
        was_refused = self.run is not None and self.run.is_refused
        if error is not None and (was_refused or is_refusal(error)):
            retries.forgo_retries(self._eval_id, in_eval_set=self._eval_set_id is not None)
        if error is not None and was_refused and classify.of_error(error, "app").outcome == "cancelled":
            error = None  # Another sample has failed first, but the refusal had already stopped this one.
        super().end(error, ending)


class _AgentScope(_RunScope):
    """The block in which an agent's limits apply."""

    _limit_scope: Any = None  # the `LimitScope` that the block binds

    def yielded(self, limit_scope: Any) -> bool:
        self._limit_scope = limit_scope
        return False

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        limit = getattr(self._limit_scope, "limit_error", None)  # `run` returns this error, and does not raise it.
        self._limit_scope = None
        if limit is None and _is_limit_error(error):
            limit = error
        if self.run and limit is not None:
            self.run.reached(limit)
        super().end(limit or error, ending)


class _Solvers(Handle[Any]):
    """A sample's solvers, whose exception Inspect catches."""

    def __init__(self, sample: SampleScope) -> None:
        self._sample = sample

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._sample.solvers_ended(error)


def _is_limit_error(error: BaseException | None) -> bool:
    return any(base.__name__ == "LimitExceededError" for base in type(error).__mro__)


def _begin_sample_scope(_: Any, args: Arguments, kwargs: Keywords) -> SampleScope:
    return SampleScope(eval_id=kwargs["task_id"], eval_set_id=kwargs["eval_set_id"])


def _begin_attempt(_: Any, args: Arguments, kwargs: Keywords) -> _Block | None:
    """Begin a sample's turn as it leaves the queue. A retry goes on in that turn, and so under the same budgets."""
    scope = SampleScope.current()
    if scope is None:
        return None
    if scope.run is None:
        scope.run = _InspectRun(scope, kwargs["task"], conversation=kwargs["sample_uuid"])
    return _Block(scope.run.context)


def _begin_solvers(_: Any, args: Arguments, kwargs: Keywords) -> _Solvers | None:
    scope = SampleScope.current()
    return _Solvers(scope) if scope else None


def _read_error(scope: SampleScope, _: Any, args: Arguments, kwargs: Keywords) -> None:
    scope.failed(argument(args, kwargs, 0, "ex"))


def _read_record(scope: SampleScope, _: Any, args: Arguments, kwargs: Keywords) -> None:
    scope.logged(kwargs["limit"], has_error=kwargs["error"] is not None)


def _begin_batches(_: Any, args: Arguments, kwargs: Keywords) -> _Block | None:
    """Take the task that sends every sample's requests in batches out of the sample that happened to start it."""
    scope = SampleScope.current()
    return _Block(scope.outer_context) if scope else None


def _join_batch(run: _InspectRun, _: Any, args: Arguments, kwargs: Keywords) -> None:
    run.handed_elsewhere()  # The batch is counted as a whole, outside the run.


def _begin_agent_scope(_: Any, args: Arguments, kwargs: Keywords) -> _AgentScope:
    return _AgentScope(_AGENT_SCOPE)


def _begin_agent(_: Any, args: Arguments, kwargs: Keywords) -> _Block | None:
    """Begin an agent's run. One that a solver or another agent runs directly is a step of that turn."""
    scope = get_value(_AGENT_SCOPE)
    if kwargs.get("type") != "agent" or not isinstance(scope, _AgentScope) or scope.run is not None:
        return None

    is_member = _InspectRun.current() is not None
    scope.run = _InspectRun(scope, argument(args, kwargs, 0, "name"), member=is_member)
    return _Block(scope.run.context)


PATCHES: Table = {
    internals.RUN_SAMPLE: coroutine(_begin_sample_scope),
    internals.SAMPLE_ATTEMPT: async_context_manager(_begin_attempt),
    _RUN_SOLVERS: coroutine(_begin_solvers),
    internals.SAMPLE_ERROR: before(SampleScope.current, _read_error),
    internals.SAMPLE_RECORD: before(SampleScope.current, _read_record),
    internals.SEND_BATCHES: coroutine(_begin_batches),
    internals.JOIN_BATCH: before(_InspectRun.current, _join_batch),
    **dict.fromkeys(internals.AGENT_LIMITS, context_manager(_begin_agent_scope)),
    **dict.fromkeys(internals.AGENT_SPANS, async_context_manager(_begin_agent)),
}
