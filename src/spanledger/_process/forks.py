"""The handlers that keep locks, stores and open work sound across a fork, in their order."""

import os
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry.context import create_key, get_value

from .._budgets import turn_counters, waiting
from .._budgets.shared import forks as sqlite_forks
from .._core.ledger import Entry
from .._grouping import inferred
from .._operations import background_calls, state, visits
from .._operations.listeners import LISTENERS, Listener
from .._recorder.handoffs import OTHER_PROGRAM, Ticket, hand_off
from .._support import LOCK, deferred, faults, run_contained

FORK_HAS_A_TICKET = create_key("spanledger.fork_has_a_ticket")
"""A context key that is true where a fork's child is given its ticket in another way."""

_forking = threading.local()  # Holds the `SentWork` of a thread that is forking.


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
    on_fork(before=_hand_off_to_the_child, after_in_child=_watch_for_calls)


def _hand_off_to_the_child() -> None:
    _forking.sent = None if get_value(FORK_HAS_A_TICKET) else hand_off(OTHER_PROGRAM)


def _watch_for_calls() -> None:
    if _forking.sent is not None:
        LISTENERS.append(_ForkListener(_forking.sent.ticket))


class _ForkListener(Listener):
    """Tells the parent of a bare `os.fork()` that its child has called a model, in the child's copy of the turn."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket: Ticket | None = ticket

    def on_entry(self, operation: Any, entry: Entry) -> None:
        if self._ticket is not None and operation.stand_in is None:
            self._ticket.note_not_joined()
            self._ticket = None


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
        state.open_spans.clear,
        state.recent_calls.clear,
        inferred.after_fork,
        deferred.after_fork,
        background_calls.after_fork,
        waiting.after_fork,
        turn_counters.after_fork,
        visits.after_fork,
        runtime.store.after_fork,
        runtime.metrics.after_fork,
        runtime.spans.after_fork,
        runtime.update_prices,
    ]
    for reset in resets:
        run_contained("start afresh after a fork", reset)
