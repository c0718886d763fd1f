"""The figures of a report, apart from how they are shown: totals, groups, and the turns worth a look."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .span import MISSING, Span
from .spend import Spend, add_up
from .traces import walk


@dataclass
class Summary:
    """The calls, turns and budget spans of some traces, and their total."""

    roots: list[Span]
    skipped_lines: int = 0
    calls: list[Span] = field(init=False, default_factory=list)
    turns: list[Span] = field(init=False, default_factory=list)  # the outermost, whose spend does not overlap
    unfinished: list[Span] = field(init=False, default_factory=list)
    budgets: list[Span] = field(init=False, default_factory=list)
    missing_spans: int = field(init=False, default=0)
    total: Spend = field(init=False)

    def __post_init__(self) -> None:
        self.total = add_up(root.total for root in self.roots)
        for span in walk(self.roots):
            if span.charges:
                self.calls.append(span)
            elif span.budget:
                self.budgets.append(span)
            elif span.kind == MISSING:
                self.missing_spans += 1
            elif span.kind == "turn" and span.turn:
                if span.turn is span:
                    self.turns.append(span)
                    self.missing_spans += span.absent_calls
                # An inner turn is news only when the outermost one does not show the trouble.
                if span.unfinished and (span.turn is span or not span.turn.unfinished):
                    self.unfinished.append(span)
        self.turns = by_cost(self.turns)
        self.unfinished = by_cost(self.unfinished)

    @property
    def whole(self) -> bool:
        """False when the files show signs of lost spans."""
        return not (self.skipped_lines or self.missing_spans or self.faulted_turns)

    @property
    def faulted_turns(self) -> int:
        return sum(turn.faulted for turn in self.turns)

    def groups(self, by: str) -> list[tuple[str | None, Spend]]:
        """Spend by `model`, `turn`, `outcome` or the attribute that the reader kept, most costly first."""
        parts: defaultdict[str | None, list[Spend]] = defaultdict(list)
        for call in self.calls:
            for model, spend in call.charges:
                parts[model if by == "model" else _key(call, by)].append(spend)
        if by in ("turn", "outcome"):
            for turn in self.turns:  # also those that ended before their first call
                parts.setdefault(_key(turn, by), [])
        groups = [(key, add_up(parts[key])) for key in sorted(parts, key=lambda key: key or "")]
        return sorted(groups, key=lambda group: group[1].size, reverse=True)


def by_cost(spans: Iterable[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: span.total.size, reverse=True)


def _key(span: Span, by: str) -> str | None:
    if by in ("turn", "outcome"):
        if span.turn is None:
            return None
        return span.turn.turn_name if by == "turn" else span.turn.outcome
    return span.resource_value if span.value is None else span.value
