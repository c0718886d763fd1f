"""Tracks the tool rounds of a framework's run, from the reply that asks for tools until they are run or answered."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

from .._core.facts import TEXT_OPERATIONS, Request, ToolRequest
from .._core.outcome import COMPLETED, SUSPENDED, Ending
from .._operations.model_call import ModelCall
from .._operations.operation import Operation, Position
from .._operations.turn import turn_of
from .._support import LOCK
from .pending_round import PendingRound, Siblings

MAX_PENDING = 16

AfterEnd = Callable[[ModelCall], None]
"""A function that is given a turn's main call when that has ended, to track the tools that its reply asks for."""


class RoundTracker:
    """The pending rounds of one agent, in a framework that tells us where the agent's run begins and ends.

    The two subclasses differ in how they know that a round is over.
    """

    covers_steps: ClassVar[bool]  # whether work in a step below the owner is tracked here too

    def __init__(self, owner: Operation) -> None:
        turn = turn_of(owner)
        assert turn is not None
        self._owner = owner
        self._turn = turn
        self._pending: list[PendingRound] = []  # oldest first
        owner.on_end_callbacks[self] = self._close_all

    def place_call(self, request: Request, position: Position, outer: Position) -> tuple[Position, AfterEnd | None]:
        """Close the rounds that a new model call shows to be over. Returns the call's position and its `after_end`.

        `outer` is where the round of the call's reply would stand.
        """
        if request.operation not in TEXT_OPERATIONS or self._is_side_call(request):
            return position._replace(side=True), None
        self._before_call(request)
        return position, partial(self._after_call, outer)

    def round_for(self, name: str, call_id: str | None, position: Position, siblings: Siblings) -> PendingRound:
        """Return the round that a tool belongs to, which is a new one if we saw no reply that asked for the tool."""
        raise NotImplementedError

    def take_over(self, position: Position, requests: Sequence[ToolRequest]) -> None:
        """Expect the tools of a reply that came in a nested turn, as when middleware puts one around the model."""
        self._expect(position, requests, forced=False)

    def _is_side_call(self, request: Request) -> bool:
        """Return whether a request for text is made by something other than the agent, such as middleware."""
        return False

    def _before_call(self, request: Request) -> None:
        """Take the answers in the agent's next request, and close the rounds that are over."""
        raise NotImplementedError

    def _after_call(self, position: Position, call: ModelCall) -> None:
        call.tell_turn(self._turn)
        if call.reply.tool_requests and self._owner.open:
            self._expect(position, call.reply.tool_requests, forced=call.request.forces_tool)

    def _expect(self, position: Position, requests: Sequence[ToolRequest], *, forced: bool) -> None:
        with LOCK:
            self._pending.append(PendingRound(self._turn, position, requests, forced))

    def _close_all(self, ending: Ending) -> None:
        """Close the rounds that are left when the owner ends with `ending`."""
        raise NotImplementedError


class SequentialRounds(RoundTracker):
    """The rounds of a prebuilt agent, which is done with one reply's tools before it calls its model again.

    More than one round is pending only where middleware has asked several models.
    """

    covers_steps = True
    _has_offered_tools = False

    def own_call_follows(self) -> None:
        """Take the next model call as the agent's own, even if it offers no tools."""
        self._has_offered_tools = False

    def round_for(self, name: str, call_id: str | None, position: Position, siblings: Siblings) -> PendingRound:
        with LOCK:
            for pending in reversed(self._pending):
                if pending.index_of(name, call_id) is not None:
                    return pending

            pending = PendingRound.of_unseen_reply(self._turn, position, ToolRequest(call_id, name, None), siblings)
            self._pending.append(pending)
            return pending

    def take_over(self, position: Position, requests: Sequence[ToolRequest]) -> None:
        self._close_all(COMPLETED)
        super().take_over(position, requests)

    def _is_side_call(self, request: Request) -> bool:
        """Return whether middleware, such as a summariser, makes this call between the agent's own.

        Once the agent has offered tools, each of its own calls either offers them again or answers a pending round.
        """
        if request.offers_tools or not self._has_offered_tools:
            return False

        answers = request.answers_in(request.prompt.messages)
        return all(answers.keys().isdisjoint(pending.known_as) for pending in self._pending)

    def _before_call(self, request: Request) -> None:
        self._has_offered_tools |= request.offers_tools
        for pending in self._take_all():  # The agent is done with its tools, whatever the prompt says of them.
            if not pending.all_seen:
                pending.answer(request.answers_in(request.prompt.messages))
            pending.close()

    def _close_all(self, ending: Ending) -> None:
        unrun = SUSPENDED if ending is SUSPENDED else None
        for pending in self._take_all():
            pending.close(unrun)

    def _take_all(self) -> list[PendingRound]:
        with LOCK:
            taken = self._pending
            self._pending = []
            return taken


class OverlappingRounds(RoundTracker):
    """The rounds of an agent that may call its model while tools are pending. A round is over when its tools are."""

    covers_steps = False

    def round_for(self, name: str, call_id: str | None, position: Position, siblings: Siblings) -> PendingRound:
        with LOCK:
            for pending in reversed(self._pending):
                if not pending.requests or pending.index_of(name, call_id) is not None:
                    return pending

            # Tools that a reply asked for in text or in code share a round with no requests, up to the next model call.
            pending = PendingRound(self._turn, self._owner.inside(position.context), ())
            self._pending.append(pending)
            return pending

    def _before_call(self, request: Request) -> None:
        if not self._pending:
            return

        answers = request.answers_in(request.prompt.messages)
        for pending in list(self._pending):
            pending.answer(answers)  # This covers the tools that we do not wrap, such as a handoff.
            if pending.all_seen and not pending.busy:
                self._close(pending)

    def _expect(self, position: Position, requests: Sequence[ToolRequest], *, forced: bool) -> None:
        with LOCK:
            super()._expect(position, requests, forced=forced)
            stale = self._pending[:-MAX_PENDING]
        for pending in stale:
            self._close(pending)

    def _close_all(self, ending: Ending) -> None:
        # A tool call that is left over was the run's answer and gets no span, unless the run has paused for it.
        # A pause can only be for the latest round.
        unrun = SUSPENDED if ending is SUSPENDED else None
        for pending in self._pending[::-1]:
            self._close(pending, unrun)
            unrun = None

    def _close(self, pending: PendingRound, unrun: Ending | None = None) -> None:
        with LOCK:
            self._pending = [other for other in self._pending if other is not pending]
        pending.close(unrun)


def tracker_for(parent: Operation | None) -> RoundTracker | None:
    """Return the tracker for work that begins directly in `parent`, or None if its rounds must be inferred."""
    if parent is None:
        return None

    tracker: RoundTracker | None = parent.round_tracker
    if tracker is not None:
        return tracker
    if parent.turn is None or parent.children_are_side_calls:
        return None

    turns_tracker: RoundTracker | None = parent.turn.round_tracker
    if turns_tracker is not None and turns_tracker.covers_steps:
        return turns_tracker
    return None
