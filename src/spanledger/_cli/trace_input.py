"""The options that say which calls to read and how to price them, for `report` and `reconcile`."""

import argparse
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console

from .._config.loading import load
from .._config.settings import CONFIG, Settings
from .._core import price_list
from .._report.bad_input import BadInput
from .._report.file_search import FileSearch
from .._report.layout import Page
from .._report.reader import Detail, Reader
from .._report.reprice import Repricer

BAD_INPUT = 2
LARGE_INPUT = 8 * 2**20
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # At the usual 700, a fifth of the time goes on collecting.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = "OTLP JSON lines, plain or gzip, or a folder of such files"
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help=files)
    parser.add_argument("--since", metavar="TIME", help="only calls from then on: 2026-11-01, 2026-11-01T09:00 or 7d")
    parser.add_argument("--until", metavar="TIME", help="only calls before then. Times are in UTC unless they say so")
    parser.add_argument("--reprice", action="store_true", help="price the recorded usage with today's list and yours")
    parser.add_argument("--config", metavar="FILE", help=f"a TOML file with your prices (default: {CONFIG})")


def reporting_errors(command: Callable[[Console], int]) -> int:
    """`command` is given the console for warnings."""
    errors, usual = Console(stderr=True), gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return command(errors)
    except BadInput as error:
        Page(errors).complain([str(error)], "red")
    finally:
        gc.set_threshold(*usual)
    return BAD_INPUT


def settings_of(args: argparse.Namespace) -> Settings:
    settings, problems = load(config=args.config)
    if problems:
        raise BadInput(" ".join(f"{problem.rstrip('.')}." for problem in problems))
    return settings


@contextmanager
def reading(
    args: argparse.Namespace, settings: Settings, console: Console, detail: Detail, attributes: Sequence[str] = ()
) -> Iterator[Reader]:
    """A reader that has read the files."""
    if args.config is not None and not args.reprice:
        raise BadInput("--config gives the prices for --reprice. Add that, or leave it out for the recorded costs.")
    with Reader(attributes, Repricer(settings.prices) if args.reprice else None, detail) as reader:
        if args.reprice and settings.update_prices:
            advice = "Upgrade that package for the newest."
            reader.files.warnings.append(f"--reprice downloads no prices, and uses {price_list.describe()}. {advice}")
        search = FileSearch(args.files)
        size = sum(os.path.getsize(path) for path in search.files if os.path.isfile(path))
        with ExitStack() as stack:
            if size >= LARGE_INPUT and console.is_terminal:
                from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

                columns = "{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
                progress = stack.enter_context(Progress(*columns, console=console, transient=True))
                reader.files.advance = partial(progress.advance, progress.add_task("Reading", total=size))
            reader.read_all(search)
        yield reader
