"""Notices a model that asks for the same tool call again."""

import json

from .._support import LOCK, drop

MAX_DISTINCT = 1024

_canonical = json.JSONEncoder(sort_keys=True).encode


class Repeats:
    """How often one turn has run each tool call. It keeps hashes, so no argument outlives its call."""

    def __init__(self) -> None:
        self._runs: dict[int, int] = {}

    def count(self, tool: str, arguments: object) -> int:
        """Notes a run, and returns how many identical ones came before it. `None` stands for unknown arguments."""
        if arguments is None:
            return 0
        try:
            text = _canonical(json.loads(arguments or "{}") if isinstance(arguments, str) else arguments)
        except (TypeError, ValueError, RecursionError):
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
