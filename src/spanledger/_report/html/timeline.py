"""Builds the chart of spend over time, which has stacked columns."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC

from ..._core.facts import PICO
from ..grouping import Grouping, GroupKey
from ..period import DAY, HOUR, MINUTE, SECOND, as_datetime, on_the_clock
from ..span import Span
from ..spend import Spend
from .markup import Markup, tag
from .scale import SpendScale

MAX_COLUMNS = 64
_MIN_COLUMNS_FOR_MIDDLE_LABEL = 5

_FIRST_MONDAY = 4 * DAY  # 1970 began on a Thursday.
# These are the times that a column can cover. Each is a multiple of the one before it, so that columns can be merged
# without going back to their calls.
_WIDTH_NAMES = {
    SECOND // 100: "10 ms",
    SECOND // 10: "100 ms",
    SECOND: "second",
    10 * SECOND: "10 seconds",
    MINUTE: "minute",
    10 * MINUTE: "10 minutes",
    HOUR: "hour",
    DAY: "day",
    7 * DAY: "week",
    28 * DAY: "4 weeks",
    364 * DAY: "52 weeks",
    3640 * DAY: "10 years",
}
_ROUND_LEADING_DIGITS = (10, 12, 16, 20, 30, 40, 50, 60, 80, 100)

_SizeByColumnAndGroup = Counter[tuple[int, GroupKey]]
"""Cost or tokens, by the start time of a column and the key of a group."""


class Timeline:
    """The cost and tokens of each group in each column of time. The columns widen as calls from other times arrive.

    Columns go by what the zone's clocks show, so that each day has one column whatever its length.
    """

    def __init__(self, grouping: Grouping) -> None:
        self.first_start = 0  # Both times stay 0 until a call with a time is added.
        self.last_start = 0
        self._earliest = 0  # These two are times on the clock, which can go back.
        self._latest = 0
        self._grouping = grouping
        self._column_width = min(_WIDTH_NAMES)
        self._costs: _SizeByColumnAndGroup = Counter()
        self._tokens: _SizeByColumnAndGroup = Counter()

    @property
    def unit(self) -> str:
        """The name of the time that one column covers, such as "hour"."""
        return _WIDTH_NAMES[self._column_width]

    def add(self, call: Span) -> None:
        if not call.start:
            return

        self.first_start = min(self.first_start or call.start, call.start)
        self.last_start = max(self.last_start, call.start)
        shown = on_the_clock(call.start)
        self._earliest = min(self._earliest or shown, shown)
        self._latest = max(self._latest, shown)
        while self._column_of(self._latest) - self._column_of(self._earliest) >= MAX_COLUMNS * self._column_width:
            self._widen_columns()

        column = self._column_of(shown)
        for key, spend in self._grouping.split(call):
            self._costs[column, key] += spend.cost
            self._tokens[column, key] += spend.tokens

    def render(self, series: Sequence[GroupKey], scale: SpendScale) -> Markup:
        """Return the chart. Each group in `series` has a colour of its own, and all other groups share one."""
        index_by_key = {key: index for index, key in enumerate(series)}
        index_of_others = len(series)
        sizes = self._costs if scale.by_cost else self._tokens
        columns: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by start time, then by the series' index
        for (start, key), size in sizes.items():
            columns[start][index_by_key.get(key, index_of_others)] += size

        highest = max((column.total() for column in columns.values()), default=0)
        axis_top = _round_up(highest)
        series_labels = [self._grouping.label(key) for key in series]
        starts = range(self._column_of(self._earliest), self._latest + 1, self._column_width)
        drawn = [self._render_column(start, columns[start], series_labels, axis_top, scale) for start in starts]

        return tag(
            "div.timeline",
            _render_y_axis(axis_top, scale),
            tag("div.columns", drawn, role="img", aria_label=f"Spend for each {self.unit}"),
            self._render_x_axis(starts),
        )

    def _render_column(
        self, start: int, sizes: Counter[int], series_labels: Sequence[str], axis_top: int, scale: SpendScale
    ) -> Markup:
        """Return one stacked column. `sizes` is by the series' index; the index after the last is for the others."""
        column_total = _format_size(sizes.total(), scale)
        pieces = []
        for index, size in sorted(sizes.items()):
            if size <= 0:
                continue
            if index < len(series_labels):
                colour_class = f"s{index}"
                label = series_labels[index]
            else:
                colour_class = "others"
                label = "Others"

            tooltip = f"{self._format_time(start)}, {label}: {_format_size(size, scale)} of {column_total}"
            pieces.append(tag(f"i.{colour_class}", style=f"height:{size / axis_top:.2%}", title=tooltip))
        return tag("div", pieces)

    def _render_x_axis(self, starts: Sequence[int]) -> Markup:
        labelled = [starts[0]]
        if len(starts) >= _MIN_COLUMNS_FOR_MIDDLE_LABEL:
            labelled.append(starts[len(starts) // 2])
        if len(starts) > 1:
            labelled.append(starts[-1])
        return tag("div.x", [tag("span", self._format_time(start)) for start in labelled])

    def _column_of(self, at: int) -> int:
        """Return the start time of the column that holds a time. Weeks start on Mondays."""
        return at - (at - _FIRST_MONDAY) % self._column_width

    def _widen_columns(self) -> None:
        self._column_width = min(width for width in _WIDTH_NAMES if width > self._column_width)
        self._costs = self._merged_into_columns(self._costs)
        self._tokens = self._merged_into_columns(self._tokens)

    def _merged_into_columns(self, sizes: _SizeByColumnAndGroup) -> _SizeByColumnAndGroup:
        merged: _SizeByColumnAndGroup = Counter()
        for (start, key), size in sizes.items():
            merged[self._column_of(start), key] += size
        return merged

    def _format_time(self, start: int) -> str:
        """Format a column's start time, as precisely as the width of the columns needs."""
        at = as_datetime(max(start, 0), UTC)
        if self._column_width > DAY:
            return f"{at:%b} {at.day}, {at.year}"
        if self._column_width == DAY:
            return f"{at:%b} {at.day}"
        if self._column_width >= MINUTE:
            return f"{at:%b} {at.day}, {at:%H:%M}"
        if self._column_width >= SECOND:
            return f"{at:%H:%M:%S}"
        hundredths = at.microsecond // 10_000
        return f"{at:%H:%M:%S}.{hundredths:02}"


def _render_y_axis(axis_top: int, scale: SpendScale) -> Markup:
    labels = []
    for size in (axis_top, axis_top / 2, 0):
        if scale.by_cost:
            labels.append(tag("span", f"${size / PICO:,.12g}"))
        else:
            labels.append(tag("span", f"{size:,.0f}"))
    return tag("div.y", labels)


def _format_size(size: int, scale: SpendScale) -> str:
    spend = Spend(cost=size) if scale.by_cost else Spend(input_tokens=size)
    return scale.format_size(spend)


def _round_up(size: int) -> int:
    """Round up to a figure that reads well on an axis, and whose half does too."""
    second_digit_unit = 10 ** math.floor(math.log10(max(size, 10)) - 1)
    candidates = (digits * second_digit_unit for digits in _ROUND_LEADING_DIGITS)
    return int(next(candidate for candidate in candidates if candidate >= size))
