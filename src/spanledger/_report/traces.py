"""Assembles a linked tree: decides which of its spans are charged, and sums their spend upwards."""

from .charges import price_from_turn_totals
from .duplicates import OurCallIndex, PolledResponses, drop_relayed_duplicates, drop_third_party_duplicates
from .selection import Selection
from .span import MISSING, Span
from .spend import ModelSpend, add_up

# These are the values of `Span.severity`. When not all spans fit the call tree, the more severe get rows first.
_SEVERITY_UNFINISHED_TURN = 5  # also for a span that is missing or still running
_SEVERITY_BUDGET_EXHAUSTED = 4  # also for a budget that refused work
_SEVERITY_UNFINISHED_WORK = 3  # also for a host to which calls may have gone unseen
_SEVERITY_BUDGET_WARNING = 2
_SEVERITY_MINOR = 1  # for a failed attempt, or a call whose figures are not exact


def assemble(
    tree: list[Span], our_calls: OurCallIndex | None, polled: PolledResponses, selection: Selection
) -> Span | None:
    """Fill in a tree's totals and return its root, or None if nothing in the tree belongs in the report.

    Branches are pruned if they hold neither our spans nor spend, or are outside `selection`. `tree` has each span
    before those below it. `our_calls` is None if no other instrumentor has recorded a call.
    """
    has_third_party = False
    if our_calls is not None and any(span.third_party for span in tree):
        has_third_party = True
        drop_third_party_duplicates(tree, our_calls)
    superseded = polled.drop_duplicates(tree)
    drop_relayed_duplicates(tree, superseded)

    _inherit_from_parents(tree)
    if has_third_party:
        _price_third_party_calls(tree)

    selection.narrow(tree)
    _prune_and_sum(tree, selection)
    root = tree[0]
    return root if _belongs_in_report(root, selection) else None


def _inherit_from_parents(tree: list[Span]) -> None:
    """Give each span its outermost turn, its nearest tool, and the nearest value of each key and attribute."""
    for span in tree:
        parent = span.parent
        if parent is not None:
            span.turn = parent.turn
            span.tool = span.tool or parent.tool
            if span.group_values and parent.group_values:
                pairs = zip(span.group_values, parent.group_values, strict=True)
                span.group_values = tuple(inherited if own is None else own for own, inherited in pairs)
            elif parent.group_values:
                span.group_values = parent.group_values
            if span.keys and parent.keys:
                span.keys = parent.keys | span.keys
            elif parent.keys:
                span.keys = parent.keys

        if span.kind == "turn" and span.turn is None:
            span.turn = span


def _price_third_party_calls(tree: list[Span]) -> None:
    """Price the third-party calls in each turn from that turn's totals.

    Their spans had already ended when the ledger priced them, so their cost is recorded nowhere else.
    """
    calls_by_turn: dict[Span, list[Span]] = {}
    for span in tree:
        if span.charges and span.turn:
            calls_by_turn.setdefault(span.turn, []).append(span)

    for turn, calls in calls_by_turn.items():
        our_charges: list[ModelSpend] = []
        their_calls = []
        for call in calls:
            if call.kind:
                our_charges += call.charges
            else:
                their_calls.append(call)

        their_charges = [call.charges[0] for call in their_calls]
        priced = price_from_turn_totals(turn.stated_models, our_charges, their_charges)
        for call, charge in zip(their_calls, priced, strict=True):
            call.charges = (charge,)


def _prune_and_sum(tree: list[Span], selection: Selection) -> None:
    """Drop the children that do not belong, and set each span's total, size and severity, from the leaves up."""
    for span in reversed(tree):
        if span.charges:
            span.total = span.own_spend
        # Most spans are fine, and this test spares them a function call.
        if span.outcome != "completed" or (span.charges and not span.total.exact):
            span.severity = _own_severity(span)
        if not span.children:
            continue

        kept_children = []
        spends = [span.total]
        for child in span.children:
            if _belongs_in_report(child, selection):
                kept_children.append(child)
                spends.append(child.total)
                span.size += child.size
                if child.severity > span.severity:
                    span.severity = child.severity
                if child.unseen_hosts:
                    span.unseen_hosts = tuple(sorted({*span.unseen_hosts, *child.unseen_hosts}))
        span.children = kept_children
        span.total = add_up(spends)


def _belongs_in_report(span: Span, selection: Selection) -> bool:
    """Return whether a span has spend, has children left after pruning, or is itself selected."""
    if span.charges or span.children:
        return True
    return selection.keeps_without_spend(span)


def _own_severity(span: Span) -> int:
    """Return the severity of a span alone. Its total must not include its children yet."""
    unfinished = span.unfinished
    if span.running or (unfinished and span.kind in ("turn", MISSING)):
        return _SEVERITY_UNFINISHED_TURN

    if span.budget:
        if span.budget.state in ("exhausted", "refused"):
            return _SEVERITY_BUDGET_EXHAUSTED
        return _SEVERITY_BUDGET_WARNING

    if span.kind == "unseen":
        return _SEVERITY_UNFINISHED_WORK
    if unfinished:
        return _SEVERITY_MINOR if span.kind == "attempt" else _SEVERITY_UNFINISHED_WORK
    if span.charges and not span.total.exact:
        return _SEVERITY_MINOR
    return 0
