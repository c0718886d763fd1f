"""The handle of an agent framework's run."""

from typing import Any, Self

from .._core.outcome import SUSPENDED, Ending
from .._grouping.app_runs import AppRun, place_app_run
from .._grouping.framework_turns import Member, Run
from .._grouping.place import place_run
from .._operations.jobs import withdraw_exactness
from .._operations.operation import Operation
from .._operations.turn import turn_of, turns_around
from .._operations.visits import work_position
from .handle import Handle, current_operation

MAX_NAME_LENGTH = 64


class RunHandle(Handle[Run | Member | AppRun]):
    """One run of an agent or a team. A subclass reads how the run ended from what the framework gives back."""

    reads_items = True
    app_runs_tools = False  # whether no wrapper sees the run's tools, so that they are inferred as in any loop
    ending: Ending | None = None  # how the framework has said that the run ended, where it does not raise

    def __init__(
        self, runner: Any, name: object, *, team: bool = False, member: bool = False, conversation: object = None
    ) -> None:
        """Begin a run.

        Args:
            runner: The framework's agent or team.
            name: Its name. If that is no text, the name of the runner's class is used.
            team: Whether the runner is a team, so that the agents which it runs are steps of its turn.
            member: Whether the runner is a step of the run that it is directly in, even if that is no team's.
            conversation: The framework's id for the conversation, if it has one.
        """
        self.runner = runner
        title = _title(name) or type(runner).__name__
        run: Run | Member | AppRun
        if self.app_runs_tools:
            run = place_app_run(title, work_position())
        else:
            run = place_run(title, work_position(), team=team, member=member, conversation=conversation)
        super().__init__(run)
        run.handle = self

    @classmethod
    def current(cls) -> Self | None:
        """Return the handle of the run or the member that the caller is directly in, if it is of this class."""
        operation = current_operation()
        # A framework's adapter must not take the run of an agent from the settings for one of its own.
        kinds = AppRun if cls.app_runs_tools else Run | Member
        if isinstance(operation, Run | Member | AppRun) and isinstance(operation, kinds):
            return operation.handle if isinstance(operation.handle, cls) else None
        return None

    @staticmethod
    def is_running(runner: object) -> bool:
        """Return whether the caller is directly in a run of `runner`, as when one of its entry points calls another."""
        handle = RunHandle.current()
        return handle is not None and handle.runner is runner

    @staticmethod
    def is_inside() -> bool:
        """Return whether the caller is in a run, at any depth."""
        operation = current_operation()
        if not isinstance(operation, Operation):
            return False
        return any(isinstance(turn, Run) for turn in turns_around(operation))

    @property
    def is_member(self) -> bool:
        return isinstance(self._operation, Member)

    @property
    def has_called_a_model(self) -> bool:
        """Whether this is the run of an agent that the settings name, and a model call has begun in it."""
        return isinstance(self._operation, AppRun) and self._operation.has_called_a_model

    @property
    def is_refused(self) -> bool:
        """Whether a budget has stopped the run's turn, so that its next model call will be refused."""
        turn = turn_of(self._operation)
        stop = turn.stop if turn else None
        return stop is not None and stop.reason == "budget_exhausted"

    def join_conversation(self, conversation: object) -> None:
        """Set a conversation id that the framework makes only as the run begins."""
        run = self._operation
        if isinstance(run, Run):
            conversation_id = Run.own_conversation(run.parent, conversation)
            if conversation_id:
                run.join_conversation(conversation_id)

    def hit_limit(self, used: float | None = None, most: float | None = None, dimension: str = "iterations") -> None:
        """Record an iteration limit. A member's limit is its team's too, as the team goes on with a best guess."""
        turn = turn_of(self._operation)
        if turn:
            turn.hit_limit(used, most, dimension)

    def handed_elsewhere(self) -> None:
        """Record that another program makes model calls for the run, so that the totals around it are not exact."""
        withdraw_exactness(self._operation)

    def suspend(self) -> None:
        """Mark the run as waiting for something outside it, however it goes on from here."""
        self.mark(SUSPENDED)

    def mark(self, ending: Ending) -> None:
        """Give the run's turn this ending whatever its model says next, unless something has stopped it already."""
        turn = turn_of(self._operation)
        if turn:
            turn.mark(ending)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        super().end(error, ending or self.ending)
        self.runner = None  # A context can keep the operation, and so this handle, alive for long.


def _title(name: object) -> str:
    """Return a framework's name for a runner as one short line, or "" if it is no text."""
    if not isinstance(name, str):
        return ""
    return " ".join(name.split())[:MAX_NAME_LENGTH]
