"""`spanledger run` starts an app with tracing on, and prints the app's receipt when it has ended."""

import argparse
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._config.family import Family
from .._config.handing_on import for_inheriting
from .._config.loading import load
from .._config.settings import CONFIG, Settings
from .._core.budget import Budget
from .._launch import feeds, notices, otlp_env, totals
from .._launch.channel import MAX_SPOOL_BYTES, Channel, Marker
from .._launch.run_directory import run_directory
from . import exit_codes, supervisor

if TYPE_CHECKING:
    from .._report.summary import Summary

_PRICES = "SPANLEDGER_PRICES"
# These options reach the app as environment variables.
_VARIABLE_OF_OPTION = {
    "budget": "SPANLEDGER_BUDGET",
    "on_exhausted": "SPANLEDGER_ON_EXHAUSTED",
    "price": _PRICES,
    "config": CONFIG,
}
_NOTHING_TRACED = "nothing was traced: the command started no Python that has spanledger."
_BOOTSTRAP_DIRECTORY = Path(__file__).parents[1] / "_launch" / "bootstrap"


class _AppEnvironment(NamedTuple):
    """The environment variables for the app, the settings that they give, and a message for each malformed one."""

    variables: dict[str, str]
    settings: Settings
    problems: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "spanledger run [options] COMMAND..."
    parser.add_argument("--out", metavar="FILE", type=Path, help="append the spans to FILE as OTLP JSON lines")
    parser.add_argument("--total", metavar="LIMITS", help="stop the whole command at these limits, such as cost_usd=5")
    parser.add_argument(
        "--budget",
        metavar="LIMITS",
        help="limits for each turn, and not for the command, such as cost_usd=0.50,model_calls=20",
    )
    parser.add_argument(
        "--on-exhausted", metavar="ACTION", help="at the limits of --budget: alert (the default) or stop"
    )
    parser.add_argument(
        "--price",
        metavar="MODEL=IN/OUT",
        action="append",
        help="dollars for a million tokens in and out, such as my-model=2.5/10, or 0 if it is free; can be repeated",
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    parser.add_argument(
        "--live", action="store_true", help="show each call and tool as it ends, with the running cost, on stderr"
    )
    parser.add_argument("--quiet", action="store_true", help="print no receipt")
    parser.add_argument(
        "--fail-incomplete",
        action="store_true",
        help=f"exit with {exit_codes.UNFINISHED} if a turn was incomplete or failed, although the app exited with 0",
    )
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python app.py")


def main(args: argparse.Namespace) -> int:
    """Run the app, and return the exit code. If a signal killed the app, end this process by the same signal."""
    command = args.command
    if command and command[0] == "--":
        command = command[1:]

    environment = _app_environment(args)
    problems = _find_problems(args, command, environment)
    if problems:
        _print_messages(*problems)
        return exit_codes.BAD_INPUT

    for message in otlp_env.unserved_exporters(environment.variables):
        _print_messages(message)

    with run_directory() as directory, ExitStack() as cleanup:
        run = _AppRun(args, environment, directory, cleanup)
        try:
            app_exit_code = run.run_app(command)
        except supervisor.CannotStart as error:
            return _report_cannot_start(command[0], error.cause)
        exit_code = run.finish(app_exit_code)
    return supervisor.exit_like(exit_code)


class _AppRun:
    """One run of the app, with the channel that its processes report through and the budgets that they share."""

    def __init__(
        self, args: argparse.Namespace, environment: _AppEnvironment, directory: str, cleanup: ExitStack
    ) -> None:
        """Set the run up. `directory` is for its temporary files, and `cleanup` is closed when it is over."""
        self._args = args
        self._variables = environment.variables
        self._budgets = environment.settings.budgets
        self._agents = environment.settings.agents

        out_path = str(args.out.absolute()) if args.out else None
        has_console = bool(otlp_env.console_signals(self._variables))
        self._channel = Channel.create(directory, out_path, receipt=not args.quiet, live=args.live, console=has_console)

        self._family = Family.find()
        cleanup.callback(self._family.folder.leave)

        self._total: totals.RunTotal | None = None
        if args.total:
            self._total = totals.RunTotal.create(args.total)
            cleanup.callback(self._total.folder.leave)

    def run_app(self, command: Sequence[str]) -> int:
        """Start the app and wait for it. Return its exit code, or minus the number of the signal that killed it."""
        counts_spend = bool(self._channel.receipt or self._args.live or self._total or self._budgets)
        variables = self._variables | self._channel.environment(name_untraced=counts_spend)
        variables |= self._family.environment()
        if self._total:
            variables |= self._total.environment()

        has_budget_for_the_whole_run = any(budget.per != "turn" and not budget.window for budget in self._budgets)
        if self._total or has_budget_for_the_whole_run:
            supervisor.adopt_orphans()

        return supervisor.run(command, variables, on_start=self._on_app_started, while_running=self._relaying())

    @contextmanager
    def _relaying(self) -> Iterator[None]:
        """Print what the app's processes report, for the length of a `with` block."""
        with ExitStack() as relays:
            relays.enter_context(notices.relayed(self._channel, _print_messages))

            # These modules are imported here so that the app's start does not wait for them to load.
            if self._channel.has_feed(self._channel.console_feed):
                from .._launch import console

                relays.enter_context(feeds.followed(self._channel.console_feed, console.print_lines))
            if self._args.live:
                from . import live

                relays.enter_context(live.shown(self._channel.live_feed))
            yield

    def _on_app_started(self, pid: int) -> None:
        if self._family.is_alone:
            with suppress(OSError):
                self._channel.note_only_process(pid)

    def finish(self, app_exit_code: int) -> int:
        """Complete the `--out` file, print the receipt and any notes, and return the code to exit with."""
        try:
            self._channel.complete_out()
        except OSError as error:
            _print_messages(f"--out: cannot add the last spans to {self._args.out}: {error.strerror}")

        succeeded = app_exit_code == 0
        fails_as_incomplete = self._args.fail_incomplete and succeeded and self._channel.has(Marker.UNFINISHED)
        total_refused = self._total is not None and self._total.has_refused

        with suppress(OSError):  # Printing fails if the terminal is gone, and that must not change the exit code.
            if self._channel.receipt:
                self._print_receipt()
            elif (self._total or self._args.live) and not self._channel.has(Marker.STARTED):
                _print_messages(_NOTHING_TRACED)

            if self._agents:
                self._warn_of_agents_not_found()

            changed_code = f"so the exit code is {exit_codes.UNFINISHED}"
            if total_refused and succeeded:
                _print_messages(f"--total refused a call, {changed_code}.")
            elif total_refused:
                _print_messages("--total refused a call.")
            elif fails_as_incomplete:
                _print_messages(f"a turn was incomplete or failed, {changed_code} (--fail-incomplete).")

        if fails_as_incomplete or (total_refused and succeeded):
            return exit_codes.UNFINISHED
        return app_exit_code

    def _warn_of_agents_not_found(self) -> None:
        from .._adapters.agents.notices import describe_unsettled  # The app's start does not wait for this to load.

        _print_messages(*describe_unsettled(self._agents, self._family))

    def _print_receipt(self) -> None:
        # These are imported here so that the app's start does not wait for rich to load.
        from .._report.layout import Terminal
        from .._report.receipt import print_receipt

        if not self._channel.has(Marker.STARTED):
            _print_messages(_NOTHING_TRACED)
            return

        terminal = Terminal(stderr=True)
        if terminal.is_terminal:
            terminal.line()  # A blank line sets the receipt apart from the app's output.
        summary = print_receipt(self._channel.spool, terminal)

        if summary and self._may_have_meant_total(summary):
            _print_messages(
                "--budget limits each turn, and together they spent more. To cap the whole command, use --total."
            )
        if self._channel.spool_is_full:
            _print_messages(
                f"this receipt is too low: it covers only the first {MAX_SPOOL_BYTES >> 20} MiB of spans. Budgets "
                "counted every call. For all of a long run, use --out FILE and `spanledger report FILE`."
            )
        if self._channel.has(Marker.SAMPLED):
            _print_messages("a sampler dropped spans, so this receipt may be too low. Budgets counted every call.")
        if otlp_env.sdk_disabled(os.environ):
            _print_messages("OTEL_SDK_DISABLED is true, so no span was recorded. Budgets counted every call.")

    def _may_have_meant_total(self, summary: "Summary") -> bool:
        """Return whether the turns together passed `--budget`, although no budget was exhausted."""
        if not self._args.budget or self._total:
            return False
        if any(state == "exhausted" for state, _, _ in summary.budget_counts):
            return False

        for budget in self._budgets:
            if budget.name == "default":  # This is the name of the budget that `--budget` makes.
                return _run_is_over_budget(summary, budget)
        return False


def _run_is_over_budget(summary: "Summary", budget: Budget) -> bool:
    """Return whether the whole run spent more than one of a budget's limits on cost, tokens or model calls."""
    spent = summary.total
    used_by_dimension = {
        "tokens": spent.input_tokens + spent.output_tokens,
        "cost_usd": spent.cost_usd or 0,
        "input_tokens": spent.input_tokens,
        "output_tokens": spent.output_tokens,
        "model_calls": spent.model_calls,
    }
    for dimension, used in used_by_dimension.items():
        limit = getattr(budget, dimension)
        if limit is not None and used > limit:
            return True
    return False


def _app_environment(args: argparse.Namespace) -> _AppEnvironment:
    """Turn the options into environment variables for the app, and check the settings that result."""
    options = _given_options(args)
    variables = dict(os.environ)
    for option, value in options.items():
        variables[_VARIABLE_OF_OPTION[option]] = value

    settings, problems = load(variables)
    _, export_problems = otlp_env.read(variables)
    problems += export_problems

    for option, value in options.items():
        flag = "--" + option.replace("_", "-")
        problems = [_naming_the_flag(problem, _VARIABLE_OF_OPTION[option], flag) for problem in problems]
        if not value.strip():  # An unset shell variable must not silently lift a budget.
            problems.append(f"{flag} is empty. Give it a value, or leave it out")

    variables |= for_inheriting(settings)
    python_path = [str(_BOOTSTRAP_DIRECTORY)]
    if variables.get("PYTHONPATH"):
        python_path.append(variables["PYTHONPATH"])
    variables["PYTHONPATH"] = os.pathsep.join(python_path)
    return _AppEnvironment(variables, settings, problems)


def _given_options(args: argparse.Namespace) -> dict[str, str]:
    """Return the value for the environment variable of each option that was given, by the option's name."""
    options = {}
    for option in _VARIABLE_OF_OPTION:
        value = getattr(args, option)
        if value is not None:
            options[option] = value

    if args.price:  # Prices merge by model, so the options add to those in the variable.
        prices = [os.environ.get(_PRICES, ""), *args.price]
        options["price"] = ",".join(price for price in prices if price)
    return options


def _naming_the_flag(problem: str, variable: str, flag: str) -> str:
    """Reword a problem with an environment variable so that it names the option that the user typed."""
    if problem.startswith(variable):
        return flag + problem.removeprefix(variable)
    return problem


def _find_problems(args: argparse.Namespace, command: Sequence[str], environment: _AppEnvironment) -> list[str]:
    """Return every reason not to start the app. If there is none, the `--out` file exists afterwards."""
    problems = list(environment.problems)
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
    return problems


def _report_cannot_start(program: str, error: OSError) -> int:
    """Say why the app's program could not be started, and return the exit code that a shell would."""
    quoted = shlex.quote(program)
    message = f"cannot run {quoted}: {error.strerror}."
    if program.endswith(".py"):
        message += f" Try: spanledger run python {quoted}"
    _print_messages(message)

    if isinstance(error, FileNotFoundError):
        return exit_codes.NOT_FOUND
    return exit_codes.NOT_EXECUTABLE


def _print_messages(*messages: str) -> None:
    """Print each message to stderr, with `spanledger:` in front."""
    from .._report.layout import ConsolePrinter, Terminal

    ConsolePrinter(Terminal(stderr=True)).complain(messages)
