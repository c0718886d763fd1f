"""`spanledger report`: the receipt, or grouped spend, from trace files."""

import argparse
import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from .._report.json_report import document
from .._report.layout import Page
from .._report.reader import BadInput, Reader
from .._report.receipt import TREE_ROWS, show_groups, show_receipt
from .._report.span import Span
from .._report.summary import Summary
from .._report.traces import assemble

LARGE_INPUT = 8 * 2**20
_GROUP_ROWS = 20
_TURN_ROWS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="OTLP JSON lines")
    parser.add_argument("--trace", metavar="ID", help="only this trace; a unique prefix of its id will do")
    parser.add_argument("--by", metavar="KEY", help="group spend by model, turn, outcome or any attribute's name")
    usual = f"{TREE_ROWS} in the tree, {_GROUP_ROWS} groups, {_TURN_ROWS} turns"
    parser.add_argument("--rows", metavar="N", type=_positive, help=f"rows in each table (default: {usual})")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def main(args: argparse.Namespace) -> int:
    errors = Console(stderr=True)
    reader = Reader(attribute=args.by)
    try:
        roots = _load(reader, args.files, errors)
        if args.trace is not None:
            trace_id = _find_trace(reader, args.trace)
            roots = [root for root in roots if root.trace_id == trace_id]
    except BadInput as error:
        Page(errors).say_unbroken(f"spanledger: {error}", "red")
        return 2
    summary = Summary(roots, reader.skipped_lines)
    turns = args.rows or _TURN_ROWS
    if args.json:
        report = document(reader, summary, args.by or "model", turns=turns, with_spans=args.trace is not None)
        Console().out(json.dumps(report), highlight=False)
    elif args.by:
        show_groups(Page(Console()), summary, args.by, rows=args.rows or _GROUP_ROWS, turns=turns)
    else:
        listed = turns if len(summary.turns) > 1 else 0
        show_receipt(Page(Console()), summary, rows=args.rows or TREE_ROWS, turns=listed)
    Page(errors).complain(reader.warnings, "yellow")
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _load(reader: Reader, paths: list[Path], console: Console) -> list[Span]:
    size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    with ExitStack() as stack:
        if size >= LARGE_INPUT and console.is_terminal:
            columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
            progress = stack.enter_context(Progress(*columns, console=console, transient=True))
            reader.advance = partial(progress.advance, progress.add_task("Reading", total=size))
        for path in paths:
            reader.read(path)
        return assemble(reader.traces)


def _find_trace(reader: Reader, prefix: str) -> str:
    found = sorted(trace_id for trace_id in reader.traces if trace_id.startswith(prefix.lower().removeprefix("0x")))
    if not found:
        raise BadInput(f"no trace id starts with '{prefix}' among the {len(reader.traces):,} in the files.")
    if len(found) > 1:
        raise BadInput(f"{len(found):,} trace ids start with '{prefix}', such as {found[0]} and {found[1]}.")
    return found[0]
