"""Spend over time, as stacked columns."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..._core.facts import PICO
from ..grouping import Grouping, Key
from ..period import DAY, HOUR, MINUTE, SECOND, as_datetime
from ..span import Span
from ..spend import Spend
from .markup import Markup, Scale, tag

MAX_COLUMNS = 64

_MONDAY = 4 * DAY  # 1970 began on a Thursday.
# Each is a whole number of the one before it, so that columns can be merged without their calls.
_WIDTHS = {
    SECOND // 100: "10 ms", SECOND // 10: "100 ms", SECOND: "second", 10 * SECOND: "10 seconds", MINUTE: "minute",
    10 * MINUTE: "10 minutes", HOUR: "hour", DAY: "day", 7 * DAY: "week", 28 * DAY: "4 weeks",
    364 * DAY: "52 weeks", 3640 * DAY: "10 years",
}  # fmt: skip


class Timeline:
    """Cost and tokens for each key and column. The columns widen as calls from other times arrive."""

    def __init__(self, grouping: Grouping) -> None:
        self._grouping, self._width = grouping, min(_WIDTHS)
        self.first = self.last = 0
        self._costs: Counter[tuple[int, Key]] = Counter()  # by the column's start and the key
        self._tokens: Counter[tuple[int, Key]] = Counter()

    @property
    def unit(self) -> str:
        return _WIDTHS[self._width]

    def add(self, call: Span) -> None:
        if not call.start:
            return
        self.first, self.last = min(self.first or call.start, call.start), max(self.last, call.start)
        while self._column(self.last) - self._column(self.first) >= MAX_COLUMNS * self._width:
            self._width = min(width for width in _WIDTHS if width > self._width)
            self._costs, self._tokens = self._merged(self._costs), self._merged(self._tokens)
        for key, spend in self._grouping.split(call):
            self._costs[self._column(call.start), key] += spend.cost
            self._tokens[self._column(call.start), key] += spend.tokens

    def render(self, series: Sequence[Key], scale: Scale) -> Markup:
        """`series` have colours of their own, and the other keys share one."""
        places = {key: place for place, key in enumerate(series)}
        columns: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for (start, key), size in (self._costs if scale.by_cost else self._tokens).items():
            columns[start][places.get(key, len(series))] += size
        top = _round_up(max((column.total() for column in columns.values()), default=0))
        labels = [*map(self._grouping.label, series), "Others"]

        def amount(size: int) -> str:
            return scale.amount(Spend(size) if scale.by_cost else Spend(input_tokens=size))

        def column(start: int) -> Markup:
            parts = sorted((+columns[start]).items())
            pieces = (
                tag(
                    f"i.s{place}" if place < len(series) else "i.others",
                    style=f"height:{size / top:.2%}",
                    title=f"{self._name(start)}, {labels[place]}: {amount(size)} of {amount(columns[start].total())}",
                )
                for place, size in parts
            )
            return tag("div", pieces)

        starts = range(self._column(self.first), self.last + 1, self._width)
        ticks = dict.fromkeys(
            [starts[0], starts[len(starts) // 2], starts[-1]] if len(starts) > 4 else [starts[0], starts[-1]]
        )
        marks = (f"${size / PICO:,.12g}" if scale.by_cost else f"{size:,.0f}" for size in (top, top / 2, 0))
        return tag(
            "div.timeline",
            tag("div.y", (tag("span", mark) for mark in marks)),
            tag("div.columns", map(column, starts), role="img", aria_label=f"Spend for each {self.unit}"),
            tag("div.x", (tag("span", self._name(start)) for start in ticks)),
        )

    def _column(self, at: int) -> int:
        return at - (at - _MONDAY) % self._width

    def _merged(self, sizes: Counter[tuple[int, Key]]) -> Counter[tuple[int, Key]]:
        merged: Counter[tuple[int, Key]] = Counter()
        for (start, key), size in sizes.items():
            merged[self._column(start), key] += size
        return merged

    def _name(self, start: int) -> str:
        at = as_datetime(max(start, 0))
        if self._width >= DAY:
            return f"{at:%b} {at.day}" + f", {at.year}" * (self._width > DAY)
        if self._width >= MINUTE:
            return f"{at:%b} {at.day}, {at:%H:%M}"
        return f"{at:%H:%M:%S}" + f".{at.microsecond // 10_000:02}" * (self._width < SECOND)


def _round_up(size: int) -> int:
    """To a figure that reads well on an axis, as does its half."""
    power = 10 ** math.floor(math.log10(max(size, 10)) - 1)
    return int(next(step * power for step in (10, 12, 16, 20, 30, 40, 50, 60, 80, 100) if step * power >= size))
