"""The tools that one reply asked for."""

import time
from collections.abc import Callable, Sequence

from .._core.facts import Answers, ToolRequest
from .._core.outcome import COMPLETED, TOOL_ERROR, Ending
from .._operations.operation import Operation, Position
from .._operations.tool_call import ToolCall, ToolRound
from .._operations.turn import Turn
from .._otel import names
from .._otel.attributes import Attributes
from .._support.lock import RLock

Siblings = Callable[[], Sequence[ToolRequest]] | None
"""Gives all the tool calls of a reply that we did not see, as after a pause."""


class PendingRound:
    """A reply's tool calls, until they are answered. Their round gets a span when something shows that it ran."""

    def __init__(self, turn: Turn, position: Position, requests: Sequence[ToolRequest], forced: bool = False) -> None:
        self.turn, self.requests, self.forced = turn, requests, forced
        self._position, self._asked_at = position, time.time_ns()
        self.ids = [request.id for request in requests]
        self._lock = RLock()  # Not the process's lock, as spans are started and ended under it.
        self._seen: set[int] = set()
        self._charged = False
        # A graph can run one reply's tools in several nodes. Each gets a span for the round, which counts once.
        self._rounds: dict[Operation | None, ToolRound] = {}

    @classmethod
    def unseen(cls, turn: Turn, position: Position, request: ToolRequest, siblings: Siblings) -> "PendingRound":
        return cls(turn, turn.inside(position.context), (siblings() if siblings else None) or [request])

    @property
    def known_as(self) -> list[str | None]:
        """All that an answer may name its call by."""
        return [id_ for request in self.requests for id_ in (request.id, request.alias)]

    @property
    def untouched(self) -> bool:
        return not self._seen

    @property
    def all_seen(self) -> bool:
        return len(self._seen) == len(self.requests)

    @property
    def busy(self) -> bool:
        return any(round_.running for round_ in list(self._rounds.values()))

    @property
    def position(self) -> Position:
        """Where the reply was received, as long as that is still open."""
        return self._position if self._position.parent and self._position.parent.open else self.turn.inside()

    def round(self, position: Position | None = None, *, observed: bool = False, counts: bool = True) -> ToolRound:
        position = position or self.position
        with self._lock:
            if (parent := position.parent) not in self._rounds:
                at = max(self._asked_at, parent.started if parent else 0)
                inferred = self.turn.policy.app_runs_tools or not observed
                self._rounds[parent] = ToolRound(position, len(self.requests), at, inferred=inferred)
            if counts and not self._charged:
                self._charged = True
                self._rounds[parent].charge(enforce=observed)
            return self._rounds[parent]

    def index_of(self, name: str, call_id: str | None) -> int | None:
        """The request that a tool is for: by its id or alias, else the first of that name that has not been run."""
        requests, seen = self.requests, self._seen
        if not call_id:
            return next((n for n, request in enumerate(requests) if request.name == name and n not in seen), None)
        if call_id not in self.ids:
            return next((n for n, request in enumerate(requests) if request.alias == call_id), None)
        if self.ids.count(call_id) == 1:
            return self.ids.index(call_id)
        # Some servers give every call of a reply the same id.
        found = (n for n, id_ in enumerate(self.ids) if id_ == call_id)
        return min(found, key=lambda n: (requests[n].name != name, n in seen))

    def begin_tool(
        self, name: str, call_id: str | None, at: Position, keys: Attributes | None, *, runs: bool, is_apps_name: bool
    ) -> ToolCall:
        """For a call that we see run, or see turned down. A second run of a request gets a number after the others."""
        with self._lock:
            index = self.index_of(name, call_id)
            number = None if index is None or index in self._seen else index + 1
            if index is not None:
                self._seen.add(index)
                call_id = self.requests[index].id
            round_ = self.round(at if self.turn.policy.has_steps and at.parent else None, observed=True, counts=runs)
        tool = ToolCall(name, call_id, round_.inside(at.context), number=number, keys=keys, is_apps_name=is_apps_name)
        if number and runs:
            tool.asked_with(self.requests[number - 1].arguments)
        return tool

    def answer(self, answers: Answers, position: Position | None = None) -> None:
        """Infer a span for each answered request that no tool of ours ran."""
        with self._lock:
            for index, request in enumerate(self.requests):
                id_ = request.id if request.id in answers else request.alias
                # A prebuilt agent answers the call that holds its structured output, which is no tool's.
                if id_ and id_ in answers and (answers[id_] or not self.turn.policy.sees_every_tool):
                    self._infer(index, TOOL_ERROR if answers[id_] else COMPLETED, position, time.time_ns())

    def close(self, rest: Ending | None, *, now: bool) -> None:
        """End the round. `rest` is how the requests that were never run are shown, if they are."""
        with self._lock:
            # A workflow's forced call was structured output, for which a pause that comes later is not waiting.
            if rest and not (self.forced and self.untouched and self.turn.policy.is_workflow):
                for index in range(len(self.requests)):
                    self._infer(index, rest, None, time.time_ns() if now else None)
            rounds = list(self._rounds.values())
        for round_ in rounds:
            round_.close()

    def _infer(self, index: int, ending: Ending, position: Position | None, until: int | None) -> None:
        if index in self._seen:
            return
        self._seen.add(index)
        request, ran = self.requests[index], ending.outcome != "suspended" and not self.turn.policy.sees_every_tool
        round_ = self.round(position, counts=ran)
        tool = ToolCall(request.name, request.id, round_.inside(), number=index + 1, at=round_.started, inferred=True)
        tool.capture(names.TOOL_ARGUMENTS, request.arguments)
        if ran:
            tool.asked_with(request.arguments)
            tool.count_unseen()
        tool.end(ending=ending, at=until or round_.last_active)
