"""Converts prompts, replies and tool data to the format of OpenTelemetry's GenAI conventions.

This content leaves the process only if the setting for content capture is on.
"""

import json
from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context

from .._core.facts import Prompt, Reply
from .._core.prompts import messages_of
from .._support.text import encodable
from . import names
from .attributes import Attributes
from .internals import logs_api

# These are the values of the content setting that put content on spans, and the values that put it in events.
ON_SPANS = ("span_only", "span_and_event")
IN_EVENTS = ("event_only", "span_and_event")

MAX_TEXT = 65536
_MAX_DEPTH = 32
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}

_JsonObject = dict[str, Any]


def of_prompt(prompt: Prompt) -> Attributes:
    """Return a prompt's messages, instructions and tool definitions, by the names of their attributes."""
    messages = _to_plain(messages_of(prompt))
    content = {names.INPUT_MESSAGES: [_convert_message(message) for message in messages]}
    if isinstance(prompt.system, str | list):
        content[names.SYSTEM_INSTRUCTIONS] = _convert_parts(_to_plain(prompt.system))
    if isinstance(prompt.tools, list | tuple):
        content[names.TOOL_DEFINITIONS] = _convert_tools(_to_plain(prompt.tools))
    return content


def of_reply(reply: Reply) -> Attributes:
    """Return a reply's message under the name of its attribute, or nothing if the model wrote nothing."""
    parts = []
    if any(reply.thinking):
        parts.append({"type": "reasoning", "content": _to_plain("".join(reply.thinking))})
    if any(reply.text):
        parts.append({"type": "text", "content": _to_plain("".join(reply.text))})
    for call in reply.tool_requests:
        parts.append(_tool_call_part(call.id, call.name, _to_plain(call.arguments)))
    if not parts:
        return {}

    finish_reason = reply.finish_reasons[0] if reply.finish_reasons else "error"
    return {names.OUTPUT_MESSAGES: [{"role": "assistant", "parts": parts, "finish_reason": finish_reason}]}


def tool_names(prompt: Prompt) -> list[str]:
    """Return the names of the tools that a prompt offers."""
    if not isinstance(prompt.tools, list | tuple):
        return []
    return [definition["name"] for definition in _convert_tools(_to_plain(prompt.tools))]


def text(value: object) -> str:
    """Return a tool's arguments or result as text. Anything but a string is written as JSON."""
    plain = _to_plain(value)
    if isinstance(plain, str):
        return plain
    return json.dumps(plain, ensure_ascii=False)


def for_span(content: Attributes) -> Attributes:
    """Return the content with each value as JSON text, for a span's attributes."""
    return {name: json.dumps(value, ensure_ascii=False) for name, value in content.items()}


def emit(content: Attributes, context: Context) -> None:
    """Emit the content as a log event of the span that is current in `context`."""
    logs = logs_api()
    record = logs.LogRecord(context=context, event_name=names.CONTENT_EVENT, attributes=content)
    logs.get_logger(names.SCOPE).emit(record)


def _to_plain(value: object, depth: int = 0) -> Any:
    """Copy `value` as JSON values. Anything but plain data becomes its type's name, and is not iterated or printed."""
    if isinstance(value, str):
        return encodable(value[:MAX_TEXT])
    if value is None or isinstance(value, int | float):
        return value

    if depth < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [_to_plain(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {str(key): _to_plain(item, depth + 1) for key, item in value.items()}
        if hasattr(type(value), "model_fields") or hasattr(type(value), "__dataclass_fields__"):
            # The value is a pydantic model or a dataclass.
            return _to_plain(getattr(value, "__dict__", None), depth + 1)
    return f"<{type(value).__name__}>"


def _convert_tools(tools: list[Any]) -> list[_JsonObject]:
    """Return a definition for each tool. A group of tools, such as Gemini's, is replaced by its members."""
    definitions = []
    for tool in tools:
        if not isinstance(tool, dict):
            definitions.append({"type": "function", "name": str(tool)})
            continue

        group = tool.get("function_declarations") or tool.get("functionDeclarations") or tool.get("tools")
        if isinstance(group, list):
            definitions.extend(_convert_tools(group))
        else:
            definitions.append(_convert_tool(tool))
    return definitions


def _convert_tool(tool: _JsonObject) -> _JsonObject:
    """Return one tool's definition.

    A function has its description and parameters. Any other tool is only named, because its settings can hold a key.
    """
    tool_type = tool.get("type")

    # Some formats nest the fields under the tool's type, and Bedrock nests them under `toolSpec`.
    fields = tool
    for key in (str(tool_type), "toolSpec"):
        if isinstance(tool.get(key), dict):
            fields = tool[key]
            break

    name = fields.get("name") or fields.get("server_label") or tool_type or next(iter(tool), "unknown")
    schema = (
        fields.get("parameters")
        or fields.get("input_schema")
        or fields.get("inputSchema")
        or fields.get("parametersJsonSchema")
    )
    is_function = tool_type == "function" or schema is not None or (tool_type is None and "name" in fields)
    if not is_function:
        return {"type": str(tool_type or name), "name": str(name)}

    parameters = None
    if isinstance(schema, dict):
        parameters = schema.get("json", schema)  # Bedrock nests the schema under `json`.
    return {"type": "function", "name": str(name), "description": fields.get("description"), "parameters": parameters}


def _convert_message(message: Any) -> _JsonObject:
    """Convert one message of a prompt, in any provider's or framework's shape, to a role and parts."""
    if not isinstance(message, dict):
        return {"role": "user", "parts": _convert_parts(message)}

    answered_call_id = message.get("tool_call_id")
    if answered_call_id:
        return {"role": "tool", "parts": [_tool_result_part(answered_call_id, message.get("content"))]}

    if message.keys().isdisjoint(("role", "content", "parts")):
        # The item is a part with no message around it, such as a function call in OpenAI's Responses API.
        is_result = str(message.get("type")).endswith(("_output", "_result"))
        role = "tool" if is_result else "assistant"
        return {"role": role, "parts": [_convert_part(message)]}

    parts = _convert_parts(message.get("content", message.get("parts")))
    for call in message.get("tool_calls") or ():
        if isinstance(call, dict):
            function = call.get("function") or call
            arguments = function.get("arguments", call.get("args"))
            parts.append(_tool_call_part(call.get("id"), function.get("name"), arguments))
    return {"role": _role_of(message), "parts": parts}


def _role_of(message: _JsonObject) -> object:
    """Return a message's role in the conventions' words."""
    role = message.get("role")
    if not role:
        if "parts" in message:
            return "user"
        message_type = str(message.get("type"))
        role = _LANGCHAIN_ROLES.get(message_type, message_type)

    if role == "model":
        return "assistant"
    return role


def _convert_parts(content: Any) -> list[_JsonObject]:
    """Convert a message's content, which is one part or a list of parts. Empty parts are left out."""
    parts = content if isinstance(content, list) else [content]
    return [_convert_part(part) for part in parts if part not in (None, "")]


def _convert_part(part: Any) -> _JsonObject:
    if not isinstance(part, dict):
        return {"type": "text", "content": str(part)}
    if isinstance(part.get("text"), str):
        return {"type": "text", "content": part["text"]}

    part_type = part.get("type")
    call_id = part.get("call_id") or part.get("tool_use_id") or part.get("id")
    if part_type in ("tool_use", "function_call"):
        arguments = part.get("arguments", part.get("input"))
        return _tool_call_part(call_id, part.get("name"), arguments)
    if part_type in ("tool_result", "function_call_output", "function_result"):
        response = part.get("output", part.get("result", part.get("content")))
        return _tool_result_part(call_id, response)

    # Gemini's and Bedrock's parts have no `type`. Their one key names the type.
    call = part.get("functionCall") or part.get("toolUse")
    if isinstance(call, dict):
        call_id = call.get("id", call.get("toolUseId"))
        arguments = call.get("args", call.get("input"))
        return _tool_call_part(call_id, call.get("name"), arguments)

    result = part.get("functionResponse") or part.get("toolResult")
    if isinstance(result, dict):
        call_id = result.get("id", result.get("toolUseId"))
        response = result.get("response", result.get("content"))
        return _tool_result_part(call_id, response)

    # Images, audio and files are named, and not copied.
    first_key = next(iter(part), None)
    return {"type": str(part_type or first_key)}


def _tool_call_part(call_id: object, name: object, arguments: object) -> _JsonObject:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def _tool_result_part(call_id: object, response: object) -> _JsonObject:
    return {"type": "tool_call_response", "id": call_id, "response": response}
