"""Makes sure that there is room on the call stack to end what we begin."""

import sys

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
