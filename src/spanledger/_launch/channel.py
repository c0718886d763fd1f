"""What passes between `spanledger run` and the app's processes: the options one way, spans and markers back."""

import json
import os
import secrets
import sys
import tempfile
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self, TextIO

from .._support.processes import is_root
from .shared_file import SharedFile

MAX_SPOOL_BYTES = 128 << 20
_VARIABLE = "_SPANLEDGER_RUN"
# These two are for the start-up code, which cannot afford to load a JSON parser.
_MARKERS = "_SPANLEDGER_MARKERS"
_NOTICES = "_SPANLEDGER_NOTICES"


class Marker(StrEnum):
    """Something that has happened in one of the app's processes."""

    STARTED = "started"
    SAMPLED = "sampled"
    UNFINISHED = "unfinished"


def identity_of(stream: TextIO) -> str | None:
    """Return a text that is equal for two streams if they write to the same file, pipe or terminal."""
    try:
        status = os.fstat(stream.fileno())
    except (AttributeError, OSError, ValueError):  # It is closed, or is no file.
        return None
    return f"{status.st_dev}:{status.st_ino}"


@dataclass(frozen=True)
class Channel:
    """The options of one run, and the files through which its processes answer."""

    directory: str  # private, and removed when the command ends
    out: str | None
    receipt: bool
    stderr: str | None  # what `identity_of` gives for the command's

    @classmethod
    def create(cls, temporary: str, out: str | None, *, receipt: bool) -> Self:
        """In the private directory `temporary`.

        An app that is run as root may go on as any user. So then anyone may append to the files, but only those who
        know the name of their directory, which cannot be listed and is passed in the environment.
        """
        channel = cls(tempfile.mkdtemp(secrets.token_hex(16), dir=temporary), out, receipt, identity_of(sys.stderr))
        for path in (channel.spool, channel.markers, channel.notices, channel.late_out):
            path.touch()
            path.chmod(0o622 if is_root() else 0o600)
        for directory in (channel.directory, temporary) if is_root() else ():
            os.chmod(directory, 0o711)
        return channel

    @classmethod
    def received(cls) -> Self | None:
        return cls(**json.loads(text)) if (text := os.environ.get(_VARIABLE)) else None

    def environment(self, *, name_untraced: bool) -> dict[str, str]:
        """Return the variables for the app. With `name_untraced`, a Python that cannot be traced leaves a notice."""
        variables = {_VARIABLE: json.dumps(asdict(self)), _MARKERS: str(self.markers)}
        if name_untraced:
            variables[_NOTICES] = str(self.notices)
        return variables

    @property
    def spool(self) -> Path:
        """The spans for the receipt."""
        return Path(self.directory, "spans.jsonl")

    @property
    def spool_is_full(self) -> bool:
        return self.spool.stat().st_size >= MAX_SPOOL_BYTES

    @property
    def markers(self) -> Path:
        return Path(self.directory, "markers")

    @property
    def notices(self) -> Path:
        """The lines that the command is to print for processes whose own output the app may be reading."""
        return Path(self.directory, "notices")

    @property
    def late_out(self) -> Path:
        """The spans of processes that may not write to `out`. They are added to it when the command ends."""
        return Path(self.directory, "out.jsonl")

    def note_only_process(self, pid: int) -> None:
        """Say that nothing but the command's own process, and what it starts, shares the app's budgets."""
        Path(self.directory, f"only-{pid}").touch()

    @property
    def is_only_process(self) -> bool:
        return os.path.exists(os.path.join(self.directory, f"only-{os.getpid()}"))

    def open_trace_files(self) -> list[SharedFile]:
        files = [SharedFile(self.spool, limit=MAX_SPOOL_BYTES, is_temporary=True)] if self.receipt else []
        if self.out:
            files.append(SharedFile(self.out, instead=SharedFile(self.late_out)))
        return files

    def complete_out(self) -> None:
        if self.out and self.late_out.stat().st_size:
            with self.late_out.open("rb") as lines, open(self.out, "ab", buffering=0) as out:
                out.writelines(lines)

    def has(self, marker: Marker) -> bool:
        return marker in self.markers.read_text("utf-8", "replace").split()
