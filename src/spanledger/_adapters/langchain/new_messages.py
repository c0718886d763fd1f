"""Answers the tool calls that a refusal has left open in a checkpoint, when a new message comes on its thread.

A node of the app's that runs tools, or a guard between the model and its tools, cannot be finished for it. Its
checkpoint stays as it is, so that resuming runs the node again. Only a new message gives the calls up.
"""

from typing import Any

from ..._core.errors import BudgetExhausted, UsageMissing
from ..._patching import Arguments, Keywords, Table
from ..._support import contained
from ..formats.json_values import field
from . import internals
from .messages import answers_in, tool_requests
from .refusals import stopped_message

_REFUSALS = (BudgetExhausted.__name__, UsageMissing.__name__)
_HISTORY = ("ai", "assistant", "tool", "remove")


def _take_input(wrapped: Any, loop: Any, args: Arguments, kwargs: Keywords) -> Any:
    with contained("answer the tool calls of a refused run"):
        writes = loop.checkpoint_pending_writes
        if isinstance(loop.input, dict) and _was_refused(writes):
            for key, history in internals.growing_lists(loop):
                new = _as_list(loop.input.get(key))
                answers = _missing_answers(history, [value for _, name, value in writes if name == key])
                if answers and not any(map(_is_history, new)):
                    loop.input = {**loop.input, key: [*answers, *new]}
    return wrapped(*args, **kwargs)


def _was_refused(writes: list[tuple[str, str, object]]) -> bool:
    """A checkpoint keeps the `repr` of the exception that a node raised."""
    errors = [str(value) for _, name, value in writes if name == internals.ERROR_WRITE]
    return any(error.startswith(_REFUSALS) for error in errors)


def _missing_answers(history: list[Any], unsaved: list[object]) -> list[object]:
    """Return a result for each open call. `unsaved` is what the nodes beside the refused one had written."""
    reply = next((message for message in reversed(history) if field(message, "type") != "tool"), None)
    answered = answers_in(history)
    results = {field(message, "tool_call_id"): message for value in unsaved for message in _as_list(value)}
    calls = [call for call in tool_requests(reply) if call.id and call.id not in answered]
    return [results.get(call.id) or stopped_message(call.id, call.name) for call in calls]


def _is_history(message: object) -> bool:
    """An app that sends more than the user's words looks after the history itself."""
    if isinstance(message, tuple):
        return message[0] in _HISTORY
    return (field(message, "role") or field(message, "type")) in _HISTORY


def _as_list(messages: object) -> list[Any]:
    if messages is None:
        return []
    return messages if isinstance(messages, list) else [messages]


PATCHES: Table = {internals.TAKE_INPUT: _take_input}
