"""Serves the requests of WSGI apps in their callers' turns."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ...._patching import Arguments, Keywords, Table
from ...._recorder.handoffs import HEADER, Serving
from ...._support import Target
from ...context import within
from . import incoming
from .incoming import READING, ReplyLength

_HEADER = "HTTP_" + HEADER.upper().replace("-", "_")


def _call_app(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Call an app. Our header is taken out of the request, so that the app cannot pass it on."""
    serving = None
    if len(args) == 2:
        with READING:
            environ = args[0]
            serving = incoming.begin(environ.pop(_HEADER, None), environ.get("HTTP_TRACEPARENT"))
    if serving is None:
        return wrapped(*args, **kwargs)
    return _Reply(serving, *args).of(wrapped)


class _Reply:
    """An app's reply, as the server iterates over it. The app's code runs in the request's context at each step."""

    _body: Iterable[bytes]

    def __init__(self, serving: Serving, environ: dict[str, Any], start_response: Callable[..., Any]) -> None:
        self._serving = serving
        self._environ = environ
        self._servers_start_response = start_response
        self._length = ReplyLength(environ.get("REQUEST_METHOD"))
        self._chunks: Iterator[bytes] | None = None

    def of(self, app: Callable[..., Iterable[bytes]]) -> Iterable[bytes]:
        """Call the app, and return the body to give to the server."""
        body: Iterable[bytes] = self._step(app, self._environ, self._start_response)
        self._body = body
        if self._is_ready():  # A server treats such a body specially, so it must get the same object.
            self._serving.finish()
            return body
        return self

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        if self._chunks is None:
            self._chunks = self._step(iter, self._body)
        chunk: bytes = self._step(next, self._chunks)
        self._count(chunk)
        return chunk

    def close(self) -> None:
        close = getattr(self._body, "close", None)
        if close is not None:
            self._step(close)
        self._serving.finish()

    def _is_ready(self) -> bool:
        """Return whether the body is a list or a file, which no code of the app's has yet to write."""
        file_wrapper = self._environ.get("wsgi.file_wrapper")
        is_file = isinstance(file_wrapper, type) and isinstance(self._body, file_wrapper)
        return is_file or type(self._body) in (list, tuple)

    def _step(self, function: Callable[..., Any], *args: object) -> Any:
        """Run some of the app's code. Any exception ends the reply, as `StopIteration` does."""
        try:
            return within(self._serving.context, function)(*args)
        except BaseException:
            self._serving.finish()
            raise

    def _start_response(self, status: str, headers: list[tuple[str, str]], *args: Any, **kwargs: Any) -> Any:
        write = self._servers_start_response(status, headers, *args, **kwargs)
        with READING:
            lengths = [str(value) for name, value in headers if name.lower() == "content-length"]
            self._length.count_start(int(status[:3]), lengths[0] if lengths else None)
        return partial(self._write, write)

    def _write(self, write: Callable[[bytes], object], chunk: bytes) -> object:
        self._count(chunk)
        return write(chunk)

    def _count(self, chunk: bytes) -> None:
        with READING:
            self._length.count(chunk)
        if self._length.is_reached:
            self._serving.finish()


def _run_app(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Have the standard library's server call its app through `_call_app`."""
    if not args:
        return wrapped(*args, **kwargs)

    def app(environ: dict[str, Any], start_response: object) -> Any:
        return _call_app(args[0], None, (environ, start_response), {})

    return wrapped(app, *args[1:], **kwargs)


_LOST = "its requests may be outside their callers' turns"
TABLE: Table = {
    Target("flask.app", "Flask.__call__", _LOST): _call_app,
    Target("django.core.handlers.wsgi", "WSGIHandler.__call__", _LOST): _call_app,
    Target("wsgiref.handlers", "BaseHandler.run", _LOST): _run_app,
}
