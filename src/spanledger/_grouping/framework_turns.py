"""The turns and steps of agent frameworks, each with the tracker for its rounds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._core import classify
from .._core.outcome import COMPLETED, UNANSWERED, Ending
from .._operations.operation import Operation, Position
from .._operations.turn import AGENT, Step, Turn, TurnPolicy
from .._otel import names
from .rounds import OverlappingRounds, SequentialRounds


class Agent(Turn):
    """One run of a prebuilt agent of LangChain's."""

    round_tracker: SequentialRounds

    def __init__(self, name: str, position: Position, keys: Mapping[str, Any]) -> None:
        super().__init__(name, position, AGENT, keys=keys)
        self.round_tracker = SequentialRounds(self)


class Run(Turn):
    """One run of an agent or a team, in a framework that says itself how the run ended."""

    def __init__(self, name: str, position: Position, policy: TurnPolicy, conversation: str | None) -> None:
        keys = {names.CONVERSATION: conversation} if conversation else None
        super().__init__(name, position, policy, keys=keys)
        self.round_tracker = OverlappingRounds(self)

    @staticmethod
    def own_conversation(parent: Operation | None, given: object) -> str | None:
        """Return the framework's conversation id as text, or None if the run is in a conversation already.

        The id of the work around the run is kept, because frameworks make up an id for each run that was given none.
        """
        if given is None or (parent is not None and parent.conversation is not None):
            return None
        return str(given)

    def note_call(self, ending: Ending, started: int, ended: int) -> None:
        if ending is UNANSWERED:  # A run can end on a tool call, which is then its answer.
            ending = COMPLETED
        super().note_call(ending, started, ended)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        """Prefer a cause that we know to the status or the plain exception that the framework has made of it."""
        last_call = self.last_call or COMPLETED
        if error is None:
            if ending and ending.outcome != "cancelled":
                names_no_cause = ending.outcome == "failed" or ending.reason == "stopped_early"
                if names_no_cause and last_call.outcome in ("failed", "incomplete"):
                    ending = last_call
                ending = self.stop or ending
        elif last_call.reason == "budget_exhausted" and classify.of_error(error, "app").outcome == "failed":
            ending = replace(last_call, error_type=classify.error_type(error))
            error = None
        return super()._decide(error, ending)


class Member(Step):
    """One agent's part in a team's run. Members can work at the same time, so each has its own rounds."""

    handle: object = None  # the `Handle` of the framework's wrapper that began the step

    def __init__(self, name: str, position: Position) -> None:
        super().__init__(f"step {name}", position, {names.AGENT_NAME: name})
        self.round_tracker = OverlappingRounds(self)
