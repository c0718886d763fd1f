"""The runs of agent frameworks, which say themselves where a run begins and how it ends."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .._core import classify
from .._core.facts import CONVERSATION, TEXT_OPERATIONS, Request, ToolRequest
from .._core.outcome import COMPLETED, SUSPENDED, UNANSWERED, Ending
from .._operations.model_call import ModelCall
from .._operations.operation import Operation, Position
from .._operations.turn import Step, Turn, TurnPolicy, turn_of
from .._otel import names
from .._support import LOCK
from .pending_round import PendingRound

MAX_PENDING = 16


class Rounds:
    """The tool calls that one agent's replies have asked for, until they are run or answered."""

    def __init__(self, owner: Operation) -> None:
        turn = turn_of(owner)
        assert turn is not None
        self._owner, self._turn = owner, turn
        self._pending: list[PendingRound] = []
        owner.on_end_callbacks[self] = self._give_up

    def begin_call(self, request: Request, position: Position, of_round: Position) -> ModelCall:
        if request.operation not in TEXT_OPERATIONS:
            return ModelCall(request, position._replace(side=True))
        answers = request.answers_in(request.prompt.messages) if self._pending else {}
        for pending in list(self._pending):
            pending.answer(answers)  # for tools that we do not wrap, such as a handoff
            if pending.all_seen and not pending.busy:
                self._close(pending)
        call = ModelCall(request, position)
        call.after_end = partial(self._after_call, of_round)
        return call

    def round_for(self, name: str, call_id: str | None, position: Position) -> PendingRound:
        """Tools that a reply asked for in text or in code share one round, up to the next model call."""
        with LOCK:
            for pending in reversed(self._pending):
                if not pending.requests or pending.index_of(name, call_id) is not None:
                    return pending
            self._pending.append(PendingRound(self._turn, self._owner.inside(position.context), ()))
            return self._pending[-1]

    def expect(self, position: Position, requests: Sequence[ToolRequest], forced: bool = False) -> None:
        with LOCK:
            self._pending.append(PendingRound(self._turn, position, requests, forced))
            stale = self._pending[:-MAX_PENDING]
        for pending in stale:
            self._close(pending)

    def _after_call(self, position: Position, call: ModelCall) -> None:
        call.tell_turn(self._turn)
        if call.reply.tool_requests and self._owner.open:
            self.expect(position, call.reply.tool_requests, call.request.forces_tool)

    def _give_up(self, ending: Ending) -> None:
        """A call that is left over was the run's answer, unless the run has paused for it."""
        for age, pending in enumerate(self._pending[::-1]):
            self._close(pending, SUSPENDED if ending is SUSPENDED and not age else None)

    def _close(self, pending: PendingRound, rest: Ending | None = None) -> None:
        with LOCK:
            self._pending = [other for other in self._pending if other is not pending]
        pending.close(rest, now=False)


class Run(Turn):
    """One run of an agent or a team."""

    def __init__(self, name: str, position: Position, policy: TurnPolicy, conversation: str | None) -> None:
        super().__init__(name, position, policy, keys={CONVERSATION: conversation} if conversation else None)
        self.open_rounds = Rounds(self)

    def note_call(self, ending: Ending, started: int, ended: int) -> None:
        """A run can end on a tool call, which is then its answer."""
        super().note_call(COMPLETED if ending is UNANSWERED else ending, started, ended)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        """Frameworks flatten what stopped them into a status or a plain exception, where we know the cause."""
        last = self.last or COMPLETED
        if error is None and ending and ending.outcome != "cancelled":
            explains = ending.outcome == "failed" and last.outcome in ("failed", "incomplete")
            ending = self.stop or (last if explains else ending)
        elif error and last.reason == "budget_exhausted" and classify.of_error(error, "app").outcome == "failed":
            ending, error = replace(last, error_type=classify.error_type(error)), None
        return super()._decide(error, ending)


class Member(Step):
    """One agent's part in a team's run. Members can work at the same time, so each has its own rounds."""

    handle: object = None

    def __init__(self, name: str, position: Position) -> None:
        super().__init__(f"step {name}", position, {names.AGENT_NAME: name})
        self.open_rounds = Rounds(self)
