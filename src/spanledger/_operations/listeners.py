"""Lets the layers above, such as the launcher and the pytest plugin, hear what happens in this process."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.trace import TracerProvider

from .._core.budget import Budget
from .._core.ledger import Entry
from .._core.outcome import Ending


class Listener:
    """Receives events from the whole process, whatever the sampler decides. Override the methods that you need.

    An `operation` argument is an `Operation`. It is typed `Any` because that class imports this module.
    """

    def on_tracer_provider(self, provider: TracerProvider) -> None:
        """Prepare for a tracer provider on which we are about to start our first span."""

    def on_entry(self, operation: Any, entry: Entry) -> None:
        """Receive the ledger entry of a model call or a charge that has ended, in a turn or not."""

    def on_tool(self, operation: Any, name: str) -> None:
        """Receive a tool call that has been allowed to run."""

    def on_tool_ended(self, operation: Any, ending: Ending) -> None:
        """Receive a tool call that has ended, whether it was allowed to run or not."""

    def on_refusal(self, budget: Budget) -> None:
        """Receive a budget that has just refused a model call or a tool."""

    def on_outcome(self, ending: Ending) -> None:
        """Receive the ending of an outermost turn, or of an incomplete model call that is in no turn."""

    def on_unseen(self, host: str) -> None:
        """Receive a model host to which the app has just sent something by a way that we do not read."""

    def providers_to_flush(self) -> Iterable[Any]:
        """Return any OpenTelemetry providers that a flush should cover beside those of the runtime."""
        return ()

    def is_behind(self) -> bool:
        """Return whether spans or metrics are still waiting for a collector that is down."""
        return False

    def finish_sending(self, deadline: float) -> None:
        """Send what can be sent by the monotonic `deadline` and report the rest, as the process is about to exit."""


LISTENERS: list[Listener] = []
"""The listeners of this process, in the order in which they are called."""
