"""Describes what differs between the clients of OpenAI, Anthropic and Groq."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from ..._core.facts import Endpoint
from ..._core.providers import AZURE, BEDROCK, VERTEX, provider_at
from . import internals

# A client goes to a cloud if the name of its class, or of a base class, has one of these words.
_CLOUDS = {"Azure": AZURE, "Bedrock": BEDROCK, "Vertex": VERTEX}


@dataclass(frozen=True)
class Sdk:
    """One client library that Stainless generates. `patches.table` makes the patches for it."""

    package: str

    endpoint: Callable[[Any], Endpoint]
    """Returns where a client object sends its requests."""

    request_id_header: str

    prepare: Callable[[Any, Any], bool] | None = None
    """Is given the client and the options of each traced request, and may adjust the options.

    It returns whether the trace context is to be sent with the request.
    """

    has_middleware: bool = False
    """Whether the library's clients can have middleware, which may send several requests for one call."""

    needs_usage_option: bool = True
    """Whether a chat stream reports its usage only if the request asks for it."""

    since: str = "0"
    """The first release that Stainless generated. An earlier one is read by the patches on its HTTP library."""


class _CachedEndpoint(NamedTuple):
    """A client's endpoint, and the URL object that it was worked out from."""

    base_url: object
    endpoint: Endpoint


_endpoints_by_client: WeakKeyDictionary[object, _CachedEndpoint] = WeakKeyDictionary()


def _endpoint_of(default_provider: str, client: Any) -> Endpoint:
    """Return a client's endpoint.

    It is cached, because the client's URL object is slow to turn into text. That object is replaced if the URL changes.
    """
    base_url = client.base_url
    cached = _endpoints_by_client.get(client)
    if cached is None or cached.base_url is not base_url:
        cached = _CachedEndpoint(base_url, _build_endpoint(default_provider, type(client), str(base_url)))
        _endpoints_by_client[client] = cached
    return cached.endpoint


def _build_endpoint(default_provider: str, client_class: type, base_url: str) -> Endpoint:
    url = urlsplit(base_url)
    provider = _cloud_of(client_class) or provider_at(url.hostname) or default_provider
    default_port = 443 if url.scheme == "https" else 80
    return Endpoint(provider, base_url, url.hostname, url.port or default_port)


def _cloud_of(client_class: type) -> str | None:
    for word, cloud in _CLOUDS.items():
        if any(word in base.__name__ for base in client_class.__mro__):
            return cloud
    return None


OPENAI = Sdk(
    since="1",
    package="openai",
    endpoint=partial(_endpoint_of, "openai"),
    request_id_header="x-request-id",
)

ANTHROPIC = Sdk(
    package="anthropic",
    endpoint=partial(_endpoint_of, "anthropic"),
    request_id_header="request-id",
    prepare=internals.replace_own_span,
    has_middleware=True,
)

GROQ = Sdk(
    package="groq",
    endpoint=partial(_endpoint_of, "groq"),
    request_id_header="x-request-id",
    needs_usage_option=False,
)
