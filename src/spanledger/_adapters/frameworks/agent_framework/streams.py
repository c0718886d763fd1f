"""Follows a run of Microsoft's Agent Framework through the `ResponseStream` that its entry point returns.

The app keeps the framework's own stream, with its hooks and its many ways of reading. The wrappers here are on the
stream's class, and do nothing for a stream that is not a run's.
"""

import types
import weakref
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from ...._core.outcome import SUSPENDED, Ending
from ...._patching import Arguments, Keywords, Table, Wrapper, argument, coroutine
from ...._patching.wrappers import fail, finish
from ...._recorder import Handle, RunHandle
from .history import mend_after_refusal
from .internals import RESPONSE_STREAM

# The streams whose runs are open. A stream is taken out while one of its methods runs, as they call one another.
_runs: "weakref.WeakKeyDictionary[object, StreamedRun]" = weakref.WeakKeyDictionary()


class StreamedRun(RunHandle):
    """A run whose entry point may return a stream. The run then lasts until that is read, closed or dropped."""

    _on_drop: "weakref.finalize[Any, Any] | None" = None

    def returned(self, result: Any) -> None:
        if not hasattr(result, "get_final_response"):
            self.read_result(result)
            return

        _runs[result] = self
        self._on_drop = weakref.finalize(result, self.stream_ended, GeneratorExit())
        self._on_drop.atexit = False
        self.paused_at_yield(True)

    def read_result(self, result: Any) -> None:
        """Read how the run ended from its whole result."""

    def asked_for_input(self) -> None:
        """Record that the stream has put a request to its reader, who may then read no further."""
        self.ending = SUSPENDED
        if not self.is_member:  # A member's workflow may answer the request itself.
            self.suspend()

    def stream_ended(self, error: BaseException | None = None) -> None:
        """End the run, with the exception that ended its stream if there was one."""
        if self._on_drop:
            self._on_drop.detach()
        self._on_drop = None

        if error is None:
            finish(self)
        else:
            fail(self, error)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self._on_drop is None:
            super().end(error, ending)


class _StreamCall(Handle[Any]):
    """One call of a method of a run's stream. It works in the run's context, and ends the run if the stream is over."""

    def __init__(self, stream: object, run: StreamedRun, args: Arguments, kwargs: Keywords) -> None:
        self._stream = stream
        self._run = run
        self._is_over = False
        self.context = run.context
        run.paused_at_yield(False)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is None and not self._is_over:
            self._run.paused_at_yield(True)
            _runs[self._stream] = self._run
        elif isinstance(error, StopAsyncIteration):
            self._run.stream_ended()
        else:
            self._run.stream_ended(error)


class _NextUpdate(_StreamCall):
    """A request for the stream's next update."""

    def returned(self, update: object) -> None:
        self._is_over = self._run.yielded(update)


class _FinalResponse(_StreamCall):
    """A request for the stream's result, which reads whatever is left of the stream."""

    def returned(self, result: object) -> None:
        self._is_over = True
        self._run.read_result(result)


class _Close(_StreamCall):
    """A call that closes the stream before its end. A reader that has failed passes its exception."""

    def __init__(self, stream: object, run: StreamedRun, args: Arguments, kwargs: Keywords) -> None:
        super().__init__(stream, run, args, kwargs)
        self._readers_error = argument(args, kwargs, 0, "exc")

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        super().end(error or self._readers_error or GeneratorExit())


def _stream_method(call_class: type[_StreamCall]) -> Wrapper:
    """Build the wrapper for an async method of a stream."""

    def begin(stream: Any, args: Arguments, kwargs: Keywords) -> _StreamCall | None:
        run = _runs.pop(stream, None)
        return call_class(stream, run, args, kwargs) if run else None

    traced = coroutine(begin)

    def wrapper(wrapped: Any, stream: Any, args: Arguments, kwargs: Keywords) -> Any:
        run = _runs.get(stream)
        if run is None:
            return wrapped(*args, **kwargs)
        return traced(partial(mend_after_refusal, run.runner, wrapped), stream, args, kwargs)

    return wrapper


_set_up = _stream_method(_StreamCall)


def _await_stream(wrapped: Any, stream: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap `await stream`, which runs the agent's middleware and context providers ahead of the first update."""
    if stream not in _runs:
        return wrapped()
    return _set_up(partial(_awaitable_of, wrapped), stream, args, kwargs).__await__()


@types.coroutine
def _awaitable_of(await_method: Callable[[], Generator[Any, Any, Any]]) -> Generator[Any, Any, Any]:
    return (yield from await_method())


PATCHES: Table = {
    RESPONSE_STREAM._replace(names="ResponseStream.__anext__"): _stream_method(_NextUpdate),
    RESPONSE_STREAM._replace(names="ResponseStream.get_final_response"): _stream_method(_FinalResponse),
    RESPONSE_STREAM._replace(names="ResponseStream.close"): _stream_method(_Close),
    RESPONSE_STREAM._replace(names="ResponseStream.__await__"): _await_stream,
}
