"""Brings the spans of each trace together, in whatever order they come, without holding them all in memory."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import msgspec

from . import scratch
from .span import ParentLink, Span

if TYPE_CHECKING:
    from sqlite3 import Connection

MAX_IN_MEMORY = 5000  # spans


class StoredTrace(msgspec.Struct, array_like=True):
    """A trace's spans in the order in which they were read, including any duplicates."""

    spans: list[Span] = []
    links: list[ParentLink] = []


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(StoredTrace).decode


class TraceStore:
    """A store of spans by trace id. Each time it holds `MAX_IN_MEMORY`, it moves them to disk, for SQLite to sort."""

    def __init__(self) -> None:
        self._traces: defaultdict[str, StoredTrace] = defaultdict(StoredTrace)
        self._free_slots = MAX_IN_MEMORY
        self._disk: Connection | None = None

    def reserve(self, trace_id: str) -> StoredTrace:
        """Make room for one more span, and return the trace to append it to."""
        if not self._free_slots:
            self._move_to_disk()
        self._free_slots -= 1
        return self._traces[trace_id]

    def __iter__(self) -> Iterator[tuple[str, StoredTrace]]:
        """Yield each trace id with its trace, in the order of the ids."""
        if self._disk is None:
            yield from sorted(self._traces.items(), key=itemgetter(0))
            return

        self._move_to_disk()
        rows = self._disk.execute("SELECT trace, spans FROM parts ORDER BY trace, rowid")
        for trace_id, rows_of_trace in groupby(rows, key=itemgetter(0)):
            trace, *later_parts = [_decode(encoded) for _, encoded in rows_of_trace]
            for part in later_parts:
                trace.spans += part.spans
                trace.links += part.links
            yield trace_id, trace

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()

    def _move_to_disk(self) -> None:
        if self._disk is None:
            self._disk = scratch.database("CREATE TABLE parts (trace TEXT, spans BLOB)")

        encoded_traces = map(_encode, self._traces.values())
        self._disk.executemany("INSERT INTO parts VALUES (?, ?)", zip(self._traces, encoded_traces, strict=True))
        self._traces.clear()
        self._free_slots = MAX_IN_MEMORY
