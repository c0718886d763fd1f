"""What a model call is expected to need of its budgets, and what its bill teaches about the next call."""

import shlex
from collections.abc import Sequence

from .._budgets import markers
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._core import metering, price_list
from .._core.budget import METERED_DIMENSIONS, Amounts, Need
from .._core.facts import BATCH, ESTIMATED_OPERATIONS, OTHER, Request
from .._core.history import UNCOUNTABLE, PriceFinding
from .._core.ledger import Entry
from .._core.metering import Meter
from .state import Runtime

_NEVER_SHOW_A_PRICE = (OTHER, BATCH)  # the operations whose reply names no model and states no cost


class Forecast:
    """Estimates one model call's tokens and cost before it is sent.

    The prompt is measured only where the estimate could refuse the call. If the model has no known price, one call
    may go first as a trial, because its reply may name a priced model or state its cost.
    """

    blind_limit: AppliedBudget | None = None  # a stop limit on cost that cannot count the call, as `need` last found
    trial: Reservation | None = None  # held while this call is the trial of its model
    least_guess = 0  # the fewest tokens to expect of a reply with no small cap, however short the latest were
    _lacks_rates = False

    def __init__(self, request: Request, meter: Meter, runtime: Runtime, budgets: Sequence[AppliedBudget]) -> None:
        self._request = request
        self._meter = meter
        self._runtime = runtime
        self._stop_budgets = [
            each for each in budgets if each.budget.action == "stop" and each.limits_any(*METERED_DIMENSIONS)
        ]
        self._payer = tuple(each.key for each in self._stop_budgets if each.budget.per != "trace")

        # These two are copied, because a client that joins a framework's call may rename them in the request.
        self._model = request.model
        self._host = request.endpoint.host

    def need(self, calls: int) -> Need:
        """Return the room to ask for, by all that is known now. `calls` is what to add to `model_calls`."""
        if not self._stop_budgets:
            count = Amounts(model_calls=calls)
            return Need(count, count)

        need, has_rates = self._meter.need(calls, self._usual_output)
        self._lacks_rates = not has_rates
        self.blind_limit = None
        if has_rates and self._request.operation in ESTIMATED_OPERATIONS:
            return need

        finding = self._runtime.price_trials.find(self._subject)
        if finding and finding.is_priced and not has_rates:
            return Need(finding.priced(need.expected), finding.priced(need.least))

        is_uncountable = finding is UNCOUNTABLE and self._meter.route_cost is None
        if is_uncountable or not has_rates:
            self.blind_limit = self._longest_limit_on_cost()
        return need

    @property
    def basis(self) -> str:
        """The words by which a refusal says what the call's least need was judged by."""
        if self._request.operation not in ESTIMATED_OPERATIONS:
            return "its request"
        if self._meter.is_repeated:
            return "its prompt and the turn's earlier replies to it"
        if metering.capped_output(self._request):
            return "its prompt and its output cap"
        return "its prompt"

    def needs_trial(self) -> bool:
        """Return whether the call's reply could show what it costs, and no earlier reply has."""
        if self._request.operation in _NEVER_SHOW_A_PRICE:
            return False
        return self._runtime.price_trials.find(self._subject) is None

    def trial_name(self) -> str:
        """Return the trial's name in the store. Another price list may know the model, so it gets a new trial."""
        return f"{self._subject} {price_list.version()}"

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
        """Remember, for this process, what a trial has shown of the model's price."""
        self._runtime.price_trials.learn(self._subject, finding)

    def learn(self, entry: Entry | None) -> None:
        """Learn from the call's bill, and end its trial. `entry` is None if a fault has kept us from reading it."""
        if entry is None or not entry.charges or not self._stop_budgets:
            self.end_trial()
            return

        if entry.source == "provider" and metering.has_open_reply(self._request):
            output = sum(charge.usage.output for charge in entry.charges)
            self._runtime.reply_lengths.learn(self._model, self._payer, output // self._request.choices)

        if self._lacks_rates or entry.source == "unmetered":
            finding = _finding_in(entry)
            if finding and self._request.operation not in _NEVER_SHOW_A_PRICE:
                self.learn_price(finding)
            self.end_trial(finding, billed=True)

    def end_trial(self, finding: PriceFinding | None = None, *, billed: bool = False) -> None:
        """Give up the trial if this call holds it, and tell the store what it has shown."""
        trial = self.trial
        if trial:
            markers.end_trial(trial, finding, billed=billed)
            self.trial = None

    @property
    def _subject(self) -> str:
        """The operation, host and model, which are what one trial speaks for."""
        return f"{self._request.operation} {self._host} {self._model}"

    def _usual_output(self, model: str | None) -> int | None:
        usual = self._runtime.reply_lengths.usual(model, self._payer)
        if usual is None:
            return None
        return max(usual, self.least_guess)

    def _longest_limit_on_cost(self) -> AppliedBudget | None:
        """Return the enforced limit on cost that lasts longest, as its store is to keep what a trial shows."""
        if self._runtime.settings.on_unpriced != "refuse":
            return None
        limits = [each for each in self._stop_budgets if each.enforced and each.budget.cost_usd is not None]
        return min(limits, key=_longest_lasting_first, default=None)


def _longest_lasting_first(applied: AppliedBudget) -> tuple[bool, bool]:
    """Return a sort key that puts budgets with a window first, and budgets per turn last."""
    return applied.budget.window is None, applied.budget.per == "turn"


def _finding_in(entry: Entry) -> PriceFinding | None:
    """Return what a call's bill shows of its model's price, or None if it shows nothing."""
    if all(charge.cost is not None for charge in entry.charges):
        spent = metering.spent(entry)
        return PriceFinding(spent.cost_usd, max(1, spent.tokens))
    if entry.source == "provider" or entry.outcome == "completed":
        return UNCOUNTABLE
    return None  # The reply was cut short, and its cost or its model may have been about to come.
