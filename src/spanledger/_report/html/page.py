"""Puts the HTML page together. The page has no script, and loads nothing."""

from collections.abc import Iterator
from importlib.resources import files

from ..._core.prices import Prices
from ..._support.text import counted
from .. import period, wording
from ..findings import WasteFinder, WasteFinding
from ..grouping import ID_KEYS, TIME_KEYS, Grouping
from ..groups import Group, GroupTotals, LeadingGroups
from ..linking import walk
from ..reader import TraceReader
from ..receipt import BY_MODEL, budget_notes, footnotes, losses, turn_outcomes
from ..span import Span
from ..spend import Spend
from ..summary import CostliestTurns, Summary, TurnFigures
from .flame import FlameFrame
from .markup import Content, Markup, tag
from .scale import SpendScale
from .sections import section, table
from .timeline import Timeline

MAX_SERIES = 7  # The style sheet has colours for so many groups.
_MAX_INEXACT_ROWS = 20
_META_TAGS = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_FLAME_LEGEND = Markup('<i class="turn"></i>turn <i class="tool"></i>tool <i class="model"></i>model · click to zoom')


class HtmlReport:
    """A collector of all that the page shows. Add each tree, and then render the page.

    `turns` is the number of rows in each list of turns. `prices` serves to estimate what could be saved.
    """

    def __init__(self, grouping: Grouping, turns: int, prices: Prices) -> None:
        # The charts do not group by time, which has an axis, or by call or trace, as one is too little for a colour.
        names = [name for name in grouping.names if name not in (*TIME_KEYS, *ID_KEYS)]
        self._grouping = grouping.with_names(names or ["model"])
        self._grouping_title = " / ".join(self._grouping.names)

        self._summary = Summary(self._grouping, groups=None, turns=turns)
        self._inexact_calls = GroupTotals(BY_MODEL)
        self._timeline = Timeline(self._grouping)
        self._flame = FlameFrame()
        self._waste = WasteFinder(prices)

    def add(self, root: Span) -> None:
        self._summary.add(root)
        self._flame.add(root)
        self._waste.add(root)
        for span in walk([root]):
            if span.charges:
                self._timeline.add(span)
                if not span.own_spend.exact:
                    self._inexact_calls.add(span)

    def render(self, reader: TraceReader, first_section: Markup | None = None) -> str:
        """Return the whole page, which also tells of the losses and the warnings of `reader`.

        `first_section` is a comparison's chart or one trace, which goes above the rest.
        """
        self._summary.note_losses(reader)
        scale = SpendScale(self._summary.total)

        style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
        title = f"Model spend: {scale.format_size(scale.total)}"
        head = tag("head", _META_TAGS, tag("title", title), tag("style", style))

        content = self._sections(scale) if self._summary.calls else self._no_calls()
        notes = [*budget_notes(self._summary), *reader.files.warnings]
        footer = tag("footer", [tag("p", note) for note in notes])
        body = tag("body", tag("main", first_section, content, footer))

        return "<!doctype html>\n" + tag("html", head, body, lang="en") + "\n"

    def _no_calls(self) -> Iterator[Markup]:
        yield tag("h1", "No model calls were traced.")
        for note in losses(self._summary):
            yield tag("p.muted", note)

    def _sections(self, scale: SpendScale) -> Iterator[Markup]:
        leading = self._summary.groups.leading(MAX_SERIES)
        yield self._header(scale, biggest_group=leading.groups[0])
        yield tag("div.pair.charts", self._ranking_section(scale, leading), self._timeline_section(scale, leading))
        yield section("Where it went", tag("div.flame", self._flame.render(scale)), hint=_FLAME_LEGEND)
        yield self._waste_section(scale)

        turn_sections = []
        for title, turns in self._summary.turn_lists().items():
            if turns.count:
                turn_sections.append(self._turns_section(title, turns, scale))
        yield tag("div.pair", turn_sections)

        yield self._exactness_section(scale)

    def _header(self, scale: SpendScale, biggest_group: Group) -> Markup:
        def biggest_first(leaf: tuple[object, Spend]) -> tuple[object, ...]:
            path, spend = leaf
            return -scale.size(spend), path

        path, spend = min(self._flame.leaves(), key=biggest_first)
        path_labels = [tag("span", tag("small", kind), name) for kind, name in path]
        group_label = self._grouping.label(biggest_group.key)
        return tag(
            "header",
            self._total_box(scale),
            _highlight_box("Biggest cost", path_labels, spend, scale),
            _highlight_box(f"Biggest {self._grouping_title}", group_label, biggest_group.spend, scale),
        )

    def _total_box(self, scale: SpendScale) -> Markup:
        total = scale.total
        caption = "Model spend"
        if self._timeline.first_start:
            first_day = period.whole_day(self._timeline.first_start)
            last_day = period.whole_day(self._timeline.last_start)
            caption += f", {period.Period(first_day.start, last_day.end)}"

        parts = [tag("p.eyebrow", caption), tag("h1", scale.format_size(total))]
        if not (total.exact and self._summary.whole):
            parts.append(tag("a", "not exact", href="#exactness"))
        parts.append(tag("p.muted", wording.listed(wording.calls(total, "model call"), wording.cached_share(total))))
        if self._summary.turns.count:
            parts.append(tag("p.muted", turn_outcomes(self._summary)))
        return tag("div.total", parts)

    def _ranking_section(self, scale: SpendScale, leading: LeadingGroups) -> Markup:
        sizes = [scale.size(group.spend) for group in leading.groups]
        longest_bar = max(*sizes, scale.size(leading.other_spend)) or 1

        def item(label: str, spend: Spend, colour_class: str) -> Markup:
            bar = tag(f"i.{colour_class}", style=f"width:{scale.size(spend) / longest_bar:.1%}")
            return tag(
                "li",
                tag("span.name", label, title=label),
                tag("b", scale.format_size(spend)),
                tag("span.muted", scale.format_share(spend)),
                tag("span.bar", bar),
            )

        items = []
        for index, group in enumerate(leading.groups):
            items.append(item(self._grouping.label(group.key), group.spend, f"s{index}"))
        if leading.other_count:
            items.append(item(counted(leading.other_count, "other"), leading.other_spend, "others"))
        return section(f"By {self._grouping_title}", tag("ol.ranking", items))

    def _timeline_section(self, scale: SpendScale, leading: LeadingGroups) -> Markup:
        chart = None
        if self._timeline.first_start:
            series = [group.key for group in leading.groups]
            chart = self._timeline.render(series, scale)
        return section("Over time", chart, hint=f"for each {self._timeline.unit}, in {period.zone_name()}")

    def _waste_section(self, scale: SpendScale) -> Markup:
        cards = [_waste_card(finding, scale) for finding in self._waste.findings()]
        if cards:
            content = tag("div.cards", cards)
        else:
            message = "No unfinished turn, low cache hit rate, fast growth or repeated tool call was found."
            content = tag("p.muted", message)

        hint = "these can overlap" if len(cards) > 1 else ""
        return section("What to fix", content, hint=hint)

    def _turns_section(self, title: str, turns: CostliestTurns, scale: SpendScale) -> Markup:
        rows = [self._turn_cells(turn, scale) for turn in turns.items]
        hint = ""
        if len(rows) < turns.count:
            hint = f"{len(rows):,} of {turns.count:,}"
        return section(title, table(["Turn and trace", "Outcome", "Cost"], rows), hint=hint)

    def _turn_cells(self, turn: TurnFigures, scale: SpendScale) -> list[Content]:
        trace_id = tag("code", turn.trace_id[: self._summary.id_digits], title=turn.trace_id)
        start = period.minute_of(turn.start) if turn.start else None
        name_cell = [tag("div", turn.name), tag("small", trace_id, " ", tag("time", start))]
        if turn.keys:
            name_cell.append(tag("div", tag("small", wording.keys(turn.keys))))

        outcome_class = "muted" if turn.outcome == "completed" else "trouble"
        outcome_cell = [tag("div", tag(f"span.{outcome_class}", turn.outcome)), tag("small", turn.cause)]

        return [name_cell, outcome_cell, tag("b", scale.format_cost(turn.total))]

    def _exactness_section(self, scale: SpendScale) -> Markup:
        models = self._inexact_calls.by_cost()
        rows = []
        for key, spend, _, _ in models[:_MAX_INEXACT_ROWS]:
            calls = wording.inexact_calls(spend)
            rows.append([BY_MODEL.label(key), calls, f"{spend.tokens:,}", scale.format_cost(spend)])
        by_model = table(["Model", "Calls", "Tokens", "Cost"], rows) if rows else None

        notes = []
        if scale.total.exact and self._summary.whole:
            notes.append("Nothing. Every call has its provider's own token counts, and a price.")
        notes += footnotes(self._summary)
        notes += self._summary.repriced.warnings()
        paragraphs = [tag("p.muted", note) for note in notes]

        hint = ""
        if len(rows) < len(models):
            hint = f"{len(rows)} of {len(models):,} models"
        return section("Estimated or unpriced", [by_model, paragraphs], hint=hint, anchor="exactness")


def _highlight_box(caption: str, name: Content, spend: Spend, scale: SpendScale) -> Markup:
    """Return a box for the header that names one large part of the spend, with its share of the total."""
    figures = tag("p", tag("b", scale.format_size(spend)), f" · {scale.format_share(spend)} of the total")
    return tag("div.answer", tag("p.eyebrow", caption), tag("h2", name), figures)


def _waste_card(finding: WasteFinding, scale: SpendScale) -> Markup:
    saving: list[Content] = []
    if finding.cost:
        if finding.is_upper_bound:
            saving.append(tag("small", "up to "))
        saving.append(scale.format_cost(Spend(cost=finding.cost)))

    items = []
    for example in finding.examples:
        cost = scale.format_cost(Spend(cost=example.cost)) if example.cost else "?"
        items.append(tag("li", tag("span.name", example.subject), tag("b", cost), tag("small", example.detail)))

    return tag(
        "article",
        tag("h4", finding.title),
        tag("p.saving", saving),
        tag("ul", items),
        tag("p.muted", finding.advice),
    )
