"""Finds a turn's main calls, which are its own steps in a conversation, and the tools that each asked for."""

from .._core.facts import TEXT_OPERATIONS
from .linking import by_start_time
from .span import Span

CallAndTools = tuple[Span, list[Span]]
"""A model call, and the tool calls that it asked for."""


def main_calls(turn: Span) -> list[CallAndTools]:
    """Return a turn's own model calls in the order of time, each with the tool calls that follow it.

    Work inside a tool or an inner turn is left out, and so is a model call directly under a tool round.
    """
    work = []
    stack = list(turn.children)
    while stack:
        span = stack.pop()
        in_tool_round = span.parent is not None and span.parent.kind == "tool_round"
        if span.kind == "tool_call" or (is_text_call(span) and not in_tool_round):
            work.append(span)
        elif span.kind != "turn":
            stack += span.children

    calls: list[CallAndTools] = []
    for span in sorted(work, key=by_start_time):
        if span.kind == "model_call":
            calls.append((span, []))
        elif calls:
            _, tools = calls[-1]
            tools.append(span)
    return calls


def is_text_call(span: Span) -> bool:
    """Return whether a span is one of our calls that generate text, and has used tokens."""
    return span.operation in TEXT_OPERATIONS and bool(span.charges) and span.own_spend.tokens > 0


def main_model(call: Span) -> str | None:
    model, _ = call.charges[0]
    return model
