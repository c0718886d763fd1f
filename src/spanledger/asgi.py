"""Middleware that applies budgets to the requests of any ASGI app."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ._operations.web_request import WebRequest
from ._process.install import install_basics
from ._web import headers, starlette
from ._web.responses import Message, Send
from ._web.serving import REQUEST_TYPES, Receive, outside_other_requests, serve

__all__ = ["BudgetMiddleware"]

_Attributes = Mapping[str, object] | None


class BudgetMiddleware:
    """ASGI middleware that gives each request's model calls their budget keys, and answers 429 if a budget refuses.

    A websocket gets its keys too, but has to handle a refusal itself. The middleware does not authenticate anyone.
    For the requests that reach it, it takes the place of the middleware that the `[web]` table adds.

    Args:
        app: The ASGI app to wrap.
        attributes: A sync or async function that takes the ASGI scope and returns the request's keys, such as
            `{"tenant.id": "acme"}`. If it returns None, the request is left alone. By default the keys come from the
            headers that the `[web]` table names, if there are any.

    Raises:
        TypeError: If `attributes` is not callable.

    Example:
        app.add_middleware(BudgetMiddleware, attributes=lambda scope: {"tenant.id": tenant_of(scope)})
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        *,
        attributes: Callable[[Any], _Attributes | Awaitable[_Attributes]] | None = None,
    ) -> None:
        if attributes is not None and not callable(attributes):
            raise TypeError(
                "BudgetMiddleware's attributes must be a function of the scope, "
                'such as lambda scope: {"tenant.id": ...}'
            )
        self.app = app
        self._attributes = attributes
        install_basics()  # The middleware reads the store, so forks must be made safe even if nothing is traced.

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection. Anything but an HTTP request or a websocket goes straight to the app.

        Args:
            scope: The connection's ASGI scope.
            receive: The server's function that gives the next message from the client.
            send: The server's function that sends a message to the client.

        Raises:
            TypeError: If the `attributes` function returns something other than a mapping or None.
        """
        if scope["type"] not in REQUEST_TYPES:
            return await self.app(scope, receive, send)

        starlette.stand_aside(scope)
        with outside_other_requests():
            keys = await self._keys(scope)
            if keys is None:
                return await self.app(scope, receive, send)
            return await serve(WebRequest(keys), self.app, scope, receive, send)

    async def _keys(self, scope: Message) -> _Attributes:
        """Return the request's keys, or None if the request is to be left alone."""
        if not self._attributes:
            return headers.keys_in(scope)

        keys = self._attributes(scope)
        if inspect.isawaitable(keys):
            keys = await keys
        if keys is not None and not isinstance(keys, Mapping):
            raise TypeError(f"BudgetMiddleware's attributes must return a dict or None, not {type(keys).__name__}")
        return keys
