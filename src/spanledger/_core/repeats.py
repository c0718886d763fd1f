"""Notices a model that asks for the same tool call again."""

import msgspec

from .._support import LOCK, drop

MAX_DISTINCT = 1024

_canonical = msgspec.json.Encoder(order="sorted").encode


class Repeats:
    """How often one turn has run each tool call. It keeps hashes, so no argument outlives its call."""

    def __init__(self) -> None:
        self._runs: dict[int, int] = {}

    def count(self, tool: str, arguments: object) -> int:
        """Notes a run, and returns how many identical ones came before it. `None` stands for unknown arguments."""
        if arguments is None:
            return 0
        text: bytes | str
        try:
            text = _canonical(msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments)
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError):
            if not isinstance(arguments, str):
                return 0
            text = arguments  # A custom tool takes free text.
        key = hash((tool, text))
        with LOCK:
            before = self._runs.pop(key, 0)
            self._runs[key] = before + 1
            if len(self._runs) > MAX_DISTINCT:
                drop("distinct_tool_calls")
                del self._runs[next(iter(self._runs))]
        return before
