"""Collects and prints the list of `--turns`, which has a row for each outermost turn."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from . import period, wording
from .cells import figure_cells
from .grouping import Grouping
from .layout import ConsolePrinter, GridRow
from .linking import walk
from .money import decimals_for
from .scratch import TimedRows
from .span import MISSING, Span
from .spend import Spend, SpendSum
from .summary import TurnFigures

CONVERSATION = "conversation"
_OWN_COLUMNS = ("turn", "outcome", "trace")  # Every row has these already.
_MAX_KEYS_SHOWN = 6  # on a terminal
_MAX_KEY_COLUMNS = 256  # in CSV
_MAX_VALUE_LENGTH = 60  # characters, on a terminal

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(TurnFigures).decode


class TurnList:
    """The outermost turns in the order of time. They wait on disk, as there may be millions.

    A turn whose span never arrived is listed too. `extra_keys` gives the keys to show beside a turn's own.
    """

    def __init__(self, extra_keys: Grouping | None) -> None:
        self.count = 0
        self.is_ascii = True  # whether all the turns' text is
        self._extra_keys = extra_keys
        self._rows = TimedRows()
        self._key_counts: Counter[str] = Counter()
        self._outside_turns = SpendSum()

    def add(self, root: Span) -> None:
        stack = [root]
        while stack:
            span = stack.pop()
            if span.kind in ("turn", MISSING):
                self._add_turn(span)
            else:
                self._outside_turns.add(span.own_spend)
                stack += span.children

    def close(self) -> None:
        self._rows.close()

    @property
    def outside_turns(self) -> Spend:
        """The spend of the calls that no row has."""
        return self._outside_turns.value

    def key_columns(self, limit: int = _MAX_KEY_COLUMNS) -> list[str]:
        """Return the keys that get a column after the conversation's: those of `--by`, and the most frequent others."""
        asked_for = self._extra_keys.names if self._extra_keys else ()
        frequent = sorted(self._key_counts, key=lambda key: (-self._key_counts[key], key))
        columns = dict.fromkeys([*asked_for, *frequent[:limit]])
        return [key for key in columns if key not in (CONVERSATION, *_OWN_COLUMNS)]

    def turns(self, skip: int = 0) -> Iterator[TurnFigures]:
        """Yield the turns in the order of time, without the first `skip`."""
        return map(_decode, self._rows.in_order(skip))

    def _add_turn(self, span: Span) -> None:
        turn = TurnFigures.of(span)
        if self._extra_keys is not None:
            turn.keys |= _values_in(span, self._extra_keys)

        self.count += 1
        self._key_counts.update(turn.keys.keys())
        row = _encode(turn)
        self.is_ascii = self.is_ascii and row.isascii()
        self._rows.add(turn.start, row)


def _values_in(turn: Span, grouping: Grouping) -> dict[str, str]:
    """Return the values that a turn's calls have for each key. Several are joined by spaces."""
    keys = [key for span in walk([turn]) if span.charges for key, _ in grouping.split(span)]
    if not keys:
        keys = [grouping.key(turn, None)]

    values_by_name = {}
    for name, values in zip(grouping.names, zip(*keys, strict=True), strict=True):
        distinct = [value for value in dict.fromkeys(values) if value is not None]
        if distinct and name not in _OWN_COLUMNS:
            values_by_name[name] = " ".join(distinct)
    return values_by_name


def show_turns(printer: ConsolePrinter, turn_list: TurnList, *, rows: int, id_digits: int) -> None:
    """Print the latest `rows` turns, one to a line."""
    earlier = max(turn_list.count - rows, 0)
    turns = list(turn_list.turns(skip=earlier))
    if not turns:
        return

    candidates = [CONVERSATION, *turn_list.key_columns(_MAX_KEYS_SHOWN)]
    key_columns = [key for key in candidates if any(key in turn.keys for turn in turns)]
    text_headings = [f"time ({period.zone_name()})", "trace", "turn", "outcome", *key_columns]
    decimals = decimals_for(turn.total for turn in turns)
    grid_rows = [_row(turn, key_columns, id_digits, decimals) for turn in turns]

    title = "Turns"
    if earlier:
        title = f"The latest {len(turns):,} of {turn_list.count:,} turns. --rows shows more, and --csv all."
    headings = [*text_headings, "took", "calls", "tokens in", "out", "cost "]
    printer.grid(title, headings, grid_rows, text_columns=len(text_headings))


def _row(turn: TurnFigures, key_columns: Sequence[str], id_digits: int, decimals: int) -> GridRow:
    outcome = turn.outcome or ""
    if turn.cause:
        outcome += f": {turn.cause}"
    texts = [turn.name, outcome, *(turn.keys.get(key, "") for key in key_columns)]

    cells = [
        period.second_of(turn.start) if turn.start else "",
        turn.trace_id[:id_digits],
        *(wording.shortened(text, _MAX_VALUE_LENGTH) for text in texts),
        "" if turn.duration is None else period.format_duration(turn.duration),
        f"{turn.total.model_calls:,}",
        *figure_cells(turn.total, decimals),
    ]
    return GridRow(cells)
