"""`spanledger run --live` shows each call and tool as it ends, with the running cost and what is left of each cap."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._core.ledger import CHARGE
from .._launch import feeds
from .._launch.live_events import Cap, LiveEvent
from .._report import money, wording
from .._report.charges import app_charges, own_charges
from .._report.span import BudgetEvent
from .._report.spend import NO_SPEND, Spend, add_up
from .live_output import LiveOutput

_MAX_NAME_LENGTH = 80
_GAP = "  "


@contextmanager
def shown(feed: Path) -> Iterator[None]:
    """Show the feed's events on stderr for the length of a `with` block."""
    output = LiveOutput()
    view = LiveView()

    def show(lines: list[bytes]) -> None:
        output.write([view.describe(LiveEvent.from_line(line)) for line in lines])

    try:
        with feeds.followed(feed, show):
            yield
    finally:
        output.close()


class LiveView:
    """Puts each event into a line of text, and keeps the total of all the command's processes."""

    def __init__(self) -> None:
        self._total = NO_SPEND
        self._has_unseen_hosts = False

    def describe(self, event: LiveEvent) -> str:
        """Add an event to the total, and return its line."""
        name = wording.shortened(event.name, _MAX_NAME_LENGTH)
        if event.kind == "unseen":
            self._has_unseen_hosts = True
            return wording.unseen([name])

        parts = [name]
        if event.seconds is not None:
            parts.append(f"{event.seconds:.1f}s")
        if event.outcome != "completed":
            parts.append(_describe_outcome(event))
        if event.usage is not None:
            spend = _spend_of(event)
            self._total = add_up([self._total, spend])
            parts += self._describe_spend(spend)
        if event.caps:
            parts.append("left: " + wording.listed(*map(_describe_cap, event.caps)))
        return _GAP.join(parts)

    def _describe_spend(self, spend: Spend) -> list[str]:
        """Return the parts of a line that give a call's tokens and cost, and the total."""
        parts = []
        if spend.tokens:
            mark = "~" if spend.estimated_calls else ""
            parts.append(f"{mark}{spend.all_input:,} in, {mark}{spend.all_output:,} out")

        decimals = money.decimals_for([spend, self._total])
        parts.append(money.format_cost(spend, decimals))

        total = self._total
        if self._has_unseen_hosts:
            total = total._replace(uncertain_calls=1)  # This marks the cost as one that may leave something out.
        parts.append(f"so far {money.format_cost(total, decimals)}")
        return parts


def _spend_of(event: LiveEvent) -> Spend:
    read_charges = app_charges if event.kind == CHARGE else own_charges
    return add_up(spend for _, spend in read_charges(event.usage or {}))


def _describe_outcome(event: LiveEvent) -> str:
    if event.reason is None:
        return event.outcome
    return f"{event.outcome}: {wording.shortened(event.reason, _MAX_NAME_LENGTH)}"


def _describe_cap(cap: Cap) -> str:
    """Describe what is left of a limit, as in "$4.98 of $5.00 (daily [acme], stop)"."""
    figures = BudgetEvent(
        state=None, name=cap.name, dimension=cap.dimension, action=cap.action, key=cap.key, used=cap.left, max=cap.max
    )
    return wording.budget(figures)
