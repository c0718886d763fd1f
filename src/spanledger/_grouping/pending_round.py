"""The tools that one reply asked for."""

import time
from collections.abc import Callable, Sequence

from .._core import last_tools
from .._core.facts import Answers, ToolRequest
from .._core.outcome import COMPLETED, TOOL_ERROR, Ending
from .._operations.operation import Operation, Position
from .._operations.tool_call import ToolCall, ToolRound
from .._operations.turn import Turn
from .._otel import names
from .._otel.attributes import Attributes
from .._support.lock import RLock

Siblings = Callable[[], Sequence[ToolRequest]] | None
"""A function that returns all the tool calls of a reply that we did not see, as when a run resumes after a pause."""


class PendingRound:
    """One reply's tool calls, until they are answered. The round gets a span only when something shows that it ran.

    A tool call is *seen* once it has a span: because one of our wrappers ran it, or because we inferred it from its
    answer in a later prompt.
    """

    def __init__(
        self,
        turn: Turn,
        position: Position,
        requests: Sequence[ToolRequest],
        forced: bool = False,
        *,
        finishes: bool = False,
    ) -> None:
        """Hold a reply's tool calls.

        Args:
            turn: The turn whose model asked.
            position: Where the reply was received.
            requests: The tool calls.
            forced: Whether the model had to call a tool, as for structured output.
            finishes: Whether one of the calls is for a finishing tool, which the loop may end on.
        """
        self.turn = turn
        self.requests = requests
        self.forced = forced
        self.finishes = finishes
        self.ids = [request.id for request in requests]
        self._position = position
        self._asked_at = time.time_ns()
        self._lock = RLock()  # It is not the process's lock, because spans are started and ended under it.
        self._seen: set[int] = set()  # indexes into `requests`
        self._is_counted = False

        # A graph can run one reply's tools in several nodes. Each gets a span for the round, which counts once.
        self._rounds: dict[Operation | None, ToolRound] = {}  # by parent

    @classmethod
    def of_unseen_reply(
        cls, turn: Turn, position: Position, request: ToolRequest, siblings: Siblings
    ) -> "PendingRound":
        """Return a round for a tool whose reply we did not see. It holds only `request`, unless `siblings` has more."""
        requests = siblings() if siblings else None
        return cls(turn, turn.inside(position.context), requests or [request])

    @property
    def known_as(self) -> list[str | None]:
        """Every id and alias by which an answer may name one of the calls."""
        known = []
        for request in self.requests:
            known.append(request.id)
            known.append(request.alias)
        return known

    @property
    def untouched(self) -> bool:
        """Whether none of the calls has been seen."""
        return not self._seen

    @property
    def all_seen(self) -> bool:
        return len(self._seen) == len(self.requests)

    @property
    def is_structured_output(self) -> bool:
        """Whether the model was forced to call a tool that nobody has run, so that the call itself is the answer."""
        return self.forced and not self._seen

    @property
    def busy(self) -> bool:
        """Whether any work in the round is still running."""
        return any(tool_round.running for tool_round in list(self._rounds.values()))

    @property
    def position(self) -> Position:
        """The position at which the reply was received, or one directly in the turn if that parent has ended."""
        parent = self._position.parent
        if parent and parent.open:
            return self._position
        return self.turn.inside()

    def is_answered_in(self, answers: Answers) -> bool:
        """Return whether `answers` has the answer to any of the calls."""
        return any(call_id in answers for call_id in self.known_as)

    def round(self, position: Position | None = None, *, observed: bool = False, counts: bool = True) -> ToolRound:
        """Return the round's operation under the parent at `position`, and begin it if this is its first use.

        Args:
            position: Where the round stands. The default is where the reply was received.
            observed: Whether one of our wrappers is about to run a tool, so that a budget can still refuse it.
            counts: Whether a tool runs, so that the round is counted.
        """
        position = position or self.position
        parent = position.parent
        with self._lock:
            tool_round = self._rounds.get(parent)
            if tool_round is None:
                began_at = max(self._asked_at, parent.started if parent else 0)
                inferred = self.turn.policy.app_runs_tools or not observed
                tool_round = ToolRound(position, len(self.requests), began_at, inferred=inferred)
                self._rounds[parent] = tool_round

            if counts and not self._is_counted:
                self._is_counted = True
                tool_round.first_tool_runs(enforce=observed)
            return tool_round

    def index_of(self, name: str, call_id: str | None) -> int | None:
        """Return the index of the request that a tool is for, or None.

        That is the request with this id or alias. With no id, it is the first of this name that has not been seen.
        """
        if not call_id:
            for index, request in enumerate(self.requests):
                if request.name == name and index not in self._seen:
                    return index
            return None

        if call_id not in self.ids:
            for index, request in enumerate(self.requests):
                if request.alias == call_id:
                    return index
            return None

        if self.ids.count(call_id) == 1:
            return self.ids.index(call_id)

        # Some servers give every call of a reply the same id. Prefer a request of this name, and then an unseen one.
        candidates = [index for index, request_id in enumerate(self.ids) if request_id == call_id]
        return min(candidates, key=lambda index: (self.requests[index].name != name, index in self._seen))

    def begin_tool(
        self,
        name: str,
        call_id: str | None,
        position: Position,
        keys: Attributes | None,
        *,
        runs: bool,
        is_apps_name: bool,
    ) -> ToolCall:
        """Begin a tool call that one of our wrappers sees run, or sees turned down."""
        round_position = None
        if self.turn.policy.has_steps and position.parent:
            round_position = position

        number = None  # A second run of a request, or a tool that nobody asked for, is numbered after the others.
        with self._lock:
            index = self.index_of(name, call_id)
            if index is not None:
                if index not in self._seen:
                    number = index + 1
                self._seen.add(index)
                call_id = self.requests[index].id
            tool_round = self.round(round_position, observed=True, counts=runs)

        in_round = tool_round.inside(position.context)
        tool = ToolCall(name, call_id, in_round, number=number, keys=keys, is_apps_name=is_apps_name)
        if number and runs:
            tool.asked_with(self.requests[number - 1].arguments)
        return tool

    def answer(self, answers: Answers, position: Position | None = None) -> None:
        """Infer a span for each request that `answers` has, and that none of our wrappers ran.

        Where we see every tool, only an error gets a span. Any other such answer is the agent's own, to the tool call
        that holds its structured output.
        """
        with self._lock:
            for index, request in enumerate(self.requests):
                call_id = request.id if request.id in answers else request.alias
                if not call_id or call_id not in answers:
                    continue

                is_error = answers[call_id]
                if is_error:
                    self._infer(index, TOOL_ERROR, position, ended_at=time.time_ns())
                elif not self.turn.policy.sees_every_tool:
                    self._infer(index, COMPLETED, position, ended_at=time.time_ns())

    def take_as_the_answer(self) -> None:
        """Record that the loop has ended on its finishing tool. Like structured output, that call gets no span."""
        final_tools = self.turn.runtime.settings.final_tools
        with self._lock:
            for index, request in enumerate(self.requests):
                if last_tools.is_finishing(request.name, final_tools):
                    self._seen.add(index)

    def close(self, unrun: Ending | None = None, *, now: bool = False) -> None:
        """End the round.

        Args:
            unrun: The ending to show for each request that was never seen. With None, those get no span.
            now: Whether those spans end now, and not at the round's last activity.
        """
        with self._lock:
            # A workflow's structured output is not what a later pause is waiting for.
            if unrun and not (self.is_structured_output and self.turn.policy.is_workflow):
                for index in range(len(self.requests)):
                    self._infer(index, unrun, None, ended_at=time.time_ns() if now else None)
            rounds = list(self._rounds.values())

        for tool_round in rounds:
            tool_round.close()

    def _infer(self, index: int, ending: Ending, position: Position | None, *, ended_at: int | None) -> None:
        """Record a span for a request that we did not see run, unless it has one."""
        if index in self._seen:
            return
        self._seen.add(index)

        request = self.requests[index]
        ran = ending.outcome != "suspended" and not self.turn.policy.sees_every_tool
        tool_round = self.round(position, counts=ran)
        tool = ToolCall(
            request.name, request.id, tool_round.inside(), number=index + 1, at=tool_round.started, inferred=True
        )
        tool.capture(names.TOOL_ARGUMENTS, request.arguments)
        if ran:
            tool.asked_with(request.arguments)
            tool.count_unseen()
        tool.end(ending=ending, at=ended_at or tool_round.last_active)
