"""Turns, and the steps of a graph's turn."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._core import classify, outcome
from .._core.errors import SpanledgerError
from .._core.estimate import Estimator
from .._core.failure import MAX_RECEIPTS, Effects, adding, stronger
from .._core.ledger import Ledger
from .._core.outcome import ABANDONED, COMPLETED, SUSPENDED, UNANSWERED, Ending
from .._core.repeats import Repeats
from .._core.report import BudgetUse, Report, report
from .._core.variants import Variants
from .._otel import attributes, names
from .._otel.attributes import Attributes
from .._support import LOCK, deferred, drop
from . import exception_info, state
from .budget_uses import alert, budget_uses, read_unknown
from .listeners import LISTENERS
from .operation import Operation, Position


class TurnPolicy(NamedTuple):
    """Who runs the tools that a turn's model asks for, and so how much of that we see."""

    app_runs_tools: bool = False  # in a loop of its own, whose rounds we infer
    sees_every_tool: bool = False  # so an answer alone does not show that a tool ran
    has_steps: bool = False  # one reply's tools can run in several of them
    caller_runs_tools: bool = False  # so a reply that asks for tools completes the turn
    is_workflow: bool = False


LOOP, AGENT = TurnPolicy(app_runs_tools=True), TurnPolicy(sees_every_tool=True)
GRAPH, CHAIN = TurnPolicy(has_steps=True, is_workflow=True), TurnPolicy(caller_runs_tools=True, is_workflow=True)
RUN, TEAM = TurnPolicy(), TurnPolicy(is_workflow=True)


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


class Step(Operation):
    """One node of a hand-built graph, or one agent's part in a team's run."""

    kind, runs_app_code = "step", True


class Turn(Operation):
    """The unit of work that has a ledger, budgets and an outcome of its own."""

    kind = "turn"
    runs_app_code = is_labelled = True
    totals: Ledger

    stop: Ending | None = None  # a refusal or an explicit mark
    last: Ending | None = None  # of the last model call that is not a side call
    handle: object = None  # of the framework's wrapper that began it
    public: object = None  # what the app is given for it
    open_loop: object = None  # an inferred turn's latest
    rounds = 0  # its own, without those of turns below it
    usage_missing = False
    offered_tool_names: frozenset[str] = frozenset()  # kept only once a reply has used a name that is not plain
    parent_runs_tools = False  # whether the turn above now owes the answers to its tool calls
    _last_at = 0
    _awaiting_fallback: Mapping[str, tuple[Ending, int]] = {}  # a refusal and its time, by the kind of work refused
    _effects: Effects = "none"
    _limit: BudgetUse | None = None
    _final_uses: list[BudgetUse] | None = None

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
        self.policy, self.title = policy, name
        self.estimator, self.receipts, self.repeats = Estimator(), Receipts(), Repeats()
        operation = "invoke_workflow" if policy.is_workflow else "invoke_agent"
        label = names.WORKFLOW_NAME if policy.is_workflow else names.AGENT_NAME
        start = {**(attrs or {}), names.OPERATION: operation, label: name}
        span_name = f"{operation} {name}"
        super().__init__(span_name, position, start, keys=keys, labels=labels, budgets=budgets, inferred=inferred)
        if not state.traced_libraries:
            self.totals.untraced = True

    def mark(self, ending: Ending) -> None:
        with LOCK:
            if self.open and self.stop in (None, SUSPENDED):
                self.stop = ending

    def join_conversation(self, conversation: str) -> None:
        """For an id that is known only once the turn has begun, though before any work in it."""
        self.conversation = conversation
        self.own_keys = {**(self.own_keys or {}), names.CONVERSATION: conversation}
        self.writer.set({names.CONVERSATION: conversation})
        if self.budgets:
            self._find_budgets(())

    def clear_refusal(self) -> None:
        if self.stop and self.stop.reason == "budget_exhausted":
            self.stop = None

    def await_fallback(self, kind: str, refusal: Ending) -> None:
        """Only some models or tools are refused. The turn is incomplete unless it goes on with another."""
        with LOCK:
            self._awaiting_fallback = {**self._awaiting_fallback, kind: (refusal, time.time_ns())}

    def note_admitted(self, kind: str, asked_at: int) -> None:
        with LOCK:
            if kind in self._awaiting_fallback and asked_at >= self._awaiting_fallback[kind][1]:
                self._awaiting_fallback = {other: at for other, at in self._awaiting_fallback.items() if other != kind}

    def note_pause(self, error: BaseException) -> None:
        """For an exception that is on its way up to the turn, and may be a framework's way to pause it."""
        if classify.of_error(error, "app") is SUSPENDED:
            self.mark(SUSPENDED)

    def hit_limit(self, used: float | None, most: float | None, dimension: str = "iterations") -> None:
        """An iteration limit counts as an exhausted budget."""
        self.mark(outcome.incomplete("iteration_limit", used, most, dimension))
        if used is None:
            used = self.totals.model_calls if most is None else most
        most = used if most is None else most
        with LOCK:
            if self._limit or not self.open:
                return
            self._limit = BudgetUse(
                name="iteration_limit", per="turn", key=None, action="stop", dimension=dimension,
                used=used, max=most, left=max(0, most - used), exhausted=True,
            )  # fmt: skip
        self.mark_exhausted()
        alert(self, "exhausted", self._limit)

    def note_call(self, ending: Ending, started: int, ended: int) -> None:
        """A call that lost a race, and was cancelled for it, does not replace the winner."""
        if ending.outcome != "cancelled" or started >= self._last_at:
            self.last, self._last_at = ending, ended

    def note_offered_tools(self, offered: Iterable[str]) -> None:
        """Remember the names of a request's tools. The turns above do too, as one of them may run the tools."""
        offered = frozenset(offered)
        for turn in turns_around(self):
            turn.offered_tool_names |= offered

    def note_answer(self) -> None:
        if self.last is UNANSWERED:
            self.last = COMPLETED

    def note_missing_usage(self, ending: Ending) -> None:
        self.usage_missing = True
        self.mark(ending)

    def note_tool_failure(self, ending: Ending) -> None:
        if self.policy.sees_every_tool:
            self.last = ending  # Unless the model is called again, the error is the agent's answer.

    def note_effects(self, effects: Effects, receipts: Sequence[str]) -> None:
        self._effects = stronger(self._effects, effects)
        for receipt in receipts:
            self.receipts.add(receipt)

    def report(self, ending: Ending | None = None) -> Report:
        with LOCK:
            return report(self.title, self.ending or self.stop or ending, self.totals, self._budget_uses())

    def read_budgets(self) -> None:
        """So that the report has figures also for a shared budget on which the turn has made no call."""
        if self._final_uses is None:
            read_unknown(self)
        elif any(use.used is None for use in self._final_uses):
            read_unknown(self)
            self._final_uses = [*filter(None, [self._limit]), *budget_uses(self)]

    def _budget_uses(self) -> list[BudgetUse]:
        return [*filter(None, [self._limit]), *budget_uses(self)] if self._final_uses is None else self._final_uses

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        deferred.drain()
        if not self.inferred:
            deferred.moved_on()
        result = super()._decide(error, ending)
        if error is not None and result.reason == "iteration_limit" and exception_info.find(error) is None:
            self.hit_limit(None, None)
            if self.stop and self.stop.reason == "iteration_limit":
                result = replace(self.stop, error_type=result.error_type)
        elif result is COMPLETED:
            refusal = next((refusal for refusal, _ in self._awaiting_fallback.values()), None)
            result = self.stop or refusal or (COMPLETED if error else self._by_last_call())
        elif result is ABANDONED and self.stop:
            result = self.stop  # The app read as far as the pause or the limit, and no further.
        if result.failure is None:
            return result
        with LOCK:  # Whatever ended the turn, running it again would repeat what its tools did.
            for work in self.open_descendants():
                if effects := work.effects_so_far():
                    self.note_effects(*effects)
            known = stronger(self._effects, self.receipts.effects or "none")
            return replace(result, failure=adding(result.failure, self.receipts.ids, known))

    def _by_last_call(self) -> Ending:
        # After `break`, or when a server's client has gone, a generator is closed only later.
        for work in list(self.running):
            if not work.side and (work.started >= self._last_at or work.kind == "turn") and work.left_unread():
                return ABANDONED
        if self.last and self.last.reason == UNANSWERED.reason and self._may_leave_tools_to_parent():
            self.parent_runs_tools = True
            return COMPLETED
        return self.last or COMPLETED

    def _may_leave_tools_to_parent(self) -> bool:
        """A subgraph, or a turn around one model call, can leave its tool calls to the framework above."""
        if self.policy.has_steps:
            return isinstance(self.parent, Step)
        outer = turn_of(self.parent)
        by_framework = outer is not None and not (
            outer.policy.app_runs_tools or outer.policy.caller_runs_tools or self.side
        )
        return by_framework and self.policy.app_runs_tools and not self.rounds and not self.inferred

    def _may_be_handoff_from(self, outer: "Turn") -> bool:
        """A router in the app's own turn runs the agent that its first reply has named, and answers no tool call."""
        by_inference = self.parent is not None and self.parent.kind != "tool_call" and self.policy is not CHAIN
        return by_inference and outer.policy is LOOP and not outer.inferred and outer.rounds <= 1

    def _conclude(self, ending: Ending) -> Attributes:
        with LOCK:
            still_open = list(self.open_descendants())
        # A stream that the app left but still holds has spent tokens too. It stays open, as it may yet be read.
        streams = [(work, entry) for work in still_open if (entry := work.streamed_so_far())]
        with LOCK:
            for work, entry in streams:
                if work.in_flight:
                    self.totals.add(entry._replace(counted=False))
            self.open = False
            uses = self._final_uses = self._budget_uses()
        attrs: Attributes = {names.COMPLETED: ending.outcome == "completed", names.BUDGET_EXHAUSTED: self.exhausted}
        if uses:
            attrs |= attributes.of_keys((use.per, use.key) for use in uses)
        if read := [use for use in uses if use.used is not None]:
            most_used = max(read, key=lambda use: (use.exhausted, (use.used or 0) / use.max if use.max else 1))
            attrs |= attributes.of_budget(self._limit or most_used)
        return attrs

    def _summary(self) -> Attributes:
        return {**attributes.of_totals(self.totals), names.TOTAL_BY_MODEL: attributes.by_model(self.totals.by_model)}

    def _note_exception(self, error: BaseException, ending: Ending) -> None:
        super()._note_exception(error, ending)
        exception_info.of(error).report = final = self.report()
        if isinstance(error, SpanledgerError):
            error.report = final

    def _ended(self, ending: Ending) -> None:
        self.runtime.metrics.turn(ending)
        if (outer := turn_of(self.parent)) is None:
            for listener in LISTENERS:
                listener.on_outcome(ending)
        elif self.parent_runs_tools:
            outer.note_call(UNANSWERED, self.started, self.last_active)
        elif not self.side or self._may_be_handoff_from(outer):
            # To the turn above, this one is its latest main work. An exception that it caught is its own affair.
            if ending.outcome in ("incomplete", "suspended", "cancelled") or outer.last is SUSPENDED:
                outer.note_call(ending, self.started, self.last_active)
            elif self.last is not None:
                outer.note_call(ending if ending.outcome == "completed" else self.last, self.started, self.last_active)


def turn_of(operation: Operation | None) -> Turn | None:
    return operation.turn if operation else None  # type: ignore[return-value]


def turns_around(operation: Operation | None) -> Iterator[Turn]:
    """Nearest first."""
    while turn := turn_of(operation):
        yield turn
        operation = turn.parent
