"""What a model call is expected to need of its budgets, and what its bill teaches about the next."""

import shlex
from collections.abc import Sequence

from .._budgets import markers
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._core import metering, price_list
from .._core.budget import METERED, Amounts, Need
from .._core.facts import BATCH, ESTIMATED_OPERATIONS, OTHER, Request
from .._core.history import UNCOUNTABLE, PriceFinding
from .._core.ledger import Entry
from .._core.metering import Meter
from .state import Runtime


class Forecast:
    """Estimates one model call's tokens and cost before it is sent.

    The prompt is measured only where the estimate could refuse the call.
    """

    limit_on_cost: AppliedBudget | None = None  # a stop limit that could not count the call, as `need` last found
    trial: Reservation | None = None  # held while this is the one call that may show its model's price
    least_guess = 0  # the fewest tokens to expect of a reply with no small cap, however short the latest were
    _lacks_rates = False

    def __init__(self, request: Request, meter: Meter, runtime: Runtime, budgets: Sequence[AppliedBudget]) -> None:
        self._request = request
        self._meter = meter
        self._runtime = runtime
        self._stops = [each for each in budgets if each.budget.action == "stop" and each.limits_any(*METERED)]
        self._payer = tuple(each.key for each in self._stops if each.budget.per != "trace")
        self._model = request.model  # A client below a framework may name these otherwise.
        self._host = request.endpoint.host

    def need(self, calls: int) -> Need:
        """Return the room to ask for, by all that is known now."""
        if not self._stops:
            count = Amounts(model_calls=calls)
            return Need(count, count)
        need, has_rates = self._meter.need(calls, self._usual_output)
        self._lacks_rates = not has_rates
        self.limit_on_cost = None
        if has_rates and self._request.operation in ESTIMATED_OPERATIONS:
            return need
        finding = self._runtime.price_trials.find(self._name)
        if finding and finding.is_priced and not has_rates:
            return Need(finding.priced(need.expected), finding.priced(need.least))
        if not has_rates or (finding is UNCOUNTABLE and self._meter.route_cost is None):
            self.limit_on_cost = self._first_limit_on_cost()
        return need

    @property
    def basis(self) -> str:
        """What the least that the call needs was judged by."""
        if self._request.operation not in ESTIMATED_OPERATIONS:
            return "its request"
        if self._meter.is_repeated:
            return "its prompt and the turn's earlier replies to it"
        return "its prompt and its output cap" if metering.sure_output(self._request) else "its prompt"

    def needs_trial(self) -> bool:
        """Return whether the call's reply could show what it costs, and no earlier one has."""
        shows_its_model = self._request.operation not in (OTHER, BATCH)
        return shows_its_model and self._runtime.price_trials.find(self._name) is None

    def trial_name(self) -> str:
        """Return what the store knows the trial by. Another price list may know the model, so it gets a new trial."""
        return f"{self._name} {price_list.version()}"

    def how_to_price(self) -> str:
        """Return the sentences of a refusal that say what has no price, and which setting gives it one."""
        request = self._request
        model = self._meter.unpriced_model()
        if model is not None:
            what = f"Model {model!r} has no price. Give it in dollars for a million tokens in and out"
            setting = f"{model}=2.5/10"
        elif request.operation in ESTIMATED_OPERATIONS:
            what = "The request names no model. Give every such model's price, for a million tokens in and out"
            setting = "*=2.5/10"
        else:
            what = f"The cost of a request to {request.route} cannot be read. Give it in dollars for one request"
            setting = f"{request.route}=0.05"
        setting = shlex.quote(setting) if setting.isprintable() else "NAME=PRICE"
        return f"{what}, or as 0 if it is free: --price {setting}, or SPANLEDGER_PRICES={setting}"

    def learn_price(self, finding: PriceFinding) -> None:
        self._runtime.price_trials.learn(self._name, finding)

    def learn(self, entry: Entry | None) -> None:
        """Take in what the call was billed. `entry` is `None` if a fault has kept us from reading that."""
        if entry is None or not entry.charges or not self._stops:
            self.end_trial()
            return
        if entry.source == "provider" and metering.has_open_reply(self._request):
            output = sum(charge.usage.output for charge in entry.charges)
            self._runtime.reply_lengths.learn(self._model, self._payer, output // self._request.choices)
        if self._lacks_rates or entry.source == "unmetered":
            finding = _finding_in(entry)
            if finding and self._request.operation not in (OTHER, BATCH):
                self.learn_price(finding)
            self.end_trial(finding, billed=True)

    def end_trial(self, finding: PriceFinding | None = None, *, billed: bool = False) -> None:
        trial = self.trial
        if trial:
            markers.end_trial(trial, finding, billed=billed)
            self.trial = None

    @property
    def _name(self) -> str:
        return f"{self._request.operation} {self._host} {self._model}"

    def _usual_output(self, model: str | None) -> int | None:
        usual = self._runtime.reply_lengths.usual(model, self._payer)
        return None if usual is None else max(usual, self.least_guess)

    def _first_limit_on_cost(self) -> AppliedBudget | None:
        """Return one that outlasts the turn if there is one, as its store is then to keep what a trial shows."""
        if self._runtime.settings.on_unpriced != "refuse":
            return None
        limits = [each for each in self._stops if each.enforced and each.budget.cost_usd is not None]
        return min(limits, key=lambda each: (each.budget.window is None, each.budget.per == "turn"), default=None)


def _finding_in(entry: Entry) -> PriceFinding | None:
    if all(charge.cost is not None for charge in entry.charges):
        spent = metering.spent(entry)
        return PriceFinding(spent.cost_usd, max(1, spent.tokens))
    # A reply that was cut short says nothing: its cost or its model may have been about to come.
    return UNCOUNTABLE if entry.source == "provider" or entry.outcome == "completed" else None
