"""Defines `Spend`, the counters that every report is made of, and adds them up."""

from collections.abc import Iterable
from typing import NamedTuple

from .._core.facts import PICO

_PARTS_BETWEEN_SUMS = 16


class Spend(NamedTuple):
    """The cost, tokens and counts of one call, or the sum of those for many calls."""

    cost: int = 0  # of the priced calls only, in whole picodollars, so that the order of additions cannot change a sum
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0  # a part of `input_tokens`
    cache_write_tokens: int = 0  # a part of `input_tokens`
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0
    model_calls: int = 0
    embedding_calls: int = 0
    cache_hits: int = 0
    refused_calls: int = 0
    priced_calls: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0
    uncertain_calls: int = 0
    unknown_usage_calls: int = 0
    unmetered_calls: int = 0
    app_charges: int = 0

    @property
    def cost_usd(self) -> float | None:
        """The cost in dollars, or None if some calls lack a price and no call has one."""
        if (self.unpriced_calls or self.unmetered_calls) and not self.priced_calls:
            return None
        return self.cost / PICO

    @property
    def exact(self) -> bool:
        """Whether every call has a price and its provider's own usage, and none may have been billed twice."""
        return not (
            self.unpriced_calls
            or self.estimated_calls
            or self.uncertain_calls
            or self.unknown_usage_calls
            or self.unmetered_calls
        )

    @property
    def all_input(self) -> int:
        """The input tokens, reported and estimated."""
        return self.input_tokens + self.estimated_input_tokens

    @property
    def all_output(self) -> int:
        """The output tokens, reported and estimated."""
        return self.output_tokens + self.estimated_output_tokens

    @property
    def tokens(self) -> int:
        """The input and output tokens, reported and estimated."""
        return self.input_tokens + self.output_tokens + self.estimated_input_tokens + self.estimated_output_tokens


NO_SPEND = Spend()

EXPORTED_COUNTS = tuple(name for name in Spend._fields if name not in ("cost", "priced_calls"))
EXPORTED_FIGURES = ("cost_usd", *EXPORTED_COUNTS, "exact")
"""The attributes of a `Spend` that the JSON and CSV reports give, in order."""

ModelSpend = tuple[str | None, Spend]
"""A model's name, and what a call spent on that model. It is a plain tuple, as one is made for every call."""
Charges = tuple[ModelSpend, ...]
"""All that one call spent. It has more than one item only if the call billed several models."""


def add_up(spends: Iterable[Spend]) -> Spend:
    parts = [spend for spend in spends if spend is not NO_SPEND]
    if len(parts) > 1:
        columns = zip(*parts, strict=True)
        return Spend._make(map(sum, columns))
    return parts[0] if parts else NO_SPEND


class SpendSum:
    """A running total of spend. It adds in batches, which is several times as fast as adding one by one."""

    __slots__ = ("_parts",)

    def __init__(self) -> None:
        self._parts: list[Spend] = []

    def add(self, spend: Spend) -> None:
        self._parts.append(spend)
        if len(self._parts) > _PARTS_BETWEEN_SUMS:
            self._parts = [self.value]

    @property
    def value(self) -> Spend:
        return add_up(self._parts)


def as_amount(value: object) -> float | None:
    """Return `value` if it can be a count or a price. Return None for anything else, including NaN and booleans."""
    if (type(value) is int or type(value) is float) and 0 <= value < 2**63:
        return value
    return None
