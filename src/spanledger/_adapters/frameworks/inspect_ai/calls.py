"""Traces the work inside a run of Inspect's: its tools, its side calls, and the replies from its cache."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from ...._core.errors import STOPPED
from ...._core.facts import Endpoint, Prompt, Reply, Request, ToolRequest
from ...._core.outcome import Ending
from ...._patching import READING_OUTCOME, Arguments, Keywords, Table, argument, context_manager, coroutine
from ...._recorder import CallHandle, RunHandle, ToolHandle, enabled, is_refusal
from ..internals import INSPECT
from ..packages import SIDE_CALL_DECIDES
from ..runs import side_work_in
from ..tools import begin_tool_call
from . import internals

_SUBMIT_MODULES = ("inspect_ai.agent._react", "inspect_ai.solver._basic_agent")  # Each defines a `submit` tool.
_TURNED_DOWN = ("ToolParsingError", "ToolApprovalError")  # Inspect raises these in place of running a tool.

# For each run that has had a tool refused, the id of the reply that asked for the first such tool.
_first_refused_reply: WeakKeyDictionary[RunHandle, object] = WeakKeyDictionary()


class _InspectToolCall(ToolHandle):
    """A tool call, from the check of its arguments and its approval to its result."""

    def returned(self, called: Any) -> None:
        super().returned(called.result)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if type(error).__name__ in _TURNED_DOWN:
            self.never_ran()
        super().end(error, ending)


def _begin_tool(_: Any, args: Arguments, kwargs: Keywords) -> _InspectToolCall | None:
    call = argument(args, kwargs, 3, "call")
    tools = argument(args, kwargs, 0, "tools")
    known = next((tool for tool in tools if tool.name == call.function), None)
    if known is not None and getattr(known.tool, "__module__", None) in _SUBMIT_MODULES:
        return None  # Such a tool only carries the answer.
    return begin_tool_call(_InspectToolCall, call.function, call.id, call.arguments, is_apps_name=known is not None)


_tool_wrapper = coroutine(_begin_tool)


async def _call_tool(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Trace a tool call, and turn a refusal into its result.

    On a refusal itself, Inspect would cancel the tools beside this one and drop the results of the whole round.
    """
    try:
        return await _tool_wrapper(wrapped, instance, args, kwargs)
    except Exception as error:
        tool_error = None
        with READING_OUTCOME:
            if is_refusal(error) and _may_go_on(argument(args, kwargs, 2, "message_id")):
                tool_error = sys.modules["inspect_ai.tool"].ToolError(STOPPED)
        if tool_error is None:
            raise
        raise tool_error from error


def _may_go_on(reply_id: object) -> bool:
    """Return whether the run may go on after a tool of this reply was refused.

    It may for one reply only. Inspect's agents have no limit by default, and a model could ask for the tool for ever.
    """
    run = RunHandle.current()
    if run is None:
        return False
    return _first_refused_reply.setdefault(run, reply_id) == reply_id


_begin_side_work = side_work_in(RunHandle)


def _fetch_cached(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Record a reply from the cache as a free model call, since it can ask for tools and can decide the outcome."""
    output = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        if output is not None and enabled() and RunHandle.current() is not None:
            request = _request_of(argument(args, kwargs, 0, "entry"))
            reply = _reply_of(output)
            call = CallHandle(request, framework=False)
            call.progress.responded(lambda: reply)
            call.end()
    return output


def _request_of(entry: Any) -> Request:
    provider, _, model = entry.model.partition("/")
    return Request("chat", Endpoint(provider), model, Prompt(), offers_tools=bool(entry.tools))


def _reply_of(output: Any) -> Reply:
    reply = Reply(model=output.model, complete=True, replayed=True)
    if output.empty:
        return reply

    if output.stop_reason != "unknown":  # Inspect's word for a reason that the provider did not give
        reply.finish_reasons.append(output.stop_reason)
    reply.text.append(output.completion)
    for call in output.message.tool_calls or ():
        reply.tool_requests.append(ToolRequest(call.id, call.function, call.arguments))
    return reply


PATCHES: Table = {
    internals.CALL_TOOL: _call_tool,
    internals.FETCH_CACHED: _fetch_cached,
    INSPECT.target("inspect_ai.model", "Model.compact", SIDE_CALL_DECIDES): coroutine(_begin_side_work),
    **dict.fromkeys(internals.SIDE_SCOPES, context_manager(_begin_side_work)),
}
