"""What a call spent, read from its span's attributes, and sums of that."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from sys import intern
from typing import NamedTuple

from .._core.facts import PICO
from .._core.ledger import CHARGE
from .._otel import names
from .._otel.third_party_spans import ThirdPartyCall


class Spend(NamedTuple):
    """Counters that add up. `cost` covers the priced calls only, in picodollars, so that order cannot change a sum."""

    cost: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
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
        return None if (self.unpriced_calls or self.unmetered_calls) and not self.priced_calls else self.cost / PICO

    @property
    def exact(self) -> bool:
        unknown = self.unknown_usage_calls or self.unmetered_calls
        return not (self.unpriced_calls or self.estimated_calls or self.uncertain_calls or unknown)

    @property
    def size(self) -> tuple[int, int]:
        """The sort key for "most costly". Tokens order what has no price."""
        estimated = self.estimated_input_tokens + self.estimated_output_tokens
        return self.cost, self.input_tokens + self.output_tokens + estimated


NOTHING = Spend()
Charge = tuple[str | None, Spend]  # of one model
Charges = tuple[Charge, ...]


def add_up(spends: Iterable[Spend]) -> Spend:
    parts = [spend for spend in spends if spend is not NOTHING]
    if len(parts) > 1:
        return Spend._make(map(sum, zip(*parts, strict=True)))
    return parts[0] if parts else NOTHING


def amount(value: object) -> float | None:
    """A count or a price. Anything else, NaN included, is unknown."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**63 else None


def own_charges(attributes: Mapping[str, object]) -> Charges:
    """The charges of one of our model_call spans."""
    get = attributes.get
    named, source = get(names.RESPONSE_MODEL) or get(names.REQUEST_MODEL), get(names.USAGE_SOURCE)
    model = intern(named) if isinstance(named, str) and named else None
    if source == "cache":
        return ((model, Spend(cache_hits=1)),)
    if source == "none" and get(names.FAILURE_REASON) == "budget_exhausted":
        return ((model, Spend(refused_calls=1)),)
    if source == "unmetered":
        spend = _billed(0, 0, get(names.COST))._replace(unpriced_calls=0, unmetered_calls=1)
        return ((model, _counted(spend, attributes)),)
    if source == "none":
        spend = _counted(NOTHING, attributes)
    elif source == "estimated":
        spend = _billed(get(names.ESTIMATED_INPUT_TOKENS), get(names.ESTIMATED_OUTPUT_TOKENS), get(names.COST))
        spend = spend._replace(estimated_input_tokens=spend.input_tokens, estimated_output_tokens=spend.output_tokens)
        spend = _counted(spend._replace(input_tokens=0, output_tokens=0, estimated_calls=1), attributes)
    else:
        spend = _counted(_billed(get(names.INPUT_TOKENS), get(names.OUTPUT_TOKENS), get(names.COST)), attributes)
    if get(names.UNPRICED) is True:  # also beside a cost, which is then only what could be priced
        spend = spend._replace(unpriced_calls=1)
    return _split(spend, model, get(names.USAGE_BY_MODEL)) or ((model, spend),)


def app_charges(attributes: Mapping[str, object]) -> Charges:
    """Of one of our charge spans."""
    spend = _billed(0, 0, attributes.get(names.COST))._replace(app_charges=1)
    return ((intern(f"{CHARGE} {attributes.get(names.CHARGE_NAME)}"), spend),)


def third_party_charges(call: ThirdPartyCall) -> Charges:
    spend = _billed(call.input, call.output, call.cost_usd)._replace(
        model_calls=int(not call.embedding),
        embedding_calls=int(call.embedding),
        unknown_usage_calls=int(call.input is None or call.output is None),
    )
    model = call.served or call.requested
    return ((model and intern(model), spend),)


def share_of_stated(by_model: str | None, ours: Sequence[Charge], third_party: Sequence[Charge]) -> list[Charge]:
    """`third_party`, sharing by tokens what a turn says that a model cost beyond our own calls to it."""
    result = list(third_party)
    try:
        stated = {model: dict(entry) for model, entry in json.loads(by_model or "{}").items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return result
    own: defaultdict[str | None, list[Spend]] = defaultdict(list)
    places: defaultdict[str | None, list[int]] = defaultdict(list)
    for model, spend in ours:
        own[model].append(spend)
    for place, (model, _) in enumerate(third_party):
        places[model].append(place)
    for model in places.keys() & stated.keys():
        entry, known = stated[model], add_up(own[model])
        theirs = add_up(third_party[place][1] for place in places[model])
        cost, found = amount(entry.get("cost_usd")), add_up([known, theirs])
        counted = entry.get("input_tokens"), entry.get("output_tokens")
        # Unless the tokens agree, the turn counted other calls than the files hold.
        if cost is None or counted != (found.input_tokens, found.output_tokens):
            continue
        left, tokens = max(round(cost * PICO) - known.cost, 0), theirs.size[1]
        for place in places[model]:
            spend = third_party[place][1]
            part = left * spend.size[1] // tokens if tokens else left
            left, tokens = left - part, tokens - spend.size[1]
            result[place] = model, spend._replace(cost=part, priced_calls=1, unpriced_calls=0)
    return result


def _billed(input_tokens: object, output_tokens: object, cost_usd: object) -> Spend:
    # An embedding has no output count, so only one that is there and unreadable is unknown.
    read, written, cost = amount(input_tokens), amount(output_tokens or 0), amount(cost_usd)
    return Spend(
        round((cost or 0) * PICO),
        int(read or 0),
        int(written or 0),
        priced_calls=int(cost is not None),
        unpriced_calls=int(cost is None),
        unknown_usage_calls=int(read is None or written is None),
    )


def _counted(spend: Spend, attributes: Mapping[str, object]) -> Spend:
    embedding = int(attributes.get(names.OPERATION) == "embeddings")
    uncertain = int(attributes.get(names.USAGE_UNCERTAIN) is True)
    return spend._replace(model_calls=1 - embedding, embedding_calls=embedding, uncertain_calls=uncertain)


def _split(call: Spend, main: str | None, by_model: object) -> Charges:
    """Shares a call among the models that it billed. The call itself is counted once, under the model that made it."""
    if not isinstance(by_model, str):
        return ()
    try:
        entries = sorted(json.loads(by_model).items(), key=lambda e: (not e[1].get("model_calls"), e[0] != main))
    except (ValueError, AttributeError, RecursionError):
        return ()  # An attribute length limit can cut the JSON. The call's own figures still hold.
    charges: list[Charge] = []
    output_left = call.estimated_output_tokens
    for model, entry in entries:
        part = _billed(entry.get("input_tokens"), entry.get("output_tokens"), entry.get("cost_usd"))
        if estimated := int(amount(entry.get("estimated_tokens")) or 0):
            output = min(estimated, output_left)
            output_left -= output
            part = part._replace(estimated_input_tokens=estimated - output, estimated_output_tokens=output)
        if not charges:
            part = part._replace(
                model_calls=call.model_calls,
                embedding_calls=call.embedding_calls,
                estimated_calls=call.estimated_calls,
                uncertain_calls=call.uncertain_calls,
            )
        charges.append((model, part))
    if charges and call.unpriced_calls and not any(part.unpriced_calls for _, part in charges):
        charges[0] = charges[0][0], charges[0][1]._replace(unpriced_calls=1)
    return tuple(charges)
