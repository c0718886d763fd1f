"""A node of the call tree: one of our operations, or one of the app's spans between them."""

from collections.abc import Callable, Iterable

from opentelemetry.trace import Span

from .._core.ledger import Totals
from .._core.outcome import Ending
from .._support import LOCK


class Node:
    """A span that keeps the totals of what happens below it."""

    span: Span
    totals: Totals
    ancestors: "tuple[Node, ...]"  # nearest first
    on_end_callbacks: dict[object, Callable[[Ending], None]]  # each ends something that cannot outlast this
    open = True
    exhausted = False
    unverified = False  # a fault of ours may have hidden how it ended

    def key(self, name: str) -> object:
        """Its own value for a budget's key, or `None`."""

    @property
    def inherits_keys(self) -> bool:
        return True

    def changed(self) -> None:
        """Called under the lock, after `totals` or `exhausted` changed."""

    def update_ancestors(self, update: Callable[[Totals], None]) -> None:
        with LOCK:
            for node in self.ancestors:
                if node.open:
                    update(node.totals)
                    node.changed()

    def mark_exhausted(self) -> None:
        with LOCK:
            for node in (self, *self.ancestors):
                if node.open and not node.exhausted:
                    node.exhausted = True
                    node.changed()


def note_fault(nodes: Iterable[Node], decides: bool) -> None:
    """After a fault of ours, the totals of these nodes are not exact. `decides` is as for `contained`."""
    with LOCK:
        for node in nodes:
            if node.open:
                node.unverified |= decides
                if not node.totals.faulted:
                    node.totals.faulted = True
                    node.changed()
