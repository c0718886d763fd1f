"""Puts our middleware on every Starlette and FastAPI app, while the settings have a `[web]` table.

We wrap the `__call__` of public classes. `add_middleware` would not do: it fails once an app has started, cannot be
undone, and gives one place in the stack where we need two.

- Around the whole app, the request gets its keys, so that the model calls of the app's own middleware have them too.
- Inside the app's middleware and outside its exception handlers, a refusal becomes a 429. The middleware then adds its
  headers to that answer, as CORS must.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from .._config.settings import Settings, is_disabled
from .._operations.web_request import WebRequest
from .._patching import Arguments, Keywords, Patches, Wrapper
from .._support import Target
from . import headers
from .responses import Message, Send
from .serving import REQUEST_TYPES, App, Receive, answer_refusals, outside_other_requests, serve

# Under this key, a scope holds the `WebRequest` that we have begun, or None if the app's own middleware has taken over.
# A mounted app gets its parent's scope, so it does not begin the request again.
_SCOPE_KEY = "spanledger.request"


def apply(settings: Settings) -> None:
    """Patch Starlette if the settings have a `[web]` table, and otherwise leave it as it was."""
    if settings.web is None or is_disabled("web"):
        remove()
    else:
        _PATCHES.apply()


def remove() -> None:
    """Take our middleware off every app. A request that is running keeps it."""
    _PATCHES.remove()


def stand_aside(scope: Message) -> None:
    """Leave a request to the app's own `BudgetMiddleware`, which may stand inside our wrappers or outside them."""
    request = scope.get(_SCOPE_KEY)
    if request is not None:
        request.supersede()
    if request is not None or _PATCHES.active:
        scope[_SCOPE_KEY] = None


def _wrapper(run: Callable[..., Awaitable[None]]) -> Wrapper:
    """Build the wrapper for a `__call__` from a function that takes the wrapped app and the ASGI arguments.

    The wrapper is not async, so wrong arguments raise at once. uvicorn tells an app from a factory by that.
    """

    def call(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Awaitable[None]:
        return run(wrapped, *args, **kwargs)

    return call


async def _begin_request(app: App, /, scope: Message, receive: Receive, send: Send) -> None:
    """Run a whole app with the keys of the request's headers, unless the request has been given keys already."""
    if scope["type"] not in REQUEST_TYPES or _SCOPE_KEY in scope:
        await app(scope, receive, send)
        return

    request = WebRequest(headers.keys_in(scope))
    scope[_SCOPE_KEY] = request
    try:
        with outside_other_requests():
            await serve(request, app, scope, receive, send)
    finally:
        scope.pop(_SCOPE_KEY, None)


async def _guard_layer(layer: App, /, scope: Message, receive: Receive, send: Send) -> None:
    """Run one layer of an app's stack, and answer 429 for a refusal that comes out of it."""
    request = scope.get(_SCOPE_KEY)
    if request is None:
        await layer(scope, receive, send)
    else:
        await answer_refusals(request, layer, scope, receive, send)


def _target(module: str, class_name: str, lost: str) -> Target:
    return Target(f"starlette.{module}", f"{class_name}.__call__", lost)


_NO_CORS = "a 429 may lack the headers of the app's middleware"
_PATCHES = Patches({
    _target("applications", "Starlette", "the [web] table has no effect"): _wrapper(_begin_request),
    _target("middleware.exceptions", "ExceptionMiddleware", _NO_CORS): _wrapper(_guard_layer),
    # This class runs the functions of `@app.middleware("http")`, where a guard may call a model.
    _target("middleware.base", "BaseHTTPMiddleware", _NO_CORS): _wrapper(_guard_layer),
})  # fmt: skip
