"""Defines the content of a provider's export, in terms that are the same for every provider."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from .._report.period import Period

BillMeasure = Literal["tokens", "embeddings", "cost"]
"""The quantity that an export counts. OpenAI exports the tokens of embeddings apart from the other tokens."""

PROVIDER_NAMES = {"openai": "OpenAI", "anthropic": "Anthropic"}

_SNAPSHOT_SUFFIX = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|latest)$")
_FINE_TUNED = re.compile(r"ft[:-](?P<base>[^:]+).*")  # A reply says `ft:BASE:ORG::ID`, and a line item `ft-BASE`.
_VERSION_BEFORE_FAMILY = re.compile(r"claude-(?P<version>[\d-]+)-(?P<family>[a-z]+)")


class BilledLine(NamedTuple):
    """The usage or the cost in one row of an export."""

    period: Period
    model: str | None
    labels: tuple[str, ...]  # the cells that tell this row from the other rows of its period
    input_tokens: int = 0  # including the cached tokens
    cached_tokens: int | None = None  # None if the export does not give them
    output_tokens: int = 0
    cost: int = 0
    rounding: int = 0  # The export has rounded the cost by up to so much.


@dataclass
class ProviderExport:
    """One page of a provider's API, or one CSV file. The reader for that provider adds the periods and the lines."""

    path: Path
    provider: str
    source: str  # which API, or the CSV
    measure: BillMeasure | None = None  # None until a row shows it
    periods: list[Period] = field(default_factory=list)  # all that the export lists, including any without usage
    lines: list[BilledLine] = field(default_factory=list)
    lists_idle_periods: bool = True  # If false, the export covers all the time from its first period to its last.
    has_more: bool = False  # The API said that another page follows.
    pages_by_time: bool = True  # The pages are in the order of time, so a missing page only shortens the time covered.
    refreshed_at: int | None = None  # The provider's figures go up to this time.
    notes: list[str] = field(default_factory=list)  # for the user


def model_key(name: str) -> str:
    """Return the same key for a model's id, its alias without a date, and a display name such as `Claude Haiku 3.5`.

    The models that are tuned from one base share a key, as the bill does not tell them apart.
    """
    key = name.strip().lower()
    fine_tuned = _FINE_TUNED.fullmatch(key)
    if fine_tuned:
        key = f"ft-{fine_tuned['base']}"

    key = _SNAPSHOT_SUFFIX.sub("", key)
    if not key.startswith("claude"):
        return key

    key = re.sub(r"[ ._]+", "-", key).removesuffix("-0")
    return _VERSION_BEFORE_FAMILY.sub(r"claude-\g<family>-\g<version>", key)
