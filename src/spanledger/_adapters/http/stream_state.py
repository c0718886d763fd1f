"""Ends a streamed call once, however its stream ends.

The app keeps the client's own objects. We wrap the response's byte stream, so we see the usage whichever way the app
reads it. For the Stainless clients we also wrap the iterator of parsed items, which knows how the reading ended.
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

OnEnd = Callable[[Body, BaseException | None, Ending | None], None]
"""The callback for when the app stops reading a response. It is given the body so far, and any error or ending."""

_ENDING = contained("end a stream", decides=True)
_READING = contained("read usage")


class StreamState(ReadWatch):
    """The record of how far the app has read one response. It calls `on_end` when the app stops.

    A wrapper on the response's bytes calls `add`, `bytes_ended` and `closed`. A wrapper on its parsed items calls
    `answer_delivered` and `end`.
    """

    ended = False
    app_reads_items = False  # False if the app reads bytes, as it can even from under a parsed stream.
    sees_only_bytes = False  # Whether the response is parsed by a library whose items we do not wrap.
    usage_follows = False  # Whether a chunk of usage is due after the answer has finished.
    hides_usage = False  # Whether we asked for that chunk ourselves, so that the app must not see it.
    is_answer_delivered = False  # Whether the app has been given the item that finishes the answer.
    item_generator: weakref.ref[Any] | None = None  # Our generator that passes on the parsed items, if there is one.
    _is_check_scheduled = False  # Whether `end_if_complete` will run when the app begins other work.

    def __init__(self, call: CallHandle | None, body: Body, on_end: OnEnd, *, arrived_unread: bool) -> None:
        self.call = call  # None for a poll.
        self.body = body
        self.on_end = on_end
        self.arrived_unread = arrived_unread  # False if the library had read all of the body before it returned.

    @property
    def is_reading_an_item(self) -> bool:
        """Whether the app is waiting for the next parsed item at this moment."""
        generator = self.item_generator() if self.item_generator else None
        return getattr(generator, "gi_running", False) or getattr(generator, "ag_running", False)

    def is_in_read(self) -> bool:
        return self.in_read or self.is_reading_an_item

    def bytes_arriving(self) -> Callable[[bytes], object]:
        """Record the time of the first chunk, if this is it. Return the function that each chunk must be given to."""
        if self.call:
            self.call.first_chunk()
        return self._add_and_schedule_check if self.sees_only_bytes else self.body.add

    def add(self, chunk: bytes) -> None:
        """Take a chunk that the app has read."""
        self.was_read = True
        if chunk and not self.ended:
            add_chunk = self.bytes_arriving()
            add_chunk(chunk)

    def end_when_app_moves_on(self) -> None:
        """End the stream when the app next begins other work, if the bytes hold all of the reply by then.

        This is for a library that we see only through bytes. It may stop at the last event and never close the stream.
        """
        self._is_check_scheduled = True
        deferred.also_when_moved_on(partial(_end_if_complete, weakref.ref(self)))

    def end_if_complete(self) -> None:
        """End the stream if the bytes so far hold all of the reply, with any usage that is due."""
        self._is_check_scheduled = False
        if self.ended:
            return

        reply = self.body.reply()
        if reply.complete and (reply.final_usage or not self.usage_follows):
            self.end()

    def answer_delivered(self) -> None:
        """Note that the app has been given the item that finishes the answer.

        Many apps stop reading there and keep the stream, so the call ends when they begin other work.
        """
        self.is_answer_delivered = True
        if self.call:
            self.call.answer_delivered()
        deferred.when_moved_on(partial(_end_unless_reading, weakref.ref(self)))

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """Call `on_end`, unless the stream has ended already. During a garbage collection, do so just afterwards."""
        if isinstance(error, GeneratorExit):
            error = None
            ending = ABANDONED
        if ending is ABANDONED and self.is_answer_delivered:
            ending = None

        if deferred.collecting():
            deferred.defer(partial(self.end, None, ABANDONED))
            return
        if self.ended:
            return

        try:
            self.ended = True
            with _ENDING:
                self.on_end(self.body, error, ending)
                return
            # The guard has swallowed a fault, which must not leave the call open.
            if self.call:
                self.call.end_regardless(error, ending)
        except BaseException as interrupt:
            self.on_end(self.body, error or interrupt, ending)  # The call's reservation must still be settled.
            raise

    def closed(self) -> None:
        """Note that the response has been closed or dropped.

        The client closes the response before it raises a read's error, so a read in progress ends the stream itself.
        """
        if not (self.ended or self.is_reading_an_item):
            self._app_stopped_reading()

    def bytes_ended(self, error: BaseException | None) -> None:
        """Note that the bytes have run out, or that reading them raised `error`."""
        if self.app_reads_items:
            return

        if isinstance(error, GeneratorExit):
            self._app_stopped_reading()
        elif error is not None:
            self.end(error)
        elif not self.ended:
            self.body.ended()
            self.end()
            if self.sees_only_bytes and self.call:
                self.call.raise_after_call(None)

    def _add_and_schedule_check(self, chunk: bytes) -> None:
        self.body.add(chunk)
        if not self._is_check_scheduled:
            self.end_when_app_moves_on()

    def _app_stopped_reading(self) -> None:
        """End the stream as abandoned, unless the app reads bytes and those that it read hold all of the reply."""
        ending: Ending | None = ABANDONED
        with _READING:
            if not self.app_reads_items and self.body.reply().complete:
                ending = None
        self.end(None, ending)


class IncomingResponse(NamedTuple):
    """An HTTP response, described in the same way for every transport."""

    status: int

    headers: Any
    """An object whose `get` takes a header's name in lower case."""

    content: bytes | None = None
    """The whole body, decompressed, or None if the app has yet to read it."""

    tap: Callable[[StreamState], None] = lambda state: None
    """A function that wraps the response, so that `state` is told what the app reads. It runs if `content` is None."""


def follow_response(
    call: CallHandle | None, wire_format: type[WireFormat], incoming: IncomingResponse, on_end: OnEnd
) -> StreamState:
    """Return a new state for a successful response, and tap the response's bytes if the app has yet to read them."""
    headers = {}
    for name in REPLY_HEADERS:
        value = incoming.headers.get(name)
        if value:
            headers[name] = value

    read_all_events = call is None or call.wants_content or call.request.choices > 1
    body = Body(wire_format, headers, read_all_events=read_all_events)
    state = StreamState(call, body, on_end, arrived_unread=incoming.content is None)

    if incoming.content is None:
        deferred.start()
        if call:
            call.progress.is_read_by(state)
        incoming.tap(state)
    else:
        body.add(incoming.content)
        body.ended()
    return state


def _end_if_complete(reference: weakref.ref[StreamState]) -> None:
    state = reference()
    if state:
        state.end_if_complete()


def _end_unless_reading(reference: weakref.ref[StreamState]) -> None:
    state = reference()
    if state and not state.is_reading_an_item:
        state.end()
