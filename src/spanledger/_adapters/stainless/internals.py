"""Names all that we use of the clients beyond their public API.

Every resource, helper and raw or cloud variant passes through these methods, even on a client that was made before
patching. They also see a response before parsing it can fail.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._recorder import is_our_tracer_provider
from ..._support import Target

_MIDDLEWARE = Target(
    module="anthropic._base_client",
    names="BaseClient._middleware",
    lost="budgets cannot refuse what middleware sends",
    since="0.108",
)
_SPAN_NAME = Target(
    module="anthropic._models",
    names="FinalRequestOptions.span_name",
    lost="back ends see each call twice",
    since="1.14",
)

ATTEMPT = _MIDDLEWARE._replace(names="SyncAPIClient._attempt_request AsyncAPIClient._attempt_request")


class ClientTargets:
    """The methods that we patch in one client's package. Every Stainless client has them."""

    def __init__(self, package: str, since: str) -> None:
        target = partial(Target, since=since)
        base = f"{package}._base_client"
        no_retries = "retries are not shown"
        self.request = target(base, _sync_and_async("request"), "its calls are not traced, and no budget stops them")
        self.process_response = target(base, _sync_and_async("_process_response"), "usage is only estimated")
        self.build_request = target(base, "BaseClient._build_request", no_retries)
        self.should_retry = target(base, "BaseClient._should_retry", no_retries)
        self.sleep_for_retry = target(base, _sync_and_async("_sleep_for_retry"), no_retries)
        self.stream = target(f"{package}._streaming", "Stream.__init__ AsyncStream.__init__", "streams may end late")


def _sync_and_async(method: str) -> str:
    return f"SyncAPIClient.{method} AsyncAPIClient.{method}"


def has_middleware(client: Any) -> bool:
    return bool(_MIDDLEWARE.read(client))


def replace_own_span(client: Any, options: Any) -> bool:
    """Turn off the span that Anthropic's client makes for a request, since it would repeat the usage in ours.

    A span that goes to another tracer provider than ours stays. Return whether we must send the trace context with
    the request, as the client would have done for its span.
    """
    if not _SPAN_NAME.read(options):
        return False
    if not is_our_tracer_provider(client._open_telemetry.get("tracer_provider")):
        return False

    options.span_name = None
    return client._tracer is not None and bool(client._open_telemetry["propagation"])


def wrap_items(stream: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace a parsed stream's iterator with what `wrap` makes of it. Both `iter` and `next` use that iterator."""
    stream._iterator = wrap(stream._iterator)
