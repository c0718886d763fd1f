"""The state machine behind inferred loops: which open loop, if any, does a call belong to?

It is pure. It holds opaque items, reads an injected clock, and leaves spans and locking to its caller.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

MAX_LOOPS = 2048
IDLE_S = 600

T = TypeVar("T", bound=Hashable)


class Caller(NamedTuple):
    """Who makes a call, as far as we can tell."""

    parent: Hashable | None  # the operation of ours that it is in
    root: Hashable | None  # its local root span
    task_ancestry: tuple[int, ...]  # its thread or task, then the ones that started that

    @property
    def parent_or_root(self) -> Hashable | None:
        return self.parent if self.parent is not None else self.root


class _Entry(NamedTuple):
    """What is known of an open loop."""

    caller: Caller
    keys: tuple[Hashable, ...]
    opening: Hashable  # how its conversation began


class LoopMatcher(Generic[T]):
    """An index of the loops that wait: for their tools' answers, a failed request's repeat or a paused reply's rest."""

    def __init__(self, clock: Callable[[], float], *, limit: int = MAX_LOOPS, idle_s: float = IDLE_S) -> None:
        self._clock, self._limit, self._idle_s = clock, limit, idle_s
        self._entries: dict[T, _Entry] = {}
        self._active: dict[T, float] = {}  # least recently active first
        self._index: dict[Hashable, dict[T, None]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(
        self, item: T, caller: Caller, ids: Iterable[str], *, resend: bool, side_calls: bool, opening: Hashable = None
    ) -> T | None:
        """Start waiting for `ids`. Returns the item that had to go to make room, if one did."""
        keys: list[Hashable] = [("id", id_) for id_ in dict.fromkeys(ids)]
        for topic, wanted in (("near", True), ("resend", resend), ("side", side_calls)):
            if wanted:
                keys += [(topic, caller.parent_or_root, caller.task_ancestry[0]), (topic, caller.parent_or_root, None)]
        self._entries[item] = _Entry(caller, tuple(keys), opening)
        self._active[item] = self._clock()
        for key in keys:
            self._index.setdefault(key, {})[item] = None
        if len(self._entries) <= self._limit:
            return None
        oldest = next(iter(self._active))
        self.remove(oldest)
        return oldest

    def remove(self, item: T) -> bool:
        """False if it was not waiting, so that of two callers only one goes on to close it."""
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
        if self._active.pop(item, None) is not None:
            self._active[item] = self._clock()

    def idle(self) -> list[T]:
        since = self._clock() - self._idle_s
        return [item for item, active in self._active.items() if active <= since]

    def items(self) -> list[T]:
        return list(self._entries)

    def answered_by(
        self, ids: Iterable[str], caller: Caller, opening: Callable[[], Hashable] = lambda: None, *, vague: bool = False
    ) -> T | None:
        """The loop that waits for these ids.

        Where servers reuse ids, it is the one with the same opening in the caller's place, and of those the latest:
        an earlier one was abandoned, or waits for this one to end. `vague` ids are no evidence even if only one loop
        has them.
        """
        found = next((list(items) for id_ in ids if (items := self._index.get(("id", id_)))), [])
        if len(found) < (1 if vague else 2):
            return next(iter(found), None)
        began = opening()

        def likeness(item: T) -> tuple[bool, bool, bool]:
            was = self._entries[item]
            same_parent = was.caller.parent_or_root == caller.parent_or_root
            alike = began is not None and was.opening == began
            return same_parent, alike, same_parent and was.caller.task_ancestry[0] == caller.task_ancestry[0]

        best = max(reversed(found), key=likeness)
        same_parent, alike, same_task = likeness(best)
        return best if same_task or alike or (same_parent and caller.parent_or_root is not None) else None

    def may_resend(self, caller: Caller) -> bool:
        return self._latest("resend", caller) is not None

    def resent(self, fingerprint: str, caller: Caller) -> T | None:
        """The loop whose request is being sent again, or continued. Equal prompts from elsewhere are not it."""
        for item in reversed(self._index.get(("id", fingerprint), {})):
            was = self._entries[item].caller
            related = caller.parent_or_root is not None or was.task_ancestry[0] in caller.task_ancestry
            if related and was.parent_or_root == caller.parent_or_root:
                return item
        return None

    def beside(self, caller: Caller) -> T | None:
        """The open round that a call with no tools is a side call of."""
        return self._latest("side", caller)

    def nearby(self, caller: Caller) -> T | None:
        """The loop that a tool with no call id most likely runs for."""
        return self._latest("near", caller)

    def _latest(self, topic: str, caller: Caller) -> T | None:
        if not self._entries:
            return None
        parent_or_root = caller.parent_or_root
        for task in caller.task_ancestry if parent_or_root is None else (*caller.task_ancestry, None):
            if items := self._index.get((topic, parent_or_root, task)):
                return next(reversed(items))
        return None
