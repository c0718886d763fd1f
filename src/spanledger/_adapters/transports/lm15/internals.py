"""Names what we use of lm15, both in its own package and in the copy that DSPy bundles."""

from collections.abc import Callable
from typing import Any

from ...._support import Target

_UNTRACED = "model calls through it are not traced, and no budget stops them"
_ESTIMATED = "the usage of its calls is estimated"


class Internals:
    """The targets in one copy of lm15."""

    def __init__(self, module: str, package: str, since: str) -> None:
        def target(names: str, lost: str) -> Target:
            return Target(module, names, lost, since=since, package=package)

        self.send = target("StdlibTransport.stream", _UNTRACED)
        # The async `stream` sends nothing. What it returns calls this method when it is awaited or entered.
        self.send_async = target("StdlibAsyncTransport._do_stream", _UNTRACED)
        # A transport does not show the timeouts that it was made with.
        self.read_timeout = target("StdlibTransport._read_timeout", "a call may wait for a budget beyond its timeout")
        # Every way to read or close a response goes through these two, so the app can keep the library's own object.
        self._chunks = target("TransportResponse._chunks", _ESTIMATED)
        self._release = target("TransportResponse._release", _ESTIMATED)

    def wrap_body(self, response: Any, *, wrap_chunks: Callable[[Any], Any], on_release: Callable[[], None]) -> None:
        """Replace the iterator of a response's bytes, and have `on_release` called as it gives up its connection."""
        chunks = self._chunks.read(response)
        release = self._release.read(response)
        if chunks is None or release is None:
            return

        def report_and_release(*args: Any, **kwargs: Any) -> Any:
            on_release()
            return release(*args, **kwargs)  # An async response awaits the result.

        response._chunks = wrap_chunks(chunks)
        response._release = report_and_release


BUNDLED = Internals("dspy._vendor.lm15.transports", package="dspy", since="3.4")
STANDALONE = Internals("lm15.transports", package="lm15", since="1")
