"""What passes between `spanledger run` and the app's processes: the options one way, spans and notes the other."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

_VARIABLE = "_SPANLEDGER_RUN"


class Note(StrEnum):
    STARTED = "started"
    SAMPLED = "sampled"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Handover:
    directory: str  # private, and removed when the command ends
    out: str | None
    receipt: bool

    @classmethod
    def received(cls) -> Self | None:
        return cls(**json.loads(text)) if (text := os.environ.get(_VARIABLE)) else None

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @property
    def spool(self) -> Path:
        return Path(self.directory, "spans.jsonl")

    @property
    def trace_files(self) -> list[str]:
        return [path for path in (self.receipt and str(self.spool), self.out) if path]

    def note(self, note: Note) -> None:
        with suppress(FileNotFoundError):  # This process has outlived the command.
            Path(self.directory, note).touch()

    def has(self, note: Note) -> bool:
        return Path(self.directory, note).exists()
