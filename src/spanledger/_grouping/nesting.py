"""Tells from call stacks whether a loop has begun inside another loop's tool, or after that loop was abandoned."""

import sys
from collections.abc import Container
from types import CodeType, FrameType

Stack = tuple[CodeType, ...]
"""Outermost first. It holds code and no frames, which would keep the app's variables alive."""


def call_stack() -> Stack:
    frame: FrameType | None = sys._getframe(1)
    codes = []
    while frame is not None:
        codes.append(frame.f_code)
        frame = frame.f_back
    return tuple(reversed(codes))


def shows_nesting(stack: Stack, outer: Stack, tools: Container[str]) -> bool:
    """Whether, since the stack of the `outer` loop's call, one of its `tools` or the loop itself has been entered."""
    shared = next((n for n, (a, b) in enumerate(zip(stack, outer, strict=False)) if a is not b), len(outer))
    return any(code.co_name in tools or (shared > 0 and code is outer[shared - 1]) for code in stack[shared:])
