"""Remembers a turn's refusals, which stop its later work and decide its outcome."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from .._budgets.resolve import BudgetOwner
from .._budgets.verdict import Refusal
from .._core import classify
from .._core.outcome import Ending
from .._support import LOCK


class _SelectiveRefusal(NamedTuple):
    """A refusal of only some models or tools, after which the app may fall back on another."""

    ending: Ending
    refused_at: int


class Refusals(BudgetOwner):
    """All that one turn remembers of being refused. Work outside any turn has one too, if it has budgets.

    As a `BudgetOwner` it keeps the first refusal by each of the turn's budgets. A `Reservation` finds that there, and
    refuses the turn's later work without asking the store. This class adds what the refusals mean for the outcome.
    """

    ending: Ending | None = None  # set once a budget has stopped the whole turn
    _awaiting_fallback: Mapping[str, _SelectiveRefusal] = {}  # by the kind of operation that was refused

    def record(self, refusal: Refusal, kind: str) -> None:
        """Record that an operation of this `kind` was refused in the turn, or in a turn below it."""
        if self.depth < refusal.depth:  # The budget belongs to a nested turn, which this one may do without.
            return

        ending = classify.of_refusal(refusal.error())
        with LOCK:
            if refusal.selective:
                selective = _SelectiveRefusal(ending, refused_at=time.time_ns())
                self._awaiting_fallback = {**self._awaiting_fallback, kind: selective}
            elif self.ending is None:
                self.ending = ending

    def stop(self, ending: Ending) -> None:
        """Record that a budget of this turn, or of one above it, has refused work in another process."""
        with LOCK:
            if self.ending is None:
                self.ending = ending

    def lift(self) -> None:
        """Let the turn complete after all, because its budget's window has ended or its limit was raised."""
        self.ending = None

    def note_admitted(self, kind: str, asked_at: int) -> None:
        """Take admitted work as the app's fallback, if it was asked for after work of its kind had been refused."""
        with LOCK:
            refused = self._awaiting_fallback.get(kind)
            if refused is None or asked_at < refused.refused_at:
                return
            remaining = dict(self._awaiting_fallback)
            del remaining[kind]
            self._awaiting_fallback = remaining

    def ending_without_fallback(self) -> Ending | None:
        """Return the ending of a selective refusal that no other model or tool has followed, or None."""
        for refused in self._awaiting_fallback.values():
            return refused.ending
        return None
