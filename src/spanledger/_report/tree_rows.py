"""Chooses the rows of the call tree. What does not fit is summed into a row that says so."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from . import wording
from .layout import Row
from .linking import in_time, walk
from .span import Span
from .spend import Sum
from .summary import most_costly_first

MAX_DEPTH = 6  # Deeper than this, the tree's lines leave no room for names in 80 columns.
_ROWS_EACH = 6  # enough for a span to show why it was chosen
_NOUNS = {"turn": "turn", "model_call": "call", "tool_call": "tool call", "tool_round": "tool round", "step": "step"}


class _Rest:
    """The spans of one level that get no row of their own."""

    def __init__(self) -> None:
        self.count, self._total = 0, Sum()
        self._kinds: set[str | None] = set()
        self._unfinished: Counter[str] = Counter()
        self._inside: Counter[str] = Counter()

    def add(self, span: Span) -> None:
        self.count += 1
        self._total.add(span.total)
        self._kinds.add(span.kind)
        if span.unfinished:
            self._unfinished[span.outcome or ""] += 1
        elif span.alarm:
            self._inside += _unfinished_below(span)

    def row(self, *, more: bool) -> Row:
        noun = _NOUNS.get(next(iter(self._kinds)) or "", "span") if len(self._kinds) == 1 else "span"
        total = self._total.value
        note = wording.listed(wording.outcomes(self._unfinished), _inside(self._inside), wording.doubts(total))
        return Row(f"... {wording.count(self.count, 'more ' * more + noun)}", total, note=note, style="dim")


class Tree:
    """The call tree in at most `limit` rows. It keeps only the roots that may get one."""

    def __init__(self, limit: int) -> None:
        self._limit, self._rest = limit, _Rest()
        self._roots: list[Span] = []
        self.shown: set[Span] = set()

    def add(self, root: Span) -> None:
        self._roots.append(root)
        if len(self._roots) > 4 * self._limit + 100:
            kept = _picks(self._roots, self._limit + _ROWS_EACH)  # so many that they cannot all fit
            for dropped in self._roots:
                if dropped not in kept:
                    self._rest.add(dropped)
            self._roots = list(kept)

    def rows(self) -> list[Row]:
        """Call it once, after the last root."""
        return list(self._level(sorted(self._roots, key=in_time), self._limit, "", 0))

    def _level(self, spans: Sequence[Span], limit: int, guide: str, depth: int) -> Iterator[Row]:
        shares, rest = _share(spans, limit), _Rest() if depth else self._rest
        for span in spans:
            if span not in shares:
                rest.add(span)
        chosen = [span for span in spans if span in shares]
        for span in chosen:
            last = span is chosen[-1] and not rest.count
            branch, below = ("", "") if not depth else ("└─ ", "   ") if last else ("├─ ", "│  ")
            children = span.children if shares[span] > 1 and depth < MAX_DEPTH else ()
            row = _row(span, folded=bool(span.children and not children))
            if children and depth + 1 >= MAX_DEPTH:
                children, between = _flatten(span)
                if between:
                    left_out = f"{wording.count(len(between), 'span')} in between left out"
                    row.note = wording.listed(row.note, left_out, wording.outcomes(_unfinished(between)))
            row.guide, row.guide_below = guide + branch, guide + below + ("│" if children else "")
            self.shown.add(span)
            yield row
            if children:
                yield from self._level(children, shares[span] - 1, guide + below, depth + 1)
        if rest.count:
            row = rest.row(more=bool(chosen))
            row.guide, row.guide_below = (guide + "└─ ", guide + "   ") if depth else ("", "")
            yield row


def _picks(spans: Sequence[Span], limit: int) -> dict[Span, None]:
    """The alarming and the costly pick in turn, so that neither can crowd the other out."""
    costly = sorted(spans, key=most_costly_first)
    alarming = sorted((span for span in costly if span.alarm), key=lambda span: span.alarm, reverse=True)
    return dict.fromkeys(filter(None, chain.from_iterable(zip_longest(alarming[:limit], costly[:limit]))))


def _share(spans: Sequence[Span], limit: int) -> dict[Span, int]:
    """Gives out `limit` rows."""
    if sum(span.size for span in spans) <= limit or len(spans) == 1:
        return {span: min(span.size, limit) for span in spans}
    picks = _picks(spans, limit)
    # A few spans are all shown, if only as one row each. Of many, a few are shown in some depth.
    if len(spans) <= max(limit // 2, min(limit, 3)):
        shares, left = dict.fromkeys(picks, 1), limit - len(spans)
    else:
        shares, left = {}, limit - 1
        for span in picks:
            if left and len(shares) < max(limit // 3, 3):
                shares[span] = min(span.size, _ROWS_EACH, max(left // 2, 1))
                left -= shares[span]
    for most in (_ROWS_EACH, limit // 2, limit):
        for span, share in shares.items():
            extra = max(min(min(span.size, most) - share, left), 0)
            shares[span] += extra
            left -= extra
    return shares


def _flatten(top: Span) -> tuple[list[Span], list[Span]]:
    """The calls and leaves below `top`, which hold all its spend, and the spans in between."""
    found, between, stack = [], [], list(top.children)
    while stack:
        span = stack.pop()
        if span.charges or not span.children:
            found.append(span)
        else:
            between.append(span)
            stack.extend(span.children)
    return sorted(found, key=in_time), between


def _row(span: Span, *, folded: bool) -> Row:
    if span.budget:
        return Row("budget", outcome=span.budget.state or "", note=wording.budget(span.budget), across=True)
    notes: list[str | None] = [wording.cause(span)]
    if span.charges:
        notes.append(wording.call_marks(span))
    elif span.kind == "turn" or folded:
        notes.append(wording.doubts(span.total))
    if span.absent_calls:
        notes.append(f"{wording.count(span.absent_calls, 'call')} not in the file")
    if folded:
        notes.append(_inside(_unfinished_below(span)) if not span.unfinished else None)
    # Inside a turn only trouble is spelt out, so that it stands out.
    outcome = span.outcome if span.unfinished or span.kind == "turn" or span.turn is None else None
    row = Row(span.name, span.total, outcome or "", wording.listed(*notes), style="bold" * (span.kind == "turn"))
    row.detail = f"+{wording.count(span.size - 1, 'span')}" if folded else ""
    return row


def _unfinished(spans: Iterable[Span]) -> Counter[str]:
    return Counter(span.outcome or "" for span in spans if span.unfinished)


def _unfinished_below(top: Span) -> Counter[str]:
    return _unfinished(span for span in walk([top]) if span.kind != "attempt")


def _inside(outcomes: Counter[str]) -> str:
    return f"{wording.outcomes(outcomes)} inside" if outcomes else ""
