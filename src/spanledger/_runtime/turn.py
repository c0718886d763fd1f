"""A turn: the unit that has a ledger, budgets and an outcome of its own."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from .._core import outcome
from .._core.budget import Budget
from .._core.errors import BudgetExhausted, UsageMissing
from .._core.estimate import Estimator
from .._core.failure import Effects, adding, stronger
from .._core.ledger import Ledger
from .._core.outcome import ABANDONED, COMPLETED, SUSPENDED, UNANSWERED, Ending
from .._core.report import BudgetUse, Report, report
from .._otel import attributes, names
from .._otel.attributes import Attributes
from .._support import deferred
from .._support.lock import LOCK
from . import exception_info
from .context import ParentContext
from .model_call import ModelCall
from .operation import Operation, outermost_hooks
from .step import Step
from .tool_call import Receipts, ToolCall

Style = Literal["loop", "agent", "graph", "chain"]
"""Who runs the tools: the app's own loop, a prebuilt agent, a hand-built graph, or, for a chain, its caller."""

ITERATION_LIMIT = "iteration_limit"


class Turn(Operation):
    kind = "turn"
    runs_app_code = True
    totals: Ledger

    stop: Ending | None = None  # a refusal or an explicit mark
    last: Ending | None = None  # of the last model call that is not a side call
    last_at = 0
    handle: object = None  # what the app is given for it
    wait: object = None  # an inferred turn's latest, which `loops` keeps
    steps = 0  # its own rounds, without those of turns below it
    usage_missing = False
    hands_over = False  # whether the turn above now owes the answers to its tool calls
    effects: Effects = "none"
    _limit: BudgetUse | None = None
    _final_uses: list[BudgetUse] | None = None

    def __init__(
        self,
        name: str,
        site: ParentContext,
        style: Style = "loop",
        *,
        facts: Mapping[str, Any] | None = None,
        keys: Mapping[str, Any] | None = None,
        budgets: Sequence[Budget] = (),
        inferred: bool = False,
    ) -> None:
        self.style, self.title = style, name
        self.estimator, self.receipts = Estimator(), Receipts()
        operation, label = ("invoke_agent", names.AGENT_NAME)
        if style in ("graph", "chain"):
            operation, label = ("invoke_workflow", names.WORKFLOW_NAME)
        start = {**(facts or {}), names.OPERATION: operation, label: name}
        super().__init__(f"{operation} {name}", site, start, keys=keys, budgets=budgets, inferred=inferred)

    def mark(self, ending: Ending) -> None:
        with LOCK:
            if self.open and self.stop in (None, SUSPENDED):
                self.stop = ending

    def note_pause(self, error: BaseException) -> None:
        """For an exception that is on its way up to the turn, and may be a framework's way to pause it."""
        if outcome.of_error(error, "app") is SUSPENDED:
            self.mark(SUSPENDED)

    def forgive(self, identity: object) -> None:
        super().forgive(identity)
        if not self.refusals and self.stop and self.stop.reason == "budget_exhausted":
            self.stop = None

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
                name=ITERATION_LIMIT,
                per="turn",
                key=None,
                action="stop",
                dimension=dimension,
                used=used,
                max=most,
                left=max(0, most - used),
                exhausted=True,
            )
        self.exhaust()
        self.alert("exhausted", self._limit)

    def note_call(self, ending: Ending, started: int, ended: int) -> None:
        """A call that lost a race, and was cancelled for it, does not replace the winner."""
        if ending.outcome != "cancelled" or started >= self.last_at:
            self.last, self.last_at = ending, ended

    def note_reply(self, call: ModelCall) -> None:
        ending = call.ending or COMPLETED
        if call.reply.tool_requests and ending is COMPLETED and not call.request.forces_tool and self.style != "chain":
            ending = UNANSWERED
        self.note_call(ending, call.started, time.time_ns())

    def note_answer(self) -> None:
        if self.last is UNANSWERED:
            self.last = COMPLETED

    def note_tool(self, tool: ToolCall, effects: Effects, cut: bool) -> None:
        self.effects = stronger(self.effects, effects)
        for receipt in tool.receipts.ids if cut else ():
            self.receipts.add(receipt)

    def budget_uses(self) -> list[BudgetUse]:
        if self._final_uses is not None:
            return self._final_uses
        return [*filter(None, [self._limit]), *super().budget_uses()]

    def report(self, ending: Ending | None = None) -> Report:
        with LOCK:
            return report(self.title, self.ending or self.stop or ending, self.totals, self.budget_uses())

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
            result = self.stop or (COMPLETED if error else self._by_last_call())
        elif result is ABANDONED and self.stop:
            result = self.stop  # The app read as far as the pause or the limit, and no further.
        return self._with_effects(result)

    def _by_last_call(self) -> Ending:
        # After `break`, or when a server's client has gone, a generator is closed only later.
        for work in list(self.running):
            if not work.side and (work.started >= self.last_at or work.kind == "turn") and work.left_unread():
                return ABANDONED
        if self.last and self.last.reason == UNANSWERED.reason and self._may_hand_over():
            self.hands_over = True
            return COMPLETED
        return self.last or COMPLETED

    def _may_hand_over(self) -> bool:
        """A subgraph, or a turn around one model call, can leave its tool calls to the framework above."""
        outer = self.parent.turn if self.parent else None
        if self.style == "graph":
            return isinstance(self.parent, Step)
        by_framework = outer is not None and outer.style in ("graph", "agent") and not self.side
        return by_framework and self.style == "loop" and not self.steps and not self.inferred

    def _with_effects(self, ending: Ending) -> Ending:
        """Whatever ended the turn, running it again would repeat what its tools did."""
        if ending.failure is None:
            return ending
        with LOCK:
            for tool in self.descendants():
                if isinstance(tool, ToolCall):
                    self.note_tool(tool, tool.effects_so_far, cut=True)
            effects = stronger(self.effects, self.receipts.effects or "none")
            return replace(ending, failure=adding(ending.failure, self.receipts.ids, effects))

    def _conclude(self, ending: Ending) -> Attributes:
        with LOCK:
            streams = [call for call in self.descendants() if isinstance(call, ModelCall) and call.streaming]
        # A stream that the app left but still holds has spent tokens too. It stays open, as it may yet be read.
        so_far = [(call, call.entry_so_far()) for call in streams]
        with LOCK:
            for call, entry in so_far:
                if call.in_flight:
                    self.totals.add(entry._replace(counted=False))
            self.open = False
            uses = self._final_uses = self.budget_uses()
        facts: Attributes = {names.COMPLETED: ending.outcome == "completed", names.BUDGET_EXHAUSTED: self.exhausted}
        if uses:
            most_used = max(uses, key=lambda use: (use.exhausted, use.used / use.max if use.max else 1))
            facts |= attributes.of_keys(uses) | attributes.of_budget(self._limit or most_used)
        return facts

    def _summary(self) -> Attributes:
        return {**attributes.of_totals(self.totals), names.TOTAL_BY_MODEL: attributes.by_model(self.totals.by_model)}

    def _leave(self, error: BaseException, ending: Ending) -> None:
        super()._leave(error, ending)
        exception_info.of(error).report = final = self.report()
        if isinstance(error, BudgetExhausted | UsageMissing):
            error.report = final

    def _ended(self, ending: Ending) -> None:
        self.runtime.metrics.turn(ending)
        outer = self.parent.turn if self.parent else None
        if outer is None:
            for hook in outermost_hooks:
                hook(ending)
        elif self.hands_over:
            outer.note_call(UNANSWERED, self.started, self.active)
        elif not self.side:
            # To the turn above, this one is its latest main work. An exception that it caught is its own affair.
            if ending.outcome in ("incomplete", "suspended", "cancelled") or outer.last is SUSPENDED:
                outer.note_call(ending, self.started, self.active)
            elif self.last is not None:
                outer.note_call(ending if ending.outcome == "completed" else self.last, self.started, self.active)
