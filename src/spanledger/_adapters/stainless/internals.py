"""All that we use of the clients beyond their public API.

Every resource, helper and raw or cloud variant passes through these methods, also on a client that was made before
patching, and they see a response before parsing can fail.
"""

from collections.abc import Callable
from typing import Any

from ..._recorder import is_our_tracer_provider
from ..._support import Target

_BASE = "anthropic._base_client"
_MIDDLEWARE = Target(_BASE, "BaseClient._middleware", "budgets cannot refuse what middleware sends", "0.108")
_SPAN_NAME = Target("anthropic._models", "FinalRequestOptions.span_name", "back ends see each call twice", "1.14")

ATTEMPT = _MIDDLEWARE._replace(names="SyncAPIClient._attempt_request AsyncAPIClient._attempt_request")


class Targets:
    """The methods that all the clients have."""

    def __init__(self, package: str) -> None:
        base, both, retries = f"{package}._base_client", "SyncAPIClient.{0} AsyncAPIClient.{0}", "retries are not shown"
        self.request = Target(base, both.format("request"), "its calls are not traced, and no budget stops them")
        self.process_response = Target(base, both.format("_process_response"), "usage is only estimated")
        self.build_request = Target(base, "BaseClient._build_request", retries)
        self.should_retry = Target(base, "BaseClient._should_retry", retries)
        self.sleep_for_retry = Target(base, both.format("_sleep_for_retry"), retries)
        self.stream = Target(f"{package}._streaming", "Stream.__init__ AsyncStream.__init__", "streams may end late")


def has_middleware(client: Any) -> bool:
    return bool(_MIDDLEWARE.read(client))


def replace_own_span(client: Any, options: Any) -> bool:
    """Have our span take the place of the one that Anthropic's client makes, which has the usage too.

    One that goes to another tracer provider than ours stays. Returns whether we are to send the trace context for it.
    """
    if not _SPAN_NAME.read(options) or not is_our_tracer_provider(client._open_telemetry.get("tracer_provider")):
        return False
    options.span_name = None
    return client._tracer is not None and bool(client._open_telemetry["propagation"])


def wrap_items(stream: Any, wrap: Callable[[Any], Any]) -> None:
    """Both `iter` and `next` of a stream use this iterator."""
    stream._iterator = wrap(stream._iterator)
