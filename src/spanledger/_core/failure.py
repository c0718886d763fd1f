"""`spanledger.failure.facts`: a small, versioned record of a failure that holds no free text."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

Category = Literal["provider", "rate_limit", "timeout", "connection", "output", "tool", "budget", "cancelled", "app"]
Effects = Literal["none", "possible", "confirmed"]

VERSION = 1
MAX_BYTES = 1024
MAX_RECEIPTS = 8
MAX_ATTEMPTS = 1_000_000
MAX_WAIT_S = 1_000_000
EFFECTS: tuple[Effects, ...] = get_args(Effects)
RECEIPT_RULE = "1 to 100 letters, digits or any of _ . : = + @ -"

# Eight of the longest still fit in MAX_BYTES, and none can be a path or a sentence.
_RECEIPT = re.compile(r"[A-Za-z0-9_.:=+@-]{1,100}")


def is_receipt(value: object) -> bool:
    return isinstance(value, str) and _RECEIPT.fullmatch(value) is not None


def stronger(a: Effects, b: Effects) -> Effects:
    return max(a, b, key=EFFECTS.index)


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """How often some work was tried, and whether and when to try again."""

    attempts: int = 1
    retryable: bool = False
    after_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """What kind of failure it was, whether to try again, and what it may have left behind."""

    category: Category
    retry: Retry = Retry()
    receipts: tuple[str, ...] = ()
    effects: Effects = "none"

    def to_dict(self) -> dict[str, Any]:
        retry = {"attempts": self.retry.attempts, "retryable": self.retry.retryable, "after_s": self.retry.after_s}
        return {
            "v": VERSION,
            "category": self.category,
            "retry": retry,
            "receipts": list(self.receipts),
            "effects": self.effects,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), separators=(",", ":"))

    @classmethod
    def parse(cls, text: str | bytes) -> "Failure":
        """Read `spanledger.failure.facts`. Anything else raises a `ValueError` that does not quote the input."""
        facts = _fields(_decode(text), "the facts", "v", "category", "retry", "receipts", "effects")
        retry = _fields(facts["retry"], "retry", "attempts", "retryable", "after_s")
        attempts, wait, receipts = retry["attempts"], retry["after_s"], facts["receipts"]
        _require(facts["category"] in get_args(Category), f"category must be one of {', '.join(get_args(Category))}")
        _require(facts["effects"] in EFFECTS, f"effects must be one of {', '.join(EFFECTS)}")
        _require(type(attempts) is int and 0 <= attempts <= MAX_ATTEMPTS, "retry.attempts must be a count")
        _require(type(retry["retryable"]) is bool, "retry.retryable must be true or false")
        is_wait = wait is None or (type(wait) in (int, float) and 0 <= wait <= MAX_WAIT_S)
        _require(is_wait, "retry.after_s must be null or a number of seconds")
        are_ids = type(receipts) is list and len(receipts) <= MAX_RECEIPTS and all(map(is_receipt, receipts))
        _require(are_ids, f"receipts must be at most {MAX_RECEIPTS} ids, each {RECEIPT_RULE}")
        return cls(category=facts["category"], retry=Retry(**retry), receipts=tuple(receipts), effects=facts["effects"])


def adding(failure: Failure, receipts: tuple[str, ...], effects: Effects) -> Failure:
    """The same failure, with what an outer operation observed. The inner one's record is left as it is."""
    merged = tuple(dict.fromkeys(failure.receipts + receipts))[:MAX_RECEIPTS]
    return replace(failure, receipts=merged, effects=stronger(failure.effects, effects))


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"invalid failure facts: {rule}")


def _decode(text: str | bytes) -> Any:
    _require(isinstance(text, str | bytes), "expected text")
    _require(len(text) <= MAX_BYTES, f"longer than {MAX_BYTES} bytes")
    try:
        value = json.loads(text, object_pairs_hook=_unique)
    except (ValueError, RecursionError):
        value = None  # Refused below, where the decoder's error, which holds the input, is not chained to ours.
    _require(isinstance(value, dict), "not a JSON object with distinct keys")
    _require(type(value.get("v")) is int and value["v"] == VERSION, f"this release reads only v = {VERSION}")
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    _require(len(result) == len(pairs), "a key is repeated")
    return result


def _fields(value: Any, name: str, *keys: str) -> dict[str, Any]:
    _require(isinstance(value, dict) and value.keys() == set(keys), f"{name} must have exactly {', '.join(keys)}")
    return dict(value)
