"""Traces the runs of DSPy's agents and their tools. A program that holds agents is a workflow, with them as steps."""

from collections.abc import Mapping
from typing import Any

from ...._core import classify
from ...._core.outcome import ABANDONED, Ending, incomplete
from ...._patching import Arguments, Keywords, Table, argument, calls
from ...._patching.wrappers import before
from ...._recorder import RunHandle, StepHandle, ToolHandle
from ..packages import NO_TOOLS
from ..tools import begin_tool_call
from . import batches, internals
from .internals import NO_SIDE_CALLS, target
from .modules import AGENTS, PROGRAMS, Kind, agent_name, is_dspys_own, kind_of, members_of

_ANSWER_TOOL = "submit"  # `ReAct` gives its answer by calling this tool.
_NO_ANSWER_ERRORS = ("ValueError", "AdapterParseError")
_READER_GONE_ERRORS = ("BrokenResourceError", "ClosedResourceError", "RunFinishedError")  # These are anyio's.
_AT_LIMIT = incomplete("iteration_limit")
_STOPPED_EARLY = incomplete("stopped_early")


class _DspyRun(RunHandle):
    """A run of an agent, or of a program that holds agents."""

    _limit_error: BaseException | None = None  # what a member raised because it had no answer at its limit

    def __init__(self, module: Any, name: str, members: Mapping[int, str] | None = None) -> None:
        """Begin a run. `members` has the names of a program's members, by their ids."""
        outer = _DspyRun.current()
        if outer is not None:
            name = outer.members.get(id(module), name)

        super().__init__(module, name, team=bool(members))
        self.kind = kind_of(module)
        self.members: Mapping[int, str] = members or {}
        self._program = outer if self.is_member else None
        self._forced_answers: list[tuple[object, Ending]] = []  # those that members have returned, with their endings

    def gave_up(self, ending: Ending) -> None:
        """Record that the run's answer is forced. A program goes on with it, unless it picks one of several."""
        self.ending = self.ending or ending
        if self._program is None:
            if ending.reason == "iteration_limit":
                self.hit_limit(ending.used, ending.max)
        elif self._program.kind is not Kind.PICKER:
            self._program.gave_up(ending)

    def member_returned_forced(self, answer: object, ending: Ending) -> None:
        """Remember a member's forced answer, in case the run picks it."""
        self._forced_answers.append((answer, ending))

    def member_raised_at_limit(self, error: BaseException) -> None:
        """Remember a member's exception, which means the same limit if it ends this run too."""
        self._limit_error = error

    def returned(self, prediction: object) -> None:
        if self.kind is Kind.PICKER:
            self._read_pick(prediction)
        if self.ending is not None and self._program is not None:
            self._program.member_returned_forced(prediction, self.ending)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None and self._is_due_to_limit(error):
            if self._program is not None:
                self._program.member_raised_at_limit(error)
            self.gave_up(_AT_LIMIT)
            error = None
        elif error is not None and _shows_reader_gone(error):
            error = None
            ending = ABANDONED

        self._limit_error = None
        self._forced_answers.clear()
        super().end(error, ending)

    def _read_pick(self, prediction: object) -> None:
        """Take the ending of the try that was picked. The prediction is None if every try has failed."""
        if prediction is None:
            self.gave_up(_STOPPED_EARLY)
        for answer, ending in self._forced_answers:
            if answer is prediction:
                self.gave_up(ending)

    def _is_due_to_limit(self, error: BaseException) -> bool:
        """Return whether `error` says that no answer could be forced from an agent at its limit."""
        if self.kind not in AGENTS:
            return error is self._limit_error
        is_at_limit = self.ending is not None and self.ending.reason == "iteration_limit"
        return is_at_limit and type(error).__name__ in _NO_ANSWER_ERRORS


def _shows_reader_gone(error: BaseException) -> bool:
    """Return whether a run has failed because the app left the stream of `streamify`, which lets the run go on."""
    if not internals.is_streamed():
        return False
    return any(type(cause).__name__ in _READER_GONE_ERRORS for cause in classify.causes(error))


def _begin_run(module: Any, name: str, members: Mapping[int, str] | None = None) -> _DspyRun | None:
    if internals.is_in_sandbox():  # The host makes this run's model calls, runs its tools, and counts both.
        return None
    return _DspyRun(module, name, members)


def _begin_module(module: Any, args: Arguments, kwargs: Keywords) -> _DspyRun | None:
    """Begin a run for a program that holds agents, or for the app's own class of agent, which may have its own loop."""
    kind = kind_of(module)
    if kind in PROGRAMS:
        members = members_of(module)
        if members:
            return _begin_run(module, type(module).__name__, members)
    elif kind in AGENTS and not is_dspys_own(type(module)):
        return _begin_run(module, agent_name(module))
    return None


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _DspyRun | None:
    if RunHandle.is_running(agent):
        return None
    return _begin_run(agent, agent_name(agent))


def _at_limit_of(iterations: int) -> Ending:
    return incomplete("iteration_limit", used=iterations, most=iterations, dimension="iterations")


def _read_forced_submit(run: _DspyRun, agent: Any, args: Arguments, kwargs: Keywords) -> None:
    reason = argument(args, kwargs, 2, "break_reason")
    if reason == "max_iters":
        max_iters = argument(args, kwargs, 3, "turn_index")
        run.gave_up(_at_limit_of(max_iters))
    elif reason != "empty_tool_calls":  # A model that asks for no more tools has finished its work.
        run.gave_up(_STOPPED_EARLY)


def _read_extract_fallback(run: _DspyRun, agent: Any, args: Arguments, kwargs: Keywords) -> None:
    run.gave_up(_at_limit_of(agent.max_iters))


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    if tool.name == _ANSWER_TOOL:
        run = _DspyRun.current()
        if run is not None and run.kind is Kind.REACT:
            return None
    return begin_tool_call(ToolHandle, tool.name, None, kwargs)


def _begin_side_call(lm: Any, args: Arguments, kwargs: Keywords) -> StepHandle | None:
    """Make a side call of one that an `RLM`'s code makes, as by `llm_query`. It is not the agent's next step."""
    run = _DspyRun.current()
    if run is None or run.kind is not Kind.RLM or run.runner is None:
        return None

    caller = internals.calling_module()
    if caller is run.runner.generate_action or caller is run.runner.extract:
        return None
    return StepHandle(None, side=True)


_CALL_MODULE = target("dspy.primitives.module", "Module.__call__ Module.acall", "a program's agents are separate turns")

PATCHES: Table = {
    _CALL_MODULE: batches.watched(*calls(_begin_module)),
    target("dspy.predict.react", "ReAct.forward ReAct.aforward"): calls(_begin_agent),
    target("dspy.predict.rlm", "RLM.forward RLM.aforward"): calls(_begin_agent),
    target("dspy.adapters.types.tool", "Tool.__call__ Tool.acall", NO_TOOLS): calls(_begin_tool),
    target("dspy.clients.base_lm", "BaseLM.__call__ BaseLM.acall", NO_SIDE_CALLS): calls(_begin_side_call),
    internals.FORCED_SUBMIT: before(_DspyRun.current, _read_forced_submit),
    internals.EXTRACT_FALLBACK: before(_DspyRun.current, _read_extract_fallback),
}
