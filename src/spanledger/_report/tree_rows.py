"""Chooses the rows of the call tree. What does not fit is summed into a row that says so."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from . import wording
from .layout import Row
from .span import Span
from .spend import add_up
from .summary import by_cost
from .traces import in_time, walk

MAX_DEPTH = 6  # Deeper than this, the tree's lines leave no room for names in 80 columns.
_ROWS_EACH = 6  # enough for a span to show why it was chosen
_NOUNS = {"turn": "turn", "model_call": "call", "tool_call": "tool call", "tool_round": "tool round", "step": "step"}


class Tree:
    """The call tree in at most `limit` rows."""

    def __init__(self, roots: Sequence[Span], limit: int) -> None:
        self.shown: set[Span] = set()
        self.rows = list(self._level(roots, limit, "", 0))

    def _level(self, spans: Sequence[Span], limit: int, guide: str, depth: int) -> Iterator[Row]:
        shares = _share(spans, limit)
        rest = [span for span in spans if span not in shares]
        chosen = [span for span in spans if span in shares]
        for span in chosen:
            last = span is chosen[-1] and not rest
            branch, below = ("", "") if not depth else ("└─ ", "   ") if last else ("├─ ", "│  ")
            children = span.children if shares[span] > 1 and depth < MAX_DEPTH else ()
            row = _row(span, folded=bool(span.children and not children))
            if children and depth + 1 >= MAX_DEPTH:
                children, between = _flatten(span)
                if between:
                    left_out = f"{wording.count(len(between), 'span')} in between left out"
                    row.note = wording.listed(row.note, left_out, _unfinished(between))
            row.guide, row.guide_below = guide + branch, guide + below + ("│" if children else "")
            self.shown.add(span)
            yield row
            if children:
                yield from self._level(children, shares[span] - 1, guide + below, depth + 1)
        if rest:
            row = _rest(rest, more=bool(chosen))
            row.guide, row.guide_below = (guide + "└─ ", guide + "   ") if depth else ("", "")
            yield row


def _share(spans: Sequence[Span], limit: int) -> dict[Span, int]:
    """Gives out `limit` rows. The alarming and the costly pick in turn, so that neither can crowd the other out."""
    if sum(span.size for span in spans) <= limit or len(spans) == 1:
        return {span: min(span.size, limit) for span in spans}
    costly = by_cost(spans)
    alarming = sorted((span for span in costly if span.alarm), key=lambda span: span.alarm, reverse=True)
    picks = dict.fromkeys(filter(None, chain.from_iterable(zip_longest(alarming[:limit], costly[:limit]))))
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
        notes.append(_trouble_below([span]) if not span.unfinished else None)
    # Inside a turn only trouble is spelt out, so that it stands out.
    outcome = span.outcome if span.unfinished or span.kind == "turn" or span.turn is None else None
    row = Row(span.name, span.total, outcome or "", wording.listed(*notes), style="bold" * (span.kind == "turn"))
    row.detail = f"+{wording.count(span.size - 1, 'span')}" if folded else ""
    return row


def _rest(spans: list[Span], *, more: bool) -> Row:
    kinds = {span.kind for span in spans}
    noun = _NOUNS.get(kinds.pop() or "", "span") if len(kinds) == 1 else "span"
    total = add_up(span.total for span in spans)
    finished = [span for span in spans if not span.unfinished]
    note = wording.listed(_unfinished(spans), _trouble_below(finished), wording.doubts(total))
    return Row(f"... {wording.count(len(spans), 'more ' * more + noun)}", total, note=note, style="dim")


def _unfinished(spans: Iterable[Span]) -> str:
    return wording.outcomes(span for span in spans if span.unfinished)


def _trouble_below(spans: list[Span]) -> str:
    hidden = _unfinished(span for span in walk(spans) if span.kind != "attempt")
    return hidden and f"{hidden} inside"
