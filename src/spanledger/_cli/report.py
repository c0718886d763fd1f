"""`spanledger report` prints the receipt, or grouped spend, from trace files."""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rich.console import Console

from .._config.settings import Settings
from .._core.prices import Prices
from .._report import csv_report, json_report, period
from .._report.bad_input import BadInput
from .._report.grouping import TIME_KEYS, Grouping, unknown_key_warning
from .._report.html.page import HtmlReport
from .._report.layout import ConsolePrinter
from .._report.reader import Detail, TraceReader
from .._report.receipt import BY_MODEL, TREE_ROWS, losses, show_groups, show_receipt
from .._report.span import Span
from .._report.summary import Summary
from .._report.tree_rows import CallTree
from . import trace_input

# The number of rows in each kind of table, unless `--rows` is given.
_GROUP_ROWS = 20
_DAY_ROWS = 62
_TURN_ROWS = 5
_HTML_TURN_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    keys = "model, provider, turn, outcome, tool, day, month, call or any attribute; several as tenant.id,day"
    parser.add_argument("--by", metavar="KEYS", help=f"group spend by {keys}")
    parser.add_argument("--trace", metavar="ID", help="only this trace; a unique prefix of its id will do")
    trace_input.add_arguments(parser)

    default_rows = f"{TREE_ROWS} in the tree, {_GROUP_ROWS} groups, {_TURN_ROWS} turns"
    parser.add_argument("--rows", metavar="N", type=_positive_int, help=f"rows in each table (default: {default_rows})")

    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    output.add_argument("--csv", action="store_true", help="print every group as CSV, for a spreadsheet")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page that needs no network")


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def main(args: argparse.Namespace) -> int:
    """Print the report, and return the exit code."""
    return trace_input.run_command(_report, args)


def _report(args: argparse.Namespace, stderr: Console) -> int:
    grouping = BY_MODEL if args.by is None else Grouping.parse(args.by)
    within = period.between(args.since, args.until)
    settings = Settings()
    if args.html or args.reprice:
        settings = trace_input.load_settings(args)

    outputs = _Outputs(args, grouping, settings)
    if args.html:
        _check_html_path(args.html)

    detail = outputs.needed_detail()
    with trace_input.read_traces(args, settings, stderr, detail=detail, attributes=grouping.attributes) as reader:
        outputs.collect(_selected_trees(reader, within, args.trace), reader)

    warnings = _warnings(reader, outputs.summary, within)
    outputs.write(reader)
    sys.stdout.flush()

    if args.csv:  # The other formats have room for these notes themselves.
        warnings += losses(outputs.summary)
    ConsolePrinter(stderr).complain(warnings, "yellow")
    if args.html:
        ConsolePrinter(stderr).complain([f"wrote {args.html}"])
    return 0


class _Outputs:
    """The outputs that the options ask for. They are all filled in one pass over the trees of spans."""

    def __init__(self, args: argparse.Namespace, grouping: Grouping, settings: Settings) -> None:
        self._args = args
        self._grouping = grouping
        self._has_csv_row_per_call = args.csv and "call" in grouping.names

        default_rows = _DAY_ROWS if grouping.names[0] in TIME_KEYS else _GROUP_ROWS
        self._group_rows = args.rows or default_rows
        self.summary = Summary(
            BY_MODEL if self._has_csv_row_per_call else grouping,
            groups=None if args.json else self._group_rows,
            turns=args.rows or _TURN_ROWS,
            all_trouble=args.json,
        )

        self._receipt_tree: CallTree | None = None
        if not (args.json or args.csv or args.by or args.html):
            self._receipt_tree = CallTree(args.rows or TREE_ROWS)

        self._html: HtmlReport | None = None
        if args.html:
            self._html = HtmlReport(grouping, args.rows or _HTML_TURN_ROWS, Prices(settings.prices))

        self._json_trees: list[Span] | None = None  # The JSON of a single trace has all of its spans.
        if args.json and args.trace is not None:
            self._json_trees = []

    def needed_detail(self) -> Detail:
        """Return which spans the reader has to keep in full for these outputs."""
        if self._receipt_tree is not None or self._html is not None or self._json_trees is not None:
            return "all"
        if self._has_csv_row_per_call or "tool" in self._grouping.names:
            return "tools"
        return "turns"

    def collect(self, roots: Iterator[Span], reader: TraceReader) -> None:
        """Add each tree to every output. A CSV with a row for each call is printed as the trees go by."""
        added_roots = self._add_each(roots)
        if self._has_csv_row_per_call:
            csv_report.write_calls(sys.stdout.buffer, self._grouping, added_roots, whole=not reader.files.skipped)
        for _ in added_roots:  # The generator adds a tree only when it is asked for that tree.
            pass
        self.summary.skipped = reader.files.skipped

    def _add_each(self, roots: Iterator[Span]) -> Iterator[Span]:
        for root in roots:
            self.summary.add(root)
            if self._receipt_tree is not None:
                self._receipt_tree.add(root)
            if self._html is not None:
                self._html.add(root)
            if self._json_trees is not None:
                self._json_trees.append(root)
            yield root

    def write(self, reader: TraceReader) -> None:
        """Save the HTML page, if there is one, and print the report."""
        if self._html is not None:
            _save_html(self._args.html, self._html.render(reader.files))

        if self._args.json:
            json_report.write(sys.stdout, reader, self.summary, self._json_trees)
        elif self._args.csv:
            if not self._has_csv_row_per_call:
                csv_report.write_groups(sys.stdout.buffer, self.summary.groups, whole=self.summary.whole)
        elif self._receipt_tree is not None:
            show_receipt(ConsolePrinter(Console()), self.summary, self._receipt_tree)
        else:
            show_groups(ConsolePrinter(Console()), self.summary, self._group_rows)


def _selected_trees(reader: TraceReader, within: period.Period, trace_prefix: str | None) -> Iterator[Span]:
    """Return the root of each tree in the period. With `--trace`, return only those of that trace."""
    if trace_prefix is None:
        return reader.trees(within)

    trace_id = _find_trace_id(reader, trace_prefix)
    return (root for root in reader.trees(within) if root.trace_id == trace_id)


def _find_trace_id(reader: TraceReader, prefix: str) -> str:
    """Return the id of the only trace that starts with the prefix. Raise `BadInput` if there is none, or several."""
    wanted = prefix.strip().lower().removeprefix("0x")
    matches = (trace_id for trace_id in reader.trace_ids() if trace_id.startswith(wanted))
    first_two = list(islice(matches, 2))
    if not first_two:
        raise BadInput(f"no trace id starts with '{prefix}' in the files.")
    if len(first_two) > 1:
        count = len(first_two) + sum(1 for _ in matches)
        raise BadInput(f"{count:,} trace ids start with '{prefix}', such as {first_two[0]} and {first_two[1]}.")
    return first_two[0]


def _warnings(reader: TraceReader, summary: Summary, within: period.Period) -> list[str]:
    """Return the warnings about the input. They are added to the reader's list, which HTML and JSON show."""
    warnings = reader.files.warnings
    if reader.span_count:
        for name in reader.unseen_attributes:
            warnings.append(unknown_key_warning(name, reader.names_seen))
    warnings += summary.repriced.warnings()

    files_have_spans = reader.first_start <= reader.last_end
    if files_have_spans and not summary.calls and within != period.ALL_TIME:
        warnings.append(
            f"no call is in that period. The files are of {period.Period(reader.first_start, reader.last_end)} UTC."
        )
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
