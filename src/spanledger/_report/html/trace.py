"""Builds the section that shows one trace: a bar in time for each span, with its facts and its content."""

from collections.abc import Sequence

from .. import period, wording
from ..content import NONE_CAPTURED, Passage, passages_by_span
from ..linking import first_start, walk
from ..money import decimals_for, format_cost
from ..span import Span
from ..spend import NO_SPEND
from ..summary import keys_of
from .markup import Markup, preformatted, tag
from .sections import section

_MAX_INDENT = 12
_COLOURS_BY_KIND: dict[str | None, str] = {"turn": "s0", "model_call": "s1", "tool_call": "s2"}


def render_trace(roots: Sequence[Span], *, with_content: bool) -> Markup:
    """Return the section for the trees of one trace, of which there must be at least one."""
    spans = walk(roots)
    origin = first_start(roots)
    length = max(max(span.start, span.end) for span in spans) - origin or 1
    decimals = decimals_for(span.total for span in spans)
    passages = dict(passages_by_span(roots))

    items = []
    indents: dict[Span | None, int] = {None: -1}
    for span in spans:
        indents[span] = min(indents[span.parent] + 1, _MAX_INDENT)
        cost = None if span.total == NO_SPEND else format_cost(span.total, decimals)
        item = tag(
            "li",
            tag("span.name", span.name, title=span.name),
            tag("div.track", _bar(span, origin, length)),
            tag("b", cost),
            _facts(span, origin),
            [_passage(passage) for passage in passages.get(span, ())],
            style=f"--indent:{indents[span]}",
        )
        items.append(item)

    note = tag("p.muted", NONE_CAPTURED) if with_content and not passages else None
    hint = f"{roots[0].trace_id}, from {period.second_of(origin)} {period.zone_name()}"
    return section("Trace", [tag("div.trace", tag("ol", items)), note], hint=hint, anchor="trace")


def _bar(span: Span, origin: int, length: int) -> Markup | None:
    if span.duration is None:
        return None
    colour = _COLOURS_BY_KIND.get(span.kind, "others")
    return tag(f"i.{colour}", style=f"left:{(span.start - origin) / length:.2%};width:{span.duration / length:.2%}")


def _facts(span: Span, origin: int) -> Markup:
    start, duration = wording.times(span, origin)
    facts = wording.listed(
        start and f"at {start}",
        duration and f"took {duration}",
        wording.budget(span.budget) if span.budget else None,
        wording.call_flags(span) if span.charges else None,
        wording.keys(keys_of(span)) if span.turn is span else None,
        *wording.trace_facts(span),
    )

    trouble = None
    if span.unfinished or span.running:
        trouble = tag("span.trouble", wording.listed(span.outcome, wording.cause(span)), " ")
    return tag("small", trouble, facts)


def _passage(passage: Passage) -> Markup:
    return tag("div.passage", tag("small", passage.label), preformatted(passage.text) if passage.text else None)
