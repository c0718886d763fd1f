"""Gets all the traces of some services from a Jaeger, whose searches have a limit and no next page.

A search finds each trace in which a span of the service began within a window of time. If the answer is full, the
window is split and both parts are searched.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from . import otlp, period, salvage, scratch, wording
from .bad_input import BadInput
from .files import TraceFiles
from .formats.documents import AddSpans, DocumentReader
from .formats.problems import InputProblems
from .jaeger_api import JaegerApi, LimitTooHigh
from .period import Period

if TYPE_CHECKING:
    from sqlite3 import Connection

MAX_TRACES = 1000  # in one answer, all of which Jaeger holds in its memory

# A call within the period may be another service's, in a trace whose spans of this service began outside the period.
_MARGIN = period.HOUR
_MAX_SERVICES_IN_ERROR = 30


class _Answer:
    """The traces in the answer to one search. It passes on the spans of those that no earlier answer had."""

    def __init__(self, service: str, window: Period, is_new: Callable[[str], bool], add_spans: AddSpans) -> None:
        self.is_new_by_trace: dict[str, bool] = {}
        self._service = service
        self._window = window
        self._is_new = is_new
        self._add_spans = add_spans
        self._latest_match_by_trace: dict[str, int] = {}
        self._earliest_match = window.end
        self._resource = b""
        self._is_of_service = False

    @property
    def match_times(self) -> list[int]:
        """For each trace, the start of the latest span that the search matches, in the order of time."""
        return sorted(self._latest_match_by_trace.values())

    def older_window(self) -> Period:
        """Return the part of the window that an answer with fewer traces than the limit may not have reached.

        Cassandra limits the spans that it looks at, newest first, so such an answer may be cut too. Once a search finds
        nothing new, the next skips all its spans. Otherwise a long trace would be fetched once for each of them.
        """
        if any(self.is_new_by_trace.values()):
            return Period(self._window.start, min(self._latest_match_by_trace.values()))
        return Period(self._window.start, self._earliest_match)

    def add_spans(self, request: otlp.ExportRequest, problems: list[str]) -> int:
        """Take a request from a `DocumentReader`, which has one span at most."""
        has_new_trace = False
        for batch in request.resource_spans or ():
            self._begin_resource(bytes(batch.resource))
            for scope in batch.scope_spans or ():
                for span in scope.spans or ():
                    has_new_trace |= self._note_span(span.trace_id or "", span.start_time_unix_nano or 0)
        return self._add_spans(request, problems) if has_new_trace else 0

    def _begin_resource(self, resource: bytes) -> None:
        if resource != self._resource:
            self._resource = resource
            self._is_of_service = salvage.resource_attributes(resource, []).get("service.name") == self._service

    def _note_span(self, trace_id: str, start: int) -> bool:
        """Note a span, and return whether its trace is new."""
        if self._is_of_service and self._window.contains(start):
            self._latest_match_by_trace[trace_id] = max(start, self._latest_match_by_trace.get(trace_id, 0))
            self._earliest_match = min(start, self._earliest_match)
        if trace_id not in self.is_new_by_trace:
            self.is_new_by_trace[trace_id] = self._is_new(trace_id)
        return self.is_new_by_trace[trace_id]


class JaegerSearch:
    """The search for the traces of `services` that may have a call in one of `periods`. Losses go to `files`."""

    def __init__(self, api: JaegerApi, services: Sequence[str], periods: Sequence[Period], files: TraceFiles) -> None:
        self._api = api
        self._services = list(dict.fromkeys(services))
        self._periods = periods
        self._files = files
        self._limit = MAX_TRACES
        self._problems = InputProblems(api.name)

    def read(self, add_spans: AddSpans) -> None:
        """Pass the spans of each trace to `add_spans`, once. Raise `BadInput` if Jaeger cannot give them."""
        self._check_services()
        with closing(scratch.database("CREATE TABLE traces (id PRIMARY KEY) WITHOUT ROWID")) as seen_traces:
            for service in self._services:
                self._read_service(service, seen_traces, add_spans)
        self._files.add_problems(self._problems)

    def _check_services(self) -> None:
        known = self._api.services()
        for service in self._services:
            if service in known:
                continue

            missing = f"Jaeger at {self._api.name} has no service '{service}'"
            if not known:
                raise BadInput(f"{missing}, and no traces at all.")
            shown = known[:_MAX_SERVICES_IN_ERROR]
            if len(known) > len(shown):
                shown.append(f"and {len(known) - len(shown):,} more")
            raise BadInput(wording.printable(f"{missing}. It has: {wording.listed(*shown)}."))

    def _read_service(self, service: str, seen_traces: "Connection", add_spans: AddSpans) -> None:
        def is_new(trace_id: str) -> bool:
            return seen_traces.execute("INSERT OR IGNORE INTO traces VALUES (?)", [trace_id]).rowcount == 1

        windows = [_window_for(each) for each in self._periods]
        cut_windows = []
        while windows:
            window = windows.pop()
            if window.length <= 0:
                continue

            answer = _Answer(service, window, is_new, add_spans)
            self._search(service, window, answer)
            times = answer.match_times
            if len(answer.is_new_by_trace) < self._limit:
                if times:
                    windows.append(answer.older_window())
            elif times and window.length > 1:
                windows += _split(window, times)
            else:
                cut_windows.append(window)

        if cut_windows:
            self._note_cut(service, cut_windows)

    def _search(self, service: str, window: Period, answer: _Answer) -> None:
        while True:
            blocks = self._api.search(service, window, self._limit)
            try:
                DocumentReader(blocks, 1, answer.add_spans, self._problems).read()
                return
            except LimitTooHigh:
                if self._limit <= 2:  # With a limit of 1, every answer would be full.
                    raise
                self._limit = max(self._limit // 2, 2)

    def _note_cut(self, service: str, windows: Sequence[Period]) -> None:
        self._files.skipped.cut_searches += len(windows)
        first_time = period.second_of(min(windows).start)
        self._files.warn(
            f"the search of Jaeger for '{service}' was cut: {self._limit:,} traces or more began at one moment, "
            f"{first_time} {period.zone_name()}, and Jaeger gives no more at once."
        )


def _window_for(wanted: Period) -> Period:
    """Return the times to search for the calls of a period. Elasticsearch looks at each day, so they end tomorrow."""
    start = max(wanted.start - _MARGIN, period.PLAUSIBLE.start)
    end = wanted.end + _MARGIN
    if end > period.PLAUSIBLE.end:
        end = time.time_ns() + period.DAY
    return Period(start, end)


def _split(window: Period, times: Sequence[int]) -> list[Period]:
    """Split a window whose answer was full, at the time of one of its traces.

    Most stores give the newest traces. Then the later part has three quarters of an answer, and needs no more splits.
    """
    middle = max(times[len(times) // 4], window.start + 1)
    return [Period(window.start, middle), Period(middle, window.end)]
