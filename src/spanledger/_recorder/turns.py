"""The handles of LangChain's agents, graphs and chains, and of the steps in them."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from opentelemetry.context import set_value

from .._budgets.store import USING_STORE
from .._core.facts import Answers
from .._core.outcome import SUSPENDED, UNANSWERED, Ending
from .._grouping import inferred
from .._grouping.framework_turns import Agent
from .._grouping.pending_round import Siblings
from .._grouping.place import place_tool, place_turn
from .._operations import pauses
from .._operations.operation import Operation
from .._operations.position import SIDE_KEY, current_position
from .._operations.turn import Step, Turn, TurnPolicy, turn_of
from .._operations.visits import work_position
from .._otel import names
from .handle import Handle, current_operation


class TurnHandle(Handle[Turn]):
    """One run of an agent, a graph or a chain. A subclass can keep what its adapter knows of the run."""

    def __init__(self, name: str, policy: TurnPolicy, keys: Mapping[str, Any]) -> None:
        turn = place_turn(name, policy, work_position(), keys)
        super().__init__(turn)
        turn.handle = self

    @classmethod
    def current(cls) -> Self | None:
        """Return the handle of the turn that the caller is directly in, if it is of this class."""
        turn = current_operation()
        if not isinstance(turn, Turn):
            return None
        handle = turn.handle or TurnHandle._of(turn)  # No wrapper began a turn that is the app's own.
        return handle if isinstance(handle, cls) else None

    @staticmethod
    def is_outermost() -> bool:
        """Return whether a turn that began here would be in no operation of ours."""
        return not current_operation() and current_position().parent is None

    @property
    def rounds(self) -> int:
        """The number of tool rounds that the turn has had."""
        return self._operation.rounds

    @property
    def awaits_answers(self) -> bool:
        """Whether the model's last reply asked for tools, and none has run."""
        return self._operation.last_call is UNANSWERED

    def next_number(self) -> int:
        """Return the number for a step that is about to begin."""
        return self._operation.next_number()

    def own_call_follows(self) -> None:
        """Take the next model call as the agent's own, even if middleware takes its tools away."""
        if isinstance(self._operation, Agent):
            self._operation.round_tracker.own_call_follows()

    def answered(self) -> None:
        """Record that the framework has taken the last reply's tool call for its answer."""
        self._operation.note_answer()

    def tool_skipped(self, name: str, call_id: str | None, siblings: Siblings, ending: Ending) -> None:
        """Record a span for a call that the model asked for, and that will reach no tool."""
        tool = place_tool(name, call_id, current_position(), siblings=siblings, runs=False)
        tool.end(ending=ending)

    def interrupted(self, error: BaseException) -> None:
        """Record an exception that is on its way up, and may be the framework's way to pause the run."""
        self._operation.note_pause(error)

    @property
    def is_paused(self) -> bool:
        """Whether the run has paused, and nothing else has stopped it."""
        return self._operation.open and self._operation.stop is SUSPENDED

    def end_at_pause(self, pause_id: str, error: BaseException | None, ending: Ending | None) -> None:
        """End a run that `is_paused`, so that a later run which is `resumed` with the same id goes on from it."""
        self._operation.writer.set({names.PAUSED_AT: pause_id})
        self._operation.end(error, ending)
        with USING_STORE:
            pauses.save_budgets(self._operation, pause_id)

    def resumed(self, pause_ids: Sequence[str]) -> None:
        """Record, before any work in the run, that it goes on from one of these pauses. The likeliest comes first."""
        self._operation.writer.set({names.RESUMED_FROM: tuple(pause_ids)})
        with USING_STORE:
            pauses.restore_budgets(self._operation, pause_ids)

    def hit_limit(self, used: float | None, most: float | None, dimension: str = "iterations") -> None:
        """Record that the run has reached the framework's iteration limit."""
        self._operation.hit_limit(used, most, dimension)


class StepHandle(Handle[Operation]):
    """One node of a graph."""

    def __init__(self, name: str | None, number: int | None = None, *, side: bool = False) -> None:
        """Begin a step, or no span if `name` is None. `side` makes the calls in such a nameless node side calls."""
        position = current_position()
        if name is not None:
            super().__init__(Step(f"step {name}", position, {}, number=number))
        elif position.parent:
            self._operation = position.parent
            if side:
                self.context = set_value(SIDE_KEY, position.parent)

    @staticmethod
    def is_in_a_turn() -> bool:
        operation = current_operation()
        return isinstance(operation, Operation) and operation.turn is not None

    @property
    def may_answer(self) -> bool:
        """Whether any loop is waiting for answers to its tool calls."""
        return bool(inferred.open_loops)

    def answered(self, answers: Answers) -> None:
        """Record the answers to tool calls that the node has returned."""
        inferred.answer(answers, self._operation.inside())

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None:
            turn = turn_of(self._operation)
            if turn:
                turn.note_pause(error)  # The app may stop reading before the graph itself sees the exception.
        super().end(error, ending)
