"""Builds the frames that the parts of the page share: sections and tables."""

from collections.abc import Sequence

from .markup import Content, Markup, tag


def section(title: str, content: Content, *, hint: Content = "", anchor: str | None = None) -> Markup:
    """Return a section of the page. `hint` is small print beside its title."""
    small_print = tag("small", hint) if hint else None
    return tag("section", tag("h3", title, small_print), content, id=anchor)


def table(headings: Sequence[str], rows: Sequence[Sequence[Content]]) -> Markup:
    heading_row = tag("tr", [tag("th", heading) for heading in headings])
    body_rows = []
    for row in rows:
        body_rows.append(tag("tr", [tag("td", cell) for cell in row]))
    return tag("table", tag("thead", heading_row), tag("tbody", body_rows))
