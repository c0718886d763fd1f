"""Parses the figures and times in an export's cells, both as providers write them and as spreadsheets save them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from .._core.facts import PICO
from .._report.bad_input import BadInput
from .._report.period import SECOND
from .._support.parsing import nearest, quote

_WORDS_FOR_EMPTY = ("", "--", "null", "none")
_MIN_NAME_SIMILARITY = 0.85
_MAX_COLUMNS_IN_MESSAGE = 40

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?", re.ASCII | re.IGNORECASE)
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.]\d{3})+")  # such as 1,234,567 or 1.234
_AMBIGUOUS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # such as 1,234
_LAST_MARK = re.compile(r"(?P<mark>[,.])\d+(e[-+]?\d+)?\)?$", re.IGNORECASE)
_CURRENCY_AND_SPACING = re.compile(r"US\$|USD|[\s$'\u2019]")
_SPREADSHEET_NEGATIVE = re.compile(r"^\((.*)\)$|^\u2212(.*)")  # in brackets, or after a typographic minus sign
_MAX_NUMBER = 10**15

_MAX_UNIX_SECONDS = 2**33
_DATE_FORMATS = (
    "%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%Y", "%d.%m.%y", "%d-%m-%Y",
    "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
)  # fmt: skip
_TIME_OF_DAY_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass
class ExportRow:
    """One row of a CSV file or one object of an API's page, as cells by name.

    The values in nested JSON objects are named by their last key alone. The methods raise `BadInput` for a bad cell.
    """

    location: str  # for messages: the file's path, a comma, and the place in the file
    cells: Mapping[str, object]
    decimal_mark: str | None = "."  # None if the file does not show which mark it uses

    def __contains__(self, name: str) -> bool:
        return name in self.cells

    def text(self, name: str) -> str | None:
        """Return a cell's text, or None if the cell is missing, is empty, or holds a word such as `null`."""
        text = str(self.cells.get(name)).strip()
        if text.lower() in _WORDS_FOR_EMPTY:
            return None
        return text

    def labels(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the texts of several cells, with an empty string for each that has none."""
        return tuple(self.text(name) or "" for name in names)

    def require_columns(self, *names: str) -> None:
        for name in names:
            if name in self.cells:
                continue

            guess = nearest(name, self.cells, _MIN_NAME_SIMILARITY)
            if guess:
                hint = f"Is {guess!r} meant?"
            else:
                present = list(self.cells)[:_MAX_COLUMNS_IN_MESSAGE]
                hint = f"It has: {', '.join(present)}."
            path = self.location.rpartition(", ")[0]
            raise BadInput(f"{path} has no column {name!r}. {hint}")

    def require_values(self, *names: str) -> None:
        """Check that the cells are there and not blank. Use this for figures that must not pass for zero if missing."""
        self.require_columns(*names)
        for name in names:
            value = self.cells[name]
            if value is None or not str(value).strip():
                raise BadInput(f"{self.location}: {name} is empty.")

    def require_us_dollars(self, name: str) -> None:
        """Check that a cell that names a currency is empty or says USD."""
        currency = self.text(name) or "usd"
        if currency.lower() != "usd":
            raise self.error(name, "is not US dollars, which the traces are in")

    def count(self, name: str) -> int:
        """Parse a cell as a whole number. An empty cell is 0."""
        text = _normalize_count(self._number_text(name))
        number = self._parse_number(name, text)
        if number < 0 or number % 1:
            raise self.error(name, "is not a count")
        return int(number)

    def cost(self, name: str, *, in_cents: bool = False) -> int:
        """Parse a cell that is in dollars, or in cents, and return picodollars. An empty cell is 0."""
        text = self._number_text(name)
        if self.decimal_mark is None and _AMBIGUOUS_COMMA.fullmatch(text):
            raise self.error(name, "could be thousands or decimals. Use the file as it was exported")

        if self.decimal_mark == "," and ("," in text or _GROUPED_THOUSANDS.fullmatch(text)):
            text = text.replace(".", "").replace(",", ".")
        number = self._parse_number(name, text.replace(",", ""))

        units_per_dollar = 100 if in_cents else 1
        return round(number * PICO / units_per_dollar)

    def unix_time(self, name: str) -> int:
        """Parse a cell that is in seconds since 1970, and return nanoseconds."""
        if "e" in self._number_text(name).lower():
            raise self.error(name, "has been rounded, as a spreadsheet does. Use the file as it was exported")

        seconds = self.count(name)
        if not 0 < seconds < _MAX_UNIX_SECONDS:
            raise self.error(name, "is not a time in seconds since 1970")
        return seconds * SECOND

    def date_time(self, name: str) -> int:
        """Parse a cell as a date with an optional time. For the rows of a CSV file, use `parse_date_column`."""
        return parse_date_column([self], name)[0]

    def error(self, name: str, problem: str) -> BadInput:
        """Return the error for a bad cell. In its message, `problem` follows the cell's name and value."""
        value = quote(str(self.cells.get(name)))
        return BadInput(f"{self.location}: {name} {value} {problem}.")

    def _number_text(self, name: str) -> str:
        """Return a cell's text without currency or spacing, and with a plain minus sign if it is negative."""
        text = _CURRENCY_AND_SPACING.sub("", self.text(name) or "0")
        return _SPREADSHEET_NEGATIVE.sub(r"-\1\2", text)

    def _parse_number(self, name: str, text: str) -> Decimal:
        if _NUMBER.fullmatch(text):
            number = Decimal(text)
            if abs(number) <= _MAX_NUMBER:
                return number
        raise self.error(name, "is not a number")


def _normalize_count(text: str) -> str:
    """Return a count without the marks between its thousands, and with a point for any decimal mark."""
    if _GROUPED_THOUSANDS.fullmatch(text):  # No count has three decimals, so all these marks separate thousands.
        return re.sub("[,.]", "", text)

    # In a count such as `1.234,0`, the last mark is the decimal mark.
    whole, point, fraction = text.replace(",", ".").rpartition(".")
    return whole.replace(".", "") + point + fraction


def detect_decimal_mark(amounts: Iterable[str]) -> str | None:
    """Return the decimal mark of a file that has these amounts of money, or None if no amount shows it."""
    for amount in amounts:
        text = _CURRENCY_AND_SPACING.sub("", amount)
        last_mark = _LAST_MARK.search(text)
        if last_mark is None:
            continue

        has_both_marks = "," in text and "." in text
        if has_both_marks or not _GROUPED_THOUSANDS.fullmatch(text.strip("-()")):
            return last_mark["mark"]
    return None


def parse_date_column(rows: Sequence[ExportRow], name: str) -> list[int]:
    """Return the time in each row's cell. A time without a zone is in UTC.

    The column is parsed as a whole, as only that can show whether the day or the month comes first.
    """
    texts = [row.text(name) or "" for row in rows]
    row_by_text = dict(zip(texts, rows, strict=True))

    readings = _possible_readings(list(row_by_text))
    if not readings:
        bad_text = next(text for text in row_by_text if _parse_time(text, date_format=None) is None)
        raise row_by_text[bad_text].error(name, "is not a date such as 2031-01-31")

    time_by_text = readings[0]
    for text, row in row_by_text.items():
        if any(reading[text] != time_by_text[text] for reading in readings):
            raise row.error(name, "may have the day or the month first. Write dates like 2031-01-31")
    return [time_by_text[text] for text in texts]


def _possible_readings(texts: Sequence[str]) -> list[dict[str, int]]:
    """Return the time of each text, once for each format that fits all texts. If ISO 8601 fits, no other is tried."""
    iso_reading = _parse_all_times(texts, date_format=None)
    if iso_reading is not None:
        return [iso_reading]

    readings = []
    for date_format in _DATE_FORMATS:
        reading = _parse_all_times(texts, date_format)
        if reading is not None:
            readings.append(reading)
    return readings


def _parse_all_times(texts: Iterable[str], date_format: str | None) -> dict[str, int] | None:
    """Return the time of each text, or None if any of them is not in this format."""
    time_by_text = {}
    for text in texts:
        at = _parse_time(text, date_format)
        if at is None:
            return None
        time_by_text[text] = at
    return time_by_text


def _parse_time(text: str, date_format: str | None) -> int | None:
    """Return the time in a text, or None if it has none that is plausible. A `date_format` of None is ISO 8601."""
    try:
        if date_format is None:
            at = datetime.fromisoformat(text.removesuffix("UTC").strip())
        else:
            at = _parse_with_any_time_of_day(text, date_format)
        seconds = int(at.replace(tzinfo=at.tzinfo or UTC).timestamp())
    except (ValueError, OverflowError):
        return None

    if not 0 < seconds < _MAX_UNIX_SECONDS:
        return None
    return seconds * SECOND


def _parse_with_any_time_of_day(text: str, date_format: str) -> datetime:
    for time_format in _TIME_OF_DAY_FORMATS:
        try:
            return datetime.strptime(text, date_format + time_format)
        except ValueError:
            continue
    raise ValueError(f"not a date in the format {date_format}")
