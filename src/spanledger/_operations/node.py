"""A node of the call tree: one of our operations, or one of the app's spans between them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opentelemetry.trace import Span

from .._core.ledger import Totals
from .._core.outcome import Ending
from .._support import LOCK


class Node:
    """A span that keeps the totals of everything below it."""

    span: Span
    totals: Totals
    ancestors: "tuple[Node, ...]"  # nearest first
    on_end_callbacks: dict[object, Callable[[Ending], None]]  # each ends something that must not outlast this node
    own_keys: Mapping[str, Any] | None = None  # the budget keys that the app has given it
    open = True
    is_distant = False  # whether some work below it updates it only through a `DistantAncestors`
    exhausted = False  # whether a budget ran out in this node or below it
    unverified = False  # whether a fault of ours may have hidden how the node ended

    def key(self, name: str) -> object:
        """Return this node's own value for a budget key, or None."""

    @property
    def inherits_keys(self) -> bool:
        """Whether a budget key that this node lacks may be taken from its ancestors."""
        return True

    def changed(self) -> None:
        """React to a change of `totals` or `exhausted`. The caller holds `LOCK`."""

    def update_ancestors(self, update: Callable[[Totals], None]) -> None:
        """Apply `update` to the totals of each ancestor that is still open."""
        with LOCK:
            for node in self.ancestors:
                if node.open:
                    update(node.totals)
                    node.changed()

    def mark_exhausted(self) -> None:
        """Record on this node and its open ancestors that a budget has run out."""
        with LOCK:
            for node in (self, *self.ancestors):
                if node.open and not node.exhausted:
                    node.exhausted = True
                    node.changed()


def note_fault(nodes: Iterable[Node], decides: bool) -> None:
    """Mark the totals of these nodes as not exact, after a fault of ours.

    `decides` says that the fault may also have hidden how the work ended, so that it cannot count as completed.
    """
    with LOCK:
        for node in nodes:
            if not node.open:
                continue
            if decides:
                node.unverified = True
            if not node.totals.faulted:
                node.totals.faulted = True
                node.changed()
