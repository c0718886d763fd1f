"""Defines what all kinds of report share: their options, their summary and their steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rich.console import Console

from ..grouping import Grouping
from ..html.markup import Markup
from ..layout import ConsolePrinter
from ..reader import Detail, TraceReader
from ..receipt import losses
from ..span import Span
from ..summary import Summary

Format = Literal["text", "json", "csv"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that shape a report."""

    format: Format
    by: Grouping | None
    rows: int | None
    has_page: bool
    is_one_trace: bool
    with_content: bool


class View(ABC):
    """A kind of report. It collects the trees of spans, and then prints what it has found."""

    summary: Summary

    def __init__(self, options: Options) -> None:
        self._options = options
        self._printer = ConsolePrinter(Console())

    def needed_detail(self) -> Detail:
        """Return which spans the reader has to keep in full."""
        return "turns"

    def collect(self, roots: Iterator[Span], reader: TraceReader) -> None:
        """Add every tree of a reader that has read all its files."""
        self.summary.note_losses(reader)
        self._consume(self._summed(roots), reader)

    def page_section(self) -> Markup | None:
        """Return what this report adds to the page of `--html`, if anything."""
        return None

    def notes_for_stderr(self) -> list[str]:
        """Return the notes that the output has no room for."""
        return list(losses(self.summary)) if self._options.format == "csv" else []

    @abstractmethod
    def write(self, reader: TraceReader) -> None:
        """Print the report."""

    @abstractmethod
    def _consume(self, roots: Iterator[Span], reader: TraceReader) -> None:
        """Go through all the trees, each of which the summary has just been given."""

    def _summed(self, roots: Iterator[Span]) -> Iterator[Span]:
        for root in roots:
            self.summary.add(root)
            yield root
