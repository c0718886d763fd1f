"""Gives each hand-off to its owners, which are the open operations around it. Each collects it as it ends.

Work that is in no operation has only keys to hand on, and nothing to collect. Its owner is its web request or span.
"""

import time
from collections.abc import Sequence

from .._budgets import handing_off
from .._budgets.store import STORE_TIMEOUT_S
from .._support import LOCK
from .._support.event_loops import current_task
from .handoffs import Handoff, identity_of
from .operation import Operation, Position
from .position import AppSpan
from .tickets import HandoffKind
from .web_request import REQUEST_KEY, WebRequest

EVENT_LOOP_TIMEOUT_S = 1.0
"""How long the end of an operation may block an event loop while it collects."""
LAST_WRITE_S = 0.25
"""How long the end of a turn waits for a callee whose reply has overtaken its last write, as a stream's can."""
_POLL_S = 0.005


class Handoffs:
    """The hand-offs of one operation and of the work below it. An operation that has none has no such object."""

    def __init__(self, operation: Operation) -> None:
        self.own: dict[object, Handoff] = {}  # the operation's own, by their identity
        self._operation = operation
        self._all: list[Handoff] = []

    def add(self, handoff: Handoff) -> None:
        handoff.add_owner()
        self._all.append(handoff)
        if handoff.operation is self._operation:
            self.own[handoff.identity] = handoff

    def to_queues(self) -> list[Handoff]:
        """Return the hand-offs to job queues, oldest first."""
        return [handoff for handoff in self._all if handoff.kind.is_queued]

    def collect(self) -> None:
        """Add what the callees have spent so far to the totals. This waits for the store."""
        self._collect(list(self._all))

    def finish(self) -> None:
        """Collect for the last time, as the operation is about to end."""
        with LOCK:
            handoffs = self._all
            self._operation.handoffs = None

        try:
            running = self._collect(handoffs)
            deadline = time.monotonic() + LAST_WRITE_S
            is_last_chance = self._operation.turn_or_root is self._operation
            while running and is_last_chance and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                running = self._collect(running)
        finally:
            for handoff in handoffs:
                handoff.owner_ended()

    def _collect(self, handoffs: Sequence[Handoff]) -> list[Handoff]:
        """Collect these hand-offs, and return those that await a callee's last write."""
        operation = self._operation
        if operation.turn is operation:  # Its report shows the figures of its budgets.
            operation.runtime.store.refresh(handing_off.lines_of_turns(operation.budgets), lambda: None)

        answers = [handoff.start_collecting() for handoff in handoffs]
        for answer in answers:
            if answer is not None and not answer.wait(patience_s()):
                break  # The store answers in order, so the later answers have not come either.

        for handoff, answer in zip(handoffs, answers, strict=True):
            handoff.finish_collecting(answer)
        return [handoff for handoff in handoffs if handoff.awaits_a_last_write]


def handoff_at(position: Position, kind: HandoffKind) -> Handoff:
    """Return the hand-off of this kind that the work at `position` has already, or else begin one."""
    earlier = _earlier_handoff(position, identity_of(kind, position))
    if earlier is not None and earlier.failure != "outage":
        return earlier

    handoff = Handoff(kind, position)
    with LOCK:
        if position.parent is None:
            _give_to_request_or_span(handoff, position)
        else:
            _give_to_operations(handoff, position.parent)
    handoff.begin(position)
    return handoff


def _earlier_handoff(position: Position, identity: object) -> Handoff | None:
    if position.parent is not None:
        handoffs = position.parent.handoffs
        return handoffs.own.get(identity) if isinstance(handoffs, Handoffs) else None

    owner = _request_or_span_at(position)
    if owner is not None:
        for earlier in reversed(list(owner.on_end_callbacks)):
            if isinstance(earlier, Handoff) and earlier.identity == identity:
                return earlier
    return None


def _give_to_operations(handoff: Handoff, operation: Operation) -> None:
    """Make owners of an operation and of those above it, as far as they are open."""
    # A stand-in can last as long as its process, so it takes on no hand-off from the work below it.
    above = [node for node in operation.ancestors if isinstance(node, Operation) and node is not node.stand_in]
    for owner in (operation, *above):
        if owner.open:
            if owner.handoffs is None:
                owner.handoffs = Handoffs(owner)
            owner.handoffs.add(handoff)


def _give_to_request_or_span(handoff: Handoff, position: Position) -> None:
    owner = _request_or_span_at(position)
    if owner is not None:
        handoff.add_owner()
        owner.on_end_callbacks[handoff] = lambda ending: handoff.owner_ended()


def _request_or_span_at(position: Position) -> WebRequest | AppSpan | None:
    """Return the open web request, or else the app's outermost span, that owns work which is in no operation."""
    owner = position.context.get(REQUEST_KEY) or next(reversed(position.ancestors), None)
    if isinstance(owner, WebRequest | AppSpan) and owner.open:
        return owner
    return None


def patience_s() -> float:
    """Return for how long this thread may be blocked for an answer about a hand-off."""
    return EVENT_LOOP_TIMEOUT_S if current_task() else STORE_TIMEOUT_S
