"""Finds the spans that are a second record of some call: another instrumentor's, or another process's."""

import pickle
from collections.abc import Iterable

from .._otel.third_party_spans import OurCall, same_call
from . import scratch
from .span import Span

# Calls are indexed by the power of two above their length, which bounds how early one that overlaps can have begun.
_OVERLAPPING = """
    SELECT seen FROM scales CROSS JOIN calls USING (scale)
    WHERE service = :service AND start BETWEEN :start - (1 << scale) AND :end AND end >= :start AND seen IS NOT NULL
"""


class OurCalls:
    """Our model-call spans, indexed on disk by response id and by time."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._disk = scratch.database("CREATE TABLE calls (response, service, scale, start, end, seen)")
        self._disk.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)", map(_row, spans))
        self._disk.executescript("""
            CREATE INDEX by_response ON calls (response);
            CREATE INDEX by_time ON calls (scale, service, start);
            CREATE TABLE scales AS SELECT DISTINCT scale FROM calls;
        """)

    def repeated_by(self, span: Span) -> bool:
        assert span.third_party is not None
        by_id = "SELECT 1 FROM calls WHERE response = ?"
        if span.response_id and self._disk.execute(by_id, [span.response_id]).fetchone():
            return True
        when = {"service": span.service, "start": span.start, "end": span.end}
        return any(
            same_call(span.third_party, pickle.loads(seen)) for (seen,) in self._disk.execute(_OVERLAPPING, when)
        )

    def close(self) -> None:
        self._disk.close()


def _row(call: Span) -> tuple[object, ...]:
    scale, seen = min((call.end - call.start).bit_length(), 62), _as_seen(call)
    return call.response_id, call.service, scale, call.start, call.end, seen and pickle.dumps(seen)


class Polls:
    """Our records of background responses and batches. Of those with one id, the first that has its usage stands."""

    def __init__(self) -> None:
        self._retrievable: set[str] = set()
        self._best: dict[str, tuple[int, int, str, str]] = {}

    def note(self, call: Span) -> None:
        if call.response_id and call.kind == "model_call" and (rank := _rank(call)):
            self._best[call.response_id] = min(rank, self._best.get(call.response_id, rank))
            if call.retrievable:
                self._retrievable.add(call.response_id)

    def drop_repeated(self, order: list[Span]) -> None:
        for call in order if self._retrievable else ():
            polled = call.response_id in self._retrievable and call.kind == "model_call"
            if polled and _rank(call) not in (None, self._best[call.response_id or ""]):
                call.leave_out()


def _rank(call: Span) -> tuple[int, int, str, str] | None:
    """`None` for a call that cannot be such a record. The first release did not mark an estimate as retrievable."""
    spend = call.own_spend
    doubt = 1 if spend.estimated_calls or spend.unmetered_calls else 0 if spend.tokens else 2
    return (doubt, call.end, call.trace_id, call.span_id) if call.retrievable or doubt else None


def drop_repeated_charges(order: list[Span], ours: OurCalls) -> None:
    """`order` is one tree, each span before those below it. Of nested records, the innermost with usage stands."""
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
    spend, models = call.own_spend, (call.requested, *(model for model, _ in call.charges))
    if spend.estimated_calls or spend.cache_hits:
        return OurCall(models, call.response_id)
    return OurCall(models, call.response_id, spend.input_tokens, spend.output_tokens) if spend.tokens else None
