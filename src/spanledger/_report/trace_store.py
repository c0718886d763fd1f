"""Brings the spans of each trace together, in whatever order they come, without holding them all in memory."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import msgspec

from . import scratch
from .span import ParentLink, Span

if TYPE_CHECKING:
    from sqlite3 import Connection

MAX_IN_MEMORY = 5000  # spans
_BATCH_SIZE = 500  # Once the disk is in use, spans go there while they are still in the processor's caches.

_REPEATED_TEXTS = (
    "trace_id", "parent_id", "name", "writer", "kind", "outcome", "service", "tool", "requested_model", "provider",
    "host", "operation",
)  # fmt: skip


class StoredTrace(msgspec.Struct, array_like=True):
    """A trace's spans in the order in which they were read, including any duplicates."""

    spans: list[Span] = []
    links: list[ParentLink] = []


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(StoredTrace).decode


class TraceStore:
    """A store of spans by trace id. Past `MAX_IN_MEMORY`, it moves them to disk, for SQLite to sort."""

    def __init__(self) -> None:
        self.latest_id: str | None = None  # of the trace that was last taken out, which is held in memory whole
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
        return self.merged({})

    def merged(self, new_ids: Mapping[str, str]) -> Iterator[tuple[str, StoredTrace]]:
        """Yield the traces in the order of their ids. Each trace in `new_ids` is added to the one that it names."""
        for trace_id, rows in groupby(self._parts_in_order(new_ids), key=itemgetter(0)):
            self.latest_id = trace_id
            trace = StoredTrace()
            for _, part in rows:
                if len(trace.spans) >= MAX_IN_MEMORY:
                    _share_repeated_values(part.spans)
                trace.spans += part.spans
                trace.links += part.links
            yield trace_id, trace

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()

    def _parts_in_order(self, new_ids: Mapping[str, str]) -> Iterator[tuple[str, StoredTrace]]:
        if self._disk is None:
            parts = [(new_ids.get(trace_id, trace_id), part) for trace_id, part in self._traces.items()]
            yield from sorted(parts, key=itemgetter(0))
            return

        self._move_to_disk()
        trace_column = "trace"
        if new_ids:
            self._disk.create_function("new_id", 1, lambda trace_id: new_ids.get(trace_id, trace_id))
            trace_column = "new_id(trace)"
        for trace_id, encoded in self._disk.execute(f"SELECT {trace_column}, spans FROM parts ORDER BY 1, rowid"):
            yield trace_id, _decode(encoded)

    def _move_to_disk(self) -> None:
        if self._disk is None:
            self._disk = scratch.database("CREATE TABLE parts (trace TEXT, spans BLOB)")

        encoded_traces = map(_encode, self._traces.values())
        self._disk.executemany("INSERT INTO parts VALUES (?, ?)", zip(self._traces, encoded_traces, strict=True))
        self._traces.clear()
        self._free_slots = min(_BATCH_SIZE, MAX_IN_MEMORY)


def _share_repeated_values(spans: list[Span]) -> None:
    """Have the spans of a large trace share the texts and keys that decoding has copied, which are half their size."""
    previous_keys = None
    for span in spans:
        for field in _REPEATED_TEXTS:
            text = getattr(span, field)
            if text is not None:
                setattr(span, field, sys.intern(text))

        if span.keys == previous_keys:
            span.keys = previous_keys
        previous_keys = span.keys
