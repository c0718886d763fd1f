"""Lets an adapter report traffic to a model host that it cannot read, and learn which hosts serve models."""

from typing import Any

from .._core.ledger import Entry
from .._grouping import inferred
from .._grouping.caller import caller_at
from .._operations import state, unseen
from .._operations.listeners import LISTENERS, Listener
from .._operations.model_call import ModelCall
from .._operations.operation import Position
from .._operations.position import AppSpan
from .._operations.visits import work_position
from .._otel import third_party_spans
from .._otel.internals import enabled
from .._support import deferred

_MAX_CALLED_ADDRESSES = 256

called_addresses: set[tuple[str, int | None]] = set()
"""The host and port of each server that has answered a traced call with its usage. It is emptied when it is full."""


def report_unseen(host: str, *, is_turned_off: bool = False) -> None:
    """Report that the caller is sending something to a model host, unless a call around it counts that already.

    `is_turned_off` says that the sender is a library whose instrumentor the user has turned off.
    """
    if not (is_watching() and enabled()):
        return
    if deferred.collecting():  # A finaliser only closes a connection, and must not start a span.
        return

    position = work_position()
    if _is_in_a_counted_call(position):
        return

    if inferred.open_loops:  # The tools of a hand-written loop run outside the context of its turn.
        position = inferred.position_beside_loop(position, caller_at(position)) or position
    unseen.record_unseen(host, position, quietly=is_turned_off)


def is_traced(library: str | None) -> bool:
    """Return whether the instrumentor of this library is on."""
    return library in state.traced_libraries


def is_watching() -> bool:
    """Return whether `start_watching` is in force."""
    return _LEARNER in LISTENERS


def start_watching() -> None:
    """Take reports, and keep `called_addresses`, from now on."""
    if not is_watching():
        LISTENERS.append(_LEARNER)


def stop_watching() -> None:
    """Undo `start_watching`, and forget all hosts."""
    if is_watching():
        LISTENERS.remove(_LEARNER)
    called_addresses.clear()
    unseen.forget_hosts()


def _is_in_a_counted_call(position: Position) -> bool:
    """Return whether the caller is in a framework's model call or another instrumentor's, and in no work below it."""
    for node in position.ancestors:
        if not isinstance(node, AppSpan):
            return isinstance(node, ModelCall) and node.open
        if third_party_spans.will_be_a_call(getattr(node.span, "attributes", None) or {}):
            return True
    return False


class _Learner(Listener):
    """Adds the address of each model call to `called_addresses`."""

    def on_entry(self, operation: Any, entry: Entry) -> None:
        if entry.source != "provider" or not isinstance(operation, ModelCall):
            return

        endpoint = operation.request.endpoint
        if endpoint.host:
            if len(called_addresses) >= _MAX_CALLED_ADDRESSES:
                called_addresses.clear()
            called_addresses.add((endpoint.host, endpoint.port))


_LEARNER = _Learner()
