"""The app's own costs, such as a paid tool's."""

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
    """A cost that has already been run up, so no budget can refuse it."""

    kind, counts_as, is_labelled = CHARGE, NOTHING, True

    def __init__(self, name: str, cost: int | None, position: Position) -> None:
        super().__init__(f"charge {name}", position, {names.OPERATION: CHARGE, names.CHARGE_NAME: name})
        self._cost, charges = cost, [Charge(f"{CHARGE} {name}", Usage(), cost)]
        self._entry = Entry(
            "provider", charges, counted=False, path=self.path, depth=self.depth, operation=CHARGE, tool=self.in_tool
        )

    def _conclude(self, ending: Ending) -> Attributes:
        self.update_ancestors(lambda totals: totals.add(self._entry))
        self.publish(self._entry)
        self.runtime.metrics.call(self._entry, None, None, None)
        return {names.UNPRICED: True} if self._cost is None else {names.COST: self._cost / PICO}

    def _spent(self, reserved: Amounts) -> Amounts:
        return metering.spent(self._entry)


def charge(name: str, dollars: Decimal | None, position: Position) -> None:
    """`None` is a cost of which the amount is unknown."""
    operation = _AppCharge(name, None if dollars is None else metering.in_picodollars(dollars), position)
    operation.runtime.tools_cost = True
    try:
        operation.reserve(enforce=False)
    finally:
        operation.end()
