"""Finds a model's rates in genai-prices, for the place that served it."""

import re
from collections.abc import Iterator, Sequence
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
"""A rate in dollars: what it is once the input is longer than so many tokens, from -1 upwards."""

_LIST_IDS = {AZURE: "azure", "azure.ai.inference": "azure", "mistral_ai": "mistral", "x_ai": "x-ai"}
_SELF_HOSTED = ("ollama", "llamacpp")
_PROTOCOLS = ("openai", "anthropic")  # Many servers speak these, so the client's name does not say who sends the bill.
# Wherever these makers' models are served, the maker is paid. Any other model can run on anyone's machine.
_CLOSED_MAKERS = ("openai", "anthropic", "google", "x-ai", "meta", "cursor", "typesafe", "voyageai")
_OPEN_WEIGHTS = re.compile(r"gpt-oss|gemma|llama|deepseek|qwen|glm|kimi|distill|gguf")
_BEDROCK_ID = re.compile(r"arn:aws[\w-]*:bedrock:|(global|us|us-gov|eu|apac|jp|au|ca)\.\w+\.|(anthropic|amazon)\.")
STANDARD = (None, "default", "auto", "standard", "on_demand")  # tiers and speeds that have the ordinary rates
ANY_REGION = (None, "global", "not_available")

_EXACT = Context(prec=28)  # The app's own context may round.
_REGIONAL = Decimal("1.1")
# The models that came before their provider began to charge more for a regional endpoint.
_NO_PREMIUM = re.compile(
    r"text-embedding|o[134]|(ft:)?gpt-([34]|5(\.[1-3])?($|-))"
    r"|gemini-[12]|claude-(3|(opus|sonnet)-4(-[01])?($|[-@]20))"
)

_GLOBAL_HOSTS = (
    "api.openai.com", "mtls.api.openai.com", "aiplatform.googleapis.com", "aiplatform.mtls.googleapis.com",
    "api.mistral.ai",
)  # fmt: skip
_MISTRAL_PRIORITY = Decimal("1.75")
# The list has one price for Google's two services. After this time the Gemini API sends these models' requests to newer
# models, and the list follows it. Vertex goes on as before.
_REROUTED_AFTER = dict.fromkeys(("gemini-2.5-pro", "gemini-2.5-flash"), datetime(2026, 11, 30, tzinfo=UTC))


class Served(NamedTuple):
    """What a reply says of how it was served."""

    tier: str | None = None
    speed: str | None = None
    region: str | None = None


class Listing(NamedTuple):
    """One model's rates at one provider."""

    provider: str
    rates: dict[str, Steps]
    premium: Decimal  # on the token rates
    certain: bool  # false if these are the nearest rates that the list has, and not known to be the ones billed
    speaks: bool = False  # whether all its output is audio, which its plain rate for output is then for


def find(
    endpoint: Endpoint, names: Sequence[str], requested: str | None, served: Served, at: float, snapshot: object = None
) -> Listing | None:
    """`names` are the served model's, in lower case. `snapshot` is a list to use in place of the installed one."""
    try:
        return _find(endpoint, names, requested or "", served, datetime.fromtimestamp(at, UTC), snapshot)
    except Exception as error:  # Any release of genai-prices may be installed.
        if is_interrupt(error):
            raise
        faults["read the price list"] += 1
        warn_once("price list", "%s", _unreadable(error))
        log.debug("spanledger: could not read the price list", exc_info=error)
        return None


@lru_cache(maxsize=1024)
def seller_by_path(url: str) -> str | None:
    """The list's name for whoever sends the bill, if the host alone does not say that, as at Hugging Face's router."""
    host_alone = "/".join(url.split("/")[:3]) + "/"
    try:
        from genai_prices.data_snapshot import get_snapshot

        sellers = (provider for provider in get_snapshot().providers if re.match(provider.api_pattern, url))
        return next((seller.id for seller in sellers if not re.match(seller.api_pattern, host_alone)), None)
    except Exception as error:  # `find` says what is wrong with the list.
        if is_interrupt(error):
            raise
        return None


def describe() -> str:
    """The installed list, or why it cannot be used."""
    try:
        if _find(Endpoint("openai"), ["gpt-4o"], "", Served(), datetime.now(UTC)) is None:
            raise LookupError("gpt-4o")
    except Exception as error:
        return _unreadable(error)
    return version()


@lru_cache(maxsize=1)
def version() -> str:
    return f"genai-prices {metadata.version('genai-prices')}"


def _unreadable(error: Exception) -> str:
    return (
        f"cannot read the price list of the installed genai-prices ({type(error).__name__}). Calls without a stated "
        "cost or an own price are unpriced, and cost_usd limits do not count them. Upgrade spanledger, or install "
        "'genai-prices==0.4.*'."
    )


def _find(
    endpoint: Endpoint, names: Sequence[str], requested: str, served: Served, at: datetime, snapshot: object = None
) -> Listing | None:
    if _BEDROCK_ID.match(names[0]):  # No other host has such names, whichever gateway or framework is in between.
        endpoint = endpoint._replace(provider=BEDROCK)
    if endpoint.provider == BEDROCK and requested:
        # Only the request names the inference profile, which sets the price. A router's request names no model.
        names = [requested.lower(), *names]
    for provider, model, certain in _candidates(endpoint, names, snapshot):
        if "vertex" in endpoint.provider:  # Other tracers have names of their own for it.
            at = min(at, _REROUTED_AFTER.get(model.id, at))
        premium = _premium(endpoint, model.id, requested, served.region)
        listing = _listing(provider, model, served, at, premium or Decimal(1))
        return listing._replace(certain=listing.certain and certain and premium is not None)
    return None


def _listing(provider: str, model: Any, served: Served, at: datetime, premium: Decimal) -> Listing:
    """Return the model's rates for the tier and speed that served it. `premium` is that of its region."""
    context = {"service_tier": served.tier, "speed": served.speed}
    context = {key: value for key, value in context.items() if value not in STANDARD}
    if context.get("service_tier") == "batch":
        context["processing"] = context.pop("service_tier")
    price = model.get_prices(at, {"service_tier": served.tier or "", **context})
    rates = {name: _steps(rate) for name, rate in vars(price).items() if rate is not None and name[0] != "_"}

    variants = [variant.when.items() for variant in model.price_variants or ()]
    unlisted = [wanted for wanted in context.items() if not any(wanted in variant for variant in variants)]
    certain = not unlisted
    if provider == "mistral":
        if unlisted == [("service_tier", "priority")]:
            certain = premium == 1  # Mistral does not say how this adds up with a region's premium.
            premium = _EXACT.multiply(premium, _MISTRAL_PRIORITY)
        if premium != 1 and not all(name.endswith("_mtok") for name in rates):
            certain = False  # A premium is applied to tokens alone, and Mistral may charge it on pages and audio too.
    return Listing(provider, rates, premium, certain, speaks="-tts" in model.id)


def _candidates(endpoint: Endpoint, names: Sequence[str], snapshot: Any) -> Iterator[tuple[str, Any, bool]]:
    """The model at whoever sends the bill. Failing that, a closed model at its maker's."""
    # The snapshot's own look-ups are left aside: they remember every name that they are asked for.
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

    if endpoint.provider in _SELF_HOSTED:
        return
    providers = (snapshot or get_snapshot()).providers
    named = find_provider_by_id(providers, _LIST_IDS.get(endpoint.provider, endpoint.provider))
    sellers = [provider for provider in providers if endpoint.url and re.match(provider.api_pattern, endpoint.url)]
    if named and (endpoint.provider not in _PROTOCOLS or provider_at(endpoint.host) == endpoint.provider):
        sellers.append(named)
    makers = [named, *(p for p in providers if p.model_match and p.model_match.is_match(names[-1]))]
    closed = [] if _OPEN_WEIGHTS.search(names[-1]) else [p for p in makers if p and p.id in _CLOSED_MAKERS]
    for provider in (*sellers, *closed):
        for name in names:
            if model := provider.find_model(name, all_providers=providers):
                yield provider.id, model, not sellers or provider in sellers


def _premium(endpoint: Endpoint, model: str, requested: str, region: str | None) -> Decimal | None:
    """What keeping the work in one region multiplies the token rates by, if we know. The list has no such prices."""
    host = endpoint.host or ""
    if endpoint.provider == BEDROCK:
        hidden = "application-inference-profile" in requested or "us-gov" in f"{requested} {host}"
        return None if hidden else Decimal(1)
    if region not in ANY_REGION:
        return _REGIONAL if region == "us" else None
    if host in _GLOBAL_HOSTS:
        return Decimal(1)
    provider = provider_at(host)
    if provider == "openai":
        if host.removeprefix("mtls-").startswith("gov."):
            return None
        return Decimal(1) if _NO_PREMIUM.match(model) else _REGIONAL
    if provider == VERTEX and not _NO_PREMIUM.match(model):
        return _REGIONAL if model.startswith("claude") else None
    if provider == "mistral_ai":
        return _REGIONAL if host in ("api.eu.mistral.ai", "api.us.mistral.ai") else None
    return Decimal(1)


def _steps(rate: Any) -> Steps:
    if hasattr(rate, "tiers"):
        return [(-1, Decimal(rate.base)), *((tier.start, Decimal(tier.price)) for tier in rate.tiers)]
    return [(-1, Decimal(rate))]
