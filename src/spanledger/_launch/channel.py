"""What passes between `spanledger run` and the app's processes: the options one way, and spans and markers back."""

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

_RUN_VARIABLE = "_SPANLEDGER_RUN"
# These two variables are for the bootstrap code, which cannot afford to load a JSON parser.
_MARKERS_VARIABLE = "_SPANLEDGER_MARKERS"
_NOTICES_VARIABLE = "_SPANLEDGER_NOTICES"

_OWNER_ONLY = 0o600
_OTHERS_MAY_WRITE = 0o622
_OTHERS_MAY_ENTER = 0o711


class Marker(StrEnum):
    """Something that has happened in one of the app's processes, and that the command needs to know."""

    STARTED = "started"  # A Python process that can be traced has started.
    SAMPLED = "sampled"  # The sampler has dropped a span.
    UNFINISHED = "unfinished"  # A turn, or a call outside any turn, was incomplete or has failed.


def identity_of(stream: TextIO) -> str | None:
    """Return a text that is equal for two streams if they write to the same file, pipe or terminal."""
    try:
        status = os.fstat(stream.fileno())
    except (AttributeError, OSError, ValueError):  # The stream is closed, or is no file.
        return None
    return f"{status.st_dev}:{status.st_ino}"


@dataclass(frozen=True)
class Channel:
    """The options of one run, and the files through which its processes answer."""

    directory: str  # A private directory, which is removed when the command ends.
    out: str | None  # The path of `--out`.
    receipt: bool  # Whether the command will print a receipt.
    stderr: str | None  # What `identity_of` returns for the command's stderr.

    @classmethod
    def create(
        cls, temporary: str, out: str | None, *, receipt: bool, live: bool = False, console: bool = False
    ) -> Self:
        """Make a run's files inside the private directory `temporary`. `live` and `console` ask for those feeds.

        An app that is run as root may go on as any user. In that case anyone may append to the files, but only if they
        know the name of their directory, which cannot be listed and is passed in the environment.
        """
        directory = tempfile.mkdtemp(suffix=secrets.token_hex(16), dir=temporary)
        channel = cls(directory=directory, out=out, receipt=receipt, stderr=identity_of(sys.stderr))

        paths = [channel.spool, channel.markers, channel.notices, channel.late_out]
        if live:
            paths.append(channel.live_feed)
        if console:
            paths.append(channel.console_feed)

        file_mode = _OTHERS_MAY_WRITE if is_root() else _OWNER_ONLY
        for path in paths:
            path.touch()
            path.chmod(file_mode)

        if is_root():
            os.chmod(directory, _OTHERS_MAY_ENTER)
            os.chmod(temporary, _OTHERS_MAY_ENTER)
        return channel

    @classmethod
    def received(cls) -> Self | None:
        """Return the channel of the run that this process is in, or None."""
        text = os.environ.get(_RUN_VARIABLE)
        if not text:
            return None
        return cls(**json.loads(text))

    def environment(self, *, name_untraced: bool) -> dict[str, str]:
        """Return the variables for the app. With `name_untraced`, a Python that cannot be traced leaves a notice."""
        variables = {_RUN_VARIABLE: json.dumps(asdict(self)), _MARKERS_VARIABLE: str(self.markers)}
        if name_untraced:
            variables[_NOTICES_VARIABLE] = str(self.notices)
        return variables

    @property
    def spool(self) -> Path:
        """The file of spans from which the receipt is made."""
        return Path(self.directory, "spans.jsonl")

    @property
    def spool_is_full(self) -> bool:
        return self.spool.stat().st_size >= MAX_SPOOL_BYTES

    @property
    def markers(self) -> Path:
        """The file in which processes write each `Marker` on a line."""
        return Path(self.directory, "markers")

    @property
    def notices(self) -> Path:
        """The file of lines that the command prints for processes whose own output the app may be reading."""
        return Path(self.directory, "notices")

    @property
    def late_out(self) -> Path:
        """The file for the spans of processes that may not write to `out`. It is added to `out` as the command ends."""
        return Path(self.directory, "out.jsonl")

    @property
    def live_feed(self) -> Path:
        """The file of events that `--live` shows. It exists only if that option was given."""
        return Path(self.directory, "live.jsonl")

    @property
    def console_feed(self) -> Path:
        """The file of the console exporters' text. It exists only if the command is going to print that."""
        return Path(self.directory, "console.txt")

    def has_feed(self, feed: Path) -> bool:
        """Return whether the command follows this feed. For a process that may not enter its folder, it does not."""
        return os.path.exists(feed)

    def note_only_process(self, pid: int) -> None:
        """Record that only the process which the command has started, and its descendants, share the app's budgets."""
        Path(self.directory, f"only-{pid}").touch()

    @property
    def is_only_process(self) -> bool:
        """Whether `note_only_process` has named the current process."""
        return os.path.exists(os.path.join(self.directory, f"only-{os.getpid()}"))

    def open_trace_files(self) -> list[SharedFile]:
        """Return the files to which a process of the app writes its spans."""
        files = []
        if self.receipt:
            files.append(SharedFile(self.spool, limit=MAX_SPOOL_BYTES, is_temporary=True))
        if self.out:
            files.append(SharedFile(self.out, fallback=SharedFile(self.late_out)))
        return files

    def complete_out(self) -> None:
        """Append the spans in `late_out` to `out`."""
        if self.out and self.late_out.stat().st_size:
            with self.late_out.open("rb") as lines, open(self.out, "ab", buffering=0) as out:
                out.writelines(lines)

    def has(self, marker: Marker) -> bool:
        """Return whether any of the app's processes has written this marker."""
        return marker in self.markers.read_text(encoding="utf-8", errors="replace").split()
