"""The gateway's side of a model call that its client counts already. `gateway_calls.py` has the client's side."""

from collections.abc import Callable, Sequence

from .._budgets import handing_off
from .._budgets.resolve import AppliedBudget
from .._core.facts import BATCH, Request
from .._core.handoffs import CallTerms
from .._core.ledger import Entry, Totals
from .._core.outcome import Ending
from .._otel import names
from .._support import LOCK
from .gateway_calls import are_alike
from .model_call import ModelCall
from .operation import Position
from .stand_in import StandIn


class RelayedCall(ModelCall):
    """The model call that a gateway makes in place of its client's. That is the first one which may be billed.

    It is in the gateway's own turns and budgets. The client's call stands for it in the caller's totals, in the budgets
    that both have, and in the metrics.
    """

    stand_in: StandIn

    def __init__(self, request: Request, position: Position, clients_call: CallTerms) -> None:
        super().__init__(request, position)
        self._held = clients_call.held
        self.writer.set({names.RELAYED: True})

    def selected_budgets(self) -> Sequence[AppliedBudget]:
        return handing_off.without_held(super().selected_budgets(), self._held)

    def split_off(self, following: Request) -> ModelCall:
        self._held = {}  # The earlier part keeps the reservation, and the client holds room for only one.
        return super().split_off(following)

    def update_ancestors(self, update: Callable[[Totals], None]) -> None:
        def update_unless_sent_back(totals: Totals) -> None:
            if totals is not self.stand_in.totals:
                update(totals)

        super().update_ancestors(update_unless_sent_back)

    def _charged_once(self, entry: Entry) -> Entry:
        return entry  # The client's call claims the usage.

    def _announce(self, entry: Entry, ending: Ending, at: int) -> None:
        """Tell neither the listeners nor the metrics."""

    def _ended(self, ending: Ending) -> None:
        self.stand_in.relay_ended(self._entry)
        super()._ended(ending)


def clients_call_at(position: Position) -> CallTerms | None:
    """Return the terms of the client's model call, if the work at `position` is a gateway's for one."""
    parent = position.parent
    if parent is None or parent.stand_in is None:
        return None
    clients_call: CallTerms | None = parent.stand_in.callers_call
    return clients_call


def claim_relay(request: Request, position: Position, clients_call: CallTerms) -> bool:
    """Return whether a call that begins here is to relay the client's. If so, no other can until it has ended."""
    if request.operation == BATCH or not are_alike(request.operation, clients_call.operation):
        return False

    assert position.parent is not None
    stand_in: StandIn = position.parent.stand_in
    with LOCK:
        if stand_in.has_relay:
            return False
        stand_in.relay_began()
    return True
