"""Asks budgets for room before some work begins, and settles with them however the work ends."""

from collections.abc import Callable, Sequence

from .._core.budget import NOTHING, POSITIONS, TOOL_DIMENSIONS, Amounts, Limit, Need
from .._core.errors import Cause
from .._core.variants import is_selective
from .._support import LOCK, Completion
from . import repeat_limits, rules, waiting
from .resolve import AppliedBudget
from .rules import Denial, ReservationLine
from .store import STORE_STEP, USING_STORE, Done, Store
from .turn_counters import is_in_a_store
from .verdict import Refusal, Verdict

_TOOLS_AND_COST = (*TOOL_DIMENSIONS, "cost_usd")


class Reservation:
    """The room that one call, tool or round has on all its budgets. It has one line for each counter.

    After `reserve`, and after the pending verdict if `awaits_store` is set, the work is either refused, blocked or
    granted. Call `settle` however the work ends. Keep a reference to the reservation before calling `reserve`, so that
    whatever an interrupt leaves behind can still be settled.

    Attributes:
        budgets: The budgets that apply to the work.
        need: The room that the work asks for.
        basis: What the need was judged by, in words that a refusal can quote.
        awaits_store: Whether the work may begin only when the pending verdict has come.
        refusal: The first refusal of the work, or None.
        refused_by: The budget that gave that refusal.
        blocked: The lines on which only other calls are in the way, if the work may wait for those calls.
        is_queued: Whether the work is blocked by earlier calls that are waiting, and so has not been judged.
    """

    awaits_store = False
    refusal: Refusal | None = None
    refused_by: AppliedBudget | None = None
    blocked: Sequence[ReservationLine] = ()
    is_queued = False
    _may_wait = False
    _is_held = False  # whether `held_by` has shown it to waiting calls
    _spent: Amounts | None = None  # is set by `settle`

    def __init__(self, budgets: Sequence[AppliedBudget], store: Store, need: Need, basis: str = "") -> None:
        self.budgets = budgets
        self.need = need
        self.basis = basis
        self._store = store
        self._lines: dict[ReservationLine, AppliedBudget] = {}
        self._turn_lines: list[ReservationLine] = []  # of budgets per turn, which answer at once
        self._store_lines: list[ReservationLine] = []  # of budgets whose counters are in the store

    @property
    def lines(self) -> list[ReservationLine]:
        return list(self._lines)

    @property
    def stops_others(self) -> bool:
        """Whether another process could be refused because of what this work has spent."""
        return any(line.budget.action == "stop" for line in self._store_lines)

    @property
    def unkeyed(self) -> list[AppliedBudget]:
        """The budgets whose key this work lacks. They count it in one total with all other such work."""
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
        """Ask every budget for room, and return their answer. This does not wait for the store.

        Args:
            enforce: Whether stop budgets may refuse the work. If not, it is only counted.
            wrapping_up: Whether the work may spend what is kept back. Earlier refusals then do not apply to it.
            tools_cost: Whether a tool call is checked against the limits on cost too.
            may_wait: Whether work that only other calls keep back becomes `blocked`, instead of being refused.
            ticket: The work's place in the order of arrival. With one, the work is also `blocked` behind waiting
                calls that have earlier tickets.
        """
        self._may_wait = may_wait
        lifted: list[int] = []
        to_recheck: dict[object, Refusal] = {}
        if enforce and not wrapping_up:
            standing = self._standing_refusal(lifted, to_recheck)
            if standing:
                self.refusal = standing
                return Verdict([standing], exhausted=standing.cause == "spent", lifted=lifted)

        if enforce and self.need.repeats:
            refused = repeat_limits.judge(self.budgets, self.need.repeats)
            if refused:
                self.refusal = refused.refusals[0]
                return refused._replace(lifted=lifted)

        requested = self.need.expected
        is_for_tools = requested.tool_calls or requested.tool_rounds
        tool_dimensions = _TOOLS_AND_COST if tools_cost and requested.tool_calls else TOOL_DIMENSIONS
        for applied in self.budgets:
            earlier = to_recheck.get(applied.identity) if to_recheck else None
            if is_for_tools and not earlier and not applied.limits_any(*tool_dimensions):
                continue  # Leaving this budget out spares the store a round trip.
            if enforce and applied.enforced and applied.budget.on_missing_key == "refuse" and applied.lacks_key:
                verdict = self.refuse(applied, "missing_key")
                return verdict._replace(lifted=lifted)
            if applied.budget.tool_repeats is not None and not rules.limits_for(applied.budget):
                continue  # The budget has nothing to count.
            with USING_STORE:
                self._add_line(applied, enforce, wrapping_up, earlier)

        if ticket is not None and waiting.queues and self._block_behind_waiters(ticket):
            return Verdict(lifted=lifted)

        # If no budget in the store can refuse, all the room is taken here, and the store is only told afterwards.
        self.awaits_store = any(line.enforced for line in self._store_lines)
        decided_here = self._turn_lines if self.awaits_store else [*self._lines]
        with LOCK:
            granted = rules.reserve(decided_here, self.need)

        if granted and self.awaits_store:
            pending = self._ask_store(
                lambda done: self._store.reserve(self._store_lines, self.need, done), self._finish_reserving
            )
            if pending is None:
                return self._verdict((), lifted)
            return Verdict(lifted=lifted, pending=pending)

        refusals = self._record_denials()
        pending = self._publish() if granted and self._store_lines else None
        return self._verdict(refusals, lifted, pending)

    def refuse(self, applied: AppliedBudget, cause: Cause, detail: str = "") -> Verdict:
        """Refuse the work for a cause that no counter shows, such as a missing key or price.

        The refusal does not refuse later work, because the next call may not have the same cause.
        """
        limits = rules.limits_for(applied.budget)
        first_limit = limits[0] if limits else rules.repeat_limit(applied.budget)
        assert first_limit is not None
        refusal = self._new_refusal(applied, first_limit, cause, used=0, line=None, detail=detail)
        self.refusal = refusal
        self.refused_by = applied
        if applied.owner.inferred and not refusal.selective:
            # The owner keeps it only so that the next call finds it lapsed, and reports it as lifted.
            applied.owner.keep(applied.identity, refusal)
        return Verdict([refusal])

    def give_up(self, reason: str) -> Verdict:
        """Refuse work that was `blocked`, because it cannot wait any longer."""
        self._may_wait = False
        return Verdict(self._record_denials(reason))

    def held_by(self, holder: waiting.Holder) -> None:
        """Record which call holds this reservation, for the calls that it may keep waiting."""
        reserved = self.need.expected.metered()
        if reserved == NOTHING:
            return

        with LOCK:
            self._is_held = True
            for line in self._lines:
                if line.taken is not None and line.budget.action == "stop":
                    waiting.hold(line, waiting.Holding(holder, reserved, self._store))

    def estimate_to_charge(self) -> Amounts:
        """Return what to charge for work whose usage is unknown.

        That is what it was expected to need, cut down so that a guess at its output passes no enforced limit. It is
        never less than the least that the work needed.
        """
        amounts = list(self.need.expected)
        for line in self._lines:
            if not line.enforced:
                continue
            for limit in line.limits:
                position = POSITIONS[limit.dimension]
                left = limit.max - line.counter.used[position]
                within_limit = min(amounts[position], left)
                amounts[position] = max(self.need.least[position], within_limit)
        return Amounts(*amounts)

    def settle(self, spent: Amounts) -> Verdict:
        """Replace what was reserved with what was spent, and return the budgets' answer. Repeating it does no harm."""
        self._spent = spent
        must_publish = self._settle_lines()
        verdict = self._verdict()
        if must_publish:
            return verdict._replace(pending=self._publish())
        return verdict

    def _standing_refusal(self, lifted: list[int], to_recheck: dict[object, Refusal]) -> Refusal | None:
        """Return an earlier refusal in the turn that also refuses this work, or None.

        In an inferred turn a refusal can end, so this also fills its two arguments.

        Args:
            lifted: Receives the depth of each owner whose last refusal has lapsed.
            to_recheck: Receives, by `AppliedBudget.identity`, each refusal that an operator may have lifted. Only the
                store can say whether that has happened.
        """
        for applied in self.budgets:
            owner = applied.owner
            if not (owner.standing and applied.enforced):
                continue
            refusal = owner.standing.get(applied.identity)
            if refusal is None:
                continue

            if owner.inferred and refusal.until and refusal.until <= self._store.clock():
                lifted += owner.withdraw(applied.identity)
            elif rules.is_free(refusal.limit, self.need.least):
                continue
            elif owner.inferred and refusal.revision:
                to_recheck[applied.identity] = refusal
            else:
                self.refused_by = applied
                return refusal
        return None

    def _block_behind_waiters(self, ticket: int) -> bool:
        """Block the work if earlier calls wait for room that it would draw on, and return whether it was blocked.

        Work that would be refused in any case is not blocked.
        """
        enforced_lines = [line for line in self._lines if line.enforced]
        with LOCK:
            denials = [rules.judge(line, self.need) for line in enforced_lines]
        if any(denial and denial.cause != "reserved" for denial in denials):
            return False

        for line in enforced_lines:
            queue = waiting.queue_ahead(line.counter, ticket)
            if queue is None:
                continue
            for limit in line.limits:
                if limit.dimension == queue.dimension and self.need.least.of(limit.dimension):
                    line.denial = Denial(limit, "reserved")
                    self.blocked = [line]
                    self.is_queued = True
                    return True
        return False

    def _add_line(self, applied: AppliedBudget, enforce: bool, wrapping_up: bool, earlier: Refusal | None) -> None:
        """Add the line for one budget. `earlier` is a refusal by that budget which the store is to check again."""
        counter = applied.counter(self._store)
        for existing in self._lines:
            if existing.counter is counter:  # Two keys can share the overflow counter.
                return

        line = ReservationLine(
            applied.budget,
            counter,
            enforced=enforce and applied.enforced and applied.budget.action == "stop",
            wrapping_up=wrapping_up,
            refused_under=earlier.revision if earlier else None,
        )
        self._lines[line] = applied
        if is_in_a_store(counter):
            self._store_lines.append(line)
        else:
            self._turn_lines.append(line)

    def _ask_store(self, request: Callable[[Done], None], then: Callable[[], Verdict]) -> Completion[Verdict] | None:
        """Make a request of the store, and return the verdict that `then` will give when the store has answered.

        Return None if a fault kept the request from being made.
        """
        answer: Completion[Verdict] = Completion()
        with USING_STORE:
            request(lambda: answer.run(STORE_STEP, then))
            return answer
        return None

    def _publish(self) -> Completion[Verdict] | None:
        return self._ask_store(lambda done: self._store.publish(self._store_lines, done), self._verdict)

    def _finish_reserving(self) -> Verdict:
        """Act on the store's answer to a request for room, and return the verdict. It may run on the store's thread."""
        lifted: list[int] = []
        is_denied = False
        for line in self._store_lines:
            if line.refused_under and line.refused_under != line.revision:
                applied = self._lines[line]
                lifted += applied.owner.withdraw(applied.identity)
            if line.denial:
                is_denied = True

        if is_denied:
            with LOCK:
                rules.settle(self._turn_lines, NOTHING)
        refusals = self._record_denials()

        # The work may have ended without waiting for the store. What the store has just granted is then settled now.
        must_publish = self._settle_lines()
        pending = self._publish() if must_publish else None
        return self._verdict(refusals, lifted, pending)

    def _settle_lines(self) -> bool:
        """Settle each line if the work has ended, and return whether the store has to be told."""
        spent = self._spent
        if spent is None:
            return False

        with LOCK:
            if self._turn_lines:
                self._follow_moved_counters()
            must_publish = any(line.taken is not None for line in self._store_lines)
            for line, applied in self._lines.items():
                if self._is_held:
                    waiting.release(line)
                due = spent if applied.prepaid is NOTHING else applied.still_due(spent)
                rules.settle([line], due)

        if waiting.queues:
            for line in self._lines:
                waiting.wake_first(line.counter)
        return must_publish

    def _follow_moved_counters(self) -> None:
        """Treat a line as the store's if its turn has handed work off, and so moved its counter, since it was added."""
        for line in tuple(self._turn_lines):
            if is_in_a_store(line.counter):
                self._turn_lines.remove(line)
                self._store_lines.append(line)

    def _record_denials(self, reason: str = "") -> list[Refusal]:
        """Turn the lines' denials into refusals and return those, or mark the work as `blocked` if it may wait.

        Each refusal is left with its budget's owner, where it refuses later work. `reason` says why the work cannot
        wait for other calls.
        """
        denials = {line: line.denial for line in self._lines if line.denial}
        if not denials:
            return []

        final_denials = {line: denial for line, denial in denials.items() if denial.cause != "reserved"}
        if final_denials:
            denials = final_denials
        elif self._may_wait:
            self.blocked = list(denials)
            return []

        return [self._refuse_line(line, denial, reason) for line, denial in denials.items()]

    def _refuse_line(self, line: ReservationLine, denial: Denial, reason: str) -> Refusal:
        """Record the refusal for one line's denial, and return it."""
        applied = self._lines[line]
        cause = "spent" if denial.cause == "earlier" else denial.cause
        used = line.counter.used.of(denial.limit.dimension)
        detail = self.basis if denial.cause == "spent" else reason
        refusal = self._new_refusal(applied, denial.limit, cause, used=used, line=line, detail=detail)

        owners_refusal = applied.owner.keep(applied.identity, refusal)
        if denial.cause == "earlier":
            refusal = owners_refusal

        if self.refusal is None:
            self.refusal = refusal
            self.refused_by = applied
        return refusal

    def _new_refusal(
        self,
        applied: AppliedBudget,
        limit: Limit,
        cause: Cause,
        *,
        used: int,
        line: ReservationLine | None,
        detail: str,
    ) -> Refusal:
        """Return a refusal by one limit of a budget. `line` is None if no counter had a part in it."""
        until = None
        if cause != "spent":
            until = self._store.clock()
        elif line and applied.budget.window:
            until = line.counter.expires

        revision = None
        if line and not applied.own_counter:
            revision = line.revision

        return Refusal(
            use=applied.use(limit, used),
            limit=limit,
            cause=cause,
            depth=applied.owner.depth,
            until=until,
            expected=self.need.least.of(limit.dimension) if line else 0,
            revision=revision,
            selective=cause == "unpriced" or is_selective(applied.budget),
            budget=applied.budget,
            detail=detail,
        )

    def _verdict(
        self, refusals: Sequence[Refusal] = (), lifted: Sequence[int] = (), pending: Completion[Verdict] | None = None
    ) -> Verdict:
        """Return a verdict with the alerts that have come due, and remove those alerts from the lines."""
        exhausted = False
        for refusal in refusals:
            if refusal.cause == "spent":
                exhausted = True

        alerts = []
        window_ends = {}
        with LOCK:
            rules.review(self._turn_lines)
            for line, applied in self._lines.items():
                if not exhausted:
                    exhausted = line.is_over_a_limit()
                if line.alerts:
                    for alert in line.alerts:
                        use = applied.use(alert.limit, alert.used)
                        alerts.append((alert.state, use))
                        if line.budget.window:
                            window_ends[use] = line.counter.expires
                    line.alerts.clear()
        return Verdict(refusals, alerts, exhausted, lifted, pending, window_ends)
