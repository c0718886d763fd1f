"""A prebuilt agent runs the tools of one reply before it calls its model again, so its rounds need no inference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..._core.facts import EMBEDDINGS, Request, ToolRequest
from ..._core.outcome import COMPLETED, SUSPENDED, Ending
from ..._support.lock import LOCK
from ..context import ParentContext
from ..model_call import ModelCall
from ..turn import Turn
from .pending_round import PendingRound


class Agent(Turn):
    offered_tools = False

    def __init__(self, name: str, site: ParentContext, keys: Mapping[str, Any]) -> None:
        super().__init__(name, site, "agent", keys=keys)
        self._asks: list[PendingRound] = []  # more than one if middleware has asked several models
        self.closers[self] = self._give_up

    def begin_call(self, request: Request, caller: ParentContext, site: ParentContext) -> ModelCall:
        """`site` is where the round of its reply will stand."""
        if request.operation == EMBEDDINGS or (self.offered_tools and not self._is_own(request)):
            return ModelCall(request, caller._replace(side=True))
        self.offered_tools |= request.offers_tools
        for ask in self._take_asks():  # The agent is done with its tools, whatever the prompt says of them.
            if not ask.all_seen:
                ask.answer(request.answers_in(request.prompt.messages))
            ask.close(None, now=False)
        call = ModelCall(request, caller)
        call.on_end = partial(self._after_call, site)
        return call

    def ask_for(
        self, name: str, call_id: str | None, site: ParentContext, siblings: Callable[[], Sequence[ToolRequest]] | None
    ) -> PendingRound:
        with LOCK:
            for ask in reversed(self._asks):
                if ask.wants(name, call_id) is not None:
                    return ask
            self._asks.append(PendingRound.unseen(self, site, ToolRequest(call_id, name), siblings))
            return self._asks[-1]

    def take_over(self, site: ParentContext, requests: Sequence[ToolRequest]) -> None:
        """The tool calls of a reply that came in a turn below, as when middleware puts one around the model."""
        self._give_up(COMPLETED)
        with LOCK:
            self._asks.append(PendingRound(self, site, requests))

    def _is_own(self, request: Request) -> bool:
        """Middleware, such as a summariser, makes calls of its own between an agent's."""
        if request.offers_tools:
            return True
        answers = request.answers_in(request.prompt.messages)
        return any(call_id in answers for ask in self._asks for call_id in ask.ids)

    def _after_call(self, site: ParentContext, call: ModelCall) -> None:
        self.note_reply(call)
        if call.reply.tool_requests and self.open:
            with LOCK:
                self._asks.append(PendingRound(self, site, call.reply.tool_requests, forced=call.request.forces_tool))

    def _give_up(self, ending: Ending) -> None:
        for ask in self._take_asks():
            ask.close(SUSPENDED if ending is SUSPENDED else None, now=False)

    def _take_asks(self) -> list[PendingRound]:
        with LOCK:
            asks, self._asks = self._asks, []
            return asks
