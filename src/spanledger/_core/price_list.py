"""Looks up a model's rates in genai-prices' list, for the provider, tier and region that served a call."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Context, Decimal
from functools import lru_cache
from importlib import metadata
from typing import Any, NamedTuple

from .._support import warn_once
from .._support.faults import faults, log
from .._support.interrupts import is_interrupt
from .facts import Endpoint
from .providers import AZURE, BEDROCK, VERTEX, provider_at

Steps = Sequence[tuple[int, Decimal]]
"""A rate that can depend on the input's length, as pairs of a threshold and dollars, in rising order.

A pair applies once the input has more tokens than its threshold. The first threshold is `ANY_INPUT`.
"""

ANY_INPUT = -1
STANDARD = (None, "default", "auto", "standard", "on_demand")  # the tiers and speeds that have the ordinary rates
ANY_REGION = (None, "global", "not_available")

# These providers have one name in OpenTelemetry's conventions and another in the list.
_LIST_IDS = {AZURE: "azure", "azure.ai.inference": "azure", "mistral_ai": "mistral", "x_ai": "x-ai"}
_SELF_HOSTED = ("ollama", "llamacpp")
# Many servers speak these protocols, so a client of that name does not show who sends the bill.
_PROTOCOLS = ("openai", "anthropic")
# Wherever these makers' models are served, the maker is paid. Any other model can run on anyone's machine.
_CLOSED_MAKERS = ("openai", "anthropic", "google", "x-ai", "meta", "cursor", "typesafe", "voyageai")
_OPEN_WEIGHTS = re.compile(r"gpt-oss|gemma|llama|deepseek|qwen|glm|kimi|distill|gguf")
_BEDROCK_ID = re.compile(r"arn:aws[\w-]*:bedrock:|(global|us|us-gov|eu|apac|jp|au|ca)\.\w+\.|(anthropic|amazon)\.")

# A premium is a factor on a model's token rates. The list has no prices for regions.
NO_PREMIUM = Decimal(1)
_REGIONAL_PREMIUM = Decimal("1.1")
_MISTRAL_PRIORITY_PREMIUM = Decimal("1.75")
_DECIMAL_CONTEXT = Context(prec=28)  # The app's own context may round.

# These models came out before their provider began to charge more for a regional endpoint.
_MODELS_WITHOUT_PREMIUM = re.compile(
    r"text-embedding|o[134]|(ft:)?gpt-([34]|5(\.[1-3])?($|-))"
    r"|gemini-[12]|claude-(3|(opus|sonnet)-4(-[01])?($|[-@]20))"
)
_GLOBAL_HOSTS = (
    "api.openai.com",
    "mtls.api.openai.com",
    "aiplatform.googleapis.com",
    "aiplatform.mtls.googleapis.com",
    "api.mistral.ai",
)

# The list has one price for Google's two services. After this time the Gemini API sends these models' requests to newer
# models, and the list follows the Gemini API. Vertex keeps the earlier rates.
_REROUTED_AFTER = {
    "gemini-2.5-pro": datetime(2026, 11, 30, tzinfo=UTC),
    "gemini-2.5-flash": datetime(2026, 11, 30, tzinfo=UTC),
}


class Served(NamedTuple):
    """The service tier, speed and region that a reply says it was served with."""

    tier: str | None = None
    speed: str | None = None
    region: str | None = None


class ListedRates(NamedTuple):
    """One model's rates at one provider, from the price list."""

    provider: str
    rates: dict[str, Steps]
    premium: Decimal  # multiplies the token rates
    certain: bool  # false if these are the nearest rates that the list has, and not known to be the ones billed
    speaks: bool = False  # whether all the model's output is audio, so that its plain output rate is for audio


class _ListedModel(NamedTuple):
    """A model's entry in the price list."""

    provider: str
    model: Any
    certain: bool  # false if the call's seller does not list the model, and this is the entry of the model's maker


def find(
    endpoint: Endpoint, names: Sequence[str], requested: str | None, served: Served, at: float, snapshot: object = None
) -> ListedRates | None:
    """Return a model's rates at the Unix time `at`, or None if the list lacks the model or cannot be read.

    `names` are the served model's names, in lower case. `snapshot` is a list to use in place of the installed one.
    """
    try:
        return _find(endpoint, names, requested or "", served, datetime.fromtimestamp(at, UTC), snapshot)
    except Exception as error:  # Any release of genai-prices may be installed.
        if is_interrupt(error):
            raise
        faults["read the price list"] += 1
        warn_once("price list", "%s", _unreadable_message(error))
        log.debug("spanledger: could not read the price list", exc_info=error)
        return None


@lru_cache(maxsize=1024)
def seller_by_path(url: str) -> str | None:
    """Return the list's name for whoever sends the bill, if only the URL's path shows that, or else None.

    Hugging Face's router, for example, has many sellers behind one host.
    """
    url_without_path = "/".join(url.split("/")[:3]) + "/"
    try:
        from genai_prices.data_snapshot import get_snapshot

        for provider in get_snapshot().providers:
            if re.match(provider.api_pattern, url) and not re.match(provider.api_pattern, url_without_path):
                return provider.id
    except Exception as error:  # `find` reports what is wrong with the list.
        if is_interrupt(error):
            raise
    return None


def describe() -> str:
    """Return the installed list's name and version, or a message that says why the list cannot be used."""
    try:
        rates = _find(Endpoint("openai"), ["gpt-4o"], requested="", served=Served(), at=datetime.now(UTC))
        if rates is None:
            raise LookupError("gpt-4o")
    except Exception as error:
        return _unreadable_message(error)
    return version()


@lru_cache(maxsize=1)
def version() -> str:
    """Return the installed list's name and version."""
    return f"genai-prices {metadata.version('genai-prices')}"


def _unreadable_message(error: Exception) -> str:
    return (
        f"cannot read the price list of the installed genai-prices ({type(error).__name__}). Calls without a stated "
        "cost or an own price are unpriced, and cost_usd limits do not count them. Upgrade spanledger, or install "
        "'genai-prices==0.4.*'."
    )


def _find(
    endpoint: Endpoint, names: Sequence[str], requested: str, served: Served, at: datetime, snapshot: object = None
) -> ListedRates | None:
    if _BEDROCK_ID.match(names[0]):
        # Only Bedrock has such model names, whichever gateway or framework is in between.
        endpoint = endpoint._replace(provider=BEDROCK)
    if endpoint.provider == BEDROCK and requested:
        # Only the request names the inference profile, which sets the price. A router's request names no model.
        names = [requested.lower(), *names]

    listed = _find_model(endpoint, names, snapshot)
    if listed is None:
        return None

    if "vertex" in endpoint.provider:  # Other tracers have names of their own for Vertex.
        at = min(at, _REROUTED_AFTER.get(listed.model.id, at))
    premium = _regional_premium(endpoint, listed.model.id, requested, served.region)
    rates = _read_rates(listed, served, at, premium or NO_PREMIUM)
    if premium is None or not listed.certain:
        return rates._replace(certain=False)
    return rates


def _find_model(endpoint: Endpoint, names: Sequence[str], snapshot: Any) -> _ListedModel | None:
    """Return the model's entry at whoever sends the bill, or else a closed model's entry at its maker, or None."""
    # We avoid the snapshot's own look-up methods, because they remember every name that they are asked for.
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

    if endpoint.provider in _SELF_HOSTED:
        return None

    providers = (snapshot or get_snapshot()).providers
    named_provider = find_provider_by_id(providers, _LIST_IDS.get(endpoint.provider, endpoint.provider))
    sellers = _sellers(providers, named_provider, endpoint)
    makers = _closed_makers(providers, named_provider, names[-1])

    for provider in sellers + makers:
        for name in names:
            model = provider.find_model(name, all_providers=providers)
            if model:
                return _ListedModel(provider.id, model, certain=not sellers or provider in sellers)
    return None


def _sellers(providers: Sequence[Any], named_provider: Any, endpoint: Endpoint) -> list[Any]:
    """Return the list's providers that may send the bill: first by the call's URL, then by its provider's name."""
    sellers = []
    if endpoint.url:
        sellers = [provider for provider in providers if re.match(provider.api_pattern, endpoint.url)]

    if named_provider and (endpoint.provider not in _PROTOCOLS or provider_at(endpoint.host) == endpoint.provider):
        sellers.append(named_provider)
    return sellers


def _closed_makers(providers: Sequence[Any], named_provider: Any, model: str) -> list[Any]:
    """Return the list's providers that may have made `model`, and are paid wherever it is served."""
    if _OPEN_WEIGHTS.search(model):
        return []

    makers = [named_provider] if named_provider else []
    for provider in providers:
        if provider.model_match and provider.model_match.is_match(model):
            makers.append(provider)
    return [maker for maker in makers if maker.id in _CLOSED_MAKERS]


def _read_rates(listed: _ListedModel, served: Served, at: datetime, premium: Decimal) -> ListedRates:
    """Return the model's rates for the tier and the speed that served it. `premium` is that of its region."""
    model = listed.model
    conditions = _price_conditions(served)
    price = model.get_prices(at, {"service_tier": served.tier or "", **conditions})

    rates = {}
    for name, rate in vars(price).items():
        if rate is not None and not name.startswith("_"):
            rates[name] = _to_steps(rate)

    unlisted = _unlisted_conditions(model, conditions)
    certain = not unlisted
    if listed.provider == "mistral":
        if unlisted == {"service_tier": "priority"}:
            certain = premium == NO_PREMIUM  # Mistral does not say how this premium combines with a region's.
            premium = _DECIMAL_CONTEXT.multiply(premium, _MISTRAL_PRIORITY_PREMIUM)
        if premium != NO_PREMIUM and not all(name.endswith("_mtok") for name in rates):
            certain = False  # We apply a premium to tokens alone, and Mistral may charge it on pages and audio too.

    return ListedRates(listed.provider, rates, premium, certain=certain, speaks="-tts" in model.id)


def _price_conditions(served: Served) -> dict[str, str | None]:
    """Return the tier and the speed in the list's terms, leaving out those that have the ordinary rates."""
    conditions: dict[str, str | None] = {}
    if served.tier == "batch":
        conditions["processing"] = served.tier
    elif served.tier not in STANDARD:
        conditions["service_tier"] = served.tier
    if served.speed not in STANDARD:
        conditions["speed"] = served.speed
    return conditions


def _unlisted_conditions(model: Any, conditions: dict[str, str | None]) -> dict[str, str | None]:
    """Return those of `conditions` that none of the model's price variants is for."""
    variants = [variant.when.items() for variant in model.price_variants or ()]
    unlisted = {}
    for name, value in conditions.items():
        if not any((name, value) in variant for variant in variants):
            unlisted[name] = value
    return unlisted


def _regional_premium(endpoint: Endpoint, model: str, requested: str, region: str | None) -> Decimal | None:
    """Return the factor on the token rates for keeping the work in one region, or None if the factor is unknown."""
    host = endpoint.host or ""
    if endpoint.provider == BEDROCK:
        if "application-inference-profile" in requested or "us-gov" in requested or "us-gov" in host:
            return None
        return NO_PREMIUM

    if region not in ANY_REGION:
        return _REGIONAL_PREMIUM if region == "us" else None
    if host in _GLOBAL_HOSTS:
        return NO_PREMIUM

    provider = provider_at(host)
    if provider == "openai":
        if host.removeprefix("mtls-").startswith("gov."):
            return None
        if _MODELS_WITHOUT_PREMIUM.match(model):
            return NO_PREMIUM
        return _REGIONAL_PREMIUM

    if provider == VERTEX and not _MODELS_WITHOUT_PREMIUM.match(model):
        if model.startswith("claude"):
            return _REGIONAL_PREMIUM
        return None

    if provider == "mistral_ai":
        if host in ("api.eu.mistral.ai", "api.us.mistral.ai"):
            return _REGIONAL_PREMIUM
        return None

    return NO_PREMIUM


def _to_steps(rate: Any) -> Steps:
    """Convert one of the list's rates, which is a number or an object with tiers, to `Steps`."""
    if not hasattr(rate, "tiers"):
        return [(ANY_INPUT, Decimal(rate))]

    steps = [(ANY_INPUT, Decimal(rate.base))]
    for tier in rate.tiers:
        steps.append((tier.start, Decimal(tier.price)))
    return steps
