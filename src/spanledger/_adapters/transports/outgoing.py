"""What the HTTP transports share: telling a model call from other traffic, and wrapping the function that sends it."""

import re
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from ..._core.facts import OTHER, Endpoint, Request
from ..._core.outcome import Ending
from ..._core.providers import AZURE, GEMINI, VERTEX, provider_at
from ..._patching import Arguments, Keywords, Wrapper, calls
from ..._recorder import CallHandle, Handle
from ..._support import contained
from ..formats.json_values import Json, as_dict, parse
from ..formats.unmetered import Unmetered
from ..http.calls import Exchange, already_metered, metered, metered_async
from ..http.polls import Poll
from ..http.routes import Route, model_in
from ..http.stream_state import Incoming

MAX_REQUEST_BYTES = 1 << 25

untraced = {"openai", "anthropic", "groq", "aiobotocore"}
"""Of the packages that have instrumentors of their own, those that are turned off. Their requests are left alone."""

_SENDERS = ("_base_client", "httpsession")  # the modules from which those packages send
_URL = re.compile(r"\w+://(?:[^/@]*@)?([^/:?#]*)[^/?#]*([^?#]*)")
_FORM_FIELD = re.compile(rb'name="(model|prompt|stream)"\r\n(?:[^\r]++\r\n)*+\r\n([^\r]{0,4096})')
_OPTIONS = ("stream", "auto_decompress")  # those that say in which state a response is returned
_ROUTING = contained("prepare a request")

_Read = Callable[[Any], Incoming]


class Transport:
    """One HTTP library. Its methods are given the patched function's instance and arguments."""

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        """Called for every request that the process makes, so it does very little."""
        raise NotImplementedError

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        raise NotImplementedError

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        """`None` if reading would use it up."""
        raise NotImplementedError

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> Incoming:
        raise NotImplementedError

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        """Return the request's timeout, as the library takes it."""
        return kwargs.get("timeout") or getattr(client, "timeout", None)

    def failed(self, call: Exchange, error: BaseException) -> None:
        """Tell the call what the error shows of how far the request got."""

    def wrappers(self) -> tuple[Wrapper, Wrapper]:
        """For the function and its async twin. Neither is a coroutine, so other traffic passes through none of ours."""
        traced, traced_async = calls(self._begin)
        return self._wrapper(metered, traced), self._wrapper(metered_async, traced_async)

    def _wrapper(self, run: Callable[..., Any], traced: Wrapper) -> Wrapper:
        def send(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
            route = None
            if not already_metered.get():
                with _ROUTING:
                    route = self.route(client, args, kwargs)
            if route is None or (untraced and _is_untraced(sys._getframe())):  # noqa: SLF001
                return wrapped(*args, **kwargs)
            return run(traced, wrapped, (client, route), args, kwargs)

        return send

    def _begin(self, sender: tuple[Any, Route], args: Arguments, kwargs: Keywords) -> Handle[Any] | None:
        client, route = sender
        url = urlsplit(self.url(client, args, kwargs))
        endpoint = endpoint_at(url.scheme, url.hostname, url.port, route.base, route.wire_format.provider)
        options = {name: kwargs[name] for name in _OPTIONS if name in kwargs}  # An open stream must not keep the body.
        incoming = partial(self.incoming, client, kwargs=options)
        if route.poll_id:
            return _Polling(Poll(route, endpoint), incoming)
        body = self.body(args, kwargs)
        model = route.model or (body or {}).get("model") or model_in(route.base)
        named = {**(body or {}), "model": model} if model else body or {}
        if not route.fits(None if body is None else named) or not (request := request_to(route, endpoint, named)):
            return None
        request.timeout = self.timeout(client, args, kwargs)
        asked = bool(as_dict(named.get("stream_options")).get("include_usage"))
        return _Sending(route, request, asked, incoming, self.failed)


class _Sending(Exchange):
    """A model call by one of the transports."""

    def __init__(
        self,
        route: Route,
        request: Request,
        asked: bool,
        read: _Read,
        failed: Callable[[Exchange, BaseException], None],
    ) -> None:
        self._read, self._failed = read, failed
        super().__init__(route.wire_format, request, usage_follows=asked)

    def incoming(self, response: Any) -> Incoming:
        return self._read(response)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None and not self.billed:
            self._failed(self, error)
        super().end(error, ending)


class _Polling(Handle[Any]):
    """A poll by one of the transports. It has no span of its own."""

    def __init__(self, poll: Poll, read: _Read) -> None:
        self._poll, self._read = poll, read

    def returned(self, response: Any) -> None:
        self._poll.receive(self._read(response))


def request_to(route: Route, endpoint: Endpoint, body: Json) -> Request | None:
    """`None` for one that we cannot read and that a framework or another instrumentor above can."""
    request = route.wire_format.request(body, endpoint, route.stream or body.get("stream") in (True, "true"))
    if request.operation == OTHER and CallHandle.is_counted_above():
        return None
    if issubclass(route.wire_format, Unmetered) and provider_at(endpoint.host) is None:
        request.endpoint = endpoint._replace(provider=endpoint.host or "unknown")
    request.route = route.template
    return request


@lru_cache(maxsize=256)
def endpoint_at(scheme: str, host: str | None, port: int | None, base: str, default: str) -> Endpoint:
    if "/openai/deployments/" in base:
        default = AZURE
    elif "/locations/" in base or (default == GEMINI and "/publishers/" in base):
        default = VERTEX
    secure = scheme in ("https", "wss")
    url = f"{'https' if secure else 'http'}://{host}{base}/"
    return Endpoint(provider_at(host) or default, url, host, port or (443 if secure else 80))


def host_and_path(url: str) -> tuple[str, str] | None:
    """Several times quicker than `urlsplit`. `None` for a relative URL."""
    return (found[1].lower(), found[2]) if (found := _URL.match(url)) else None


def read_body(content: object) -> Json | None:
    """A request's JSON, or of a multipart form the few fields that we use."""
    if not isinstance(content, bytes | bytearray | str) or len(content) > MAX_REQUEST_BYTES:
        return None
    if isinstance(content, bytes | bytearray) and content.startswith(b"--"):
        return {name.decode(): value.decode(errors="replace") for name, value in _FORM_FIELD.findall(content)}
    return as_dict(parse(content))


def _is_untraced(frame: FrameType | None) -> bool:
    while frame is not None:
        package, _, module = str(frame.f_globals.get("__name__")).partition(".")
        if module in _SENDERS and package in untraced:
            return True
        frame = frame.f_back
    return False
