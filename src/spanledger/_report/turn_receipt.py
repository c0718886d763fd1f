"""Shows a turn's `Report` as a receipt, for `print` and for notebooks.

The entries of the turn's ledger are made into spans, which then go through the same steps as spans from a file.
"""

from collections.abc import Iterator, Mapping, Sequence
from io import StringIO
from itertools import count

from rich.console import Console

from .._core.facts import PICO
from .._core.ledger import CHARGE, Entry
from .._core.report import BudgetUse, Report, UsageTotals
from .._otel import attributes, names
from . import wording
from .duplicates import PolledResponses
from .layout import ConsolePrinter
from .linking import link_trees
from .receipt import BY_MODEL, MODEL_ROWS, TREE_ROWS, show_receipt
from .selection import Selection
from .span import BudgetEvent, Span
from .spend import ModelSpend, Spend, add_up
from .summary import Summary
from .traces import assemble
from .tree_rows import CallTree

_WIDTH = 100
_TRACE_ID = ""
_TURN_SPAN_ID = "turn"


def as_text(report: Report, entries: Sequence[Entry]) -> str:
    out = StringIO()
    console = Console(file=out, width=_WIDTH, force_terminal=False, force_jupyter=False)
    _show(report, entries, console)
    return out.getvalue().rstrip()


def as_html(report: Report, entries: Sequence[Entry]) -> str:
    console = Console(file=StringIO(), width=_WIDTH, record=True, force_jupyter=False)
    _show(report, entries, console)
    return console.export_html(inline_styles=True, code_format='<pre style="line-height:1.25">{code}</pre>')


def _show(report: Report, entries: Sequence[Entry], console: Console) -> None:
    spans = {span.span_id: span for span in _make_spans(report, entries)}
    (linked,) = link_trees(_TRACE_ID, spans, links={})
    root = assemble(linked, our_calls=None, polled=PolledResponses(), selection=Selection())
    assert root is not None

    summary = Summary(BY_MODEL, groups=MODEL_ROWS, turns=0)
    summary.add(root)
    tree = CallTree(TREE_ROWS)
    tree.add(root)

    printer = ConsolePrinter(console)
    if summary.calls:
        show_receipt(printer, summary, tree)
    else:
        printer.say(f"spanledger: no finished model call in the turn {report.name} ({root.outcome})")

    notes = [_describe_budget(use) for use in report.budgets]
    if report.notice:
        notes.append(report.notice)
    if report.unseen_hosts and not summary.calls:  # A receipt names them itself.
        notes.append(wording.unseen(report.unseen_hosts))
    if not summary.calls:
        notes += [wording.handoff_gap(gap, turns=1) for gap in report.handoff_gaps]
    if summary.total.exact and not (report.usage.exact or report.unseen_hosts or report.handoff_gaps):
        notes.append("The totals may be too low: a call was still in flight, or some work could not be followed.")
    printer.notes(notes)


def _make_spans(report: Report, entries: Sequence[Entry]) -> Iterator[Span]:
    """Yield spans for the turn, its calls, and each call's nearest tool. A ledger knows no other span in between."""
    start_times = count(1)  # The times only keep the spans in order.

    def new_span(span_id: str, *, parent_id: str, name: str, kind: str) -> Span:
        return Span(_TRACE_ID, span_id, parent_id, name, start=next(start_times), kind=kind)

    turn = new_span(_TURN_SPAN_ID, parent_id="", name=report.name, kind="turn")
    turn.turn_name = report.name
    turn.outcome = report.outcome or "running"
    turn.reason = report.reason or report.error_type
    turn.over_budget = any(use.exhausted for use in report.budgets)
    turn.unseen_hosts = tuple(report.unseen_hosts)
    turn.handoff_gaps = tuple(report.handoff_gaps)
    yield turn

    tool_span_ids: dict[tuple[str, str], str] = {}  # by the tool's name and the path above the call
    listed_charges: list[ModelSpend] = []
    for number, entry in enumerate(entries):
        parent_id = _TURN_SPAN_ID
        if entry.tool:
            tool_key = (entry.tool, entry.path.rpartition(".")[0])
            if tool_key not in tool_span_ids:
                tool_span_ids[tool_key] = f"tool {number}"
                tool_name = f"execute_tool {entry.tool}"
                yield new_span(tool_span_ids[tool_key], parent_id=_TURN_SPAN_ID, name=tool_name, kind="tool_call")
            parent_id = tool_span_ids[tool_key]

        call = new_span(str(number), parent_id=parent_id, name=_span_name(entry), kind="model_call")
        call.read_attributes(_span_attributes(entry), error=False)
        listed_charges += call.charges
        yield call

    if report.dropped_events:
        name = f"{report.dropped_events:,} later calls"
        later_calls = new_span("rest", parent_id=_TURN_SPAN_ID, name=name, kind="model_call")
        later_calls.charges = tuple(_unlisted_charges(report.by_model, listed_charges))
        yield later_calls


def _span_name(entry: Entry) -> str:
    if entry.operation == CHARGE:
        return entry.charges[0].model
    return f"{entry.operation} {entry.model or ''}".strip()


def _span_attributes(entry: Entry) -> attributes.Attributes:
    common = attributes.of_usage(entry) | {names.OUTCOME: entry.outcome.replace("_", " ")}
    if entry.operation == CHARGE:
        charge_name = entry.charges[0].model.removeprefix(f"{CHARGE} ")
        return common | {names.KIND: CHARGE, names.CHARGE_NAME: charge_name}

    return common | {
        names.KIND: "model_call",
        names.OPERATION: entry.operation,
        names.RESPONSE_MODEL: entry.model,
        names.USAGE_SOURCE: entry.source,
        names.USAGE_UNCERTAIN: entry.uncertain,
    }


def _unlisted_charges(by_model: Mapping[str, UsageTotals], listed: Sequence[ModelSpend]) -> Iterator[ModelSpend]:
    """Yield what each model's totals hold beyond the entries that the ledger has kept."""
    for model, usage in by_model.items():
        listed_spend = add_up(spend for name, spend in listed if name == model)

        # A counter that the totals lack keeps its listed value, so its difference is 0.
        shared_counters = {name: getattr(usage, name) for name in Spend._fields if hasattr(usage, name)}
        total_spend = listed_spend._replace(
            cost=round((usage.cost_usd or 0) * PICO),
            estimated_input_tokens=usage.estimated_tokens - listed_spend.estimated_output_tokens,
            priced_calls=listed_spend.priced_calls + int(usage.cost_usd is not None),
            **shared_counters,
        )

        differences = [max(total - part, 0) for total, part in zip(total_spend, listed_spend, strict=True)]
        yield model, Spend(*differences)


def _describe_budget(use: BudgetUse) -> str:
    event = BudgetEvent(
        state=None,
        name=use.name,
        dimension=use.dimension,
        action=use.action,
        key=use.key,
        used=use.used,
        max=use.max,
    )
    heading = "Budget exhausted" if use.exhausted else "Budget"
    return f"{heading}: {wording.budget(event)}"
