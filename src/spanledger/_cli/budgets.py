"""`spanledger budgets` lists what each key has used, and changes one key's limits in the shared store."""

import argparse
import os
import time

from .._account import wait_for_record
from .._budgets import accounts, resolve
from .._budgets.records import Change, CounterId, Record
from .._budgets.shared import MEMORY, SQLITE
from .._config import values
from .._config.family import Family
from .._config.loading import load
from .._config.settings import CONFIG, SERVICE_NAME, STORE_URL, Settings
from .._core.variants import Variants, grouped
from .._operations.stores import open_store
from .._report.layout import ConsolePrinter, Terminal
from .._support import parsing
from .._support.faults import log
from . import exit_codes
from .budget_list import BudgetListing

_VERBS = {
    "list": "show what each key has used, nearest its limit first",
    "set": "give one key limits of its own",
    "clear": "put one key back on its budget's limits",
    "reset": "start one key's window again from zero",
}
_WORDS_FOR_NO_KEY = ("", "-", "all")  # Any of these may stand in the key's place for a budget per `all`.
_SIMILAR_KEY_CUTOFF = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, dest="verb")
    for name, summary in _VERBS.items():
        verb = verbs.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        if name == "list":
            verb.add_argument("name", metavar="NAME", nargs="?", help="the budget's name")
            verb.add_argument("--json", action="store_true", help="print every key as JSON")
            verb.add_argument(
                "--top", metavar="N", type=int, default=20, help="rows to show, or 0 for all (default: 20)"
            )
        else:
            verb.add_argument("name", metavar="NAME", help="the budget's name")
            verb.add_argument("key", metavar="KEY", nargs="?", help="such as a tenant's id; none for a budget per all")

        if name == "set":
            verb.add_argument("limits", metavar="LIMITS", nargs="*", help="such as cost_usd=100")
            verb.add_argument("--until", metavar="TIME", help="when they end: 2h, 3d or 2031-01-31T18:00 (UTC)")

        verb.add_argument("--config", metavar="FILE", help=f"the app's file of settings (default: {CONFIG})")
        verb.add_argument("--store", metavar="URL", help=f"the app's store (default: {STORE_URL}, or the file's)")


def main(args: argparse.Namespace) -> int:
    """Run `list`, `set`, `clear` or `reset`, and return the exit code."""
    errors = ConsolePrinter(Terminal(stderr=True))
    log_was_disabled = log.disabled
    log.disabled = True  # The logger's warning about an outage is written for an app, which carries on. We stop.
    try:
        command = _BudgetsCommand(args, errors)
        if args.verb == "list":
            command.list_accounts()
        else:
            command.change_account()
    except BrokenPipeError:  # This is a `ConnectionError` too, but it is about stdout and not about the store.
        raise
    except ConnectionError as error:
        errors.complain(str(error).splitlines(), "red")
        return exit_codes.STORE_UNAVAILABLE
    except ValueError as error:
        errors.complain(str(error).splitlines(), "red")
        return exit_codes.BAD_INPUT
    finally:
        log.disabled = log_was_disabled
    return 0


class _BudgetsCommand:
    """One run of `spanledger budgets` on the app's store. Bad input raises `ValueError` before anything is changed."""

    def __init__(self, args: argparse.Namespace, errors: ConsolePrinter) -> None:
        self._args = args
        self._page = ConsolePrinter(Terminal())
        self._errors = errors

        settings = _load_settings(store_url=args.store, config=args.config)
        self._budgets = grouped(settings.budgets)
        self._uses_default_store = settings.store_url is None

        url = settings.store_url or self._default_store_url(settings)
        _check_reachable(url)
        self._store = open_store(url, "refuse", settings.store_namespace)

    def list_accounts(self) -> None:
        """Print what each key has used of the named budget, or of every budget."""
        args = self._args
        if args.top < 0:
            raise ValueError("--top must be a number of rows, or 0 for all")

        name = None if args.name is None else args.name.strip()
        records = list(self._store.scan(name))
        if name and not records:
            self._find_budget(name)  # This raises if the name is wrong.

        listing = BudgetListing(records, self._budgets)
        if args.json:
            listing.print_json()
        else:
            listing.show(self._page, top=args.top)

        if listing.left_out:
            message = f"{listing.left_out:,} keys are left out, as the store lacks their limits. Give --config."
            self._errors.complain([message], "yellow")

    def change_account(self) -> None:
        """Set or clear one key's limits, or reset what it has used, and print the result."""
        args = self._args
        variants = self._find_budget(args.name.strip())

        # argparse cannot tell a key from a limit, because only the budget says whether it has keys.
        words = [] if args.key is None else [args.key]
        if args.verb == "set":
            words += args.limits
            key = _pop_key(variants, words, has_limits=True)
            limits = values.limits(" ".join(words), ())
            change = accounts.change_for_limits(variants, limits, args.until, time.time())
        else:
            key = _pop_key(variants, words, has_limits=False)
            change = Change(args.verb)

        counter = CounterId.at(variants[0], key, time.time())
        before = wait_for_record(self._store.read(counter))
        if key is not None and _is_blank(before):
            self._report_unseen_key(counter)

        after = wait_for_record(self._store.change(counter, change))
        if not after.budget:
            after = after._replace(budget=variants[-1])
        BudgetListing([after], self._budgets).show(self._page, top=0)

    def _default_store_url(self, settings: Settings) -> str:
        """Return the URL of the SQLite file that the app uses when it names no store, and tell the user about it."""
        file = Family.find().default_file(settings)
        if not file.exists():
            raise ValueError(
                f"no store is set, and there is no default file for the {file.app}: {file.path}\n"
                "An app makes it with its first call under a budget that has a window. Run this command as the app's "
                f"user, with its {SERVICE_NAME}, or else its --config, or else in its working folder. "
                "Or name its store with --store"
            )
        self._errors.complain([f"the store is {file.path}, which serves this machine only."], "dim")
        return f"{SQLITE}{file.path}"

    def _find_budget(self, name: str) -> Variants:
        variants = accounts.find(name, self._budgets, self._store)
        if self._uses_default_store and not variants[0].window:
            raise ValueError(
                f"budget {name!r} has no window, so it ends with the app's processes and no command reaches it. "
                "Give it a window, or name a store"
            )
        return variants

    def _report_unseen_key(self, counter: CounterId) -> None:
        """Deal with a key that the store has not seen, which may be misspelt: warn for `set`, and otherwise raise."""
        problem = f"budget {counter.name!r} has seen nothing of {counter.key!r} in this window."
        similar_key = self._similar_key(counter)
        if similar_key is not None:
            problem += f" Did you mean {similar_key!r}?"

        if self._args.verb != "set":
            raise ValueError(f"{problem} Nothing was changed")
        self._errors.complain([f"{problem} Its limits are set all the same."], "yellow")

    def _similar_key(self, counter: CounterId) -> str | None:
        """Return the key in the store that is most like the counter's, or None if no key is close."""
        keys_by_lower_case = {}
        for record in self._store.scan(counter.name):
            if record.id.key:
                keys_by_lower_case[record.id.key.lower()] = record.id.key

        typed = str(counter.key).strip().lower()
        nearest = parsing.nearest(typed, keys_by_lower_case, _SIMILAR_KEY_CUTOFF)
        return keys_by_lower_case[nearest] if nearest else None


def _load_settings(*, store_url: str | None, config: str | None) -> Settings:
    """Load the app's settings, with the options `--store` and `--config` in place of their variables."""
    environ = dict(os.environ)
    if store_url is not None:
        if not store_url.strip():
            raise ValueError("--store is empty. Give it a value, or leave it out")
        environ[STORE_URL] = store_url

    settings, problems = load(environ, config=config)
    if store_url is not None:
        problems = [problem.replace(STORE_URL, "--store") for problem in problems]
    if problems:
        raise ValueError("\n".join(problems))
    return settings


def _check_reachable(store_url: str) -> None:
    """Raise `ValueError` for a store that is inside the app's processes, or whose file does not exist yet."""
    if store_url == MEMORY:
        raise ValueError("the store is `memory`, so each process keeps its own totals, and no command reaches them")

    if store_url.startswith(SQLITE):
        path = store_url.removeprefix(SQLITE)
        if not os.path.exists(path):
            raise ValueError(f"there is no file {path!r}. The app makes it with its first call")


def _pop_key(variants: Variants, words: list[str], *, has_limits: bool) -> str | None:
    """Remove the key from the front of `words` and return it, so that only limits such as `cost_usd=100` remain.

    Return None for a budget per `all`, and for an empty key, which stands for the work that lacked a key.
    """
    budget = variants[0]
    starts_with_limit = has_limits and bool(words) and "=" in words[0]

    if budget.per == "all":
        if not words or starts_with_limit:
            return None
        word = words.pop(0)
        if word.strip().lower() in _WORDS_FOR_NO_KEY:
            return None
        return accounts.checked_key(variants, word)

    # A key may have "=" in it, so such a word is taken for a limit only if no other word follows.
    if not words or (starts_with_limit and len(words) == 1):
        raise ValueError(f"budget {budget.name!r} is counted per {budget.per}, so give a key after its name")
    return resolve.key_from(words.pop(0))


def _is_blank(record: Record) -> bool:
    """Return whether the store knows nothing of the record's key in this window."""
    return not (any(record.used) or record.overrides or record.changes or record.budget)
