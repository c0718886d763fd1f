"""The entry point of the `spanledger` command, which picks a subcommand and imports only that one."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import exit_codes

# Each subcommand is the module of the same name, which has the functions `add_arguments` and `main`.
_COMMANDS = {
    "run": "run an unchanged app with tracing on, and print its receipt",
    "check": "check the settings, and show what is in force",
    "budgets": "see what each tenant has used, and raise or reset one",
    "report": "print the receipt, or grouped spend, from trace files",
    "reconcile": "hold trace files against a provider's usage or cost export",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit code."""
    if argv is None:
        argv = sys.argv[1:]

    parser = argparse.ArgumentParser(prog="spanledger", description="Traces of LLM apps that equal the bill.")
    parser.add_argument("--version", action="version", version=f"spanledger {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        if argv and argv[0] == name:
            module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(main=module.main)

    args = parser.parse_args(argv)
    try:
        return int(args.main(args))
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as in `spanledger report --json FILE | head`. Python flushes stdout as it exits, which
        # would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exit_codes.BROKEN_PIPE
