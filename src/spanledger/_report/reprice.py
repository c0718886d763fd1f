"""Prices recorded usage from the installed list and the user's prices: ours again, and other tracers' at all."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from .._core import pricing_facts
from .._core.facts import Endpoint, Prompt, Reply, Request, Usage
from .._core.ledger import Charge, Entry
from .._core.metering import Meter
from .._core.price_list import Served
from .._core.prices import Prices
from .._core.providers import provider_at
from .._otel import attributes as to_attributes
from .._otel import names
from .attribute_types import has_bad_json
from .charges import own_charges
from .period import MINUTE
from .salvage import wrong_type
from .span import RepriceResult, Span
from .spend import Spend, as_amount

_RATE_STEP_MINUTES = 15  # No rate changes at a finer time than this.


class Repricer(Prices):
    """Prices that give each call the rates that the installed list has for the time when the call was made."""

    def __init__(self, own: Mapping[str, Mapping[str, Decimal]]) -> None:
        super().__init__(own)
        self._call_start = 0

    def _minute(self) -> int:
        """Return the time of the call that is being priced, in place of the present time."""
        minute = self._call_start // MINUTE
        return minute - minute % _RATE_STEP_MINUTES

    def reprice(self, span: Span, attributes: Mapping[str, Any], problems: list[str], *, first_release: bool) -> None:
        """Replace the cost of a span's charges, and append to `problems` the cause of any bad attribute.

        A cost that the response stated stays, and so does the cost of a call for which no price is known today.
        `first_release` says that the first release of spanledger wrote the span.
        """
        self._call_start = span.start
        span.stated_models = None  # A turn's totals are at the recorded prices, so they must not price any call.

        if span.third_party:
            self.price_third_party(span, attributes)
            return
        if span.kind != "model_call" or attributes.get(names.USAGE_SOURCE) not in ("provider", "estimated"):
            return

        recorded = span.own_spend
        bad_names = [name for name in (names.USAGE_UNITS, names.USAGE_PRICING) if has_bad_json(attributes, name)]
        if bad_names:
            problems.extend(map(wrong_type, bad_names))
            span.repriced = RepriceResult(recorded.cost, kept=True)
            return
        if recorded.unknown_usage_calls:
            return

        try:
            charges = self._new_charges(span, attributes)
            if charges is None:
                return
            usage_attributes = to_attributes.of_usage(Entry(attributes[names.USAGE_SOURCE], charges, counted=True))
        except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
            # The span may hold facts that a later release has added, for example.
            span.repriced = RepriceResult(recorded.cost, kept=True)
            return

        was_fully_priced = recorded.priced_calls and not recorded.unpriced_calls
        if was_fully_priced and any(charge.cost is None for charge in charges):
            span.repriced = RepriceResult(recorded.cost, kept=True)
            return

        new_attributes = dict(attributes)
        for name in (names.COST, names.UNPRICED, names.USAGE_BY_MODEL):
            new_attributes[name] = usage_attributes.get(name)
        span.charges = own_charges(new_attributes)
        span.repriced = RepriceResult(recorded.cost, assumed_ordinary=first_release)

    def _new_charges(self, span: Span, attributes: Mapping[str, Any]) -> list[Charge] | None:
        """Rebuild a call's reply from its span, and meter it again. Return None if the reply stated its cost."""
        usage = usage_of(span.own_spend)
        reasoning_tokens = int(as_amount(attributes.get(names.REASONING_TOKENS)) or 0)
        usage.reasoning = min(reasoning_tokens, usage.output)
        usage.units = json.loads(attributes.get(names.USAGE_UNITS) or "{}")

        model = attributes.get(names.RESPONSE_MODEL)
        endpoint = endpoint_of(span)
        reply = Reply(model=model, tier=attributes.get(names.SERVICE_TIER), usage=[usage])

        facts_json = attributes.get(names.USAGE_PRICING)
        if facts_json:
            decoded = pricing_facts.decode(facts_json, model, usage, endpoint)
            if decoded is None:
                return None
            reply, endpoint = decoded
        elif len(span.charges) > 1:  # Only the first release recorded several models without pricing facts.
            reply.usage = [usage_of(spend, name) for name, spend in span.charges]

        request = Request(operation="", endpoint=endpoint, model=span.requested_model, prompt=Prompt())
        return Meter(request, prices=self, estimator=None).reported(reply)

    def price_third_party(self, span: Span, attributes: Mapping[str, Any]) -> None:
        """Price a third-party call that has usage, unless its span gives a cost."""
        call = span.third_party
        if call is None or call.cost_usd is not None or not call.has_usage:
            return

        usage = Usage(
            input=call.input or 0,
            output=call.output or 0,
            cache_read=call.cache_read,
            cache_write=call.cache_write,
        )
        tier = attributes.get(names.SERVICE_TIER)
        served = Served(tier=tier if isinstance(tier, str) else None)
        self._call_start = span.start
        price = self.price(usage, endpoint_of(span), call.served, call.requested, served)
        if price.cost is None:
            return

        model, spend = span.charges[0]
        priced = spend._replace(cost=price.cost, priced_calls=1, unpriced_calls=int(not price.exact))
        span.charges = ((model, priced),)


def endpoint_of(call: Span) -> Endpoint:
    """Return the endpoint to price a call at. For a third-party call, a known host overrules the span's provider."""
    provider = provider_at(call.host) if call.third_party else None
    if not provider:
        provider = (call.provider or "unknown").lower()

    url = f"https://{call.host}/" if call.host else None
    return Endpoint(provider, url, call.host)


def usage_of(spend: Spend, model: str | None = None) -> Usage:
    """Return the tokens of a `Spend`, reported and estimated, in the form that prices take."""
    return Usage(spend.all_input, spend.all_output, spend.cache_read_tokens, spend.cache_write_tokens, model=model)
