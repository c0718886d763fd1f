"""The handle of a tool call."""

from collections.abc import Callable
from typing import Any

from .._core.errors import SpanledgerError
from .._core.outcome import Ending
from .._grouping import inferred
from .._grouping.agent import Agent
from .._grouping.pending_round import Siblings
from .._operations.position import current_position
from .._operations.tool_call import ToolCall
from .._otel import names
from .handle import BudgetedHandle, current_operation
from .withholding import withhold

_FLAGS = ("error", "is_error", "isError")


class ToolHandle(BudgetedHandle[ToolCall]):
    """A tool call as one wrapper sees it. A framework's request, its tool object and a decorated function inside
    that each have another `origin`, and are one call.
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
        """`is_apps_name` is false for a name that the model wrote, and that the framework knows no tool by."""
        position = current_position()
        tool = position.parent
        if isinstance(tool, ToolCall) and tool.open and tool.is_same(origin, name, call_id):
            self._operation = tool
            tool.enter(name)
            return
        found = keys() if keys else None
        if position.side and call_id is None:  # Middleware runs it for itself, so it belongs to no round.
            tool = ToolCall(name, None, position, keys=found, is_apps_name=is_apps_name)
        else:
            tool = inferred.begin_tool(name, call_id, position, found, siblings, is_apps_name=is_apps_name)
        super().__init__(tool)
        tool.origin = origin
        tool.capture(names.TOOL_ARGUMENTS, arguments)

    @staticmethod
    def current() -> "ToolHandle | None":
        return ToolHandle._of(tool) if isinstance(tool := current_operation(), ToolCall) else None

    @property
    def call_id(self) -> str | None:
        return self._operation.call_id

    @property
    def name(self) -> str:
        return self._operation.given_name

    def returned(self, value: Any) -> None:
        """An error can be an exception, or a result that says so as LangChain's, Anthropic's and MCP's do."""
        tool, fields = self._operation, value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if isinstance(value, BaseException):
            tool.returned_error(value)
        elif isinstance(fields, dict) and _says_error(fields):
            tool.returned_error()
        if self.owner and tool.runtime.captures_on_spans:
            # Not `getattr`: the `content` of an HTTP response reads its stream.
            tool.capture(names.TOOL_RESULT, getattr(value, "__dict__", {}).get("content", value))

    def returned_error(self, error: BaseException | None = None) -> None:
        """The framework turns a failure into the tool's result."""
        self._operation.returned_error(error)

    def never_ran(self, ending: Ending | None = None) -> None:
        """This try stopped short of the tool's own code, so it had no effects."""
        self._operation.never_ran(ending)

    def not_found(self) -> None:
        """The framework knows no tool of this name. Middleware may still have supplied one."""
        self._operation.not_found()

    def interrupted(self, error: BaseException) -> None:
        """As for a turn. At once, as the app may stop reading before the agent hears of it."""
        if isinstance(agent := self._operation.turn, Agent):
            agent.note_pause(error)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if isinstance(error, SpanledgerError):
            withhold(error, self._operation)  # It may have come from another thread or process.
        if self.owner:
            self._operation.end(error, ending)
        elif isinstance(error, Exception):
            self.returned_error(error)  # The wrapper above may turn it into a message.


def _says_error(fields: dict[str, Any]) -> bool:
    if isinstance(status := fields.get("status"), str) and status == "error":
        return True
    if fields.keys().isdisjoint(_FLAGS):
        return False
    error = fields.get("error")
    described = isinstance(error, BaseException) or (isinstance(error, (str, dict)) and bool(error))
    return described or any(fields.get(name) is True for name in _FLAGS)
