"""`spanledger reconcile` compares traces with a provider's own figures. It makes no request to the provider."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from .._core.prices import Prices
from .._reconcile import export_files, output
from .._reconcile.comparison import Comparison
from .._reconcile.output import ComparisonResult
from .._reconcile.statement import BillingStatement, statements
from .._report import period, wording
from .._report.bad_input import BadInput
from .._report.json_report import input_json
from .._report.layout import ConsolePrinter
from .._report.linking import walk
from .._report.period import Period
from .._report.receipt import BY_MODEL, losses
from .._report.span import Span
from .._report.summary import Summary
from .._support import parsing
from .._support.text import counted
from . import exit_codes, trace_input

_MAX_MODELS_IN_NOTE = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--export",
        metavar="FILE",
        type=Path,
        action="append",
        required=True,
        help="OpenAI's or Anthropic's usage or cost: saved API pages, a CSV file or a folder. Repeat it for more",
    )
    trace_input.add_arguments(parser)
    parser.add_argument("--tolerance", metavar="SHARE", default="0.01", help="of each billed figure (default: 0.01)")
    parser.add_argument("--net", action="store_true", help="take Anthropic's cost after discounts, not its list price")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def main(args: argparse.Namespace) -> int:
    """Print the comparison, and return the exit code."""
    return trace_input.run_command(_reconcile, args)


def _reconcile(args: argparse.Namespace, stderr: Console) -> int:
    tolerance = _parse_tolerance(args.tolerance)
    within = period.between(args.since, args.until)
    settings = trace_input.load_settings(args)
    comparisons = [Comparison(statement) for statement in _read_statements(args.export, within, net=args.net)]

    summary = Summary(BY_MODEL, groups=None, turns=0)
    uncompared_calls: Counter[str] = Counter()  # The calls that no export counts, by model.
    with trace_input.read_traces(args, settings, stderr, periods=[within], detail="turns") as reader:
        for root in reader.trees(within):
            summary.add(root)
            _add_calls(root, comparisons, uncompared_calls)
    if not reader.last_end:
        raise BadInput("the trace files have no spans." if args.files else "Jaeger has no spans of that time.")
    summary.note_losses(reader)

    # Within a period that the user has named, days without traces are a gap, as when the Collector was down.
    traced_start = within.start if args.since else reader.first_start
    traced_end = within.end if args.until else reader.last_end + 1
    traced = Period(traced_start, traced_end)

    results = [_result(comparison, traced, tolerance) for comparison in comparisons]
    if not any(result.rows for result in results):
        raise BadInput(f"neither side has anything to compare for {results[0].period} UTC.")

    notes: list[str] = []
    for comparison, result in zip(comparisons, results, strict=True):
        notes += _notes_on_statement(comparison, result, traced)
    if uncompared_calls:
        notes.append(_note_on_uncompared_calls(uncompared_calls))
    notes += losses(summary)
    distinct_notes = list(dict.fromkeys(notes))

    if args.json:
        output.write_json(sys.stdout, results, tolerance, distinct_notes, input_json(reader, summary))
    else:
        output.show(ConsolePrinter(Console()), results, tolerance, distinct_notes, Prices(settings.prices))
    ConsolePrinter(stderr).complain([*reader.files.warnings, *summary.repriced.warnings()], "yellow")
    return 0 if output.agree(results) else exit_codes.BILL_DIFFERS


def _parse_tolerance(text: str) -> float:
    try:
        return parsing.share(text, "--tolerance", most=1)
    except ValueError as error:
        raise BadInput(f"{error}.") from None


def _read_statements(paths: Sequence[Path], within: Period, *, net: bool) -> Sequence[BillingStatement]:
    """Read the provider's exports. Raise `BadInput` if the chosen period cuts through one of their time buckets."""
    exports = []
    for path in paths:
        exports.extend(export_files.read(path, net=net))

    billed = statements(exports)
    for statement in billed:
        statement.check_period_bounds(within)
    return billed


def _add_calls(root: Span, comparisons: Sequence[Comparison], uncompared_calls: Counter[str]) -> None:
    """Offer each call in a tree to every comparison, and count in `uncompared_calls` those that none accepts."""
    for span in walk([root]):
        if not span.charges:
            continue

        accepted = [comparison.add(span) for comparison in comparisons]
        if not any(accepted) and span.kind != "charge" and span.own_spend.tokens:
            model = span.charges[0][0]
            uncompared_calls[model or "(unknown model)"] += 1


def _result(comparison: Comparison, traced: Period, tolerance: float) -> ComparisonResult:
    """Compare one statement with the traces over the time that both cover."""
    statement = comparison.statement
    common = comparison.common_period(traced)
    if common is None:
        billed = _describe_time_of(statement)
        raise BadInput(f"{statement.title} is of {billed} and the traces of {traced}: no time is left that both cover.")
    return ComparisonResult(statement, common, comparison.rows(common, tolerance))


def _describe_time_of(statement: BillingStatement) -> str:
    if not statement.periods:
        return "no time"
    return str(Period(statement.periods[0].start, statement.periods[-1].end))


def _notes_on_statement(comparison: Comparison, result: ComparisonResult, traced: Period) -> Iterator[str]:
    """Yield a statement's own notes, and notes on the times that only one of the two sides covers."""
    statement = result.statement
    yield from statement.notes

    before = [line.period for line in statement.lines if line.period.end <= result.period.start]
    after = [line.period for line in statement.lines if line.period.start >= result.period.end]
    for periods in (before, after):
        if periods:
            left_out = Period(min(periods).start, max(periods).end)
            yield f"Not compared: {statement.title} of {left_out}, which is outside the time of the traces."

    if comparison.uncovered:
        yield f"Not compared: {counted(comparison.uncovered, 'call')} at times that {statement.title} lacks."

    if _has_gap_on_a_partly_traced_day(result, traced):
        yield (
            f"The traces cover {traced}. Calls earlier on the first day or later on the last would show as a "
            "gap; --since and --until leave those days out."
        )


def _has_gap_on_a_partly_traced_day(result: ComparisonResult, traced: Period) -> bool:
    """Return whether more was billed than traced on a day that the traces cover only in part."""
    for row in result.rows:
        is_partly_traced = row.day.start < traced.start or traced.end < row.day.end
        if is_partly_traced and not row.agrees and any(figure.gap > 0 for figure in row.figures.values()):
            return True
    return False


def _note_on_uncompared_calls(calls_by_model: Counter[str]) -> str:
    models = [model for model, _ in calls_by_model.most_common(_MAX_MODELS_IN_NOTE)]
    if len(calls_by_model) > len(models):
        models.append("...")

    calls = counted(calls_by_model.total(), "call")
    return f"Not compared: {calls} that these exports do not count ({wording.listed(*models)})."
