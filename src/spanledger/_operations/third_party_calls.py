"""Charges the model calls that another instrumentor traces, such as those over gRPC."""

from collections.abc import Iterator

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from .._core import metering
from .._core.budget import Amounts
from .._core.facts import EMBEDDINGS, PICO, Endpoint, Prompt, Reply, Request, Usage
from .._core.ledger import Entry, Source
from .._core.providers import provider_at
from .._otel import attributes, names, third_party_spans
from .._otel.third_party_spans import OurCall, ThirdPartyCall
from .._support import LOCK, warn_once
from . import state
from .budgeted import BudgetedOperation
from .model_call import ModelCall
from .position import AppSpan, mark_counted


class _ChargedCall(BudgetedOperation):
    """A call that has already ended. Its span is the other instrumentor's, and so is never ended by us."""

    kind = "model_call"

    def __init__(self, node: AppSpan) -> None:
        super().__init__(str(getattr(node.span, "name", "")), node.position, {}, span=node.span)
        self.discard()

    def charge(self, entry: Entry, requested: str | None) -> None:
        self._model = requested or entry.model
        self._entry, self.counts_as = entry, Amounts(model_calls=int(entry.counted))
        self.update_ancestors(lambda totals: totals.add(entry))
        self.publish(entry)
        self.reserve(enforce=False)
        self._settle()

    def _subject(self) -> tuple[str | None, str | None]:
        return self._model, self.in_tool

    def _spent(self, reserved: Amounts) -> Amounts:
        return self._spent_by(self._entry)


def charge(node: AppSpan, span: ReadableSpan) -> None:
    theirs = third_party_spans.read(span.attributes or {}, failed=span.status.status_code is StatusCode.ERROR)
    if theirs is None:
        return
    if _repeats_a_call(node, span, theirs):
        if theirs.has_usage and not node.scrubbed:
            warn_once(
                "duplicates",
                "%r traces the same model calls as spanledger. Our totals and budgets count each once, but back ends "
                "will see each call twice. Turn one off, for example with OTEL_PYTHON_DISABLED_INSTRUMENTATIONS.",
                span.instrumentation_scope.name if span.instrumentation_scope else "",
            )
        return
    if theirs.has_usage:
        mark_counted(node.position)
    elif any(isinstance(above, AppSpan) and above.is_model_call for above in node.ancestors):
        return  # The span around it may have the usage.
    address = (span.attributes or {}).get(names.SERVER_ADDRESS)
    _record(node, theirs, address if isinstance(address, str) else None)


def _repeats_a_call(node: AppSpan, span: ReadableSpan, theirs: ThirdPartyCall) -> bool:
    # A callback's span can have a parent of its own choosing, though it begins or ends within our call.
    if node.counted or node.began_in_a_call or any(isinstance(above, ModelCall) for above in node.ancestors):
        return True
    return any(third_party_spans.same_call(theirs, ours) for ours in _our_calls_since(span.start_time or 0, theirs))


def _our_calls_since(start: int, theirs: ThirdPartyCall) -> Iterator[OurCall]:
    with LOCK:
        ended, running = list(state.recent_calls), list(state.open_operations)
    for at, requested, entry in reversed(ended):
        if at < start:
            break
        if entry.source not in ("none", "unmetered"):
            yield _as_seen(requested, entry)
    for call in running:
        if isinstance(call, ModelCall) and call.in_flight and call.started >= start:
            entry = call.entry_so_far()
            if entry.source == "provider" or not (theirs.has_usage or entry.source == "unmetered"):
                yield _as_seen(call.request.model, entry)


def _as_seen(requested: str | None, entry: Entry) -> OurCall:
    if entry.source != "provider":
        return OurCall((requested, entry.model), entry.response_id)
    usage = entry.charges[-1].usage
    return OurCall((requested, entry.model), entry.response_id, usage.input, usage.output)


def _record(node: AppSpan, theirs: ThirdPartyCall, address: str | None) -> None:
    call = _ChargedCall(node)
    provider = provider_at(address) or (theirs.provider or "unknown").lower()
    endpoint = Endpoint(provider, address and f"https://{address}/", address, 443)
    request = Request(EMBEDDINGS if theirs.embedding else "chat", endpoint, theirs.requested, Prompt())
    usage = Usage(theirs.input or 0, theirs.output or 0, theirs.cache_read, theirs.cache_write)
    cost = None if theirs.cost_usd is None else round(theirs.cost_usd * PICO)
    reply = Reply(id=theirs.response_id, model=theirs.served, usage=[usage], stated_cost=cost)
    meter = metering.Meter(request, call.runtime.prices, None)
    source: Source = "estimated" if theirs.input is None or theirs.output is None else "provider"
    if theirs.has_usage:
        charges = meter.reported(reply)
    else:  # We never saw its text, so there is nothing to estimate from.
        source = "unmetered"
        charges = meter.unmetered(reply)
    entry = Entry(
        source,
        charges,
        counted=not theirs.embedding,
        path=call.path,
        depth=call.depth,
        operation=request.operation,
        provider=provider,
        model=charges[0].model,
        response_id=reply.id,
        tool=call.in_tool,
    )
    call.charge(entry, request.model)
    call.runtime.metrics.call(entry, request.model, None, None)
    request.endpoint = Endpoint(provider)
    paying = attributes.of_keys((each.budget.per, each.key) for each in call.budgets if each.candidates)
    node.charged = {**call.named_attributes(), **call.labels, **paying}
    node.charged |= attributes.of_request(request) | attributes.of_call(entry, reply, endpoint)
    node.charged |= {names.KIND: call.kind, names.DEPTH: call.depth, names.PATH: call.path}
