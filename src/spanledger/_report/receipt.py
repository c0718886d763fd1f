"""Reports for people: the receipt, grouped spend, and the turns worth a look."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from . import wording
from .layout import Page, Row, Table, decimals_for, money
from .reader import BadInput, Reader
from .span import Span
from .spend import add_up
from .summary import Summary
from .traces import assemble
from .tree_rows import Tree

TREE_ROWS = 36
MODEL_ROWS = 8
BUDGET_LINES = 4
NO_CALLS = "spanledger: no model calls were traced."
_NOT_SET = "(not set)"


def print_receipt(path: Path, console: Console) -> Summary | None:
    """Prints the receipt for a file. A bad file costs the receipt, and never raises."""
    page, reader = Page(console), Reader()
    try:
        reader.read(path)
    except BadInput as error:
        page.say_unbroken(f"spanledger: no receipt: {error}", "red")
        return None
    show_receipt(page, summary := Summary(assemble(reader.traces), reader.skipped_lines))
    page.complain(reader.warnings, "yellow")
    return summary


def show_receipt(page: Page, summary: Summary, *, rows: int = TREE_ROWS, turns: int = 0) -> None:
    """With `turns`, also lists that many of the most costly and of the unfinished turns, with their trace ids."""
    if not summary.calls:
        page.say_unbroken(NO_CALLS)
        return
    tree = Tree(summary.roots, rows)
    _headline(page, summary)
    page.tables([Table("Calls", tree.rows), _groups(summary, "model", MODEL_ROWS), *_turn_lists(summary, turns)])
    notes = [] if tree.shown.issuperset(summary.budgets) else list(_budgets(summary))
    if (spans := sum(root.size for root in summary.roots)) > len(tree.shown):
        notes.append(f"Showing {len(tree.shown):,} of {spans:,} spans, favouring the unfinished and the costly.")
    page.notes([*notes, *_footnotes(summary)])


def show_groups(page: Page, summary: Summary, by: str, *, rows: int, turns: int) -> None:
    if not summary.calls:
        page.say_unbroken(NO_CALLS)
        return
    _headline(page, summary)
    groups = _groups(summary, by, rows)
    page.tables([groups, *_turn_lists(summary, turns)])
    notes = [*_budgets(summary), *_footnotes(summary)]
    if [row.label for row in groups.rows] == [_NOT_SET]:
        notes.insert(0, f"The attribute '{by}' is on no call, span above one, or resource.")
    page.notes(notes)


def _headline(page: Page, summary: Summary) -> None:
    total = summary.total
    cost = "cost unknown" if total.cost_usd is None else money(total, decimals_for([total]))
    page.say(f"spanledger: {cost} for {wording.calls(total, 'model call')}", "bold")
    if summary.turns:
        over = sum(turn.over_budget for turn in summary.turns)
        outcomes = wording.outcomes(summary.turns) + f"; {over:,} exhausted a budget" * bool(over)
        page.say(f"{wording.count(len(summary.turns), 'turn')}: {outcomes}")


def _groups(summary: Summary, by: str, limit: int) -> Table:
    groups = summary.groups(by)
    unset = {"model": "(unknown model)", "turn": "(outside any turn)", "outcome": "(outside any turn)"}
    rows = [Row(unset.get(by, _NOT_SET) if key is None else key or '""', spend) for key, spend in groups[:limit]]
    if rest := groups[limit:]:
        rows.append(Row(f"... {len(rest):,} more", add_up(spend for _, spend in rest), style="dim"))
    for row in rows:
        row.detail, row.note = wording.calls(row.spend), wording.doubts(row.spend)
    if len(rows) > 1:
        rows.append(Row("Total", summary.total, note=wording.doubts(summary.total), style="bold"))
    return Table(f"By {by}", rows)


def _turn_lists(summary: Summary, limit: int) -> list[Table]:
    if not limit:
        return []
    trace_ids = {root.trace_id for root in summary.roots}
    digits = next(n for n in range(8, 33, 4) if len({trace_id[:n] for trace_id in trace_ids}) == len(trace_ids))

    def table(title: str, turns: list[Span]) -> Table:
        rows = []
        for turn in turns[:limit]:
            note = wording.listed(wording.cause(turn), wording.doubts(turn.total))
            rows.append(Row(f"{turn.trace_id[:digits]} {turn.turn_name}", turn.total, turn.outcome or "", note))
        if len(turns) > limit:
            rows.append(Row(f"... {len(turns) - limit:,} more", style="dim"))
        return Table(title, rows)

    lists = {"Most costly turns": summary.turns, "Unfinished turns": summary.unfinished}
    return [table(title, turns) for title, turns in lists.items() if turns]


def _budgets(summary: Summary) -> Iterator[str]:
    events = (span.budget for span in summary.budgets if span.budget)
    counts = Counter((event.state or "event", event.name or "budget", event.dimension or "?") for event in events)
    ranked = sorted(counts.items(), key=lambda item: (item[0][0] != "exhausted", -item[1], item[0]))
    for (state, name, dimension), times in ranked[:BUDGET_LINES]:
        yield f"Budget {state}: {name} ({dimension}), {wording.count(times, 'time')}"
    if rest := ranked[BUDGET_LINES:]:
        yield f"... and {wording.count(sum(times for _, times in rest), 'more budget span')}"


def _footnotes(summary: Summary) -> Iterator[str]:
    total = summary.total
    if total.estimated_calls:
        yield f"~ estimated: the provider reported no usage for {wording.count(total.estimated_calls, 'call')}."
    if total.unpriced_calls:
        yield f"+ unpriced: no price is known for all or part of {wording.count(total.unpriced_calls, 'call')}."
    if total.unmetered_calls:
        yield f"+ unmetered: what was billed could not be read for {wording.count(total.unmetered_calls, 'call')}."
    if total.uncertain_calls:
        calls = wording.count(total.uncertain_calls, "call")
        yield f"+ uncertain: an earlier attempt of {calls} may have been billed too."
    if summary.missing_spans:
        yield f"The totals may be too low: at least {wording.count(summary.missing_spans, 'span')} never arrived."
    elif summary.skipped_lines:
        yield f"The totals may be too low: {wording.count(summary.skipped_lines, 'line')} could not be read."
    if faulted := summary.faulted_turns:
        yield f"The totals may be too low: spanledger had a fault of its own in {wording.count(faulted, 'turn')}."
