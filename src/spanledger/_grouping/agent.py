"""The rounds of a prebuilt agent."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from .._core.facts import TEXT_OPERATIONS, Request, ToolRequest
from .._core.outcome import COMPLETED, SUSPENDED, Ending
from .._operations.model_call import ModelCall
from .._operations.operation import Position
from .._operations.turn import AGENT, Turn
from .._support import LOCK
from .pending_round import PendingRound, Siblings


class Agent(Turn):
    """A turn that runs one reply's tools before it calls its model again, so its rounds need no inference."""

    offered_tools = False

    def __init__(self, name: str, position: Position, keys: Mapping[str, Any]) -> None:
        super().__init__(name, position, AGENT, keys=keys)
        self._pending: list[PendingRound] = []  # more than one if middleware has asked several models
        self.on_end_callbacks[self] = self._give_up

    def begin_call(self, request: Request, position: Position, of_round: Position) -> ModelCall:
        if request.operation not in TEXT_OPERATIONS or (self.offered_tools and not self._is_own(request)):
            return ModelCall(request, position._replace(side=True))
        self.offered_tools |= request.offers_tools
        for pending in self._take_pending():  # The agent is done with its tools, whatever the prompt says of them.
            if not pending.all_seen:
                pending.answer(request.answers_in(request.prompt.messages))
            pending.close(None, now=False)
        call = ModelCall(request, position)
        call.after_end = partial(self._after_call, of_round)
        return call

    def round_for(self, name: str, call_id: str | None, position: Position, siblings: Siblings) -> PendingRound:
        with LOCK:
            for pending in reversed(self._pending):
                if pending.index_of(name, call_id) is not None:
                    return pending
            self._pending.append(PendingRound.unseen(self, position, ToolRequest(call_id, name, None), siblings))
            return self._pending[-1]

    def take_over(self, position: Position, requests: Sequence[ToolRequest]) -> None:
        """The tool calls of a reply that came in a turn below, as when middleware puts one around the model."""
        self._give_up(COMPLETED)
        with LOCK:
            self._pending.append(PendingRound(self, position, requests))

    def _is_own(self, request: Request) -> bool:
        """Middleware, such as a summariser, makes calls of its own between an agent's."""
        if request.offers_tools:
            return True
        answers = request.answers_in(request.prompt.messages)
        return any(call_id in answers for pending in self._pending for call_id in pending.known_as)

    def _after_call(self, position: Position, call: ModelCall) -> None:
        call.tell_turn(self)
        if call.reply.tool_requests and self.open:
            with LOCK:
                self._pending.append(PendingRound(self, position, call.reply.tool_requests, call.request.forces_tool))

    def _give_up(self, ending: Ending) -> None:
        for pending in self._take_pending():
            pending.close(SUSPENDED if ending is SUSPENDED else None, now=False)

    def _take_pending(self) -> list[PendingRound]:
        with LOCK:
            pending, self._pending = self._pending, []
            return pending
