"""The rows of an export, and the figures and times in them as providers write them and spreadsheets save them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from .._core.facts import PICO
from .._report.bad_input import BadInput
from .._report.period import SECOND
from .._support.parsing import nearest, quote

_NONE = ("", "--", "null", "none")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.]\d{3})+")
_DECORATION = re.compile(r"US\$|USD|[\s$'\u2019]")
_LARGEST, _LAST_SECOND = 10**15, 2**33
_DAYS = (
    "%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y",
    "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
)  # fmt: skip
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass
class Row:
    """Cells by name. Those of nested JSON objects are named by their last key alone."""

    place: str  # for messages
    cells: Mapping[str, object]
    decimal_mark: str | None = "."  # `None` if the file does not show it

    def __contains__(self, name: str) -> bool:
        return name in self.cells

    def text(self, name: str) -> str | None:
        text = str(self.cells.get(name)).strip()
        return None if text.lower() in _NONE else text

    def labels(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.text(name) or "" for name in names)

    def need(self, *names: str) -> None:
        for name in names:
            if name not in self.cells:
                guess = nearest(name, self.cells, 0.85)
                hint = f" Is {guess!r} meant?" if guess else f" It has: {', '.join([*self.cells][:40])}."
                raise BadInput(f"{self.place.rpartition(', ')[0]} has no column {name!r}.{hint}")

    def need_values(self, *names: str) -> None:
        """For figures that must not pass for zero when they are missing."""
        self.need(*names)
        for name in names:
            if self.cells[name] is None or not str(self.cells[name]).strip():
                raise BadInput(f"{self.place}: {name} is empty.")

    def count(self, name: str) -> int:
        """An empty cell is 0. No count has three decimals, so such a mark is between thousands."""
        text = self._bare(name)
        text = re.sub("[,.]", "", text) if _THOUSANDS.fullmatch(text) else self._with_point(text)
        if (number := self._number(name, text)) < 0 or number % 1:
            raise self.error(name, "is not a count")
        return int(number)

    def dollars(self, name: str, *, in_cents: bool = False) -> int:
        """In picodollars."""
        text = self._bare(name)
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) and self.decimal_mark is None:
            raise self.error(name, "could be thousands or decimals. Use the file as it was exported")
        if self.decimal_mark == ",":
            text = text.replace(".", "").replace(",", ".") if "," in text or _THOUSANDS.fullmatch(text) else text
        return round(self._number(name, text.replace(",", "")) * PICO / (100 if in_cents else 1))

    def in_dollars(self, name: str) -> None:
        if (self.text(name) or "usd").lower() != "usd":
            raise self.error(name, "is not US dollars, which the traces are in")

    def unix_time(self, name: str) -> int:
        if "e" in self._bare(name).lower():
            raise self.error(name, "has been rounded, as a spreadsheet does. Use the file as it was exported")
        if not 0 < (seconds := self.count(name)) < _LAST_SECOND:
            raise self.error(name, "is not a time in seconds since 1970")
        return seconds * SECOND

    def error(self, name: str, problem: str) -> BadInput:
        return BadInput(f"{self.place}: {name} {quote(str(self.cells.get(name)))} {problem}.")

    def _bare(self, name: str) -> str:
        return re.sub(r"^\((.*)\)$|^\u2212(.*)", r"-\1\2", _DECORATION.sub("", self.text(name) or "0"))

    def _with_point(self, text: str) -> str:
        """For a count such as `1.234,0`, whose last mark is the decimal one."""
        whole, mark, fraction = text.replace(",", ".").rpartition(".")
        return whole.replace(".", "") + mark + fraction

    def _number(self, name: str, text: str) -> Decimal:
        if not _NUMBER.fullmatch(text) or abs(number := Decimal(text)) > _LARGEST:
            raise self.error(name, "is not a number")
        return number


def decimal_mark(amounts: Iterable[str]) -> str | None:
    """That of a file with these amounts of money."""
    for amount in (_DECORATION.sub("", amount) for amount in amounts):
        found = re.search(r"([,.])\d+(e[-+]?\d+)?\)?$", amount, re.IGNORECASE)
        if found and (len(set(re.findall("[,.]", amount))) > 1 or not _THOUSANDS.fullmatch(amount.strip("-()"))):
            return found[1]
    return None


def times(rows: Sequence[Row], name: str) -> list[int]:
    """Of a whole column, as only that shows whether the day or the month comes first. With no zone they are in UTC."""
    texts = {row.text(name) or "": row for row in rows}
    readings = [_read_all(texts, None)]
    if readings[0] is None:
        readings = [_read_all(texts, day) for day in _DAYS]
    if not (found := [reading for reading in readings if reading is not None]):
        odd = next((text for text in texts if _read(text, None) is None), "")
        raise texts[odd].error(name, "is not a date such as 2031-01-31")
    if differing := [text for text in texts if any(reading[text] != found[0][text] for reading in found)]:
        raise texts[differing[0]].error(name, "may have the day or the month first. Write dates like 2031-01-31")
    return [found[0][row.text(name) or ""] for row in rows]


def _read_all(texts: Iterable[str], day: str | None) -> dict[str, int] | None:
    reading = {}
    for text in texts:
        if (at := _read(text, day)) is None:
            return None
        reading[text] = at
    return reading


def _read(text: str, day: str | None) -> int | None:
    """`day` is a format, or `None` for ISO 8601."""
    for time in _TIMES if day else ("",):
        with suppress(ValueError, OverflowError):
            at = (
                datetime.strptime(text, day + time) if day else datetime.fromisoformat(text.removesuffix("UTC").strip())
            )
            seconds = int(at.replace(tzinfo=at.tzinfo or UTC).timestamp())
            return seconds * SECOND if 0 < seconds < _LAST_SECOND else None
    return None
