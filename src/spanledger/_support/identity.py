"""Keeps values for objects of the app or a library, which may be unhashable or take no weak reference."""

import weakref
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class IdentityMap(Generic[K, V]):
    """A map that compares its keys by identity, so a key need not be hashable. An entry goes when its key is freed.

    A key that takes no weak reference is kept alive instead, so that no other object gets its id.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, V]] = {}  # the reference to a key and its value, by the key's id

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        if entry is None:
            return None
        _, value = entry
        return value

    def set(self, key: K, value: V) -> None:
        identity = id(key)
        reference: object
        try:
            # The callback is a built-in function. Python code could handle a signal, whose exception the garbage
            # collector would throw away. The callback is passed the dead reference, which `pop` takes as its default.
            reference = weakref.ref(key, partial(self._entries.pop, identity))
        except TypeError:
            reference = key
        self._entries[identity] = (reference, value)

    def clear(self) -> None:
        self._entries.clear()
