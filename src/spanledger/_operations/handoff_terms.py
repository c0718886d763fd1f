"""Works out what a callee has to know of the work that is handed to it: whose it is, and which budgets apply."""

from collections.abc import Sequence

from opentelemetry import trace

from .._budgets import handing_off, resolve
from .._budgets.resolve import AppliedBudget
from .._core.handoffs import CallTerms, Terms
from .._otel import attributes, names
from . import state
from .keys import keys_at
from .model_call import ModelCall
from .operation import Position
from .web_request import REQUEST_KEY, WebRequest


def terms_at(position: Position, budgets: Sequence[AppliedBudget], *, relays: bool = False) -> Terms:
    """Return the terms for work that begins at `position`. `budgets` is the result of `budgets_at`.

    `relays` says that the work is the request of the model call there, which a gateway is to relay.
    """
    operation = position.parent
    request = _request_at(position)
    labels = dict(request.labels) if request else {}
    if operation is None:
        return Terms(keys=keys_for(position), labels=labels)

    if not position.guessed:
        labels.update(operation.labels)
    return Terms(
        keys=keys_for(position),
        labels=labels,
        budgets=handing_off.describe(budgets),
        depth=operation.depth,
        path=operation.path,
        tool=operation.in_tool,
        call=_terms_of_call(operation) if relays and isinstance(operation, ModelCall) else None,
    )


def budgets_at(position: Position) -> Sequence[AppliedBudget]:
    """Return the budgets that work at `position` takes over from the operation above it."""
    operation = position.parent
    if operation is None:
        return ()
    if position.guessed:
        return resolve.only_counting(operation.budgets)
    return operation.budgets_now()


def keys_for(position: Position) -> attributes.Attributes:
    """Return every key that we know of for work at `position`, as the callee may have budgets that we do not."""
    request = _request_at(position)
    requests_keys = request.keys if request else {}
    nodes = position.ancestors
    if position.guessed:  # The turn above may be another tenant's.
        nodes = ()

    wanted = {names.CONVERSATION, *state.current().named_keys, *requests_keys}
    for node in nodes:
        if node.own_keys:
            wanted.update(node.own_keys)

    source = keys_at(nodes, position.context, trace.get_current_span(position.context))
    keys = {}
    for name in sorted(wanted, key=str):
        value = source.attribute(name)
        if value is None:
            value = requests_keys.get(name)
        if value is not None:
            keys[str(name)] = value
    return attributes.exportable(keys)


def _terms_of_call(call: ModelCall) -> CallTerms:
    request = call.request
    budgets = resolve.select(call.budgets, request.model, call.in_tool)
    return CallTerms(
        operation=request.operation,
        offers_tools=request.offers_tools,
        held=handing_off.describe_held(budgets),
        reserved=list(call.reservation.need.expected) if call.reservation else [],
    )


def _request_at(position: Position) -> WebRequest | None:
    request = position.context.get(REQUEST_KEY)
    return request if isinstance(request, WebRequest) else None
