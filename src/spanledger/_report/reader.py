"""Turns trace files into trees of spans, one trace at a time."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from traceback import clear_frames
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

from msgspec import Raw

from .._otel import names
from . import app_keys, attribute_types, otlp, salvage, scratch, writers
from .bad_input import BadInput
from .details import Content, logged_content, read_details
from .duplicates import OurCallIndex, PolledResponses, drop_relays_of_other_trees, other_calls_with_the_same_ids
from .file_search import FileSearch
from .files import TraceFiles
from .formats.documents import AddSpans
from .ids import describe_bad_id, match_ids
from .linking import link_trees
from .missing import CallSeries, MissingCalls
from .period import ALL_TIME, PLAUSIBLE, Period
from .reprice import Repricer
from .resumed import ResumedRuns
from .selection import Condition, Selection
from .span import GroupValues, ParentLink, Span
from .trace_store import TraceStore
from .traces import assemble

_EARLIEST_TIME = PLAUSIBLE.start
_LATEST_TIME = PLAUSIBLE.end
_ERROR_STATUS_CODES = (2, "STATUS_CODE_ERROR")
_MAX_NAMES_SEEN = 10_000
_MAX_CACHED_RESOURCES = 256
_KB_PER_SPAN = 2

Detail = Literal["all", "tools", "turns"]
"""The spans that trees have beside calls and budget spans: all spans, tools and turns, or turns. Fewer is faster."""

# The spans of these kinds stand between turns and calls, and have no keys of their own.
_INNER_KINDS = ("tool_call", "tool_round", "step", "attempt")
# At each level of detail, a span of these kinds is kept only as a `ParentLink`.
_LINK_ONLY_KINDS = {
    "all": (),
    "tools": ("tool_round", "step", "attempt"),
    "turns": _INNER_KINDS,
}


class _ResourceFacts(NamedTuple):
    """The facts that a report keeps of a resource."""

    service: str
    group_values: GroupValues
    writer: writers.WriterState
    problems: list[str]  # the causes of whatever had to be left out


class Focus(NamedTuple):
    """The trace whose spans get their `details`, by the start of its id, and whether those include content."""

    trace_prefix: str
    with_content: bool


class TraceReader:
    """A reader that collects the spans of any number of trace files, and then yields them as trees, each span once.

    Use it in a `with` block, which removes its temporary databases. `attributes` names the attributes whose values it
    keeps, to group or select by.
    """

    def __init__(
        self,
        attributes: Sequence[str] = (),
        repricer: Repricer | None = None,
        detail: Detail = "all",
        focus: Focus | None = None,
    ) -> None:
        self.files = TraceFiles()
        self.span_count = 0  # the number of distinct spans, known once `trees` has ended
        self.duplicate_count = 0  # the number of further copies of them, known at the same time
        self.missing = MissingCalls()  # known once `trees` has been called
        self.first_start = otlp.LAST_TIME  # the earliest start of any span
        self.last_end = 0  # the latest end of any span
        self.names_seen: set[str] = set()  # attribute names, collected until each of `attributes` has been seen
        self.key_names: set[str] = set()  # the names of the spans' keys

        self._group_attributes = attributes
        self._unseen_attributes = set(attributes)
        self._repricer = repricer
        self._list_prices = Repricer({})
        self._link_only_kinds = _LINK_ONLY_KINDS[detail]
        self._focus = focus
        self._logged_content: dict[tuple[str, str], Content] = {}  # by trace id and span id
        self._store = TraceStore()
        self._series = CallSeries()
        self._polled = PolledResponses()
        self._resumed_runs = ResumedRuns()
        self._our_calls: OurCallIndex | None = None
        self._has_third_party = False
        self._cached_resource = lru_cache(_MAX_CACHED_RESOURCES)(self._read_resource)
        self._raw_resource = Raw(b"null")  # the resource of the spans that are being read
        self._resource = self._cached_resource(b"null")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: TracebackType | None) -> None:
        if isinstance(error, MemoryError):  # The frames hold the spans, and closing and complaining need some room.
            clear_frames(traceback)
            gc.collect()

        self._store.close()
        self._series.close()
        if self._our_calls is not None:
            self._our_calls.close()
        scratch.raise_if_disk_error(error)
        if isinstance(error, MemoryError):
            raise BadInput(self._describe_lack_of_memory()) from None

    def _describe_lack_of_memory(self) -> str:
        if self._store.latest_id is None:
            return "there is not enough memory to read these files."
        return (
            f"there is not enough memory for the trace {self._store.latest_id}. A report holds one whole trace at a "
            f"time, which takes up to {_KB_PER_SPAN} KB a span."
        )

    @property
    def unseen_attributes(self) -> list[str]:
        """The attributes to group by that no span or resource has had so far."""
        return [name for name in self._group_attributes if name in self._unseen_attributes]

    def read(self, path: Path) -> None:
        """Collect the spans of one file. Raise `BadInput` if it is unreadable or in another format."""
        self.files.read(path, self._add_spans)

    def read_all(self, search: FileSearch) -> None:
        """Collect the spans of the files that a search has found. Raise `BadInput` if none of them can be used."""
        self.files.read_all(search, self._add_spans)

    def read_from(self, source: Callable[[AddSpans], None]) -> None:
        """Collect the spans that `source` passes to the callback that it is called with."""
        source(self._add_spans)

    def trace_ids(self) -> Iterator[str]:
        return (trace_id for trace_id, _ in self._store)

    def first_trace_of(self, trace_id: str) -> str:
        """Return the id that the trees of a trace have. The parts of a resumed run all have that of the first."""
        return self._resumed_runs.first_traces.get(trace_id, trace_id)

    def trees(self, *periods: Period, conditions: Sequence[Condition] = ()) -> Iterator[Span]:
        """Return the assembled roots of each trace, in the order of the trace ids. Call this once, after the last file.

        The trees hold only the calls that began in one of `periods`, if any are given, and that meet all `conditions`.
        Unless the detail is "all", the spans of a tree lose their `parent` and `turn` when the next trace is asked for.
        """
        selection = Selection(periods or [ALL_TIME], conditions, self._group_attributes)
        if self._focus is None:  # The calls of other traces are no loss to a report on one.
            self.missing = self._series.missing_in(selection.periods, self.first_start)
        return self._assembled_roots(selection)

    def _assembled_roots(self, selection: Selection) -> Iterator[Span]:
        if self._has_third_party:
            self._our_calls = OurCallIndex(self._our_model_calls())

        first_traces = self._resumed_runs.first_traces
        joined_traces = set(first_traces.values())
        for trace_id, trace in self._store.merged(first_traces):
            spans = {span.span_id: span for span in reversed(trace.spans)}  # The first copy of each span wins.
            if len(spans) < len(trace.spans):
                spans |= other_calls_with_the_same_ids(trace.spans, spans)
            links = {link.span_id: link for link in trace.links if link.span_id not in spans}

            distinct_count = len(spans) + len(links)
            self.span_count += distinct_count
            self.duplicate_count += len(trace.spans) + len(trace.links) - distinct_count
            if not selection.is_all_time:
                for span in spans.values():
                    if span.charges and not PLAUSIBLE.contains(span.start):
                        self.files.skipped.undated_calls += 1

            if self._logged_content:
                self._add_logged_content(trace.spans)

            self._resumed_runs.join(trace_id, spans, links)
            trees = link_trees(trace_id, spans, links)
            if len(trees) > 1:
                drop_relays_of_other_trees(trees)
            for tree in trees:
                root = assemble(tree, self._our_calls, self._polled, selection)
                if trace_id in joined_traces:
                    for span in tree:
                        span.trace_id = trace_id
                if root is not None:
                    yield root

            if self._link_only_kinds:
                # Break the reference cycles, so that the spans are freed without a run of the garbage collector.
                for span in spans.values():
                    span.parent = None
                    span.turn = None

    def _add_logged_content(self, spans: Sequence[Span]) -> None:
        for span in spans:
            if span.details is not None:
                span.details.content |= self._logged_content.get((span.trace_id, span.span_id), {})

    def _our_model_calls(self) -> Iterator[Span]:
        for _, trace in self._store:
            for span in trace.spans:
                if span.kind == "model_call":
                    yield span

    def _add_spans(self, request: otlp.ExportRequest, problems: list[str]) -> int:
        """Store the spans of an export request, and return how many were usable."""
        if self._focus is not None and self._focus.with_content and request.resource_logs:
            for trace_id, span_id, content in logged_content(request.resource_logs):
                if trace_id.startswith(self._focus.trace_prefix):
                    self._logged_content[trace_id, span_id] = content

        added = 0
        for resource_spans in request.resource_spans or ():
            if resource_spans.resource != self._raw_resource:  # To compare is quicker than to look up.
                self._raw_resource = resource_spans.resource
                self._resource = self._cached_resource(bytes(self._raw_resource))
            for scope_spans in resource_spans.scope_spans or ():
                for raw in scope_spans.spans or ():
                    added += self._add_span(raw, scope_spans.scope, problems)
        return added

    def _add_span(self, raw: otlp.RawSpan, scope: otlp.InstrumentationScope | None, problems: list[str]) -> bool:
        """Store a span of the current resource, in full or as a `ParentLink`, and return whether it was usable.

        This runs for every span in the files, so its steps are not split into further calls.
        """
        ids = f"{raw.trace_id} {raw.span_id} {raw.parent_span_id or ''}".lower()
        if not match_ids(ids):
            problems.append(describe_bad_id(raw))
            ids = f"{raw.trace_id} {raw.span_id} ".lower()  # If only the parent id is bad, do without it.
            if not match_ids(ids):
                return False  # Without ids of its own, a span could not be told from a copy of it.
        trace_id, span_id, parent_id = ids.split(" ")

        end = raw.end_time_unix_nano or 0
        start = raw.start_time_unix_nano or end
        if _EARLIEST_TIME <= start < self.first_start and start < _LATEST_TIME:
            self.first_start = start
        if self.last_end < end < _LATEST_TIME:
            self.last_end = end

        attributes = otlp.as_dict(raw.attributes)
        kind = attributes.get(names.KIND)
        if kind == "totals":
            self._add_running_totals(attributes, start, end, None, problems)
            return True

        trace = self._store.reserve(trace_id)
        resource_facts = self._resource
        writer = resource_facts.writer
        depth = attributes.get(names.DEPTH)
        if type(depth) is not int:
            depth = 1 if depth else 0
        if names.JOINED in attributes:  # Its parent is in another process, whose spans may well be in another file.
            depth = 0

        group_values = None
        if self._group_attributes:
            if kind == "step" and raw.name:  # Calls in older files do not name their step.
                attributes.setdefault(names.STEP, raw.name.removeprefix("step "))
            group_values = self._group_values(attributes)

        # A span with a value to group by is kept in full at any detail, as the calls below it inherit the value.
        if not group_values and kind in self._link_only_kinds:
            trace.links.append(ParentLink(span_id, parent_id, start, end, depth, writer))
            return True

        cleared_names: Sequence[str] = ()
        if names.KIND in attributes:
            cleared_names = attribute_types.clear_bad_values(attributes)

        span = Span(trace_id, span_id, parent_id, raw.name or "(no name)", start, end, depth, writer, group_values)
        span.service = resource_facts.service
        span.resource_group_values = resource_facts.group_values
        has_error = raw.status is not None and raw.status.code in _ERROR_STATUS_CODES
        span.read_attributes(attributes, error=has_error)

        if names.RUNNING_TOTALS in attributes:
            own_cost = span.own_spend.cost if span.charges else None
            self._add_running_totals(attributes, start, end, own_cost, problems)
        if span.kind not in _INNER_KINDS:
            span.keys = app_keys.read_keys(attributes)
            if span.keys and len(self.key_names) < _MAX_NAMES_SEEN:
                self.key_names.update(span.keys)
        if self._focus is not None and trace_id.startswith(self._focus.trace_prefix):
            span.details = read_details(raw, attributes, with_content=self._focus.with_content)

        if cleared_names or resource_facts.problems:
            problems.extend(map(salvage.wrong_type, cleared_names))
            problems.extend(resource_facts.problems)
            if any(name in attribute_types.SPEND_TYPES for name in cleared_names):
                span.mark_usage_unknown()

        # Only a report with all detail needs the app's own spans in full.
        if self._link_only_kinds and not (span.kind or span.charges or group_values or span.keys):
            trace.links.append(ParentLink(span_id, parent_id, start, end, depth, writer))
            return True

        if self._repricer is not None:
            first_release = scope is not None and scope.name == names.SCOPE and not scope.version
            self._repricer.reprice(span, attributes, problems, first_release=first_release)
        elif span.third_party:
            self._list_prices.price_third_party(span, attributes)
        if span.kind == "turn" and (names.PAUSED_AT in attributes or names.RESUMED_FROM in attributes):
            self._resumed_runs.add(span, attributes.get(names.PAUSED_AT), attributes.get(names.RESUMED_FROM))
        if span.third_party:
            self._has_third_party = True
        elif span.response_id:
            self._polled.add(span)
        trace.spans.append(span)
        return True

    def _add_running_totals(
        self, attributes: Mapping[str, Any], start: int, end: int, own_cost: int | None, problems: list[str]
    ) -> None:
        if not self._series.add(attributes.get(names.RUNNING_TOTALS), start, end, own_cost):
            problems.append(salvage.wrong_type(names.RUNNING_TOTALS))

    def _read_resource(self, raw: bytes) -> _ResourceFacts:
        problems: list[str] = []
        attributes = salvage.resource_attributes(raw, problems)
        service = str(attributes.get("service.name"))
        writer = writers.state_of(attributes.get(names.PROCESS))
        return _ResourceFacts(service, self._group_values(attributes), writer, problems)

    def _group_values(self, attributes: Mapping[str, Any]) -> GroupValues:
        """Return the values to group by, as text, and note which attribute names have been seen."""
        if self._unseen_attributes:
            self._unseen_attributes.difference_update(attributes)
            if len(self.names_seen) < _MAX_NAMES_SEEN:
                self.names_seen.update(attributes)

        if attributes.keys().isdisjoint(self._group_attributes):
            return None
        return tuple([app_keys.as_text(attributes.get(name)) for name in self._group_attributes])
