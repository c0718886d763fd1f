"""The handlers that keep locks, stores and open work sound across a fork, in their order."""

import os
from collections.abc import Callable

from .._budgets import waiting
from .._budgets.shared import forks as sqlite_forks
from .._grouping import inferred
from .._operations import background_calls, state
from .._support import LOCK, deferred, faults, run_contained


def on_fork(**handlers: Callable[[], object]) -> None:
    """Register handlers with `os.register_at_fork`, except on Windows, which has no forks.

    Call this after `register_handlers`, whose handlers then run last before a fork and first after it.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def register_handlers() -> None:
    """Register the handlers that every process needs. Before a fork they run from last to first, and then in order."""
    # The lock is held across a fork, so that a child never inherits it from a thread that the child does not have.
    on_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

    gate = sqlite_forks.GATE  # `close_all` acquires it.
    on_fork(before=sqlite_forks.close_all, after_in_parent=gate.release, after_in_child=gate.release)

    on_fork(before=state.share_budgets, after_in_child=_reset_in_child)


def _reset_in_child() -> None:
    """Forget the parent's open work, which the parent will end and export, and restart our services."""
    state.has_traced = False
    runtime = state.existing()
    if runtime is None:
        return

    resets: list[Callable[[], object]] = [
        faults.faults.clear,
        faults.dropped.clear,
        state.open_operations.clear,
        state.recent_calls.clear,
        inferred.after_fork,
        deferred.after_fork,
        background_calls.after_fork,
        waiting.after_fork,
        runtime.store.after_fork,
        runtime.metrics.after_fork,
        runtime.spans.rebind,
        runtime.update_prices,
    ]
    for reset in resets:
        run_contained("start afresh after a fork", reset)
