"""A turn's `Report` as a receipt, for `print` and for notebooks."""

from collections.abc import Iterator, Mapping, Sequence
from io import StringIO
from itertools import count

from rich.console import Console

from .._core.facts import PICO
from .._core.ledger import CHARGE, Entry
from .._core.report import BudgetUse, Report, UsageTotals
from .._otel import attributes, names
from . import wording
from .duplicates import Polls
from .layout import Page
from .linking import linked
from .period import ALL_TIME
from .receipt import BY_MODEL, MODEL_ROWS, TREE_ROWS, show_receipt
from .span import BudgetEvent, Span
from .spend import Charge, Spend, add_up
from .summary import Summary
from .traces import assemble
from .tree_rows import Tree

_WIDTH = 100
_TURN = "turn"


def as_text(report: Report, entries: Sequence[Entry]) -> str:
    _show(report, entries, Console(file=(out := StringIO()), width=_WIDTH, force_terminal=False, force_jupyter=False))
    return out.getvalue().rstrip()


def as_html(report: Report, entries: Sequence[Entry]) -> str:
    _show(report, entries, console := Console(file=StringIO(), width=_WIDTH, record=True, force_jupyter=False))
    return console.export_html(inline_styles=True, code_format='<pre style="line-height:1.25">{code}</pre>')


def _show(report: Report, entries: Sequence[Entry], console: Console) -> None:
    page, summary, tree = Page(console), Summary(BY_MODEL, groups=MODEL_ROWS, turns=0), Tree(TREE_ROWS)
    (order,) = linked("", {span.span_id: span for span in _spans(report, entries)}, {})
    root = assemble(order, None, Polls(), ALL_TIME)
    assert root
    summary.add(root)
    tree.add(root)
    if summary.calls:
        show_receipt(page, summary, tree)
    else:
        page.say(f"spanledger: no finished model call in the turn {report.name} ({root.outcome})")
    notes = [*map(_budget, report.budgets), report.notice]
    if summary.total.exact and not report.usage.exact:
        notes.append("The totals may be too low: a call was still in flight, or some work could not be followed.")
    page.notes([note for note in notes if note])


def _spans(report: Report, entries: Sequence[Entry]) -> Iterator[Span]:
    """A ledger knows each call's nearest tool, and no other span in between."""
    times, listed = count(1), list[Charge]()

    def span(span_id: str, parent_id: str, name: str, kind: str) -> Span:
        return Span("", span_id, parent_id, name, next(times), kind=kind)

    turn = span(_TURN, "", report.name, "turn")
    turn.turn_name, turn.outcome = report.name, report.outcome or "running"
    turn.reason = report.reason or report.error_type
    turn.over_budget = any(use.exhausted for use in report.budgets)
    yield turn
    tools: dict[tuple[str, str], str] = {}
    for number, entry in enumerate(entries):
        if entry.tool and (place := (entry.tool, entry.path.rpartition(".")[0])) not in tools:
            tools[place] = f"tool {number}"
            yield span(tools[place], _TURN, f"execute_tool {entry.tool}", "tool_call")
        name = entry.charges[0].model if entry.operation == CHARGE else f"{entry.operation} {entry.model or ''}".strip()
        call = span(str(number), tools[place] if entry.tool else _TURN, name, "model_call")
        call.describe(_attributes(entry), error=False)
        listed += call.charges
        yield call
    if report.dropped_events:
        rest = span("rest", _TURN, f"{report.dropped_events:,} later calls", "model_call")
        rest.charges = tuple(_unlisted(report.by_model, listed))
        yield rest


def _attributes(entry: Entry) -> attributes.Attributes:
    found = attributes.of_usage(entry) | {names.OUTCOME: entry.outcome.replace("_", " ")}
    if entry.operation == CHARGE:
        name = entry.charges[0].model.removeprefix(f"{CHARGE} ")
        return found | {names.KIND: CHARGE, names.CHARGE_NAME: name}
    about = {names.OPERATION: entry.operation, names.USAGE_SOURCE: entry.source, names.USAGE_UNCERTAIN: entry.uncertain}
    return found | about | {names.KIND: "model_call", names.RESPONSE_MODEL: entry.model}


def _unlisted(by_model: Mapping[str, UsageTotals], listed: Sequence[Charge]) -> Iterator[Charge]:
    """What the totals hold beyond the entries that the ledger has kept."""
    for model, usage in by_model.items():
        known = add_up(spend for name, spend in listed if name == model)
        whole = known._replace(
            cost=round((usage.cost_usd or 0) * PICO),
            estimated_input_tokens=usage.estimated_tokens - known.estimated_output_tokens,
            priced_calls=known.priced_calls + (usage.cost_usd is not None),
            **{name: getattr(usage, name) for name in Spend._fields if hasattr(usage, name)},
        )
        yield model, Spend(*(max(total - part, 0) for total, part in zip(whole, known, strict=True)))


def _budget(use: BudgetUse) -> str:
    event = BudgetEvent(None, use.name, use.dimension, use.action, use.key, use.used, use.max)
    return f"Budget{' exhausted' * use.exhausted}: {wording.budget(event)}"
