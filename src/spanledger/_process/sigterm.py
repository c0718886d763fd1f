"""Where SIGTERM would kill the app outright, first ends its open turns and sends them.

The app still sees the default disposition, so a handler of its own takes over, and does not chain to ours.
"""

import importlib
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from .._operations.operation import Operation
from .._patching import Arguments, Keywords, Patches
from .._support import Target, contained, warn_once
from . import exits, sdk, wakeup

_JOIN_S = 0.25
_RETRY_S = 0.001
# Only the main thread can finish these: a span that it has begun to end, and the last export of a provider that it is
# shutting down.
_TO_FINISH = (Operation.end.__code__, sdk.shut_down.__code__)

# `signal`'s functions call this module's. They are replaced there, as the app may have imported them before we load.
_builtin: Any = importlib.import_module("_signal")
_set_handler, _get_handler, _DEFAULT = _builtin.signal, _builtin.getsignal, _builtin.SIG_DFL
_forking = threading.local()
is_installed = False


class _Handler:
    """Our SIGTERM handler. It works on another thread, since the main one may have been stopped with a lock held."""

    running = False
    _deadline: float | None = None
    _ending: threading.Thread | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.running:
            try:
                self.running = True
                self._handle(number, frame)
            finally:
                self.running = False

    def reset(self) -> None:
        self.running, self._deadline, self._ending = False, None, None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        with contained("end open turns"):
            if self._deadline is None:
                self._deadline = time.monotonic() + exits.END_WAIT_S
                wakeup.start_with_signals_blocked(_resend)
            if not self._ended(frame) and time.monotonic() < self._deadline:
                return  # The main thread runs on for a moment, to let go of what it holds.
            exits.flush_at_exit()
        _set_handler(number, _DEFAULT)
        signal.raise_signal(number)

    def _ended(self, frame: FrameType | None) -> bool:
        if any(caller.f_code in _TO_FINISH for caller, _ in traceback.walk_stack(frame)):
            return False
        if self._ending is None:
            ending = threading.Thread(target=exits.end_everything, name="spanledger-sigterm", daemon=True)
            ending.start()
            self._ending = ending
        self._ending.join(_JOIN_S)
        return not self._ending.is_alive()


def _resend() -> None:
    """Repeat the signal until the process has died of it, as any one of them may fail to wake the main thread."""
    while handler := _ours():
        if not handler.running:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_RETRY_S)


def install_in_a_worker() -> None:
    """Install the handler if this is a worker of `multiprocessing`, whose pool ends it by SIGTERM after its last job.

    It is called before a process's first span. So a worker that calls no model still dies at once, also in C code.
    """
    if _is_a_worker():
        with contained("watch for SIGTERM"):
            install()


def install() -> None:
    global is_installed
    if is_installed or not hasattr(os, "register_at_fork"):  # Windows ends a process without running a handler.
        return
    if threading.current_thread() is not threading.main_thread():  # a thread that an embedding program made
        return
    is_installed = True
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        _set_handler(signal.SIGTERM, _Handler())
    _builtin.signal, _builtin.getsignal = _signal, _getsignal
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler):
        warn_once("signal", "this Python's `signal` does not call `_signal`, so the app can see our SIGTERM handler.")
    vars(signal).update(set_wakeup_fd=wakeup.set_wakeup_fd)
    exits.on_fork(before=_block, after_in_parent=_unblock, after_in_child=_in_child)
    # The one method that every worker passes through, whatever its class and however it was started.
    worker = Target("multiprocessing.process", "BaseProcess._bootstrap", "a pool may wait for ever for a worker")
    Patches({worker: _begin_worker}).apply()
    if _is_a_worker():
        _watch_worker()  # It has passed that method already.


def _is_a_worker() -> bool:
    processes = sys.modules.get("multiprocessing.process")
    return processes is not None and processes.parent_process() is not None


def _begin_worker(wrapped: Any, process: object, args: Arguments, kwargs: Keywords) -> Any:
    _watch_worker()
    return wrapped(*args, **kwargs)


def _watch_worker() -> None:
    """A pool sends SIGTERM once, just as its workers contend for a lock, and then waits for them forever."""
    with contained("watch for SIGTERM"):
        wakeup.watch(signal.SIGTERM, _resend)
        wakeup.listen(_ours() is not None)


def _ours() -> _Handler | None:
    return handler if isinstance(handler := _get_handler(signal.SIGTERM), _Handler) else None


def _signal(signalnum: int, handler: Any) -> Any:
    default = signalnum == signal.SIGTERM and handler == _DEFAULT
    before = _set_handler(signalnum, _Handler() if default else handler)
    wakeup.listen(_ours() is not None)
    return _as_the_app_sees_it(before)


def _getsignal(signalnum: int) -> Any:
    return _as_the_app_sees_it(_get_handler(signalnum))


def _as_the_app_sees_it(handler: object) -> object:
    return _DEFAULT if isinstance(handler, _Handler) else handler


def _block() -> None:
    """Python forgets a signal that reaches a child just after the fork, and a pool would wait for it forever."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _in_child() -> None:
    wakeup.after_fork()
    if handler := _ours():
        handler.reset()  # The parent may have been half-way through it.
    _unblock()


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)
