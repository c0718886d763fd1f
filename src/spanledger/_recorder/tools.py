"""The handle of a tool call."""

from collections.abc import Callable
from typing import Any

from .._core.errors import SpanledgerError
from .._core.outcome import Ending
from .._grouping.framework_turns import Agent
from .._grouping.pending_round import Siblings
from .._grouping.place import place_tool
from .._operations.tool_call import ToolCall
from .._operations.visits import work_position
from .._otel import names
from .handle import BudgetedHandle, current_operation
from .withholding import withhold

_ERROR_FLAGS = ("error", "is_error", "isError")


class ToolHandle(BudgetedHandle[ToolCall]):
    """A tool call as one wrapper sees it.

    One call can pass several wrappers: around a framework's request, its tool object, and a decorated function inside
    that. The first begins the call, and the others join it.
    """

    def __init__(
        self,
        origin: str,
        name: str,
        call_id: str | None,
        arguments: object,
        *,
        keys: Callable[[], dict[str, Any]] | None = None,
        siblings: Siblings = None,
        is_apps_name: bool = True,
    ) -> None:
        """Begin a tool call, or join the one that the caller is directly in.

        Args:
            origin: The sort of wrapper. Two wrappers of the same sort never see the same call.
            name: The tool's name.
            call_id: The id that the model gave the call, if the wrapper knows it.
            arguments: The tool's arguments, for content capture and to tell a repeated call.
            keys: Returns the budget keys that the framework has for the call.
            siblings: Returns all the tool calls of the reply, for a reply that we did not see.
            is_apps_name: False for a name that the model wrote, and that the framework knows no tool by.
        """
        position = work_position()
        parent = position.parent
        if isinstance(parent, ToolCall) and parent.open and parent.is_same(origin, name, call_id):
            self._operation = parent
            parent.enter(name)
            return

        own_keys = keys() if keys else None
        tool = place_tool(name, call_id, position, keys=own_keys, siblings=siblings, is_apps_name=is_apps_name)
        super().__init__(tool)
        tool.began_in(origin, arguments)

    @staticmethod
    def current() -> "ToolHandle | None":
        """Return a handle that has joined the tool call that the caller is directly in, or None."""
        operation = current_operation()
        if isinstance(operation, ToolCall):
            return ToolHandle._of(operation)
        return None

    @property
    def call_id(self) -> str | None:
        return self._operation.call_id

    @property
    def name(self) -> str:
        return self._operation.given_name

    def returned(self, value: Any) -> None:
        """Read the tool's result, which may be an exception, or may say that it is an error."""
        tool = self._operation
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if isinstance(value, BaseException):
            tool.returned_error(value)
        elif isinstance(fields, dict) and _says_error(fields):
            tool.returned_error()

        if self.owner and tool.runtime.captures_on_spans:
            # We avoid `value.content`, because on an HTTP response that would read the stream.
            result = getattr(value, "__dict__", {}).get("content", value)
            tool.capture(names.TOOL_RESULT, result)

    def returned_error(self, error: BaseException | None = None) -> None:
        """Record a failure that the framework turns into the tool's result."""
        self._operation.returned_error(error)

    def never_ran(self, ending: Ending | None = None) -> None:
        """Record that this try stopped short of the tool's own code, so that it had no effects."""
        self._operation.never_ran(ending)

    def not_found(self) -> None:
        """Record that the framework knows no tool of this name. Middleware may still have supplied one."""
        self._operation.not_found()

    def interrupted(self, error: BaseException) -> None:
        """Tell the agent of an exception that may pause it. The app may stop reading before the agent sees that."""
        turn = self._operation.turn
        if isinstance(turn, Agent):
            turn.note_pause(error)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if isinstance(error, SpanledgerError):
            withhold(error, self._operation)  # The refusal may have come from another thread or process.

        if self.owner:
            self._operation.end(error, ending)
        elif isinstance(error, Exception):
            self.returned_error(error)  # The wrapper above may turn the exception into a message.


def _says_error(fields: dict[str, Any]) -> bool:
    """Return whether a result's fields mark it as an error, as those of LangChain, Anthropic and MCP do."""
    status = fields.get("status")
    if isinstance(status, str) and status == "error":
        return True
    if fields.keys().isdisjoint(_ERROR_FLAGS):
        return False

    error = fields.get("error")
    if isinstance(error, BaseException):
        return True
    if isinstance(error, str | dict) and error:
        return True
    return any(fields.get(name) is True for name in _ERROR_FLAGS)
