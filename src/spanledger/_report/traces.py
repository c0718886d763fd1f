"""Joins spans into trees, decides which are charged, and sums their spend upwards. Nothing here recurses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from .duplicates import OurCalls, drop_repeated_charges, drop_repeated_polls, repeated_polls
from .span import MISSING, Span
from .spend import add_up, share_of_stated

_ABSENT = "(span not in the file)"
in_time = attrgetter("start", "span_id")


def assemble(traces: Mapping[str, dict[int, Span]]) -> list[Span]:
    """Returns the roots in order of time, without the branches that hold neither our spans nor spend."""
    calls = [span for spans in traces.values() for span in spans.values() if span.kind == "model_call"]
    ours, repeated, roots = OurCalls(calls), repeated_polls(calls), []
    for spans in traces.values():
        for root in _link(spans):
            order = list(walk([root]))
            drop_repeated_charges(order, ours)
            drop_repeated_polls(order, repeated)
            _inherit(order)
            _price_third_party_calls(order)
            _sum_upwards(order)
            if _matters(root):
                roots.append(root)
    return sorted(roots, key=in_time)


def walk(roots: Iterable[Span]) -> Iterator[Span]:
    """Each span before those below it."""
    stack = list(roots)[::-1]
    while stack:
        span = stack.pop()
        yield span
        stack.extend(reversed(span.children))


def _link(spans: dict[int, Span]) -> list[Span]:
    for span in list(spans.values()):
        # A remote parent is normal. One of our own spans that is missing means that work never ended, or was lost.
        if span.nested and span.parent_id and span.parent_id not in spans:
            missing = Span(span.trace_id, span.parent_id, 0, _ABSENT, span.start, kind=MISSING, outcome=MISSING)
            spans[span.parent_id] = missing
    ordered = sorted(spans.values(), key=in_time)
    for span in ordered:
        span.parent = spans.get(span.parent_id) if span.parent_id else None
    _cut_cycles(ordered)
    children: dict[Span | None, list[Span]] = {}
    for span in ordered:
        children.setdefault(span.parent, []).append(span)
    for span in ordered:
        span.children = children.get(span, ())
        if span.kind == "tool_round":  # Tools that run side by side begin in any order.
            span.children = _in_order_asked(span.children)
    return children.get(None, [])


def _in_order_asked(children: Sequence[Span]) -> list[Span]:
    """The tools change places among themselves, and anything else stays where it is."""
    tools = iter(sorted((span for span in children if span.number), key=attrgetter("number")))
    return [next(tools) if span.number else span for span in children]


def _cut_cycles(spans: list[Span]) -> None:
    reached_by: dict[Span, int] = {}
    for climb, start in enumerate(spans):
        span: Span | None = start
        while span and span not in reached_by:
            reached_by[span] = climb
            span = span.parent
        if span and reached_by[span] == climb:  # This climb met its own trail.
            span.parent = None


def _inherit(order: list[Span]) -> None:
    for span in order:
        if parent := span.parent:
            span.turn = parent.turn
            span.value = parent.value if span.value is None else span.value
        if span.kind == "turn" and not span.turn:
            span.turn = span


def _price_third_party_calls(order: list[Span]) -> None:
    """Their spans had ended when the ledger priced them, so the cost stands only in their turn's totals."""
    if not any(span.charges and not span.kind for span in order):
        return
    calls: dict[Span, list[Span]] = {}
    for span in order:
        if span.charges and span.turn:
            calls.setdefault(span.turn, []).append(span)
    for turn, below in calls.items():
        third_party = [span for span in below if not span.kind]
        ours = [charge for span in below if span.kind for charge in span.charges]
        priced = share_of_stated(turn.stated_models, ours, [span.charges[0] for span in third_party])
        for span, charge in zip(third_party, priced, strict=True):
            span.charges = (charge,)


def _sum_upwards(order: list[Span]) -> None:
    for span in reversed(order):
        spends = [spend for _, spend in span.charges]
        span.alarm = _alarm(span)
        if span.children:
            span.children = [child for child in span.children if _matters(child)]
            for child in span.children:
                spends.append(child.total)
                span.size += child.size
                span.alarm = max(span.alarm, child.alarm)
        span.total = add_up(spends)


def _matters(span: Span) -> bool:
    return bool(span.kind or span.charges or span.children)


def _alarm(span: Span) -> int:
    if span.unfinished and span.kind in ("turn", MISSING):
        return 5
    if span.budget:
        return 4 if span.budget.state == "exhausted" else 2
    if span.unfinished:
        return 1 if span.kind == "attempt" else 3
    return int(not all(spend.exact for _, spend in span.charges))
