"""Counts what a report had to leave out of its input."""

from dataclasses import dataclass


@dataclass
class SkippedInput:
    """Counts of what was left out. Any of it may have held spend, so it makes the report not exact."""

    lines: int = 0  # skipped in whole or in part
    files: int = 0  # Folders count too.
    undated_calls: int = 0  # These have no usable time, so they may or may not be in the report's period.
    cut_searches: int = 0  # These searches of a Jaeger matched more traces than it would give.

    def __bool__(self) -> bool:
        return bool(self.lines or self.files or self.undated_calls or self.cut_searches)
