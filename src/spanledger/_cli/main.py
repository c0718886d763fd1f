"""The console script: picks a command, and loads only that one."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

_COMMANDS = {
    "run": "run an unchanged app with tracing on, and print its receipt",
    "check": "check the settings, and show what is in force",
    "budgets": "see what each tenant has used, and raise or reset one",
    "report": "print the receipt, or grouped spend, from trace files",
    "reconcile": "hold trace files against a provider's usage or cost export",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="spanledger", description="Traces of LLM apps that equal the bill.")
    parser.add_argument("--version", action="version", version=f"spanledger {version('spanledger')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(argv)
    try:
        return int(args.main(args))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `spanledger report --json FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
