"""Collects the figures of a report, apart from how they are shown. It keeps no more of the spans than will be shown."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .._support.text import counted
from . import wording
from .grouping import Grouping, key_for_attribute
from .groups import GroupTotals
from .linking import walk
from .missing import MissingCalls
from .reader import TraceReader
from .skipped import SkippedInput
from .span import MISSING, BudgetEvent, Span
from .spend import Spend, SpendSum

_MIN_ID_DIGITS = 8
_ID_DIGITS_STEP = 4
_SPARE_TURNS = 100  # So many turns gather beyond twice a list's limit, so that it is not sorted for each turn.


@dataclass(slots=True)
class TurnFigures:
    """The facts that a list of turns shows of one turn, without the tree below it."""

    trace_id: str
    span_id: str
    start: int
    duration: int | None
    name: str
    outcome: str | None
    reason: str | None
    cause: str  # the reason, as it is worded for people
    total: Spend
    whole: bool  # The turn counted every call that it made, and the files hold them all.
    unseen_hosts: tuple[str, ...]
    handoff_gaps: tuple[str, ...]
    keys: dict[str, str]  # by the names that `--by` and `--where` know them by

    @classmethod
    def of(cls, span: Span) -> "TurnFigures":
        is_absent = span.running or span.kind == MISSING
        return cls(
            trace_id=span.trace_id,
            span_id=span.span_id,
            start=span.start,
            duration=span.duration,
            name=span.turn_name or span.name,
            outcome=span.outcome,
            reason=span.reason,
            cause=wording.cause(span),
            total=span.total,
            whole=not (span.absent_calls or span.unseen_hosts or span.faulted or span.handoff_gaps or is_absent),
            unseen_hosts=span.unseen_hosts,
            handoff_gaps=span.handoff_gaps,
            keys=keys_of(span),
        )


def keys_of(span: Span) -> dict[str, str]:
    """Return a span's keys. An outermost turn also gets those that all its calls share, as it may be absent itself."""
    keys = span.keys or {}
    if span.turn is span or span.kind == MISSING:
        calls_keys = [call.keys or {} for call in walk([span]) if call.charges]
        if calls_keys and calls_keys[0] != keys:
            shared = set(calls_keys[0].items()).intersection(*(each.items() for each in calls_keys))
            keys = dict(shared) | keys
    return {key_for_attribute(name): keys[name] for name in sorted(keys)}


def most_costly_first(item: Span | TurnFigures) -> tuple[int, int, int, str]:
    """Return a sort key that puts the highest cost first. Items without a price are ordered by their tokens."""
    return -item.total.cost, -item.total.tokens, item.start, item.span_id


class CostliestTurns:
    """The `limit` most costly of any number of turns, or all of them if `limit` is None."""

    def __init__(self, limit: int | None) -> None:
        self.count = 0  # of all turns that were added
        self._limit = limit
        self._candidates: list[TurnFigures] = []
        self._best_dropped: TurnFigures | None = None  # No turn that ranks below this one can be shown.

    def add(self, turn: Span) -> None:
        self.count += 1
        if self._limit == 0:
            return
        if self._best_dropped is not None and most_costly_first(turn) > most_costly_first(self._best_dropped):
            return

        self._candidates.append(TurnFigures.of(turn))
        if self._limit is not None and len(self._candidates) > 2 * self._limit + _SPARE_TURNS:
            self._candidates.sort(key=most_costly_first)
            self._best_dropped = self._candidates[self._limit]
            del self._candidates[self._limit :]

    @property
    def items(self) -> list[TurnFigures]:
        """The turns to show, most costly first."""
        return sorted(self._candidates, key=most_costly_first)[: self._limit]


class BudgetSpan(NamedTuple):
    """A budget event, with the time and the ids of its span."""

    start: int
    trace_id: str
    span_id: str
    event: BudgetEvent


class Summary:
    """A report's totals, its groups and the turns worth a look. Trees must be added in the order of their trace ids.

    `groups` and `turns` are the numbers of groups and of turns that will be shown; None stands for all groups.
    `all_trouble` keeps every unfinished turn and every budget span.
    """

    def __init__(self, grouping: Grouping, *, groups: int | None, turns: int, all_trouble: bool = False) -> None:
        self.groups = GroupTotals(grouping, max_shown=groups)
        self.calls = 0
        self.spans = 0
        self.missing_spans = 0
        self.unseen_hosts: set[str] = set()
        self.skipped = SkippedInput()
        self.missing = MissingCalls()
        self.repriced = RepricedCalls()
        self.id_digits = _MIN_ID_DIGITS  # So many digits of a trace id are enough to tell the traces apart.

        # These count only the outermost turns, whose spend does not overlap.
        self.turns = CostliestTurns(turns)
        self.outcomes: Counter[str] = Counter()
        self.faulted_turns = 0
        self.running_turns = 0
        self.handoff_gaps: Counter[str] = Counter()  # how many turns have each
        self.over_budget_turns = 0

        self.unfinished = CostliestTurns(None if all_trouble else turns)
        self.budget_counts: Counter[tuple[str, str, str]] = Counter()  # by state, name and dimension
        self.budget_spans: list[BudgetSpan] = []  # only with `all_trouble`

        self._keeps_budget_spans = all_trouble
        self._total = SpendSum()
        self._previous_trace_id = ""

    @property
    def total(self) -> Spend:
        return self._total.value

    @property
    def whole(self) -> bool:
        """Whether nothing of the input was skipped, and the files show no sign of lost, unseen or running work."""
        has_lost_work = self.missing or self.missing_spans or self.faulted_turns or self.handoff_gaps
        return not (self.skipped or has_lost_work or self.unseen_hosts or self.running_turns)

    def note_losses(self, reader: TraceReader) -> None:
        """Take over what the reader has skipped of its files, and which calls they lack."""
        self.skipped = reader.files.skipped
        self.missing = reader.missing

    def turn_lists(self) -> dict[str, CostliestTurns]:
        """Return the lists of turns that reports for people show, by title."""
        return {"Most costly turns": self.turns, "Unfinished turns": self.unfinished}

    def add(self, root: Span) -> None:
        self._total.add(root.total)
        self.spans += root.size
        self.unseen_hosts.update(root.unseen_hosts)

        # The ids come sorted, so the previous id is the one that shares the longest prefix with this one.
        if root.trace_id != self._previous_trace_id:
            while self._previous_trace_id.startswith(root.trace_id[: self.id_digits]):
                self.id_digits += _ID_DIGITS_STEP
            self._previous_trace_id = root.trace_id

        for span in walk([root]):
            if span.charges:
                self.calls += 1
                self.groups.add(span)
                if span.repriced:
                    self.repriced.add(span)
            elif span.kind == "turn":
                self._add_turn(span)
            elif span.budget:
                event = span.budget
                self.budget_counts[event.state or "event", event.name or "budget", event.dimension or "?"] += 1
                if self._keeps_budget_spans:
                    self.budget_spans.append(BudgetSpan(span.start, span.trace_id, span.span_id, event))
            elif span.kind == MISSING:
                self.missing_spans += 1

    def _add_turn(self, turn: Span) -> None:
        outermost = turn.turn
        assert outermost is not None

        if turn is outermost:
            self.turns.add(turn)
            self.groups.add_turn(turn)
            self.outcomes[turn.outcome or "unknown"] += 1
            self.missing_spans += turn.absent_calls
            self.faulted_turns += turn.faulted
            self.running_turns += turn.running
            if turn.handoff_gaps:
                self.handoff_gaps.update(turn.handoff_gaps)
            self.over_budget_turns += turn.over_budget

        # An unfinished inner turn is listed only if its outermost turn does not show the trouble.
        if turn.unfinished and (turn is outermost or not outermost.unfinished):
            self.unfinished.add(turn)


class RepricedCalls:
    """The counts of what `--reprice` has done to a report's calls."""

    def __init__(self) -> None:
        self.changed_calls = 0
        self.cost_change = 0
        self._kept_calls = 0
        self._assumed_ordinary_calls = 0

    def add(self, call: Span) -> None:
        assert call.repriced
        change = call.own_spend.cost - call.repriced.recorded_cost
        self.cost_change += change
        self.changed_calls += abs(change) > 1  # A difference of one picodollar does not count.
        self._kept_calls += call.repriced.kept
        self._assumed_ordinary_calls += call.repriced.assumed_ordinary

    def warnings(self) -> Iterable[str]:
        if self._kept_calls:
            calls = counted(self._kept_calls, "call")
            yield f"--reprice could not price {calls}, so the recorded cost stays. Give the prices with --config."
        if self._assumed_ordinary_calls:
            calls = counted(self._assumed_ordinary_calls, "call")
            yield (
                f"--reprice took {calls} from the first release as ordinary ones. Such "
                "spans do not record a stated cost, a region, fees, or tiers other than OpenAI's."
            )
