"""Makes and parses the names of our keys in Redis.

An account's keys have one of two layouts, in which each part is percent-encoded:

    on one primary:  spanledger:v1:NAME:PER:WINDOW:START:KEY
    with shards:     spanledger:v1:{NAME:PER:WINDOW:KEY}:START

The braces are a hash tag, which keeps an account's keys in one slot and spreads the accounts over all the slots.
"""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from ..records import CounterId

PREFIX = "spanledger:v1:"
_OVERRIDES = "limits"  # stands in place of START in the key of an account's overrides
_PLAIN_KEY = re.compile(rf"{PREFIX}(?P<budget>[^:{{]+:[^:]+:\w*):(?P<start>\d*|{_OVERRIDES}):(?P<key>[^:]*)")
_TAGGED_KEY = re.compile(rf"{PREFIX}{{(?P<budget>[^:]+:[^:]+:\w*):(?P<key>[^:]*)}}:(?P<start>\d*|{_OVERRIDES})")


class CounterKeys(NamedTuple):
    """The keys of one counter's three hashes, in the order in which `rules.lua` takes them."""

    counter: str  # the totals, the writers' subtotals and the alerts
    reservations: str  # the writers' leases
    overrides: str  # the account's overrides, which outlast the counter's window


class ParsedKey(NamedTuple):
    """What a key in Redis holds: a counter's totals, or an account's overrides."""

    counter: CounterId  # for overrides, the id of the account
    is_overrides: bool


@lru_cache(maxsize=4096)
def keys_of(counter: CounterId, sharded: bool) -> CounterKeys:
    """Return a counter's keys, in the layout for a store with or without shards."""
    # None, and a start of 0, are written as nothing.
    parts = (counter.name, counter.per, counter.window, counter.start, counter.key)
    name, per, window, start, key = (quote(str(part or ""), safe="") for part in parts)
    budget = f"{name}:{per}:{window}"

    if sharded:
        account = f"{PREFIX}{{{budget}:{key}}}"
        totals = f"{account}:{start}"
        overrides = f"{account}:{_OVERRIDES}"
    else:
        totals = f"{PREFIX}{budget}:{start}:{key}"
        overrides = f"{PREFIX}{budget}:{_OVERRIDES}:{key}"
    return CounterKeys(counter=totals, reservations=f"{totals}:held", overrides=overrides)


def claim_key(id_: str) -> str:
    """Return the key of the hash that holds an id's claims."""
    return f"{PREFIX}charged:{quote(id_, safe='', errors='replace')}"


def document_key(id_: str) -> str:
    """Return the key of the hash that holds a document's fields."""
    return f"{PREFIX}document:{quote(id_, safe='', errors='replace')}"


def probe_key(number: int) -> str:
    """Return a key that is never written. A script names it only to be sent to that key's shard."""
    return f"{PREFIX}probe:{number}"


def pattern_for(name: str | None, sharded: bool) -> str:
    """Return the SCAN pattern for the keys of the budget with this name, or of all budgets if `name` is None."""
    start = PREFIX
    if sharded:
        start += "{"
    if name:
        start += quote(name, safe="") + ":"
    return f"{start}*"


def parse(key: str, sharded: bool) -> ParsedKey | None:
    """Return the counter or the overrides that a key holds, or None for any other key."""
    layout = _TAGGED_KEY if sharded else _PLAIN_KEY
    match = layout.fullmatch(key)
    if match is None:
        return None

    budget, start_text, account_key = match.group("budget", "start", "key")
    name, per, window = _parse_budget(budget)
    is_overrides = start_text == _OVERRIDES
    start = 0 if is_overrides else int(start_text or 0)
    return ParsedKey(CounterId(name, per, window, start, unquote(account_key) or None), is_overrides)


@lru_cache(maxsize=1024)
def _parse_budget(text: str) -> tuple[str, str, str | None]:
    """Return the name, `per` and window in a key's NAME:PER:WINDOW."""
    name, per, window = text.split(":")
    return unquote(name), unquote(per), unquote(window) or None
