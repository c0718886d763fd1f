"""A turn's ledger as the app sees it: frozen values that pickle and convert to JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .facts import PICO
from .failure import Failure
from .ledger import Entry, Ledger, Source, Totals
from .outcome import Ending, Outcome, Reason, explain

VERSION = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageTotals:
    """Token counts are the provider's own. `cost_usd` includes estimates, and is `None` when nothing was priced."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    estimated_tokens: int
    cost_usd: float | None
    model_calls: int
    tool_calls: int
    tool_rounds: int
    estimated_calls: int
    unpriced_calls: int
    exact: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetUse:
    """One limit of one budget. `used` and `left` are `None` for a shared one whose store has not been read."""

    name: str
    per: str
    key: str | None
    action: str
    dimension: str
    used: float | None
    max: float
    left: float | None
    exhausted: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """One model call or charge. `path` is that of its span, and `parent` that of the span above it."""

    path: str
    parent: str | None
    depth: int
    operation: str
    provider: str | None
    model: str | None
    response_id: str | None
    request_id: str | None
    http_status: int | None
    finish_reason: str | None
    outcome: str
    source: Source
    usage: UsageTotals


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What a turn spent and how it ended. `outcome` is `None` while it runs and nothing has stopped it."""

    name: str
    outcome: Outcome | None
    completed: bool
    reason: Reason | None
    error_type: str | None
    failure: Failure | None
    usage: UsageTotals
    by_model: Mapping[str, UsageTotals]
    budgets: Sequence[BudgetUse]
    dropped_events: int
    notice: str | None
    """Why the turn is not verified complete, for an app that has already shown the text. `None` if it completed."""
    _entries: Sequence[Entry] = field(repr=False)

    @property
    def events(self) -> tuple[Event, ...]:
        """Each model call and charge, in the order of the call tree."""
        return tuple(map(_event, self._in_order()))

    def _in_order(self) -> list[Entry]:
        return sorted(self._entries, key=lambda entry: [*map(int, entry.path.split("."))])

    def __str__(self) -> str:
        """Its receipt."""
        from .._report import turn_receipt  # Only here, so that an app loads it only if it prints one.

        return turn_receipt.as_text(self, self._in_order())

    def _repr_html_(self) -> str:
        from .._report import turn_receipt

        return turn_receipt.as_html(self, self._in_order())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def present(self, text: str) -> str:
        """`text` itself if the turn completed. Otherwise our notice, then `text` as a progress summary."""
        if self.notice is None:
            return text
        if not text:
            return self.notice
        return f"{self.notice}\n\nProgress summary (the model's words, not a final answer):\n{text}"

    def to_dict(self) -> dict[str, Any]:
        plain = ("name", "outcome", "completed", "reason", "error_type", "notice", "dropped_events")
        return {
            "v": VERSION,
            **{name: getattr(self, name) for name in plain},
            "failure": self.failure and self.failure.to_dict(),
            "usage": asdict(self.usage),
            "by_model": {model: asdict(usage) for model, usage in self.by_model.items()},
            "budgets": [asdict(budget) for budget in self.budgets],
            "events": [asdict(event) for event in self.events],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())


def report(name: str, ending: Ending | None, ledger: Ledger, budgets: Sequence[BudgetUse]) -> Report:
    completed = ending is not None and ending.outcome == "completed"
    why = explain(ending) if ending and not completed else "it is still running"
    return Report(
        name=name,
        outcome=ending.outcome if ending else None,
        completed=completed,
        reason=ending.reason if ending else None,
        error_type=ending.error_type if ending else None,
        failure=ending.failure if ending else None,
        usage=_usage(ledger),
        by_model={model: _usage(totals) for model, totals in sorted(ledger.by_model.items())},
        budgets=tuple(budgets),
        dropped_events=ledger.dropped_events,
        notice=None if completed else f"This task is not verified complete: {why}.",
        _entries=tuple(ledger.entries),
    )


def _usage(totals: Totals) -> UsageTotals:
    return UsageTotals(
        input_tokens=totals.input,
        output_tokens=totals.output,
        cache_read_tokens=totals.cache_read,
        cache_write_tokens=totals.cache_write,
        reasoning_tokens=totals.reasoning,
        estimated_tokens=totals.estimated_tokens,
        cost_usd=None if totals.cost is None else totals.cost / PICO,
        model_calls=totals.model_calls,
        tool_calls=totals.tool_calls,
        tool_rounds=totals.tool_rounds,
        estimated_calls=totals.estimated_calls,
        unpriced_calls=totals.unpriced_calls,
        exact=totals.exact,
    )


def _event(entry: Entry) -> Event:
    totals = Totals()
    totals.add(entry)
    facts = {name: value for name, value in entry._asdict().items() if name in Event.__slots__}
    return Event(**facts, parent=entry.path.rpartition(".")[0] or None, usage=_usage(totals))
