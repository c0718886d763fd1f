"""What a model call is expected to cost before it is sent, and what it did cost."""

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
from .ledger import Charge, Entry
from .prices import UNPRICED, Price, Prices
from .providers import VERTEX

LARGE_CAP = 4096
"""A cap on the output that is above this says little of the reply. It is also what to expect with no history."""

_PRICING, _ESTIMATING = contained("price a call"), contained("estimate usage")
_AUDIO_TOKENS_IN_A_SECOND = 10

UsualOutput = Callable[[str | None], int | None]
"""Gives what a model has lately written in a reply with no small cap, or `None` if there has been none."""


def sure_output(request: Request) -> int:
    """Return the output that is reserved in full: that of a small cap, for every choice. 0 for any other request."""
    cap = request.max_output
    return cap * request.choices if cap is not None and cap <= LARGE_CAP else 0


def has_open_reply(request: Request) -> bool:
    """Return whether the length of the reply can only be guessed."""
    return request.operation not in (EMBEDDINGS, BATCH, OTHER) and not sure_output(request)


def route_cost(request: Request, costs: Mapping[str, Decimal]) -> int | None:
    """Return the user's price for one request to this route. A name matches the route's end, and the longest wins."""
    route = request.route
    if route is None or request.operation in ESTIMATED_OPERATIONS:
        return None
    name = max((name for name in costs if parsing.matches(route, f"*{name}")), key=len, default=None)
    return None if name is None else in_picodollars(costs[name])


def in_picodollars(dollars: Decimal) -> int:
    numerator, denominator = dollars.as_integer_ratio()  # The app's decimal context must not round it.
    return numerator * PICO // denominator


class Meter:
    """Turns one request, and later its reply, into amounts and charges."""

    route_cost: int | None = None  # stands in for a cost that nothing else gives
    is_repeated = False  # whether `need` went by the turn's earlier replies to the same prompt
    _plans: Sequence[Plan] | None = None

    def __init__(self, request: Request, prices: Prices, estimator: Estimator | None) -> None:
        self._request, self._prices, self._estimator = request, prices, estimator
        self._sizes: prompts.Measure | None = None  # Measuring walks the history, so it waits until it is needed.

    def for_request(self, request: Request, *, measured: bool = True) -> "Meter":
        """`measured` says that its prompt is the same as this one's."""
        meter = Meter(request, self._prices, self._estimator)
        meter._sizes = self._sizes if measured else None
        return meter

    def need(self, calls: int, usual_output: UsualOutput) -> tuple[Need, bool]:
        """Return the room that the call needs, and whether it has a price. Nothing billed is expected to be 0."""
        request = self._request
        if request.operation in (BATCH, OTHER):
            return self._need_of_plans(calls, usual_output)
        given = self._input_tokens()
        cached = self._memory.cached_tokens(request, self._sizes) if self._sizes else 0
        if has_open_reply(request):
            cap = request.max_output or math.inf
            shortest = self._memory.least_output(request, self._sizes) if self._sizes else 0
            self.is_repeated = shortest > 0
            guess = max(usual_output(request.model) or LARGE_CAP, shortest)
            least = self._expect(Usage(given, int(min(shortest, cap)) * request.choices or 1, cached))
            expected = self._expect(Usage(given, int(min(guess, cap)) * request.choices, cached))
        else:
            least = expected = self._expect(Usage(given, sure_output(request), cached))
        return Need(_amounts([expected], calls), _amounts([least], calls)), least.cost is not None

    def unpriced_model(self) -> str | None:
        """Return the model for which a price would let the call be counted. `None` if only its route's would."""
        request = self._request
        if request.operation in (BATCH, OTHER):
            return next((plan.usage.model for plan in self._planned() if self._expect(plan.usage).cost is None), None)
        return request.model if request.operation in ESTIMATED_OPERATIONS else None

    def reported(self, reply: Reply) -> list[Charge]:
        if self._sizes is not None and self._estimator is not None:
            with _ESTIMATING:
                self._estimator.learn(self._request, self._sizes, reply.usage[-1])
        charges = [self._charge(usage, reply) for usage in reply.usage]
        if reply.sources is not None:
            charges[-1] = self._charge(self._with_unsure_fees(reply.usage[-1], reply.sources), reply)
        return charges if reply.stated_cost is None else _as_stated(charges, reply.stated_cost)

    def estimated(self, reply: Reply) -> list[Charge]:
        """Estimate the counts that are missing, and keep those that the provider reported."""
        known, seen = reply.usage[-1] if reply.usage else Usage(), 0
        with _ESTIMATING:
            seen = estimate.output_tokens(reply)
        if self._request.max_output is not None:
            seen = min(seen, self._request.max_output * self._request.choices)
        output = max(known.output, seen)
        stated_cost = reply.stated_cost if reply.complete else None
        if reply.final_usage:  # One of its counts is a placeholder. A count that is not 0 is still the provider's.
            output = known.output or seen
            stated_cost = stated_cost or None  # A cost of 0 was worked out from the placeholder.
        usage = replace(known, input=known.input or self._input_tokens(), output=output)
        charges = [self._charge(usage, reply)]
        return charges if stated_cost is None else _as_stated(charges, stated_cost)

    def estimated_from_audio(self, reply: Reply) -> list[Charge]:
        """Price a transcription by the length of its audio: in seconds if its model has such a rate, else in tokens."""
        charge = self._charge(Usage(units={"input_audio_seconds": reply.audio_seconds}), reply)
        if not charge.exact:
            tokens = math.ceil(reply.audio_seconds * _AUDIO_TOKENS_IN_A_SECOND)
            charge = self._charge(Usage(input=tokens, input_audio=tokens), reply)
        return [charge]

    def unmetered(self, reply: Reply) -> list[Charge]:
        """Its tokens are not known. Its cost is what a gateway has stated, or else what its request shows."""
        cost = reply.stated_cost
        if cost is None and self._request.operation != BATCH:  # A batch's own usage is still to come.
            costs = [self._expect(plan.usage).cost for plan in self._planned()]
            cost = costs[0] if costs else self.route_cost
        return [Charge(reply.model or self._request.model or "unknown", Usage(), cost, exact=False)]

    @property
    def _memory(self) -> Estimator:
        return self._estimator or Estimator()

    def _with_unsure_fees(self, usage: Usage, sources: int) -> Usage:
        """Return the usage with a unit that has no rate, if the request shows that its searches have another fee."""
        usage = replace(usage)
        if self._request.search_unit and (usage.web_searches or sources):
            usage.add_unit(self._request.search_unit)
        elif self._request.endpoint.provider == VERTEX and not sources:  # Vertex may not bill these.
            usage.add_unit("searches_without_sources", usage.web_searches)
        return usage

    def _planned(self) -> Sequence[Plan]:
        if self._plans is None:
            self._plans = ()
            with _ESTIMATING:
                self._plans = self._request.plans() if self._request.plans else ()
        return self._plans

    def _need_of_plans(self, calls: int, usual_output: UsualOutput) -> tuple[Need, bool]:
        least = []
        expected = []
        for usage, open_replies in self._planned():
            guess = usual_output(usage.model) or LARGE_CAP
            least.append(self._expect(replace(usage, output=usage.output + open_replies)))
            expected.append(self._expect(replace(usage, output=usage.output + open_replies * guess)))
        if not least:
            least = expected = [Charge("", Usage(), self.route_cost, exact=self.route_cost is not None)]
        is_priced = all(charge.cost is not None for charge in least)
        need = Need(_amounts(expected, calls), _amounts(least, calls))
        if self._request.operation == OTHER:  # No tokens will be counted for it, but a limit that is spent refuses it.
            amounts = Amounts(need.least.cost_usd, tokens=1, input_tokens=1, model_calls=calls)
            need = Need(amounts, amounts)
        return need, is_priced

    def _expect(self, usage: Usage) -> Charge:
        return self._charge(usage, _expected_reply(self._request.tier))

    def _input_tokens(self) -> int:
        with _ESTIMATING:
            if self._sizes is None:
                self._sizes = prompts.measure(self._request.prompt)
            return self._memory.input_tokens(self._request, self._sizes)
        return 1

    def _charge(self, usage: Usage, reply: Reply) -> Charge:
        request, model, price = self._request, usage.model or reply.model, UNPRICED
        with _PRICING:
            requested = request.model if model == reply.model else None
            served = reply.tier, reply.speed, reply.region
            price = self._prices.price(usage, request.endpoint, model, requested, served)
        if price.cost is None and self.route_cost is not None:
            price = Price(self.route_cost, exact=False)
        return Charge(model or request.model or "unknown", usage, *price)


@lru_cache(maxsize=16)
def _expected_reply(tier: str | None) -> Reply:
    """Return the reply by which a call is priced before it is sent. Calls share it, so it must not be changed."""
    return Reply(tier=tier)


def _amounts(charges: Sequence[Charge], calls: int) -> Amounts:
    """Return what to reserve for these charges. A cost is rounded up, and one that is not fully known is never 0."""
    cost = given = written = 0
    for _, usage, picodollars, exact in charges:
        cost += max(-(-(picodollars or 0) * NANO // PICO), int(not exact))
        given += usage.input
        written += usage.output
    given = max(1, given)
    return Amounts(cost, given + written, given, written, calls)


def _as_stated(charges: list[Charge], cost: int) -> list[Charge]:
    """A cost that is stated for the whole call stands with the model that replied."""
    *others, last = (charge._replace(cost=0, exact=True) for charge in charges)
    return [*others, last._replace(cost=cost)]


def spent(entry: Entry) -> Amounts:
    cost = input_tokens = output_tokens = 0
    for charge in entry.charges:
        input_tokens += charge.usage.input
        output_tokens += charge.usage.output
        cost += charge.cost or 0
    nano = (cost * NANO + PICO // 2) // PICO
    return Amounts(nano, input_tokens + output_tokens, input_tokens, output_tokens, model_calls=int(entry.counted))


def warn_of_price(charge: Charge) -> None:
    problem = "has no price, so cost_usd limits do not count it. Give input_mtok and output_mtok"
    if charge.cost is not None:
        problem = "has no rate for some of what it billed, so cost_usd limits count only the rest. Give its rates"
    message = "model %r %s under [prices.%r] in the file that SPANLEDGER_CONFIG names."
    warn_once(("unpriced", charge.model), message, charge.model, problem, charge.model)
