"""Reads a response's bytes. Up to a size they are only kept as they arrive, and read when the reply is asked for."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence

from ..._core.facts import Reply
from ..._support import contained
from .base import WireFormat, read_headers
from .json_values import Json, as_dict
from .large_json import JsonPruner

COMPACT_BYTES = 1 << 20
_HEAD, _TAIL = 3, 5
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_COMPACTING = contained("read usage", decides=True)


class Body:
    """A response's bytes so far, and the reply that they hold."""

    _compacted: WireFormat | None = None  # has read the events that were let go
    _pruner: JsonPruner | None = None  # has what matters of the JSON that was let go
    _reply: Reply | None = None

    def __init__(
        self,
        wire_format: type[WireFormat],
        headers: Json | None = None,
        *,
        read_all_events: bool = True,
        decode: Callable[[bytes], Iterable[bytes]] | None = None,
    ) -> None:
        """`read_all_events` reads every event. Otherwise plain text is skipped, unless it is needed for an estimate."""
        self.wire_format, self._headers = wire_format, headers
        self._read_all_events, self._decode = read_all_events, decode
        self._chunks: list[bytes] = []  # as they arrived
        self._decoded = b""
        self._room = COMPACT_BYTES

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._reply = None
        self._room -= len(chunk)
        if self._room < 0:
            with _COMPACTING:
                self._take_in()

    def add_event(self, event: Json) -> None:
        """For a stream whose bytes are not server-sent events."""
        self._compacted, self._reply = self._compacted or self.wire_format(), None
        self._compacted.read_event(event)

    def reply(self) -> Reply:
        if self._reply is None:
            self._take_in()
            data = self._decoded
            whole = self._pruner is not None or (self._compacted is None and _JSON.match(data) is not None)
            self._reply = self._read_json(data) if whole else self._read_stream(data)
            if self._headers:
                read_headers(self._reply, self._headers, streamed=not whole)
        return self._reply

    def _read_json(self, data: bytes) -> Reply:
        if self._pruner:
            self._pruner.feed(data)
            self._decoded = b""
        reader = self.wire_format()
        if body := parse(self._pruner.text() if self._pruner else data):
            reader.read_body(body)
        return reader.reply()

    def _read_stream(self, data: bytes) -> Reply:
        if not self._read_all_events:
            reply = self._read_events(self._usage_events(data)).reply()
            if reply.final_usage and reply.finish_reasons:
                return reply
        return self._read_events(split_events(data)).reply()

    def _usage_events(self, data: bytes) -> list[bytes]:
        """The first and last events, and those between that hold more than text."""
        *head, rest = split_events(data, _HEAD)
        middle, *tail = rest.rsplit(b"\n\n", _TAIL)
        if len(tail) < _TAIL:
            return [*head, middle, *tail]
        markers = [marker for marker in self.wire_format.markers if marker in middle]
        events = split_events(middle) if markers else []
        return [*head, *(event for event in events if any(marker in event for marker in markers)), *tail]

    def _read_events(self, events: Sequence[bytes], reader: WireFormat | None = None) -> WireFormat:
        reader = reader or (copy.deepcopy(self._compacted) if self._compacted else self.wire_format())
        for event in events:
            data = data_of(event)
            if data.startswith(b"[DONE]"):
                reader.read_done()
            elif payload := data and parse(data):
                reader.read_event(payload)
        return reader

    def _take_in(self) -> None:
        """Decode what has arrived, a piece at a time, so that a large body never stands in memory."""
        data, self._chunks, self._room = b"".join(self._chunks), [], COMPACT_BYTES
        for part in self._decode(data) if self._decode and data else (data,):
            for at in range(0, len(part), COMPACT_BYTES):
                self._decoded += part[at : at + COMPACT_BYTES]
                if len(self._decoded) >= COMPACT_BYTES:
                    self._compact()

    def _compact(self) -> None:
        if self._pruner or (self._compacted is None and _JSON.match(self._decoded)):
            self._pruner = self._pruner or JsonPruner()
            self._pruner.feed(self._decoded)
            self._decoded = b""
        else:
            whole, self._decoded = cut_at_event(self._decoded)
            self._compacted = self._read_events(split_events(whole), self._compacted or self.wire_format())


def split_events(data: bytes, most: int = -1) -> list[bytes]:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.split(b"\n\n", most)


def cut_at_event(data: bytes) -> tuple[bytes, bytes]:
    """The events that are whole, and the start of the next."""
    end = max(at + len(gap) if (at := data.rfind(gap)) >= 0 else 0 for gap in (b"\n\n", b"\r\n\r\n", b"\r\r"))
    return data[:end], data[end:]


def data_of(event: bytes) -> bytes:
    return b"\n".join([line[5:] for line in event.split(b"\n") if line.startswith(b"data:")]).lstrip()


def parse(data: bytes | str) -> Json:
    """Empty for a body that was cut short or is not JSON, which is the client's to complain of."""
    try:
        return as_dict(json.loads(data))
    except (ValueError, RecursionError):
        return {}
