"""Keeps the cost of a call from growing with the number of turns around it.

A call updates each of its ancestors. So a turn that has more than `MAX_ANCESTORS` keeps only the outermost, and one
node in place of all the others. That node collects their updates, and passes them on in bulk before they are read.
"""

from collections.abc import Sequence
from operator import attrgetter

from .._core.ledger import Ledger
from .._support import LOCK
from .keys import nearest_value
from .node import Node

MAX_ANCESTORS = 96
KEPT_ANCESTORS = 16

_unsent: "set[DistantAncestors]" = set()  # those that hold updates; each leaves when its turn ends, if not before


class DistantAncestors(Node):
    """The node that stands for the ancestors which a deeply nested turn does not keep.

    Attributes:
        depth: The turn's depth.
        totals: What has happened in the turn since the ancestors were last told.
    """

    totals: Ledger

    def __init__(self, nodes: Sequence[Node], depth: int) -> None:
        """`nodes` are nearest first. The last may itself stand for more distant ones."""
        self.depth = depth
        self.totals = Ledger()
        self._has_turn_ended = False

        self._key_nodes = nodes
        self._keys: dict[str, object] = {}
        self._inherits_keys = all(node.inherits_keys for node in nodes)
        self.own_keys = {name: self.key(name) for node in nodes for name in node.own_keys or ()}

        self._receivers: list[Node] = []
        for node in nodes:
            node.is_distant = True
            # A task that starts its successor and then ends makes an endless chain of turns that have ended.
            if isinstance(node, DistantAncestors) and node._has_turn_ended:
                self._receivers += [receiver for receiver in node._receivers if receiver.open]
            elif node.open:
                self._receivers.append(node)

    def key(self, name: str) -> object:
        """Return the nearest value of a key, as it was when the key was first looked for."""
        unknown = []
        node: Node = self
        while isinstance(node, DistantAncestors) and name not in node._keys:
            unknown.append(node)
            node = node._key_nodes[-1]

        for node in reversed(unknown):  # The outermost comes first, so that no look-up recurses.
            node._keys[name] = nearest_value(node._key_nodes, name)
        return self._keys[name]

    @property
    def inherits_keys(self) -> bool:
        return self._inherits_keys

    def changed(self) -> None:
        _unsent.add(self)
        if self._has_turn_ended:  # Nothing else would pass on the usage of a call that outlasts the turn.
            self.send()

    def turn_ended(self) -> None:
        """Pass on the updates so far, and from now on each as it comes."""
        with LOCK:
            self._has_turn_ended = True
            self.send()

    def send(self) -> None:
        """Pass on the updates so far. The caller holds `LOCK`."""
        if self not in _unsent:
            return
        _unsent.remove(self)
        updates = self.totals
        self.totals = Ledger()

        for node in self._receivers:
            if node.open:
                node.totals.merge(updates)
                node.exhausted |= self.exhausted
                node.unverified |= self.unverified
                node.changed()


def send_updates_from_below(depth: int) -> None:
    """Bring the totals of the operations at this depth up to date."""
    with LOCK:
        while True:  # One node's updates may go to another, which then has to send them on.
            below = [node for node in _unsent if node.depth > depth]
            if not below:
                return
            for node in sorted(below, key=attrgetter("depth"), reverse=True):
                node.send()
