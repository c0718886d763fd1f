"""Ends a streamed call once, however its stream ends.

The app keeps the client's own objects. We stand on the response's bytes, which give the facts however they are read.
For the clients that we wrap, we also stand on a parsed stream's iterator, which knows how the reading ended.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..._core.outcome import ABANDONED, Ending
from ..._recorder import CallHandle
from ..._support import contained, deferred
from ..._support.reading import ReadWatch
from ..formats.base import REPLY_HEADERS, WireFormat
from ..formats.body import Body

Finish = Callable[[Body, BaseException | None, Ending | None], None]

_ENDING, _READING = contained("end a stream", decides=True), contained("read usage")


class StreamState(ReadWatch):
    """How far the app has read a response whose body was still to come. `finish` is called when it stops."""

    ended = False
    parsed = False  # whether the app reads items. It can also take the bytes from under a parsed stream.
    delivered = False  # whether the app has been given the item that finishes the answer
    usage_follows = hides_usage = False  # whether the request asked for a last chunk of usage, and whether we did
    items: weakref.ref[Any] | None = None  # the generator that hands on a parsed stream's items
    bytes_only = False  # whether a library that we do not know parses it
    _watched = False

    def __init__(self, call: CallHandle | None, body: Body, finish: Finish, *, unread: bool) -> None:
        """A poll has no call."""
        self.call, self.body, self.finish, self.unread = call, body, finish, unread

    @property
    def reading(self) -> bool:
        items = self.items and self.items()
        return getattr(items, "gi_running", False) or getattr(items, "ag_running", False)

    def is_in_read(self) -> bool:
        return self.in_read or self.reading

    def first_bytes(self) -> Callable[[bytes], object]:
        """Returns what each chunk is to be given to."""
        if self.call:
            self.call.first_chunk()
        return self._add_and_watch if self.bytes_only else self.body.add

    def add(self, chunk: bytes) -> None:
        self.was_read = True
        if chunk and not self.ended:
            self.first_bytes()(chunk)

    def watch(self) -> None:
        """Where we see only bytes, the call ends when the app begins other work and they hold all of the reply."""
        self._watched = True
        deferred.also_when_moved_on(partial(_end_if_whole, weakref.ref(self)))

    def end_if_whole(self) -> None:
        self._watched = False
        if not self.ended and (reply := self.body.reply()).complete and (reply.final_usage or not self.usage_follows):
            self.end()

    def answer_delivered(self) -> None:
        """Many apps stop reading here, and keep the stream. So the call ends when they begin other work."""
        self.delivered = True
        if self.call:
            self.call.answer_delivered()
        deferred.when_moved_on(partial(_end_if_alive, weakref.ref(self)))

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if isinstance(error, GeneratorExit):
            error, ending = None, ABANDONED
        if ending is ABANDONED and self.delivered:
            ending = None
        if deferred.collecting():
            deferred.defer(partial(self.end, None, ABANDONED))
        elif not self.ended:
            try:
                self.ended = True
                with _ENDING:
                    self.finish(self.body, error, ending)
                    return
                if self.call:
                    self.call.end_regardless(error, ending)  # A fault must not leave the call open.
            except BaseException as interrupt:
                self.finish(self.body, error or interrupt, ending)  # Its reservation must still be settled.
                raise

    def closed(self) -> None:
        """The client closes the response before it raises a read's error, so a running read decides for itself."""
        if not (self.ended or self.reading):
            self._stopped()

    def bytes_ended(self, error: BaseException | None) -> None:
        if self.parsed:
            return
        if isinstance(error, GeneratorExit):
            self._stopped()
        elif error is not None:
            self.end(error)
        elif not self.ended:
            self.body.ended()
            self.end()
            if self.bytes_only and self.call:
                self.call.raise_after_call(None)

    def _add_and_watch(self, chunk: bytes) -> None:
        self.body.add(chunk)
        if not self._watched:
            self.watch()

    def _stopped(self) -> None:
        """For an app that reads bytes, only they can tell whether it had all of the reply."""
        whole = False
        with _READING:
            whole = not self.parsed and self.body.reply().complete
        self.end(None, None if whole else ABANDONED)


class Incoming(NamedTuple):
    """A response, in no transport's terms."""

    status: int
    headers: Any  # with a `get` that takes a name in lower case
    content: bytes | None = None  # if all of it has come
    tap: Callable[[StreamState], None] = lambda state: None  # Otherwise this has its bytes given to the state.


def follow(call: CallHandle | None, wire_format: type[WireFormat], incoming: Incoming, finish: Finish) -> StreamState:
    """For a response that the app reads as a stream, or has yet to read."""
    headers = {name: value for name in REPLY_HEADERS if (value := incoming.headers.get(name))}
    read_all_events = call is None or call.wants_content or call.request.choices > 1
    body = Body(wire_format, headers, read_all_events=read_all_events)
    state = StreamState(call, body, finish, unread=incoming.content is None)
    if incoming.content is None:
        deferred.start()
        if call:
            call.is_read_by(state)
        incoming.tap(state)
    else:
        body.add(incoming.content)
        body.ended()
    return state


def _end_if_whole(reference: weakref.ref[StreamState]) -> None:
    if stream := reference():
        stream.end_if_whole()


def _end_if_alive(reference: weakref.ref[StreamState]) -> None:
    if (stream := reference()) and not stream.reading:
        stream.end()
