"""Room on budgets: asked for before some work begins, and settled however it ends."""

from collections.abc import Callable, Sequence

from .._core.budget import NOTHING, TOOLS, Amounts
from .._support import LOCK, Completion
from . import rules
from .resolve import AppliedBudget
from .rules import ReservationLine
from .store import USING_STORE, Store
from .verdict import Refusal, Verdict


class Reservation:
    """The room that one call, tool or round has on all its budgets.

    Keep it before calling `reserve`, so that whatever an interrupt has left can be settled.
    """

    refusal: Refusal | None = None
    _spent: Amounts | None = None

    def __init__(self, budgets: Sequence[AppliedBudget], store: Store, requested: Amounts) -> None:
        self._budgets, self._store, self.requested = budgets, store, requested
        self._lines: dict[ReservationLine, AppliedBudget] = {}
        self._local: list[ReservationLine] = []  # of budgets per turn, which answer at once
        self._shared: list[ReservationLine] = []

    def reserve(self, *, enforce: bool, wrapping_up: bool, tools_cost: bool = False) -> Verdict:
        """With `tools_cost`, a tool is put to the limits on cost too."""
        lifted: list[int] = []
        if enforce and not wrapping_up and (refusal := self._earlier_refusal(lifted)):
            self.refusal = refusal
            return Verdict([refusal], exhausted=refusal.denial.cause == "spent", lifted=lifted)
        for_tools = self.requested.tool_calls or self.requested.tool_rounds
        of_tools = (*TOOLS, "cost_usd") if tools_cost and self.requested.tool_calls else TOOLS
        for applied in self._budgets:
            if not for_tools or applied.limits_any(*of_tools):  # This spares the store a round trip.
                enforced = enforce and applied.enforced and applied.budget.action == "stop"
                with USING_STORE:
                    self._add_line(applied, enforced, wrapping_up)
        with LOCK:
            granted = rules.reserve(self._local, self.requested)
        if granted and self._shared and (pending := self._submit(self._reserve_shared)):
            return Verdict(lifted=lifted, pending=pending)
        return self._verdict(self._refusals(), lifted)

    def settle(self, spent: Amounts) -> Verdict:
        self._spent = spent
        unpublished, verdict = self._settle_lines(), self._verdict()
        return verdict._replace(pending=self._submit(self._publish)) if unpublished else verdict

    def _earlier_refusal(self, lifted: list[int]) -> Refusal | None:
        for applied in self._budgets:
            owner = applied.owner
            refusal = owner.refusals.get(applied.identity) if owner.refusals and applied.enforced else None
            if refusal and owner.inferred and refusal.until and refusal.until <= self._store.clock():
                owner.refusals.pop(applied.identity, None)
                lifted += [] if owner.refusals else [owner.depth]
            elif refusal and not rules.is_free(refusal.denial.limit, self.requested):
                return refusal
        return None

    def _add_line(self, applied: AppliedBudget, enforced: bool, wrapping_up: bool) -> None:
        counter = applied.counter(self._store)
        if all(line.counter is not counter for line in self._lines):  # Two keys can share the overflow.
            line = ReservationLine(applied.budget, counter, enforced=enforced, wrapping_up=wrapping_up)
            self._lines[line] = applied
            (self._local if applied.own_counter else self._shared).append(line)

    def _submit(self, job: Callable[[], Verdict]) -> Completion[Verdict] | None:
        with USING_STORE:
            return self._store.submit(job)
        return None

    def _reserve_shared(self) -> Verdict:
        with USING_STORE:
            if not self._store.reserve(self._shared, self.requested):
                with LOCK:
                    rules.settle(self._local, NOTHING)
        refusals = self._refusals()
        # Its caller may have ended without waiting for the store.
        return self._publish(refusals) if self._settle_lines() else self._verdict(refusals)

    def _settle_lines(self) -> bool:
        """True if the store has yet to hear of it."""
        with LOCK:
            if self._spent is None:
                return False
            unpublished = any(line.taken is not None for line in self._shared)
            rules.settle([*self._lines], self._spent)
            return unpublished

    def _publish(self, refusals: Sequence[Refusal] = ()) -> Verdict:
        with USING_STORE:
            self._store.publish(self._shared)
        return self._verdict(refusals)

    def _refusals(self) -> list[Refusal]:
        """Each is also left with its budget's owner, where it refuses later work."""
        refusals = []
        for line, applied in self._lines.items():
            if line.denial:
                if applied.own_counter and line.denial.cause == "reserved":
                    line.denial = line.denial._replace(cause="spent")  # The reservations are the turn's own.
                limit, cause = line.denial
                window_end = line.counter.expires if applied.budget.window else None
                until = window_end if cause == "spent" else self._store.clock()
                used, expected = line.counter.used.of(limit.dimension), self.requested.of(limit.dimension)
                refusal = Refusal(applied.use(limit, used), line.denial, applied.owner.depth, until, expected)
                refusals.append(refusal)
                applied.owner.refusals.setdefault(applied.identity, refusal)
                self.refusal = self.refusal or refusal
        return refusals

    def _verdict(self, refusals: Sequence[Refusal] = (), lifted: Sequence[int] = ()) -> Verdict:
        alerts = []
        with LOCK:
            rules.review(self._local)
            for line, applied in self._lines.items():
                alerts += [(state, applied.use(limit, used)) for state, limit, used in line.alerts]
                line.alerts.clear()
        no_room = any(refusal.denial.cause == "spent" for refusal in refusals)
        return Verdict(refusals, alerts, no_room or any(line.passed() for line in self._lines), lifted)
