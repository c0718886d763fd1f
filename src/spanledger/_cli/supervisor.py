"""Runs the app as a child that gets each signal once, as if nothing stood in between."""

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
_RELAYED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")


class CannotStart(Exception):
    """The system's refusal to run the app's command."""

    def __init__(self, cause: OSError) -> None:
        self.cause = cause


def adopt_orphans() -> None:
    """Become the parent of each process that the app leaves behind, so that they are known when the app has ended."""
    if sys.platform == "linux":
        with suppress(ImportError, AttributeError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def run(
    command: Sequence[str],
    environ: Mapping[str, str],
    *,
    on_start: Callable[[int], None],
    meanwhile: AbstractContextManager[None],
) -> int:
    """Return the app's exit code, or minus the signal that killed it.

    `on_start` is given the app's process id, and `meanwhile` is entered while the app runs.
    """
    if sys.platform == "win32":  # Its console sends Ctrl-C to every process, and it has no other signals to relay.
        signal.signal(signal.SIGINT, _do_nothing)
        app = _start(command, environ)
        with meanwhile:
            return app.wait()

    relayed = {signal.Signals[name] for name in _RELAYED}
    awaited = {*relayed, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, _do_nothing)  # Some systems discard a signal that has no handler, even if blocked.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    app = _start(command, environ, preexec_fn=partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask))
    with _Sentinel(app.pid) as sentinel, meanwhile:
        on_start(app.pid)
        while app.poll() is None:
            number = signal.sigwait(awaited)
            for orphan in set(processes.children()) - {app.pid, sentinel.pid}:
                with suppress(ChildProcessError):
                    os.waitpid(orphan, os.WNOHANG)
            with suppress(ProcessLookupError):
                if number in relayed and not (sentinel.also_got(number) and os.getpgid(app.pid) == os.getpgrp()):
                    app.send_signal(number)
        sentinel.kill()
    for number in signal.sigpending() & relayed:  # It was meant for the app, and must not cost the receipt.
        signal.sigwait({number})
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return app.returncode


def exit_like(code: int) -> int:
    """Dies by the signal that killed the app, so that a shell's loop stops and a supervisor sees the cause."""
    if code >= 0 or sys.platform == "win32":
        return code
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would replace the app's.
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
    return 128 - code  # A container's first process cannot be killed from within.


def _start(command: Sequence[str], environ: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=environ, close_fds=False, **options)
    except OSError as error:
        raise CannotStart(error) from None


def _do_nothing(number: int, frame: object) -> None:
    pass


class _Sentinel(subprocess.Popen[bytes]):
    """A bystander in our process group, which inherits our blocked signals.

    Ctrl-C, or a supervisor's signal to the whole group, has reached the app already, and relaying it would deliver it
    twice. No system tells a process whether its group was the target, but only then does the sentinel get it too.
    If we are killed outright, the sentinel kills the app, which would otherwise go on spending.
    """

    _PROGRAM = """
import os, signal, sys
for number in map(int, sys.stdin):
    print(number in signal.sigpending() and signal.sigwait({number}) == number, flush=True)
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""

    def __init__(self, app: int) -> None:
        command = [sys.executable, "-I", "-S", "-c", self._PROGRAM, str(app)]
        super().__init__(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def also_got(self, number: int) -> bool:
        assert self.stdin is not None
        assert self.stdout is not None
        with suppress(BrokenPipeError):
            self.stdin.write(b"%d\n" % number)
        return self.stdout.readline() == b"True\n"
