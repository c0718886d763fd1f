"""Counts how often a model asks for the same tool call again."""

import msgspec

from .._support import LOCK, count_dropped

MAX_DISTINCT = 1024

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Repeats:
    """A count of how often one turn has run each tool call. It keeps only hashes, so no argument outlives its call."""

    def __init__(self) -> None:
        self._runs: dict[int, int] = {}  # The least recently run call comes first.

    def count(self, tool: str, arguments: object) -> int:
        """Record a run of a tool, and return how many runs with the same arguments came before it.

        Return 0 if `arguments` is None, which means that they are unknown, or if they cannot be written as JSON.
        """
        if arguments is None:
            return 0

        canonical: bytes | str
        try:
            if isinstance(arguments, str):
                canonical = _encode_sorted(msgspec.json.decode(arguments or "{}"))
            else:
                canonical = _encode_sorted(arguments)
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError):
            if not isinstance(arguments, str):
                return 0
            canonical = arguments  # A custom tool takes free text.

        key = hash((tool, canonical))
        with LOCK:
            earlier_runs = self._runs.pop(key, 0)
            self._runs[key] = earlier_runs + 1
            if len(self._runs) > MAX_DISTINCT:
                count_dropped("distinct_tool_calls")
                oldest = next(iter(self._runs))
                del self._runs[oldest]
        return earlier_runs
