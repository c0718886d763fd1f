"""Traces the calls of Agno's tools. Agno catches a tool's exception, and reads any generator that it returns."""

import inspect
import sys
from typing import Any

from ...._core.errors import STOPPED, SpanledgerError
from ...._core.outcome import Ending, incomplete
from ...._patching import Arguments, Keywords, Table, argument, before, coroutine, function
from ...._patching.decorators import hand_over
from ...._recorder import ToolHandle
from ..internals import AGNO
from ..packages import NO_LIMIT, NO_TOOLS
from ..tools import begin_tool_call
from .internals import LOG_TOOL_ERROR
from .models import is_side_work
from .runs import AgnoRun


class _AgnoToolCall(ToolHandle):
    """A call of a tool. If the tool is a generator, the call lasts until Agno has read that."""

    call: Any = None  # Agno's `FunctionCall`
    _waits_for_generator = False

    def returned(self, execution: Any) -> None:
        result = execution.result
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            execution.result = hand_over(self, result)
            if self.call.result is result:
                self.call.result = execution.result
            self._waits_for_generator = True
        elif execution.status == "success":
            super().returned(result)
        else:
            self.returned_error()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self.call = None  # The call holds the generator, which must be free to end this handle when it is dropped.
        if self._waits_for_generator and error is None:
            self._waits_for_generator = False
        else:
            super().end(error, ending)


def _begin_tool(call: Any, args: Arguments, kwargs: Keywords) -> _AgnoToolCall | None:
    if is_side_work():  # The tools that store a memory are Agno's own affair, and no step of the agent's.
        return None

    name = call.function.name
    run = AgnoRun.current()
    handle = begin_tool_call(_AgnoToolCall, name, call.call_id, call.arguments)
    if handle is None:
        return None

    handle.call = call
    if run and run.delegates_with(name):
        handle.context = None  # The members then run directly in the team's turn, as its steps.
    return handle


_traced_execute = function(_begin_tool)
_traced_aexecute = coroutine(_begin_tool)


def _execute(wrapped: Any, call: Any, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return _traced_execute(wrapped, call, args, kwargs)
    except SpanledgerError:
        return _refused(call)


async def _aexecute(wrapped: Any, call: Any, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return await _traced_aexecute(wrapped, call, args, kwargs)
    except SpanledgerError:
        return _refused(call)


def _refused(call: Any) -> object:
    """Return the result for a refused tool. If it raised, Agno would drop the other results and retry the whole run."""
    call.error = STOPPED
    return sys.modules["agno.tools.function"].FunctionExecutionResult(status="failure", error=STOPPED)


def _report_tool_error(tool: ToolHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    logged = argument(args, kwargs, 0, "msg")
    if isinstance(logged, Exception):
        tool.returned_error(logged)


def _report_limit(run: AgnoRun, _: Any, args: Arguments, kwargs: Keywords) -> None:
    """Report a call beyond `tool_call_limit`. Agno answers it with a notice, and lets the model go on."""
    limit = run.runner.tool_call_limit
    run.hit_limit(limit, limit, "tool_calls")

    call = argument(args, kwargs, 0, "function_call")
    skipped = begin_tool_call(ToolHandle, call.function.name, call.call_id, call.arguments)
    if skipped:  # Without a span of its own, the notice would be taken for the result of a tool that ran.
        skipped.end(ending=incomplete("iteration_limit"))


PATCHES: Table = {
    AGNO.target("agno.tools.function", "FunctionCall.execute FunctionCall.aexecute", NO_TOOLS): (_execute, _aexecute),
    AGNO.target("agno.models.base", "Model.create_tool_call_limit_error_result", NO_LIMIT): before(
        AgnoRun.current, _report_limit
    ),
    LOG_TOOL_ERROR: before(ToolHandle.current, _report_tool_error),
}
