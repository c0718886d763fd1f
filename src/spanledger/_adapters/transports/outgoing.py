"""Defines `Transport`, the base class of an HTTP library's adapter, and the helpers that read an outgoing request."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

from ..._core.facts import OTHER, Endpoint, Request
from ..._core.outcome import Ending
from ..._core.providers import AZURE, GEMINI, VERTEX, provider_at
from ..._patching import Arguments, Keywords, Wrapper, calls
from ..._recorder import CallHandle, Handle
from ..._support import contained
from ..._support.stack import modules_on_the_stack
from ..formats.json_values import Json, as_dict, parse
from ..formats.unmetered import Unmetered
from ..http import routes
from ..http.calls import HttpExchange, already_metered, call_as_metered, call_as_metered_async
from ..http.polls import Poll
from ..http.routes import Route
from ..http.stream_state import IncomingResponse

MAX_REQUEST_BYTES = 1 << 25

untraced_packages = {"openai", "anthropic", "groq", "aiobotocore", "requests"}
"""The packages that have an instrumentor of their own, which is off. The transports leave their requests alone."""

_SENDING_MODULES = ("_base_client", "httpsession", "adapters")  # Those packages send from modules of these names.
_RESPONSE_OPTIONS = ("stream", "auto_decompress")  # These keyword arguments decide in which state a response returns.
_HOST_AND_PATH = re.compile(r"\w+://(?:[^/@]*@)?([^/:?#]*)[^/?#]*([^?#]*)")
_FORM_FIELD = re.compile(rb'name="(model|prompt|stream)"\r\n(?:[^\r]++\r\n)*+\r\n([^\r]{0,4096})')
_ROUTING = contained("prepare a request")

_DescribeResponse = Callable[[Any], IncomingResponse]


class Transport:
    """The adapter for one HTTP library, which meters the model calls of every client that sends through that library.

    A subclass only translates the library's objects. This class decides whether a request is a model call, puts it to
    the budgets, and follows its response. In every method, `client`, `args` and `kwargs` are the instance and the
    arguments of the library's function that is wrapped. An exception in one of these methods never reaches the app.

    To add a library:

    1. Find the function that every request goes through, and name it in a `Target`. A private function's target
       belongs in `internals.py`.
    2. Subclass this class in a new file of this package, and implement `route`, `url`, `body` and `incoming`. Override
       `timeout` and `failed` if their defaults do not fit.
    3. In that file's `PATCHES`, map the target to `sync_wrapper()` or `async_wrapper()`.
    4. Give the library a row in `LIBRARIES` in `_instrument.py`, a class in `instrumentors.py`, and an entry point in
       `pyproject.toml`.
    5. Add the name that it is imported by to `PACKAGES` in `_launch/bootstrap/_spanledger_autostart.py`.

    `requests.py` is a small example. A client that sends through a library that has an adapter needs none of this. It
    needs at most a `WireFormat` and a rule in `http/routes.py`.
    """

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        """Return the request's route, from `routes.find` or `route_for_url`. None leaves the request alone.

        This runs for every request that the process makes, so it must do very little.
        """
        raise NotImplementedError

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        """Return the request's absolute URL."""
        raise NotImplementedError

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        """Return the fields of the request's JSON or form, or None if reading the body would use it up."""
        raise NotImplementedError

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        """Describe the response that the function returned, without reading any of its body that is still unread.

        `kwargs` has only the arguments that `_RESPONSE_OPTIONS` names.
        """
        raise NotImplementedError

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        """Return the request's timeout, in the form that the library takes it."""
        return kwargs.get("timeout") or getattr(client, "timeout", None)

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        """Tell `call` what an error of the library shows: that a response came, or that the request never left.

        That decides whether the call is charged an estimate. By default, the call is told nothing.
        """

    def sync_wrapper(self) -> Wrapper:
        """Return the wrapper for a function that returns the response."""
        traced, _ = calls(self._begin)
        return self._wrapper(call_as_metered, traced)

    def async_wrapper(self) -> Wrapper:
        """Return the wrapper for a coroutine function.

        The wrapper is a plain function, so that a request that is not a model call passes through no coroutine of ours.
        """
        _, traced_async = calls(self._begin)
        return self._wrapper(call_as_metered_async, traced_async)

    def _wrapper(self, call_metered: Callable[..., Any], traced: Wrapper) -> Wrapper:
        def send(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
            route = None
            if not already_metered.get():
                with _ROUTING:
                    route = self.route(client, args, kwargs)

            if route is None or is_sent_by_untraced_package():
                return wrapped(*args, **kwargs)
            # `traced` hands its second argument to `_begin`, which needs the route as well as the client.
            return call_metered(traced, wrapped, (client, route), args, kwargs)

        return send

    def _begin(self, client_and_route: tuple[Any, Route], args: Arguments, kwargs: Keywords) -> Handle[Any] | None:
        """Return the handle for a request that has a route, or None if the request is to be left alone after all."""
        client, route = client_and_route
        url = urlsplit(self.url(client, args, kwargs))
        endpoint = endpoint_at(url.scheme, url.hostname, url.port, route.base, route.wire_format.provider)

        # Only these arguments are kept, so that an open stream does not keep the request's body alive.
        response_options = {name: kwargs[name] for name in _RESPONSE_OPTIONS if name in kwargs}
        describe_response = partial(self.incoming, client, kwargs=response_options)
        if route.poll_id:
            return _TransportPoll(Poll(route, endpoint), describe_response)

        body = self.body(args, kwargs)
        fields = body or {}
        model = route.model or fields.get("model") or routes.model_in_path(route.base)
        if model:
            fields = {**fields, "model": model}
        if not route.is_confirmed_by(None if body is None else fields):
            return None

        request = read_request(route, endpoint, fields)
        if request is None:
            return None
        request.timeout = self.timeout(client, args, kwargs)
        usage_follows = bool(as_dict(fields.get("stream_options")).get("include_usage"))
        return _TransportCall(self, route, request, describe_response, usage_follows=usage_follows)


class _TransportCall(HttpExchange):
    """A model call that a `Transport` has found."""

    def __init__(
        self,
        transport: Transport,
        route: Route,
        request: Request,
        describe_response: _DescribeResponse,
        *,
        usage_follows: bool,
    ) -> None:
        self._transport = transport
        self._describe_response = describe_response
        super().__init__(route.wire_format, request, usage_follows=usage_follows)

    def incoming(self, response: Any) -> IncomingResponse:
        return self._describe_response(response)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None and not self.billed:
            self._transport.failed(self, error)
        super().end(error, ending)


class _TransportPoll(Handle[Any]):
    """A poll that a `Transport` has found. It has no span of its own."""

    def __init__(self, poll: Poll, describe_response: _DescribeResponse) -> None:
        self._poll = poll
        self._describe_response = describe_response

    def returned(self, response: Any) -> None:
        self._poll.receive(self._describe_response(response))


def route_for_url(method: str, url: str) -> Route | None:
    """Return the route of a request whose URL is text, or None. A relative URL has none."""
    if method != "POST" and not routes.may_be_poll(url):
        return None
    match = _HOST_AND_PATH.match(url)  # This is several times quicker than `urlsplit`.
    if match is None:
        return None
    host, path = match.groups()
    return routes.find(method, host.lower(), path)


def route_for_target(method: str, host: str, target: str) -> Route | None:
    """Return the route of a request line that is sent to `host`, or None. For a proxy, its target is a whole URL."""
    if method != "POST" and not routes.may_be_poll(target):
        return None
    if target[:1] != "/":
        return route_for_url(method, target)
    return routes.find(method, host.lower(), target.partition("?")[0])


def url_of(scheme: str, host: str, port: int | None, target: str) -> str:
    """Return the URL that a request line asks for when it is sent to `host`, without its query."""
    target = target.partition("?")[0]
    if target[:1] != "/":
        return target
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    return f"{scheme}://{host}:{port or ''}{target}"


def read_request(route: Route, endpoint: Endpoint, body: Json) -> Request | None:
    """Return what a request asks for.

    Return None if we cannot read its usage and a framework or another instrumentor above it counts it.
    """
    stream = route.stream or body.get("stream") in (True, "true")
    request = route.wire_format.request(body, endpoint, stream)
    if request.operation == OTHER and CallHandle.is_counted_above():
        return None

    if issubclass(route.wire_format, Unmetered) and provider_at(endpoint.host) is None:
        request.endpoint = endpoint._replace(provider=endpoint.host or "unknown")
    request.route = route.template
    return request


@lru_cache(maxsize=256)
def endpoint_at(scheme: str, host: str | None, port: int | None, base_path: str, default_provider: str) -> Endpoint:
    """Return the endpoint at an address. Its provider is found from the host, or else from the base path."""
    if "/openai/deployments/" in base_path:
        default_provider = AZURE
    elif "/locations/" in base_path or (default_provider == GEMINI and "/publishers/" in base_path):
        default_provider = VERTEX
    provider = provider_at(host) or default_provider

    if scheme in ("https", "wss"):
        return Endpoint(provider, f"https://{host}{base_path}/", host, port or 443)
    return Endpoint(provider, f"http://{host}{base_path}/", host, port or 80)


def is_in_memory(content: object) -> bool:
    """Return whether a request's body can be read without using it up. A request with no body has None."""
    return content is None or isinstance(content, bytes | bytearray | str)


def parse_request_body(content: object) -> Json | None:
    """Return the JSON in a request's body, or the few fields that we use of a multipart form.

    Return None for a body that is too large, or that is not bytes or text, such as a file or an iterator.
    """
    if not isinstance(content, bytes | bytearray | str) or len(content) > MAX_REQUEST_BYTES:
        return None
    if isinstance(content, bytes | bytearray) and content.startswith(b"--"):
        return {name.decode(): value.decode(errors="replace") for name, value in _FORM_FIELD.findall(content)}
    return as_dict(parse(content))


def is_sent_by_untraced_package() -> bool:
    """Return whether the caller is below the sending module of one of `untraced_packages`."""
    if not untraced_packages:
        return False
    for name in modules_on_the_stack():
        package, _, module = name.partition(".")
        if module in _SENDING_MODULES and package in untraced_packages:
            return True
    return False


def is_sent_by_botocore() -> bool:
    """Return whether the caller is below a client of botocore, whose own adapter knows which operations are billed."""
    return "botocore.endpoint" in modules_on_the_stack()
