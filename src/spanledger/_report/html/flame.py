"""Builds the cost flame graph, which splits spend by turn, then by tool, then by model."""

from collections.abc import Iterator

from ..._support.text import counted
from .. import wording
from ..span import Span
from ..spend import Spend, SpendSum, add_up
from .markup import Markup, tag
from .scale import SpendScale

MAX_DEPTH = 8  # of turns and tools
MAX_CHILDREN = 2000  # So many names are told apart below one frame. Any further names share a frame.
_MAX_CHILDREN_SHOWN = 24
_MIN_SHARE_SHOWN = 0.002  # of the page's total

FrameKey = tuple[str, str]
"""A frame's kind (`turn`, `tool`, `model` or `others`) and its name. It is a plain tuple, for speed."""
FramePath = tuple[FrameKey, ...]

_NO_TURN = ("turn", wording.OUTSIDE_ANY_TURN)
_OTHERS = ("others", "others")


class FlameFrame:
    """One box of the flame graph, with all that was spent at its path, such as in one tool of the turns of one name.

    Trees are added to the root frame, which stands for the whole graph and has no box of its own.
    """

    def __init__(self) -> None:
        self._sum = SpendSum()
        self._children: dict[FrameKey, FlameFrame] = {}

    @property
    def spend(self) -> Spend:
        return self._sum.value

    def add(self, root: Span) -> None:
        stack: list[tuple[Span, FramePath]] = [(root, ())]
        while stack:
            span, path = stack.pop()
            if span.kind == "turn" and len(path) < MAX_DEPTH:
                path += (("turn", span.turn_name or ""),)
            elif span.kind == "tool_call" and len(path) < MAX_DEPTH:
                path = path or (_NO_TURN,)
                path += (("tool", span.tool or ""),)

            for model, spend in span.charges:
                caller_path = path or (_NO_TURN,)
                model_key = ("model", model or wording.UNKNOWN_MODEL)
                self._add_spend((*caller_path, model_key), spend)

            for child in span.children:
                stack.append((child, path))

    def _add_spend(self, path: FramePath, spend: Spend) -> None:
        """Add spend to this frame and to each frame along `path`, creating those that are new."""
        frame = self
        frame._sum.add(spend)
        for key in path:
            children = frame._children
            if key not in children:
                if len(children) >= MAX_CHILDREN:
                    key = _OTHERS
                children.setdefault(key, FlameFrame())
            frame = children[key]
            frame._sum.add(spend)

    def leaves(self, path: FramePath = ()) -> Iterator[tuple[FramePath, Spend]]:
        """Yield the path and the spend of each frame that has no children. `path` is this frame's own."""
        if path and not self._children:
            yield path, self.spend
        for key, child in self._children.items():
            yield from child.leaves((*path, key))

    def render(self, scale: SpendScale) -> Markup | None:
        """Return the boxes of all frames below this one. A click zooms in on a box, through the style sheet alone."""
        spends = {key: child.spend for key, child in self._children.items()}
        ranked = sorted(spends, key=lambda key: (-scale.size(spends[key]), key))
        shown = [key for key in ranked[:_MAX_CHILDREN_SHOWN] if scale.share(spends[key]) >= _MIN_SHARE_SHOWN]
        if not shown:
            shown = ranked[:1]

        boxes = []
        for key in shown:
            boxes_below = self._children[key].render(scale)
            boxes.append(self._render_child(key, spends[key], scale, boxes_below))

        hidden = ranked[len(shown) :]
        hidden_spend = add_up(spends[key] for key in hidden)
        if scale.size(hidden_spend):
            others_key = ("others", counted(len(hidden), "other"))
            boxes.append(self._render_child(others_key, hidden_spend, scale, boxes_below=None))

        return tag("div.frames", boxes) if boxes else None

    def _render_child(self, key: FrameKey, spend: Spend, scale: SpendScale, boxes_below: Markup | None) -> Markup:
        kind, name = key
        figures = f"{scale.format_size(spend)} · {scale.format_share(spend)}"
        tooltip = wording.listed(f"{name}: {figures}", wording.calls(spend), wording.inexact_calls(spend))
        label = tag(f"div.label.{kind}", tag("b", name), tag("span", figures), title=tooltip, tabindex="0")

        thousandths_of_parent = 1000 * scale.size(spend) / (scale.size(self.spend) or 1)
        return tag("div.frame", label, boxes_below, style=f"--share:{thousandths_of_parent:.1f}")
