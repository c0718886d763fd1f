"""Joins the exports of one provider and measure, so that nothing in them counts twice."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter

from .._report.bad_input import BadInput
from .._report.period import ALL_TIME, DAY, Period
from .bill import PROVIDERS, Export, Line, Measure, model_key

_TITLES = {"tokens": "usage", "embeddings": "usage of embeddings", "cost": "cost"}


class Statement:
    """All that a provider says of one measure, and the time that it covers."""

    def __init__(self, provider: str, measure: Measure, exports: Sequence[Export]) -> None:
        self.provider, self.measure, self.title = provider, measure, f"{PROVIDERS[provider]}'s {_TITLES[measure]}"
        self.notes = [note for export in exports for note in export.notes]
        self._refuse_overlaps(exports)
        self._check_pages(exports)
        self.lines = self._distinct_lines(exports)
        self.models = {model_key(line.model) for line in self.lines if line.model}
        if self.lines and not self.models:
            self.notes.append(f"{self.title} names no model, so all are compared together. Group the export by model.")
        self.rounding = max((line.rounding for line in self.lines), default=0)  # which can hide a whole small row
        self._buckets = sorted({period for export in exports for period in export.periods})
        self.periods = self._covered(exports)

    def covers(self, at: int) -> bool:
        return _containing(self.periods, at) is not None

    def day_of(self, at: int) -> Period:
        """Or the longer period of the export's that it is in."""
        day, bucket = Period(at - at % DAY, at - at % DAY + DAY), self.bucket_at(at)
        return day if day.start <= bucket.start and bucket.end <= day.end else bucket

    def bucket_at(self, at: int) -> Period:
        return _containing(self._buckets, at) or Period(at, at + 1)

    def refuse_cuts(self, within: Period) -> None:
        for option, at in (("--since", within.start), ("--until", within.end)):
            if (bucket := self.bucket_at(at)).start != at:
                raise BadInput(
                    f"{option} falls inside {bucket}, for which {self.title} has one figure. Move it to an end of that."
                )

    def _refuse_overlaps(self, exports: Sequence[Export]) -> None:
        shaped = {
            (p, e.source, any(line.model for line in e.lines)): e
            for e in exports
            for p in {ln.period for ln in e.lines}
        }
        for (one, first), (other, second) in pairwise(sorted(shaped.items(), key=lambda item: item[0])):
            if one[0].overlaps(other[0]) and (one[:2] != other[:2] or first.path != second.path):
                raise BadInput(
                    f"{first.path} and {second.path} both have {self.title} for {other[0]}, but not grouped alike, "
                    "so it would count twice. Give one of them."
                )

    def _check_pages(self, exports: Sequence[Export]) -> None:
        if all(export.has_more for export in exports):
            problem = f"{exports[-1].path} says has_more, but no file has the last page of {self.title}."
            if not exports[-1].pages_by_time:
                raise BadInput(f"{problem} Its rows are not in the order of time, so every page is needed.")
            self.notes.append(problem)

    def _distinct_lines(self, exports: Sequence[Export]) -> list[Line]:
        """Two rows of one file can look alike. A file or a page that repeats another's rows adds nothing."""
        known: dict[object, tuple[Export, list[Line]]] = {}
        for export in exports:
            alike: defaultdict[object, list[Line]] = defaultdict(list)
            for line in export.lines:
                alike[line.period, line.labels].append(line)
            for key, lines in alike.items():
                earlier, same = known.setdefault(key, (export, lines))
                if same is lines:
                    continue
                advice = "For files of different projects or keys, group the exports by those too."
                if same == lines:
                    self.notes.append(f"{export.path} repeats rows of {earlier.path}, which count once. {advice}")
                elif _same_query(earlier, export):
                    same += lines  # They differ in a group that we do not know.
                else:
                    raise BadInput(
                        f"{earlier.path} and {export.path} give different figures for the same row of "
                        f"{lines[0].period}. Of two exports of the same, give only the later. {advice}"
                    )
        return [line for _, lines in known.values() for line in lines]

    def _covered(self, exports: Sequence[Export]) -> list[Period]:
        periods = [period for export in exports for period in export.periods]
        if sparse := [period for export in exports if not export.lists_idle_periods for period in export.periods]:
            periods.append(Period(min(period.start for period in sparse), max(period.end for period in sparse)))
        stop = max((export.refreshed_at or ALL_TIME.end for export in exports), default=0)
        merged: list[Period] = []
        for start, end in sorted(period for period in periods if period.start < stop):
            if merged and start <= merged[-1].end:
                start, end = merged[-1].start, max(merged.pop().end, end)
            merged.append(Period(start, min(end, stop)))
        return merged


def statements(exports: Sequence[Export]) -> list[Statement]:
    groups: defaultdict[tuple[str, Measure], list[Export]] = defaultdict(list)
    for export in exports:
        if export.measure:
            groups[export.provider, export.measure].append(export)
    if not groups:
        raise BadInput(f"{exports[0].path} has no usage or cost in it, and so does not say what it counts.")
    idle = [export for export in exports if not export.measure]
    return [
        Statement(*key, [*pages, *(page for page in idle if _continues(page, pages))])
        for key, pages in sorted(groups.items())
    ]


def _continues(idle: Export, pages: Sequence[Export]) -> bool:
    """A page with no rows does not say what it counts. It can only be one of these if it is of another time."""
    if not any((page.provider, page.source) == (idle.provider, idle.source) for page in pages):
        return False
    return set(idle.periods).isdisjoint(period for page in pages for period in page.periods)


def _same_query(one: Export, other: Export) -> bool:
    """Whether they may be two pages of it, each with some of one period's rows."""
    return not one.pages_by_time and (one.has_more or other.has_more) and one.refreshed_at == other.refreshed_at


def _containing(periods: Sequence[Period], at: int) -> Period | None:
    index = bisect_right(periods, at, key=attrgetter("start"))
    return periods[index - 1] if index and periods[index - 1].has(at) else None
