"""Finds trace files and reads their lines. It says what is wrong with any other file."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BufferedReader
from pathlib import Path

from . import otlp, wording
from .bad_input import BadInput

MAX_LINE = 64 * 2**20

_BUFFER = 2**18
_LINES_BETWEEN_PROGRESS = 256
_GZIP = b"\x1f\x8b"
_TRACE_FILE = re.compile(r"[^.].*\.(jsonl?|ndjson)([.-][\d-]+)?(\.gz)?", re.IGNORECASE)
_ROTATED_AT = r"-\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}(-\w+)?"  # what the Collector adds before the suffix
_OPENING = b'{"resourceSpans"'
_BEFORE_OPENING = re.compile(b"(?=%s)" % re.escape(_OPENING))
_WANTED = "Write OTLP JSON lines with `spanledger run --out FILE` or the Collector's file exporter."
_OTHER_FORMATS = (
    (rb"\A.{257}ustar", "is a tar archive. Unpack it first."),
    (rb"\A(.{4})?\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it, or unset the file exporter's `compression`."),
    (rb"\APK\x03\x04", "is a zip archive. Unpack it first."),
    (rb"\A(\x00.{3})?\n.*[\x00-\x08\x0e-\x1a]", "looks like protobuf. Set `format: json` on the file exporter."),
    (rb"[\x00-\x08]", f"is not UTF-8 text. {_WANTED}"),
    (rb'"traceID"', f"is Jaeger's own JSON. {_WANTED}"),
    (rb'"context":\s*\{\s*"trace_id"', f"is the output of the SDK's console exporter. {_WANTED}"),
    (rb'\A[^{]{0,3}\[\s*\{\s*"resourceSpans"', "is a JSON array. Put each item on a line: jq -c '.[]' FILE"),
    (rb'\{\s*\n\s*"resourceSpans"', "is indented JSON. Put each object on one line: jq -c . FILE"),
    (rb'"resource_spans"', "has snake_case keys, where OTLP JSON has `resourceSpans`."),
    (rb"\A[^\n{\[]+[,;\t][^\n{]+\n[^\n{]+[,;\t]", f"looks like CSV. {_WANTED}"),
)


@dataclass
class Files:
    """Reads files of OTLP JSON lines, and remembers what it had to skip."""

    advance: Callable[[int], None] = lambda size: None  # is told of the bytes that have been read
    skipped_lines: int = 0
    warnings: list[str] = field(default_factory=list)

    def find(self, given: Sequence[Path]) -> list[Path]:
        """A folder stands for the trace files in and below it."""
        found = [file for path in given for file in (self._in_folder(path) if path.is_dir() else [path])]
        named = set(found)
        for path in filter(Path.is_file, given):
            backup = re.compile(re.escape(path.stem) + _ROTATED_AT + re.escape(path.suffix) + r"(\.gz)?")
            rotated = () if re.search(_ROTATED_AT, path.name) else path.parent.glob("*-????-??-??T*")
            if left := [file for file in rotated if backup.fullmatch(file.name) and file not in named]:
                count = wording.count(len(left), "rotated file")
                self.warnings.append(f"{path} has {count} beside it, not read. To read them all, name the folder.")
        return found

    def _in_folder(self, folder: Path) -> list[Path]:
        files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
        if not (wanted := [path for path in files if _TRACE_FILE.fullmatch(path.name)]):
            raise BadInput(f"{folder} has no file that ends in .jsonl or .json, with or without .gz.")
        if others := sorted(set(files) - set(wanted)):
            count = wording.count(len(others), "file")
            self.warnings.append(f"{folder}: left out {count} not named like a trace file, such as {others[0].name}.")
        return wanted

    def read(self, path: Path, take: Callable[[otlp.Request], None]) -> None:
        """`take` raises `WrongType` for a request that it cannot use."""
        try:
            with path.open("rb", buffering=_BUFFER) as raw:
                assert isinstance(raw, BufferedReader)
                file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
                self._parse(self._lines(file, raw, path), file.peek(4096)[:4096], path, take)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.skipped_lines += 1
            self.warnings.append(f"{path}: the gzip data is cut short or damaged, so the rest was skipped.")
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}.") from None

    def _lines(self, file: BufferedReader | gzip.GzipFile, raw: BufferedReader, path: Path) -> Iterator[bytes]:
        told = 0
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), b""), 1):
            if len(line) > MAX_LINE:
                advice = "Export smaller batches, one to a line."
                raise BadInput(f"{path}, line {number}, is longer than the limit of {MAX_LINE >> 20} MiB. {advice}")
            if number % _LINES_BETWEEN_PROGRESS == 0 and raw.seekable():
                self.advance(raw.tell() - told)
                told = raw.tell()
            yield line
        self.advance(raw.tell() - told if raw.seekable() else 0)

    def _parse(self, lines: Iterator[bytes], head: bytes, path: Path, take: Callable[[otlp.Request], None]) -> None:
        recognised, damaged, first_damaged = False, 0, 0
        torn_start = 0  # A file that `tail -c` or a log's rotation has cut begins in the middle of a line.
        for number, line in enumerate(lines, 1):
            try:
                if request := otlp.decode(line):
                    take(request)
                    recognised = True
                    continue
                # After a writer is killed, the next one appends to its torn line.
                requests = [otlp.decode(part) for part in _BEFORE_OPENING.split(line) if part.strip()]
                for request in filter(None, requests):
                    take(request)
            except otlp.WrongType as error:
                raise BadInput(f"{path}, line {number}, is not valid OTLP JSON: {error}.") from None
            if not requests:
                continue
            if not recognised and requests[0] is None and not _begins_as_otlp(line):
                if torn_start or _other_format(head):
                    raise BadInput(f"{path} {_diagnose(head, torn_start or number)}")
                torn_start = number
            recognised = recognised or number != torn_start or any(requests)
            if None in requests:
                self.skipped_lines += 1
                if line.endswith(b"\n"):
                    damaged, first_damaged = damaged + 1, first_damaged or number
                else:
                    self.warnings.append(f"{path}: the last line ({number}) is torn, and was skipped.")
        if torn_start and not recognised:
            raise BadInput(f"{path} {_diagnose(head, torn_start)}")
        if damaged:
            which = f"line {first_damaged} is" if damaged == 1 else f"{damaged:,} lines, from line {first_damaged}, are"
            self.warnings.append(f"{path}: {which} torn or not OTLP JSON, and skipped.")


def _begins_as_otlp(line: bytes) -> bool:
    return _OPENING.startswith(line) or re.match(rb'\{"resource[SMLP]', line) is not None


def _other_format(head: bytes) -> str | None:
    return next((message for pattern, message in _OTHER_FORMATS if re.search(pattern, head, re.DOTALL)), None)


def _diagnose(head: bytes, number: int) -> str:
    unknown = f"is not OTLP JSON lines: line {number} is not a UTF-8 JSON object with `resourceSpans`. {_WANTED}"
    return _other_format(head) or unknown
