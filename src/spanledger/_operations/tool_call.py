"""Tool calls, and the round that holds the tool calls of one reply."""

from collections.abc import Sequence
from dataclasses import replace

from .._budgets import repeat_limits, resolve
from .._budgets.resolve import AppliedBudget
from .._budgets.verdict import Verdict
from .._core import tool_names
from .._core.budget import NOTHING, Amounts, Need
from .._core.errors import SpanledgerError
from .._core.failure import MAX_ATTEMPTS, Effects, with_observations
from .._core.ledger import Totals
from .._core.outcome import COMPLETED, TOOL_ERROR, UNANSWERED, Ending
from .._otel import content, names
from .._otel.attributes import Attributes
from .._support import LOCK, Completion, contained
from .budgeted import BudgetedOperation
from .charge import charge
from .listeners import LISTENERS
from .operation import Position, SideEffects
from .turn import Receipts, turns_around

_OUTCOMES_BY_SEVERITY = ("completed", "suspended", "cancelled", "failed", "incomplete")


class ToolRound(BudgetedOperation):
    """The span around the tool calls of one reply. It ends as the worst of them did."""

    kind = "tool_round"
    counts_as = Amounts(tool_rounds=1)
    children_are_side_calls = True

    _worst = COMPLETED
    _uncounted = False  # whether the round is reserved, but none of its tools has been admitted yet

    def __init__(self, position: Position, size: int, at: int, *, inferred: bool) -> None:
        """Begin a round for a reply that asked for `size` tools."""
        super().__init__("tool_round", position, {}, at=at, inferred=inferred)
        self._children = size  # The first numbers belong to the tools, in the order in which the model asked.
        if self.parent:
            self.parent.on_end_callbacks[self] = lambda ending: self.close()

    def first_tool_runs(self, *, enforce: bool) -> None:
        """Reserve the round on its budgets. A round whose calls were all paused or turned down never gets here."""
        self._uncounted = True
        if self.turn:
            self.turn.rounds += 1
        self.reserve(enforce=enforce)
        if not enforce:
            self.count()

    def count(self) -> None:
        """Add the round to its ancestors' totals, once."""
        with LOCK:
            if self._uncounted:
                self._uncounted = False
                self.update_ancestors(_count_round)

    def note_tool_ending(self, ending: Ending) -> None:
        """Keep a tool's ending as the round's, if it is the worst so far."""
        if _severity(ending) > _severity(self._worst):
            self._worst = ending

    def close(self) -> None:
        """End the round at the time of its last activity, or now if a tool is still running."""
        if self.parent:
            self.parent.on_end_callbacks.pop(self, None)
        ended_at = None if self.running else self.last_active
        self.end(ending=self._worst, at=ended_at)

    def _spent(self, reserved: Amounts) -> Amounts:
        if self._uncounted:  # Every one of its tools was refused.
            return NOTHING
        return reserved


class ToolCall(BudgetedOperation):
    """One run of a tool, with any retries that middleware makes of it."""

    kind = "tool_call"
    category = "tool"
    counts_as = Amounts(tool_calls=1)
    children_are_side_calls = True
    runs_app_code = True

    tool_name: str  # the name that is safe to export
    origin = ""  # the sort of wrapper that began the call
    _began = False  # whether the tool's own code has been allowed to run
    _ran_before = False  # whether it ran in an earlier try
    _entered = False  # whether a wrapper below the first has reached the tool
    _repeats = 0  # how often its turn has asked for the same call before
    _lacks_arguments = False  # whether it is not known what a reply asked this call with, or no reply did
    _tries = 1
    _tries_charged = 0
    _returned_error: Ending | None = None  # set when the tool's result is an error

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
        """Begin a tool call. `is_apps_name` says that the app is known to have a tool of this name.

        Any other name was written by the model and may hold content, so it is exported only if it is plain or the
        request offered it.
        """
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
        self._lacks_arguments = self._round is None

    def effects_so_far(self) -> SideEffects:
        assumed: Effects = "possible" if self._began else "none"
        return SideEffects(self.receipts.effects or assumed, self.receipts.ids)

    def began_in(self, origin: str, arguments: object) -> None:
        """Record the sort of wrapper that began the call, and the arguments that it saw."""
        self.origin = origin
        self.capture(names.TOOL_ARGUMENTS, arguments)

        # An agent that asks for its tools in text or in code shows its calls only here.
        is_the_apps_own = self.position.side or isinstance(self.parent, ToolCall)
        if self._lacks_arguments and not is_the_apps_own and repeat_limits.is_limited(self.budgets):
            self.asked_with(arguments)

    def is_same(self, origin: str, name: str, call_id: str | None) -> bool:
        """Return whether a wrapper directly inside this tool call sees the same call again, and not a nested one."""
        if origin == self.origin:
            return False
        if call_id and self.call_id:
            return call_id == self.call_id
        return name == self.given_name

    def enter(self, name: str) -> None:
        """Record that a wrapper below has reached the tool. After an error this is a retry, as middleware makes."""
        if self._returned_error:
            self._tries += 1
            self._ran_before |= self._began
            self._returned_error = None
            self._began = True
        elif not self._entered and name != self.tool_name:  # A reviewer or middleware chose another tool for the call.
            self.tool_name = name
            self.given_name = name
            self.writer.rename(f"execute_tool {name}")
            self.writer.set({names.TOOL_NAME: name})
        self._entered = True

    def never_ran(self, ending: Ending | None = None) -> None:
        """Record that this try stopped short of the tool's own code, with `ending` as its result if one is given."""
        self._began = self._ran_before
        if ending is not None:
            self._returned_error = ending

    def not_found(self) -> None:
        """Record that the framework knows no such tool. That counts only if no middleware has supplied one."""
        if self._returned_error and not self._entered:
            self.never_ran(replace(TOOL_ERROR, error_type="unknown_tool"))

    def capture(self, attribute: str, value: object) -> None:
        """Put the tool's arguments or result on the span, if the settings capture content there."""
        if self.runtime.captures_on_spans and self.open:
            with contained("capture content"):
                self.writer.set({attribute: content.text(value)})

    def asked_with(self, arguments: object) -> None:
        """Count how often the turn's model has asked for this tool with these arguments. Only the count is exported."""
        if self.turn is None:
            return
        self._lacks_arguments = arguments is None
        self._repeats = self.turn.repeats.count(self.given_name, arguments)
        if self._repeats:
            self.writer.set({names.TOOL_REPEATS: self._repeats})

    def returned_error(self, error: BaseException | None = None) -> None:
        """Record that the tool's result is an error, which `error` describes if it is given."""
        self._returned_error = super()._decide(error, self._returned_error or TOOL_ERROR)

    def reserve(self, *, enforce: bool = True) -> Sequence[Completion[Verdict]]:
        answers = super().reserve(enforce=enforce)
        rounds_answer = self._round._pending if self._round else None
        if rounds_answer:
            return [*answers, rounds_answer]
        return answers

    def announce_refusal(self) -> Completion[None] | None:
        if self._round:
            announced = self._round.announce_refusal()
            if announced:
                return announced
        return super().announce_refusal()

    def admit(self) -> SpanledgerError | None:
        """Admit the tool if both its round and the tool itself have room."""
        tool_round = self._round
        refusal = None
        if tool_round and tool_round.reservation:
            refusal = tool_round.admit()
        if refusal is None and self.reservation:
            refusal = super().admit()
        if refusal is not None:
            return refusal

        if tool_round and tool_round._uncounted:
            tool_round.count()
        self._note_admitted(asked_at=(tool_round or self).started)
        self._count()
        return None

    def count_unseen(self) -> None:
        """Count a tool that the app ran out of our sight, where no budget could have refused it."""
        self.reserve(enforce=False)
        self._count()

    def _count(self) -> None:
        self._began = True
        self.reservation = None  # The reserved count is used, so there is nothing to settle.
        self.update_ancestors(_count_tool)
        for listener in LISTENERS:
            listener.on_tool(self, self.tool_name)
        if self._repeats and self.budgets:
            budgets = resolve.select(self.budgets, None, self.in_tool)
            self.apply(repeat_limits.count(budgets, self._repeats))

    def _need(self, budgets: Sequence[AppliedBudget]) -> Need:
        return Need(self.counts_as, self.counts_as, self._repeats)

    def _spent(self, reserved: Amounts) -> Amounts:
        return NOTHING  # A tool that ran has dropped its reservation, so this one never ran.

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        result = super()._decide(error, ending or self._returned_error)
        if result.failure is None:
            return result

        so_far = self.effects_so_far()
        failure = with_observations(result.failure, so_far.receipts, so_far.effects)
        if self._tries > 1:
            retry = replace(failure.retry, attempts=min(self._tries, MAX_ATTEMPTS))
            failure = replace(failure, retry=retry)
        return replace(result, failure=failure)

    def _conclude(self, ending: Ending) -> Attributes:
        if self._began and self.tool_name in self.runtime.settings.tool_costs:
            self._charge_tries(ending)
        if ending is not COMPLETED or self.receipts.effects is not None:
            self._tell_round_and_turns(ending)
        return {}

    def _ended(self, ending: Ending) -> None:
        for listener in LISTENERS:
            listener.on_tool_ended(self, ending)

    def _tell_round_and_turns(self, ending: Ending) -> None:
        """Pass the tool's ending to its round, and its failure and side effects to the turns around it."""
        effects = self.receipts.effects or "none"
        if ending.failure:
            effects = ending.failure.effects
        was_cancelled = ending.outcome == "cancelled"
        receipts = self.receipts.ids if was_cancelled else ()

        with LOCK:
            if self._round:
                self._round.note_tool_ending(ending)
                if ending.outcome == "failed" and self.turn:
                    self.turn.note_tool_failure(ending)
            if was_cancelled or effects != "none":
                for turn in turns_around(self):
                    turn.note_effects(effects, receipts)

    def _charge_tries(self, ending: Ending) -> None:
        """Charge the tool's price for each try. Only at the end is it known that the tool's own code ran."""
        got_no_answer = ending.reason == UNANSWERED.reason or ending.outcome == "cancelled"
        if self.inferred and got_no_answer:  # Only an answer shows that a tool ran out of our sight.
            return

        price = self.runtime.settings.tool_costs[self.tool_name]
        while self._tries_charged < self._tries:
            self._tries_charged += 1
            charge(self.tool_name, price, self.inside())


def _count_round(totals: Totals) -> None:
    totals.tool_rounds += 1


def _count_tool(totals: Totals) -> None:
    totals.tool_calls += 1


def _severity(ending: Ending) -> int:
    return _OUTCOMES_BY_SEVERITY.index(ending.outcome)


def _was_offered(name: str, position: Position) -> bool:
    """Return whether a request in one of the turns around `position` offered a tool of this name."""
    return any(name in turn.offered_tool_names for turn in turns_around(position.parent))
