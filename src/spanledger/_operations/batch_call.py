"""Model calls that send a batch, or that collect its usage."""

from dataclasses import replace

from .._budgets import batches, claims
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._core.budget import NOTHING, Amounts, Need
from .._core.ledger import Entry
from .._support import contained
from .model_call import ModelCall


class BatchCall(ModelCall):
    """A model call for a provider's batch, whose usage can come hours later and to any process.

    So the budgets are charged an estimate when the batch is sent, and the usage replaces that when it comes.
    """

    _drawn: Amounts | None = None  # the estimate that this call has charged to its budgets

    def runs_in_background(self, response_id: str) -> None:
        """Record that the provider has queued the batch, and charge its estimate."""
        super().runs_in_background(response_id)
        reservation = self.reservation
        if reservation and any(reservation.need.expected.metered()):
            self._drawn = reservation.estimate_to_charge()
            batches.record_draws(response_id, reservation, self._drawn, self.runtime.store)
            self._draw(self._drawn)

    def _settle(self) -> None:
        if self._entry and (self.claim or self._drawn):
            with contained("settle a budget"):
                self._reopen_draws(self._entry)
        super()._settle()

    def _reopen_draws(self, entry: Entry) -> None:
        """Make a new reservation on the budgets that hold the estimate, so that settling it puts the usage there."""
        store = self.runtime.store
        has_usage = entry.source == "provider"
        if entry.response_id is None or not (has_usage or self.reply.error):
            return
        is_claimed = self.claim or has_usage
        if not is_claimed and not claims.claim(store, entry.response_id, claims.USAGE).due:
            return  # The batch failed, and another poll has already given its estimate back.

        self.reservation = None
        as_drawn = batches.as_drawn(entry.response_id, self.selected_budgets(), store)
        budgets = [self._with_own_draw(applied) for applied in as_drawn]
        self.ask(Reservation(budgets, store, Need(NOTHING, NOTHING)), enforce=False)

    def _with_own_draw(self, applied: AppliedBudget) -> AppliedBudget:
        """Add this call's estimate to a budget per turn, of whose draws no store keeps a record."""
        if self._drawn and applied.own_counter:
            return replace(applied, prepaid=self._drawn.metered(), refunds=True)
        return applied
