"""Handles for a framework's runs and their steps."""

from collections.abc import Mapping
from typing import Any, Self

from opentelemetry.context import set_value

from .._core.facts import Answers
from .._core.outcome import UNANSWERED, Ending
from .._grouping import inferred
from .._grouping.agent import Agent
from .._grouping.caller import caller_at
from .._grouping.pending_round import Siblings
from .._operations.operation import Operation
from .._operations.position import SIDE_KEY, current_position
from .._operations.turn import AGENT, CHAIN, Step, Turn, TurnPolicy, turn_of
from .handle import Handle, current_operation


class TurnHandle(Handle[Turn]):
    """One run of an agent, a graph or a chain. A subclass can keep what its adapter knows of the run."""

    def __init__(self, name: str, policy: TurnPolicy, keys: Mapping[str, Any]) -> None:
        position = current_position()
        if policy is CHAIN:  # It may be a hand-written loop's side work.
            position = inferred.beside(position, caller_at(position)) or position
        super().__init__(Agent(name, position, keys) if policy is AGENT else Turn(name, position, policy, keys=keys))
        self._operation.handle = self

    @classmethod
    def current(cls) -> Self | None:
        """The run that the caller is directly in, if its handle is of this class."""
        turn = current_operation()
        handle = turn.handle or TurnHandle._of(turn) if isinstance(turn, Turn) else None
        return handle if isinstance(handle, cls) else None

    @staticmethod
    def is_outermost() -> bool:
        """Whether a turn that began here would be in no operation of ours."""
        return not current_operation() and current_position().parent is None

    @property
    def rounds(self) -> int:
        return self._operation.rounds

    @property
    def awaits_answers(self) -> bool:
        """Whether its model's last reply asked for tools, and none has run."""
        return self._operation.last is UNANSWERED

    def next_number(self) -> int:
        """For a step that is about to begin."""
        return self._operation.next_number()

    def own_call_follows(self) -> None:
        """The next model call is the agent's own, even if middleware takes its tools away."""
        if isinstance(self._operation, Agent):
            self._operation.offered_tools = False

    def answered(self) -> None:
        """The framework has taken the last reply's tool call for its answer."""
        self._operation.note_answer()

    def tool_skipped(self, name: str, call_id: str | None, siblings: Siblings, ending: Ending) -> None:
        """A call that the model asked for will reach no tool."""
        inferred.begin_tool(name, call_id, current_position(), None, siblings, runs=False).end(ending=ending)

    def interrupted(self, error: BaseException) -> None:
        """An exception is on its way up, and may be the framework's way to pause the run."""
        self._operation.note_pause(error)

    def hit_limit(self, used: float | None, most: float | None, dimension: str = "iterations") -> None:
        self._operation.hit_limit(used, most, dimension)


class StepHandle(Handle[Operation]):
    """One node of a graph. Without a name it gets no span. With `side`, the model calls in it are side calls."""

    def __init__(self, name: str | None, number: int | None = None, *, side: bool = False) -> None:
        position = current_position()
        if name is not None:
            super().__init__(Step(f"step {name}", position, {}, number=number))
        elif position.parent:
            self._operation = position.parent
            self.context = set_value(SIDE_KEY, position.parent) if side else None

    @staticmethod
    def is_in_a_turn() -> bool:
        return isinstance(operation := current_operation(), Operation) and operation.turn is not None

    @property
    def may_answer(self) -> bool:
        """Whether any loop waits for answers."""
        return bool(inferred.open_loops)

    def answered(self, answers: Answers) -> None:
        inferred.answer(answers, self._operation.inside())

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None and (turn := turn_of(self._operation)):
            turn.note_pause(error)  # At once, as the app may stop reading before the graph hears of it.
        super().end(error, ending)
