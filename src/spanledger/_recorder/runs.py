"""The handle of an agent framework's run."""

from typing import Any, Self

from .._core.outcome import SUSPENDED, Ending
from .._grouping import inferred
from .._grouping.caller import caller_at
from .._grouping.nesting import call_stack
from .._grouping.run import Member, Run
from .._operations.operation import Operation
from .._operations.position import current_position
from .._operations.turn import RUN, TEAM, turn_of, turns_around
from .handle import Handle, current_operation

MAX_NAME = 64


class RunHandle(Handle[Run | Member]):
    """One run of `runner`, an agent or a `team`. A subclass reads how it ended from what the framework gives back.

    It is a turn, unless it is a team that runs it or it is a `member` of the run that it is in. Then it is a step.
    """

    reads_items = True
    ending: Ending | None = None  # what the framework has said, where it does not raise

    def __init__(
        self, runner: Any, name: object, *, team: bool = False, member: bool = False, conversation: object = None
    ) -> None:
        self.runner, position = runner, current_position()
        title = " ".join(name.split())[:MAX_NAME] if isinstance(name, str) else ""
        title, parent = title or type(runner).__name__, position.parent
        outer = turn_of(parent) if isinstance(parent, Run | Member) else None
        if outer and outer.open and (member or outer.policy is TEAM):
            super().__init__(Member(title, position))
        else:
            if outer:  # A guardrail, a hook or a validator runs it.
                position = position._replace(side=True)
            elif inferred.open_loops:
                position = inferred.in_a_tool(position, caller_at(position), call_stack()) or position
            super().__init__(Run(title, position, TEAM if team else RUN, _conversation(parent, conversation)))
        self._operation.handle = self

    @classmethod
    def current(cls) -> Self | None:
        """The run or the member that the caller is directly in, if its handle is of this class."""
        operation = current_operation()
        handle = operation.handle if isinstance(operation, Run | Member) else None
        return handle if isinstance(handle, cls) else None

    @staticmethod
    def is_running(runner: object) -> bool:
        """Whether the caller is directly in a run of `runner`, as when one of its entry points calls another."""
        return (run := RunHandle.current()) is not None and run.runner is runner

    @staticmethod
    def is_inside() -> bool:
        """Whether the caller is in a run, at any depth."""
        inside = current_operation()
        return isinstance(inside, Operation) and any(isinstance(turn, Run) for turn in turns_around(inside))

    @property
    def is_member(self) -> bool:
        return isinstance(self._operation, Member)

    @property
    def is_refused(self) -> bool:
        """Whether a budget has stopped its turn, so that its next model call will be refused."""
        turn = turn_of(self._operation)
        return turn is not None and turn.stop is not None and turn.stop.reason == "budget_exhausted"

    def join_conversation(self, conversation: object) -> None:
        """For an id that the framework makes as the run begins."""
        run = self._operation
        if isinstance(run, Run) and (known := _conversation(run.parent, conversation)):
            run.join_conversation(known)

    def hit_limit(self, used: float | None = None, most: float | None = None, dimension: str = "iterations") -> None:
        """A member's limit is its team's too, as the team goes on with a best guess."""
        if turn := turn_of(self._operation):
            turn.hit_limit(used, most, dimension)

    def suspend(self) -> None:
        """However the run goes on from here, its work waits for something outside it."""
        if turn := turn_of(self._operation):
            turn.mark(SUSPENDED)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        super().end(error, ending or self.ending)
        self.runner = None  # A context can keep the operation for long.


def _conversation(parent: Operation | None, own: object) -> str | None:
    """The one around a run stands, as frameworks make up an id for each run that was given none."""
    return None if own is None or (parent and parent.conversation is not None) else str(own)
