"""Lets a thread hear of a signal that the main thread has slept through.

Python runs a handler only when the main thread next runs, and a signal that comes just as that thread begins to wait
does not wake it. The wakeup descriptor is written either way. A process has only one such descriptor, so the app's own
takes precedence, and the app never sees ours.
"""

import functools
import os
import signal
from _thread import start_new_thread  # Imported by name, before gevent can swap it for one that makes a greenlet.
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._support.worker import signals_blocked

_NO_DESCRIPTOR = -1
_READ_BYTES = 256  # Each byte is the number of one signal.

_real_set_wakeup_fd = signal.set_wakeup_fd
_our_descriptor = _NO_DESCRIPTOR
_apps_descriptor = _NO_DESCRIPTOR
_is_listening = False


def watch(signal_number: int, react: Callable[[], None]) -> None:
    """Call `react` on another thread whenever the signal comes while `listen` is on."""
    global _our_descriptor
    read_end, _our_descriptor = os.pipe()
    os.set_blocking(_our_descriptor, False)

    def read_signals() -> None:
        while signal_numbers := os.read(read_end, _READ_BYTES):
            if signal_number in signal_numbers:
                react()

    start_with_signals_blocked(read_signals)


def listen(wanted: bool) -> None:
    """Make our pipe the wakeup descriptor, or stop doing so. A descriptor of the app's is left in place."""
    global _is_listening, _apps_descriptor
    _is_listening = wanted
    if _our_descriptor == _NO_DESCRIPTOR or _apps_descriptor != _NO_DESCRIPTOR:
        return

    descriptor = _our_descriptor if wanted else _NO_DESCRIPTOR
    previous = _real_set_wakeup_fd(descriptor, warn_on_full_buffer=False)
    if previous not in (_NO_DESCRIPTOR, _our_descriptor):  # An event loop that was loaded before us has set its own.
        with suppress(OSError):  # The loop has closed its descriptor since.
            _real_set_wakeup_fd(previous, warn_on_full_buffer=False)
            _apps_descriptor = previous


def after_fork() -> None:
    """Stop using the pipe in a forked child, as it leads to the parent's thread."""
    global _our_descriptor
    listen(False)
    _our_descriptor = _NO_DESCRIPTOR


def start_with_signals_blocked(target: Callable[[], None]) -> None:
    """Start a thread that takes none of the app's signals, and that `threading.enumerate()` does not list."""
    with signals_blocked():
        start_new_thread(target, ())


# This replaces `signal.set_wakeup_fd`. It keeps its own qualified name, so that it can be pickled.
@functools.wraps(_real_set_wakeup_fd, assigned=("__name__", "__doc__"))
def set_wakeup_fd(fd: int, /, **options: Any) -> int:
    global _apps_descriptor
    previous = _real_set_wakeup_fd(fd, **options)
    _apps_descriptor = fd
    listen(_is_listening)
    return _NO_DESCRIPTOR if previous == _our_descriptor else previous
