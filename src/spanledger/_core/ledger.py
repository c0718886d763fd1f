"""Defines the ledger, which is a turn's append-only record of calls, and the running totals that come from it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from .._support import count_dropped
from .facts import Usage

MAX_EVENTS = 4096
MAX_MODELS = 64
OTHER_MODELS = "(other)"
CHARGE = "charge"  # the operation of an entry for a cost that the app added itself

Source = Literal["provider", "estimated", "cache", "none", "unmetered"]

Gap = Literal["no_shared_store", "outage", "unacknowledged", "still_running", "unmatched_usage"]
"""Why the totals of work that was handed to another process have not come back. `Report.handoff_gaps` explains each."""

Sums = dict[str, int]
"""The figures of a `Totals` by name, or a change in them. A cost of None is left out."""
_SUMMED = (
    "input", "output", "cache_read", "cache_write", "reasoning", "estimated_tokens", "cost", "model_calls",
    "tool_calls", "tool_rounds", "estimated_calls", "unpriced_calls", "uncertain_calls", "in_flight",
)  # fmt: skip


class Charge(NamedTuple):
    """The usage and the cost of one model in a call. Most calls bill only one model."""

    model: str
    usage: Usage
    cost: int | None  # in picodollars, or None if the model has no price
    exact: bool = True  # false if `cost` leaves out something that has no rate


class Entry(NamedTuple):
    """The ledger's record of one finished model call, or of one of the app's own charges."""

    source: Source
    charges: Sequence[Charge]
    counted: bool  # whether the call counts in `model_calls`
    uncertain: bool = False  # whether an earlier attempt may have been billed
    path: str = ""
    depth: int = 0
    operation: str = ""
    provider: str | None = None
    model: str | None = None
    response_id: str | None = None
    request_id: str | None = None
    http_status: int | None = None
    finish_reason: str | None = None
    outcome: str = "completed"
    tool: str | None = None  # the name of the nearest tool that the call was made in


class CalleeSpend(NamedTuple):
    """What another process has spent on our work since we last heard from it."""

    sums: Sums
    by_model: Mapping[str, Sums]
    entries: Sequence[Entry]
    dropped_events: int  # how many further entries it has had


class Totals:
    """The running sums of the calls and tools below a span.

    The starting values are class attributes, so that making an instance costs nothing.
    """

    input = 0
    output = 0
    cache_read = 0
    cache_write = 0
    reasoning = 0
    estimated_tokens = 0
    cost: int | None = None  # in picodollars, or None until something has been priced

    model_calls = 0
    tool_calls = 0
    tool_rounds = 0
    estimated_calls = 0
    unpriced_calls = 0
    uncertain_calls = 0
    in_flight = 0

    has_calls = False  # true after a call of any kind, including cache hits and embeddings
    faulted = False  # A fault of ours may have left something out.
    untraced = False  # No client was traced, so only another instrumentor could have shown a call.
    unseen_hosts: tuple[str, ...] = ()  # the model hosts that were reached by a way that we do not read, in order
    handoff_gaps: tuple[Gap, ...] = ()  # why work that was handed to other processes may be missing, in order
    _gap_counts: Counter[Gap] | None = None  # how many hand-offs have each gap

    @property
    def exact(self) -> bool:
        """Whether the sums are known to be complete, with no estimate in them."""
        if self.unseen_hosts or self.handoff_gaps or (self.untraced and not self.model_calls):
            return False
        return not any((self.estimated_calls, self.unpriced_calls, self.uncertain_calls, self.in_flight, self.faulted))

    def begin_call(self, counted: bool) -> None:
        """Count a call that is in flight, although its usage is still unknown."""
        self.has_calls = True
        self.in_flight += 1
        self.model_calls += counted

    def end_call(self, counted: bool) -> None:
        """Stop counting a call as in flight. `add` counts the finished call."""
        self.in_flight -= 1
        self.model_calls -= counted

    def add(self, entry: Entry, charges: Sequence[Charge] | None = None) -> None:
        """Add a finished call to the sums. If `charges` is given, only those of the call's charges are added."""
        is_estimated = entry.source == "estimated"
        self.has_calls = True
        self.model_calls += entry.counted
        self.estimated_calls += is_estimated
        self.uncertain_calls += entry.uncertain

        is_unpriced = False
        for _, usage, cost, exact in charges or entry.charges:
            if is_estimated:
                self.estimated_tokens += usage.input + usage.output
            else:
                self.input += usage.input
                self.output += usage.output
                self.cache_read += usage.cache_read
                self.cache_write += usage.cache_write
                self.reasoning += usage.reasoning
            if cost is None or not exact:
                is_unpriced = True
            if cost is not None:
                self.cost = (self.cost or 0) + cost
        self.unpriced_calls += is_unpriced

    def sums(self) -> Sums:
        """Return the figures that have been set."""
        figures = vars(self)
        return {name: figures[name] for name in _SUMMED if name in figures}

    def add_sums(self, sums: Sums) -> None:
        for name in _SUMMED:
            if name in sums:
                setattr(self, name, (getattr(self, name) or 0) + sums[name])
        if sums.get("model_calls") or "cost" in sums:
            self.has_calls = True

    def add_callee_spend(self, spend: CalleeSpend) -> None:
        self.add_sums(spend.sums)
        if spend.entries:
            self.has_calls = True

    def merge(self, other: "Ledger") -> None:
        """Take in all that has been recorded in another ledger."""
        self.add_sums(other.sums())
        self.has_calls |= other.has_calls
        self.faulted |= other.faulted
        if other.unseen_hosts:
            self.add_unseen_hosts(other.unseen_hosts)
        changes = other._gap_counts
        if changes:
            self.change_gaps(added=changes.elements(), removed=(-changes).elements())

    def change_gaps(self, *, added: Iterable[Gap], removed: Iterable[Gap]) -> None:
        """Record a change in the gaps of one hand-off."""
        counts = self._gap_counts or Counter()
        counts.update(added)
        counts.subtract(removed)
        self._gap_counts = counts
        self.handoff_gaps = tuple(sorted(gap for gap, count in counts.items() if count > 0))

    def add_unseen_hosts(self, hosts: Iterable[str]) -> None:
        self.unseen_hosts = tuple(sorted({*self.unseen_hosts, *hosts}))


class Ledger(Totals):
    """A turn's totals, with each entry and the totals of each model.

    Past `MAX_EVENTS` entries or `MAX_MODELS` models it drops detail, but the totals stay exact.
    """

    dropped_events = 0

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.by_model: dict[str, Totals] = {}

    def add(self, entry: Entry, charges: Sequence[Charge] | None = None) -> None:
        """Record a finished call. A ledger always takes the whole call, so it ignores `charges`."""
        super().add(entry)
        self._keep((entry,))

        if len(entry.charges) == 1:
            self._totals_of(entry.charges[0].model).add(entry)
            return

        charges_by_model: dict[str, list[Charge]] = {}
        for charge in entry.charges:
            charges_by_model.setdefault(charge.model, []).append(charge)
        for model, model_charges in charges_by_model.items():
            self._totals_of(model).add(entry, model_charges)

    def add_callee_spend(self, spend: CalleeSpend) -> None:
        super().add_callee_spend(spend)
        for model, sums in spend.by_model.items():
            self._totals_of(model).add_sums(sums)
        self._keep(spend.entries)
        self.dropped_events += spend.dropped_events

    def merge(self, other: "Ledger") -> None:
        super().merge(other)
        for model, totals in other.by_model.items():
            self._totals_of(model).add_sums(totals.sums())
        self._keep(other.entries)
        self.dropped_events += other.dropped_events

    def _keep(self, entries: Sequence[Entry]) -> None:
        room = MAX_EVENTS - len(self.entries)
        self.entries += entries[:room]

        excess = len(entries) - room
        if excess > 0:
            self.dropped_events += excess
            count_dropped("ledger_events", excess)

    def _totals_of(self, model: str) -> Totals:
        if model not in self.by_model and len(self.by_model) >= MAX_MODELS:
            count_dropped("models")
            model = OTHER_MODELS
        if model not in self.by_model:
            self.by_model[model] = Totals()
        return self.by_model[model]


def change_in(before: Sums, after: Sums) -> Sums:
    """Return what has been added to some figures."""
    return {name: figure - before.get(name, 0) for name, figure in after.items()}
