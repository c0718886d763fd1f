"""`spanledger run`: starts an app with tracing on, and prints its receipt when it has ended."""

import argparse
import os
import shlex
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .._config.family import Family
from .._config.handing_on import for_inheriting
from .._config.loading import load
from .._config.settings import CONFIG, Settings
from .._core.budget import Budget
from .._launch import notices, otlp_env, totals
from .._launch.channel import MAX_SPOOL_BYTES, Channel, Marker
from .._launch.run_directory import run_directory
from . import supervisor

if TYPE_CHECKING:
    from .._report.summary import Summary

BAD_SETTING, UNFINISHED, NOT_EXECUTABLE, NOT_FOUND = 2, 3, 126, 127

_PRICES = "SPANLEDGER_PRICES"
_OPTIONS = {
    "budget": "SPANLEDGER_BUDGET",
    "on_exhausted": "SPANLEDGER_ON_EXHAUSTED",
    "price": _PRICES,
    "config": CONFIG,
}
_UNTRACED = "nothing was traced: the command started no Python that has spanledger."
_BOOTSTRAP = Path(__file__).parents[1] / "_launch" / "bootstrap"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "spanledger run [options] COMMAND..."
    parser.add_argument("--out", metavar="FILE", type=Path, help="append the spans to FILE as OTLP JSON lines")
    parser.add_argument("--total", metavar="LIMITS", help="stop the whole command at these limits, such as cost_usd=5")
    each = "limits for each turn, and not for the command, such as cost_usd=0.50,model_calls=20"
    parser.add_argument("--budget", metavar="LIMITS", help=each)
    parser.add_argument(
        "--on-exhausted", metavar="ACTION", help="at the limits of --budget: alert (the default) or stop"
    )
    price = "dollars for a million tokens in and out, such as my-model=2.5/10, or 0 if it is free; can be repeated"
    parser.add_argument("--price", metavar="MODEL=IN/OUT", action="append", help=price)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    parser.add_argument("--quiet", action="store_true", help="print no receipt")
    strict = f"exit with {UNFINISHED} if a turn was incomplete or failed, although the app exited with 0"
    parser.add_argument("--fail-incomplete", action="store_true", help=strict)
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python app.py")


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    environ, settings, problems = _environment(args)
    budgets = settings.budgets
    if not command:
        problems.append("no command was given. Write it like: spanledger run python app.py")
    if args.total is not None:
        try:
            totals.budget_of(args.total)
        except ValueError as error:
            problems.append(f"--total: {error}")
    if args.out and not problems:
        try:
            args.out.open("ab").close()
        except OSError as error:
            problems.append(f"--out: cannot write to {args.out}: {error.strerror}")
    if problems:
        _say(*problems)
        return BAD_SETTING

    with run_directory() as directory, ExitStack() as folders:
        channel = Channel.create(directory, str(args.out.absolute()) if args.out else None, receipt=not args.quiet)
        family = Family.find()
        folders.callback(family.folder.leave)
        total = totals.RunTotal.create(args.total) if args.total else None
        environ |= channel.environment(name_untraced=bool(channel.receipt or total or budgets))
        environ |= family.environment()
        if total:
            folders.callback(total.folder.leave)
            environ |= total.environment()
        if total or any(budget.per != "turn" and not budget.window for budget in budgets):
            supervisor.adopt_orphans()

        def on_start(pid: int) -> None:
            if family.is_alone:
                with suppress(OSError):
                    channel.note_only_process(pid)

        try:
            code = supervisor.run(command, environ, on_start=on_start, meanwhile=notices.relayed(channel, _say))
        except supervisor.CannotStart as error:
            program = shlex.quote(command[0])
            advice = f" Try: spanledger run python {program}" if command[0].endswith(".py") else ""
            _say(f"cannot run {program}: {error.cause.strerror}.{advice}")
            return NOT_FOUND if isinstance(error.cause, FileNotFoundError) else NOT_EXECUTABLE
        try:
            channel.complete_out()
        except OSError as error:
            _say(f"--out: cannot add the last spans to {args.out}: {error.strerror}")
        unfinished = args.fail_incomplete and code == 0 and channel.has(Marker.UNFINISHED)
        capped = total is not None and total.has_refused
        with suppress(OSError):  # With the terminal gone, the exit code is still the app's.
            if channel.receipt:
                per_turn = budgets if args.budget and not total else ()
                _print_receipt(channel, next((budget for budget in per_turn if budget.name == "default"), None))
            elif total and not channel.has(Marker.STARTED):
                _say(_UNTRACED)
            if capped:
                _say("--total refused a call" + (f", so the exit code is {UNFINISHED}." if code == 0 else "."))
            elif unfinished:
                _say(f"a turn was incomplete or failed, so the exit code is {UNFINISHED} (--fail-incomplete).")
    return UNFINISHED if unfinished or (capped and code == 0) else supervisor.exit_like(code)


def _environment(args: argparse.Namespace) -> tuple[dict[str, str], Settings, list[str]]:
    """The app's environment, the settings in it, and what is wrong with them."""
    given = {option: value for option in _OPTIONS if (value := getattr(args, option)) is not None}
    if args.price:  # They add to the variable's, as prices merge by model.
        given["price"] = ",".join(filter(None, [os.environ.get(_PRICES), *args.price]))
    environ = {**os.environ, **{_OPTIONS[option]: value for option, value in given.items()}}
    settings, problems = load(environ)
    problems += otlp_env.read(environ)[1]
    for option, value in given.items():
        variable, flag = _OPTIONS[option], "--" + option.replace("_", "-")
        problems = [flag + text.removeprefix(variable) if text.startswith(variable) else text for text in problems]
        if not value.strip():  # An unset shell variable must not silently lift a budget.
            problems.append(f"{flag} is empty. Give it a value, or leave it out")
    environ |= for_inheriting(settings)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_BOOTSTRAP), environ.get("PYTHONPATH"))))
    return environ, settings, problems


def _print_receipt(channel: Channel, per_turn: Budget | None) -> None:
    """`per_turn` is a `--budget` that may have been meant as a `--total`."""
    # Imported here, so that the app does not wait for rich to load.
    from .._report.layout import Terminal
    from .._report.receipt import print_receipt

    if not channel.has(Marker.STARTED):
        _say(_UNTRACED)
        return
    terminal = Terminal(stderr=True)
    if terminal.is_terminal:
        terminal.line()  # to set it apart from the app's output
    summary = print_receipt(channel.spool, terminal)
    if summary and per_turn and _only_together_over(summary, per_turn):
        _say("--budget limits each turn, and together they spent more. To cap the whole command, use --total.")
    if channel.spool_is_full:
        _say(
            f"this receipt is too low: it covers only the first {MAX_SPOOL_BYTES >> 20} MiB of spans. Budgets counted "
            "every call. For all of a long run, use --out FILE and `spanledger report FILE`."
        )
    if channel.has(Marker.SAMPLED):
        _say("a sampler dropped spans, so this receipt may be too low. Budgets counted every call.")
    if otlp_env.sdk_disabled(os.environ):
        _say("OTEL_SDK_DISABLED is true, so no span was recorded. Budgets counted every call.")


def _only_together_over(summary: "Summary", budget: Budget) -> bool:
    spent = summary.total
    tokens = {"tokens": spent.input_tokens + spent.output_tokens}
    used = tokens | {
        name: getattr(spent, name) for name in ("cost_usd", "input_tokens", "output_tokens", "model_calls")
    }
    over = any((most := getattr(budget, name)) is not None and (amount or 0) > most for name, amount in used.items())
    return over and not any(state == "exhausted" for state, _, _ in summary.budget_counts)


def _say(*lines: str) -> None:
    from .._report.layout import Page, Terminal

    Page(Terminal(stderr=True)).complain(lines)
