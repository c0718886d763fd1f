"""What a call costs: the gateway's own figure, else the user's price, else genai-prices' list."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from .facts import PICO, Endpoint, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

# In the order of `_Rates`. A rate that is not given falls back to the one it is a part of.
RATE_NAMES = {
    "input_mtok": None,
    "output_mtok": None,
    "cache_read_mtok": "input_mtok",
    "cache_write_mtok": "input_mtok",
    "cache_write_1h_mtok": "cache_write_mtok",
    "output_reasoning_mtok": "output_mtok",
}
_PROVIDER_IDS = {"azure.ai.openai": "azure", "mistral_ai": "mistral", "x_ai": "x-ai"}
_MAX_NAMES = 1024
_SELF_HOSTED = {"ollama", "llamacpp"}
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")


class _Rates(NamedTuple):
    """Picodollars for each token, once the input is longer than `above`."""

    above: int
    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    reasoning: int


class _Card:
    """A model's price, compiled so that an ordinary call costs a few multiplications."""

    def __init__(self, price: ModelPrice) -> None:
        self._price = price
        self._per_request = price.requests_kcount is not None
        starts = {tier.start for name in RATE_NAMES for tier in getattr(getattr(price, name), "tiers", ())}
        self._tiers = [self._rates(above) for above in sorted({-1, *starts}, reverse=True)]

    def _rates(self, above: int) -> _Rates:
        rates: dict[str | None, int] = {None: 0}
        for name, whole in RATE_NAMES.items():
            rate = getattr(self._price, name)
            if hasattr(rate, "tiers"):
                rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= above), rate.base)
            rates[name] = rates[whole] if rate is None else _pico(rate) // 10**6
        return _Rates(above, *(rates[name] for name in RATE_NAMES))

    def cost(self, usage: Usage) -> int:
        if self._per_request or usage.input_audio or usage.output_audio or usage.web_searches:
            return self._cost_by_library(usage)
        for rates in self._tiers:
            if usage.input > rates.above:
                break
        cost = usage.input * rates.input + usage.output * rates.output
        if usage.cache_read or usage.cache_write or usage.reasoning:
            cost += (
                usage.cache_read * (rates.cache_read - rates.input)
                + usage.cache_write * (rates.cache_write - rates.input)
                + usage.cache_write_1h * (rates.cache_write_1h - rates.cache_write)
                + usage.reasoning * (rates.reasoning - rates.output)
            )
        return cost

    def _cost_by_library(self, usage: Usage) -> int:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=usage.input,
            output_tokens=usage.output,
            cache_read_tokens=usage.cache_read,
            cache_write_tokens=usage.cache_write,
            cache_write_1h_tokens=usage.cache_write_1h,
            output_reasoning_tokens=usage.reasoning,
            input_audio_tokens=usage.input_audio,
            cache_audio_read_tokens=0,
            output_audio_tokens=usage.output_audio,
            web_searches=usage.web_searches,
        )
        return _pico(self._price.calc_price(counts)["total_price"])


class Prices:
    def __init__(self, own: Mapping[str, Mapping[str, Decimal]]) -> None:
        self._own = {model.lower(): rates for model, rates in own.items()}
        self._card = lru_cache(maxsize=_MAX_NAMES)(self._find_card)
        self._served: dict[str | None, str] = {}

    def cost(
        self,
        usage: Usage,
        endpoint: Endpoint,
        model: str | None,
        requested: str | None = None,
        tier: str | None = None,
        speed: str | None = None,
    ) -> int | None:
        """Picodollars, or `None` for a model with no known price."""
        if usage.stated_cost is not None:
            return usage.stated_cost
        if model is None:
            model = self._served.get(requested)  # A deployment's name says nothing until its first reply.
        elif usage.model is None and (len(self._served) < _MAX_NAMES or requested in self._served):
            self._served[requested] = model
        # List prices change by date and, at some providers, by time of day.
        card = self._card(endpoint, model or requested, requested, tier, speed, int(time.time()) // 60)
        return None if card is None else card.cost(usage)

    def _find_card(
        self,
        endpoint: Endpoint,
        model: str | None,
        requested: str | None,
        tier: str | None,
        speed: str | None,
        minute: int,
    ) -> _Card | None:
        from genai_prices.types import ModelPrice

        if model is None:
            return None
        names = [model.lower(), _SNAPSHOT.sub("", model.lower())]
        for name in (*names, (requested or "").lower()):
            if name in self._own:
                return _Card(ModelPrice(**self._own[name]))
        listed = next(_listed(endpoint, names), None)
        if listed is None:
            return None
        served = {key: value for key, value in (("service_tier", tier), ("speed", speed)) if value}
        if tier == "batch":
            served["processing"] = "batch"
        return _Card(listed.get_prices(datetime.fromtimestamp(minute * 60, UTC), served))


def _listed(endpoint: Endpoint, names: list[str]) -> Iterator[ModelInfo]:
    """Prices at the provider that the URL names, then the client's, then the one that the model's name suggests."""
    # The snapshot's own look-ups are left aside: they remember every name that they are asked for.
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

    if endpoint.provider in _SELF_HOSTED:
        return
    providers = get_snapshot().providers
    candidates: list[Provider | None] = [
        *(p for p in providers if endpoint.url and re.match(p.api_pattern, endpoint.url)),
        find_provider_by_id(providers, _PROVIDER_IDS.get(endpoint.provider, endpoint.provider)),
        *(p for p in providers if p.model_match and p.model_match.is_match(names[0])),
    ]
    for provider in filter(None, candidates):
        for name in names:
            if found := provider.find_model(name, all_providers=providers):
                yield found


def _pico(dollars: Decimal) -> int:
    """Exact, whatever decimal context the app has set."""
    numerator, denominator = dollars.as_integer_ratio()
    return numerator * PICO // denominator
