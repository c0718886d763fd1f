"""Reports for people: the receipt, grouped spend, and the turns worth a look."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from . import wording
from .bad_input import BadInput
from .grouping import Grouping
from .layout import Page, Row, Table, decimals_for, money
from .reader import Reader
from .spend import Spend
from .summary import Summary, Top, TurnFigures
from .tree_rows import Tree

TREE_ROWS = 36
MODEL_ROWS = 8
BUDGET_LINES = 4
NO_CALLS = "spanledger: no model calls were traced."
BY_MODEL = Grouping(["model"])


def print_receipt(path: Path, console: Console) -> Summary | None:
    """Prints the receipt for a file. A bad file costs the receipt, and never raises."""
    page, summary, tree = Page(console), Summary(BY_MODEL, groups=MODEL_ROWS, turns=0), Tree(TREE_ROWS)
    try:
        with Reader() as reader:
            reader.read(path)
            for root in reader.trees():
                summary.add(root)
                tree.add(root)
    except BadInput as error:
        page.say_unbroken(f"spanledger: no receipt: {error}", "red")
        return None
    summary.skipped = reader.files.skipped
    show_receipt(page, summary, tree)
    page.complain(reader.files.warnings, "yellow")
    return summary


def show_receipt(page: Page, summary: Summary, tree: Tree) -> None:
    """Of several turns it also lists the most costly and the unfinished, if the summary has kept them."""
    if not summary.calls:
        _no_calls(page, summary)
        return
    _headline(page, summary)
    turn_lists = _turn_lists(summary) if summary.turns.count > 1 else []
    page.tables([Table("Calls", tree.rows()), _groups(summary, MODEL_ROWS), *turn_lists])
    shows_budgets = sum(span.budget is not None for span in tree.shown) == summary.budget_counts.total()
    notes = [] if shows_budgets else list(budget_notes(summary))
    if summary.spans > len(tree.shown):
        notes.append(
            f"Showing {len(tree.shown):,} of {summary.spans:,} spans, favouring the unfinished and the costly."
        )
    page.notes([*notes, *footnotes(summary)])


def show_groups(page: Page, summary: Summary, rows: int) -> None:
    if not summary.calls:
        _no_calls(page, summary)
        return
    _headline(page, summary)
    page.tables([_groups(summary, rows), *_turn_lists(summary)])
    page.notes([*budget_notes(summary), *footnotes(summary)])


def _no_calls(page: Page, summary: Summary) -> None:
    page.say_unbroken(NO_CALLS)
    page.notes(list(losses(summary)))


def _headline(page: Page, summary: Summary) -> None:
    total = summary.total
    cost = "cost unknown" if total.cost_usd is None else money(total, decimals_for([total]))
    page.say(f"spanledger: {cost} for {wording.calls(total, 'model call')}", "bold")
    if summary.turns.count:
        over = summary.over_budget_turns
        outcomes = wording.outcomes(summary.outcomes) + f"; {over:,} exhausted a budget" * bool(over)
        page.say(f"{wording.count(summary.turns.count, 'turn')}: {outcomes}")


def _groups(summary: Summary, limit: int) -> Table:
    grouping, (groups, others, rest) = summary.groups.grouping, summary.groups.first(limit)
    rows = [Row(grouping.label(key), spend) for key, spend in groups]
    if others:
        rows.append(Row(f"... {others:,} more", rest, style="dim"))
    for row in rows:
        row.detail = wording.listed(wording.calls(row.spend), wording.cached(row.spend))
        row.note = wording.doubts(row.spend)
    if len(rows) > 1:
        rows.append(Row("Total", summary.total, note=wording.doubts(summary.total), style="bold"))
    return Table(f"By {' / '.join(grouping.names)}", rows)


def _turn_lists(summary: Summary) -> list[Table]:
    def table(title: str, turns: Top[TurnFigures]) -> Table:
        rows = []
        for turn in turns.items:
            note = wording.listed(turn.cause, wording.doubts(turn.total))
            rows.append(Row(f"{turn.trace_id[: summary.id_digits]} {turn.name}", turn.total, turn.outcome or "", note))
        if turns.count > len(rows):
            rows.append(Row(f"... {turns.count - len(rows):,} more", style="dim"))
        return Table(title, rows)

    lists = {"Most costly turns": summary.turns, "Unfinished turns": summary.unfinished}
    return [table(title, turns) for title, turns in lists.items() if turns.items]


def budget_notes(summary: Summary) -> Iterator[str]:
    ranked = sorted(summary.budget_counts.items(), key=lambda item: (item[0][0] == "warning", -item[1], item[0]))
    for (state, name, dimension), times in ranked[:BUDGET_LINES]:
        yield f"Budget {state}: {name} ({dimension}), {wording.count(times, 'time')}"
    if rest := ranked[BUDGET_LINES:]:
        yield f"... and {wording.count(sum(times for _, times in rest), 'more budget span')}"


def footnotes(summary: Summary) -> Iterator[str]:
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
    if (repriced := summary.repriced).changed:
        before = money(Spend(total.cost - repriced.change), decimals_for([total]))
        yield f"Repricing changed {wording.count(repriced.changed, 'call')}. As recorded, the total was {before}."
    yield from losses(summary)


def losses(summary: Summary) -> Iterator[str]:
    if summary.missing_spans:
        yield f"The totals may be too low: at least {wording.count(summary.missing_spans, 'span')} never arrived."
    skipped = summary.skipped
    if skipped.lines:
        yield f"The totals may be too low: {wording.count(skipped.lines, 'line')} could not be read in full."
    if skipped.files:
        yield f"The totals may be too low: {wording.count(skipped.files, 'file')} of the input went unread."
    if skipped.undated_calls:
        calls = wording.count(skipped.undated_calls, "call")
        yield f"The totals for this period may be wrong: no time is known for {calls}."
    if faulted := summary.faulted_turns:
        turns = wording.count(faulted, "turn")
        yield f"The totals may be too low: some work in {turns} could not be followed or recorded."
