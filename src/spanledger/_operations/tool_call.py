"""Tool calls, and the rounds that hold those which one reply asked for."""

from collections.abc import Sequence
from dataclasses import replace

from .._budgets.verdict import Verdict
from .._core import tool_names
from .._core.budget import NOTHING, Amounts
from .._core.errors import SpanledgerError
from .._core.failure import MAX_ATTEMPTS, Effects, adding
from .._core.ledger import Totals
from .._core.outcome import COMPLETED, TOOL_ERROR, UNANSWERED, Ending
from .._otel import content, names
from .._otel.attributes import Attributes
from .._support import LOCK, Completion, contained
from .budgeted import BudgetedOperation
from .charge import charge
from .listeners import LISTENERS
from .operation import Position
from .turn import Receipts, turn_of, turns_around

_SEVERITY = ("completed", "suspended", "cancelled", "failed", "incomplete")


def _count_round(totals: Totals) -> None:
    totals.tool_rounds += 1


def _count_tool(totals: Totals) -> None:
    totals.tool_calls += 1


def _was_offered(name: str, position: Position) -> bool:
    return any(name in turn.offered_tool_names for turn in turns_around(position.parent))


class ToolRound(BudgetedOperation):
    """The span around the tools of one reply. It ends as the worst of them did."""

    kind, counts_as, children_are_side_calls = "tool_round", Amounts(tool_rounds=1), True
    _worst = COMPLETED
    _uncounted = False  # charged, though none of its tools has been admitted

    def __init__(self, position: Position, size: int, at: int, *, inferred: bool) -> None:
        super().__init__("tool_round", position, {}, at=at, inferred=inferred)
        self._children = size  # The first numbers belong to the tools, in the order the model asked for them.
        if self.parent:
            self.parent.on_end_callbacks[self] = lambda ending: self.close()

    def charge(self, *, enforce: bool) -> None:
        """For its first tool that runs. A round of calls that were only paused or turned down is not counted."""
        self._uncounted = True
        if self.turn:
            self.turn.rounds += 1
        self.reserve(enforce=enforce)
        if not enforce:
            self.count()

    def count(self) -> None:
        with LOCK:
            if self._uncounted:
                self._uncounted = False
                self.update_ancestors(_count_round)

    def note(self, ending: Ending) -> None:
        self._worst = max(self._worst, ending, key=lambda ending: _SEVERITY.index(ending.outcome))

    def close(self) -> None:
        """Dated at its last activity, unless a tool is still running."""
        if self.parent:
            self.parent.on_end_callbacks.pop(self, None)
        self.end(ending=self._worst, at=None if self.running else self.last_active)

    def _spent(self, reserved: Amounts) -> Amounts:
        return NOTHING if self._uncounted else reserved  # Every one of its tools may have been refused.


class ToolCall(BudgetedOperation):
    """One run of a tool, with any retries that middleware makes of it."""

    kind, category, counts_as = "tool_call", "tool", Amounts(tool_calls=1)
    children_are_side_calls = runs_app_code = True

    tool_name: str
    origin = ""  # the sort of wrapper that began it
    _began = False
    _entered = False  # by a wrapper below that one
    _tries, _charged = 1, 0
    _ran_before = False  # in an earlier try
    _error_value: Ending | None = None  # set when the tool's result is an error

    def __init__(
        self,
        name: str,
        call_id: str | None,
        position: Position,
        *,
        number: int | None = None,
        at: int | None = None,
        inferred: bool = False,
        keys: Attributes | None = None,
        is_apps_name: bool = False,
    ) -> None:
        """`is_apps_name` says that the app has a tool of this name. Any other may be the model's content."""
        self.given_name = name
        if not (is_apps_name or tool_names.is_plain_name(name) or _was_offered(name, position)):
            name = tool_names.INVALID_NAME
        self.tool_name = name
        self.call_id = call_id
        self.receipts = Receipts()
        attrs = {names.OPERATION: "execute_tool", names.TOOL_NAME: name, names.TOOL_TYPE: "function"}
        if call_id and tool_names.is_plain_call_id(str(call_id)):
            attrs[names.TOOL_CALL_ID] = call_id
        super().__init__(f"execute_tool {name}", position, attrs, keys=keys, number=number, at=at, inferred=inferred)
        self._round = self.parent if isinstance(self.parent, ToolRound) else None

    def effects_so_far(self) -> tuple[Effects, tuple[str, ...]]:
        return self.receipts.effects or ("possible" if self._began else "none"), self.receipts.ids

    def is_same(self, origin: str, name: str, call_id: str | None) -> bool:
        """Whether a wrapper directly inside this tool call is the call itself, seen again."""
        if origin == self.origin:
            return False
        return call_id == self.call_id if call_id and self.call_id else name == self.given_name

    def enter(self, name: str) -> None:
        """A wrapper below has reached the tool. After an error that is a retry, such as middleware makes."""
        if self._error_value:
            self._tries += 1
            self._ran_before |= self._began
            self._error_value, self._began = None, True
        elif not self._entered and name != self.tool_name:  # A reviewer or middleware chose another tool for the call.
            self.tool_name = self.given_name = name
            self.writer.rename(f"execute_tool {name}")
            self.writer.set({names.TOOL_NAME: name})
        self._entered = True

    def never_ran(self, ending: Ending | None = None) -> None:
        self._began, self._error_value = self._ran_before, ending or self._error_value

    def not_found(self) -> None:
        if self._error_value and not self._entered:
            self.never_ran(replace(TOOL_ERROR, error_type="unknown_tool"))

    def capture(self, attribute: str, value: object) -> None:
        if self.runtime.captures_on_spans and self.open:
            with contained("capture content"):
                self.writer.set({attribute: content.text(value)})

    def asked_with(self, arguments: object) -> None:
        """By the model. Only how often the turn has had the same call leaves the process."""
        if (turn := turn_of(self)) and (before := turn.repeats.count(self.given_name, arguments)):
            self.writer.set({names.TOOL_REPEATS: before})

    def returned_error(self, error: BaseException | None = None) -> None:
        self._error_value = super()._decide(error, self._error_value or TOOL_ERROR)

    def reserve(self, *, enforce: bool = True) -> Sequence[Completion[Verdict]]:
        own, of_round = super().reserve(enforce=enforce), self._round and self._round._pending
        return [*own, of_round] if of_round else own

    def announce_refusal(self) -> Completion[None] | None:
        return (self._round and self._round.announce_refusal()) or super().announce_refusal()

    def admit(self) -> SpanledgerError | None:
        round_ = self._round
        if refusal := (round_ and round_.reservation and round_.admit()) or (self.reservation and super().admit()):
            return refusal
        if round_ and round_._uncounted:
            round_.count()
        self._note_admitted((round_ or self).started)
        self._count()
        return None

    def count_unseen(self) -> None:
        """For a tool that the app ran out of our sight, and that no budget could have refused."""
        self.reserve(enforce=False)
        self._count()

    def _count(self) -> None:
        self._began, self.reservation = True, None  # The count is used, so there is nothing to settle.
        self.update_ancestors(_count_tool)
        for listener in LISTENERS:
            listener.on_tool(self, self.tool_name)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        result = super()._decide(error, ending or self._error_value)
        if result.failure is None:
            return result
        effects, receipts = self.effects_so_far()
        failure = adding(result.failure, receipts, effects)
        if self._tries > 1:
            failure = replace(failure, retry=replace(failure.retry, attempts=min(self._tries, MAX_ATTEMPTS)))
        return replace(result, failure=failure)

    def _conclude(self, ending: Ending) -> Attributes:
        if self._began and self.tool_name in self.runtime.settings.tool_costs:
            self._charge_runs(ending)
        if ending is COMPLETED and self.receipts.effects is None:
            return {}
        effects = ending.failure.effects if ending.failure else self.receipts.effects or "none"
        with LOCK:
            if self._round:
                self._round.note(ending)
                if ending.outcome == "failed" and self.turn:
                    self.turn.note_tool_failure(ending)
            cut = ending.outcome == "cancelled"
            for turn in turns_around(self) if cut or effects != "none" else ():
                turn.note_effects(effects, self.receipts.ids if cut else ())
        return {}

    def _charge_runs(self, ending: Ending) -> None:
        """At its end, as only then is it known that its own code ran. Nothing shows that for an unanswered call."""
        if not (self.inferred and (ending.reason == UNANSWERED.reason or ending.outcome == "cancelled")):
            while self._charged < self._tries:
                self._charged += 1
                charge(self.tool_name, self.runtime.settings.tool_costs[self.tool_name], self.inside())
