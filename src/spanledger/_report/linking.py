"""Joins one trace's spans into trees, whatever is missing or circular. Nothing here recurses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from .span import MISSING, Link, Span

_ABSENT = "(span not in the file)"
in_time = attrgetter("start", "span_id")


def linked(trace_id: str, spans: dict[str, Span], links: dict[str, Link]) -> list[list[Span]]:
    """Each tree as `walk` gives it. Both tables are by span id, and no link is in a tree."""
    # A remote parent is normal. One of our own spans that is missing means that work never ended, or was lost.
    wanted = [(span.parent_id, span.start) for span in spans.values() if span.nested]
    wanted += [(parent_id, start) for _, parent_id, start, nested in links.values() if nested]
    for parent_id, start in wanted:
        if parent_id not in spans and parent_id not in links and parent_id.strip("0"):
            spans[parent_id] = Span(trace_id, parent_id, "", _ABSENT, start, kind=MISSING, outcome=MISSING)
    ordered = sorted(spans.values(), key=in_time)
    for span in ordered:
        span.parent = spans.get(span.parent_id) or spans.get(_past_links(span.parent_id, links))
    trees = [walk([root]) for root in _adopt(ordered)]
    if sum(map(len, trees)) < len(ordered):  # No root leads to the others.
        _cut_cycles(ordered)
        trees = [walk([root]) for root in _adopt(ordered)]
    return trees


def walk(roots: Iterable[Span]) -> list[Span]:
    """Each span before those below it."""
    order, stack = [], list(roots)[::-1]
    while stack:
        span = stack.pop()
        order.append(span)
        if span.children:
            stack += span.children[::-1]
    return order


def _past_links(span_id: str, links: dict[str, Link]) -> str:
    passed = set()
    while span_id in links and span_id not in passed:
        passed.add(span_id)
        span_id = links[span_id][1]
    for link_id in passed:  # so that a long chain is climbed once
        links[link_id] = (link_id, span_id, 0, False)
    return span_id


def _adopt(ordered: list[Span]) -> list[Span]:
    """Gives each span its children, and returns the roots."""
    children: defaultdict[Span | None, list[Span]] = defaultdict(list)
    for span in ordered:
        span.children = ()
        children[span.parent].append(span)
    for parent, below in children.items():
        if parent:  # Tools that run side by side begin in any order.
            parent.children = _in_order_asked(below) if len(below) > 1 and parent.kind == "tool_round" else below
    return children[None]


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
