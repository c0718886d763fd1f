"""Collects a response's bytes, and has a `WireFormat` read them."""

import copy
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import filterfalse, islice

from ..._core.facts import Reply
from ..._support import contained
from ..._support.relaying import relaying, relaying_async
from .base import WireFormat
from .framing import AWS_EVENTS, DONE, JSON_LINES, SSE, Framing
from .json_values import Json, as_dicts, parse
from .large_json import MAX_KEPT, JsonPruner, TooLarge

COMPACT_BYTES = 1 << 20

# After a small chunk, this many more are stored before their sizes are added up.
_UNCOUNTED_CHUNKS = 31
_SMALL_CHUNK_BYTES = 1 << 14

# How many events at the start and the end of a stream are read even when plain text is skipped.
_HEAD_EVENTS = 3
_TAIL_EVENTS = 5

_STARTS_AS_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_LONG_BASE64 = re.compile(rb"(?<![\w+/=-])([\w+/=-]{8})[\w+/=-]{65536,}+")
_COMPACTING = contained("read usage", decides=True)

Decompress = Callable[[bytes], Iterable[bytes]]
"""Takes the next bytes of a compressed body, and gives what they decompress to, in pieces."""


class Body:
    """The bytes of a response that have arrived so far, and the reply that they hold.

    Chunks are only stored as they arrive, and are parsed when `reply` is called, so each costs almost nothing. Once
    `COMPACT_BYTES` have piled up, the body is compacted: those bytes are read and dropped, so memory stays small.
    """

    _decompress: Decompress | None = None
    _cached_reply: Reply | None = None
    _has_ended = False
    _is_too_large = False

    # Compaction sets these. The first two are for a stream, and the third is for a single JSON text.
    _framing: Framing | None = None
    _compacted_reader: WireFormat | None = None  # It has read the events that were dropped.
    _pruner: JsonPruner | None = None  # It holds what matters of the JSON that was dropped.

    def __init__(
        self, wire_format: type[WireFormat], headers: Json | None = None, *, read_all_events: bool = True
    ) -> None:
        """Start an empty body.

        Without `read_all_events`, the events that hold only text are skipped, unless an estimate needs that text.
        """
        self.wire_format = wire_format
        self._headers = headers
        self._read_all_events = read_all_events
        self._chunks: list[bytes] = []  # These are as they arrived, and may be compressed.
        self._decoded = b""
        self._bytes_until_compaction = COMPACT_BYTES

    @classmethod
    def from_content(cls, wire_format: type[WireFormat], headers: Json | None, content: bytes) -> "Body":
        """Return the body of a response that has arrived in full, and that the client has decompressed."""
        body = cls(wire_format, headers)
        body._has_ended = True
        if len(content) < COMPACT_BYTES:
            body._decoded = content
        else:
            body.add(content)
        return body

    def decompress_with(self, decompress: Decompress) -> None:
        """Note that the chunks will be compressed. Call this before the first chunk is added."""
        self._decompress = decompress

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._bytes_until_compaction -= len(chunk)
        if self._bytes_until_compaction < 0:
            self._bytes_until_compaction = self._make_room()

    def tee(self, chunks: Iterable[bytes], on_arrival: Callable[[], object]) -> Iterator[bytes]:
        """Yield each of `chunks`, and add it to the body. Built-in iterators do so for all but a few chunks.

        `on_arrival` is called for the first chunk, and again at each compaction.
        """
        stored = self._chunks
        bytes_until_compaction = 0
        uncounted = 0
        with relaying(chunks) as source:
            storing = filterfalse(stored.append, source)  # `append` returns None, so every chunk passes.
            for chunk in storing:
                bytes_until_compaction -= sum(map(len, stored[-1 - uncounted :]))
                if bytes_until_compaction < 0:
                    on_arrival()
                    bytes_until_compaction = self._make_room()
                yield chunk

                is_small = 0 < len(chunk) < _SMALL_CHUNK_BYTES
                uncounted = _UNCOUNTED_CHUNKS if is_small else 0
                yield from islice(storing, uncounted)

    async def tee_async(self, chunks: AsyncIterable[bytes], on_arrival: Callable[[], object]) -> AsyncIterator[bytes]:
        """Do what `tee` does, for an async stream, which has no built-in iterators."""
        stored = self._chunks
        bytes_until_compaction = 0
        async with relaying_async(chunks) as source:
            async for chunk in source:
                stored.append(chunk)
                bytes_until_compaction -= len(chunk)
                if bytes_until_compaction < 0:
                    on_arrival()
                    bytes_until_compaction = self._make_room()
                yield chunk

    def ended(self) -> None:
        """Note that all of the body has arrived."""
        self._has_ended = True
        self._cached_reply = None

    def reply(self) -> Reply:
        """Return what the bytes so far say. Raise `TooLarge` if too much of the body could not be dropped."""
        if self._cached_reply is not None and not self._chunks:
            return self._cached_reply

        if self._chunks:
            self._decode_chunks()
        if self._is_too_large:
            raise TooLarge(f"one event of the stream has over {MAX_KEPT >> 20} MiB that is not media")

        framing = self._framing or self._find_framing()
        reader = self._read_stream(framing) if framing else self._read_json()
        if self._has_ended:
            reader.read_end()

        self._cached_reply = reader.reply()
        if self._headers:
            self.wire_format.read_headers(self._cached_reply, self._headers, streamed=framing is not None)
        return self._cached_reply

    def _find_framing(self) -> Framing | None:
        """Return how the body is split into events, or None if it is a single JSON text.

        The first bytes decide, because gateways get the content type wrong.
        """
        if self.wire_format.is_json_lines and not self._decoded.startswith((b"{\n", b"{\r")):
            return JSON_LINES
        if self._pruner or _STARTS_AS_JSON.match(self._decoded):
            return None
        if self._decoded.startswith(b"\0"):
            return AWS_EVENTS
        return SSE

    def _read_json(self) -> WireFormat:
        """Return a reader that has read the body as a single JSON text."""
        if self._pruner:
            self._pruner.feed(self._decoded)
            self._decoded = b""
            parsed = parse(self._pruner.text())
        else:
            parsed = parse(self._decoded)

        reader = self.wire_format()
        if not isinstance(parsed, dict):
            for event in as_dicts(parsed):  # Gemini streams an array unless it is asked for server-sent events.
                reader.read_event(event)
        elif parsed:
            reader.read_body(parsed)
        return reader

    def _read_stream(self, framing: Framing) -> WireFormat:
        """Return a reader that has read the body as a stream, without its plain text if that can be skipped."""
        markers = self.wire_format.event_markers
        if framing is SSE and markers and not self._read_all_events:
            reader = self._read_events(SSE, self._events_with_more_than_text(markers))
            reply = reader.reply()
            # A count of 0 may be a placeholder, and the estimate that replaces it needs all the text.
            if reply.final_usage and reply.finish_reasons and reply.usage[-1].input and reply.usage[-1].output:
                return reader
        return self._read_events(framing, framing.split(self._decoded))

    def _events_with_more_than_text(self, markers: re.Pattern[bytes]) -> list[bytes]:
        """Return the first and last server-sent events, and those between them that have one of the event markers."""
        data = SSE.with_plain_line_ends(self._decoded)
        head_end = 0
        for _ in range(_HEAD_EVENTS):
            head_end = data.find(b"\n\n", head_end + 1)
        tail_start = len(data)
        for _ in range(_TAIL_EVENTS):
            tail_start = data.rfind(b"\n\n", 0, max(tail_start, 0))
        if not 0 < head_end < tail_start:
            return list(SSE.split(data))

        events = list(SSE.split(data[:head_end]))
        if markers.search(data, head_end, tail_start):
            events.extend(filter(markers.search, SSE.split(data[head_end:tail_start])))
        events.extend(SSE.split(data[tail_start + len(b"\n\n") :]))
        return events

    def _read_events(self, framing: Framing, events: Sequence[bytes], reader: WireFormat | None = None) -> WireFormat:
        """Give `events` to `reader`, and return it.

        By default the reader is a new one that knows only the events that compaction has dropped. `events` can
        then be read again when more have arrived.
        """
        if reader is None:
            reader = copy.deepcopy(self._compacted_reader) if self._compacted_reader else self.wire_format()

        for event in events:
            payload = framing.read(event)
            if payload is DONE:
                reader.read_done()
            elif payload:
                reader.read_event(payload)
        return reader

    def _make_room(self) -> int:
        """Decode the stored chunks, compacting as needed. Return how many bytes may arrive before the next time."""
        with _COMPACTING:
            self._decode_chunks()
        return COMPACT_BYTES

    def _decode_chunks(self) -> None:
        """Move the stored chunks to `_decoded` a piece at a time, so that a large body is never whole in memory."""
        # A running `tee` holds this list, so it is emptied in place. No call stands between the copy and the
        # emptying, so neither an interrupt nor another thread can come between them.
        chunks = self._chunks[:]
        self._chunks[:] = ()
        self._cached_reply = None

        data = b"".join(chunks)
        pieces: Iterable[bytes] = (data,)
        if self._decompress and data:
            pieces = self._decompress(data)

        for piece in pieces:
            if self._is_too_large:
                continue
            for start in range(0, len(piece), COMPACT_BYTES):
                self._decoded += piece[start : start + COMPACT_BYTES]
                if len(self._decoded) >= COMPACT_BYTES:
                    self._compact()

    def _compact(self) -> None:
        """Read the decoded bytes and drop them, except for the start of an event that has not ended."""
        framing = self._framing or self._find_framing()
        self._framing = framing
        if framing is None:
            if self._pruner is None:
                self._pruner = JsonPruner(self.wire_format.bulky_keys)
            self._pruner.feed(self._decoded)
            self._decoded = b""
            return

        whole_events, partial_event = framing.cut(self._decoded)
        reader = self._compacted_reader or self.wire_format()
        self._compacted_reader = self._read_events(framing, framing.split(whole_events), reader)
        self._compacted_reader.trim_text()

        # An image can share an event with the usage, so the image is cut out and the event is kept.
        if len(partial_event) >= COMPACT_BYTES and framing is not AWS_EVENTS:
            partial_event = _LONG_BASE64.sub(rb"\1", partial_event)
        if len(partial_event) > MAX_KEPT:
            self._is_too_large = True
        self._decoded = b"" if self._is_too_large else partial_event
