"""Defines `Failure`, the small, versioned record in the attribute `spanledger.failure.facts`. It holds no free text."""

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
CATEGORIES: tuple[Category, ...] = get_args(Category)
EFFECTS: tuple[Effects, ...] = get_args(Effects)  # from the weakest to the strongest
RECEIPT_RULE = "1 to 100 letters, digits or any of _ . : = + @ -"

# Eight of the longest receipts still fit in MAX_BYTES, and no receipt can be a path or a sentence.
_RECEIPT = re.compile(r"[A-Za-z0-9_.:=+@-]{1,100}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """How often some failed work was tried, and whether and when to try it again.

    Attributes:
        attempts: The number of tries that were made. It is 0 for work that a budget refused.
        retryable: Whether another try could succeed.
        after_s: The seconds to wait before another try, or None if that is unknown. It is the wait that the provider
            asked for, or the time until a spent budget's window ends, and at most a million.
    """

    attempts: int = 1
    retryable: bool = False
    after_s: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """The facts of a failure: its kind, whether to try again, and what the failed work may have left behind.

    Get one from `Report.failure`, or read one from a span with `Failure.parse()`. It holds no free text.

    Attributes:
        category: The kind of failure: `provider`, `rate_limit`, `timeout`, `connection`, `output`, `tool`, `budget`,
            `cancelled` or `app`.
        retry: How often the work was tried, and whether and when to try it again.
        receipts: Up to 8 ids that identify the work elsewhere: providers' request ids, and ids given to
            `add_receipt()`.
        effects: Whether the work changed anything: `none`, `possible` or `confirmed`. A tool that started and did not
            finish is `possible`, unless it called `set_effects()`. A turn has the strongest of its tools' effects.

    Raises:
        ValueError: `category` or `effects` is not one of those values.
        TypeError: An argument is unknown, or is given by position.
    """

    category: Category
    retry: Retry = Retry()
    receipts: tuple[str, ...] = ()
    effects: Effects = "none"

    def __post_init__(self) -> None:
        if self.category not in CATEGORIES:
            raise ValueError(f"Failure: category must be one of {', '.join(CATEGORIES)}")
        if self.effects not in EFFECTS:
            raise ValueError(f"Failure: effects must be one of {', '.join(EFFECTS)}")

    def to_dict(self) -> dict[str, Any]:
        """Convert the facts to plain values that JSON can hold.

        Returns:
            A dict with each of the attributes, and the format's version as `v`, which is 1.
        """
        return {
            "v": VERSION,
            "category": self.category,
            "retry": {
                "attempts": self.retry.attempts,
                "retryable": self.retry.retryable,
                "after_s": self.retry.after_s,
            },
            "receipts": list(self.receipts),
            "effects": self.effects,
        }

    def to_json(self) -> str:
        """Convert the facts to JSON.

        Returns:
            The result of `to_dict()` as compact JSON text, as the attribute `spanledger.failure.facts` holds it.
        """
        return json.dumps(self.to_dict(), separators=(",", ":"))

    @classmethod
    def parse(cls, text: str | bytes) -> "Failure":
        """Read the facts of a failure from their JSON.

        Args:
            text: The value of a span's `spanledger.failure.facts`, or the result of `to_json()`.

        Returns:
            The failure that `text` describes.

        Raises:
            ValueError: `text` is anything but valid facts of version 1. The message does not quote `text`.
        """
        facts = _decode(text)
        _require_keys(facts, "the facts", ("v", "category", "retry", "receipts", "effects"))
        _require_keys(facts["retry"], "retry", ("attempts", "retryable", "after_s"))
        _require(facts["category"] in CATEGORIES, f"category must be one of {', '.join(CATEGORIES)}")
        _require(facts["effects"] in EFFECTS, f"effects must be one of {', '.join(EFFECTS)}")
        return cls(
            category=facts["category"],
            retry=_parse_retry(facts["retry"]),
            receipts=_parse_receipts(facts["receipts"]),
            effects=facts["effects"],
        )


def is_receipt(value: object) -> bool:
    """Return whether `value` is an id that follows `RECEIPT_RULE`."""
    return isinstance(value, str) and _RECEIPT.fullmatch(value) is not None


def stronger(first: Effects, second: Effects) -> Effects:
    """Return whichever of two effects is the more certain to have changed something."""
    return max(first, second, key=EFFECTS.index)


def with_observations(failure: Failure, receipts: tuple[str, ...], effects: Effects) -> Failure:
    """Return a copy of `failure` with the receipts and effects that an outer operation observed."""
    distinct_receipts = tuple(dict.fromkeys(failure.receipts + receipts))
    return replace(failure, receipts=distinct_receipts[:MAX_RECEIPTS], effects=stronger(failure.effects, effects))


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"invalid failure facts: {rule}")


def _require_keys(value: object, name: str, keys: tuple[str, ...]) -> None:
    has_those_keys = isinstance(value, dict) and value.keys() == set(keys)
    _require(has_those_keys, f"{name} must have exactly {', '.join(keys)}")


def _decode(text: str | bytes) -> Any:
    """Return the JSON object in `text`, after checking its length and its version."""
    _require(isinstance(text, str | bytes), "expected text")
    _require(len(text) <= MAX_BYTES, f"longer than {MAX_BYTES} bytes")

    try:
        facts = json.loads(text, object_pairs_hook=_dict_with_distinct_keys)
    except (ValueError, RecursionError):
        # The decoder's error holds the input. Ours is raised outside this block, so that the two are not chained.
        facts = None
    _require(isinstance(facts, dict), "not a JSON object with distinct keys")

    version = facts.get("v")
    _require(type(version) is int and version == VERSION, f"this release reads only v = {VERSION}")
    return facts


def _dict_with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    _require(len(result) == len(pairs), "a key is repeated")
    return result


def _parse_retry(retry: dict[str, Any]) -> Retry:
    attempts = retry["attempts"]
    _require(type(attempts) is int and 0 <= attempts <= MAX_ATTEMPTS, "retry.attempts must be a count")

    retryable = retry["retryable"]
    _require(type(retryable) is bool, "retry.retryable must be true or false")

    after_s = retry["after_s"]
    is_seconds = type(after_s) in (int, float) and 0 <= after_s <= MAX_WAIT_S
    _require(after_s is None or is_seconds, "retry.after_s must be null or a number of seconds")

    return Retry(attempts=attempts, retryable=retryable, after_s=after_s)


def _parse_receipts(receipts: Any) -> tuple[str, ...]:
    are_ids = type(receipts) is list and len(receipts) <= MAX_RECEIPTS and all(map(is_receipt, receipts))
    _require(are_ids, f"receipts must be at most {MAX_RECEIPTS} ids, each {RECEIPT_RULE}")
    return tuple(receipts)
