"""Makes one turn of the parts of a run that paused for approval, and was resumed in another trace or the same one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from .span import RESUMED, ParentLink, Span

_SUSPENDED = "suspended"


class _Part(NamedTuple):
    """The span of a turn that has paused, or that resumes another."""

    start: int
    trace_id: str
    span_id: str


class _Resumption(NamedTuple):
    resumed: _Part
    paused: _Part


class ResumedRuns:
    """Finds which turn resumes which. Add every turn before any other use."""

    def __init__(self) -> None:
        self._paused_by_id: defaultdict[str, set[_Part]] = defaultdict(set)
        self._resumed_by_id: defaultdict[str, set[_Part]] = defaultdict(set)

    def add(self, turn: Span, paused_at: str | None, resumed_from: list[str] | None) -> None:
        part = _Part(turn.start, turn.trace_id, turn.span_id)
        if paused_at:
            self._paused_by_id[paused_at].add(part)
        for pause_id in resumed_from or ():
            self._resumed_by_id[pause_id].add(part)

    @cached_property
    def first_traces(self) -> dict[str, str]:
        """For each trace of a later part, the trace in which its run began."""
        earlier_traces: dict[str, str] = {}

        def first_of(trace_id: str) -> str:
            while trace_id in earlier_traces:
                trace_id = earlier_traces[trace_id]
            return trace_id

        for resumed, paused in self._resumptions:
            first_trace = first_of(paused.trace_id)
            later_trace = first_of(resumed.trace_id)
            if later_trace != first_trace:
                earlier_traces[later_trace] = first_trace
        return {trace_id: first_of(trace_id) for trace_id in earlier_traces}

    def join(self, trace_id: str, spans: dict[str, Span], links: Mapping[str, ParentLink]) -> None:
        """Put each paused part below the part that ends its run. `spans` has those of all the run's traces, by id."""
        resumptions = self._by_first_trace.get(trace_id)
        if not resumptions:
            return

        paused_ids = {resumption.paused.span_id for resumption in resumptions}
        for span in spans.values():
            is_suspended = span.outcome == _SUSPENDED
            if is_suspended and any(each.span_id in paused_ids for each in _upwards(span, spans, links)):
                span.outcome = RESUMED

        for resumed, paused in reversed(resumptions):  # The latest comes first, so that all go directly below it.
            earlier = [span for span in _upwards(spans[paused.span_id], spans, links) if span.kind == "turn"]
            later = [span for span in _upwards(spans[resumed.span_id], spans, links) if span.kind == "turn"]
            if not (earlier and later):  # Another span has the same id.
                continue
            if earlier[-1] is not later[-1] and earlier[-1].outcome in (_SUSPENDED, RESUMED):
                for turn in earlier:
                    turn.outcome = RESUMED
                _put_below(earlier[-1], later[-1])

    @cached_property
    def _resumptions(self) -> list[_Resumption]:
        """Each paused turn with the first turn after it that resumed its pause, in order. A second one is a replay."""
        resumptions = []
        for pause_id, paused_parts in self._paused_by_id.items():
            for paused in paused_parts:
                later = [part for part in self._resumed_by_id.get(pause_id, ()) if part > paused]
                if later:
                    resumptions.append(_Resumption(min(later), paused))
        return sorted(resumptions)

    @cached_property
    def _by_first_trace(self) -> dict[str, list[_Resumption]]:
        by_trace = defaultdict(list)
        for resumption in self._resumptions:
            trace_id = resumption.paused.trace_id
            by_trace[self.first_traces.get(trace_id, trace_id)].append(resumption)
        return by_trace


def _upwards(span: Span, spans: Mapping[str, Span], links: Mapping[str, ParentLink]) -> Iterator[Span]:
    """Yield a span, and then its ancestors from the nearest up. It ends even if the parents form a cycle."""
    node: Span | ParentLink | None = span
    seen = set()
    while node is not None and node.span_id not in seen:
        seen.add(node.span_id)
        if isinstance(node, Span):
            yield node
        node = spans.get(node.parent_id) or links.get(node.parent_id)


def _put_below(earlier: Span, later: Span) -> None:
    """Make one outermost turn a part of another, which then speaks for both."""
    earlier.parent_id = later.span_id
    later.start = min(earlier.start, later.start)
    later.stated_calls += earlier.stated_calls
    later.over_budget |= earlier.over_budget
    later.faulted |= earlier.faulted
    later.handoff_gaps = tuple(sorted({*earlier.handoff_gaps, *later.handoff_gaps}))
    if earlier.keys:
        later.keys = earlier.keys | (later.keys or {})
