"""Runs the app as a child process that gets each signal exactly once, as it would if it were started directly."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from .._support import processes

_PR_SET_CHILD_SUBREAPER = 36
_RELAYED_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")
_SHELL_SIGNAL_OFFSET = 128  # A shell reports a death by a signal as this plus the signal's number.


class CannotStart(Exception):
    """Raised when the operating system cannot run the app's command. `cause` is the system's error."""

    def __init__(self, cause: OSError) -> None:
        self.cause = cause


def adopt_orphans() -> None:
    """On Linux, become the parent of each process that the app leaves behind, so we can find them when it ends."""
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError, OSError):
            import ctypes

            enable = ctypes.c_ulong(1)
            unused = ctypes.c_ulong(0)
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, enable, unused, unused, unused)


def run(
    command: Sequence[str],
    environ: Mapping[str, str],
    *,
    on_start: Callable[[int], None],
    while_running: AbstractContextManager[None],
) -> int:
    """Run the app, and return its exit code, or minus the number of the signal that killed it.

    `on_start` is called with the app's process id, except on Windows. `while_running` is entered once the app has
    started, and left when it has ended.
    """
    if sys.platform == "win32":
        # The console sends Ctrl-C to every process, and Windows has no other signals to relay.
        signal.signal(signal.SIGINT, _do_nothing)
        app = _start(command, environ)
        with while_running:
            return app.wait()

    relayed = {signal.Signals[name] for name in _RELAYED_SIGNALS}
    awaited = {*relayed, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, _do_nothing)  # Some systems discard a signal that has no handler, even if blocked.
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    restore_mask = partial(signal.pthread_sigmask, signal.SIG_SETMASK, original_mask)

    app = _start(command, environ, preexec_fn=restore_mask)
    on_start(app.pid)  # This comes first, as the app soon looks for its effect, and `while_running` may load modules.
    with _Sentinel(app.pid) as sentinel, while_running:
        while app.poll() is None:
            number = signal.sigwait(awaited)
            _reap_orphans(own_children={app.pid, sentinel.pid})
            if number in relayed:
                _relay(number, app, sentinel)
        sentinel.kill()

    # A signal that is still pending was meant for the app. Discard it, or it would end us before the receipt.
    for number in signal.sigpending() & relayed:
        signal.sigwait({number})
    restore_mask()
    return app.returncode


def exit_like(code: int) -> int:
    """Return an exit code unchanged, or, for a negative one, end this process by the signal that killed the app.

    A shell's loop then stops, and a process supervisor sees the real cause.
    """
    if code >= 0 or sys.platform == "win32":
        return code

    import resource

    number = -code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would replace the app's.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)

    # A container's first process gets here, because it cannot be killed from inside the container.
    return _SHELL_SIGNAL_OFFSET + number


def _start(command: Sequence[str], environ: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environ, close_fds=False, **options)
    except OSError as error:
        raise CannotStart(error) from None


def _reap_orphans(*, own_children: set[int]) -> None:
    """Collect the exit status of each adopted process that has ended, so that it does not stay as a zombie."""
    for orphan in set(processes.children()) - own_children:
        with suppress(ChildProcessError):
            os.waitpid(orphan, os.WNOHANG)


def _relay(number: int, app: "subprocess.Popen[bytes]", sentinel: "_Sentinel") -> None:
    """Pass a signal on to the app, unless the app has already received it as a member of our process group."""
    with suppress(ProcessLookupError):
        was_sent_to_group = sentinel.also_received(number)
        if was_sent_to_group and os.getpgid(app.pid) == os.getpgrp():
            return
        app.send_signal(number)


def _do_nothing(number: int, frame: object) -> None:
    pass


class _Sentinel(subprocess.Popen[bytes]):
    """A helper process in our process group that tells us whether a signal was sent to the whole group.

    Ctrl-C, or a supervisor's signal to the group, reaches the app directly, so relaying it would deliver it twice. No
    system tells a process whether it or its group was the target. But the sentinel gets the signal only if the group
    was, and the signal stays pending there because the sentinel inherits our blocked signals.

    If we are killed outright, the sentinel's stdin closes and it kills the app, which would otherwise go on spending.
    """

    _PROGRAM = """
import os, signal, sys
for number in map(int, sys.stdin):
    is_pending = number in signal.sigpending()
    if is_pending:
        signal.sigwait({number})
    print(is_pending, flush=True)
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""

    def __init__(self, app_pid: int) -> None:
        command = [sys.executable, "-I", "-S", "-c", self._PROGRAM, str(app_pid)]
        super().__init__(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def also_received(self, number: int) -> bool:
        """Return whether the sentinel has received this signal too, and have it forget the signal."""
        assert self.stdin is not None
        assert self.stdout is not None
        with suppress(BrokenPipeError):
            self.stdin.write(b"%d\n" % number)
        return self.stdout.readline() == b"True\n"
