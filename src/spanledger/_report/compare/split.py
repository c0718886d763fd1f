"""Splits a change in cost into more turns, more tokens for each turn, and the price of a token.

A cost is the turns, times the tokens for each turn, times the price. The three factors go from their old to their new
values in that order, and each part is what its step adds. So the parts add up to the change, to the picodollar.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._core.facts import Endpoint, Usage
from ..._core.prices import Prices
from ..reprice import endpoint_of
from ..span import Span
from ..spend import Spend

_SAMPLE_TOKENS = 1000  # Rates are taken for a prompt of this size, which is below any tier for long prompts.
_MAX_CACHED_MODELS = 1024


class Quantities(NamedTuple):
    """The quantities that a cost is made of, and the part of the cost that each has. Unpriced calls are left out.

    Input and output are kept apart, or longer prompts would seem to lower the price of a token.
    """

    # These are of the calls in turns.
    input_tokens: int = 0
    input_cost: int = 0
    output_tokens: int = 0
    output_cost: int = 0

    # These are of the calls outside any turn, each of which stands in for a turn.
    lone_calls: int = 0
    lone_input_tokens: int = 0
    lone_input_cost: int = 0
    lone_output_tokens: int = 0
    lone_output_cost: int = 0

    # These are of the charges and calls that have a cost and no tokens.
    fees: int = 0
    fee_cost: int = 0


class Tally(NamedTuple):
    """The spend of one group in one period, with the number of its turns and the quantities behind its cost."""

    spend: Spend = Spend()
    quantities: Quantities = Quantities()
    turns: int = 0


def add_tallies(tallies: Sequence[Tally], *, turns: int) -> Tally:
    """Add up one or more tallies. `turns` is the number of distinct turns in them."""
    if len(tallies) == 1:
        return Tally(tallies[0].spend, tallies[0].quantities, turns)

    spends, quantities, _ = zip(*tallies, strict=True)
    spend = Spend._make(map(sum, zip(*spends, strict=True)))
    return Tally(spend, Quantities._make(map(sum, zip(*quantities, strict=True))), turns)


class Parts(NamedTuple):
    """The three parts of a change in cost."""

    volume: int
    tokens: int
    price: int


class _Factors(NamedTuple):
    """One kind of cost in one period: how often it came up, the tokens that were billed, and what they cost."""

    times: int
    tokens: int
    cost: int


def split_change(before: Tally, after: Tally) -> Parts:
    """Split the change from one tally's cost to another's."""
    parts_by_kind = map(_split_kind, _factors(before), _factors(after))
    return Parts._make(map(sum, zip(*parts_by_kind, strict=True)))


def _factors(tally: Tally) -> list[_Factors]:
    known = tally.quantities
    return [
        _Factors(tally.turns, known.input_tokens, known.input_cost),
        _Factors(tally.turns, known.output_tokens, known.output_cost),
        _Factors(known.lone_calls, known.lone_input_tokens, known.lone_input_cost),
        _Factors(known.lone_calls, known.lone_output_tokens, known.lone_output_cost),
        _Factors(known.fees, known.fees, known.fee_cost),  # More fees are volume, and dearer fees are price.
    ]


def _split_kind(before: _Factors, after: _Factors) -> Parts:
    if not before.times:  # What is new has no old size or price to differ from.
        return Parts(volume=after.cost - before.cost, tokens=0, price=0)

    at_new_volume = before.cost * after.times // before.times
    at_new_tokens = after.cost
    if before.tokens:
        at_new_tokens = before.cost * after.tokens // before.tokens
    return Parts(
        volume=at_new_volume - before.cost,
        tokens=at_new_tokens - at_new_volume,
        price=after.cost - at_new_tokens,
    )


class _Rates(NamedTuple):
    """The prices of a model's four kinds of token. Only their ratios matter."""

    input: int
    cache_read: int
    cache_write: int
    output: int


_EQUAL_RATES = _Rates(1, 1, 1, 1)


class CallMeter:
    """A maker of the tally of one call. A span has one cost, which this divides between input and output.

    It divides in the ratio of the model's rates in `prices`, or by tokens if the model has none there.
    """

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._rates_by_model: dict[tuple[str | None, str | None], _Rates] = {}

    def tally(self, call: Span, model: str | None, spend: Spend) -> Tally:
        """Return the tally of a call's `spend` on one model. Its turn is not counted yet."""
        if not spend.priced_calls:
            return Tally(spend)

        input_tokens = spend.all_input
        output_tokens = spend.all_output
        if not (input_tokens or output_tokens):
            return Tally(spend, Quantities(fees=1, fee_cost=spend.cost))

        output_cost = self._output_cost(call, model, spend)
        input_cost = spend.cost - output_cost
        if call.turn is not None:
            return Tally(spend, Quantities(input_tokens, input_cost, output_tokens, output_cost))

        quantities = Quantities(
            lone_calls=1,
            lone_input_tokens=input_tokens,
            lone_input_cost=input_cost,
            lone_output_tokens=output_tokens,
            lone_output_cost=output_cost,
        )
        return Tally(spend, quantities)

    def _output_cost(self, call: Span, model: str | None, spend: Spend) -> int:
        rates = self._rates(call, model)
        uncached_tokens = max(spend.all_input - spend.cache_read_tokens - spend.cache_write_tokens, 0)
        output_weight = spend.all_output * rates.output
        whole_weight = (
            output_weight
            + uncached_tokens * rates.input
            + spend.cache_read_tokens * rates.cache_read
            + spend.cache_write_tokens * rates.cache_write
        )
        return spend.cost * output_weight // (whole_weight or 1)

    def _rates(self, call: Span, model: str | None) -> _Rates:
        key = (call.provider, model)
        if key not in self._rates_by_model:
            if len(self._rates_by_model) >= _MAX_CACHED_MODELS:
                self._rates_by_model.clear()
            self._rates_by_model[key] = self._look_up_rates(endpoint_of(call), model)
        return self._rates_by_model[key]

    def _look_up_rates(self, endpoint: Endpoint, model: str | None) -> _Rates:
        samples = (
            Usage(input=_SAMPLE_TOKENS),
            Usage(input=_SAMPLE_TOKENS, cache_read=_SAMPLE_TOKENS),
            Usage(input=_SAMPLE_TOKENS, cache_write=_SAMPLE_TOKENS),
            Usage(output=_SAMPLE_TOKENS),
        )
        rates = _Rates._make(self._prices.price(usage, endpoint, model).cost or 0 for usage in samples)
        return rates if rates.input and rates.output else _EQUAL_RATES
