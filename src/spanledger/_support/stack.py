"""Looks at the call stack: whether there is room on it to end what we begin, and which modules are on it."""

import sys
from collections.abc import Iterator
from types import FrameType

_FRAMES_TO_END_WORK = 50  # enough for the SDK's processors and a trace file


def require_stack_space() -> None:
    """Raise `RecursionError` if the caller is too near the recursion limit for its work to be recorded.

    An app that recurses without end then gets its error before a call is billed, and not after.
    """
    quarter_of_limit = sys.getrecursionlimit() // 4
    try:
        sys._getframe(quarter_of_limit)
    except ValueError:  # The stack is not that deep, so it is nowhere near the limit.
        return

    # Counting frames would not do, as the limit also counts calls that have no frame.
    _descend(_FRAMES_TO_END_WORK)


def _descend(frames: int) -> None:
    """Make this many nested calls."""
    if frames:
        _descend(frames - 1)


def frame_outside(prefixes: tuple[str, ...]) -> FrameType:
    """Return the innermost frame, from the caller's outwards, whose module's name has none of these prefixes.

    A prefix that ends in a dot covers the module of that name and those below it.
    """
    frame = sys._getframe(1)
    while frame.f_back is not None and f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
        frame = frame.f_back
    return frame


def modules_on_the_stack() -> Iterator[str]:
    """Yield the name of the module of each frame on the caller's stack, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back
