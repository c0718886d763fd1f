"""Reads and writes the documents in a SQLite file. The caller has begun a transaction."""

import sqlite3

from ..documents import DocumentRequest, Fields


def use(db: sqlite3.Connection, request: DocumentRequest, now: float) -> Fields | None:
    """Carry out a request at the Unix time `now`. Return the wanted fields, or None if there is no such document."""
    id_ = ascii(request.id)
    exists = db.execute("SELECT 1 FROM documents WHERE id = ? AND expires > ?", (id_, now)).fetchone()
    if not exists:
        if not request.creates:
            return None
        _remove(db, id_)  # An expired document stays until the next sweep.

    rows = [(id_, name, value) for name, value in request.fields.items()]
    db.executemany("REPLACE INTO document_fields VALUES (?, ?, ?)", rows)
    fields = _read(db, id_, request)

    if request.ttl_s == 0:
        _remove(db, id_)
    elif request.ttl_s is not None:
        db.execute("REPLACE INTO documents VALUES (?, ?)", (id_, now + request.ttl_s))
    return fields


def _read(db: sqlite3.Connection, id_: str, request: DocumentRequest) -> Fields:
    query = "SELECT name, value FROM document_fields WHERE id = ?"
    if request.wanted is None:
        return dict(db.execute(query, (id_,)))

    fields: dict[str, str] = {}
    for name in request.wanted:
        fields.update(db.execute(f"{query} AND name = ?", (id_, name)))
    return fields


def _remove(db: sqlite3.Connection, id_: str) -> None:
    db.execute("DELETE FROM document_fields WHERE id = ?", (id_,))
    db.execute("DELETE FROM documents WHERE id = ?", (id_,))
