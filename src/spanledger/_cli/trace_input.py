"""What `spanledger report` and `spanledger reconcile` share: the options that name traces, and reading those."""

import argparse
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from rich.console import Console

from .._config.loading import load
from .._config.settings import CONFIG, Settings
from .._core import price_list
from .._report.bad_input import BadInput
from .._report.file_search import FileSearch
from .._report.layout import ConsolePrinter
from .._report.period import Period
from .._report.reader import Detail, Focus, TraceReader
from .._report.reprice import Repricer
from . import exit_codes

LARGE_INPUT = 8 * 2**20
"""The size in bytes from which a terminal shows a progress bar."""

_GC_THRESHOLD = 20_000  # At Python's default of 700, a fifth of the time goes on garbage collection.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="*",
        type=Path,
        help="OTLP JSON, a download from Jaeger or Tempo, or console output, plain or gzip; or a folder of such files",
    )
    parser.add_argument("--jaeger", metavar="URL", help="read from the Jaeger whose web page is at this address")
    parser.add_argument(
        "--service", metavar="NAME", action="append", default=[], help="with --jaeger, whose traces. Repeat it for more"
    )
    parser.add_argument(
        "--jaeger-header",
        metavar="HEADER",
        action="append",
        default=[],
        help="with --jaeger, a header to send, such as 'Authorization: Bearer TOKEN'",
    )
    parser.add_argument(
        "--since", metavar="TIME", help="only calls from then on: 2026-11-01, 2026-11-01T09:00Z, today, yesterday or 7d"
    )
    parser.add_argument("--until", metavar="TIME", help="only calls before then, in the same forms")
    parser.add_argument("--reprice", action="store_true", help="price the recorded usage with today's list and yours")
    parser.add_argument("--config", metavar="FILE", help=f"a TOML file with your prices (default: {CONFIG})")


def run_command(command: Callable[[argparse.Namespace, Console], int], args: argparse.Namespace) -> int:
    """Run a command that reads trace files, print any `BadInput` that it raises, and return the exit code.

    The command is called with its arguments and the console for its warnings.
    """
    stderr = Console(stderr=True)
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        _check_sources(args)
        return command(args, stderr)
    except BadInput as error:
        ConsolePrinter(stderr).complain([str(error)], "red")
        return exit_codes.BAD_INPUT
    finally:
        gc.set_threshold(*previous_thresholds)


def load_settings(args: argparse.Namespace) -> Settings:
    """Load the settings from the environment and `--config`. Raise `BadInput` if any is malformed."""
    settings, problems = load(config=args.config)
    if problems:
        sentences = [problem.rstrip(".") + "." for problem in problems]
        raise BadInput(" ".join(sentences))
    return settings


@contextmanager
def read_traces(
    args: argparse.Namespace,
    settings: Settings,
    stderr: Console,
    *,
    periods: Sequence[Period],
    detail: Detail,
    attributes: Sequence[str] = (),
    focus: Focus | None = None,
) -> Iterator[TraceReader]:
    """Read the trace files or the Jaeger that the arguments name, and yield the reader that holds their spans.

    Jaeger is searched only for `periods`. `detail` says which spans to keep in full, and `attributes` which attributes'
    values to keep for grouping. `focus` names a trace of which more is kept.
    """
    if args.config is not None and not args.reprice:
        raise BadInput("--config gives the prices for --reprice. Add that, or leave it out for the recorded costs.")

    repricer = Repricer(settings.prices) if args.reprice else None
    with TraceReader(attributes, repricer, detail, focus) as reader:
        if args.reprice and settings.update_prices:
            reader.files.warnings.append(
                f"--reprice downloads no prices, and uses {price_list.describe()}. Upgrade that package for the newest."
            )

        if args.jaeger is not None:
            _read_jaeger(reader, args, periods, stderr)
        else:
            _read_files(reader, args.files, stderr)
        yield reader


def _check_sources(args: argparse.Namespace) -> None:
    """Raise `BadInput` unless the arguments name either files, or a Jaeger and a service."""
    if args.jaeger is None:
        if args.service or args.jaeger_header:
            raise BadInput(
                "--service and --jaeger-header need --jaeger URL. With files, use --where service.name=NAME."
            )
        if not args.files:
            raise BadInput("name a trace FILE or a folder, or give --jaeger URL --service NAME.")
    elif args.files:
        raise BadInput("--jaeger reads in place of files. Leave out one or the other.")
    elif not args.service:
        raise BadInput("--jaeger needs --service NAME, which is the app's OTEL_SERVICE_NAME.")


def _read_jaeger(reader: TraceReader, args: argparse.Namespace, periods: Sequence[Period], stderr: Console) -> None:
    # These load the HTTP client and TLS, which a report on files does without.
    from .._report.jaeger_api import JaegerApi
    from .._report.jaeger_search import JaegerSearch

    api = JaegerApi(args.jaeger, args.jaeger_header)
    search = JaegerSearch(api, args.service, periods, reader.files)
    with stderr.status("Reading from Jaeger") if stderr.is_terminal else nullcontext():
        reader.read_from(search.read)


def _read_files(reader: TraceReader, paths: Sequence[Path], stderr: Console) -> None:
    search = FileSearch(paths)
    total_bytes = sum(os.path.getsize(path) for path in search.files if os.path.isfile(path))
    if total_bytes >= LARGE_INPUT and stderr.is_terminal:
        _read_with_progress_bar(reader, search, total_bytes, stderr)
    else:
        reader.read_all(search)


def _read_with_progress_bar(reader: TraceReader, search: FileSearch, total_bytes: int, stderr: Console) -> None:
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=stderr, transient=True) as progress:
        task = progress.add_task("Reading", total=total_bytes)
        reader.files.advance = partial(progress.advance, task)
        reader.read_all(search)
