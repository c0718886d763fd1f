"""Finds the spans that are a second record of some call: another instrumentor's, or another process's."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import attrgetter

from .._otel.third_party_spans import OurCall, same_call
from .span import Span
from .spend import add_up


class OurCalls:
    """Our model-call spans, indexed by response id and by time."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = list(spans)

    def repeated_by(self, span: Span) -> bool:
        assert span.third_party is not None
        if span.response_id in self._response_ids:
            return True
        calls, latest_ends = self._by_service.get(span.service, ((), ()))
        for index in reversed(range(bisect_right(calls, span.end, key=attrgetter("start")))):
            if latest_ends[index] < span.start:
                break
            call = calls[index]
            if call.end >= span.start and (ours := _as_seen(call)) and same_call(span.third_party, ours):
                return True
        return False

    @cached_property
    def _response_ids(self) -> set[str]:
        return {span.response_id for span in self._spans if span.response_id}

    @cached_property
    def _by_service(self) -> dict[str | None, tuple[list[Span], list[int]]]:
        """Each service's calls by their start, and for each the latest end of any up to it."""
        services: dict[str | None, list[Span]] = {}
        for span in sorted(self._spans, key=attrgetter("start")):
            services.setdefault(span.service, []).append(span)
        return {name: (calls, [*accumulate((call.end for call in calls), max)]) for name, calls in services.items()}


def repeated_polls(calls: Sequence[Span]) -> set[Span]:
    """Of our records of one background response or batch, all but the first that has its usage."""
    ids = {call.response_id for call in calls if call.retrievable} - {None}
    records: dict[str | None, list[Span]] = {}
    for call in calls if ids else ():
        if call.response_id in ids and (call.retrievable or _doubt(call)):  # An earlier release marks no estimate.
            records.setdefault(call.response_id, []).append(call)
    return {call for same in records.values() for call in sorted(same, key=lambda c: (_doubt(c), c.end))[1:]}


def drop_repeated_polls(order: list[Span], repeated: set[Span]) -> None:
    """The turns above such a record have counted it, and must not seem to have lost a span."""
    for call in filter(repeated.__contains__, order) if repeated else ():
        call.charges, above = (), call.parent
        while above:
            above.stated_calls, above = above.stated_calls - 1, above.parent


def _doubt(call: Span) -> int:
    spend = add_up(spend for _, spend in call.charges)
    if spend.estimated_calls or spend.unmetered_calls:
        return 1
    return 0 if spend.size[1] else 2


def drop_repeated_charges(order: list[Span], ours: OurCalls) -> None:
    """`order` is one tree, each span before those below it. Of nested records, the innermost with usage stands."""
    if not any(span.third_party for span in order):
        return
    under_ours: set[Span | None] = set()
    under_theirs: set[Span | None] = set()
    for span in order:
        if span.kind == "model_call" or span.parent in under_ours:
            under_ours.add(span)
        if span.third_party or span.parent in under_theirs:
            under_theirs.add(span)
    over_a_call: set[Span | None] = set()
    for span in reversed(order):
        if span.third_party and not span.third_party.has_usage and span.parent in under_theirs:
            span.charges = ()
        if any(not (spend.unmetered_calls or spend.app_charges) for _, spend in span.charges) or span in over_a_call:
            over_a_call.add(span.parent)
        if span.third_party and (span in under_ours or span in over_a_call or ours.repeated_by(span)):
            span.charges = ()


def _as_seen(call: Span) -> OurCall | None:
    """`None` for a call that was refused, or failed unbilled."""
    spend, models = add_up(spend for _, spend in call.charges), (call.requested, *(model for model, _ in call.charges))
    if spend.estimated_calls or spend.cache_hits:
        return OurCall(models, call.response_id)
    return OurCall(models, call.response_id, spend.input_tokens, spend.output_tokens) if spend.size[1] else None
