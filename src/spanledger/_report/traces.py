"""Decides which spans of a tree are charged, and sums their spend upwards."""

from .duplicates import OurCalls, Polls, drop_repeated_charges
from .period import ALL_TIME, Period
from .span import MISSING, Span
from .spend import add_up, share_of_stated


def assemble(order: list[Span], ours: OurCalls | None, polls: Polls, period: Period) -> Span | None:
    """The root of a tree, without the branches that hold neither our spans nor spend, or that are out of `period`.

    `order` has each span before those below it. `ours` is `None` if no other instrumentor has recorded a call.
    """
    if has_third_party := ours and any(span.third_party for span in order):
        drop_repeated_charges(order, ours)
    polls.drop_repeated(order)
    _inherit(order)
    if has_third_party:
        _price_third_party_calls(order)
    for span in order if period != ALL_TIME else ():
        if span.charges and not period.has(span.start):
            span.leave_out()
    _sum_upwards(order, period)
    return order[0] if _matters(order[0], period) else None


def _inherit(order: list[Span]) -> None:
    for span in order:
        if parent := span.parent:
            span.turn, span.tool = parent.turn, span.tool or parent.tool
            if span.values and parent.values:
                pairs = zip(span.values, parent.values, strict=True)
                span.values = tuple(above if own is None else own for own, above in pairs)
            elif parent.values:
                span.values = parent.values
        if span.kind == "turn" and not span.turn:
            span.turn = span


def _price_third_party_calls(order: list[Span]) -> None:
    """Their spans had ended when the ledger priced them, so the cost stands only in their turn's totals."""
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


def _sum_upwards(order: list[Span], period: Period) -> None:
    for span in reversed(order):
        if span.charges:
            span.total = span.own_spend
        if span.outcome != "completed" or (span.charges and not span.total.exact):
            span.alarm = _alarm(span)
        if span.children:
            kept, spends = [], [span.total]
            for child in span.children:
                if _matters(child, period):
                    kept.append(child)
                    spends.append(child.total)
                    span.size += child.size
                    if child.alarm > span.alarm:
                        span.alarm = child.alarm
            span.children, span.total = kept, add_up(spends)


def _matters(span: Span, period: Period) -> bool:
    return bool(span.charges or span.children or (span.kind and period.start <= span.start < period.end))


def _alarm(span: Span) -> int:
    """Before its total includes what is below it."""
    if (unfinished := span.unfinished) and span.kind in ("turn", MISSING):
        return 5
    if span.budget:
        return 4 if span.budget.state in ("exhausted", "refused") else 2
    if unfinished:
        return 1 if span.kind == "attempt" else 3
    return 1 if span.charges and not span.total.exact else 0
