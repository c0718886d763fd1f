"""The app's own costs, such as that of a paid tool."""

from decimal import Decimal

from .._core import metering
from .._core.budget import NOTHING, Amounts
from .._core.facts import PICO, Usage
from .._core.ledger import CHARGE, Charge, Entry
from .._core.outcome import Ending
from .._otel import names
from .._otel.attributes import Attributes
from .budgeted import BudgetedOperation
from .operation import Position


class _AppCharge(BudgetedOperation):
    """A cost that the app has already run up, so that no budget can refuse it."""

    kind = CHARGE
    counts_as = NOTHING
    is_labelled = True

    def __init__(self, name: str, picodollars: int | None, position: Position) -> None:
        super().__init__(f"charge {name}", position, {names.OPERATION: CHARGE, names.CHARGE_NAME: name})
        self._picodollars = picodollars
        self._entry = Entry(
            source="provider",
            charges=[Charge(f"{CHARGE} {name}", Usage(), picodollars)],
            counted=False,
            path=self.path,
            depth=self.depth,
            operation=CHARGE,
            tool=self.in_tool,
        )

    def _conclude(self, ending: Ending) -> Attributes:
        self.update_ancestors(lambda totals: totals.add(self._entry))
        self.publish(self._entry)
        self.runtime.metrics.call(self._entry, None, None, None)

        attrs: Attributes = {names.RUNNING_TOTALS: self.add_to_running_totals(self._entry)}
        if self._picodollars is None:
            attrs[names.UNPRICED] = True
        else:
            attrs[names.COST] = self._picodollars / PICO
        return attrs

    def _spent(self, reserved: Amounts) -> Amounts:
        return metering.spent(self._entry)


def charge(name: str, dollars: Decimal | None, position: Position) -> None:
    """Add a cost to the totals and budgets at `position`. `dollars` is None if the amount is unknown."""
    picodollars = None if dollars is None else metering.in_picodollars(dollars)
    operation = _AppCharge(name, picodollars, position)
    operation.runtime.note_tools_cost()
    try:
        operation.reserve(enforce=False)
    finally:
        operation.end()
