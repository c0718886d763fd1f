"""Prices a call's usage: by the cost that its response states, else the user's price, else genai-prices' list."""

import re
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from .._support import parsing
from . import price_list
from .facts import PICO, Endpoint, Usage
from .price_list import ANY_INPUT, NO_PREMIUM, ListedRates, Served


class _Unit(NamedTuple):
    """Something that is billed besides plain input and output tokens."""

    rate: str  # the name of the unit's rate
    part_of: str | None = None  # the rate of the count that includes this unit's tokens, or None for a separate fee
    needs_rate: bool = True  # false if a provider that names no rate for the unit bills nothing extra for it


# Each unit comes before the units that are a part of it.
_UNITS = {
    "cache_read_tokens": _Unit("cache_read_mtok", "input_mtok", needs_rate=False),
    "cache_audio_read_tokens": _Unit("cache_audio_read_mtok", "cache_read_mtok", needs_rate=False),
    "cache_image_read_tokens": _Unit("cache_image_read_mtok", "cache_read_mtok", needs_rate=False),
    "cache_write_tokens": _Unit("cache_write_mtok", "input_mtok", needs_rate=False),
    "cache_write_1h_tokens": _Unit("cache_write_1h_mtok", "cache_write_mtok"),
    "cache_write_12h_tokens": _Unit("cache_write_12h_mtok", "cache_write_mtok"),
    "output_reasoning_tokens": _Unit("output_reasoning_mtok", "output_mtok", needs_rate=False),
    "input_audio_tokens": _Unit("input_audio_mtok", "input_mtok"),
    "input_image_tokens": _Unit("input_image_mtok", "input_mtok", needs_rate=False),
    "input_video_tokens": _Unit("input_video_mtok", "input_mtok", needs_rate=False),
    "output_audio_tokens": _Unit("output_audio_mtok", "output_mtok"),
    "output_image_tokens": _Unit("output_image_mtok", "output_mtok"),
    "output_video_tokens": _Unit("output_video_mtok", "output_mtok"),
    "web_searches": _Unit("web_searches_kcount"),
    "storage_searches": _Unit("storage_searches_kcount"),
    "social_searches": _Unit("social_searches_kcount"),
    "code_executions": _Unit("code_executions_kcount"),
    "input_audio_seconds": _Unit("audio_hours"),
    "input_document_pages": _Unit("input_document_kpages"),
    "input_characters": _Unit("input_mchars", needs_rate=False),
    "requests": _Unit("requests_kcount", needs_rate=False),
}
RATE_NAMES = ("input_mtok", "output_mtok", *(unit.rate for unit in _UNITS.values()))
DISCOUNT = "discount"

# A rate that is missing falls back on the rate of the count that includes its tokens.
_FALLBACK_RATES = {unit.rate: unit.part_of for unit in _UNITS.values() if unit.part_of}

# The user's own price replaces all these rates of the list's, if only by falling back. It replaces any other rate only
# by naming it.
_TEXT_RATES = {
    "input_mtok",
    "output_mtok",
    "cache_read_mtok",
    "cache_write_mtok",
    "cache_write_1h_mtok",
    "output_reasoning_mtok",
}

# The last word of a rate's name says how many units the rate pays for. Audio is counted in seconds.
_UNITS_PER_RATE = {"mtok": 10**6, "mchars": 10**6, "kcount": 1000, "kpages": 1000, "hours": 3600}

_SPEECH_UNITS = frozenset(("output_audio_tokens", "generated_media"))
_DATE_SUFFIX = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
_MAX_NAMES = 1024
_SERVED_AS_USUAL = Served()

_ServedFields = tuple[str | None, str | None, str | None]
"""The fields of `Served` as a plain tuple, which is quicker to make."""

_Rates = dict[str, list[tuple[int, Fraction]]]
"""Rates by name, in the shape of `price_list.Steps`. They are fractions, which no decimal context can round."""


class Price(NamedTuple):
    """What some usage costs."""

    cost: int | None  # in picodollars, or None for a model with no known price
    exact: bool = True  # false if something that was billed has no rate, and `cost` is only what could be priced


UNPRICED = Price(None, exact=False)


class Prices:
    """Prices usage by the user's own prices and by the price list. It caches the rates of each model that it meets."""

    def __init__(self, own: Mapping[str, Mapping[str, Decimal]]) -> None:
        self._own = {model.lower(): rates for model, rates in own.items()}
        patterns = [name for name in self._own if "*" in name or "?" in name]
        self._patterns = sorted(patterns, key=_most_specific_first)
        self._cached_rate_card = lru_cache(maxsize=_MAX_NAMES)(self._find_rate_card)
        self._downloaded_list: object = None
        # This maps a host and a requested name, such as a deployment's, to the model that last replied.
        self._served_models: dict[tuple[str | None, str | None], str] = {}

    def use_list(self, snapshot: object) -> None:
        """Use a downloaded price list in place of the installed one."""
        self._downloaded_list = snapshot
        self._cached_rate_card.cache_clear()

    def price(
        self,
        usage: Usage,
        at: Endpoint,
        model: str | None,
        requested: str | None = None,
        served: _ServedFields = _SERVED_AS_USUAL,
    ) -> Price:
        """Return what `usage` costs at the endpoint `at`.

        `model` is the model that billed the usage, or None before the reply. `requested` is the name in the request.
        """
        if usage.stated_cost is not None:
            return Price(usage.stated_cost)

        # A deployment's name does not show its model, so we remember the model that its replies name.
        deployment = (at.host, requested)
        if model is None:
            model = self._served_models.get(deployment)
        elif usage.model is None and (len(self._served_models) < _MAX_NAMES or deployment in self._served_models):
            self._served_models[deployment] = model
            self._served_models[None, requested] = model  # A framework asks for a price without knowing the host.

        card = self._cached_rate_card(at, model or requested, requested, served, self._minute())
        if card is None:
            return UNPRICED
        return card.price(usage)

    def _minute(self) -> int:
        """Return the Unix minute whose rates apply. List prices change by date and, at some providers, by the hour."""
        return int(time.time()) // 60

    def _find_rate_card(
        self, endpoint: Endpoint, model: str | None, requested: str | None, served: _ServedFields, minute: int
    ) -> "_RateCard | None":
        if model is None:
            return None

        name = model.lower().removeprefix("models/")
        names = [name, _DATE_SUFFIX.sub("", name)]

        own = self._find_own_price([model.lower(), *names, (requested or "").lower()])
        discount = own.pop(DISCOUNT, Decimal(0))
        listed = price_list.find(
            endpoint, names, requested, Served(*served), at=minute * 60, snapshot=self._downloaded_list
        )
        if not own and listed is None:
            return None
        return _RateCard(listed, own or None, discount)

    def _find_own_price(self, names: Sequence[str]) -> dict[str, Decimal]:
        """Return a copy of the user's rates for a model, which may be empty. An exact name wins over a pattern."""
        for name in names:
            if name in self._own:
                return dict(self._own[name])

        for pattern in self._patterns:
            if any(name and parsing.matches(name, pattern) for name in names):
                return dict(self._own[pattern])
        return {}


class _RateCard:
    """One model's rates in whole picodollars, so that pricing an ordinary call takes a few multiplications."""

    def __init__(self, listed: ListedRates | None, own: Mapping[str, Decimal] | None, discount: Decimal) -> None:
        rates = _merge_rates(listed, own, discount)

        premium = NO_PREMIUM
        self._is_certain = own is not None
        if listed is not None and own is None:
            premium = listed.premium
            self._is_certain = listed.certain

        self._units_without_rate = _units_without_rate(rates, listed, has_own_price=own is not None)
        self._units_in_output_rate: frozenset[str] = frozenset()
        if listed is not None and listed.speaks:
            self._units_in_output_rate = _SPEECH_UNITS

        # A model that is billed by the second or by the page has no rate for tokens. One with no rate at all is free.
        self._rates_in_place_of_tokens: set[str] = set()
        if "input_mtok" not in rates and "output_mtok" not in rates:
            self._rates_in_place_of_tokens = set(rates)

        # Each tier is a threshold of input tokens and the rates that apply above it. The highest comes first.
        thresholds = {ANY_INPUT}
        for steps in rates.values():
            thresholds.update(threshold for threshold, _ in steps)
        self._tiers = [
            (threshold, _picodollar_rates(rates, threshold, premium)) for threshold in sorted(thresholds, reverse=True)
        ]

    def price(self, usage: Usage) -> Price:
        least_input = usage.input_range[0] if usage.input_range else usage.input
        for threshold, rates in self._tiers:  # noqa: B007
            if least_input > threshold:
                break

        cost = usage.input * rates["input_mtok"] + usage.output * rates["output_mtok"] + rates["requests_kcount"]
        exact = self._is_certain

        if usage.cache_read or usage.cache_write or usage.reasoning or usage.has_other_units:
            for name, count in _unit_counts(usage).items():
                unit = _UNITS.get(name)
                if unit is not None:
                    # Tokens that are a part of another count are already in the cost, at that count's rate.
                    already_priced = rates[unit.part_of] if unit.part_of else 0
                    cost += round(count * (rates[unit.rate] - already_priced))

                lacks_rate = unit is None or name in self._units_without_rate
                if lacks_rate and name not in self._units_in_output_rate:
                    exact = False

        if self._rates_in_place_of_tokens and not self._counts_what_is_billed(usage):
            exact = False

        if usage.input_range:
            most_input = usage.input_range[1]
            if any(least_input <= threshold < most_input for threshold, _ in self._tiers):
                exact = False  # Some of the batch's requests may have had the rates for a long context.

        return Price(max(cost, 0), exact)

    def _counts_what_is_billed(self, usage: Usage) -> bool:
        """Return whether `usage` counts a unit that the model has a rate for, given that it has none for tokens."""
        if "requests_kcount" in self._rates_in_place_of_tokens:
            return True
        counted_rates = [_UNITS[name].rate for name in _unit_counts(usage) if name in _UNITS]
        return not self._rates_in_place_of_tokens.isdisjoint(counted_rates)


def _most_specific_first(pattern: str) -> tuple[int, int]:
    """Return a sort key that puts first the pattern with the most fixed characters, and then the fewest stars."""
    stars = pattern.count("*")
    fixed_characters = len(pattern) - stars - pattern.count("?")
    return -fixed_characters, stars


def _unit_counts(usage: Usage) -> dict[str, float]:
    """Return the count of each unit that was billed besides plain input and output tokens."""
    text_counts: dict[str, float] = {
        "cache_read_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "cache_write_1h_tokens": usage.cache_write_1h,
        "output_reasoning_tokens": usage.reasoning,
    }
    counts = {unit: count for unit, count in text_counts.items() if count}
    return counts | usage.other_units()


def _merge_rates(listed: ListedRates | None, own: Mapping[str, Decimal] | None, discount: Decimal) -> _Rates:
    """Return the list's rates less the discount, with the user's own rates in place of those that they replace."""
    rates: _Rates = {}
    if listed is not None:
        share_paid = 1 - Fraction(discount)
        for name, steps in listed.rates.items():
            if own is None or name not in _TEXT_RATES:
                rates[name] = [(threshold, Fraction(dollars) * share_paid) for threshold, dollars in steps]

    if own is not None:
        for name, dollars in own.items():
            rates[name] = [(ANY_INPUT, Fraction(dollars))]
    return rates


def _units_without_rate(rates: _Rates, listed: ListedRates | None, *, has_own_price: bool) -> set[str]:
    """Return the units that make a cost inexact if they are billed, because their rate is unknown."""
    units = {name for name, unit in _UNITS.items() if unit.needs_rate and unit.rate not in rates}
    if has_own_price:
        # The user's price holds for every kind of token that has no rate of its own, which leaves only fees.
        return {name for name in units if _UNITS[name].part_of is None}

    provider = listed.provider if listed else None
    if provider == "google":
        units.discard("input_audio_tokens")  # Google names a rate for audio input only where it differs.
    elif provider in ("openai", "azure") and "input_image_mtok" in rates:
        units.discard("output_image_tokens")  # An image model with one output rate writes only images.
    return units


def _picodollar_rates(rates: _Rates, threshold: int, premium: Decimal) -> dict[str, int]:
    """Return the picodollars for one unit at each rate, for a call with more input tokens than `threshold`."""
    picodollars: dict[str, int] = {}
    for name in RATE_NAMES:
        if name in rates:
            dollars = next(dollars for start, dollars in reversed(rates[name]) if start <= threshold)
            _, _, quantity = name.rpartition("_")
            if quantity == "mtok":
                dollars *= Fraction(premium)
            picodollars[name] = int(dollars * PICO / _UNITS_PER_RATE[quantity])
        elif name in _FALLBACK_RATES:
            picodollars[name] = picodollars[_FALLBACK_RATES[name]]
        else:
            picodollars[name] = 0
    return picodollars
