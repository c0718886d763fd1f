"""Brings a refusal out of LiteLLM as itself.

LiteLLM would take it for a provider's fault: wrap it, sleep, retry, fall back, and put the deployment on cooldown for
every other caller.
"""

from typing import Any

from opentelemetry.context import attach, detach, get_current

from ..._patching import Arguments, Keywords, Table
from ..._recorder import RefusalInTransit, RefusalScope
from ..._support import Target
from . import internals

_FUNCTIONS = ("completion", "text_completion", "embedding", "responses", "image_generation", "transcription", "speech")


def _scoped(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    if RefusalScope.is_inside():
        return wrapped(*args, **kwargs)
    scope = RefusalScope()
    token = attach(scope.context)
    try:
        return wrapped(*args, **kwargs)
    except RefusalInTransit as carrier:
        refusal = carrier.refusal
    finally:
        scope.close()
        detach(token)
    raise refusal


async def _scoped_async(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    if RefusalScope.is_inside():
        return await wrapped(*args, **kwargs)
    scope = RefusalScope()
    token = attach(scope.context)
    try:
        return await wrapped(*args, **kwargs)
    except RefusalInTransit as carrier:
        refusal = carrier.refusal
    finally:
        scope.close()
        detach(token)
    raise refusal


def _with_context(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Where an event loop is running, LiteLLM makes a sync call's fallbacks on another thread, without the turn."""
    if not args:
        return wrapped(*args, **kwargs)
    function, context = args[0], get_current()

    async def carried(*given: Any, **named: Any) -> Any:
        token = attach(context)
        try:
            return await function(*given, **named)
        finally:
            detach(token)

    return wrapped(carried, *args[1:], **kwargs)


PATCHES: Table = {
    **{Target("litellm", f"{name} a{name}", internals.WRAPPED): (_scoped, _scoped_async) for name in _FUNCTIONS},
    internals.ROUTE: (_scoped, _scoped_async),
    internals.OLD_ROUTE: (_scoped, _scoped_async),
    internals.RUN_FALLBACKS: _with_context,
}
