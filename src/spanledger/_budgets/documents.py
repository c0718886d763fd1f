"""Defines documents: named fields of text that processes leave for each other in a store, and that expire."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeGuard

Fields = Mapping[str, str]

Answer = Fields | ConnectionError | None
"""What a store answers: the wanted fields, None if there is no such document, or the error of an outage."""


class DocumentRequest(NamedTuple):
    """One atomic use of a document: write some fields, read some, and then set its expiry. It is safe to repeat.

    Attributes:
        id: The document's name.
        fields: The fields to write.
        wanted: The names of the fields to read, or None for all.
        ttl_s: For how many seconds to keep the document from now on. 0 removes it, and None leaves its expiry alone.
        creates: Whether to make the document if there is none, which needs a `ttl_s`.
        lasts: Whether a later run of the app may want the document. Otherwise, if no store is named, it ends with
            this process and its children.
    """

    id: str
    fields: Fields = MappingProxyType({})
    wanted: Sequence[str] | None = ()
    ttl_s: int | None = None
    creates: bool = False
    lasts: bool = False

    def wanted_of(self, fields: Fields) -> dict[str, str]:
        """Return those of a document's fields that this request wants."""
        if self.wanted is None:
            return dict(fields)
        return {name: fields[name] for name in self.wanted if name in fields}


def is_found(answer: Answer) -> TypeGuard[Fields]:
    """Return whether a store has answered with the fields of a document."""
    return answer is not None and not isinstance(answer, ConnectionError)
