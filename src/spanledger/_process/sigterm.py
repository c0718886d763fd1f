"""Ends and sends the open turns when SIGTERM would otherwise kill the app outright."""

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
from . import exits, hidden_sigterm, sdk, wakeup
from .forks import on_fork

_JOIN_S = 0.25  # How long the handler waits for the open turns to end before it lets the main thread run on.
_RESEND_EVERY_S = 0.001
_WORKER_MODULES = ("multiprocessing.process", "multiprocess.process")  # billiard's workers have a handler of their own.
# If the signal interrupts one of these functions, only the main thread can finish its work: a span that it has begun to
# end, or the last export of a provider that it is shutting down.
_MUST_FINISH = (Operation.end.__code__, sdk.shut_down.__code__)

_forking = threading.local()  # Holds the signal mask that a forking thread had before the fork.
_hidden: hidden_sigterm.HiddenHandler | None = None


class _Handler:
    """Our SIGTERM handler. It ends the turns on another thread, as the signal may interrupt the holder of a lock."""

    running = False
    _deadline: float | None = None
    _ending_thread: threading.Thread | None = None

    def __call__(self, frame: FrameType | None) -> None:
        if self.running:
            return
        try:
            self.running = True
            self._handle(frame)
        finally:
            self.running = False

    def reset(self) -> None:
        """Forget a signal that was being handled."""
        self.running = False
        self._deadline = None
        self._ending_thread = None

    def _handle(self, frame: FrameType | None) -> None:
        with contained("end open turns"):
            if self._deadline is None:
                self._deadline = time.monotonic() + exits.END_WAIT_S
                wakeup.start_with_signals_blocked(_resend)

            has_ended = self._try_to_end_turns(frame)
            if not has_ended and time.monotonic() < self._deadline:
                # The main thread runs on for a moment and releases what it holds. `_resend` then brings us back.
                return
            exits.flush_at_exit()

        assert _hidden is not None
        _hidden.die()

    def _try_to_end_turns(self, interrupted: FrameType | None) -> bool:
        """Start ending the open turns if that is safe, wait a moment, and return whether they have all ended."""
        for frame, _line in traceback.walk_stack(interrupted):
            if frame.f_code in _MUST_FINISH:
                return False

        if self._ending_thread is None:
            thread = threading.Thread(target=exits.end_everything, name="spanledger-sigterm", daemon=True)
            thread.start()
            self._ending_thread = thread

        self._ending_thread.join(_JOIN_S)
        return not self._ending_thread.is_alive()


_HANDLER = _Handler()


def _resend() -> None:
    """Repeat the signal until the process has died of it, as any single one may fail to wake the main thread."""
    while _is_ours():
        if not _HANDLER.running:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_RESEND_EVERY_S)


def install_in_a_worker() -> None:
    """Install the handler if this is a worker of `multiprocessing`, whose pool ends it by SIGTERM after its last job.

    This is called just before a process's first span. So a worker that calls no model still dies at once, even while
    it runs C code.
    """
    if _is_a_worker():
        with contained("watch for SIGTERM"):
            install()


def install() -> None:
    """Handle SIGTERM whenever the app has no handler of its own. This happens once, and is never undone."""
    global _hidden
    if _hidden is not None:
        return
    _hidden = hidden_sigterm.install()
    if _hidden is None:
        return

    _hidden.use(_HANDLER, _note_change)
    if signal.getsignal(signal.SIGTERM) is _hidden:
        warn_once("signal", "this Python's `signal` does not call `_signal`, so the app can see our SIGTERM handler.")
    vars(signal).update(set_wakeup_fd=wakeup.set_wakeup_fd)

    on_fork(before=_block_sigterm, after_in_parent=_restore_mask, after_in_child=_reset_in_child)

    # Every worker passes through this method, whatever its class and however it was started.
    lost = "a pool may wait for ever for a worker"
    Patches({Target(module, "BaseProcess._bootstrap", lost): _begin_worker for module in _WORKER_MODULES}).apply()
    if _is_a_worker():
        _watch_worker()  # This process has passed that method already.


def _is_a_worker() -> bool:
    modules = [sys.modules.get(name) for name in _WORKER_MODULES]
    return any(module is not None and module.parent_process() is not None for module in modules)


def _begin_worker(wrapped: Any, process: object, args: Arguments, kwargs: Keywords) -> Any:
    _watch_worker()
    return wrapped(*args, **kwargs)


def _watch_worker() -> None:
    """Make sure that this worker cannot sleep through SIGTERM.

    A pool sends the signal once, just as its workers contend for a lock, and then waits for them forever.
    """
    with contained("watch for SIGTERM"):
        wakeup.watch(signal.SIGTERM, _resend)
        wakeup.listen(_is_ours())


def _is_ours() -> bool:
    """Return whether SIGTERM's current handler is ours."""
    return _hidden is not None and _hidden.is_set


def _note_change() -> None:
    """React to a handler that the app has set, for any signal."""
    if not _is_ours():
        _HANDLER.reset()
    wakeup.listen(_is_ours())


def _block_sigterm() -> None:
    """Block SIGTERM across a fork.

    Python forgets a signal that reaches a child just after the fork, and a pool would wait for that child forever.
    """
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_child() -> None:
    wakeup.after_fork()
    _HANDLER.reset()  # The parent may have been half-way through the handler.
    _restore_mask()
