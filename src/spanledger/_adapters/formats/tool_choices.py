"""Reads a request's `tool_choice`, in any API's spelling: whether the model must call a tool, and which it may call."""

from ..._core.facts import Request
from .json_values import as_dict, camel_or_snake, field, items, text

_FREE_MODES = ("auto", "any", "required", "validated")  # Any other word but `none` is the name of a tool.


def is_forced(choice: object) -> bool:
    """Return whether a `tool_choice` makes the model call a tool."""
    if isinstance(choice, dict):
        choice = _mode_of(choice) or "named"
    if isinstance(choice, str):
        return choice not in ("auto", "none", "validated")
    return choice is True


def allowed_tools(choice: object) -> tuple[str, ...] | None:
    """Return the names of the only tools that a `tool_choice` lets the model call, or None if it may call any."""
    if isinstance(choice, dict):
        listed = as_dict(choice.get("allowed_tools", choice)).get("tools")
        name = _name_in(choice)
        choice = _mode_of(choice)
        if choice != "none" and listed:
            return _names_in(listed)
        if name:
            return (name,)

    if choice == "none":
        return ()
    if isinstance(choice, str) and choice not in _FREE_MODES:
        return (choice,)
    return None


def read(request: Request, choice: object) -> None:
    """Set what a `tool_choice` says on `request`."""
    request.forces_tool = is_forced(choice)
    request.allowed_tools = allowed_tools(choice)


def read_calling_config(request: Request, config: object) -> None:
    """Set what Gemini's `function_calling_config` says on `request`."""
    mode = str(camel_or_snake(config, "mode")).upper()
    request.forces_tool = mode == "ANY"
    if mode == "NONE":
        request.allowed_tools = ()
    else:
        request.allowed_tools = _names_in(camel_or_snake(config, "allowed_function_names")) or None


def _mode_of(choice: dict[str, object]) -> object:
    if "auto" in choice:  # Bedrock has the mode as a key.
        return "auto"
    mode = as_dict(choice.get("allowed_tools", choice)).get("mode")
    return mode or choice.get("type")


def _names_in(tools: object) -> tuple[str, ...]:
    """Return a name for each entry of a list of tools. A tool of the server's has only a type."""
    return tuple(text(tool) or _name_in(tool) or text(field(tool, "type")) or "" for tool in items(tools))


def _name_in(tool: object) -> str | None:
    """Return the name in a reference to a tool. Some APIs nest it under the kind of tool."""
    fields = as_dict(tool)
    nested = fields.get("function") or fields.get("custom") or fields.get("tool")
    return text(as_dict(nested or fields).get("name"))
