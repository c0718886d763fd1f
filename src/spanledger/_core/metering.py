"""Works out what a model call is expected to cost before it is sent, and what it cost once it has ended."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache

from .._support import contained, parsing, warn_once
from . import estimate, prompts
from .budget import NANO, Amounts, Need
from .estimate import Estimator
from .facts import BATCH, EMBEDDINGS, ESTIMATED_OPERATIONS, OTHER, PICO, Plan, Reply, Request, Usage
from .history import PromptCounts
from .ledger import Charge, Entry, Sums
from .prices import UNPRICED, Price, Prices
from .providers import VERTEX

LARGE_CAP = 4096
"""A cap on output tokens above this says little about the reply. It is also the output to expect with no history."""

_AUDIO_TOKENS_PER_SECOND = 10

_PRICING = contained("price a call")
_ESTIMATING = contained("estimate usage")

UsualOutput = Callable[[str | None], int | None]
"""Returns the output tokens of a model's recent replies that had no small cap, or None if there were none."""


def capped_output(request: Request) -> int:
    """Return the output tokens that are reserved in full: a small cap times the choices, or 0 with no small cap."""
    cap = request.max_output
    if cap is None or cap > LARGE_CAP:
        return 0
    return cap * request.choices


def has_open_reply(request: Request) -> bool:
    """Return whether the length of the reply can only be guessed."""
    return request.operation not in (EMBEDDINGS, BATCH, OTHER) and not capped_output(request)


def route_cost(request: Request, costs: Mapping[str, Decimal]) -> int | None:
    """Return the user's price in picodollars for one request to this route, or None.

    A name in `costs` matches the end of the route, and the longest name that matches wins.
    """
    route = request.route
    if route is None or request.operation in ESTIMATED_OPERATIONS:
        return None

    matching = [name for name in costs if parsing.matches(route, f"*{name}")]
    if not matching:
        return None
    return in_picodollars(costs[max(matching, key=len)])


def in_picodollars(dollars: Decimal) -> int:
    numerator, denominator = dollars.as_integer_ratio()  # Decimal arithmetic would round by the app's context.
    return numerator * PICO // denominator


class Meter:
    """Estimates one model call's tokens and cost before it is sent, and turns its reply into charges."""

    route_cost: int | None = None  # the user's price for the route, which applies if nothing else gives a cost
    is_repeated = False  # whether `need` relied on the turn's earlier replies to the same prompt
    _plans: Sequence[Plan] | None = None

    def __init__(
        self, request: Request, prices: Prices, estimator: Estimator | None, counts: PromptCounts | None = None
    ) -> None:
        self._request = request
        self._prices = prices
        self._estimator = estimator
        self._counts = counts
        # Measuring the prompt walks the whole history, so it is put off until an estimate needs it.
        self._prompt_size: prompts.PromptSize | None = None

    def for_request(self, request: Request, *, measured: bool = True) -> "Meter":
        """Return a meter for another request. If `measured`, its prompt is the same, and is not measured again."""
        meter = Meter(request, self._prices, self._estimator, self._counts)
        if measured:
            meter._prompt_size = self._prompt_size
        return meter

    def need(self, calls: int, usual_output: UsualOutput) -> tuple[Need, bool]:
        """Return the room that the call needs in its budgets, and whether the call has a price.

        `calls` is what the call adds to `model_calls`. No amount that will be billed is expected to be 0.
        """
        request = self._request
        if request.operation in (BATCH, OTHER):
            return self._need_of_plans(calls, usual_output)

        input_tokens = self._estimate_input_tokens()
        cached_tokens = 0
        if self._prompt_size:
            cached_tokens = self._estimator_or_blank.cached_tokens(request, self._prompt_size)

        if has_open_reply(request):
            shortest = 0
            if self._prompt_size:
                shortest = self._estimator_or_blank.least_output(request, self._prompt_size)
            self.is_repeated = shortest > 0

            cap = request.max_output or math.inf
            guess = max(usual_output(request.model) or LARGE_CAP, shortest)
            least_output = int(min(shortest, cap)) * request.choices or 1
            expected_output = int(min(guess, cap)) * request.choices
            least = self._expected_charge(Usage(input_tokens, least_output, cached_tokens))
            expected = self._expected_charge(Usage(input_tokens, expected_output, cached_tokens))
        else:
            expected = self._expected_charge(Usage(input_tokens, capped_output(request), cached_tokens))
            least = expected

        need = Need(_amounts_to_reserve([expected], calls), _amounts_to_reserve([least], calls))
        return need, least.cost is not None

    def unpriced_model(self) -> str | None:
        """Return the model that needs a price for the call to be counted, or None if only a route's price would do."""
        request = self._request
        if request.operation in ESTIMATED_OPERATIONS:
            return request.model

        if request.operation in (BATCH, OTHER):
            for plan in self._get_plans():
                if self._expected_charge(plan.usage).cost is None:
                    return plan.usage.model
        return None

    def reported(self, reply: Reply) -> list[Charge]:
        """Return the charges of a call whose usage the provider reported, and teach later estimates that usage."""
        if self._prompt_size is not None:
            with _ESTIMATING:
                if self._estimator is not None:
                    self._estimator.learn(self._request, self._prompt_size, reply.usage[-1])
                if self._counts is not None:
                    self._counts.learn(self._request, self._prompt_size, reply.usage[-1])

        charges = [self._charge(usage, reply) for usage in reply.usage]
        if reply.sources is not None:
            usage = self._with_unknown_search_fees(reply.usage[-1], reply.sources)
            charges[-1] = self._charge(usage, reply)

        if reply.stated_cost is not None:
            return _with_stated_cost(charges, reply.stated_cost)
        return charges

    def estimated(self, reply: Reply) -> list[Charge]:
        """Return the charges of a call whose usage is incomplete. Only the counts that are missing are estimated."""
        reported = reply.usage[-1] if reply.usage else Usage()

        seen_output = 0
        with _ESTIMATING:
            seen_output = estimate.output_tokens(reply)
        if self._request.max_output is not None:
            seen_output = min(seen_output, self._request.max_output * self._request.choices)

        output_tokens = max(reported.output, seen_output)
        stated_cost = reply.stated_cost if reply.complete else None
        if reply.final_usage:
            # One of the final counts is a placeholder 0. A count that is not 0 is still the provider's.
            output_tokens = reported.output or seen_output
            if stated_cost == 0:  # That cost was worked out from the placeholder.
                stated_cost = None

        input_tokens = reported.input or self._estimate_input_tokens()
        usage = replace(reported, input=input_tokens, output=output_tokens)
        charges = [self._charge(usage, reply)]
        if stated_cost is not None:
            return _with_stated_cost(charges, stated_cost)
        return charges

    def estimated_from_audio(self, reply: Reply) -> list[Charge]:
        """Price a transcription by the length of its audio: in seconds if its model has such a rate, else in tokens."""
        charge = self._charge(Usage(units={"input_audio_seconds": reply.audio_seconds}), reply)
        if not charge.exact:
            tokens = math.ceil(reply.audio_seconds * _AUDIO_TOKENS_PER_SECOND)
            charge = self._charge(Usage(input=tokens, input_audio=tokens), reply)
        return [charge]

    def unmetered(self, reply: Reply) -> list[Charge]:
        """Return the charge of a call whose tokens are unknown.

        The cost is the one that a gateway stated, or else the one that follows from the request.
        """
        cost = reply.stated_cost
        if cost is None and self._request.operation != BATCH:  # A batch's own usage is still to come.
            planned_costs = [self._expected_charge(plan.usage).cost for plan in self._get_plans()]
            cost = planned_costs[0] if planned_costs else self.route_cost

        model = reply.model or self._request.model or "unknown"
        return [Charge(model, Usage(), cost, exact=False)]

    @property
    def _estimator_or_blank(self) -> Estimator:
        """The turn's estimator, or a new one that knows no earlier call."""
        return self._estimator or Estimator()

    def _with_unknown_search_fees(self, usage: Usage, sources: int) -> Usage:
        """Return a copy of `usage`. If its searches may not cost the listed fee, the copy has a unit with no rate."""
        usage = replace(usage)
        if self._request.search_unit and (usage.web_searches or sources):
            usage.add_unit(self._request.search_unit)
        elif self._request.endpoint.provider == VERTEX and not sources:
            # Vertex may not bill searches that found no sources.
            usage.add_unit("searches_without_sources", usage.web_searches)
        return usage

    def _get_plans(self) -> Sequence[Plan]:
        """Return the request's plans, which are worked out only once."""
        if self._plans is None:
            self._plans = ()
            with _ESTIMATING:
                if self._request.plans:
                    self._plans = self._request.plans()
        return self._plans

    def _need_of_plans(self, calls: int, usual_output: UsualOutput) -> tuple[Need, bool]:
        """Do the work of `need` for a request that is not a single prompt, such as a batch or speech."""
        least = []
        expected = []
        for usage, open_replies in self._get_plans():
            guess = usual_output(usage.model) or LARGE_CAP
            least.append(self._expected_charge(replace(usage, output=usage.output + open_replies)))
            expected.append(self._expected_charge(replace(usage, output=usage.output + open_replies * guess)))

        if not least:
            route_charge = Charge(model="", usage=Usage(), cost=self.route_cost, exact=self.route_cost is not None)
            least.append(route_charge)
            expected.append(route_charge)

        is_priced = all(charge.cost is not None for charge in least)
        need = Need(expected=_amounts_to_reserve(expected, calls), least=_amounts_to_reserve(least, calls))
        if self._request.operation == OTHER:
            # No tokens will be counted for this call. It asks for one, so that a spent token limit refuses it.
            amounts = Amounts(cost_usd=need.least.cost_usd, tokens=1, input_tokens=1, model_calls=calls)
            need = Need(expected=amounts, least=amounts)
        return need, is_priced

    def _expected_charge(self, usage: Usage) -> Charge:
        return self._charge(usage, _expected_reply(self._request.tier))

    def _estimate_input_tokens(self) -> int:
        with _ESTIMATING:
            if self._prompt_size is None:
                self._prompt_size = prompts.measure(self._request.prompt)
            counted_before = self._counts.find(self._request, self._prompt_size) if self._counts else None
            return self._estimator_or_blank.input_tokens(self._request, self._prompt_size, counted_before)
        return 1  # The estimate has failed with a fault.

    def _charge(self, usage: Usage, reply: Reply) -> Charge:
        """Price one model's usage, at the tier, speed and region that the reply names."""
        request = self._request
        model = usage.model or reply.model

        price = UNPRICED
        with _PRICING:
            # The request's model says nothing about the price of a second model that the reply bills.
            requested = request.model if model == reply.model else None
            served = (reply.tier, reply.speed, reply.region)
            price = self._prices.price(usage, request.endpoint, model, requested, served)
        if price.cost is None and self.route_cost is not None:
            price = Price(self.route_cost, exact=False)

        return Charge(model or request.model or "unknown", usage, price.cost, price.exact)


def spent(entry: Entry) -> Amounts:
    """Return what a finished call counts against its budgets. The cost is rounded to the nearest nanodollar."""
    picodollars = 0
    input_tokens = 0
    output_tokens = 0
    for charge in entry.charges:
        input_tokens += charge.usage.input
        output_tokens += charge.usage.output
        picodollars += charge.cost or 0

    tokens = input_tokens + output_tokens
    return Amounts(_nanodollars(picodollars), tokens, input_tokens, output_tokens, model_calls=int(entry.counted))


def spent_in(sums: Sums) -> Amounts:
    """Return what the work behind some totals counts against a budget. Estimated tokens count only in `tokens`."""
    input_tokens = sums.get("input", 0)
    output_tokens = sums.get("output", 0)
    return Amounts(
        cost_usd=_nanodollars(sums.get("cost", 0)),
        tokens=input_tokens + output_tokens + sums.get("estimated_tokens", 0),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        model_calls=sums.get("model_calls", 0),
        tool_calls=sums.get("tool_calls", 0),
        tool_rounds=sums.get("tool_rounds", 0),
    )


def _nanodollars(picodollars: int) -> int:
    return (picodollars * NANO + PICO // 2) // PICO


def warn_of_price(charge: Charge) -> None:
    """Warn, once for each model, that cost limits miss all or part of this charge."""
    if charge.cost is None:
        problem = "has no price, so cost_usd limits do not count it. Give input_mtok and output_mtok"
    else:
        problem = "has no rate for some of what it billed, so cost_usd limits count only the rest. Give its rates"
    message = "model %r %s under [prices.%r] in the file that SPANLEDGER_CONFIG names."
    warn_once(("unpriced", charge.model), message, charge.model, problem, charge.model)


@lru_cache(maxsize=16)
def _expected_reply(tier: str | None) -> Reply:
    """Return the reply by which a call is priced before it is sent. Calls share it, so it must not be changed."""
    return Reply(tier=tier)


def _amounts_to_reserve(charges: Sequence[Charge], calls: int) -> Amounts:
    """Return what to reserve for these charges. A cost that is not fully known is never reserved as 0."""
    cost = 0
    input_tokens = 0
    output_tokens = 0
    for _, usage, picodollars, exact in charges:
        nanodollars = -(-(picodollars or 0) * NANO // PICO)  # Negating twice makes the division round up.
        least = 0 if exact else 1
        cost += max(nanodollars, least)
        input_tokens += usage.input
        output_tokens += usage.output

    input_tokens = max(1, input_tokens)
    return Amounts(cost, input_tokens + output_tokens, input_tokens, output_tokens, calls)


def _with_stated_cost(charges: list[Charge], cost: int) -> list[Charge]:
    """Return the charges with the whole call's stated cost on the last, which is that of the model that replied."""
    *others, last = charges
    stated = [charge._replace(cost=0, exact=True) for charge in others]
    stated.append(last._replace(cost=cost, exact=True))
    return stated
