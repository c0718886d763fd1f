"""The names of our keys in Redis."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from redis.crc import key_slot

from ..records import CounterId

PREFIX = "spanledger:v1:"
_OVERRIDES = "limits"  # stands where a counter's name has the start of its window
_PLAIN = re.compile(rf"{PREFIX}(?P<budget>[^:{{]+:[^:]+:\w*):(?P<start>\d*|{_OVERRIDES}):(?P<key>[^:]*)")
_TAGGED = re.compile(rf"{PREFIX}{{(?P<budget>[^:]+:[^:]+:\w*):(?P<key>[^:]*)}}:(?P<start>\d*|{_OVERRIDES})")


class Keys(NamedTuple):
    """The hashes of one counter."""

    counter: str
    reservations: str
    overrides: str
    slot: int  # 0 where there is no cluster


@lru_cache(maxsize=4096)
def keys_of(counter: CounterId, in_cluster: bool) -> Keys:
    """In a cluster, a hash tag keeps an account's keys in one slot, and spreads the accounts over all of them."""
    name, per, window, start, key = (quote(str(part or ""), safe="") for part in counter)
    budget = f"{name}:{per}:{window}"
    if not in_cluster:
        plain = f"{PREFIX}{budget}:{start}:{key}"
        return Keys(plain, f"{plain}:held", f"{PREFIX}{budget}:{_OVERRIDES}:{key}", 0)
    account = f"{PREFIX}{{{budget}:{key}}}"
    return Keys(f"{account}:{start}", f"{account}:{start}:held", f"{account}:{_OVERRIDES}", key_slot(account.encode()))


def claim_key(id_: str, in_cluster: bool) -> tuple[str, int]:
    """With its slot."""
    key = f"{PREFIX}charged:{quote(id_, safe='', errors='replace')}"
    return key, key_slot(key.encode()) if in_cluster else 0


def pattern_for(name: str | None, in_cluster: bool) -> str:
    return f"{PREFIX}{'{' * in_cluster}{quote(name, safe='') + ':' if name else ''}*"


def parse(key: str, in_cluster: bool) -> tuple[CounterId, bool] | None:
    """Whose counter or overrides it holds, and whether it is the overrides. `None` for any other key."""
    if not (found := (_TAGGED if in_cluster else _PLAIN).fullmatch(key)):
        return None
    budget, start, own_key = found.group("budget", "start", "key")
    is_overrides = start == _OVERRIDES
    return CounterId(*_budget(budget), 0 if is_overrides else int(start or 0), unquote(own_key) or None), is_overrides


@lru_cache(maxsize=1024)
def _budget(text: str) -> tuple[str, str, str | None]:
    name, per, window = map(unquote, text.split(":"))
    return name, per, window or None
