"""The output of `spanledger budgets`: what each key has used, with the keys nearest their limits first."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from .._budgets import accounts
from .._budgets.accounts import BudgetStatus
from .._budgets.records import Record
from .._budgets.rules import limits_for
from .._core import windows
from .._core.budget import Budget, warning_shares
from .._core.outcome import format_use
from .._core.variants import Variants
from .._report.layout import ConsolePrinter, Gauge
from .._support import zones

_JSON_VERSION = 1
_STATUS_FIELDS = [field.name for field in fields(BudgetStatus)]
_status_values = attrgetter(*_STATUS_FIELDS)


class _ListedAccount(NamedTuple):
    """One key's record in the store, with the budget that gives its limits."""

    record: Record
    budget: Budget


class BudgetListing:
    """A store's records, sorted for printing as text or as JSON.

    A record whose limits are known neither from the settings nor from the store is left out. `left_out` counts those of
    them that have used something or have limits of their own.
    """

    def __init__(self, records: Sequence[Record], configured: Iterable[Variants]) -> None:
        configured_by_name = {variants[0].name: variants for variants in configured}

        # A record that does not hold its budget can borrow it from another key's record.
        stored_budgets = {}
        for record in records:
            if record.budget:
                stored_budgets[record.id.name, record.id.per, record.id.window] = record.budget

        self._now = time.time()
        self.left_out = 0
        self._accounts: list[_ListedAccount] = []
        for record in records:
            budget = accounts.budget_for(record, configured_by_name.get(record.id.name, ()))
            if budget is None:
                budget = stored_budgets.get((record.id.name, record.id.per, record.id.window))

            if budget is not None:
                self._accounts.append(_ListedAccount(record, budget))
            elif any(record.used) or record.overrides:
                self.left_out += 1

        # Sorting is stable, so keys that are equally near their limits stay in the order of their names.
        self._accounts.sort(key=lambda account: (account.record.id.name, account.record.id.key or ""))
        self._accounts.sort(key=_nearness_to_limit, reverse=True)

    def print_json(self) -> None:
        """Print one JSON object that has every limit of every key."""
        items = []
        for record, budget in self._accounts:
            for status in accounts.statuses(record, budget, self._now):
                items.append(dict(zip(_STATUS_FIELDS, _status_values(status), strict=True)))

        document = {"version": _JSON_VERSION, "budgets": items}
        sys.stdout.write(json.dumps(document, default=datetime.isoformat) + "\n")

    def show(self, printer: ConsolePrinter, *, top: int) -> None:
        """Print a block of gauges for each budget, with its first `top` keys, or with all of them if `top` is 0."""
        if not self._accounts:
            printer.say("No key has spent anything in the current windows.")
            return

        by_budget_name: dict[str, list[_ListedAccount]] = {}
        for account in self._accounts:
            by_budget_name.setdefault(account.record.id.name, []).append(account)

        for index, listed in enumerate(by_budget_name.values()):
            shown = listed[:top] if top else listed
            _show_gauges(printer, shown, self._now, blank_line_first=index > 0)
            if len(shown) < len(listed):
                printer.say(f"Showing {top:,} of {len(listed):,} keys. --top 0 shows all.", "dim")


def _nearness_to_limit(account: _ListedAccount) -> float:
    """Return the largest share that a key has used of any of its limits.

    An exhausted limit adds 1 to its share, so that a key that is being refused sorts before the others.
    """
    record, budget = account
    limits = limits_for(budget, record.overrides)
    nearness = 0.0
    for limit in limits:
        share = _share(record.used.of(limit.dimension), limit.max)
        if accounts.is_exhausted(record, limit, limits):
            share += 1
        nearness = max(nearness, share)
    return nearness


def _share(used: float, limit: float) -> float:
    """Return the share of a limit that is used. A limit of zero is always full."""
    return used / limit if limit else 1


def _show_gauges(
    printer: ConsolePrinter, listed: Sequence[_ListedAccount], now: float, *, blank_line_first: bool
) -> None:
    """Print one budget's title, and a gauge for each limit of each of these keys.

    Keys that differ in what the title says, such as their window's zone, get a title of their own.
    """
    gauges_by_title: dict[str, list[Gauge]] = {}
    for record, budget in listed:
        for status in accounts.statuses(record, budget, now):
            gauges_by_title.setdefault(_title(status, budget), []).append(_gauge(status, budget))

    for index, (title, gauges) in enumerate(gauges_by_title.items()):
        printer.gauges(title, gauges, apart=blank_line_first or index > 0)


def _title(status: BudgetStatus, budget: Budget) -> str:
    scope = "for all calls" if status.per == "all" else f"per {status.per}"
    title = f"{status.name}: {scope}"
    if status.window and status.resets_at:
        window = windows.describe(status.window, status.starts_on)
        title += f", {window}; resets at {_format_time(status.resets_at, status.timezone or 'UTC')}"
    if budget.tool_repeats is not None:
        title += f"; tool_repeats={budget.tool_repeats} in each turn"
    return title


def _gauge(status: BudgetStatus, budget: Budget) -> Gauge:
    share = _share(status.used, status.max)
    if status.exhausted:
        style = "red"
    elif share >= warning_shares(budget)[0]:
        style = "yellow"
    else:
        style = "green"

    figures = format_use(status.used, status.max, status.dimension)
    return Gauge(label=_label(status), share=share, figures=figures, note=_note(status), style=style)


def _label(status: BudgetStatus) -> str:
    if status.key:
        return status.key
    return "all" if status.per == "all" else "(no key)"


def _note(status: BudgetStatus) -> str:
    notes = []
    if status.exhausted:
        notes.append("exhausted" if status.action == "stop" else "exhausted, only alerts")

    if status.overridden and status.overridden_until:
        notes.append(f"own limit until {_format_time(status.overridden_until, 'UTC')}")
    elif status.overridden:
        notes.append("own limit")
    return ", ".join(notes)


def _format_time(moment: datetime, timezone: str) -> str:
    local = moment.astimezone(zones.named(timezone))
    return f"{local:%Y-%m-%d %H:%M} {timezone}"
