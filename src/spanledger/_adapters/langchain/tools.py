"""Tools, wherever they are run from: a ToolNode, an AgentExecutor or the app's own code."""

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
from .refusals import answering
from .run_config import keys_of, own

_PLUMBING = ("ExceptionTool", "InvalidTool")  # AgentExecutor's ways of telling the model of its own mistake


class _RunHandle(ToolHandle):
    """A run of a tool object."""

    def returned(self, value: object) -> None:
        call_id = self.call_id
        if call_id and not hasattr(value, "tool_call_id") and (isinstance(value, list) or hasattr(value, "goto")):
            value = next((m for m in _results_in(value) if field(m, "tool_call_id") == call_id), value)
        super().returned(value)


def _results_in(value: object) -> Iterator[object]:
    """A tool can return Commands, which carry its message inside, under any key of the state."""
    for result in items(value) or [value]:
        yield result
        update = getattr(result, "update", None) if hasattr(result, "goto") else None
        for messages in as_dict(update).values() or [update]:
            yield from items(messages)


class _RequestHandle(_RunHandle):
    """A call that the model asked for. It may never reach a tool: the name can be unknown, or middleware can answer."""

    known = True

    def returned(self, value: object) -> None:
        super().returned(value)
        if not self.known:
            self.not_found()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None:
            self.interrupted(error)
        super().end(error, ending)


class _ActionHandle(_RequestHandle):
    """An action of an `AgentExecutor`."""

    def returned(self, step: Any) -> None:
        if not self.known:
            self.returned_error()
        super().returned(getattr(step, "observation", step))


def _node_request(node: Any, args: Arguments, kwargs: Keywords) -> ToolHandle:
    call = argument(args, kwargs, 0, "call")
    siblings = partial(_siblings, node, argument(args, kwargs, 2, "tool_runtime"), call.get("id"))
    known = call["name"] in node.tools_by_name
    handle = _RequestHandle(
        "request", call["name"], call.get("id"), call.get("args"), siblings=siblings, is_apps_name=known
    )
    handle.known = known
    return handle


def _siblings(node: Any, runtime: Any, call_id: str | None) -> Sequence[ToolRequest]:
    state, key = internals.state_of(node, runtime)
    return asked_with(items(state) or field(state, key), call_id)


def _executor_request(executor: Any, args: Arguments, kwargs: Keywords) -> ToolHandle:
    action = argument(args, kwargs, 2, "agent_action")
    call_id = text(field(action, "tool_call_id"))
    known = action.tool in argument(args, kwargs, 0, "name_to_tool_map")
    handle = _ActionHandle("request", action.tool, call_id, action.tool_input, is_apps_name=known)
    handle.known = known
    return handle


def _run(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    if type(tool).__name__ in _PLUMBING:
        return None
    arguments = argument(args, kwargs, 0, "tool_input")
    keys = partial(keys_of, own(tool), kwargs.get("config"), {"metadata": kwargs.get("metadata")})
    return _RunHandle("tool", tool.name, text(kwargs.get("tool_call_id")), arguments, keys=keys)


def _parse_input(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A tool whose arguments are refused has had no effects."""
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        with READING_OUTCOME:
            if tool := ToolHandle.current():
                tool.never_ran()
        raise


def _handled(tool: ToolHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    tool.returned_error(argument(args, kwargs, 0, "e"))


def _format_output(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not isinstance(result := args[0] if args else kwargs.get("content"), str):
        with READING_OUTCOME:
            if tool := ToolHandle.current():
                tool.returned(result)
    return wrapped(*args, **kwargs)


PATCHES: Table = {
    Target("langchain_core.tools.base", "BaseTool.run BaseTool.arun", "some tools get no span"): calls(_run),
    internals.PARSE_INPUT: _parse_input,
    internals.HANDLE_ERROR: before(ToolHandle.current, _handled),
    internals.FORMAT_OUTPUT: _format_output,
    **dict.fromkeys((internals.NODE_REQUEST, internals.OLD_NODE_REQUEST), answering(calls(_node_request))),
    internals.EXECUTOR_REQUEST: calls(_executor_request),
}
