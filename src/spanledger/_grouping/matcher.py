"""Finds the open loop, if any, that a model call or a tool belongs to.

The matcher is pure. It holds opaque items, reads an injected clock, and leaves spans and locking to its caller.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, Literal, NamedTuple, TypeVar

MAX_LOOPS = 2048
IDLE_S = 600
BRIEF_IDLE_S = 30  # for a loop that has had its answer

T = TypeVar("T", bound=Hashable)
Tools = Literal["working", "finishing"]

# Each key of the index begins with one of these topics.
_BY_ID = "id"  # the loops that wait for an id
_NEARBY = "near"  # a caller's loops that wait for their tools
_FINISHING = "finishing"  # a caller's loops that have asked for a finishing tool
_AWAITING_RESEND = "resend"  # a caller's loops that wait for a request to be repeated or continued
_TAKING_SIDE_CALLS = "side"  # a caller's loops whose tools may be making model calls


class Caller(NamedTuple):
    """Who makes a call, as far as we can tell."""

    parent: Hashable | None  # the operation of ours that the call is in
    root: Hashable | None  # its local root span, if it is in no operation
    task_ancestry: tuple[int, ...]  # its thread or task, and then those that started it

    @property
    def parent_or_root(self) -> Hashable | None:
        return self.parent if self.parent is not None else self.root


class _LoopEntry(NamedTuple):
    """What the matcher knows of one open loop."""

    caller: Caller
    keys: tuple[Hashable, ...]  # its keys in the index
    opening: Hashable  # a hash of how its conversation began
    idle_s: float | None  # how long it waits, if not as long as others do


class _Likeness(NamedTuple):
    """How well an open loop fits a request that answers its ids. The earlier fields weigh more."""

    same_parent: bool
    same_opening: bool
    same_task: bool  # It counts only under the same parent.


class LoopMatcher(Generic[T]):
    """An index of the loops that wait for their tools' answers, a failed request's repeat or a reply's rest."""

    def __init__(self, clock: Callable[[], float], *, limit: int = MAX_LOOPS, idle_s: float = IDLE_S) -> None:
        self._clock = clock
        self._limit = limit
        self._idle_s = idle_s
        self._entries: dict[T, _LoopEntry] = {}
        self._active: dict[T, float] = {}  # when each was last active, earliest first
        self._index: dict[Hashable, dict[T, None]] = {}  # the loops under each key, oldest first

    def __len__(self) -> int:
        return len(self._entries)

    def add(
        self,
        item: T,
        caller: Caller,
        ids: Iterable[str],
        *,
        resend: bool,
        side_calls: bool,
        opening: Hashable = None,
        tools: Tools | None = "working",
        idle_s: float | None = None,
    ) -> T | None:
        """Let a loop wait for `ids`. Returns the loop that was evicted to make room, if one was.

        Args:
            item: The loop.
            caller: Who made its latest call.
            ids: The ids of its tool calls, and any marks of a request that it waits for.
            resend: Whether it waits for its request to be repeated or continued.
            side_calls: Whether its caller's calls with no tools are side calls in its open round.
            opening: A hash of how its conversation began.
            tools: Which sort of tools it has asked for, if any.
            idle_s: How long it waits, if not as long as other loops do.
        """
        topics = []
        if tools:
            topics.append(_FINISHING if tools == "finishing" else _NEARBY)
        if resend:
            topics.append(_AWAITING_RESEND)
        if side_calls:
            topics.append(_TAKING_SIDE_CALLS)

        parent_or_root = caller.parent_or_root
        keys: list[Hashable] = [(_BY_ID, call_id) for call_id in dict.fromkeys(ids)]
        for topic in topics:
            keys.append((topic, parent_or_root, caller.task_ancestry[0]))
            keys.append((topic, parent_or_root, None))  # for a caller on any thread or task

        self._entries[item] = _LoopEntry(caller, tuple(keys), opening, idle_s)
        self._active[item] = self._clock()
        for key in keys:
            self._index.setdefault(key, {})[item] = None

        if len(self._entries) <= self._limit:
            return None
        oldest = next(iter(self._active))
        self.remove(oldest)
        return oldest

    def remove(self, item: T) -> bool:
        """Remove a loop. Returns False if it was not waiting, so that of two callers only one goes on to close it."""
        entry = self._entries.pop(item, None)
        if entry is None:
            return False

        del self._active[item]
        for key in entry.keys:
            del self._index[key][item]
            if not self._index[key]:
                del self._index[key]
        return True

    def touch(self, item: T) -> None:
        """Record that a waiting loop is still active."""
        if self._active.pop(item, None) is not None:
            self._active[item] = self._clock()

    def idle(self) -> list[T]:
        """Return the loops that have not been active for their `idle_s` seconds."""
        now = self._clock()
        idle = []
        for item, active_at in self._active.items():
            if now - active_at >= (self._entries[item].idle_s or self._idle_s):
                idle.append(item)
        return idle

    def items(self) -> list[T]:
        return list(self._entries)

    def answered_by(
        self, ids: Iterable[str], caller: Caller, opening: Callable[[], Hashable] = lambda: None, *, vague: bool = False
    ) -> T | None:
        """Return the loop that waits for one of these ids, or None.

        Some servers reuse ids. Of several loops with the same id, the one that is most like the caller wins, and of
        equals the latest: an earlier one was abandoned, or waits for this one to end. `vague` ids are no evidence even
        if only one loop has them. `opening` returns the hash of how the request's conversation began.
        """
        candidates = self.waiting_for(ids)
        if not candidates:
            return None
        if len(candidates) == 1 and not vague:
            return candidates[0]

        own_opening = opening()
        likenesses = {item: self._likeness(item, caller, own_opening) for item in reversed(candidates)}
        best = max(likenesses, key=likenesses.__getitem__)
        likeness = likenesses[best]
        shares_a_span = likeness.same_parent and caller.parent_or_root is not None
        if likeness.same_task or likeness.same_opening or shares_a_span:
            return best
        return None

    def may_resend(self, caller: Caller) -> bool:
        """Return whether any of the caller's loops waits for a request to be repeated or continued."""
        return self._latest(_AWAITING_RESEND, caller) is not None

    def any_may_resend(self) -> bool:
        """Return whether `may_resend` holds for any caller that is in no span."""
        return (_AWAITING_RESEND, None, None) in self._index

    def resent(self, fingerprint: str, caller: Caller) -> T | None:
        """Return the caller's loop whose request is being repeated or continued. An equal prompt elsewhere is not."""
        for item in reversed(self._index.get((_BY_ID, fingerprint), {})):
            earlier = self._entries[item].caller
            if earlier.parent_or_root != caller.parent_or_root:
                continue
            if caller.parent_or_root is not None or earlier.task_ancestry[0] in caller.task_ancestry:
                return item
        return None

    def beside(self, caller: Caller) -> T | None:
        """Return the loop in whose open round a call with no tools is a side call, or None."""
        return self._latest(_TAKING_SIDE_CALLS, caller)

    def nearby(self, caller: Caller) -> T | None:
        """Return the loop that a tool with no call id most likely runs for, or None."""
        return self._latest(_NEARBY, caller)

    def finishing(self, caller: Caller) -> T | None:
        """Return the caller's latest loop that has asked for a finishing tool, or None."""
        return self._latest(_FINISHING, caller)

    def waiting_for(self, ids: Iterable[str]) -> list[T]:
        """Return the loops that wait for the first of these ids that any loop waits for."""
        for call_id in ids:
            items = self._index.get((_BY_ID, call_id))
            if items:
                return list(items)
        return []

    def _likeness(self, item: T, caller: Caller, opening: Hashable) -> _Likeness:
        entry = self._entries[item]
        same_parent = entry.caller.parent_or_root == caller.parent_or_root
        return _Likeness(
            same_parent=same_parent,
            same_opening=opening is not None and entry.opening == opening,
            same_task=same_parent and entry.caller.task_ancestry[0] == caller.task_ancestry[0],
        )

    def _latest(self, topic: str, caller: Caller) -> T | None:
        """Return the caller's newest loop under a topic, looking first at its own task and then at its starters."""
        if not self._entries:
            return None

        parent_or_root = caller.parent_or_root
        tasks: tuple[int | None, ...] = caller.task_ancestry
        if parent_or_root is not None:  # A shared span is evidence enough, whatever the task.
            tasks += (None,)
        for task in tasks:
            items = self._index.get((topic, parent_or_root, task))
            if items:
                return next(reversed(items))
        return None
