"""Answers the tool calls that a refusal has left open in a checkpoint, when a new message comes on its thread.

`refusals.py` lets a `ToolNode` finish its step. We cannot do that for a node of the app's that runs tools, or for a
guard between the model and its tools. Such a node's checkpoint stays as it is, so that resuming runs the node again.
The open calls are given up only when a new message comes.
"""

from typing import Any

from ..._core.errors import BudgetExhausted, UsageMissing
from ..._support import contained
from ..formats.json_values import field
from . import internals
from .messages import answers_in, tool_requests
from .refusals import stopped_message

_Write = tuple[str, str, object]
"""A checkpoint's pending write, as LangGraph gives it: a task's id, a key of the state, and the value."""

_REFUSAL_CLASS_NAMES = (BudgetExhausted.__name__, UsageMissing.__name__)
_HISTORY_ROLES = ("ai", "assistant", "tool", "remove")


def answer_open_calls(loop: Any) -> None:
    """Add the missing results to the input of a graph's loop, which is about to take that input."""
    with contained("answer the tool calls of a refused run"):
        writes = loop.checkpoint_pending_writes
        if isinstance(loop.input, dict) and _was_refused(writes):
            _add_answers_to_input(loop, writes)


def _was_refused(writes: list[_Write]) -> bool:
    """Return whether a node has raised a refusal. A checkpoint keeps only the `repr` of a node's exception."""
    errors = [str(value) for _, key, value in writes if key == internals.ERROR_WRITE]
    return any(error.startswith(_REFUSAL_CLASS_NAMES) for error in errors)


def _add_answers_to_input(loop: Any, writes: list[_Write]) -> None:
    """Put a result for each open tool call in front of the new messages in a run's input."""
    for key, history in internals.growing_lists(loop):
        new_messages = _as_list(loop.input.get(key))
        unsaved = [value for _, written_key, value in writes if written_key == key]
        answers = _missing_answers(history, unsaved)
        # An app that sends more than the user's words looks after the history itself.
        if answers and not any(_edits_history(message) for message in new_messages):
            loop.input = {**loop.input, key: [*answers, *new_messages]}


def _missing_answers(history: list[Any], unsaved: list[object]) -> list[object]:
    """Return a result for each open call. `unsaved` is what the nodes beside the refused one had written."""
    unsaved_results = {}
    for value in unsaved:
        for message in _as_list(value):
            unsaved_results[field(message, "tool_call_id")] = message

    answered = answers_in(history)
    answers = []
    for call in tool_requests(_last_before_results(history)):
        if call.id and call.id not in answered:
            answers.append(unsaved_results.get(call.id) or stopped_message(call.id, call.name))
    return answers


def _last_before_results(history: list[Any]) -> object:
    """Return the last message that is not a tool's result, or None."""
    for message in reversed(history):
        if field(message, "type") != "tool":
            return message
    return None


def _edits_history(message: object) -> bool:
    """Return whether a new message speaks for the model or a tool, or removes an earlier message."""
    if isinstance(message, tuple):
        return message[0] in _HISTORY_ROLES
    role = field(message, "role") or field(message, "type")
    return role in _HISTORY_ROLES


def _as_list(messages: object) -> list[Any]:
    if messages is None:
        return []
    if isinstance(messages, list):
        return messages
    return [messages]
