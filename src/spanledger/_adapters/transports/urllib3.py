"""Meters the model calls that are sent with urllib3."""

from typing import Any

from ..._patching import Arguments, Keywords, Table, argument
from ..._support import Target
from ..formats.json_values import Json
from ..http.calls import HttpExchange
from ..http.routes import Route
from ..http.stream_state import IncomingResponse
from . import internals, urllib3_attempts
from .outgoing import is_in_memory, is_sent_by_botocore, parse_request_body, route_for_target, route_for_url, url_of
from .urllib3_attempts import Urllib3Transport, was_never_sent
from .wire_tap import incoming_of


class _Pool(Urllib3Transport):
    """The adapter for a connection pool's `urlopen`, which calls itself for a retry or a redirect.

    It runs before a connection is taken, so a call that waits or is refused leaves the pool as it was.
    """

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        method = args[0] if args else kwargs.get("method")
        target = args[1] if len(args) > 1 else kwargs.get("url")
        if not (isinstance(method, str) and isinstance(target, str)):  # urllib3 is about to tell the app.
            return None

        route = self._find_route(client, method, target)
        if route is None or is_sent_by_botocore():
            return None
        if is_in_memory(self._content(args, kwargs)) or internals.is_urllib3_future():
            return route
        return None  # The adapter for `http.client` can read this body as it is written.

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        return url_of(client.scheme, client.host, client.port, argument(args, kwargs, 1, "url"))

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        return parse_request_body(self._content(args, kwargs))

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        for timeout in (kwargs.get("timeout"), self._default_timeout(client)):
            if isinstance(timeout, int | float):
                return timeout
            if hasattr(timeout, "total"):
                return timeout.total or timeout.read_timeout  # type: ignore[union-attr]
        return None

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        return incoming_of(response)

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        if was_never_sent(error):
            call.progress.not_sent()

    def _find_route(self, client: Any, method: str, target: str) -> Route | None:
        return route_for_target(method, client.host, target)

    def _content(self, args: Arguments, kwargs: Keywords) -> object:
        return argument(args, kwargs, 2, "body")

    def _default_timeout(self, client: Any) -> object:
        return client.timeout


class _Manager(_Pool):
    """The adapter for `PoolManager.urlopen`, which takes a whole URL, and follows redirects from pool to pool."""

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        return str(argument(args, kwargs, 1, "url"))

    def _find_route(self, client: Any, method: str, target: str) -> Route | None:
        return route_for_url(method, target)

    def _content(self, args: Arguments, kwargs: Keywords) -> object:
        return kwargs.get("body")

    def _default_timeout(self, client: Any) -> object:
        return client.connection_pool_kw.get("timeout")


_SEPARATE_CALLS = "each retry and redirect is a call of its own"

PATCHES: Table = {
    Target("urllib3.connectionpool", "HTTPConnectionPool.urlopen", _SEPARATE_CALLS): _Pool().sync_wrapper(),
    Target("urllib3.poolmanager", "PoolManager.urlopen", _SEPARATE_CALLS): _Manager().sync_wrapper(),
    **urllib3_attempts.PATCHES,
}
