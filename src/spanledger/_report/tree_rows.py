"""Chooses the rows of the call tree. The spans that do not fit are summed into a row that says so."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from .._support.text import counted
from . import wording
from .layout import TableRow
from .linking import by_start_time, first_start, walk
from .span import Span
from .spend import SpendSum
from .summary import keys_of, most_costly_first

MAX_DEPTH = 6  # Deeper than this, the tree's lines leave no room for names in 80 columns.
_MAX_DEPTH_OF_ONE_TRACE = 12
_ROWS_PER_SPAN = 6  # enough for a span to show why it was chosen
_MIN_SPANS_SHOWN = 3  # of one level, if there are rows for so many
_SPARE_ROOTS = 100  # So many roots gather beyond four times the limit, so that they are not sorted for each root.
_NOUNS_BY_KIND: dict[str | None, str] = {
    "turn": "turn",
    "model_call": "call",
    "tool_call": "tool call",
    "tool_round": "tool round",
    "step": "step",
}


class _Guides(NamedTuple):
    """The lines that one level of the tree draws to the left of a span."""

    beside: str  # in the span's own row
    below: str  # in the rows under it


_ROOT_GUIDES = _Guides("", "")
_MIDDLE_GUIDES = _Guides("├─ ", "│  ")
_LAST_GUIDES = _Guides("└─ ", "   ")


class _OmittedSpans:
    """The spans of one level that get no row of their own, and share a row such as "... 12 more calls"."""

    def __init__(self) -> None:
        self.count = 0
        self._total = SpendSum()
        self._kinds: set[str | None] = set()
        self._unfinished: Counter[str] = Counter()  # by outcome
        self._unfinished_inside: Counter[str] = Counter()  # by outcome, below the spans that did finish

    def add(self, span: Span) -> None:
        self.count += 1
        self._total.add(span.total)
        self._kinds.add(span.kind)
        if span.unfinished:
            self._unfinished[span.outcome or ""] += 1
        elif span.severity:
            self._unfinished_inside += _count_unfinished_below(span)

    def row(self, *, follows_siblings: bool) -> TableRow:
        noun = "span"
        if len(self._kinds) == 1:
            (kind,) = self._kinds
            noun = _NOUNS_BY_KIND.get(kind, "span")
        if follows_siblings:
            noun = f"more {noun}"

        total = self._total.value
        note = wording.listed(
            wording.outcomes(self._unfinished),
            _describe_inside(self._unfinished_inside),
            wording.inexact_calls(total),
        )
        return TableRow(f"... {counted(self.count, noun)}", total, note=note, style="dim")


class CallTree:
    """A report's call tree, in at most `limit` rows. It keeps only the roots that may get a row.

    If it `is_one_trace`, it goes deeper, and its rows have times, tries and failure facts.
    """

    def __init__(self, limit: int, *, is_one_trace: bool = False) -> None:
        self.is_one_trace = is_one_trace
        self.shown: set[Span] = set()  # the spans that have a row, once `rows` has been called
        self.origin = 0  # the time from which the rows count their starts, known at the same time
        self._max_depth = _MAX_DEPTH_OF_ONE_TRACE if is_one_trace else MAX_DEPTH
        self._limit = limit
        self._roots: list[Span] = []
        self._omitted_roots = _OmittedSpans()

    def add(self, root: Span) -> None:
        self._roots.append(root)
        if len(self._roots) > 4 * self._limit + _SPARE_ROOTS:
            self._drop_surplus_roots()

    def rows(self) -> list[TableRow]:
        """Return the rows. Call this once, after the last root has been added."""
        roots = sorted(self._roots, key=by_start_time)
        self.origin = first_start(roots)
        return list(self._rows_of_level(roots, self._limit, indent="", depth=0))

    def _drop_surplus_roots(self) -> None:
        # Keep so many that they cannot all fit, so that a row is still set aside for the omitted roots.
        kept = _most_notable(self._roots, self._limit + _ROWS_PER_SPAN)
        for root in self._roots:
            if root not in kept:
                self._omitted_roots.add(root)
        self._roots = list(kept)

    def _rows_of_level(self, siblings: Sequence[Span], limit: int, indent: str, depth: int) -> Iterator[TableRow]:
        """Yield at most `limit` rows for some siblings and the spans below them. `indent` has the ancestors' guides."""
        rows_by_span = _allot_rows(siblings, limit)
        chosen = []
        omitted = _OmittedSpans() if depth else self._omitted_roots
        for span in siblings:
            if span in rows_by_span:
                chosen.append(span)
            else:
                omitted.add(span)

        for span in chosen:
            is_last = span is chosen[-1] and not omitted.count
            yield from self._rows_of_span(span, rows_by_span[span], indent, depth, is_last=is_last)

        if omitted.count:
            guides = _guides_for(depth, is_last=True)
            row = omitted.row(follows_siblings=bool(chosen))
            row.guide = indent + guides.beside
            row.guide_below = indent + guides.below
            if self.is_one_trace:
                row.times = ("", "")
            yield row

    def _rows_of_span(self, span: Span, limit: int, indent: str, depth: int, *, is_last: bool) -> Iterator[TableRow]:
        """Yield a span's own row, and then at most `limit - 1` rows for the spans below it."""
        children: Sequence[Span] = ()
        if limit > 1 and depth < self._max_depth:
            children = span.children
        row = _row_for(span, folded=bool(span.children and not children))
        if span.turn is span and (span.outcome != "completed" or self.is_one_trace):
            row.facts.append(wording.keys(keys_of(span)))
        if self.is_one_trace:
            row.times = wording.times(span, self.origin)
            row.facts += wording.trace_facts(span)

        if children and depth + 1 >= self._max_depth:
            children, skipped = _flatten(span)
            if skipped:
                left_out = f"{counted(len(skipped), 'span')} in between left out"
                row.note = wording.listed(row.note, left_out, wording.outcomes(_count_unfinished(skipped)))

        guides = _guides_for(depth, is_last=is_last)
        row.guide = indent + guides.beside
        row.guide_below = indent + guides.below
        if children:
            row.guide_below += "│"

        self.shown.add(span)
        yield row
        if children:
            yield from self._rows_of_level(children, limit - 1, indent + guides.below, depth + 1)


def _guides_for(depth: int, *, is_last: bool) -> _Guides:
    if depth == 0:
        return _ROOT_GUIDES
    return _LAST_GUIDES if is_last else _MIDDLE_GUIDES


def _most_notable(spans: Sequence[Span], limit: int) -> dict[Span, None]:
    """Return the `limit` most severe and the `limit` most costly spans, as an ordered set.

    The two lists alternate, so that neither can crowd the other out.
    """
    by_cost = sorted(spans, key=most_costly_first)
    by_severity = [span for span in by_cost if span.severity]
    by_severity.sort(key=lambda span: span.severity, reverse=True)

    notable: dict[Span, None] = {}
    for pair in zip_longest(by_severity[:limit], by_cost[:limit]):
        for span in pair:
            if span is not None:
                notable[span] = None
    return notable


def _allot_rows(siblings: Sequence[Span], limit: int) -> dict[Span, int]:
    """Share `limit` rows among siblings. Return the rows for each span that is shown, including the spans below it."""
    if sum(span.size for span in siblings) <= limit or len(siblings) == 1:
        return {span: min(span.size, limit) for span in siblings}

    notable = _most_notable(siblings, limit)
    if len(siblings) <= max(limit // 2, min(limit, _MIN_SPANS_SHOWN)):
        # A few siblings are all shown, if only as one row each.
        rows_by_span = dict.fromkeys(notable, 1)
        rows_left = limit - len(siblings)
    else:
        # Of many siblings, a few are shown in some depth. One row is set aside for the others.
        rows_by_span = {}
        rows_left = limit - 1
        max_shown = max(limit // 3, _MIN_SPANS_SHOWN)
        for span in notable:
            if rows_left and len(rows_by_span) < max_shown:
                rows_by_span[span] = min(span.size, _ROWS_PER_SPAN, max(rows_left // 2, 1))
                rows_left -= rows_by_span[span]

    # Hand out the remaining rows under a rising cap, so that the first span does not take them all.
    for cap in (_ROWS_PER_SPAN, limit // 2, limit):
        for span, rows in rows_by_span.items():
            wanted = min(span.size, cap) - rows
            extra = max(min(wanted, rows_left), 0)
            rows_by_span[span] += extra
            rows_left -= extra
    return rows_by_span


def _flatten(top: Span) -> tuple[list[Span], list[Span]]:
    """Return the calls and leaves below `top`, which hold all its spend, and the spans between them and `top`."""
    calls_and_leaves = []
    in_between = []
    stack = list(top.children)
    while stack:
        span = stack.pop()
        if span.charges or not span.children:
            calls_and_leaves.append(span)
        else:
            in_between.append(span)
            stack.extend(span.children)
    return sorted(calls_and_leaves, key=by_start_time), in_between


def _row_for(span: Span, *, folded: bool) -> TableRow:
    """Return a span's row. `folded` says that the span has children, and that they get no rows."""
    if span.budget:
        return TableRow("budget", outcome=span.budget.state or "", note=wording.budget(span.budget), text_only=True)

    if span.kind == "unseen":
        return TableRow(span.name, note="any calls are not counted", text_only=True)

    notes = [wording.cause(span)]
    if span.charges:
        notes.append(wording.call_flags(span))
    elif span.kind == "turn" or folded:
        notes.append(wording.inexact_calls(span.total))
        notes.append(wording.unseen_flag(span.unseen_hosts))
    if span.absent_calls:
        notes.append(f"{counted(span.absent_calls, 'call')} not in the file")
    if folded and not span.unfinished:
        notes.append(_describe_inside(_count_unfinished_below(span)))

    row = TableRow(span.name, span.total, note=wording.listed(*notes))
    # Inside a turn, only a bad outcome is shown, so that it stands out.
    if span.unfinished or span.running or span.kind == "turn" or span.turn is None:
        row.outcome = span.outcome or ""
    if span.kind == "turn":
        row.style = "bold"
    if folded:
        row.detail = f"+{counted(span.size - 1, 'span')}"
    return row


def _count_unfinished(spans: Iterable[Span]) -> Counter[str]:
    """Count the unfinished spans by outcome."""
    return Counter(span.outcome or "" for span in spans if span.unfinished)


def _count_unfinished_below(top: Span) -> Counter[str]:
    """Count the unfinished spans of a tree by outcome, leaving out the failed attempts of calls."""
    return _count_unfinished(span for span in walk([top]) if span.kind != "attempt")


def _describe_inside(outcomes: Counter[str]) -> str:
    return f"{wording.outcomes(outcomes)} inside" if outcomes else ""
