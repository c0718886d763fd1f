"""Puts a SIGTERM handler in the place of the default disposition, where the app cannot see it.

So a handler that the app sets takes over, and does not chain to ours. Only the main thread can set a handler, but any
thread can later say what it does. `_launch/bootstrap` loads this file alone for that reason, so it imports nothing of
spanledger's.
"""

import _signal  # type: ignore[import-not-found]
import os
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType


class HiddenHandler:
    """The process's one hidden handler. Until it is given a `handle`, the signal kills the process as usual."""

    def __init__(self) -> None:
        self._real_signal = _signal.signal
        self._real_getsignal = _signal.getsignal
        self._handle: Callable[[FrameType | None], None] = lambda frame: self.die()
        self._on_change: Callable[[], None] = lambda: None

    def __call__(self, number: int, frame: "FrameType | None") -> None:
        self._handle(frame)

    @property
    def is_set(self) -> bool:
        """Whether this is SIGTERM's handler, as it is while the app has none."""
        return self._real_getsignal(_signal.SIGTERM) is self

    def use(self, handle: "Callable[[FrameType | None], None]", on_change: "Callable[[], None]") -> None:
        """Call `handle` with the interrupted frame on SIGTERM, and `on_change` whenever the app sets any handler."""
        self._handle = handle
        self._on_change = on_change

    def die(self) -> None:
        """End the process by SIGTERM."""
        self._real_signal(_signal.SIGTERM, _signal.SIG_DFL)
        _signal.raise_signal(_signal.SIGTERM)

    def signal(self, signalnum: int, handler: object) -> object:
        """Replace `_signal.signal`. If the app asks for SIGTERM's default disposition, it gets this handler."""
        if signalnum == _signal.SIGTERM and handler == _signal.SIG_DFL:
            handler = self
        previous = self._real_signal(signalnum, handler)
        self._on_change()
        return self._as_the_app_sees_it(previous)

    def getsignal(self, signalnum: int) -> object:
        """Replace `_signal.getsignal`, and report this handler as the default disposition."""
        return self._as_the_app_sees_it(self._real_getsignal(signalnum))

    def _as_the_app_sees_it(self, handler: object) -> object:
        return _signal.SIG_DFL if handler is self else handler


def install() -> "HiddenHandler | None":
    """Return the hidden handler, after installing it if there is none. Return None if this thread cannot do that."""
    existing: HiddenHandler | None = getattr(_signal, "_spanledger_handler", None)
    if existing is not None:
        return existing

    if not hasattr(os, "register_at_fork"):  # This is Windows, which ends a process without running a handler.
        return None
    if threading.current_thread() is not threading.main_thread():  # An embedding program may call from its own thread.
        return None

    handler = HiddenHandler()
    if _signal.getsignal(_signal.SIGTERM) == _signal.SIG_DFL:
        handler.signal(_signal.SIGTERM, _signal.SIG_DFL)

    # The functions of `signal` call those of `_signal`. We replace the latter, because the app may have imported the
    # former by name before we load.
    _signal.signal = handler.signal
    _signal.getsignal = handler.getsignal
    _signal._spanledger_handler = handler
    return handler
