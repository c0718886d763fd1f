"""Follows a response whose body is still to come, and ends its call once, however the stream ends.

The app keeps the client's own objects. We stand in two places: on the HTTP response's bytes, which give the facts
however they are read, and on a parsed stream's iterator, which knows how the reading ended.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ..._core.outcome import ABANDONED, Ending
from ..._runtime.handles import CallHandle
from ..._support import deferred
from ..._support.faults import contained
from ..formats.base import HEADERS, ChunkKind, WireFormat
from ..formats.body import Body
from .response_stream import ResponseStream

watches: weakref.WeakKeyDictionary[Any, StreamState] = weakref.WeakKeyDictionary()
"""By HTTP response. A watch never refers to its response, so dropping that is noticed."""

Finish = Callable[[Body, BaseException | None, Ending | None], None]

_HEADERS = {name.encode(): name for name in HEADERS}
_DECODE_BYTES = 1 << 14
_ENDING, _READING = contained("end a stream", decides=True), contained("read usage")


class StreamState:
    ended = False
    parsed = False  # whether the app reads items. It can also take the bytes from under a parsed stream.
    _answered = False  # whether the app has been given the item that finishes the answer
    _relay: weakref.ref[Any] | None = None

    def __init__(
        self,
        layer: CallHandle,
        wire_format: type[WireFormat],
        response: Any,
        finish: Finish,
        *,
        usage_follows: bool = False,
        hide_usage: bool = False,
    ) -> None:
        """`usage_follows` says that the request asked for a last chunk of usage, and `hide_usage` that we did."""
        call = layer.operation
        self._layer, self._kind_of, self.finish = layer, wire_format.chunk_kind, finish
        self._usage_follows, self._hide_usage = usage_follows, hide_usage
        self._choices_left = call.request.choices
        self._held: list[Any] = []
        self._by_items = "eventstream" in response.headers.get("content-type", "")  # Bedrock's binary frames
        encoding = response.headers.get("content-encoding", "identity")
        self._encoded = encoding != "identity" and not response.is_closed
        decode = _decoder(type(response), encoding) if self._encoded else None
        read_all_events = call.runtime.captures or call.request.choices > 1
        self.body = Body(wire_format, headers_of(response), read_all_events=read_all_events, decode=decode)
        self.unread = not response.is_closed
        if self.unread:
            response.stream = ResponseStream(response.stream, self)
        else:
            self.body.add(response.content)
        watches[response] = self

    @property
    def relayed(self) -> bool:
        return self._relay is not None

    @property
    def reading(self) -> bool:
        relay = self._relay and self._relay()
        return getattr(relay, "gi_running", False) or getattr(relay, "ag_running", False)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if isinstance(error, GeneratorExit):
            error, ending = None, ABANDONED
        if ending is ABANDONED and self._answered:
            ending = None
        if deferred.collecting():
            deferred.defer(partial(self.end, None, ABANDONED))
        elif not self.ended:
            try:
                self.ended = True
                with _ENDING:
                    self.finish(self.body, error, ending)
                    return
                if self._layer.owner:  # A fault must not leave the call open.
                    self._layer.operation.end(error, ending)
            except BaseException as interrupt:
                self.finish(self.body, error or interrupt, ending)  # Its reservation must still be settled.
                raise

    def closed(self) -> None:
        """The client closes the response before it raises a read's error, so a running read decides for itself."""
        if not (self.ended or self.reading):
            self.stopped(None)

    def stopped(self, error: BaseException | None) -> None:
        """For an app that reads bytes, only they can tell whether it had all of the reply."""
        if error is not None and not isinstance(error, GeneratorExit):
            self.end(error)
            return
        whole = False
        with _READING:
            whole = not self.parsed and self.body.reply().complete
        self.end(None, None if whole else ABANDONED)

    # Bytes

    def first_bytes(self) -> Callable[[bytes], object]:
        call = self._layer.operation
        if call.request.stream:
            call.first_chunk_at = call.first_chunk_at or time.time_ns()
        return len if self._by_items else self.body.add

    @property
    def filters_bytes(self) -> bool:
        return self._hide_usage and not self.parsed and not self._encoded

    # Items

    def relay(self, items: Any) -> Any:
        generator = self._relay_async(items) if hasattr(items, "__anext__") else self._relay_sync(items)
        self._relay = weakref.ref(generator)
        return generator

    def _relay_sync(self, items: Iterator[Any]) -> Iterator[Any]:
        self.parsed = True
        chunk_kind, held, plain = self._kind_of, self._held, None if self._by_items else ChunkKind.BODY
        try:
            for item in items:
                if chunk_kind(item) == plain and not held:
                    yield item
                else:
                    yield from self._pass(item)
        except BaseException as error:
            self.end(error)
            if isinstance(error, Exception):
                yield from held
            raise
        self.end()
        yield from held
        self._object()

    async def _relay_async(self, items: AsyncIterator[Any]) -> AsyncIterator[Any]:
        self.parsed = True
        chunk_kind, held, plain = self._kind_of, self._held, None if self._by_items else ChunkKind.BODY
        try:
            async for item in items:
                if chunk_kind(item) == plain and not held:
                    yield item
                else:
                    for passed in self._pass(item):
                        yield passed
        except BaseException as error:
            self.end(error)
            for passed in held if isinstance(error, Exception) else ():
                yield passed
            raise
        self.end()
        for passed in held:
            yield passed
        self._object()

    def _pass(self, item: Any) -> list[Any]:
        """The items to hand on now.

        Many apps, and the client's own parsing helper, stop at the item that finishes the answer. So that is held
        until the usage behind it has been read, if any is due. If none is, the call ends when the app stops reading.
        """
        chunk_kind, held = self._kind_of(item), self._held
        if self._by_items:
            with _READING:
                self.body.add_event(item.to_dict())
        finishes = chunk_kind in (ChunkKind.FINISH, ChunkKind.FINISH_WITH_USAGE)
        self._choices_left -= finishes
        shown = [] if chunk_kind == ChunkKind.USAGE and self._hide_usage else [item]
        if chunk_kind == ChunkKind.TRAILER and held:
            held.append(item)
            return []
        if chunk_kind == ChunkKind.LAST or (chunk_kind == ChunkKind.USAGE and (held or self._answered)):
            self.end()
        passed = held[:]
        held.clear()
        if finishes and self._choices_left <= 0:
            if chunk_kind == ChunkKind.FINISH and self._usage_follows and not self._answered:
                held.append(item)
                return passed
            self._answered = self._layer.operation.answered = True
            deferred.when_moved_on(partial(_end_if_alive, weakref.ref(self)))
        return passed + shown

    def _object(self) -> None:
        if self._layer.operation.objects:
            self._layer.raise_objection(None)


def headers_of(response: Any) -> dict[str, str]:
    """The few that a reply is read from. One pass over them is quicker than a look-up for each."""
    return {name: value.decode("latin-1") for key, value in response.headers.raw if (name := _HEADERS.get(key.lower()))}


def _end_if_alive(reference: weakref.ref[StreamState]) -> None:
    if (watch := reference()) and not watch.reading:
        watch.end()


def _decoder(response_type: Any, encoding: str) -> Callable[[bytes], Iterable[bytes]]:
    """Private to httpx, whose public way to decode a body cannot be fed a piece at a time."""
    decoder = response_type(200, headers={"content-encoding": encoding})._get_content_decoder()
    damaged = sys.modules[response_type.__module__].DecodingError

    def decode(data: bytes) -> Iterator[bytes]:
        with suppress(damaged):  # That is the client's to complain of.
            for at in range(0, len(data), _DECODE_BYTES):
                parts = decoder.decode(data[at : at + _DECODE_BYTES])
                yield from [parts] if isinstance(parts, bytes) else parts  # httpx2 gives several

    return decode
