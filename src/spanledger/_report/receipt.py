"""Prints the reports for people: the receipt with its call tree, grouped spend, and the turns worth a look."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from .._support.text import counted
from . import period, wording
from .bad_input import BadInput
from .content import NONE_CAPTURED, passages_by_span
from .grouping import Grouping
from .groups import Group
from .layout import ConsolePrinter, Table, TableRow
from .linking import first_start
from .missing import MissingCalls
from .money import decimals_for, format_cost
from .reader import TraceReader
from .span import Span
from .spend import Spend
from .summary import CostliestTurns, Summary
from .tree_rows import CallTree

TREE_ROWS = 36
MODEL_ROWS = 8
BUDGET_LINES = 4
NO_CALLS = "spanledger: no model calls were traced."
BY_MODEL = Grouping(["model"])


def print_receipt(path: Path, console: Console) -> Summary | None:
    """Print the receipt for a trace file, and return its summary. For a bad file, print why and return None."""
    printer = ConsolePrinter(console)
    summary = Summary(BY_MODEL, groups=MODEL_ROWS, turns=0)
    tree = CallTree(TREE_ROWS)
    try:
        with TraceReader() as reader:
            reader.read(path)
            for root in reader.trees():
                summary.add(root)
                tree.add(root)
    except BadInput as error:
        printer.say_unbroken(f"spanledger: no receipt: {error}", "red")
        return None

    summary.note_losses(reader)
    show_receipt(printer, summary, tree)
    printer.complain(reader.files.warnings, "yellow")
    return summary


def show_receipt(printer: ConsolePrinter, summary: Summary, tree: CallTree) -> None:
    """Print the call tree and the groups. If there are several turns, also list those that the summary has kept."""
    if not (summary.calls or (tree.is_one_trace and summary.spans)):
        _show_no_calls(printer, summary)
        return

    show_headline(printer, summary)
    tables = [Table("Calls", tree.rows())]
    if tree.is_one_trace:  # Its rows have more columns than those of the other tables.
        printer.say(f"The trace began at {period.second_of(tree.origin)} {period.zone_name()}.")
        printer.tables([tables.pop()])
    if summary.calls:
        tables.append(_groups_table(summary, MODEL_ROWS, with_turns=False))
    if summary.turns.count > 1:
        tables += _turn_tables(summary)
    if tables:
        printer.tables(tables)

    notes: list[str] = []
    budget_spans_shown = sum(span.budget is not None for span in tree.shown)
    if budget_spans_shown != summary.budget_counts.total():
        notes += budget_notes(summary)
    if summary.spans > len(tree.shown):
        notes.append(
            f"Showing {len(tree.shown):,} of {summary.spans:,} spans, favouring the unfinished and the costly."
        )
    notes += footnotes(summary)
    printer.notes(notes)


def show_groups(printer: ConsolePrinter, summary: Summary, rows: int) -> None:
    """Print the first `rows` groups, and the lists of turns."""
    if not summary.calls:
        _show_no_calls(printer, summary)
        return

    show_headline(printer, summary)
    printer.tables([_groups_table(summary, rows, with_turns=True), *_turn_tables(summary)])
    printer.notes([*budget_notes(summary), *footnotes(summary)])


def show_content(printer: ConsolePrinter, roots: Sequence[Span]) -> None:
    """Print the content that was captured in one trace, span by span, or say how to capture it."""
    found = passages_by_span(roots)
    if not found:
        printer.notes([NONE_CAPTURED])
        return

    origin = first_start(roots)
    for span, passages in found:
        start, _ = wording.times(span, origin)
        printer.notes([f"{span.name} at {start or '?'}"], "bold")
        for passage in passages:
            printer.quote(passage.label, passage.text)


def _show_no_calls(printer: ConsolePrinter, summary: Summary) -> None:
    printer.say_unbroken(NO_CALLS)
    printer.notes(list(losses(summary)))


def show_headline(printer: ConsolePrinter, summary: Summary) -> None:
    """Print the total, and how the turns ended."""
    total = summary.total
    cost = "cost unknown"
    if total.cost_usd is not None:
        cost = format_cost(total, decimals_for([total]))
    printer.say(f"spanledger: {cost} for {wording.calls(total, 'model call') or 'no model calls'}", "bold")

    if summary.turns.count:
        line = turn_outcomes(summary)
        if summary.over_budget_turns:
            line += f"; {summary.over_budget_turns:,} exhausted a budget"
        printer.say(line)


def _groups_table(summary: Summary, limit: int, *, with_turns: bool) -> Table:
    grouping = summary.groups.grouping
    leading = summary.groups.leading(limit)

    rows = []
    for group in leading.groups:
        row = _group_row(grouping.label(group.key), group.spend)
        if with_turns:
            row.detail = wording.listed(row.detail, _describe_turns(group))
        rows.append(row)
    if leading.other_count:
        rows.append(_group_row(f"... {leading.other_count:,} more", leading.other_spend, style="dim"))
    if len(rows) > 1:
        rows.append(TableRow("Total", summary.total, note=wording.inexact_calls(summary.total), style="bold"))
    return Table(f"By {' / '.join(grouping.names)}", rows)


def _group_row(label: str, spend: Spend, style: str = "") -> TableRow:
    detail = wording.listed(wording.calls(spend), wording.cached_share(spend))
    return TableRow(label, spend, detail=detail, note=wording.inexact_calls(spend), style=style)


def _describe_turns(group: Group) -> str | None:
    """Describe a group's turns, as in "12 turns at $0.0150 each", or return None if it has none."""
    each = group.spend_per_turn
    if each is None:
        return None

    turns = counted(group.turns, "turn")
    if each.cost_usd is None:
        return turns
    return f"{turns} at {format_cost(each, decimals_for([each]))} each"


def _turn_tables(summary: Summary) -> list[Table]:
    tables = []
    for title, turns in summary.turn_lists().items():
        if turns.items:
            tables.append(Table(title, _turn_rows(turns, summary.id_digits)))
    return tables


def _turn_rows(turns: CostliestTurns, id_digits: int) -> list[TableRow]:
    rows = []
    for turn in turns.items:
        label = f"{turn.trace_id[:id_digits]} {turn.name}"
        note = wording.listed(turn.cause, wording.inexact_calls(turn.total), wording.unseen_flag(turn.unseen_hosts))
        rows.append(TableRow(label, turn.total, outcome=turn.outcome or "", note=note, facts=[wording.keys(turn.keys)]))

    if turns.count > len(rows):
        rows.append(TableRow(f"... {turns.count - len(rows):,} more", style="dim"))
    return rows


def turn_outcomes(summary: Summary) -> str:
    """Describe how the turns ended, as in "3 turns: 2 completed, 1 failed"."""
    return f"{counted(summary.turns.count, 'turn')}: {wording.outcomes(summary.outcomes)}"


def budget_notes(summary: Summary) -> Iterator[str]:
    """Yield a line for each of the most frequent budget events. Mere warnings come last."""
    counts = summary.budget_counts

    def rank(event: tuple[str, str, str]) -> tuple[object, ...]:
        state, _, _ = event
        return state == "warning", -counts[event], event

    ranked = sorted(counts, key=rank)
    for event in ranked[:BUDGET_LINES]:
        state, name, dimension = event
        yield f"Budget {state}: {name} ({dimension}), {counted(counts[event], 'time')}"

    not_listed = sum(counts[event] for event in ranked[BUDGET_LINES:])
    if not_listed:
        yield f"... and {counted(not_listed, 'more budget span')}"


def footnotes(summary: Summary) -> Iterator[str]:
    """Yield the lines that explain the marks `~` and `+`, the effect of repricing, and the losses."""
    total = summary.total
    if total.estimated_calls:
        yield f"~ estimated: the provider reported no usage for {counted(total.estimated_calls, 'call')}."
    if total.unpriced_calls:
        yield f"+ unpriced: no price is known for all or part of {counted(total.unpriced_calls, 'call')}."
    if total.unmetered_calls:
        yield f"+ unmetered: what was billed could not be read for {counted(total.unmetered_calls, 'call')}."
    if total.uncertain_calls:
        calls = counted(total.uncertain_calls, "call")
        yield f"+ uncertain: an earlier attempt of {calls} may have been billed too."

    repriced = summary.repriced
    if repriced.changed_calls:
        calls = counted(repriced.changed_calls, "call")
        recorded = format_cost(Spend(cost=total.cost - repriced.cost_change), decimals_for([total]))
        yield f"Repricing changed {calls}. As recorded, the total was {recorded}."

    yield from losses(summary)


def losses(summary: Summary) -> Iterator[str]:
    """Yield a warning for each way in which spend may be missing from the totals."""
    skipped = summary.skipped
    if summary.unseen_hosts:
        yield wording.unseen(summary.unseen_hosts)
    if summary.running_turns:
        yield f"The totals are not final: {counted(summary.running_turns, 'turn')} still running."
    if summary.missing.calls:
        yield f"The totals are too low: the files lack {_describe_missing(summary.missing)}."
    if summary.missing.possible_calls:
        calls = counted(summary.missing.possible_calls, "call")
        yield f"The totals may be too low: the files lack {calls} that may have been inside or outside this period."
    if summary.missing.are_earlier:
        yield "Those calls ended before the first span in the files. Add the earlier files, or give a later --since."
    if summary.missing_spans:
        yield f"The totals may be too low: at least {counted(summary.missing_spans, 'span')} never arrived."
    if skipped.lines:
        yield f"The totals may be too low: {counted(skipped.lines, 'line')} could not be read in full."
    if skipped.files:
        yield f"The totals may be too low: {counted(skipped.files, 'file')} of the input went unread."
    if skipped.cut_searches:
        yield "The totals may be too low: a search of Jaeger was cut at its limit."
    if skipped.undated_calls:
        calls = counted(skipped.undated_calls, "call")
        yield f"The totals for this period may be wrong: no time is known for {calls}."
    for gap, turns in sorted(summary.handoff_gaps.items()):
        yield wording.handoff_gap(gap, turns)
    if summary.faulted_turns:
        faulted = counted(summary.faulted_turns, "turn")
        yield f"The totals may be too low: some work in {faulted} could not be followed or recorded."


def _describe_missing(missing: MissingCalls) -> str:
    calls = counted(missing.calls, "call")
    if not missing.cost:  # The calls may have had no price, and so were not free.
        return calls
    spend = Spend(cost=missing.cost)
    return f"{calls} and {format_cost(spend, decimals_for([spend]))}"
