"""Room on budgets: asked for before some work begins, and settled however it ends."""

from collections.abc import Callable, Sequence

from .._core.budget import NOTHING, POSITIONS, TOOLS, Amounts, Limit, Need
from .._core.errors import Cause
from .._core.variants import is_selective
from .._support import LOCK, Completion
from . import rules, waiting
from .resolve import AppliedBudget
from .rules import Denial, ReservationLine
from .store import USE_STORE, USING_STORE, Done, Store
from .verdict import Refusal, Verdict


class Reservation:
    """The room that one call, tool or round has on all its budgets.

    Keep it before calling `reserve`, so that whatever an interrupt has left can be settled.
    """

    refusal: Refusal | None = None
    awaits_store = False  # whether the work may begin only when the pending verdict has come
    refused_by: AppliedBudget | None = None
    blocked: Sequence[ReservationLine] = ()  # those on which only other calls are in its way, if it may wait for them
    is_queued = False  # whether it is blocked by earlier calls that wait, and so has not been judged
    basis = ""  # what its need was judged by, in the words of a refusal
    _may_wait = False
    _is_held = False
    _spent: Amounts | None = None

    def __init__(self, budgets: Sequence[AppliedBudget], store: Store, need: Need) -> None:
        self.budgets, self._store, self.need = budgets, store, need
        self._lines: dict[ReservationLine, AppliedBudget] = {}
        self._local: list[ReservationLine] = []  # of budgets per turn, which answer at once
        self._shared: list[ReservationLine] = []

    @property
    def lines(self) -> list[ReservationLine]:
        return list(self._lines)

    @property
    def stops_others(self) -> bool:
        """Whether another process could be refused for what this has spent."""
        return any(line.budget.action == "stop" for line in self._shared)

    @property
    def unkeyed(self) -> list[AppliedBudget]:
        """Those that count it in the total which is shared by all work that lacks their key."""
        return [applied for applied in self._lines.values() if applied.lacks_key]

    def reserve(
        self,
        *,
        enforce: bool,
        wrapping_up: bool = False,
        tools_cost: bool = False,
        may_wait: bool = False,
        ticket: int | None = None,
    ) -> Verdict:
        """Ask every budget for room. With `tools_cost`, a tool is put to the limits on cost too.

        With `may_wait`, work that only other calls keep back is `blocked` and not refused. With a `ticket`, so is work
        behind earlier tickets that are waiting.
        """
        self._may_wait = may_wait
        lifted: list[int] = []
        asked_again: dict[object, Refusal] = {}
        if enforce and not wrapping_up and (refusal := self._earlier_refusal(lifted, asked_again)):
            self.refusal = refusal
            return Verdict([refusal], exhausted=refusal.cause == "spent", lifted=lifted)
        requested = self.need.expected
        for_tools = requested.tool_calls or requested.tool_rounds
        of_tools = (*TOOLS, "cost_usd") if tools_cost and requested.tool_calls else TOOLS
        for applied in self.budgets:
            earlier = asked_again.get(applied.identity) if asked_again else None
            if earlier or not for_tools or applied.limits_any(*of_tools):  # This spares the store a round trip.
                if enforce and applied.enforced and applied.budget.on_missing_key == "refuse" and applied.lacks_key:
                    return self.refuse(applied, "missing_key")._replace(lifted=lifted)
                with USING_STORE:
                    self._add_line(applied, enforce, wrapping_up, earlier)
        if ticket is not None and waiting.queues and self._is_behind_others(ticket):
            return Verdict(lifted=lifted)
        self.awaits_store = any(line.enforced for line in self._shared)
        with LOCK:
            granted = rules.reserve(self._local if self.awaits_store else [*self._lines], self.need)
        if granted and self.awaits_store:
            pending = self._ask(lambda done: self._store.reserve(self._shared, self.need, done), self._answered)
            return Verdict(lifted=lifted, pending=pending) if pending else self._verdict((), lifted)
        return self._verdict(self._refusals(), lifted, self._publish() if granted and self._shared else None)

    def refuse(self, applied: AppliedBudget, cause: Cause, detail: str = "") -> Verdict:
        """For a reason that no counter shows. It is not remembered, as the next call may not have it."""
        refusal = self._refusal(applied, rules.limits_for(applied.budget)[0], cause, 0, None)
        self.refusal = refusal._replace(detail=detail)
        self.refused_by = applied
        if applied.owner.inferred and not refusal.selective:
            applied.owner.refusals.setdefault(applied.identity, self.refusal)  # so that it is lifted
        return Verdict([self.refusal])

    def give_up(self, reason: str) -> Verdict:
        """Refuse work that was `blocked`, as it cannot wait any longer."""
        self._may_wait = False
        return Verdict(self._refusals(reason))

    def held_by(self, holder: waiting.Holder) -> None:
        """Let the calls that this reservation may keep waiting see who holds it."""
        reserved = self.need.expected.metered()
        if reserved == NOTHING:
            return
        with LOCK:
            self._is_held = True
            for line in self._lines:
                if line.taken is not None and line.budget.action == "stop":
                    waiting.hold(line, waiting.Holding(holder, reserved, self._store))

    def estimate_to_charge(self) -> Amounts:
        """Return what to charge for work whose usage is unknown. A guess at its output does not pass any limit."""
        amounts = list(self.need.expected)
        for line in self._lines:
            for limit in line.limits if line.enforced else ():
                at = POSITIONS[limit.dimension]
                left = limit.max - line.counter.used[at]
                amounts[at] = max(self.need.least[at], min(amounts[at], left))
        return Amounts(*amounts)

    def settle(self, spent: Amounts) -> Verdict:
        self._spent = spent
        unpublished, verdict = self._settle_lines(), self._verdict()
        return verdict._replace(pending=self._publish()) if unpublished else verdict

    def _earlier_refusal(self, lifted: list[int], asked_again: dict[object, Refusal]) -> Refusal | None:
        """In an inferred turn, only the store can say whether an operator has lifted one."""
        for applied in self.budgets:
            owner = applied.owner
            refusal = owner.refusals.get(applied.identity) if owner.refusals and applied.enforced else None
            if refusal is None:
                continue
            if owner.inferred and refusal.until and refusal.until <= self._store.clock():
                lifted += _lift(applied)
            elif rules.is_free(refusal.limit, self.need.least):
                continue
            elif owner.inferred and refusal.revision:
                asked_again[applied.identity] = refusal
            else:
                self.refused_by = applied
                return refusal
        return None

    def _is_behind_others(self, ticket: int) -> bool:
        """Block the work if earlier calls wait for room that it would draw on, unless it is refused in any case."""
        with LOCK:
            denials = [rules.judge(line, self.need) for line in self._lines if line.enforced]
        if any(denial and denial.cause != "reserved" for denial in denials):
            return False
        for line in self._lines:
            queue = waiting.queue_ahead(line.counter, ticket) if line.enforced else None
            for limit in line.limits if queue else ():
                if queue and limit.dimension == queue.dimension and self.need.least.of(limit.dimension):
                    line.denial = Denial(limit, "reserved")
                    self.blocked = [line]
                    self.is_queued = True
                    return True
        return False

    def _add_line(self, applied: AppliedBudget, enforce: bool, wrapping_up: bool, earlier: Refusal | None) -> None:
        counter, enforced = (
            applied.counter(self._store),
            enforce and applied.enforced and applied.budget.action == "stop",
        )
        if all(line.counter is not counter for line in self._lines):  # Two keys can share the overflow.
            line = ReservationLine(applied.budget, counter, enforced=enforced, wrapping_up=wrapping_up)
            line.refused_under = earlier.revision if earlier else None
            self._lines[line] = applied
            (self._local if applied.own_counter else self._shared).append(line)

    def _ask(self, request: Callable[[Done], None], then: Callable[[], Verdict]) -> Completion[Verdict] | None:
        answer: Completion[Verdict] = Completion()
        with USING_STORE:
            request(lambda: answer.run(USE_STORE, then))
            return answer
        return None

    def _publish(self) -> Completion[Verdict] | None:
        return self._ask(lambda done: self._store.publish(self._shared, done), self._verdict)

    def _answered(self) -> Verdict:
        lifted: list[int] = []
        for line in self._shared:
            if line.refused_under and line.refused_under != line.revision:
                lifted += _lift(self._lines[line])
        if any(line.denial for line in self._shared):
            with LOCK:
                rules.settle(self._local, NOTHING)
        refusals = self._refusals()
        # Its caller may have ended without waiting for the store.
        return self._verdict(refusals, lifted, self._publish() if self._settle_lines() else None)

    def _settle_lines(self) -> bool:
        """True if the store has yet to hear of it."""
        if self._spent is None:
            return False
        with LOCK:
            unpublished = any(line.taken is not None for line in self._shared)
            for line, applied in self._lines.items():
                if self._is_held:
                    waiting.release(line)
                rules.settle([line], self._spent if applied.prepaid is NOTHING else applied.still_due(self._spent))
        if waiting.queues:
            for line in self._lines:
                waiting.wake_first(line.counter)
        return unpublished

    def _refusals(self, reason: str = "") -> list[Refusal]:
        """Return the refusals, and leave each with its budget's owner, where it refuses later work."""
        denied = [(line, line.denial) for line in self._lines if line.denial]
        if not denied:
            return []
        final = [(line, denial) for line, denial in denied if denial.cause != "reserved"]
        if self._may_wait and not final:
            self.blocked = [line for line, _ in denied]
            return []
        refusals = []
        for line, (limit, cause) in final or denied:
            applied = self._lines[line]
            used = line.counter.used.of(limit.dimension)
            refusal = self._refusal(applied, limit, "spent" if cause == "earlier" else cause, used, line)
            refusal = refusal._replace(detail=self.basis if cause == "spent" else reason)
            first = applied.owner.refusals.setdefault(applied.identity, refusal)
            refusals.append(first if cause == "earlier" else refusal)
            if self.refusal is None:
                self.refusal = refusals[-1]
                self.refused_by = applied
        return refusals

    def _refusal(
        self, applied: AppliedBudget, limit: Limit, cause: Cause, used: int, line: ReservationLine | None
    ) -> Refusal:
        window_end = line.counter.expires if line and applied.budget.window else None
        return Refusal(
            applied.use(limit, used),
            limit,
            cause,
            applied.owner.depth,
            window_end if cause == "spent" else self._store.clock(),
            self.need.least.of(limit.dimension),
            line.revision if line and not applied.own_counter else None,
            cause == "unpriced" or is_selective(applied.budget),
            applied.budget,
        )

    def _verdict(
        self, refusals: Sequence[Refusal] = (), lifted: Sequence[int] = (), pending: Completion[Verdict] | None = None
    ) -> Verdict:
        alerts = []
        exhausted = any(refusal.cause == "spent" for refusal in refusals)
        with LOCK:
            rules.review(self._local)
            for line, applied in self._lines.items():
                exhausted = exhausted or line.passed() is not None
                if line.alerts:
                    alerts += [(state, applied.use(limit, used)) for state, limit, used in line.alerts]
                    line.alerts.clear()
        return Verdict(refusals, alerts, exhausted, lifted, pending)


def _lift(applied: AppliedBudget) -> list[int]:
    """The depth of its owner, if that now has no refusal left."""
    refusals = applied.owner.refusals
    refusals.pop(applied.identity, None)
    return [applied.owner.depth] if all(refusal.selective for refusal in [*refusals.values()]) else []
