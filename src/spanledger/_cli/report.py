"""`spanledger report` prints the receipt, grouped spend, a list of turns or a comparison, from trace files."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from rich.console import Console

from .._config.settings import Settings
from .._core.prices import Prices
from .._report import period
from .._report.bad_input import BadInput
from .._report.compare import search
from .._report.compare.comparison import TOOL_RESULT
from .._report.grouping import Grouping, attributes_for, unknown_key_warning
from .._report.html.page import HtmlReport
from .._report.layout import ConsolePrinter
from .._report.reader import Detail, Focus, TraceReader
from .._report.receipt import BY_MODEL, TREE_ROWS
from .._report.selection import Condition, as_trace_prefix, parse_conditions
from .._report.span import Span
from .._report.summary import Summary
from .._report.views.base import Format, Options, View
from .._report.views.comparison import ComparisonView
from .._report.views.spend import GROUP_ROWS, TURN_ROWS, SpendView
from .._report.views.turns import TurnsView
from . import trace_input

_HTML_TURN_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    keys = "model, provider, turn, outcome, tool, step, conversation, trace, call, hour, day, month or any attribute"
    parser.add_argument("--by", metavar="KEYS", help=f"group spend by {keys}; several as tenant.id,day")
    parser.add_argument(
        "--where",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="only the spend with these values for keys of --by, such as tenant.id=acme,outcome!=completed",
    )

    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--turns", action="store_true", help="list the turns, with their time, outcome, keys and cost")
    kind.add_argument(
        "--compare",
        metavar=("BEFORE", "AFTER"),
        nargs=2,
        help="explain what changed between two days, months or ranges: yesterday, 2026-11 or 2026-11-01..2026-11-07",
    )

    parser.add_argument("--trace", metavar="ID", help="show one trace in full; a unique prefix of its id will do")
    parser.add_argument("--content", action="store_true", help="with --trace, show the content that was captured")
    trace_input.add_arguments(parser)
    parser.add_argument(
        "--timezone",
        metavar="ZONE",
        default="UTC",
        help="cut days and months, and read and show times, in a zone such as Europe/Berlin (default: UTC)",
    )

    default_rows = f"{TREE_ROWS} in the tree, {GROUP_ROWS} groups, {TURN_ROWS} turns"
    parser.add_argument("--rows", metavar="N", type=_positive_int, help=f"rows in each table (default: {default_rows})")

    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    output.add_argument("--csv", action="store_true", help="print every group, turn or change as CSV")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page that needs no network")


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def main(args: argparse.Namespace) -> int:
    """Print the report, and return the exit code."""
    return trace_input.run_command(_report_in_zone, args)


def _report_in_zone(args: argparse.Namespace, stderr: Console) -> int:
    with period.in_zone(args.timezone):
        return _report(args, stderr)


def _report(args: argparse.Namespace, stderr: Console) -> int:
    _check_combination(args)
    periods = _periods(args)
    conditions = parse_conditions(args.where)
    by_keys = [] if args.by is None else Grouping.parse(args.by).names

    named_keys = [*by_keys, *(condition.key for condition in conditions)]
    searched_keys = search.BUILT_IN_KEYS if args.compare and not by_keys else ()
    attributes = attributes_for([*named_keys, *searched_keys])
    by = Grouping(by_keys, attributes) if by_keys else None
    if args.compare and by_keys == [TOOL_RESULT]:  # A comparison works this key out, and no span has it.
        named_keys.remove(TOOL_RESULT)

    settings = Settings()
    if args.html or args.reprice or args.compare:
        settings = trace_input.load_settings(args)
    prices = Prices(settings.prices)
    view = _make_view(args, by, periods, attributes, prices)

    page = None
    if args.html:
        _check_html_path(args.html)
        page = HtmlReport(by or BY_MODEL, args.rows or _HTML_TURN_ROWS, prices)

    focus = None
    if args.trace is not None:
        focus = Focus(as_trace_prefix(args.trace), with_content=args.content)

    detail = _needed_detail(view, named_keys, has_page=page is not None)
    with trace_input.read_traces(
        args, settings, stderr, periods=periods, detail=detail, attributes=attributes, focus=focus
    ) as reader:
        roots = reader.trees(*periods, conditions=conditions)
        if focus is not None:
            trace_id = _find_trace_id(reader, args.trace)
            roots = (root for root in roots if root.trace_id == trace_id)
        view.collect(roots if page is None else _added_to_page(roots, page), reader)

        # The page and the JSON show the reader's warnings too.
        reader.files.warnings += _warnings(reader, view.summary, periods, conditions, attributes_for(named_keys))
        if page is not None:
            _save_html(args.html, page.render(reader, view.page_section()))
        view.write(reader)
        sys.stdout.flush()

    ConsolePrinter(stderr).complain([*reader.files.warnings, *view.notes_for_stderr()], "yellow")
    if args.html:
        ConsolePrinter(stderr).complain([f"wrote {args.html}"])
    return 0


def _check_combination(args: argparse.Namespace) -> None:
    """Raise `BadInput` if an option would have no effect beside the others."""
    if args.content and args.trace is None:
        raise BadInput("--content shows one trace. Add --trace ID; --turns lists the ids.")
    if args.content and (args.csv or args.turns):
        raise BadInput("--content cannot go with --csv or --turns. It is shown as text, in --json and in --html.")
    if args.compare and args.trace is not None:
        raise BadInput("--compare cannot go with --trace. To narrow it, use --where.")
    if args.compare and (args.since is not None or args.until is not None):
        raise BadInput("--compare names its own periods. Leave out --since and --until, or give ranges FIRST..LAST.")


def _periods(args: argparse.Namespace) -> Sequence[period.Period]:
    if args.compare:
        return period.to_compare(*args.compare)
    return [period.between(args.since, args.until)]


def _make_view(
    args: argparse.Namespace,
    by: Grouping | None,
    periods: Sequence[period.Period],
    attributes: Sequence[str],
    prices: Prices,
) -> View:
    output_format: Format = "text"
    if args.json:
        output_format = "json"
    elif args.csv:
        output_format = "csv"

    options = Options(
        format=output_format,
        by=by,
        rows=args.rows,
        has_page=args.html is not None,
        is_one_trace=args.trace is not None,
        with_content=args.content,
    )
    if args.compare:
        return ComparisonView(options, periods, attributes, prices)
    if args.turns:
        return TurnsView(options)
    return SpendView(options)


def _needed_detail(view: View, keys: Sequence[str], *, has_page: bool) -> Detail:
    """Return which spans the reader has to keep in full."""
    detail = view.needed_detail()
    if has_page:
        return "all"
    if detail == "turns" and "tool" in keys:
        return "tools"
    return detail


def _added_to_page(roots: Iterator[Span], page: HtmlReport) -> Iterator[Span]:
    for root in roots:
        page.add(root)
        yield root


def _find_trace_id(reader: TraceReader, prefix: str) -> str:
    """Return the id of the only trace that starts with the prefix. Raise `BadInput` if there is none, or several."""
    wanted = as_trace_prefix(prefix)
    matches = (trace_id for trace_id in reader.trace_ids() if trace_id.startswith(wanted))
    first_two = list(islice(matches, 2))
    if not first_two:
        raise BadInput(f"no trace id starts with '{prefix}' in the files.")
    if len(first_two) > 1:
        count = len(first_two) + sum(1 for _ in matches)
        raise BadInput(f"{count:,} trace ids start with '{prefix}', such as {first_two[0]} and {first_two[1]}.")
    return reader.first_trace_of(first_two[0])


def _warnings(
    reader: TraceReader,
    summary: Summary,
    periods: Sequence[period.Period],
    conditions: Sequence[Condition],
    named_attributes: Sequence[str],
) -> list[str]:
    """Return the warnings about options that the files have nothing for."""
    warnings = []
    if reader.span_count:
        for name in reader.unseen_attributes:
            if name in named_attributes:
                warnings.append(unknown_key_warning(name, reader.names_seen))
    warnings += summary.repriced.warnings()

    files_have_spans = reader.first_start <= reader.last_end
    if summary.calls or not files_have_spans:
        return warnings

    files = f"The files are of {period.Period(reader.first_start, reader.last_end)} {period.zone_name()}."
    unmet = list(filter(None, (condition.warning() for condition in conditions)))
    if unmet:
        warnings += unmet
    elif conditions:
        warnings.append(f"no call meets --where {','.join(map(str, conditions))}. {files}")
    elif period.ALL_TIME not in periods:
        warnings.append(f"no call is in that period. {files}")
    return warnings


def _check_html_path(path: Path) -> None:
    """Raise `BadInput` if the page cannot go to this path. Reading can take long, so this is checked first."""
    # With `--html *.jsonl`, the shell would make the first trace file the page's name.
    has_content = path.is_file() and path.stat().st_size > 0
    if has_content and path.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--html would overwrite {path}, which is not a page. Give it a name such as spend.html.")
    if not path.absolute().parent.is_dir():
        raise BadInput(f"--html: the folder {path.parent} does not exist.")


def _save_html(path: Path, html: str) -> None:
    try:
        path.write_text(html, "utf-8")
    except OSError as error:
        raise BadInput(f"--html: cannot write {path}: {error.strerror}.") from None
