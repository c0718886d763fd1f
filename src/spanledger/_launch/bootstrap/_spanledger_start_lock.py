"""Has one thread start tracing while the others that need it wait, without a deadlock among their imports.

A thread mostly finds that it needs tracing in the middle of an import, where it holds that module's lock. The thread
that is starting tracing may need the same module. Python has no public way to lend a module's lock, or to see who is
importing, so this reads importlib's table of locks. Where that is gone, tracing starts before the first thread.

`_spanledger_autostart.py` loads this file, which can import nothing of spanledger's without starting it.
"""

import _thread
import builtins
import sys
import time
from contextlib import contextmanager
from importlib import _bootstrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_WAIT_FOR_START_S = 30  # Only a deadlock reaches this, on a lock of the app's that a waiting thread holds.
_WAIT_FOR_IMPORTS_S = 1  # An app that does all its work while it is being imported reaches this.
_POLL_S = 0.002

_module_locks: "Any" = getattr(_bootstrap, "_module_locks", None)  # weak references, by the module's name
IS_SUPPORTED = isinstance(_module_locks, dict)

_waiting_threads: "set[int]" = set()


def wait_for(start_lock: "Any") -> bool:
    """Wait until the thread that is starting tracing releases its lock, and return whether it did so in time."""
    _waiting_threads.add(_thread.get_ident())
    try:
        with lending_import_locks():
            if not start_lock.acquire(timeout=_WAIT_FOR_START_S):
                return False
            start_lock.release()
            return True
    finally:
        _waiting_threads.discard(_thread.get_ident())


@contextmanager
def lending_import_locks() -> "Iterator[None]":
    """Release this thread's locks on the modules whose code it is not running. Any thread may load those."""
    lent = []
    for name, lock in _held_locks():
        if lock.owner == _thread.get_ident() and not _is_running(name):
            while lock.owner == _thread.get_ident():  # Python 3.15 takes a package's lock again for each module in it.
                lock.release()
                lent.append(lock)
    try:
        yield
    finally:
        for lock in lent:
            lock.acquire()


def wait_for_other_imports() -> None:
    """Let other threads finish their imports, as a module that is half loaded cannot be patched."""
    deadline = time.monotonic() + _WAIT_FOR_IMPORTS_S
    while time.monotonic() < deadline:
        importers = {lock.owner for _, lock in _held_locks()}
        if importers <= {None, _thread.get_ident(), *_waiting_threads}:
            return
        time.sleep(_POLL_S)


@contextmanager
def holding_up_imports(is_held_up: "Callable[[str], bool]", wait: "Callable[[], None]") -> "Iterator[None]":
    """Call `wait` before each `import` statement for a module that `is_held_up`.

    No import hook hears of an import of a module that the starting thread has loaded already.
    """
    original = builtins.__import__

    def wait_first(name: str, *args: "Any", **kwargs: "Any") -> "Any":
        if is_held_up(name):
            wait()
        return original(name, *args, **kwargs)

    builtins.__import__ = wait_first
    try:
        yield
    finally:
        if builtins.__import__ is wait_first:
            builtins.__import__ = original


def _is_running(name: str) -> bool:
    """Return whether a module's code has begun to run, and has not ended."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return bool(getattr(spec, "_initializing", False))


def _held_locks() -> "list[tuple[str, Any]]":
    """Return the name and the lock of each module that is being imported, each package before its modules."""
    if not IS_SUPPORTED:
        return []
    locks = [(name, reference()) for name, reference in sorted(_module_locks.copy().items())]
    return [(name, lock) for name, lock in locks if lock is not None]
