"""What a call costs: the figure that its response states, else the user's price, else genai-prices' list."""

import re
import time
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from .._support import parsing
from . import price_list
from .facts import PICO, Endpoint, Usage
from .price_list import Listing, Served


class _Unit(NamedTuple):
    """Something that is billed beside plain input and output."""

    rate: str
    part_of: str | None = None  # the rate that its tokens are first counted at; `None` for a fee
    needs_rate: bool = True  # false where a provider that names no rate bills it as the whole that it is a part of


# Each whole comes before its parts.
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
# An own price sets these, if only by falling back. The rest of the list's rates stay unless it names them.
_TEXT_RATES = {*RATE_NAMES[:2], "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok", "output_reasoning_mtok"}
# By the end of its name.
_UNITS_IN_A_RATE = {"mtok": 10**6, "mchars": 10**6, "kcount": 1000, "kpages": 1000, "hours": 3600}
_SPEECH = frozenset(("output_audio_tokens", "generated_media"))
_MAX_NAMES = 1024
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
DISCOUNT = "discount"

_Served = tuple[str | None, str | None, str | None]  # the fields of `Served`, as a plain tuple is quicker to make
_AS_USUAL = Served()
_Rates = dict[str, list[tuple[int, Fraction]]]  # by name, as `price_list.Steps`


class Price(NamedTuple):
    """What some usage costs."""

    cost: int | None  # picodollars, or `None` for a model with no known price
    exact: bool = True  # false when something that was billed has no rate, and `cost` is only what could be priced


UNPRICED = Price(None, exact=False)


def _counts(usage: Usage) -> dict[str, float]:
    """Of all that was billed beside plain input and output."""
    text: dict[str, float] = {
        "cache_read_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "cache_write_1h_tokens": usage.cache_write_1h,
        "output_reasoning_tokens": usage.reasoning,
    }
    return {unit: count for unit, count in text.items() if count} | usage.other_units()


class _Card:
    """A model's rates in picodollars, so that an ordinary call costs a few multiplications."""

    def __init__(self, listing: Listing | None, own: Mapping[str, Decimal] | None, discount: Decimal) -> None:
        share = 1 - Fraction(discount)
        listed = listing.rates.items() if listing else ()
        rates: _Rates = {name: [(start, Fraction(rate) * share) for start, rate in steps] for name, steps in listed}
        if own is not None:
            rates = {name: steps for name, steps in rates.items() if name not in _TEXT_RATES}
            rates |= {name: [(-1, Fraction(rate))] for name, rate in own.items()}
        premium = listing.premium if listing and own is None else Decimal(1)
        self._certain = own is not None or bool(listing and listing.certain)
        self._unrated = {name for name, unit in _UNITS.items() if unit.needs_rate and unit.rate not in rates}
        if own is not None:  # It holds for every kind of token that has no rate of its own.
            self._unrated = {name for name in self._unrated if _UNITS[name].part_of is None}
        elif listing and listing.provider == "google":  # Google names a rate for audio input only where it differs.
            self._unrated.discard("input_audio_tokens")
        elif "input_image_mtok" in rates and listing and listing.provider in ("openai", "azure"):
            self._unrated.discard("output_image_tokens")  # An image model with one output rate writes only images.
        self._in_the_output_rate = _SPEECH if listing and listing.speaks else frozenset()
        # A model that is billed by the second or the page has no rate for tokens. One with no rate at all is free.
        self._other_rates = set() if "input_mtok" in rates or "output_mtok" in rates else set(rates)
        starts = sorted({-1, *(start for steps in rates.values() for start, _ in steps)}, reverse=True)
        self._tiers = [(above, _compile(rates, above, premium)) for above in starts]

    def price(self, usage: Usage) -> Price:
        least = usage.input_range[0] if usage.input_range else usage.input
        for above, rates in self._tiers:  # noqa: B007
            if least > above:
                break
        cost = usage.input * rates["input_mtok"] + usage.output * rates["output_mtok"] + rates["requests_kcount"]
        exact = self._certain
        if usage.cache_read or usage.cache_write or usage.reasoning or usage.has_other_units:
            for name, count in _counts(usage).items():
                if unit := _UNITS.get(name):
                    cost += round(count * (rates[unit.rate] - (rates[unit.part_of] if unit.part_of else 0)))
                if (unit is None or name in self._unrated) and name not in self._in_the_output_rate:
                    exact = False
        if self._other_rates and self._other_rates.isdisjoint(_UNITS[n].rate for n in _counts(usage) if n in _UNITS):
            exact = exact and "requests_kcount" in self._other_rates
        if usage.input_range and any(least <= start < usage.input_range[1] for start, _ in self._tiers):
            exact = False  # Some of the batch may have had the rates for a long context.
        return Price(max(cost, 0), exact)


def _compile(rates: _Rates, above: int, premium: Decimal) -> dict[str, int]:
    """Picodollars for one of each unit. In fractions, which the app's decimal context cannot round."""
    wholes = {unit.rate: unit.part_of for unit in _UNITS.values()}
    compiled: dict[str, int] = {}
    for name in RATE_NAMES:
        if name in rates:
            dollars = next(rate for start, rate in reversed(rates[name]) if start <= above)
            dollars *= Fraction(premium) if name.endswith("_mtok") else 1
            compiled[name] = int(dollars * PICO / _UNITS_IN_A_RATE[name.rpartition("_")[2]])
        else:
            compiled[name] = compiled.get(wholes.get(name) or "", 0)
    return compiled


class Prices:
    """The user's own prices and the list's, with the rates of each model that has been met."""

    def __init__(self, own: Mapping[str, Mapping[str, Decimal]]) -> None:
        self._own = {model.lower(): rates for model, rates in own.items()}
        # The pattern with the most fixed characters is the most exact.
        patterns = (name for name in self._own if "*" in name or "?" in name)
        self._patterns = sorted(
            patterns, key=lambda name: (name.count("*") + name.count("?") - len(name), name.count("*"))
        )
        self._card = lru_cache(maxsize=_MAX_NAMES)(self._find_card)
        self._fresh_list: object = None  # in place of the installed one
        self._served: dict[tuple[str | None, str | None], str] = {}

    def use_list(self, snapshot: object) -> None:
        self._fresh_list = snapshot
        self._card.cache_clear()

    def price(
        self, usage: Usage, at: Endpoint, model: str | None, requested: str | None = None, served: _Served = _AS_USUAL
    ) -> Price:
        if usage.stated_cost is not None:
            return Price(usage.stated_cost)
        deployment = at.host, requested
        if model is None:
            model = self._served.get(deployment)  # A deployment's name says nothing until its first reply.
        elif usage.model is None and (len(self._served) < _MAX_NAMES or deployment in self._served):
            self._served[deployment] = self._served[None, requested] = model  # A framework asks with no host.
        card = self._card(at, model or requested, requested, served, self._minute())
        return UNPRICED if card is None else card.price(usage)

    def _minute(self) -> int:
        """List prices change by date and, at some providers, by time of day."""
        return int(time.time()) // 60

    def _find_card(
        self, endpoint: Endpoint, model: str | None, requested: str | None, served: _Served, minute: int
    ) -> _Card | None:
        if model is None:
            return None
        name = model.lower().removeprefix("models/")
        names = [name, _SNAPSHOT.sub("", name)]
        keys = model.lower(), *names, (requested or "").lower()
        by_pattern = (found for found in self._patterns if any(parsing.matches(key, found) for key in keys if key))
        entry = next(chain(filter(self._own.__contains__, keys), by_pattern), None)
        own = dict(self._own[entry]) if entry is not None else {}
        discount = own.pop(DISCOUNT, Decimal(0))
        listing = price_list.find(endpoint, names, requested, Served(*served), minute * 60, self._fresh_list)
        return _Card(listing, own or None, discount) if own or listing else None
