"""What the middleware and the model calls of one web request tell each other."""

import time
from collections.abc import Callable, Mapping

from opentelemetry.context import create_key

from .._core.errors import BudgetExhausted
from .._core.outcome import COMPLETED, Ending
from .._otel.attributes import as_labels
from .._support.event_loops import current_runner

REQUEST_KEY = create_key("spanledger.web_request")


class WebRequest:
    """The budget keys of one web request, and what its budgets have answered so far."""

    open = True  # whether the app is still handling the request
    superseded = False  # whether the app's own middleware has taken the request over from that of the `[web]` table
    admitted = False  # whether any model call has been let through
    refusal: BudgetExhausted | None = None  # the latest refusal, unless a model call was let through after it
    _has_response = False

    def __init__(self, keys: Mapping[str, object]) -> None:
        self.keys = {name: value for name, value in keys.items() if value is not None}
        self.labels = as_labels(self.keys)
        self.runner = current_runner()
        self.started = time.time_ns()
        self.on_end_callbacks: dict[object, Callable[[Ending], None]] = {}  # each ends what must not outlast it

    def end(self) -> None:
        self.open = False
        while self.on_end_callbacks:
            _, callback = self.on_end_callbacks.popitem()
            callback(COMPLETED)

    def supersede(self) -> None:
        self.superseded = True

    def response_begins(self) -> bool:
        """Record that the start of a response is on its way to the server, and return whether that is news."""
        is_news = not self._has_response
        self._has_response = True
        return is_news

    def call_admitted(self) -> None:
        self.admitted = True
        self.refusal = None

    def refused(self, refusal: BudgetExhausted) -> None:
        self.refusal = refusal
