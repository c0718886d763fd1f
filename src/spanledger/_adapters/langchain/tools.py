"""Traces tool calls, whether a `ToolNode`, an `AgentExecutor` or the app's own code runs them.

A call that a model asked for passes two wrappers: one where the node or executor takes the request, and one on the tool
object. The second handle joins the first, so the call gets one span.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..._core.facts import ToolRequest
from ..._core.outcome import Ending
from ..._patching import READING_OUTCOME, Arguments, Keywords, Table, argument, before, calls
from ..._recorder import ToolHandle
from ..._support import Target
from ..formats.json_values import as_dict, field, items, text
from . import internals
from .messages import asked_with
from .refusals import answer_refused_calls
from .run_config import keys_of, own_config

# `AgentExecutor` runs these tools to tell the model of the model's own mistake.
_FEEDBACK_TOOLS = ("ExceptionTool", "InvalidTool")


class _LangChainToolCall(ToolHandle):
    """A call of a tool object. If the tool returns a list or a `Command`, the call's result is the message inside."""

    def returned(self, value: object) -> None:
        call_id = self.call_id
        if call_id and not hasattr(value, "tool_call_id") and (isinstance(value, list) or hasattr(value, "goto")):
            for result in _results_in(value):
                if field(result, "tool_call_id") == call_id:
                    value = result
                    break
        super().returned(value)


def _results_in(value: object) -> Iterator[object]:
    """Yield each item of a tool's result, and the messages that each `Command` carries under any key of the state."""
    results = items(value) or [value]
    for result in results:
        yield result
        is_command = hasattr(result, "goto")
        if is_command:
            update = getattr(result, "update", None)
            message_lists = as_dict(update).values() or [update]
            for messages in message_lists:
                yield from items(messages)


class _RequestedToolCall(_LangChainToolCall):
    """A call that the model asked for. It may never reach a tool: the name can be unknown, or middleware can answer."""

    is_known = True  # whether the node or executor has a tool of this name

    def returned(self, value: object) -> None:
        super().returned(value)
        if not self.is_known:
            self.not_found()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None:
            self.interrupted(error)
        super().end(error, ending)


class _ExecutorToolCall(_RequestedToolCall):
    """A call that an `AgentExecutor` makes for one of its agent's actions."""

    def returned(self, step: Any) -> None:
        if not self.is_known:
            self.returned_error()
        super().returned(getattr(step, "observation", step))


def _begin_node_request(node: Any, args: Arguments, kwargs: Keywords) -> ToolHandle:
    call = argument(args, kwargs, 0, "call")
    runtime = argument(args, kwargs, 2, "tool_runtime")
    name = call["name"]
    call_id = call.get("id")
    is_known = name in node.tools_by_name

    siblings = partial(_siblings, node, runtime, call_id)
    handle = _RequestedToolCall("request", name, call_id, call.get("args"), siblings=siblings, is_apps_name=is_known)
    handle.is_known = is_known
    return handle


def _siblings(node: Any, runtime: Any, call_id: str | None) -> Sequence[ToolRequest]:
    """Return all the tool calls of the reply that asked for this one."""
    return asked_with(internals.messages_of(node, runtime), call_id)


def _begin_executor_request(executor: Any, args: Arguments, kwargs: Keywords) -> ToolHandle:
    tools_by_name = argument(args, kwargs, 0, "name_to_tool_map")
    action = argument(args, kwargs, 2, "agent_action")
    call_id = text(field(action, "tool_call_id"))
    is_known = action.tool in tools_by_name

    handle = _ExecutorToolCall("request", action.tool, call_id, action.tool_input, is_apps_name=is_known)
    handle.is_known = is_known
    return handle


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    if type(tool).__name__ in _FEEDBACK_TOOLS:
        return None

    arguments = argument(args, kwargs, 0, "tool_input")
    call_id = text(kwargs.get("tool_call_id"))
    read_keys = partial(keys_of, own_config(tool), kwargs.get("config"), {"metadata": kwargs.get("metadata")})
    return _LangChainToolCall("tool", tool.name, call_id, arguments, keys=read_keys)


def _parse_input(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Parse a tool's arguments. If they are invalid, record that the tool never ran, and so had no effects."""
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        with READING_OUTCOME:
            tool = ToolHandle.current()
            if tool:
                tool.never_ran()
        raise


def _report_handled_error(tool: ToolHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    tool.returned_error(argument(args, kwargs, 0, "e"))


def _format_output(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Read a tool's result before LangChain makes a string of it, which would hide that the result is an error."""
    result = args[0] if args else kwargs.get("content")
    if not isinstance(result, str):
        with READING_OUTCOME:
            tool = ToolHandle.current()
            if tool:
                tool.returned(result)
    return wrapped(*args, **kwargs)


_node_request_wrappers = answer_refused_calls(calls(_begin_node_request))

PATCHES: Table = {
    Target("langchain_core.tools.base", "BaseTool.run BaseTool.arun", "some tools get no span"): calls(_begin_tool),
    internals.PARSE_INPUT: _parse_input,
    internals.HANDLE_ERROR: before(ToolHandle.current, _report_handled_error),
    internals.FORMAT_OUTPUT: _format_output,
    internals.NODE_REQUEST: _node_request_wrappers,
    internals.OLD_NODE_REQUEST: _node_request_wrappers,
    internals.EXECUTOR_REQUEST: calls(_begin_executor_request),
}
