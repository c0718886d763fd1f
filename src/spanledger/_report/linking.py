"""Joins one trace's spans into trees, even if parents are missing or form a cycle. Nothing here recurses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from .placeholders import add_placeholders
from .span import ParentLink, Span

by_start_time = attrgetter("start", "span_id")
"""A sort key for spans."""


def link_trees(trace_id: str, spans: dict[str, Span], links: dict[str, ParentLink]) -> list[list[Span]]:
    """Set each span's parent and children, and return each tree as the list that `walk` gives.

    `spans` and `links` are by span id, and both are changed. A link is in no tree: its children go to its nearest
    ancestor that is in `spans`.
    """
    add_placeholders(trace_id, spans, links)

    ordered = sorted(spans.values(), key=by_start_time)
    for span in ordered:
        parent = spans.get(span.parent_id)
        if parent is None:
            parent = spans.get(_skip_links(span.parent_id, links))
        span.parent = parent

    trees = [walk([root]) for root in _assign_children(ordered)]
    if sum(map(len, trees)) < len(ordered):  # The spans that no root leads to are in a cycle, or below one.
        _cut_cycles(ordered)
        trees = [walk([root]) for root in _assign_children(ordered)]
    return trees


def walk(roots: Iterable[Span]) -> list[Span]:
    """Return all spans of some trees, depth first, with each span before those below it."""
    visited = []
    stack = list(roots)[::-1]
    while stack:
        span = stack.pop()
        visited.append(span)
        if span.children:
            stack += span.children[::-1]
    return visited


def first_start(roots: Iterable[Span]) -> int:
    """Return the earliest start of any span in some trees, or 0 if none has one."""
    return min((span.start for span in walk(roots) if span.start), default=0)


def _skip_links(span_id: str, links: dict[str, ParentLink]) -> str:
    """Climb from `span_id` through the links, and return the first id that is not a link's, or that closes a cycle."""
    climbed = set()
    while span_id in links and span_id not in climbed:
        climbed.add(span_id)
        span_id = links[span_id].parent_id

    # Point each link straight at the result, so that a long chain is climbed only once.
    for link_id in climbed:
        links[link_id].parent_id = span_id
    return span_id


def _assign_children(ordered: list[Span]) -> list[Span]:
    """Give each span its children, and return the roots."""
    children_by_parent: defaultdict[Span | None, list[Span]] = defaultdict(list)
    for span in ordered:
        span.children = ()
        children_by_parent[span.parent].append(span)

    for parent, children in children_by_parent.items():
        if parent is None:
            continue
        if len(children) > 1 and parent.kind == "tool_round":
            parent.children = _in_requested_order(children)
        else:
            parent.children = children
    return children_by_parent[None]


def _in_requested_order(children: Sequence[Span]) -> list[Span]:
    """Put a round's tool calls in the order in which the model asked for them, and leave other spans where they are.

    Tools that run in parallel can start in any order.
    """
    tools = [span for span in children if span.tool_number]
    sorted_tools = iter(sorted(tools, key=attrgetter("tool_number")))
    return [next(sorted_tools) if span.tool_number else span for span in children]


def _cut_cycles(spans: list[Span]) -> None:
    """Make one span of each cycle of parents a root."""
    climb_by_span: dict[Span, int] = {}  # the number of the climb that first reached each span
    for climb, first_span in enumerate(spans):
        span: Span | None = first_span
        while span and span not in climb_by_span:
            climb_by_span[span] = climb
            span = span.parent

        if span and climb_by_span[span] == climb:  # This climb came back to a span that it had passed.
            span.parent = None
