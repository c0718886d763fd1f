"""Brings the spans of each trace together, in whatever order they come, without holding them all in memory."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import msgspec

from . import scratch
from .span import Link, Span

if TYPE_CHECKING:
    from sqlite3 import Connection

MAX_IN_MEMORY = 5000


class Trace(msgspec.Struct, array_like=True):
    """A trace's spans as they came, duplicates too."""

    spans: list[Span] = []
    links: list[Link] = []


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Trace).decode


class TraceStore:
    """Spans by their trace. Past a number of them it moves them to disk, where SQLite sorts them."""

    def __init__(self) -> None:
        self._traces: defaultdict[str, Trace] = defaultdict(Trace)
        self._room = MAX_IN_MEMORY
        self._disk: Connection | None = None

    def place_for(self, trace_id: str) -> Trace:
        """The trace to add one span to."""
        if not self._room:
            self._move_to_disk()
        self._room -= 1
        return self._traces[trace_id]

    def __iter__(self) -> Iterator[tuple[str, Trace]]:
        """In the order of their ids."""
        if self._disk is None:
            yield from sorted(self._traces.items(), key=itemgetter(0))
            return
        self._move_to_disk()
        rows = self._disk.execute("SELECT trace, spans FROM parts ORDER BY trace, rowid")
        for trace_id, parts in groupby(rows, itemgetter(0)):
            whole, *later = (_decode(part) for _, part in parts)
            for part in later:
                whole.spans += part.spans
                whole.links += part.links
            yield trace_id, whole

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def _move_to_disk(self) -> None:
        self._disk = self._disk or scratch.database("CREATE TABLE parts (trace TEXT, spans BLOB)")
        parts = zip(self._traces, map(_encode, self._traces.values()), strict=True)
        self._disk.executemany("INSERT INTO parts VALUES (?, ?)", parts)
        self._traces.clear()
        self._room = MAX_IN_MEMORY
