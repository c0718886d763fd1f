"""The cost flame graph: spend by turn, then tool, then model."""

from collections.abc import Iterator

from .. import wording
from ..span import Span
from ..spend import Spend, Sum, add_up
from .markup import Markup, Scale, tag

MAX_DEPTH = 8
MAX_NAMES = 2000  # below one frame
_NARROWEST = 0.002  # as a share of the total
_MAX_ABREAST = 24

Name = tuple[str, str]  # a kind of frame, and its name
_NO_TURN, _OTHERS = ("turn", "(outside any turn)"), ("others", "others")


class Frame:
    """All that was spent at one path, such as in one tool of the turns of one name."""

    def __init__(self) -> None:
        self._sum = Sum()
        self._below: dict[Name, Frame] = {}

    @property
    def spend(self) -> Spend:
        return self._sum.value

    def add(self, root: Span) -> None:
        stack: list[tuple[Span, tuple[Name, ...]]] = [(root, ())]
        while stack:
            span, path = stack.pop()
            if len(path) < MAX_DEPTH and span.kind in ("turn", "tool_call"):
                name = ("turn", span.turn_name or "") if span.kind == "turn" else ("tool", span.tool or "")
                path = (*path, name) if path or span.kind == "turn" else (_NO_TURN, name)
            for model, spend in span.charges:
                self._charge([*(path or [_NO_TURN]), ("model", model or "(unknown model)")], spend)
            stack += ((child, path) for child in span.children)

    def _charge(self, path: list[Name], spend: Spend) -> None:
        frame = self
        frame._sum.add(spend)
        for name in path:
            known = name if name in frame._below or len(frame._below) < MAX_NAMES else _OTHERS
            frame = frame._below.get(known) or frame._below.setdefault(known, Frame())
            frame._sum.add(spend)

    def leaves(self, path: tuple[Name, ...] = ()) -> Iterator[tuple[tuple[Name, ...], Spend]]:
        if path and not self._below:
            yield path, self.spend
        for name, frame in self._below.items():
            yield from frame.leaves((*path, name))

    def render(self, scale: Scale) -> Markup | None:
        """The frames below this one. A click zooms in on one, through the style sheet alone."""
        ranked = sorted(self._below.items(), key=lambda item: (-scale.size(item[1].spend), item[0]))
        wide = [item for item in ranked[:_MAX_ABREAST] if scale.share(item[1].spend) >= _NARROWEST] or ranked[:1]
        frames = [self._frame(*name, frame.spend, scale, frame.render(scale)) for name, frame in wide]
        if scale.size(rest := add_up(frame.spend for _, frame in ranked[len(wide) :])):
            frames.append(self._frame("others", wording.count(len(ranked) - len(wide), "other"), rest, scale, None))
        return tag("div.frames", frames) if frames else None

    def _frame(self, kind: str, name: str, spend: Spend, scale: Scale, below: Markup | None) -> Markup:
        figures = f"{scale.amount(spend)} · {scale.percent(spend)}"
        title = wording.listed(f"{name}: {figures}", wording.calls(spend), wording.doubts(spend))
        label = tag(f"div.label.{kind}", tag("b", name), tag("span", figures), title=title, tabindex="0")
        return tag(
            "div.frame", label, below, style=f"--share:{1000 * scale.size(spend) / (scale.size(self.spend) or 1):.1f}"
        )
