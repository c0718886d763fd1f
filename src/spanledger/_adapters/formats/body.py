"""Reads a response's bytes. Up to a size they are only kept as they arrive, and read when the reply is asked for."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence

from ..._core.facts import Reply
from ..._support.faults import contained
from .base import Api, read_headers
from .json_values import Json, table
from .large_json import Pruner

FOLD_BYTES = 1 << 20
_HEAD, _TAIL = 3, 5
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_FOLDING = contained("read usage", decides=True)


class Body:
    _folded: Api | None = None  # has read the events that were let go
    _pruner: Pruner | None = None  # has what matters of the JSON that was let go
    _reply: Reply | None = None

    def __init__(
        self,
        api: type[Api],
        headers: Json | None = None,
        *,
        thorough: bool = True,
        decode: Callable[[bytes], Iterable[bytes]] | None = None,
    ) -> None:
        """`thorough` reads every event. Otherwise plain text is skipped, unless it is needed for an estimate."""
        self._api, self._headers, self._thorough, self._decode = api, headers, thorough, decode
        self._chunks: list[bytes] = []  # as they arrived
        self._decoded = b""
        self._room = FOLD_BYTES

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._reply = None
        self._room -= len(chunk)
        if self._room < 0:
            with _FOLDING:
                self._take_in()

    def add_event(self, event: Json) -> None:
        """For a stream whose bytes are not server-sent events."""
        self._folded, self._reply = self._folded or self._api(), None
        self._folded.read_event(event)

    def reply(self) -> Reply:
        if self._reply is None:
            self._take_in()
            data = self._decoded
            whole = self._pruner is not None or (self._folded is None and _JSON.match(data) is not None)
            self._reply = self._read_json(data) if whole else self._read_stream(data)
            if self._headers:
                read_headers(self._reply, self._headers, streamed=not whole)
        return self._reply

    def _read_json(self, data: bytes) -> Reply:
        if self._pruner:
            self._pruner.feed(data)
            self._decoded = b""
        reader = self._api()
        if body := parse(self._pruner.text() if self._pruner else data):
            reader.read_body(body)
        return reader.reply()

    def _read_stream(self, data: bytes) -> Reply:
        if not self._thorough:
            reply = self._read_events(self._skim(data)).reply()
            if reply.final_usage and reply.finish_reasons:
                return reply
        return self._read_events(split_events(data)).reply()

    def _skim(self, data: bytes) -> list[bytes]:
        """The first and last events, and those between that hold more than text."""
        *head, rest = split_events(data, _HEAD)
        middle, *tail = rest.rsplit(b"\n\n", _TAIL)
        if len(tail) < _TAIL:
            return [*head, middle, *tail]
        markers = [marker for marker in self._api.markers if marker in middle]
        events = split_events(middle) if markers else []
        return [*head, *(event for event in events if any(marker in event for marker in markers)), *tail]

    def _read_events(self, events: Sequence[bytes], reader: Api | None = None) -> Api:
        reader = reader or (copy.deepcopy(self._folded) if self._folded else self._api())
        for event in events:
            data = data_of(event)
            if data.startswith(b"[DONE]"):
                reader.read_done()
            elif payload := data and parse(data):
                reader.read_event(payload)
        return reader

    def _take_in(self) -> None:
        """Decode what has arrived, a piece at a time, so that a large body never stands in memory."""
        data, self._chunks, self._room = b"".join(self._chunks), [], FOLD_BYTES
        for part in self._decode(data) if self._decode and data else (data,):
            for at in range(0, len(part), FOLD_BYTES):
                self._decoded += part[at : at + FOLD_BYTES]
                if len(self._decoded) >= FOLD_BYTES:
                    self._fold()

    def _fold(self) -> None:
        if self._pruner or (self._folded is None and _JSON.match(self._decoded)):
            self._pruner = self._pruner or Pruner()
            self._pruner.feed(self._decoded)
            self._decoded = b""
        else:
            whole, self._decoded = cut_at_event(self._decoded)
            self._folded = self._read_events(split_events(whole), self._folded or self._api())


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
        return table(json.loads(data))
    except (ValueError, RecursionError):
        return {}
