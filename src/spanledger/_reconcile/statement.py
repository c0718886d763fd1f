"""Joins the exports of one provider and measure into a statement, in which nothing counts twice."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from .._report.bad_input import BadInput
from .._report.period import ALL_TIME, Period, whole_day
from .bill import PROVIDER_NAMES, BilledLine, BillMeasure, ProviderExport, model_key

_MEASURE_TITLES = {"tokens": "usage", "embeddings": "usage of embeddings", "cost": "cost"}

_LineKey = tuple[Period, tuple[str, ...]]
"""A line's period and labels, which are all that we have to recognise the same line in another export."""


class _BucketShape(NamedTuple):
    """A period for which an export has lines, and the way in which that export groups them."""

    period: Period
    source: str
    by_model: bool


class BillingStatement:
    """All that a provider's exports say of one measure, and the time that they cover.

    A bucket is a period for which the exports have one figure, such as a day or an hour. The constructor raises
    `BadInput` if the exports contradict each other or would count something twice.
    """

    def __init__(self, provider: str, measure: BillMeasure, exports: Sequence[ProviderExport]) -> None:
        self.provider = provider
        self.measure = measure
        self.title = f"{PROVIDER_NAMES[provider]}'s {_MEASURE_TITLES[measure]}"
        self.notes = [note for export in exports for note in export.notes]

        self._check_overlaps(exports)
        self._check_last_page(exports)
        self.lines = self._distinct_lines(exports)

        self.model_keys = {model_key(line.model) for line in self.lines if line.model}
        if self.lines and not self.model_keys:
            self.notes.append(f"{self.title} names no model, so all are compared together. Group the export by model.")

        # Rounding by this much can make a small row vanish from the export altogether.
        self.max_rounding = max((line.rounding for line in self.lines), default=0)
        self.periods = _covered_periods(exports)  # in order, with gaps between them
        self._buckets = sorted(set(_listed_periods(exports)))

    def covers(self, at: int) -> bool:
        return _period_containing(self.periods, at) is not None

    def day_of(self, at: int) -> Period:
        """Return the day that holds a time, or the time's bucket if that reaches beyond the day."""
        day = whole_day(at)
        bucket = self.bucket_at(at)
        if day.start <= bucket.start and bucket.end <= day.end:
            return day
        return bucket

    def bucket_at(self, at: int) -> Period:
        """Return the bucket that holds a time. If there is none, return a period of just that nanosecond."""
        bucket = _period_containing(self._buckets, at)
        if bucket is None:
            return Period(at, at + 1)
        return bucket

    def check_period_bounds(self, within: Period) -> None:
        """Raise `BadInput` if the period of `--since` and `--until` starts or ends inside a bucket."""
        for option, at in (("--since", within.start), ("--until", within.end)):
            bucket = self.bucket_at(at)
            if bucket.start != at:
                raise BadInput(
                    f"{option} falls inside {bucket}, for which {self.title} has one figure. Move it to an end of that."
                )

    def _check_overlaps(self, exports: Sequence[ProviderExport]) -> None:
        """Raise `BadInput` if exports have lines for the same time that are grouped in different ways."""
        export_by_shape: dict[_BucketShape, ProviderExport] = {}
        for export in exports:
            by_model = any(line.model for line in export.lines)
            for period in {line.period for line in export.lines}:
                export_by_shape[_BucketShape(period, export.source, by_model)] = export

        for earlier, later in pairwise(sorted(export_by_shape)):
            if not earlier.period.overlaps(later.period):
                continue

            earlier_path = export_by_shape[earlier].path
            later_path = export_by_shape[later].path
            # The pages in one file may differ in whether they name models.
            if earlier_path == later_path and earlier.period == later.period and earlier.source == later.source:
                continue
            raise BadInput(
                f"{earlier_path} and {later_path} both have {self.title} for {later.period}, but not grouped alike, "
                "so it would count twice. Give one of them."
            )

    def _check_last_page(self, exports: Sequence[ProviderExport]) -> None:
        """Add a note if the last page is missing, or raise `BadInput` if any period's figures could then be short."""
        if not all(export.has_more for export in exports):
            return

        problem = f"{exports[-1].path} says has_more, but no file has the last page of {self.title}."
        if not exports[-1].pages_by_time:
            raise BadInput(f"{problem} Its rows are not in the order of time, so every page is needed.")
        self.notes.append(problem)

    def _distinct_lines(self, exports: Sequence[ProviderExport]) -> list[BilledLine]:
        """Return the lines of all exports, without those that repeat the lines of an earlier file or page.

        Lines that look alike within one export all count.
        """
        advice = "For files of different projects or keys, group the exports by those too."
        kept_by_key: dict[_LineKey, list[BilledLine]] = {}
        first_export_by_key: dict[_LineKey, ProviderExport] = {}
        for export in exports:
            for key, lines in _lines_by_key(export).items():
                if key not in kept_by_key:
                    kept_by_key[key] = lines
                    first_export_by_key[key] = export
                    continue

                earlier = first_export_by_key[key]
                if lines == kept_by_key[key]:
                    self.notes.append(f"{export.path} repeats rows of {earlier.path}, which count once. {advice}")
                elif _may_be_pages_of_one_query(earlier, export):
                    kept_by_key[key] += lines  # The query is grouped by a column that we do not know.
                else:
                    raise BadInput(
                        f"{earlier.path} and {export.path} give different figures for the same row of "
                        f"{lines[0].period}. Of two exports of the same, give only the later. {advice}"
                    )
        return [line for lines in kept_by_key.values() for line in lines]


def statements(exports: Sequence[ProviderExport]) -> list[BillingStatement]:
    """Return one statement for each provider and measure that the exports have. Raise `BadInput` if there is none."""
    exports_by_kind: defaultdict[tuple[str, BillMeasure], list[ProviderExport]] = defaultdict(list)
    empty_pages = []
    for export in exports:
        if export.measure:
            exports_by_kind[export.provider, export.measure].append(export)
        else:
            empty_pages.append(export)
    if not exports_by_kind:
        raise BadInput(f"{exports[0].path} has no usage or cost in it, and so does not say what it counts.")

    found = []
    for (provider, measure), pages in sorted(exports_by_kind.items()):
        further_pages = [empty_page for empty_page in empty_pages if _may_continue(empty_page, pages)]
        found.append(BillingStatement(provider, measure, pages + further_pages))
    return found


def _may_continue(empty_page: ProviderExport, pages: Sequence[ProviderExport]) -> bool:
    """Return whether a page without rows, which does not say what it counts, may belong with `pages`.

    It must have the same source as one of them, and be of another time than all of them.
    """
    if not any(page.provider == empty_page.provider and page.source == empty_page.source for page in pages):
        return False
    return set(empty_page.periods).isdisjoint(_listed_periods(pages))


def _may_be_pages_of_one_query(first: ProviderExport, second: ProviderExport) -> bool:
    """Return whether two exports may be pages of one query, each with some of one period's rows."""
    if first.pages_by_time:
        return False
    return (first.has_more or second.has_more) and first.refreshed_at == second.refreshed_at


def _lines_by_key(export: ProviderExport) -> dict[_LineKey, list[BilledLine]]:
    lines_by_key: defaultdict[_LineKey, list[BilledLine]] = defaultdict(list)
    for line in export.lines:
        lines_by_key[line.period, line.labels].append(line)
    return lines_by_key


def _listed_periods(exports: Sequence[ProviderExport]) -> list[Period]:
    return [period for export in exports for period in export.periods]


def _covered_periods(exports: Sequence[ProviderExport]) -> list[Period]:
    """Return the time that the exports cover, up to their last refresh, with periods that touch merged into one."""
    periods = _listed_periods(exports)

    # An export that omits its idle periods also covers the gaps between those that it lists.
    sparse_periods = _listed_periods([export for export in exports if not export.lists_idle_periods])
    if sparse_periods:
        first_start = min(period.start for period in sparse_periods)
        last_end = max(period.end for period in sparse_periods)
        periods.append(Period(first_start, last_end))

    refreshed_at = max((export.refreshed_at or ALL_TIME.end for export in exports), default=0)
    merged: list[Period] = []
    for start, end in sorted(periods):
        if start >= refreshed_at:
            break
        if merged and start <= merged[-1].end:
            previous = merged.pop()
            start = previous.start
            end = max(previous.end, end)
        merged.append(Period(start, min(end, refreshed_at)))
    return merged


def _period_containing(sorted_periods: Sequence[Period], at: int) -> Period | None:
    started_count = bisect_right(sorted_periods, at, key=attrgetter("start"))
    if not started_count:
        return None

    last_started = sorted_periods[started_count - 1]
    return last_started if last_started.contains(at) else None
