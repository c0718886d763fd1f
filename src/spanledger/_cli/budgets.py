"""`spanledger budgets`: lists what each key has used, and changes one key's limits in the shared store."""

import argparse
import os
import time

from .._budgets import accounts, resolve
from .._budgets.records import Change, CounterId, Record
from .._budgets.shared import MEMORY, SQLITE
from .._config import values
from .._config.family import Family
from .._config.loading import load
from .._config.settings import CONFIG, SERVICE_NAME, STORE_URL, Settings
from .._core.variants import Variants, grouped
from .._operations.stores import open_store
from .._report.layout import Page, Terminal
from .._support import Completion, parsing
from .._support.faults import log
from . import budget_list

UNAVAILABLE, BAD_INPUT = 1, 2
_VERBS = {
    "list": "show what each key has used, nearest its limit first",
    "set": "give one key limits of its own",
    "clear": "put one key back on its budget's limits",
    "reset": "start one key's window again from zero",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, dest="verb")
    for name, summary in _VERBS.items():
        verb = verbs.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        verb.add_argument("name", metavar="NAME", nargs="?" if name == "list" else None, help="the budget's name")
        if name == "list":
            verb.add_argument("--json", action="store_true", help="print every key as JSON")
            verb.add_argument(
                "--top", metavar="N", type=int, default=20, help="rows to show, or 0 for all (default: 20)"
            )
        else:
            verb.add_argument("key", metavar="KEY", nargs="?", help="such as a tenant's id; none for a budget per all")
        if name == "set":
            verb.add_argument("limits", metavar="LIMITS", nargs="*", help="such as cost_usd=100")
            verb.add_argument("--until", metavar="TIME", help="when they end: 2h, 3d or 2031-01-31T18:00 (UTC)")
        verb.add_argument("--config", metavar="FILE", help=f"the app's file of settings (default: {CONFIG})")
        verb.add_argument("--store", metavar="URL", help=f"the app's store (default: {STORE_URL}, or the file's)")


def main(args: argparse.Namespace) -> int:
    errors, was_disabled = Page(Terminal(stderr=True)), log.disabled
    log.disabled = True  # Its warning of an outage is for an app, which goes on.
    try:
        command = _Command(args, errors)
        command.show() if args.verb == "list" else command.change()
    except BrokenPipeError:
        raise
    except (ValueError, ConnectionError) as error:
        errors.complain(str(error).splitlines(), "red")
        return UNAVAILABLE if isinstance(error, ConnectionError) else BAD_INPUT
    finally:
        log.disabled = was_disabled
    return 0


class _Command:
    """One run of the command. Bad input raises `ValueError`, before anything is changed."""

    def __init__(self, args: argparse.Namespace, errors: Page) -> None:
        self._args, self._page, self._errors = args, Page(Terminal()), errors
        if args.store is not None and not args.store.strip():
            raise ValueError("--store is empty. Give it a value, or leave it out")
        environ = {**os.environ, STORE_URL: args.store} if args.store else os.environ
        settings, problems = load(environ, config=args.config)
        if args.store:
            problems = [text.replace(STORE_URL, "--store") for text in problems]
        if problems:
            raise ValueError("\n".join(problems))
        self._budgets = grouped(settings.budgets)
        self._is_default = settings.store_url is None
        url = settings.store_url or self._default_url(settings)
        if url == MEMORY:
            raise ValueError("the store is `memory`, so each process keeps its own totals, and no command reaches them")
        if url.startswith(SQLITE) and not os.path.exists(path := url.removeprefix(SQLITE)):
            raise ValueError(f"there is no file {path!r}. The app makes it with its first call")
        self._store = open_store(url, "refuse", settings.store_namespace)

    def _default_url(self, settings: Settings) -> str:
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

    def _find(self, name: str) -> Variants:
        variants = accounts.find(name, self._budgets, self._store)
        if self._is_default and not variants[0].window:
            raise ValueError(
                f"budget {name!r} has no window, so it ends with the app's processes and no command reaches it. "
                "Give it a window, or name a store"
            )
        return variants

    def show(self) -> None:
        name = self._args.name and self._args.name.strip()
        if self._args.top < 0:
            raise ValueError("--top must be a number of rows, or 0 for all")
        records = list(self._store.scan(name))
        if name and not records:
            self._find(name)
        listing = budget_list.Listing(records, self._budgets)
        listing.print_json() if self._args.json else listing.show(self._page, self._args.top)
        if listing.unknown:
            message = f"{listing.unknown:,} keys are left out, as the store lacks their limits. Give --config."
            self._errors.complain([message], "yellow")

    def change(self) -> None:
        args = self._args
        variants = self._find(args.name.strip())
        words = [word for word in (args.key, *getattr(args, "limits", ())) if word is not None]
        key = _take_key(variants, words, has_limits=args.verb == "set")
        change = Change(args.verb)
        if args.verb == "set":
            change = accounts.setting(variants, values.limits(" ".join(words), ()), args.until, time.time())
        counter = CounterId.at(variants[0], key, time.time())
        before = _answer(self._store.read(counter))
        if key is not None and not (any(before.used) or before.overrides or before.changes or before.budget):
            problem = f"budget {counter.name!r} has seen nothing of {key!r} in this window.{self._guess(counter)}"
            if args.verb != "set":
                raise ValueError(f"{problem} Nothing was changed")
            self._errors.complain([f"{problem} Its limits are set all the same."], "yellow")
        after = _answer(self._store.change(counter, change))
        budget_list.Listing([after._replace(budget=after.budget or variants[-1])], self._budgets).show(self._page, 0)

    def _guess(self, counter: CounterId) -> str:
        keys = {record.id.key.lower(): record.id.key for record in self._store.scan(counter.name) if record.id.key}
        guess = parsing.nearest(str(counter.key).strip().lower(), keys, 0.8)
        return f" Did you mean {keys[guess]!r}?" if guess else ""


def _take_key(variants: Variants, words: list[str], *, has_limits: bool) -> str | None:
    """Takes the key off the front of `words`. An empty one is the total of the work that lacked a key."""
    name, per = variants[0].name, variants[0].per
    if per == "all":
        given = words.pop(0) if words and not (has_limits and "=" in "".join(words[:1])) else ""
        return accounts.checked_key(variants, None if given.strip().lower() in ("", "-", "all") else given)
    if not words or (has_limits and len(words) == 1 and "=" in words[0]):
        raise ValueError(f"budget {name!r} is counted per {per}, so give a key after its name")
    return resolve.key_from(words.pop(0))


def _answer(answer: Completion[Record | ConnectionError]) -> Record:
    answer.wait()
    return accounts.record_in(answer)
