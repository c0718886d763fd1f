"""The clients of OpenAI, Anthropic and Groq, which Stainless generates, and what differs between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from ..._core.facts import Endpoint
from ..._core.providers import AZURE, BEDROCK, VERTEX, provider_at
from . import internals

# By a word in the name of one of the client's classes.
_CLOUDS = {"Azure": AZURE, "Bedrock": BEDROCK, "Vertex": VERTEX}

_endpoints: WeakKeyDictionary[object, tuple[object, Endpoint]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sdk:
    """One client library."""

    package: str
    endpoint: Callable[[Any], Endpoint]
    request_id_header: str
    prepare: Callable[[Any, Any], bool] | None = None
    """Adjusts the options of a traced request. True if the trace context is to be sent with it."""
    has_middleware: bool = False
    asks_for_usage: bool = True  # on a chat stream


def _endpoint(default: str, client: Any) -> Endpoint:
    """Remembered by the URL object, which is slow to turn into text and is replaced when it changes."""
    url, known = client.base_url, _endpoints.get(client)
    if known is None or known[0] is not url:
        known = _endpoints[client] = url, _endpoint_at(default, type(client), str(url))
    return known[1]


def _endpoint_at(default: str, client_type: type, base_url: str) -> Endpoint:
    names = [kind.__name__ for kind in client_type.__mro__]
    cloud = next((cloud for word, cloud in _CLOUDS.items() if any(word in name for name in names)), None)
    parts = urlsplit(base_url)
    provider = cloud or provider_at(parts.hostname) or default
    return Endpoint(provider, base_url, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))


OPENAI = Sdk(
    package="openai",
    endpoint=partial(_endpoint, "openai"),
    request_id_header="x-request-id",
)

ANTHROPIC = Sdk(
    package="anthropic",
    endpoint=partial(_endpoint, "anthropic"),
    request_id_header="request-id",
    prepare=internals.replace_own_span,
    has_middleware=True,
)

# Its streams have their usage unasked.
GROQ = Sdk(package="groq", endpoint=partial(_endpoint, "groq"), request_id_header="x-request-id", asks_for_usage=False)
