"""What a call spent, read from its span's attributes, and sums of that."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .._core.facts import PICO
from .._core.ledger import CHARGE
from .._otel import names
from .._otel.third_party_spans import ThirdPartyCall

_BATCH = 16


class Spend(NamedTuple):
    """Counters that add up. `cost` covers the priced calls only, in picodollars, so that order cannot change a sum."""

    cost: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0  # a part of the input, as is the next
    cache_write_tokens: int = 0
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
    def all_input(self) -> int:
        return self.input_tokens + self.estimated_input_tokens

    @property
    def all_output(self) -> int:
        return self.output_tokens + self.estimated_output_tokens

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.estimated_input_tokens + self.estimated_output_tokens


NOTHING = Spend()
FIGURES = ("cost_usd", *(name for name in Spend._fields if name not in ("cost", "priced_calls")), "exact")
"""What JSON and CSV give of a `Spend`."""
Charge = tuple[str | None, Spend]  # of one model
Charges = tuple[Charge, ...]


def add_up(spends: Iterable[Spend]) -> Spend:
    parts = [spend for spend in spends if spend is not NOTHING]
    if len(parts) > 1:
        return Spend._make(map(sum, zip(*parts, strict=True)))
    return parts[0] if parts else NOTHING


class Sum:
    """A running total. It adds in batches, which is several times as fast."""

    __slots__ = ("_parts",)

    def __init__(self) -> None:
        self._parts: list[Spend] = []

    def add(self, spend: Spend) -> None:
        self._parts.append(spend)
        if len(self._parts) > _BATCH:
            self._parts = [self.value]

    @property
    def value(self) -> Spend:
        return add_up(self._parts)


def amount(value: object) -> float | None:
    """A count or a price. Anything else, NaN included, is unknown."""
    return value if (type(value) is int or type(value) is float) and 0 <= value < 2**63 else None


def own_charges(attributes: Mapping[str, object]) -> Charges:
    """Return the charges of one of our model_call spans. Those from a file must have been cleared of bad values."""
    get = attributes.get
    named, source = get(names.RESPONSE_MODEL) or get(names.REQUEST_MODEL), get(names.USAGE_SOURCE)
    model = named if isinstance(named, str) and named else None
    if source == "cache":
        return ((model, Spend(cache_hits=1)),)
    if source == "none" and get(names.FAILURE_REASON) == "budget_exhausted":
        return ((model, Spend(refused_calls=1)),)
    if source == "none" and get(names.ATTEMPTS) == 0:  # It was cancelled while it waited for room.
        return ((model, Spend()),)
    calls = (0, 1) if get(names.OPERATION) == "embeddings" else (1, 0)
    if source == "unmetered":
        spend = _billed(0, 0, get(names.COST), 0, 0, *calls)._replace(unpriced_calls=0, unmetered_calls=1)
    elif source == "none":
        spend = Spend(model_calls=calls[0], embedding_calls=calls[1])
    elif source == "estimated":
        given, written = get(names.ESTIMATED_INPUT_TOKENS), get(names.ESTIMATED_OUTPUT_TOKENS)
        spend = _billed(given, written, get(names.COST), 0, 0, *calls)
        spend = spend._replace(estimated_input_tokens=spend.input_tokens, estimated_output_tokens=spend.output_tokens)
        spend = spend._replace(input_tokens=0, output_tokens=0, estimated_calls=1)
    else:
        hit, stored = get(names.CACHE_READ_TOKENS), get(names.CACHE_WRITE_TOKENS)
        spend = _billed(get(names.INPUT_TOKENS), get(names.OUTPUT_TOKENS), get(names.COST), hit, stored, *calls)
        if calls[0] and get(names.OUTPUT_TOKENS) is None:
            spend = spend._replace(unknown_usage_calls=1)
    if get(names.USAGE_UNCERTAIN) is True:
        spend = spend._replace(uncertain_calls=1)
    if get(names.UNPRICED) is True and source != "unmetered":  # also beside a cost, which then leaves something out
        spend = spend._replace(unpriced_calls=1)
    by_model = get(names.USAGE_BY_MODEL)
    return (_split(spend, model, by_model) if isinstance(by_model, str) else ()) or ((model, spend),)


def app_charges(attributes: Mapping[str, object]) -> Charges:
    """Of one of our charge spans."""
    spend = _billed(0, 0, attributes.get(names.COST))._replace(app_charges=1)
    return ((f"{CHARGE} {attributes.get(names.CHARGE_NAME)}", spend),)


def third_party_charges(call: ThirdPartyCall) -> Charges:
    spend = _billed(call.input, call.output, call.cost_usd, call.cache_read, call.cache_write)._replace(
        model_calls=int(not call.embedding),
        embedding_calls=int(call.embedding),
        unknown_usage_calls=int(call.input is None or call.output is None),
    )
    return ((call.served or call.requested, spend),)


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
        left, tokens = max(round(cost * PICO) - known.cost, 0), theirs.tokens
        for place in places[model]:
            spend = third_party[place][1]
            part = left * spend.tokens // tokens if tokens else left
            left, tokens = left - part, tokens - spend.tokens
            result[place] = model, spend._replace(cost=part, priced_calls=1, unpriced_calls=0)
    return result


def _billed(
    input_tokens: object,
    output_tokens: object,
    cost_usd: object,
    hit: object = 0,
    stored: object = 0,
    model_calls: int = 0,
    embedding_calls: int = 0,
) -> Spend:
    """`hit` and `stored` are the tokens read from the cache and written to it."""
    # An embedding has no output count, so only one that is there and unreadable is unknown.
    read, written, cost = amount(input_tokens), amount(output_tokens or 0), amount(cost_usd)
    return Spend(
        round(cost * PICO) if cost else 0,
        int(read or 0),
        int(written or 0),
        int(amount(hit) or 0) if hit else 0,
        int(amount(stored) or 0) if stored else 0,
        model_calls=model_calls,
        embedding_calls=embedding_calls,
        priced_calls=0 if cost is None else 1,
        unpriced_calls=1 if cost is None else 0,
        unknown_usage_calls=1 if read is None or written is None else 0,
    )


def _split(call: Spend, main: str | None, by_model: str) -> Charges:
    """Shares a call among the models that it billed. The call itself is counted once, under the model that made it."""
    entries = sorted(json.loads(by_model).items(), key=lambda e: (not e[1].get("model_calls"), e[0] != main))
    charges: list[Charge] = []
    splits_cache = '"cache_' in by_model  # The first release did not.
    output_left = call.estimated_output_tokens
    for model, entry in entries:
        cached = entry.get("cache_read_tokens"), entry.get("cache_write_tokens")
        if not (charges or splits_cache):
            cached = call.cache_read_tokens, call.cache_write_tokens
        part = _billed(entry.get("input_tokens"), entry.get("output_tokens"), entry.get("cost_usd"), *cached)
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
        # The JSON can spell half of a surrogate pair, which no output could write.
        charges.append((model.encode(errors="backslashreplace").decode(), part))
    if charges and call.unpriced_calls and not any(part.unpriced_calls for _, part in charges):
        charges[0] = charges[0][0], charges[0][1]._replace(unpriced_calls=1)
    return tuple(charges)
