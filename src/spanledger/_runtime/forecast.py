"""What a model call is expected to need of its budgets, and what its bill teaches about the next."""

from collections.abc import Sequence

from .._budgets.resolve import AppliedBudget
from .._core.budget import METERED, Amounts, Need
from .._core.facts import BATCH, OTHER, TEXT_OPERATIONS, Request
from .._core.ledger import Entry
from .._core.metering import Meter
from .operation import Operation
from .state import Runtime


class Forecast:
    """One call's. The prompt is measured only where the estimate could refuse the call."""

    _on_trial = False

    def __init__(self, request: Request, meter: Meter, runtime: Runtime, budgets: Sequence[AppliedBudget]) -> None:
        self._meter, self._runtime = meter, runtime
        self._stops = [each for each in budgets if each.budget.action == "stop" and each.limits_any(*METERED)]
        self._operation, self._model = request.operation, request.model  # A client below may name it otherwise.
        self._uncapped = bool(self._stops) and request.max_output is None and request.operation in TEXT_OPERATIONS
        self._payer = tuple(each.key for each in self._stops if each.budget.per != "trace")

    def need(self, calls: int) -> Need:
        if not self._stops:
            return Need(count := Amounts(model_calls=calls), count)
        usual = self._runtime.reply_lengths.usual(self._model, self._payer) if self._uncapped else 0
        return self._meter.need(calls, usual)

    def objector_to_price(self, call: Operation) -> AppliedBudget | None:
        """The stop limit on cost that refuses the call, as it could not count it. A batch names no model yet."""
        if self._runtime.settings.on_unpriced != "refuse" or self._operation == BATCH:
            return None
        objector = next((each for each in self._stops if each.enforced and each.budget.cost_usd is not None), None)
        if objector is None or (self._operation != OTHER and self._meter.has_price()):
            return None
        self._on_trial = self._runtime.price_trials.allows((self._operation, self._model), call)
        return None if self._on_trial else objector

    def learn(self, entry: Entry) -> None:
        if self._uncapped and entry.source == "provider":
            output = sum(charge.usage.output for charge in entry.charges)
            self._runtime.reply_lengths.learn(self._model, self._payer, output)
        # A stream that was cut short says nothing: the cost or the model may have been about to come.
        if self._on_trial and entry.charges and (entry.source != "estimated" or entry.outcome == "completed"):
            priced = all(charge.cost is not None for charge in entry.charges)
            self._runtime.price_trials.learn((self._operation, self._model), priced=priced)
