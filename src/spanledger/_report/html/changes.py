"""Builds the chart of a comparison, in which each change is a bar of its three parts."""

from collections.abc import Iterator, Sequence

from .. import wording
from ..compare.comparison import Breakdown, Change
from ..compare.result import PART_MEANINGS, ComparisonResult, describe_inexact_calls, describe_turns
from .markup import Markup, tag
from .sections import section


def render_changes(result: ComparisonResult, rows: int) -> Markup:
    """Return the section "What changed". All its bars have one scale, with falls to the left and rises to the right."""
    shown = result.shown(rows)
    axis = _Axis([result.total, *(change for _, changes in shown for change in changes)])

    content = [tag("h2", result.headline()), tag("ol", _item(result, None, result.total, axis))]
    for breakdown, changes in shown:
        if changes:
            content.append(tag("h4", breakdown.title))
            content.append(tag("ol", [_item(result, breakdown, change, axis) for change in changes]))
            content.append(tag("p.muted", result.describe_rest(breakdown, len(changes))))
    content += [tag("p.muted", note) for note in result.notes]

    legend = [tag("span", tag(f"i.{name}"), f"{name}: {meaning} ") for name, meaning in PART_MEANINGS.items()]
    return section("What changed", tag("div.changes", content), hint=legend, anchor="changes")


class _Axis:
    """The horizontal axis, which is just long enough for the largest fall and the largest rise."""

    def __init__(self, changes: Sequence[Change]) -> None:
        known = [change.parts for change in changes if change.is_known]
        self._largest_fall = max((-sum(min(part, 0) for part in parts) for parts in known), default=0)
        largest_rise = max((sum(max(part, 0) for part in parts) for parts in known), default=0)
        self._length = self._largest_fall + largest_rise or 1

    def position(self, amount: int) -> str:
        return self.length(self._largest_fall + amount)

    def length(self, amount: int) -> str:
        return f"{abs(amount) / self._length:.2%}"


def _item(result: ComparisonResult, breakdown: Breakdown | None, change: Change, axis: _Axis) -> Markup:
    amount, *parts = result.format_amounts(change, breakdown)
    part_labels = [f"{name} {part}" for name, part in zip(PART_MEANINGS, parts, strict=True)]
    turns = describe_turns(change)
    facts = wording.listed(
        change.status,
        f"{result.format_cost(change.before.spend)} to {result.format_cost(change.after.spend)}",
        turns and f"{turns} turns",
        *part_labels,
        describe_inexact_calls(change),
    )

    pieces = _pieces(change, part_labels, axis) if change.is_known else None
    zero_line = tag("u", style=f"left:{axis.position(0)}")
    return tag(
        "li",
        tag("span.name", change.label, title=change.label),
        tag("div.track", pieces, zero_line, role="img", aria_label=wording.listed(*part_labels)),
        tag("b", amount),
        tag("small", facts),
    )


def _pieces(change: Change, labels: Sequence[str], axis: _Axis) -> Iterator[Markup]:
    """Yield a piece of the bar for each part, stacked outwards from zero."""
    left_end = 0
    right_end = 0
    for name, part, label in zip(PART_MEANINGS, change.parts, labels, strict=True):
        if part > 0:
            start = right_end
            right_end += part
        elif part < 0:
            left_end += part
            start = left_end
        else:
            continue
        yield tag(f"i.{name}", style=f"left:{axis.position(start)};width:{axis.length(part)}", title=label)
