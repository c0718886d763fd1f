"""Makes placeholders for the parent spans that are not in the files, because they still run or never arrived."""

import time
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from .period import DAY, MINUTE
from .span import MISSING, RUNNING, ParentLink, Span

_MISSING_NAME = "(span not in the file)"
_RUNNING_TURN_NAME = "(running turn)"
_RUNNING_SPAN_NAME = "(running span)"

# Work is no longer taken to be running if no span of its trace has ended for so long.
_MAX_SILENCE_OF_LIVING_WRITER = DAY
_MAX_SILENCE_OF_UNKNOWN_WRITER = 10 * MINUTE

_Child = Span | ParentLink


def add_placeholders(trace_id: str, spans: dict[str, Span], links: dict[str, ParentLink]) -> None:
    """Add a placeholder to `spans` for each absent parent of a span that says that one of ours is above it.

    Other absent parents are normal, as they can be remote. If one of our own spans is absent, its work has not ended,
    or its span was lost.
    """
    members: list[_Child] = [*spans.values(), *links.values()]
    orphans_by_parent_id: defaultdict[str, list[_Child]] = defaultdict(list)
    for child in members:
        parent_id = child.parent_id
        if not child.depth or parent_id in spans or parent_id in links:
            continue
        if parent_id.strip("0"):  # An id that is empty or all zeros stands for no parent.
            orphans_by_parent_id[parent_id].append(child)
    if not orphans_by_parent_id:
        return

    silence = abs(time.time_ns() - max(member.end for member in members))
    running = []
    for parent_id, orphans in orphans_by_parent_id.items():
        placeholder = Span(
            trace_id=trace_id,
            span_id=parent_id,
            parent_id="",
            name=_MISSING_NAME,
            start=min(orphan.start for orphan in orphans),
            depth=min(orphan.depth for orphan in orphans) - 1,
            kind=MISSING,
            outcome=MISSING,
        )
        spans[parent_id] = placeholder
        if _may_be_running(orphans, silence):
            running.append(placeholder)

    if running:
        _mark_as_running(running)


def _may_be_running(orphans: Sequence[_Child], silence: int) -> bool:
    """Return whether the parent of these spans may yet end. `silence` is the time since a span of its trace ended."""
    writers = {orphan.writer for orphan in orphans}
    if "alive" in writers:
        return silence < _MAX_SILENCE_OF_LIVING_WRITER
    return None in writers and silence < _MAX_SILENCE_OF_UNKNOWN_WRITER


def _mark_as_running(placeholders: list[Span]) -> None:
    """Make the outermost placeholders running turns, and put each other one, such as a tool's, in the latest turn."""
    placeholders.sort(key=attrgetter("start", "span_id"))
    outermost_depth = min(placeholder.depth for placeholder in placeholders)
    turn = next(placeholder for placeholder in placeholders if placeholder.depth == outermost_depth)

    for placeholder in placeholders:
        placeholder.outcome = RUNNING
        placeholder.running = True
        if placeholder.depth == outermost_depth:
            turn = placeholder
            turn.kind = "turn"
            turn.name = _RUNNING_TURN_NAME
            turn.turn_name = _RUNNING_TURN_NAME
        else:
            placeholder.kind = RUNNING
            placeholder.name = _RUNNING_SPAN_NAME
            placeholder.parent_id = turn.span_id
            turn.start = min(turn.start, placeholder.start)
