"""The tools that one reply asked for. Their round is opened when something first shows that it took place."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ..._core.facts import Answers, ToolRequest
from ..._core.outcome import COMPLETED, TOOL_ERROR, Ending
from ..._otel import names
from ..._otel.attributes import Attributes
from ..._support.lock import RLock
from ..context import ParentContext
from ..operation import Operation
from ..tool_call import ToolCall, ToolRound
from ..turn import Turn


class PendingRound:
    def __init__(
        self, turn: Turn, site: ParentContext, requests: Sequence[ToolRequest], *, forced: bool = False
    ) -> None:
        self.turn, self.requests, self.forced = turn, requests, forced
        self._site, self._asked_at = site, time.time_ns()
        self.ids = [request.id for request in requests]
        self._lock = RLock()
        self._claimed: set[int] = set()
        self._charged = False
        # A graph can run one reply's tools in several nodes. Each gets a span for the round, which counts once.
        self._rounds: dict[Operation | None, ToolRound] = {}

    @classmethod
    def unseen(
        cls, turn: Turn, site: ParentContext, request: ToolRequest, siblings: Callable[[], Sequence[ToolRequest]] | None
    ) -> PendingRound:
        """For a tool whose reply we did not see, as after a pause. `siblings` gives all the calls of that reply."""
        return cls(turn, turn.inside(site.context), (siblings() if siblings else None) or [request])

    @property
    def untouched(self) -> bool:
        return not self._claimed

    @property
    def all_seen(self) -> bool:
        return len(self._claimed) == len(self.requests)

    @property
    def busy(self) -> bool:
        return any(round_.running for round_ in list(self._rounds.values()))

    @property
    def site(self) -> ParentContext:
        """Where the reply was received, as long as that is still open."""
        return self._site if self._site.parent and self._site.parent.open else self.turn.inside()

    def round(self, site: ParentContext | None = None, *, real: bool = False, counts: bool = True) -> ToolRound:
        site = site or self.site
        with self._lock:
            if site.parent not in self._rounds:
                at = max(self._asked_at, site.parent.started if site.parent else 0)
                inferred = self.turn.style == "loop" or not real
                self._rounds[site.parent] = ToolRound(site, len(self.requests), at, inferred=inferred)
            if counts and not self._charged:
                self._charged = True
                self._rounds[site.parent].charge(enforce=real)
            return self._rounds[site.parent]

    def wants(self, name: str, call_id: str | None) -> int | None:
        """The request that a tool is for: by its id, else the first of that name that has not been run."""
        requests, claimed = self.requests, self._claimed
        if not call_id:
            return next((n for n, request in enumerate(requests) if request.name == name and n not in claimed), None)
        if self.ids.count(call_id) < 2:
            return self.ids.index(call_id) if call_id in self.ids else None
        # Some servers give every call of a reply the same id.
        found = (n for n, id_ in enumerate(self.ids) if id_ == call_id)
        return min(found, key=lambda n: (requests[n].name != name, n in claimed))

    def run(
        self, name: str, call_id: str | None, caller: ParentContext, keys: Attributes | None, *, real: bool
    ) -> ToolCall:
        """The span of a call that we see run, or, if not `real`, see turned down.

        A second run of one request gets a number after the others.
        """
        with self._lock:
            index = self.wants(name, call_id)
            first = index is not None and index not in self._claimed
            if index is not None:
                self._claimed.add(index)
                call_id = self.requests[index].id
            site = caller if self.turn.style == "graph" and caller.parent else None
            round_ = self.round(site, real=True, counts=real)
        number = index + 1 if first and index is not None else None
        return ToolCall(name, call_id, round_.inside(caller.context), number=number, keys=keys)

    def answer(self, answers: Answers, site: ParentContext | None = None) -> None:
        """Infer a span for each answered request that no tool of ours ran."""
        with self._lock:
            for index, request in enumerate(self.requests):
                # A prebuilt agent answers the call that holds its structured output, which is no tool's.
                if request.id and request.id in answers and (answers[request.id] or self.turn.style != "agent"):
                    self._infer(index, TOOL_ERROR if answers[request.id] else COMPLETED, site, time.time_ns())

    def close(self, rest: Ending | None, *, now: bool) -> None:
        """End the round. `rest` is how the requests that were never run are shown, if they are."""
        with self._lock:
            if self.forced and self.untouched and self.turn.style in ("graph", "chain"):
                rest = None  # It was structured output, for which a pause that comes later is not waiting.
            for index in range(len(self.requests)) if rest else ():
                assert rest is not None
                self._infer(index, rest, None, time.time_ns() if now else None)
            rounds = list(self._rounds.values())
        for round_ in rounds:
            round_.close()

    def _infer(self, index: int, ending: Ending, site: ParentContext | None, until: int | None) -> None:
        if index in self._claimed:
            return
        self._claimed.add(index)
        # We see every tool that a prebuilt agent runs, so there an answer alone comes from middleware.
        request, ran = self.requests[index], ending.outcome != "suspended" and self.turn.style != "agent"
        round_ = self.round(site, counts=ran)
        tool = ToolCall(request.name, request.id, round_.inside(), number=index + 1, at=round_.started, inferred=True)
        tool.capture(names.TOOL_ARGUMENTS, request.arguments)
        if ran:
            tool.count_unseen()
        tool.end(ending=ending, at=until or round_.active)
