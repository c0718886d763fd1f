"""Traces the runs of Agno's agents, teams and workflows, which return their errors and pauses as a status."""

import inspect
from typing import Any

from ...._core.outcome import SUSPENDED, Ending, cancelled, failed, incomplete
from ...._patching import (
    Arguments,
    Keywords,
    Table,
    Wrapper,
    argument,
    async_generator,
    coroutine,
    function,
    generator,
)
from ...._recorder import RunHandle, Withholding
from ...._support.lock import RLock
from ..internals import AGNO
from ..returned_work import trace_work
from . import internals

_DELEGATIONS = {"delegate_task_to_member", "delegate_task_to_members", "execute_task", "execute_tasks_parallel"}

_ERROR = failed("run_error", "app")
_STEP_ERROR = failed("step_error", "app")

# How a run ended, by each status that is final. None is a normal end.
_ENDINGS: dict[str, Ending | None] = {
    "COMPLETED": None,
    "PAUSED": SUSPENDED,
    "CANCELLED": cancelled("run_cancelled"),
    "ERROR": _ERROR,
}


class AgnoRun(RunHandle):
    """A run of an agent. The subclasses are for a team and a workflow."""

    is_team = False
    outer: "AgnoRun | None" = None  # the run that this one is a member of

    # A stream has the events of other runs too. A run's own have this prefix, and its runner's id in this field.
    event_prefix = "Run"
    id_field = "agent_id"

    def __init__(self, runner: Any, session_id: object) -> None:
        outer = AgnoRun.current()
        if outer:
            outer.find_session()

        self._session_lock = RLock()
        self._session_id = session_id or runner.session_id
        super().__init__(runner, runner.name, team=self.is_team, conversation=self._session_id)

        # The text of a member's error becomes its answer, which its leader or the next step shows to a model.
        self._withholding = Withholding()
        if self.is_member:
            self.outer = outer
            self.context = self._withholding.added_to(self.context)

    @staticmethod
    def of(runner: object) -> "AgnoRun | None":
        """Return the run of `runner` that the caller is in, either directly or as one of its members."""
        run = AgnoRun.current()
        if run and run.runner is not runner:
            run = run.outer
        if run and run.runner is runner:
            return run
        return None

    def delegates_with(self, tool_name: str) -> bool:
        """Return whether this is one of the tools by which Agno has a leader run its members."""
        if self.is_team:
            return tool_name in _DELEGATIONS
        return tool_name == "run_workflow" and _inherits_from(self.runner, "agno.workflow.agent")

    def find_session(self) -> None:
        """Take the session id that Agno makes up for a runner's first run. Call this before work begins in the run."""
        with self._session_lock:  # A memory is made in a thread, which may get here together with the run's own call.
            if self._session_id is None and self.runner is not None:
                self._session_id = self.runner.session_id
                self.join_conversation(self._session_id)

    def returned(self, output: Any) -> None:
        self.ending = _ENDINGS.get(_status_of(output))

    def yielded(self, event: Any) -> bool:
        name = getattr(event, "event", None)
        if isinstance(name, str):
            status = name.removeprefix(self.event_prefix).upper()
        else:  # With `yield_run_output`, the run's output is the last item.
            status = _status_of(event)

        if status not in _ENDINGS or self.runner is None or getattr(event, self.id_field, None) != self.runner.id:
            return False
        self.ending = _ENDINGS[status]
        return True

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self.ending is _ERROR and self.is_member and self.is_refused:
            self.ending = incomplete("budget_exhausted")
        self._withholding.close()
        super().end(error, ending)


class _TeamRun(AgnoRun):
    """A run of a team, with its leader's own model calls."""

    is_team = True
    event_prefix = "TeamRun"
    id_field = "team_id"


class _WorkflowRun(AgnoRun):
    """A run of a workflow. Its events do not tell a pause from an error that is skipped, so we read its output."""

    is_team = True
    event_prefix = "Workflow"
    id_field = "workflow_id"

    _output: Any = None  # Agno fills this in as the run goes on.

    def returned(self, output: Any) -> None:
        self._output = output

    def yielded(self, event: Any) -> bool:
        super().yielded(event)
        return False  # An exception follows the event for an error, and a workflow's own agent speaks after the last.

    def paused_at_yield(self, paused: bool) -> None:
        """Record the pause, unless the run is over, when an app that stops reading has lost nothing."""
        super().paused_at_yield(paused and _status_of(self._output) not in _ENDINGS)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        output = self._output
        self._output = None

        status = _status_of(output)
        if status in _ENDINGS:
            self.ending = _ENDINGS[status]
            if isinstance(error, GeneratorExit) and status != "CANCELLED":
                error = None
        if status == "COMPLETED" and _last_step_failed(output):  # By default a workflow skips a step that fails.
            self.ending = _STEP_ERROR
        super().end(error, ending)


def _status_of(output: Any) -> str:
    status = getattr(output, "status", None)
    return str(getattr(status, "value", status))  # An output that was read from a database has a plain string.


def _last_step_failed(output: Any) -> bool:
    """Return whether the step whose result is a workflow's answer has failed. It may be inside a loop or a group."""
    last = None
    steps = output.step_results
    while steps:
        last = steps[-1]
        steps = getattr(last, "steps", None)
    return getattr(last, "success", True) is False


def _begin_run(runner: Any, args: Arguments, kwargs: Keywords) -> AgnoRun:
    session_id = kwargs.get("session_id")
    if not session_id:  # A run that is continued has the session of the output that it is given.
        earlier_output = argument(args, kwargs, 0, "run_response")
        if hasattr(earlier_output, "run_id"):
            session_id = getattr(earlier_output, "session_id", None)
    return _class_for(runner)(runner, session_id)


def _class_for(runner: object) -> type[AgnoRun]:
    if _inherits_from(runner, "agno.workflow.workflow"):
        return _WorkflowRun
    if _inherits_from(runner, "agno.team.team"):
        return _TeamRun
    return AgnoRun


def _inherits_from(runner: object, module: str) -> bool:
    return any(base.__module__ == module for base in type(runner).__mro__)


_whole = function(_begin_run)
_streamed = generator(_begin_run)
_whole_async = coroutine(_begin_run)
_streamed_async = async_generator(_begin_run)


def _streams(runner: Any, kwargs: Keywords) -> bool:
    stream = kwargs.get("stream")
    return bool(runner.stream if stream is None else stream)


def _run(wrapped: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a sync entry point, which either does the run or returns a generator that will."""
    if not _streams(runner, kwargs):
        return _whole(wrapped, runner, args, kwargs)
    return _trace_stream(wrapped(*args, **kwargs), runner, args, kwargs)


def _arun(wrapped: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap an async entry point, which returns a coroutine, an async generator, or a coroutine that gives one."""
    work = wrapped(*args, **kwargs)
    if kwargs.get("background"):  # The work only starts a task, in which `_begin_work` begins the run.
        return work
    if not inspect.iscoroutine(work):
        return _trace_stream(work, runner, args, kwargs)
    wrapper = _await_stream if _streams(runner, kwargs) else _whole_async
    return trace_work(wrapper, work, runner, args, kwargs)


async def _await_stream(wrapped: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
    return _trace_stream(await wrapped(*args, **kwargs), runner, args, kwargs)


def _trace_stream(events: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
    if inspect.isgenerator(events):
        return trace_work(_streamed, events, runner, args, kwargs)
    if inspect.isasyncgen(events):
        return trace_work(_streamed_async, events, runner, args, kwargs)
    return events


def _begin_work(workflow: Any, args: Arguments, kwargs: Keywords) -> AgnoRun | None:
    """Begin a run where Agno does its work, unless an entry point has begun it.

    A workflow does its work in a method. An agent or a team is passed to a function.
    """
    runner = workflow or argument(args, kwargs, 0, "agent") or kwargs["team"]
    running = AgnoRun.of(runner)
    run = running or _class_for(runner)(runner, kwargs["run_context"].session_id)
    if isinstance(run, _WorkflowRun):
        run.returned(kwargs["workflow_run_response"])
    return None if running else run


_sync_and_async: tuple[Wrapper, Wrapper] = (_run, _arun)
_async_work = (coroutine(_begin_work), async_generator(_begin_work))

PATCHES: Table = {
    AGNO.target("agno.agent.agent", "Agent.run Agent.arun"): _sync_and_async,
    AGNO.target("agno.agent.agent", "Agent.continue_run Agent.acontinue_run"): _sync_and_async,
    AGNO.target("agno.team.team", "Team.run Team.arun"): _sync_and_async,
    AGNO.target("agno.team.team", "Team.continue_run Team.acontinue_run"): _sync_and_async,
    AGNO.target("agno.workflow.workflow", "Workflow.run Workflow.arun"): _sync_and_async,
    AGNO.target("agno.workflow.workflow", "Workflow.continue_run Workflow.acontinue_run"): _sync_and_async,
    **dict.fromkeys(internals.ASYNC_WORK, _async_work),
    internals.WORKFLOW_STREAMS: generator(_begin_work),
}
