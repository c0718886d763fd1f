"""Finds the trace files that the paths on a command line stand for, and notes those that a report will lack."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._support.text import counted
from . import other_formats, wording
from .bad_input import BadInput
from .opening import GZIP_ERRORS, open_trace_file

_COMPRESSED = r"(?:\.(?:gz|bz2|xz|zst|lz4|zip))?"
_DIGITS = r"\d[\dT_.:-]*"
_TRACE_FILE_NAME = re.compile(rf"[^.].*\.(?:jsonl?|ndjson)(?:[._-]{_DIGITS})?{_COMPRESSED}", re.IGNORECASE)
# A rotation puts a number or a time before or after the suffix. The Collector adds its reason to the time.
_ROTATION = rf"(?:\.\d+|[._-]20\d\d-?\d{_DIGITS}?(?:-size|-time)?)"
_ROTATED_NAME = re.compile(rf"(?P<stem>.+?){_ROTATION}(?P<suffix>\.[A-Za-z]+)??{_COMPRESSED}")
_LOG_NAME = re.compile(r"\.(?:log|out|txt)\b", re.IGNORECASE)  # In these, an app may print much before its first span.
# These names are neither traces nor a folder of them, so it is no loss if one cannot be opened.
_UNRELATED_NAME = re.compile(
    r"\..*|lost\+found|README.*|.*\.(?:md|txt|csv|html|pdf|png|toml|ya?ml|lock)", re.IGNORECASE
)
_MAX_NAMES_IN_WARNING = 3


class FileSearch:
    """The trace files for some paths. A folder stands for all the traces below it, and a file only for itself.

    The constructor searches. It raises `BadInput` for a path that does not exist, or a folder with no traces.
    """

    def __init__(self, given: Sequence[Path]) -> None:
        self.files: list[Path] = []
        self.named_files: set[Path] = set()  # those of `files` that the user named, rather than their folder
        self.unread_count = 0  # files and folders that look like a part of the input, but will not be read
        self.warnings: list[str] = []  # These say what will not be read, and why.
        self._real_paths: set[str] = set()  # of `files`, so that a link does not add a file twice
        self._may_have_rotated: list[Path] = []

        folders = [path for path in given if os.path.isdir(path)]
        for path in given:
            if path not in folders:
                self._add_named_file(path)
        for folder in folders:
            self._add_folder(folder)
        self._note_rotated_files()

    def _add_named_file(self, path: Path) -> None:
        try:
            path.lstat()
        except OSError as error:
            raise BadInput(cannot_read(path, error)) from None

        self.files.append(path)
        self.named_files.add(path)
        self._real_paths.add(os.path.realpath(path))
        self._may_have_rotated.append(path)

    def _add_folder(self, folder: Path) -> None:
        """Add each file below a folder that has the name of a trace file, or shows that it has spans."""
        unread_before = self.unread_count
        has_traces = False
        for path in self._files_below(folder):
            if not _TRACE_FILE_NAME.fullmatch(path.name):
                if not _has_spans(path):
                    continue
                self._may_have_rotated.append(path)

            has_traces = True
            real_path = os.path.realpath(path)
            if real_path not in self._real_paths:
                self._real_paths.add(real_path)
                self.files.append(path)

        if not has_traces and self.unread_count == unread_before:
            raise BadInput(f"{folder} has no file that ends in .jsonl, .json or .ndjson, and no log with spans.")

    def _files_below(self, top: Path) -> Iterator[Path]:
        """Yield the regular files below a folder. Follow links, except those to a folder above, which form a loop."""
        real_top = Path(os.path.realpath(top))
        visited = {real_top, *real_top.parents}
        folders = [top]
        while folders:
            for path, mode in self._entries_of(folders.pop()):
                if stat.S_ISREG(mode):
                    yield path
                elif stat.S_ISDIR(mode):
                    real_path = Path(os.path.realpath(path))
                    if real_path not in visited:
                        visited.add(real_path)
                        folders.append(path)

    def _entries_of(self, folder: Path) -> Iterator[tuple[Path, int]]:
        """Yield the path and the `st_mode` of each entry of a folder, and note those that cannot be read."""
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            self._note_unreadable(folder, error)
            return

        for path in paths:
            try:
                mode = path.stat().st_mode
            except OSError as error:  # A broken link, for example.
                self._note_unreadable(path, error)
            else:
                yield path, mode

    def _note_unreadable(self, path: Path, error: OSError) -> None:
        if not _UNRELATED_NAME.fullmatch(path.name):
            self.unread_count += 1
            self.warnings.append(cannot_read(path, error))

    def _note_rotated_files(self) -> None:
        """Warn of the rotated files beside those found. They are not read, as whoever names a file may mean only it."""
        originals = set(self._may_have_rotated)
        unread_by_original: defaultdict[Path, list[Path]] = defaultdict(list)
        for folder in sorted({path.parent for path in originals}):
            for original, rotated in _rotated_files_in(folder):
                if original in originals and os.path.realpath(rotated) not in self._real_paths:
                    unread_by_original[original].append(rotated)

        for original, unread in unread_by_original.items():
            self.unread_count += len(unread)
            self.warnings.append(_rotation_warning(original, unread))


def cannot_read(path: Path, error: OSError) -> str:
    """Return the message for a path that the operating system would not read."""
    return f"cannot read {path}: {error.strerror}."


def _rotation_warning(original: Path, unread: Sequence[Path]) -> str:
    names = [path.name for path in unread[:_MAX_NAMES_IN_WARNING]]
    if len(unread) > len(names):
        names.append("...")

    count = counted(len(unread), "rotated file")
    advice = "To read them all, name them or the folder."
    return f"{original} has {count} beside it, not read: {wording.listed(*names)}. {advice}"


def _rotated_files_in(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the original path and the present path of each rotated file that is not empty."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:  # A file can be readable in a folder that cannot be listed.
        return

    for name in names:
        match = _ROTATED_NAME.fullmatch(name)
        if match and not _is_empty(folder / name):
            original_name = match["stem"] + (match["suffix"] or "")
            yield folder / original_name, folder / name


def _is_empty(path: Path) -> bool:
    try:
        return path.stat().st_size == 0
    except OSError:
        return False


def _has_spans(path: Path) -> bool:
    try:
        with open_trace_file(path) as file:
            if other_formats.has_spans(file.head):
                return True
            return _LOG_NAME.search(path.name) is not None and other_formats.has_console_spans(file.blocks(b""))
    except (OSError, *GZIP_ERRORS):
        return False
