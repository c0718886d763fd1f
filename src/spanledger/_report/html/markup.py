"""Builds HTML. Text and attributes are always escaped, so nothing from a trace can become markup."""

from collections.abc import Iterable
from html import escape

from ..._core.facts import PICO
from ..layout import decimals_for, money
from ..spend import Spend
from ..wording import printable

_LONGEST_TEXT = 400


class Markup(str):
    """Text that is HTML already."""


Content = str | None | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: str | None) -> Markup:
    """`name` may have classes, as in `div.card.wide`. An attribute is written with `_` for `-`."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes), **attributes}
    written = "".join(f' {key.replace("_", "-")}="{_text(value)}"' for key, value in given.items() if value)
    return Markup(f"<{name}{written}>{joined(content)}</{name}>")


def joined(content: Content) -> Markup:
    if content is None or isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(_text(content or ""))
    return Markup("".join(map(joined, content)))


def _text(text: str) -> str:
    return escape(printable(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."))


class Scale:
    """Figures for one total: dollars with as many decimals as it needs, and each spend's share of it.

    Where nothing has a cost, shares are of the tokens.
    """

    def __init__(self, total: Spend) -> None:
        self.total, self.by_cost = total, total.cost > 0
        self._decimals = 2 if total.cost >= 5 * PICO else decimals_for([total])

    def size(self, spend: Spend) -> int:
        return spend.cost if self.by_cost else spend.tokens

    def share(self, spend: Spend) -> float:
        return self.size(spend) / (self.size(self.total) or 1)

    def percent(self, spend: Spend) -> str:
        if self.by_cost and spend.cost_usd is None:
            return "?"
        return "<1%" if 0 < self.share(spend) < 0.005 else f"{self.share(spend):.0%}"

    def money(self, spend: Spend) -> str:
        return money(spend, self._decimals)

    def amount(self, spend: Spend) -> str:
        return self.money(spend) if self.by_cost else f"{spend.tokens:,} tokens"
