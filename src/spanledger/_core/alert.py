"""Defines `BudgetAlert`, and words an alert for a log and for a chat."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from .budget import TOOL_REPEATS
from .errors import Cause
from .outcome import format_use

VERSION = 1

_REFUSAL_REASONS = {
    "reserved": "calls in flight have reserved what is left",
    "outage": "its store cannot be reached",
    "missing_key": "the work lacks the budget's key",
    "unpriced": "the call has no price",
    "bad_settings": "the settings could not be read",
}

# In a chat these characters make mentions, links and markup. Each is replaced by its full-width form, which looks
# alike and means nothing there.
_FULL_WIDTH_OFFSET = 0xFEE0
_MARKUP_TO_TEXT = {ord(char): ord(char) + _FULL_WIDTH_OFFSET for char in "<>&@`[]*~|:"}


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetAlert:
    """A budget's warning, exhaustion or refusal, as the function given to `instrument(on_budget=...)` receives it.

    Attributes:
        state: `warning` if a share in `warn_at` was reached, `exhausted` if the limit was passed or had no room, and
            `refused` if work was refused for another cause.
        budget: The budget's name. A framework's own limit is named `iteration_limit`.
        per: The budget's scope, such as `turn` or `tenant.id`.
        key: The value that the total is kept for, such as the tenant's id, or None if there is none.
        action: `alert` or `stop`.
        dimension: What the limit counts, such as `cost_usd` or `model_calls`. It is the unit of the next two fields.
        used: The amount that is spent, or None if it is not known.
        max: The limit.
        cause: Why work is refused, as in `BudgetExhausted`, or None if the budget refuses nothing.
        resets_at: When the budget's window ends, in UTC. It is None with no window, and in the state `refused`.
        trace_id: The trace of the work that raised the alert, as 32 hex digits, or None if it has none.
    """

    state: Literal["warning", "exhausted", "refused"]
    budget: str
    per: str
    key: str | None
    action: str
    dimension: str
    used: float | None
    max: float
    cause: Cause | None
    resets_at: datetime | None
    trace_id: str | None

    @property
    def text(self) -> str:
        """The alert in words, on one line. No name in it can mention anyone or add markup to a chat message."""
        return describe(self, _quote_for_chat)

    def to_dict(self) -> dict[str, Any]:
        """Convert the alert to plain values that JSON can hold.

        Returns:
            What the webhook is sent: `version`, which is 1, `text`, and each attribute but `per` and `action`.
        """
        resets_at = self.resets_at.isoformat() if self.resets_at else None
        return {
            "version": VERSION,
            "state": self.state,
            "budget": self.budget,
            "key": self.key,
            "dimension": self.dimension,
            "used": self.used,
            "max": self.max,
            "cause": self.cause,
            "resets_at": resets_at,
            "trace_id": self.trace_id,
            "text": self.text,
        }


def is_of_one_turn(alert: BudgetAlert) -> bool:
    """Return whether an alert is about a limit that each turn or trace has for itself, so that any can raise it."""
    return alert.per in ("turn", "trace") or alert.dimension == TOOL_REPEATS


def describe(alert: BudgetAlert, quote: Callable[[str], str] = repr) -> str:
    """Return an alert in words. `quote` writes the names of the budget and the key, which may be anyone's text."""
    subject = f"Budget {quote(alert.budget)}"
    if alert.key is not None:
        subject += f" for {quote(alert.key)}"
    elif alert.per == "turn":
        subject += " of one turn"
    elif alert.per != "all":
        subject += " for work with no key"
    if alert.dimension == TOOL_REPEATS and alert.per != "turn":
        subject += ", in one turn,"

    if alert.state == "refused":
        return f"{subject} has refused work: {_REFUSAL_REASONS[str(alert.cause)]} ({alert.cause})."

    used = alert.used or 0
    figures = format_use(used, alert.max, alert.dimension)
    if alert.state == "warning":
        share = f" ({used / alert.max:.0%})" if alert.max else ""
        text = f"{subject} has used {figures}{share}."
    elif alert.action == "stop":
        refused = "That turn's further work" if alert.dimension == TOOL_REPEATS else "Further work"
        text = f"{subject} is exhausted: used {figures}. {refused} is refused."
    else:
        text = f"{subject} is exhausted: used {figures}. It only alerts, so the work goes on."

    if alert.resets_at:
        text += f" It resets at {alert.resets_at:%Y-%m-%d %H:%M} UTC."
    return text


def _quote_for_chat(name: str) -> str:
    escaped = repr(name)[1:-1]  # This writes line breaks and other control characters as escapes.
    return f"`{escaped.translate(_MARKUP_TO_TEXT)}`"
