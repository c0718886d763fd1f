"""What `spanledger budgets` prints: the keys that are nearest their limits first."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import datetime
from operator import attrgetter, itemgetter

from .._budgets import accounts
from .._budgets.accounts import BudgetStatus
from .._budgets.records import Record
from .._budgets.rules import limits_for
from .._core.budget import Budget
from .._core.outcome import used_of
from .._core.variants import Variants
from .._report.layout import Gauge, Page

VERSION = 1
_FIELDS = [field.name for field in fields(BudgetStatus)]
_values_of = attrgetter(*_FIELDS)


class Listing:
    """Records with their budgets, in order. `unknown` counts those whose limits neither the settings nor they give."""

    def __init__(self, records: Sequence[Record], configured: Iterable[Variants]) -> None:
        by_name = {variants[0].name: variants for variants in configured}
        of_others = {record.id[:3]: record.budget for record in records if record.budget}
        self._rows: list[tuple[float, Record, Budget]] = []
        self.unknown = 0
        for record in records:
            if budget := accounts.budget_for(record, by_name.get(record.id.name, ())) or of_others.get(record.id[:3]):
                self._rows.append((_nearness(record, budget), record, budget))
            else:
                self.unknown += any(record.used) or bool(record.overrides)
        self._rows.sort(key=lambda row: (row[1].id.name, row[1].id.key or ""))
        self._rows.sort(key=itemgetter(0), reverse=True)

    def print_json(self) -> None:
        statuses = (status for _, record, budget in self._rows for status in accounts.statuses(record, budget))
        items = [dict(zip(_FIELDS, _values_of(status), strict=True)) for status in statuses]
        sys.stdout.write(json.dumps({"version": VERSION, "budgets": items}, default=datetime.isoformat) + "\n")

    def show(self, page: Page, top: int) -> None:
        if not self._rows:
            page.say("No key has spent anything in the current windows.")
            return
        by_budget: dict[str, list[tuple[Record, Budget]]] = {}
        for _, record, budget in self._rows:
            by_budget.setdefault(record.id.name, []).append((record, budget))
        for number, rows in enumerate(by_budget.values()):
            shown = [(status, row[1]) for row in rows[: top or None] for status in accounts.statuses(*row)]
            page.gauges(_title(shown[0][0]), [_gauge(*each) for each in shown], apart=number > 0)
            if top and len(rows) > top:
                page.say(f"Showing {top:,} of {len(rows):,} keys. --top 0 shows all.", "dim")


def _nearness(record: Record, budget: Budget) -> float:
    """A key that is being refused comes before one that merely has used more."""
    limits, nearest = limits_for(budget, record.overrides), 0.0
    for limit in limits:
        share = record.used.of(limit.dimension) / limit.max if limit.max else 1
        nearest = max(nearest, share + accounts.is_exhausted(record, limit, limits))
    return nearest


def _title(status: BudgetStatus) -> str:
    scope = "for all calls" if status.per == "all" else f"per {status.per}"
    window = f", each {status.window}; resets at {_utc(status.resets_at)}" if status.resets_at else ""
    return f"{status.name}: {scope}{window}"


def _gauge(status: BudgetStatus, budget: Budget) -> Gauge:
    share, notes = status.used / status.max if status.max else 1, []
    if status.exhausted:
        notes.append("exhausted" if status.action == "stop" else "exhausted, only alerts")
    if status.overridden:
        notes.append("own limit" + (f" until {_utc(status.overridden_until)}" if status.overridden_until else ""))
    label = status.key or ("all" if status.per == "all" else "(no key)")
    style = "red" if status.exhausted else "yellow" if share >= budget.warn_at else "green"
    return Gauge(label, share, used_of(status.used, status.max, status.dimension), ", ".join(notes), style)


def _utc(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
