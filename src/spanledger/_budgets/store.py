"""What a store of budget counters does. A budget per turn needs none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from .._core.budget import Amounts, Budget
from .._support import Completion, contained
from .rules import BudgetCounter, ReservationLine

T = TypeVar("T")

USING_STORE = contained("use the budget store")
STORE_TIMEOUT_S = 5.0  # how long a caller may have to wait for a store that answers, but slowly


class Store(Protocol):
    """`reserve` and `publish` are called only from a job that was given to `submit`."""

    clock: Callable[[], float]

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        """The one that is in force now, with its last known figures."""

    def submit(self, job: Callable[[], T]) -> Completion[T]:
        """Run a job at once, or on the thread that may wait for a server."""

    def reserve(self, lines: Sequence[ReservationLine], requested: Amounts) -> bool:
        """As `rules.reserve` and then `rules.review` do."""

    def publish(self, lines: Sequence[ReservationLine]) -> None:
        """Share counters that were just settled, and find the alerts that are due."""

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        """Set a part of an id's record unless it is set, and return the record. See `claims.py`."""

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        """Those whose record has the part."""

    def flush(self) -> None:
        """Finish what was submitted."""

    def after_fork(self) -> None:
        """Called in the child, which has none of its parent's calls in flight."""
