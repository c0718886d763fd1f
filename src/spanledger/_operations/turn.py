"""Turns, and the steps inside a graph's turn or a team's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._budgets.store import USING_STORE
from .._budgets.verdict import Refusal
from .._core import classify, outcome
from .._core.errors import SpanledgerError
from .._core.estimate import Estimator
from .._core.failure import MAX_RECEIPTS, Effects, stronger, with_observations
from .._core.ledger import Ledger
from .._core.outcome import ABANDONED, ASKED_TO_FINISH, COMPLETED, SUSPENDED, UNANSWERED, Ending
from .._core.repeats import Repeats
from .._core.report import BudgetUse, Report, build_report
from .._core.variants import Variants
from .._otel import attributes, names
from .._otel.attributes import Attributes
from .._support import LOCK, count_dropped, deferred
from . import exception_info, state
from .budget_uses import budget_uses, fetch_unknown_figures, record_alert
from .distant_ancestors import KEPT_ANCESTORS, MAX_ANCESTORS, DistantAncestors, send_updates_from_below
from .listeners import LISTENERS
from .operation import Operation, Position
from .refusals import Refusals


class TurnPolicy(NamedTuple):
    """Who runs the tools that a turn's model asks for, and so how much of them we see."""

    app_runs_tools: bool = False  # The app runs them in a loop of its own, whose rounds we infer.
    sees_every_tool: bool = False  # We wrap all of them, so an answer in a prompt does not show that a tool ran.
    has_steps: bool = False  # One reply's tools can run in several steps.
    caller_runs_tools: bool = False  # They run after the turn, so a reply that asks for tools completes it.
    is_workflow: bool = False  # The span is named `invoke_workflow`, and not `invoke_agent`.


LOOP = TurnPolicy(app_runs_tools=True)  # `spanledger.turn()`, or a hand-written loop that we inferred
AGENT = TurnPolicy(sees_every_tool=True)  # a prebuilt agent of LangChain's
GRAPH = TurnPolicy(has_steps=True, is_workflow=True)  # a hand-built LangGraph graph
CHAIN = TurnPolicy(caller_runs_tools=True, is_workflow=True)  # a LangChain chain
RUN = TurnPolicy()  # an agent's run in any other framework
TEAM = TurnPolicy(is_workflow=True)  # the run of a team of such agents


class Receipts:
    """What the app has said of a tool's or a turn's side effects."""

    effects: Effects | None = None
    ids: tuple[str, ...] = ()

    def add(self, receipt: str) -> None:
        with LOCK:
            if receipt in self.ids:
                return
            if len(self.ids) < MAX_RECEIPTS:
                self.ids += (receipt,)
            else:
                count_dropped("receipts")


class Step(Operation):
    """One node of a hand-built graph, or one agent's part in a team's run."""

    kind = "step"
    runs_app_code = True


class Turn(Operation):
    """The unit of work that has a ledger, budgets and an outcome of its own.

    A turn that ends with no exception takes its outcome from what stopped it, or else from its last main call. A main
    call is a model call that is no side call.
    """

    kind = "turn"
    runs_app_code = True
    is_labelled = True
    totals: Ledger
    refusals: Refusals

    last_call: Ending | None = None  # how the latest main call ended
    handle: object = None  # the `Handle` of the framework's wrapper that began the turn
    public: object = None  # the `spanledger.Turn` that the app is given
    open_loop: object = None  # the latest `OpenLoop` of an inferred turn
    stop_waiting: Callable[[], None] | None = None  # ends an inferred turn that is open only in case its loop goes on
    gave_up_after = 0  # the rounds after which a loop took its tools away, for as long as they have not come back
    rounds = 0  # how many tool rounds the turn has had, without those of nested turns
    usage_missing = False
    offered_tool_names: frozenset[str] = frozenset()  # kept only once a reply has used a name that is not plain
    parent_runs_tools = False  # whether the turn has left its last reply's tool calls to the turn above
    last_refusals: Sequence[Refusal] = ()  # the latest refusals that this turn and those around it were told of
    _distant: DistantAncestors | None = None  # set if the turn has too many ancestors to keep them all
    _marked: Ending | None = None  # the ending that the app or the framework has set
    _is_marked_completed = False
    _was_refused_elsewhere = False  # whether a budget has refused work that the turn handed to another process
    _last_call_ended_at = 0
    _effects: Effects = "none"
    _iteration_limit: BudgetUse | None = None  # set once the turn has hit one
    _final_uses: list[BudgetUse] | None = None  # the budgets' figures when the turn ended

    def __init__(
        self,
        name: str,
        position: Position,
        policy: TurnPolicy = LOOP,
        *,
        attrs: Mapping[str, Any] | None = None,
        keys: Mapping[str, Any] | None = None,
        labels: Mapping[str, Any] | None = None,
        budgets: Sequence[Variants] = (),
        inferred: bool = False,
    ) -> None:
        self.policy = policy
        self.title = name
        self.estimator = Estimator()
        self.receipts = Receipts()
        self.repeats = Repeats()

        if policy.is_workflow:
            operation = "invoke_workflow"
            name_attribute = names.WORKFLOW_NAME
        else:
            operation = "invoke_agent"
            name_attribute = names.AGENT_NAME
        first_attrs = {**(attrs or {}), names.OPERATION: operation, name_attribute: name}
        span_name = f"{operation} {name}"
        super().__init__(span_name, position, first_attrs, keys=keys, labels=labels, budgets=budgets, inferred=inferred)

        if not state.traced_libraries:
            self.totals.untraced = True
        if len(self.ancestors) > MAX_ANCESTORS:
            with LOCK:
                self._distant = DistantAncestors(self.ancestors[:-KEPT_ANCESTORS], self.depth)
                self.ancestors = (self._distant, *self.ancestors[-KEPT_ANCESTORS:])

    def _path_below(self, parent: Operation, number: int | None) -> str:
        """Number a turn that has too many ancestors as a child of the outermost one, so that paths stay short."""
        if len(self.ancestors) > MAX_ANCESTORS:
            operations = [node for node in self.ancestors if isinstance(node, Operation) and node.depth >= 0]
            if operations:
                return super()._path_below(operations[-1], None)
        return super()._path_below(parent, number)

    @property
    def stop(self) -> Ending | None:
        """The first refusal or mark that stopped the turn, or None. Any later refusal or mark replaces a pause."""
        if self._marked is None or self._marked == SUSPENDED:
            return self.refusals.ending or self._marked
        return self._marked

    def mark(self, ending: Ending) -> None:
        """Give the turn this ending, whatever its model says next, unless something has stopped it already."""
        with LOCK:
            if self.open and self.stop in (None, SUSPENDED):
                self._marked = ending

    def mark_completed(self) -> None:
        """Infer nothing from how the turn's loop ends. A refusal, a mark or a spoilt reply still decides."""
        self._is_marked_completed = True

    def note_giving_up(self, after_rounds: int) -> None:
        """Record that the turn's loop has taken its tools away after so many rounds. 0 says that they are back."""
        self.gave_up_after = after_rounds

    def join_conversation(self, conversation: str) -> None:
        """Set a conversation id that is known only after the turn has begun, though before any work in it."""
        self.conversation = conversation
        self.own_keys = {**(self.own_keys or {}), names.CONVERSATION: conversation}
        self.writer.set({names.CONVERSATION: conversation})
        if self.budgets:
            self._find_budgets(())

    def note_pause(self, error: BaseException) -> None:
        """Mark the turn as suspended if `error`, which is on its way up, is a framework's way to pause a run."""
        if classify.of_error(error, "app") is SUSPENDED:
            self.mark(SUSPENDED)

    def hit_limit(self, used: float | None, most: float | None, dimension: str = "iterations") -> None:
        """Record that the turn has reached an iteration limit, which counts as an exhausted budget.

        Where `used` or `most` is unknown, the other stands in for it. With neither, the turn's model calls do.
        """
        self.mark(outcome.incomplete("iteration_limit", used, most, dimension))
        if used is None:
            used = self.totals.model_calls if most is None else most
        if most is None:
            most = used

        with LOCK:
            if self._iteration_limit or not self.open:
                return
            self._iteration_limit = BudgetUse(
                name="iteration_limit",
                per="turn",
                key=None,
                action="stop",
                dimension=dimension,
                used=used,
                max=most,
                left=max(0, most - used),
                exhausted=True,
            )
        self.mark_exhausted()
        at = self.last_active if self.inferred else None  # An inferred turn is dated at its last activity.
        record_alert(self, "exhausted", self._iteration_limit, at)

    def note_call(self, ending: Ending, started: int, ended: int) -> None:
        """Record how the latest main call ended. One that lost a race and was cancelled does not replace the winner."""
        lost_a_race = ending.outcome == "cancelled" and started < self._last_call_ended_at
        if not lost_a_race:
            self.last_call = ending
            self._last_call_ended_at = ended

    def note_offered_tools(self, offered: Iterable[str]) -> None:
        """Remember the names of a request's tools. The turns above do too, as one of them may run the tools."""
        offered = frozenset(offered)
        for turn in turns_around(self):
            turn.offered_tool_names |= offered

    def note_answer(self) -> None:
        """Record that the tool calls of the last reply are being answered."""
        if self.last_call is UNANSWERED:
            self.last_call = COMPLETED

    def note_missing_usage(self, ending: Ending) -> None:
        """Stop the turn because a call reported no usage, under the setting `require_usage`."""
        self.usage_missing = True
        self.mark(ending)

    def note_refusal_elsewhere(self, depth: int, ending: Ending) -> None:
        if depth <= self.depth:  # Otherwise the budget belongs to a nested turn, which this one may do without.
            self.refusals.stop(ending)
            self._was_refused_elsewhere = True

    def note_tool_failure(self, ending: Ending) -> None:
        """Record a tool's failure. It is a prebuilt agent's answer, unless the model is called again."""
        if self.policy.sees_every_tool:
            self.last_call = ending

    def note_effects(self, effects: Effects, receipts: Sequence[str]) -> None:
        """Record what a tool has done, for the failure facts of the turn."""
        self._effects = stronger(self._effects, effects)
        for receipt in receipts:
            self.receipts.add(receipt)

    def report(self, ending: Ending | None = None) -> Report:
        """Return the turn's report as it stands. It shows `ending` if the turn has neither ended nor been stopped."""
        with LOCK:
            if self.is_distant and self.open:
                send_updates_from_below(self.depth)
            shown = self.ending or self.stop or ending
            return build_report(self.title, shown, self.totals, self._budget_uses())

    def read_store(self) -> None:
        """Fetch what only the store knows for a report: the spend of callees, and the figures of unused budgets."""
        handoffs = self.handoffs
        if handoffs is not None:
            with USING_STORE:
                handoffs.collect()

        if self._final_uses is None:
            fetch_unknown_figures(self)
        elif any(use.used is None for use in self._final_uses):
            fetch_unknown_figures(self)
            self._final_uses = self._current_uses()

    def _budget_uses(self) -> list[BudgetUse]:
        if self._final_uses is None:
            return self._current_uses()
        return self._final_uses

    def _current_uses(self) -> list[BudgetUse]:
        uses = budget_uses(self)
        if self._iteration_limit:
            uses.insert(0, self._iteration_limit)
        return uses

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        # Streams that the app has dropped or finished must end first, as one of them may be the last call.
        deferred.drain()
        if not self.inferred:
            deferred.moved_on()
        if self.running:
            self._end_finished_loops()

        result = super()._decide(error, ending)
        if error is not None and result.reason == "iteration_limit" and exception_info.find(error) is None:
            result = self._by_own_iteration_limit(result)
        elif result is COMPLETED:
            stopped = self.stop or self.refusals.ending_without_fallback()
            if stopped:
                result = stopped
            elif not error:
                result = self._by_last_call()
        elif result.outcome == "failed" and self._was_refused_elsewhere and self.refusals.ending:
            # A refusal seldom crosses as itself. It arrives as an HTTP error, or as a tool's or a job's.
            result = replace(self.refusals.ending, error_type=result.error_type)
        elif result is ABANDONED:
            result = self.stop or result  # The app may have read as far as a pause or a limit, and no further.

        if result.failure is None:
            return result
        return self._with_side_effects(result)

    def _end_finished_loops(self) -> None:
        """End the inferred turns below that have had their last reply, as one of them may decide the outcome."""
        with LOCK:
            below = list(self.open_descendants())
        for operation in reversed(below):
            if isinstance(operation, Turn) and operation.stop_waiting:
                operation.stop_waiting()

    def _by_own_iteration_limit(self, raised: Ending) -> Ending:
        """Return the ending for a framework's iteration limit that was raised in this turn, and not in one below."""
        self.hit_limit(None, None)
        stop = self.stop
        if stop and stop.reason == "iteration_limit":
            return replace(stop, error_type=raised.error_type)
        return raised

    def _with_side_effects(self, ending: Ending) -> Ending:
        """Add what the turn's tools did to its failure facts, since running the turn again would repeat that."""
        assert ending.failure is not None
        with LOCK:
            for operation in self.open_descendants():
                so_far = operation.effects_so_far()
                if so_far is not None:
                    self.note_effects(so_far.effects, so_far.receipts)
            effects = stronger(self._effects, self.receipts.effects or "none")
            return replace(ending, failure=with_observations(ending.failure, self.receipts.ids, effects))

    def _by_last_call(self) -> Ending:
        """Return the ending of a turn that nothing has stopped."""
        # After `break`, or when a server's client has gone, a generator is closed only later.
        for child in list(self.running):
            is_latest = child.started >= self._last_call_ended_at or child.kind == "turn"
            if is_latest and not child.side and child.left_unread():
                return ABANDONED

        last_call = self.last_call
        if last_call is None:
            return COMPLETED

        asked_for_tools = last_call.reason == UNANSWERED.reason or last_call is ASKED_TO_FINISH
        if asked_for_tools and not self.gave_up_after and self._may_leave_tools_to_parent():
            self.parent_runs_tools = True
            return COMPLETED
        if last_call.outcome != "completed" and not asked_for_tools:
            return last_call

        if self._is_marked_completed:
            return COMPLETED
        if self.gave_up_after:
            self.hit_limit(self.gave_up_after, None)
            return self.stop or last_call
        if last_call is ASKED_TO_FINISH:
            return COMPLETED
        return last_call

    def _may_leave_tools_to_parent(self) -> bool:
        """Return whether this is a subgraph, or a turn around one model call, whose tools the framework above runs."""
        if self.policy.has_steps:
            return isinstance(self.parent, Step)

        outer = turn_of(self.parent)
        if outer is None or self.side:
            return False
        if outer.policy.app_runs_tools or outer.policy.caller_runs_tools:
            return False
        return self.policy.app_runs_tools and not self.rounds and not self.inferred

    def _may_be_handoff_from(self, outer: "Turn") -> bool:
        """Return whether this may be the agent that a router has handed on to.

        Such a router is a turn of the app's own. It runs the agent that its first reply names, and never answers that
        reply's tool call.
        """
        if self.parent is None or self.parent.kind == "tool_call" or self.policy is CHAIN:
            return False
        return outer.policy is LOOP and not outer.inferred and outer.rounds <= 1

    def _conclude(self, ending: Ending) -> Attributes:
        uses = self._close_ledger()

        attrs: Attributes = {names.COMPLETED: ending.outcome == "completed", names.BUDGET_EXHAUSTED: self.exhausted}
        if not uses:
            return attrs

        attrs |= attributes.of_keys((use.per, use.key) for use in uses)
        known = [use for use in uses if use.used is not None]
        if known:
            attrs |= attributes.of_budget(self._iteration_limit or max(known, key=_fullness))
        return attrs

    def _close_ledger(self) -> list[BudgetUse]:
        """Add what open streams have spent, stop taking entries, and return the budgets' final figures."""
        with LOCK:
            still_open = list(self.open_descendants())

        # A stream that the app has left but still holds has spent tokens too. It stays open, as it may yet be read.
        streamed = {}
        for operation in still_open:
            entry = operation.streamed_so_far()
            if entry is not None:
                streamed[operation] = entry

        with LOCK:
            if self.is_distant:  # Deciding the outcome may have ended calls below.
                send_updates_from_below(self.depth)
            for operation, entry in streamed.items():
                if operation.in_flight:
                    self.totals.add(entry._replace(counted=False))
            self.open = False
            self._final_uses = self._budget_uses()
            return self._final_uses

    def _summary(self) -> Attributes:
        attrs = attributes.of_totals(self.totals)
        attrs[names.TOTAL_BY_MODEL] = attributes.by_model(self.totals.by_model)
        if self.depth == 0:  # With these, a reader knows the cost of the turn's last calls if it lacks their spans.
            running_totals = self.runtime.spans.running_totals.so_far(self.started)
            if running_totals is not None:
                attrs[names.RUNNING_TOTALS] = running_totals
        return attrs

    def _note_exception(self, error: BaseException, ending: Ending) -> None:
        super()._note_exception(error, ending)
        final_report = self.report()
        exception_info.find_or_add(error).report = final_report
        if isinstance(error, SpanledgerError):
            error.report = final_report

    def _ended(self, ending: Ending) -> None:
        if self._distant is not None:
            self._distant.turn_ended()
        self.runtime.metrics.turn(ending)

        outer = turn_of(self.parent)
        if outer is None:
            for listener in LISTENERS:
                listener.on_outcome(ending)
            return

        as_a_call = self._ending_for_outer_turn(outer, ending)
        if as_a_call is not None:
            outer.note_call(as_a_call, self.started, self.last_active)

    def _ending_for_outer_turn(self, outer: "Turn", ending: Ending) -> Ending | None:
        """Return what the turn above should take as its latest main call, or None if this turn does not count so."""
        if self.parent_runs_tools:
            is_finished = self.last_call is ASKED_TO_FINISH and not outer.policy.sees_every_tool
            return ASKED_TO_FINISH if is_finished else UNANSWERED
        if self.side and not self._may_be_handoff_from(outer):
            return None
        if ending.outcome in ("incomplete", "suspended", "cancelled") or outer.last_call is SUSPENDED:
            return ending
        if self.last_call is None:
            return None
        if ending.outcome == "completed":
            return ending
        # This turn failed with an exception. If the turn above catches that, only the model's last word counts.
        return self.last_call


def turn_of(operation: Operation | None) -> Turn | None:
    """Return the nearest turn of an operation, which may be the operation itself."""
    return operation.turn if operation else None  # type: ignore[return-value]


def turns_around(operation: Operation | None) -> Iterator[Turn]:
    """Yield each turn that an operation is in, nearest first, starting with the operation if it is a turn."""
    turn = turn_of(operation)
    while turn is not None:
        yield turn
        turn = turn_of(turn.parent)


def _fullness(use: BudgetUse) -> tuple[bool, float]:
    """Return a sort key by which the budget that is nearest to its limit is the greatest."""
    share = (use.used or 0) / use.max if use.max else 1
    return use.exhausted, share
