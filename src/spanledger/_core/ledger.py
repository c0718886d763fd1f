"""The append-only record of a turn, and the running totals that come from it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._support import drop
from .facts import Usage

MAX_EVENTS = 4096
MAX_MODELS = 64
OTHER_MODELS = "(other)"
CHARGE = "charge"  # the operation of a cost that is the app's own

Source = Literal["provider", "estimated", "cache", "none", "unmetered"]


class Charge(NamedTuple):
    """One model's part of a call. `cost` is `None` when the model has no price."""

    model: str
    usage: Usage
    cost: int | None
    exact: bool = True  # false when `cost` leaves out something that has no rate


class Entry(NamedTuple):
    """One finished model call, or one of the app's own charges."""

    source: Source
    charges: Sequence[Charge]
    counted: bool  # as one of `model_calls`
    uncertain: bool = False  # an earlier attempt may have been billed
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
    tool: str | None = None  # the nearest that it was made in


class Totals:
    """The running sums of the calls and tools below a span."""

    input = output = cache_read = cache_write = reasoning = estimated_tokens = 0
    model_calls = tool_calls = tool_rounds = 0
    estimated_calls = unpriced_calls = uncertain_calls = in_flight = 0
    cost: int | None = None
    has_calls = False  # of any sort, cache hits and embeddings too
    faulted = False  # a fault of ours may have left something out
    untraced = False  # no client was traced, so only another instrumentor could have shown a call

    @property
    def exact(self) -> bool:
        if self.untraced and not self.model_calls:
            return False
        return not any((self.estimated_calls, self.unpriced_calls, self.uncertain_calls, self.in_flight, self.faulted))

    def begin_call(self, counted: bool) -> None:
        """A call that is in flight already counts, though its usage is still unknown."""
        self.has_calls = True
        self.in_flight += 1
        self.model_calls += counted

    def end_call(self, counted: bool) -> None:
        self.in_flight -= 1
        self.model_calls -= counted

    def add(self, entry: Entry, charges: Sequence[Charge] | None = None) -> None:
        """Add a call, or only `charges` of it."""
        estimated, unpriced = entry.source == "estimated", False
        self.has_calls = True
        self.model_calls += entry.counted
        self.estimated_calls += estimated
        self.uncertain_calls += entry.uncertain
        for _, usage, cost, exact in charges or entry.charges:
            if estimated:
                self.estimated_tokens += usage.input + usage.output
            else:
                self.input += usage.input
                self.output += usage.output
                self.cache_read += usage.cache_read
                self.cache_write += usage.cache_write
                self.reasoning += usage.reasoning
            unpriced = unpriced or cost is None or not exact
            if cost is not None:
                self.cost = (self.cost or 0) + cost
        self.unpriced_calls += unpriced


class Ledger(Totals):
    """Totals with their breakdown. Past its bounds it drops detail, and the totals stay exact."""

    dropped_events = 0

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.by_model: dict[str, Totals] = {}

    def add(self, entry: Entry, charges: Sequence[Charge] | None = None) -> None:
        super().add(entry)
        if len(self.entries) < MAX_EVENTS:
            self.entries.append(entry)
        else:
            self.dropped_events += 1
            drop("ledger_events")
        if len(entry.charges) == 1:
            self._of(entry.charges[0].model).add(entry)
            return
        for model in dict.fromkeys(charge.model for charge in entry.charges):
            self._of(model).add(entry, [charge for charge in entry.charges if charge.model == model])

    def _of(self, model: str) -> Totals:
        if model not in self.by_model and len(self.by_model) >= MAX_MODELS:
            drop("models")
            model = OTHER_MODELS
        if model not in self.by_model:
            self.by_model[model] = Totals()
        return self.by_model[model]
