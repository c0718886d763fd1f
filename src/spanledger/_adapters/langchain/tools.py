"""Tools, wherever they are run from: a ToolNode, an AgentExecutor or the app's own code."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._core import outcome
from ..._core.facts import ToolRequest
from ..._core.faults import contained
from ..._core.outcome import COMPLETED
from ..._runtime import loops, tree
from ..._runtime.patches import Patch
from ..._runtime.tool_layer import ToolLayer
from ..._runtime.tools import ToolCall
from ..._runtime.wrapping import Arguments, Keywords, coroutine, function
from ..wire.values import field, items, text
from .messages import argument, keys_of, tool_requests

_PLUMBING = ("ExceptionTool", "InvalidTool")  # AgentExecutor's ways of telling the model of its own mistake
_REJECTED = outcome.cancelled("rejected")


class _RequestLayer(ToolLayer):
    """A call that the model asked for. It may never reach a tool: the name can be unknown, or middleware can answer."""

    def __init__(self, name: str, call_id: str | None, arguments: object, known: bool, **options: Any) -> None:
        super().__init__("request", name, call_id, arguments, **options)
        self._known = known

    def returned(self, value: object) -> None:
        tool = self.operation
        update = field(field(value, "update"), "messages")  # A Command carries its message inside.
        result = next((m for m in items(update) if field(m, "tool_call_id") == tool.call_id), value)
        super().returned(getattr(result, "observation", result))
        if not self._known and (tool.error_value or hasattr(value, "observation")):
            tool.began, tool.error_value = False, outcome.failed("unknown_tool", "tool")


def _node_request(node: Any, args: Arguments, kwargs: Keywords) -> ToolLayer:
    call, runtime = argument(args, kwargs, 0, "call"), argument(args, kwargs, 2, "tool_runtime")
    siblings = partial(_siblings, getattr(runtime, "state", None), getattr(node, "_messages_key", "messages"), call)
    known = call["name"] in node.tools_by_name
    return _RequestLayer(call["name"], call.get("id"), call.get("args"), known, siblings=siblings)


def _siblings(state: object, key: str, call: Any) -> Sequence[ToolRequest]:
    for message in reversed(items(state) or items(field(state, key))):
        if requests := tool_requests(message):
            return requests if any(request.id == call.get("id") for request in requests) else ()
    return ()


def _executor_request(executor: Any, args: Arguments, kwargs: Keywords) -> ToolLayer:
    action, tools = argument(args, kwargs, 2, "agent_action"), argument(args, kwargs, 0, "name_to_tool_map")
    return _RequestLayer(action.tool, text(field(action, "tool_call_id")), action.tool_input, action.tool in tools)


def _run(tool: Any, args: Arguments, kwargs: Keywords) -> ToolLayer | None:
    if type(tool).__name__ in _PLUMBING:
        return None
    arguments, keys = argument(args, kwargs, 0, "tool_input"), keys_of(kwargs.get("metadata"))
    return ToolLayer("tool", tool.name, text(kwargs.get("tool_call_id")), arguments, keys=keys)


def _handled(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with contained("read a result"):
        if isinstance(tool := tree.here().parent, ToolCall):
            tool.returned_error(argument(args, kwargs, 0, "e"))
    return wrapped(*args, **kwargs)


def _decided(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    with contained("read a result"):
        call, message = argument(args, kwargs, 1, "tool_call"), result[1]
        if message is not None:
            tool = loops.begin_tool(call["name"], call["id"], tree.here(), siblings=lambda: (), real=False)
            tool.end(ending=_REJECTED if message.status == "error" else COMPLETED)
    return result


_TOOLS, _NODE = "langchain_core.tools.base", "langgraph.prebuilt.tool_node"
_EXECUTOR, _APPROVAL = "langchain_classic.agents.agent", "langchain.agents.middleware.human_in_the_loop"

PATCHES = [
    Patch(_TOOLS, "BaseTool.run", function(_run)),
    Patch(_TOOLS, "BaseTool.arun", coroutine(_run)),
    # Without a call id, a handled error comes back as a string like any other.
    Patch(_TOOLS, "_handle_tool_error", _handled),
    Patch(_TOOLS, "_handle_validation_error", _handled),
    # These stand outside tool middleware, and know the call's id.
    Patch(_NODE, "ToolNode._run_one", function(_node_request)),
    Patch(_NODE, "ToolNode._arun_one", coroutine(_node_request)),
    Patch(_EXECUTOR, "AgentExecutor._perform_agent_action", function(_executor_request)),
    Patch(_EXECUTOR, "AgentExecutor._aperform_agent_action", coroutine(_executor_request)),
    # A call that a person rejects, or answers for the tool, reaches no tool.
    Patch(_APPROVAL, "HumanInTheLoopMiddleware._process_decision", _decided, optional=True),
]
