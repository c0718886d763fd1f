"""Finds the spans that are a second record of some call, written by another instrumentor or by another process."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from .._otel.third_party_spans import OurCall, same_call
from . import scratch
from .span import Span

# A call's `scale` is the exponent of the power of two above its duration. Among the calls of one scale, that bounds how
# early an overlapping call can have started, so the index on the start time can be used.
_MAX_SCALE = 62  # `1 << scale` must fit SQLite's integers.
_CREATE_TABLE = "CREATE TABLE calls (response, service, scale, start, end, facts)"
_CREATE_INDEXES = """
    CREATE INDEX by_response ON calls (response);
    CREATE INDEX by_time ON calls (scale, service, start);
    CREATE TABLE scales AS SELECT DISTINCT scale FROM calls;
"""
_SELECT_BY_RESPONSE = "SELECT 1 FROM calls WHERE response = ?"
_SELECT_OVERLAPPING = """
    SELECT facts FROM scales CROSS JOIN calls USING (scale)
    WHERE service = :service AND start BETWEEN :start - (1 << scale) AND :end AND end >= :start AND facts IS NOT NULL
"""

_MAX_ROUNDING = 2000  # nanoseconds. Jaeger, Grafana and the console exporter each round a time in their own way.

# These grade the usage in a record of a response, best first.
_REPORTED_USAGE = 0
_ESTIMATED_OR_UNMETERED = 1
_NO_USAGE = 2

_Rank = tuple[int, int, str, str]
"""A sort key for the records of one response: the grade of usage, the end time, the trace id and the span id."""


class OurCallIndex:
    """An index on disk of our model-call spans, by response id and by time, to look third-party spans up in."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._disk = scratch.database(_CREATE_TABLE)
        self._disk.executemany("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)", map(_index_row, spans))
        self._disk.executescript(_CREATE_INDEXES)

    def has_same_call(self, span: Span) -> bool:
        """Return whether one of our spans records the same call as a third-party span."""
        assert span.third_party is not None
        if span.response_id and self._disk.execute(_SELECT_BY_RESPONSE, [span.response_id]).fetchone():
            return True

        parameters = {"service": span.service, "start": span.start, "end": span.end}
        overlapping = self._disk.execute(_SELECT_OVERLAPPING, parameters)
        return any(same_call(span.third_party, pickle.loads(facts)) for (facts,) in overlapping)

    def close(self) -> None:
        self._disk.close()


def _index_row(call: Span) -> tuple[object, ...]:
    duration = call.end - call.start
    scale = min(duration.bit_length(), _MAX_SCALE)
    facts = _facts_to_compare(call)
    pickled_facts = None if facts is None else pickle.dumps(facts)
    return call.response_id, call.service, scale, call.start, call.end, pickled_facts


def _facts_to_compare(call: Span) -> OurCall | None:
    """Return what `same_call` needs of one of our calls, or None if the call was refused or failed unbilled."""
    spend = call.own_spend
    models = (call.requested_model, *(model for model, _ in call.charges))
    if spend.estimated_calls or spend.cache_hits:
        return OurCall(models, call.response_id)
    if spend.tokens:
        return OurCall(models, call.response_id, spend.input_tokens, spend.output_tokens)
    return None


class PolledResponses:
    """The best record of each background response or batch, which several processes may have polled and recorded.

    Of our records with one response id, only the first that has the usage is charged.
    """

    def __init__(self) -> None:
        self._retrievable_ids: set[str] = set()
        self._best_rank_by_id: dict[str, _Rank] = {}

    def add(self, call: Span) -> None:
        if not call.response_id or call.kind != "model_call":
            return
        rank = _rank(call)
        if rank is None:
            return

        best_so_far = self._best_rank_by_id.get(call.response_id, rank)
        self._best_rank_by_id[call.response_id] = min(rank, best_so_far)
        if call.retrievable:
            self._retrievable_ids.add(call.response_id)

    def drop_duplicates(self, tree: list[Span]) -> set[Span]:
        """Exclude each record in a tree that is not the best of its response, and return those.

        All calls must have been added.
        """
        superseded: set[Span] = set()
        if not self._retrievable_ids:
            return superseded

        for call in tree:
            if call.response_id in self._retrievable_ids and call.kind == "model_call":
                rank = _rank(call)
                # Only the ids are compared, as the best may be a copy of this span whose times were rounded.
                if rank is not None and rank[2:] != self._best_rank_by_id[call.response_id][2:]:
                    call.exclude_from_report()
                    superseded.add(call)
        return superseded


def _rank(call: Span) -> _Rank | None:
    """Return a call's rank among the records of its response, or None if it cannot be the record of a polled one."""
    spend = call.own_spend
    if spend.estimated_calls or spend.unmetered_calls:
        grade = _ESTIMATED_OR_UNMETERED
    elif spend.tokens:
        grade = _REPORTED_USAGE
    else:
        grade = _NO_USAGE

    # A call without reported usage needs no mark, as the first release did not mark an estimate as retrievable.
    if grade == _REPORTED_USAGE and not call.retrievable:
        return None
    return grade, call.end, call.trace_id, call.span_id


def drop_third_party_duplicates(tree: list[Span], our_calls: OurCallIndex) -> None:
    """Drop the charges of each third-party span in a tree whose call another span records too.

    `tree` has each span before those below it. Our own record of a call always wins. Of nested third-party records, the
    innermost that has usage wins.
    """
    within_our_call: set[Span | None] = set()  # Both sets include the calls themselves.
    within_their_call: set[Span | None] = set()
    for span in tree:
        if span.kind == "model_call" or span.parent in within_our_call:
            within_our_call.add(span)
        if (span.third_party and not span.third_party.unplaced) or span.parent in within_their_call:
            within_their_call.add(span)

    above_metered_call: set[Span | None] = set()
    for span in reversed(tree):
        if span.third_party and not span.third_party.has_usage and span.parent in within_their_call:
            span.charges = ()

        is_metered_call = any(not (spend.unmetered_calls or spend.app_charges) for _, spend in span.charges)
        if is_metered_call or span in above_metered_call:
            above_metered_call.add(span.parent)

        if not span.third_party:
            continue
        if span in within_our_call or span in above_metered_call or our_calls.has_same_call(span):
            span.charges = ()


def drop_relayed_duplicates(tree: list[Span], superseded: set[Span]) -> None:
    """Drop the charges of each call that a gateway made in place of a client's call which is in the tree.

    A gateway that shares no store with its client cannot mark such a call, but has the same response. `superseded` has
    the calls that have given way to a better record of a polled response, which may be the gateway's.
    """
    clients_calls: dict[Span | None, Span] = {}  # the nearest call of ours above each span that has one
    calls_below: defaultdict[Span, list[Span]] = defaultdict(list)
    for span in tree:
        parent = span.parent
        clients_call = parent if parent and parent.kind == "model_call" else clients_calls.get(parent)
        if clients_call is not None:
            clients_calls[span] = clients_call
            if span.kind == "model_call":
                calls_below[clients_call].append(span)

    for clients_call, calls in calls_below.items():
        copies = [call for call in calls if call.relayed] or [call for call in calls if _repeats(call, clients_call)]
        for call in copies:
            if clients_call not in superseded or call.response_id != clients_call.response_id:
                call.exclude_from_report(up_to=clients_call)


def drop_relays_of_other_trees(trees: Sequence[list[Span]]) -> None:
    """Drop the charges of each gateway's call whose client's call is in another tree of the same trace.

    The two are apart if a span between them is absent, as the Collector's archive leaves out an HTTP client's span.
    """
    clients_trees = {}
    for tree in trees:
        for span in tree:
            if span.kind == "model_call" and span.response_id and not (span.relayed or span.retrievable):
                clients_trees[span.response_id] = tree

    for tree in trees:
        for span in tree:
            if span.relayed and span.response_id and clients_trees.get(span.response_id, tree) is not tree:
                span.exclude_from_report()


def _repeats(call: Span, clients_call: Span) -> bool:
    """Return whether a call has the response of the call above it, and was made in another process."""
    is_elsewhere = call.depth <= clients_call.depth or call.service != clients_call.service
    return is_elsewhere and call.response_id is not None and call.response_id == clients_call.response_id


def other_calls_with_the_same_ids(spans: Sequence[Span], first_by_id: Mapping[str, Span]) -> dict[str, Span]:
    """Return the billed spans that share an id with another but began at another time, each under a key of its own.

    These are not copies. If an app seeds `random` and has an id generator of its own, its ids repeat.
    """
    candidates = [span for span in spans if span.charges and not _begin_together(span, first_by_id[span.span_id])]
    others = {}
    previous = None
    for span in sorted(candidates, key=attrgetter("span_id", "start")):
        if previous is None or previous.span_id != span.span_id or not _begin_together(span, previous):
            others[f"{span.span_id} {span.start}"] = span
        previous = span
    return others


def _begin_together(first: Span, second: Span) -> bool:
    return abs(first.start - second.start) <= _MAX_ROUNDING
