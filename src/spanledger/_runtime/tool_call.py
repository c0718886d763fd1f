"""Tool calls, and the rounds that hold those which one reply asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._budgets.reservation import Reservation
from .._core.budget import NOTHING, TOOL_CALLS, TOOL_ROUNDS, Amounts
from .._core.errors import BudgetExhausted, UsageMissing
from .._core.failure import MAX_ATTEMPTS, MAX_RECEIPTS, Effects, adding
from .._core.ledger import Totals
from .._core.outcome import COMPLETED, TOOL_ERROR, Ending
from .._otel import content, names
from .._otel.attributes import Attributes
from .._support.faults import contained, drop
from .._support.lock import LOCK
from .._support.worker import Completion
from .context import ParentContext
from .operation import Operation

_SEVERITY = ("completed", "suspended", "cancelled", "failed", "incomplete")


class Receipts:
    """What the app has said of an operation's side effects."""

    effects: Effects | None = None
    ids: tuple[str, ...] = ()

    def add(self, receipt: str) -> None:
        with LOCK:
            if receipt in self.ids:
                return
            if len(self.ids) < MAX_RECEIPTS:
                self.ids += (receipt,)
            else:
                drop("receipts")


def _hold_one(operation: Operation, dimension: int, enforce: bool) -> None:
    """Budgets with no limit on tools are not asked, which spares their store a round trip."""
    if operation.scopes:
        scopes = [scope for scope in operation.scopes if scope.budget._limits[-1].dimension >= TOOL_CALLS]
        operation.hold = Reservation(operation, tuple(int(index == dimension) for index in range(len(NOTHING))))
        operation.hold.reserve(scopes, enforce=enforce)


def _count_round(totals: Totals) -> None:
    totals.tool_rounds += 1


def _count_tool(totals: Totals) -> None:
    totals.tool_calls += 1


class ToolRound(Operation):
    """It ends as the worst of its tools did."""

    kind = "tool_round"
    shields = True
    worst = COMPLETED
    uncounted = False

    def __init__(self, site: ParentContext, size: int, at: int, *, inferred: bool) -> None:
        super().__init__("tool_round", site, {}, at=at, inferred=inferred)
        self.children = size  # The first numbers belong to the tools, in the order the model asked for them.
        if self.parent:
            self.parent.closers[self] = lambda ending: self.close()

    def charge(self, *, enforce: bool) -> None:
        """For its first tool that runs. A round of calls that were only paused or turned down is not counted."""
        self.uncounted = True
        if self.turn:
            self.turn.steps += 1
        _hold_one(self, TOOL_ROUNDS, enforce)
        if not enforce:
            self.count()

    def count(self) -> None:
        with LOCK:
            if self.uncounted:
                self.uncounted = False
                self.tell(_count_round)

    def note(self, ending: Ending) -> None:
        self.worst = max(self.worst, ending, key=lambda ending: _SEVERITY.index(ending.outcome))

    def close(self) -> None:
        """Dated at its last activity, unless a tool is still running."""
        if self.parent:
            self.parent.closers.pop(self, None)
        self.end(ending=self.worst, at=None if self.running else self.active)

    def _spent(self, reserved: Amounts) -> Amounts:
        return NOTHING if self.uncounted else reserved  # Every one of its tools may have been refused.


class ToolCall(Operation):
    kind = "tool_call"
    category = "tool"
    shields = runs_app_code = True

    origin = ""  # the sort of layer that began it
    began = False
    entered = False  # by a layer below that one
    _tries = 1
    _ran_before = False  # in an earlier try
    error_value: Ending | None = None  # set when the tool's result is an error

    def __init__(
        self,
        name: str,
        call_id: str | None,
        site: ParentContext,
        *,
        number: int | None = None,
        at: int | None = None,
        inferred: bool = False,
        keys: Attributes | None = None,
    ) -> None:
        self.tool_name, self.call_id, self.receipts = name, call_id, Receipts()
        facts = {names.OPERATION: "execute_tool", names.TOOL_NAME: name, names.TOOL_TYPE: "function"}
        if call_id:
            facts[names.TOOL_CALL_ID] = call_id
        super().__init__(f"execute_tool {name}", site, facts, keys=keys, number=number, at=at, inferred=inferred)
        self._round = self.parent if isinstance(self.parent, ToolRound) else None

    @property
    def effects_so_far(self) -> Effects:
        return self.receipts.effects or ("possible" if self.began else "none")

    def is_same(self, origin: str, name: str, call_id: str | None) -> bool:
        """Whether a layer directly inside this tool call is the call itself, seen again."""
        if origin == self.origin:
            return False
        return call_id == self.call_id if call_id and self.call_id else name == self.tool_name

    def enter(self, name: str) -> None:
        """A layer below has reached the tool. After an error that is a retry, such as middleware makes."""
        if self.error_value:
            self._tries += 1
            self._ran_before |= self.began
            self.error_value, self.began = None, True
        elif not self.entered and name != self.tool_name:  # A reviewer or middleware chose another tool for the call.
            self.tool_name = name
            self.span.update_name(f"execute_tool {name}")
            self.span.set_attribute(names.TOOL_NAME, name)
        self.entered = True

    def never_ran(self, ending: Ending | None = None) -> None:
        """This try stopped short of the tool's own code, so it had no effects."""
        self.began, self.error_value = self._ran_before, ending or self.error_value

    def capture(self, attribute: str, value: object) -> None:
        if self.runtime.captures_on_spans and self.open:
            with contained("capture content"):
                self.span.set_attribute(attribute, content.text(value))

    def returned_error(self, error: BaseException | None = None) -> None:
        self.error_value = self._ending_of(error) if error else self.error_value or TOOL_ERROR

    def reserve(self) -> Sequence[Completion]:
        _hold_one(self, TOOL_CALLS, enforce=True)
        holds = (self.hold, self._round and self._round.hold)
        return [hold.ready for hold in holds if hold and hold.ready]

    def admit(self) -> BudgetExhausted | UsageMissing | None:
        round_ = self._round
        if refusal := (round_ and round_.hold and round_.admit()) or (self.hold and super().admit()):
            return refusal
        if round_ and round_.uncounted:
            round_.count()
        self.began = True
        self.tell(_count_tool)
        self.hold = None  # The count is spent, so there is nothing to settle.
        return None

    def count_unseen(self) -> None:
        """For a tool that the app ran out of our sight, and that no budget could have refused."""
        _hold_one(self, TOOL_CALLS, enforce=False)
        self.began, self.hold = True, None
        self.tell(_count_tool)

    def _spent(self, reserved: Amounts) -> Amounts:
        return NOTHING  # One that began has let go of its hold.

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        result = (ending or self.error_value or COMPLETED) if error is None else self._ending_of(error)
        if result.failure is None:
            return result
        failure = adding(result.failure, self.receipts.ids, self.effects_so_far)
        if self._tries > 1:
            failure = replace(failure, retry=replace(failure.retry, attempts=min(self._tries, MAX_ATTEMPTS)))
        return replace(result, failure=failure)

    def _conclude(self, ending: Ending) -> Attributes:
        if ending is COMPLETED and self.receipts.effects is None:
            return {}
        effects = ending.failure.effects if ending.failure else self.receipts.effects or "none"
        with LOCK:
            if self._round:
                self._round.note(ending)
                if ending.outcome == "failed" and self.turn and self.turn.style == "agent":
                    self.turn.last = ending  # Unless the model is called again, the error is the agent's answer.
            cut = ending.outcome == "cancelled"
            for turn in self.turns() if cut or effects != "none" else ():
                turn.note_tool(self, effects, cut)
        return {}
