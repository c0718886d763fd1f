"""Ends a streamed call once, however its stream ends.

The app keeps the client's own objects. We stand in two places: on the response's bytes, which give the facts however
they are read, and on a parsed stream's iterator, which knows how the reading ended.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.outcome import ABANDONED, Ending
from ..._runtime.recorder import CallHandle
from ..._support import contained, deferred
from ..formats.body import Body

Finish = Callable[[Body, BaseException | None, Ending | None], None]

_ENDING, _READING = contained("end a stream", decides=True), contained("read usage")


class StreamState:
    """How far the app has read a response whose body was still to come. `finish` is called when it stops."""

    ended = False
    parsed = False  # whether the app reads items. It can also take the bytes from under a parsed stream.
    delivered = False  # whether the app has been given the item that finishes the answer
    usage_follows = hides_usage = False  # whether the request asked for a last chunk of usage, and whether we did
    items: weakref.ref[Any] | None = None  # the generator that hands on a parsed stream's items

    def __init__(self, call: CallHandle, body: Body, finish: Finish, *, unread: bool, binary: bool) -> None:
        """`binary` is for Bedrock's frames, which are read from the parsed items and not from the bytes."""
        self.call, self.body, self.finish, self.unread, self.binary = call, body, finish, unread, binary

    @property
    def reading(self) -> bool:
        items = self.items and self.items()
        return getattr(items, "gi_running", False) or getattr(items, "ag_running", False)

    def first_bytes(self) -> Callable[[bytes], object]:
        """Returns what each chunk is to be given to."""
        self.call.first_chunk()
        return len if self.binary else self.body.add

    def answer_delivered(self) -> None:
        """Many apps stop reading here, and keep the stream. So the call ends when they begin other work."""
        self.delivered = True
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
        else:
            self.end(error)

    def _stopped(self) -> None:
        """For an app that reads bytes, only they can tell whether it had all of the reply."""
        whole = False
        with _READING:
            whole = not self.parsed and self.body.reply().complete
        self.end(None, None if whole else ABANDONED)


def _end_if_alive(reference: weakref.ref[StreamState]) -> None:
    if (stream := reference()) and not stream.reading:
        stream.end()
