"""Runs `spanledger reconcile` on exports that are given as text."""

import contextlib
import io
import json
from typing import NamedTuple

from spanledger._cli.main import main


class Outcome(NamedTuple):
    code: int
    text: str  # of both streams, without the padding
    document: dict | None

    @property
    def rows(self):
        return [row for export in self.document["exports"] for row in export["rows"]]


def reconcile(spans, *exports, options=()):
    """Once for people and once for scripts, which must agree."""
    arguments = ["reconcile", str(spans), *options]
    for number, export in enumerate(exports):
        path = spans.with_name(f"export-{number}")
        path.write_bytes(export if isinstance(export, bytes) else export.encode())
        arguments += ["--export", str(path)]
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        code = main(arguments)
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert main([*arguments, "--json"]) == code
    document = json.loads(out.getvalue()) if code < 2 else None
    assert document is None or document["agrees"] == (code == 0)
    return Outcome(code, " ".join(said.getvalue().split()), document)
