"""Reads what a call spent on each model from the attributes of its span."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from .._core.facts import PICO
from .._core.ledger import CHARGE
from .._otel import names
from .._otel.third_party_spans import ThirdPartyCall
from .spend import Charges, ModelSpend, Spend, add_up, as_amount


def own_charges(attributes: Mapping[str, object]) -> Charges:
    """Return the charges of one of our model_call spans.

    Attributes from a file must have been through `attribute_types.clear_bad_values`.
    """
    get = attributes.get
    source = get(names.USAGE_SOURCE)
    model = get(names.RESPONSE_MODEL) or get(names.REQUEST_MODEL)
    if not (isinstance(model, str) and model):
        model = None

    if source == "cache":
        return ((model, Spend(cache_hits=1)),)
    if source == "none" and get(names.FAILURE_REASON) == "budget_exhausted":
        return ((model, Spend(refused_calls=1)),)
    if source == "none" and get(names.ATTEMPTS) == 0:  # The call was cancelled while it waited for room in a budget.
        return ((model, Spend()),)

    embedding_calls = 1 if get(names.OPERATION) == "embeddings" else 0
    model_calls = 1 - embedding_calls
    if source == "unmetered":
        spend = _billed_spend(get(names.COST), model_calls=model_calls, embedding_calls=embedding_calls)
        spend = spend._replace(unpriced_calls=0, unmetered_calls=1)
    elif source == "none":
        spend = Spend(model_calls=model_calls, embedding_calls=embedding_calls)
    elif source == "estimated":
        spend = _billed_spend(
            get(names.COST),
            input_tokens=get(names.ESTIMATED_INPUT_TOKENS),
            output_tokens=get(names.ESTIMATED_OUTPUT_TOKENS),
            model_calls=model_calls,
            embedding_calls=embedding_calls,
        )
        spend = spend._replace(
            input_tokens=0,
            output_tokens=0,
            estimated_input_tokens=spend.input_tokens,
            estimated_output_tokens=spend.output_tokens,
            estimated_calls=1,
        )
    else:
        output_tokens = get(names.OUTPUT_TOKENS)
        spend = _billed_spend(
            get(names.COST),
            input_tokens=get(names.INPUT_TOKENS),
            output_tokens=output_tokens,
            cache_read_tokens=get(names.CACHE_READ_TOKENS),
            cache_write_tokens=get(names.CACHE_WRITE_TOKENS),
            model_calls=model_calls,
            embedding_calls=embedding_calls,
        )
        if model_calls and output_tokens is None:
            spend = spend._replace(unknown_usage_calls=1)

    if get(names.USAGE_UNCERTAIN) is True:
        spend = spend._replace(uncertain_calls=1)
    # A call can have a cost and still be unpriced. The cost then covers only a part of what was billed.
    if get(names.UNPRICED) is True and source != "unmetered":
        spend = spend._replace(unpriced_calls=1)

    by_model = get(names.USAGE_BY_MODEL)
    if isinstance(by_model, str):
        charges = _split_by_model(spend, model, by_model)
        if charges:
            return charges
    return ((model, spend),)


def app_charges(attributes: Mapping[str, object]) -> Charges:
    """Return the charges of one of our charge spans. The charge's name takes the place of a model's."""
    name = f"{CHARGE} {attributes.get(names.CHARGE_NAME)}"
    spend = _billed_spend(attributes.get(names.COST))._replace(app_charges=1)
    return ((name, spend),)


def third_party_charges(call: ThirdPartyCall) -> Charges:
    """Return the charges of a model call that another instrumentor recorded."""
    spend = _billed_spend(
        call.cost_usd,
        input_tokens=call.input,
        output_tokens=call.output,
        cache_read_tokens=call.cache_read,
        cache_write_tokens=call.cache_write,
        model_calls=int(not call.embedding),
        embedding_calls=int(call.embedding),
    )
    spend = spend._replace(unknown_usage_calls=int(call.input is None or call.output is None))
    return ((call.served or call.requested, spend),)


def price_from_turn_totals(
    totals_json: str | None, ours: Sequence[ModelSpend], third_party: Sequence[ModelSpend]
) -> list[ModelSpend]:
    """Return a turn's `third_party` charges, priced from the totals by model that the turn's span states.

    Whatever a model cost beyond our own calls to it is shared among the third-party calls, by their tokens.
    """
    priced = list(third_party)
    try:
        stated_by_model = {model: dict(totals) for model, totals in json.loads(totals_json or "{}").items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return priced

    ours_by_model: defaultdict[str | None, list[Spend]] = defaultdict(list)
    for model, spend in ours:
        ours_by_model[model].append(spend)
    theirs_by_model: defaultdict[str | None, dict[int, Spend]] = defaultdict(dict)  # then by index in `third_party`
    for index, (model, spend) in enumerate(third_party):
        theirs_by_model[model][index] = spend

    for model in theirs_by_model.keys() & stated_by_model.keys():
        stated = stated_by_model[model]
        stated_cost_usd = as_amount(stated.get("cost_usd"))
        if stated_cost_usd is None:
            continue

        our_total = add_up(ours_by_model[model])
        their_total = add_up(theirs_by_model[model].values())
        total = add_up([our_total, their_total])
        if stated.get("input_tokens") != total.input_tokens or stated.get("output_tokens") != total.output_tokens:
            continue  # The turn counted other calls than the files hold.

        cost_left = max(round(stated_cost_usd * PICO) - our_total.cost, 0)
        tokens_left = their_total.tokens
        for index, spend in theirs_by_model[model].items():
            cost = cost_left * spend.tokens // tokens_left if tokens_left else cost_left
            cost_left -= cost
            tokens_left -= spend.tokens
            priced[index] = (model, spend._replace(cost=cost, priced_calls=1, unpriced_calls=0))
    return priced


def _billed_spend(
    cost_usd: object,
    *,
    input_tokens: object = 0,
    output_tokens: object = 0,
    cache_read_tokens: object = 0,
    cache_write_tokens: object = 0,
    model_calls: int = 0,
    embedding_calls: int = 0,
) -> Spend:
    """Build a `Spend` from unchecked values. A bad cost marks it as unpriced, and a bad count as of unknown usage."""
    dollars = as_amount(cost_usd)
    input_count = as_amount(input_tokens)
    # An embedding has no output count, so that count is unknown only if it is there and unreadable.
    output_count = as_amount(output_tokens or 0)
    cache_read_count = as_amount(cache_read_tokens) if cache_read_tokens else 0
    cache_write_count = as_amount(cache_write_tokens) if cache_write_tokens else 0

    # The first five fields go by position, as this runs for every call and keywords are slower.
    return Spend(
        round(dollars * PICO) if dollars else 0,
        int(input_count or 0),
        int(output_count or 0),
        int(cache_read_count or 0),
        int(cache_write_count or 0),
        model_calls=model_calls,
        embedding_calls=embedding_calls,
        priced_calls=0 if dollars is None else 1,
        unpriced_calls=1 if dollars is None else 0,
        unknown_usage_calls=1 if input_count is None or output_count is None else 0,
    )


def _split_by_model(call: Spend, main_model: str | None, by_model_json: str) -> Charges:
    """Split a call's spend among the models that it billed.

    The model that made the call comes first, and the call itself is counted once, under that model.
    """
    shares = json.loads(by_model_json)
    models = sorted(shares, key=lambda model: (not shares[model].get("model_calls"), model != main_model))
    splits_cache = '"cache_' in by_model_json  # The first release did not give the cached tokens of each model.
    estimated_output_left = call.estimated_output_tokens

    charges: list[ModelSpend] = []
    for model in models:
        share = shares[model]
        is_first = not charges

        cache_read_tokens = share.get("cache_read_tokens")
        cache_write_tokens = share.get("cache_write_tokens")
        if is_first and not splits_cache:
            cache_read_tokens = call.cache_read_tokens
            cache_write_tokens = call.cache_write_tokens
        spend = _billed_spend(
            share.get("cost_usd"),
            input_tokens=share.get("input_tokens"),
            output_tokens=share.get("output_tokens"),
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
        )

        estimated_tokens = int(as_amount(share.get("estimated_tokens")) or 0)
        if estimated_tokens:
            estimated_output = min(estimated_tokens, estimated_output_left)
            estimated_output_left -= estimated_output
            spend = spend._replace(
                estimated_input_tokens=estimated_tokens - estimated_output,
                estimated_output_tokens=estimated_output,
            )

        if is_first:
            spend = spend._replace(
                model_calls=call.model_calls,
                embedding_calls=call.embedding_calls,
                estimated_calls=call.estimated_calls,
                uncertain_calls=call.uncertain_calls,
            )

        # The JSON can spell half of a surrogate pair, which no output could write.
        writable_name = model.encode(errors="backslashreplace").decode()
        charges.append((writable_name, spend))

    if charges and call.unpriced_calls and not any(spend.unpriced_calls for _, spend in charges):
        first_model, first_spend = charges[0]
        charges[0] = (first_model, first_spend._replace(unpriced_calls=1))
    return tuple(charges)
