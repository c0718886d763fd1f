"""Builds HTML. Text and attributes are always escaped, so nothing from a trace can become markup."""

from collections.abc import Iterable
from html import escape

from ..wording import printable, printable_lines, shortened

_MAX_TEXT_LENGTH = 400


class Markup(str):
    """Text that is HTML already, and so is not escaped again."""


Content = str | None | Iterable["Content"]
"""Anything that can go inside an element: plain text, `Markup`, None for nothing, or any nesting of those."""


def tag(name: str, *content: Content, **attributes: str | None) -> Markup:
    """Return an element. `name` may have classes, as in `div.card.wide`.

    In an attribute's name, `_` stands for `-`. An attribute whose value is empty or None is left out.
    """
    element, *classes = name.split(".")
    all_attributes = {"class": " ".join(classes), **attributes}

    start_tag = element
    for key, value in all_attributes.items():
        if value:
            start_tag += f' {key.replace("_", "-")}="{_escape_text(value)}"'
    return Markup(f"<{start_tag}>{_render(content)}</{element}>")


def preformatted(text: str) -> Markup:
    """Return an element that shows all of a text, with its line breaks."""
    return tag("pre", Markup(escape("\n".join(printable_lines(text)))))


def _render(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return _escape_text(content)
    return "".join(map(_render, content))


def _escape_text(text: str) -> str:
    return escape(printable(shortened(text, _MAX_TEXT_LENGTH)))
