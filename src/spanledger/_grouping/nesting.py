"""Tells from call stacks whether a loop has begun inside another loop's tool, or after that loop was abandoned."""

import sys
from collections.abc import Container
from types import CodeType, FrameType

Stack = tuple[CodeType, ...]
"""A call stack, outermost first. It holds code objects and no frames, which would keep the app's variables alive."""

_CLASS_SEPARATORS = ("-", "_", "__", ".")


def call_stack() -> Stack:
    """Return the caller's stack."""
    frame: FrameType | None = sys._getframe(1)
    codes = []
    while frame is not None:
        codes.append(frame.f_code)
        frame = frame.f_back
    return tuple(reversed(codes))


def shows_nesting(stack: Stack, outer: Stack, tools: Container[str]) -> bool:
    """Return whether `stack` is inside the loop that made its model call from the stack `outer`.

    It is if, after the part that the two stacks share, it enters a function with the name of one of that loop's
    `tools`, or enters the loop's own function again.
    """
    shared = len(outer)
    for depth, (code, outer_code) in enumerate(zip(stack, outer, strict=False)):
        if code is not outer_code:
            shared = depth
            break

    loop_function = outer[shared - 1] if shared else None
    return any(code is loop_function or _is_a_tool(code, tools) for code in stack[shared:])


def _is_a_tool(code: CodeType, tools: Container[str]) -> bool:
    """Return whether a function has a tool's name. Libraries name a method's tool for its class too: `Shop-find`."""
    if code.co_name in tools:
        return True
    class_and_method = code.co_qualname.split(".")[-2:]
    return any(separator.join(class_and_method) in tools for separator in _CLASS_SEPARATORS)
