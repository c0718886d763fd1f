"""Brings a refusal out of LiteLLM unchanged.

LiteLLM would take the refusal for a provider's fault. It would wrap it, sleep, retry, fall back, and put the deployment
on cooldown for every other caller. So inside LiteLLM a refusal travels as a `RefusalInTransit`, which passes every
`except Exception`, and the outermost wrapper here unpacks it.
"""

from typing import Any

from opentelemetry.context import attach, detach, get_current

from ..._patching import Arguments, Keywords, Table
from ..._recorder import RefusalInTransit, RefusalScope
from ..._support import Target
from . import internals


def _call_in_scope(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Call into LiteLLM inside a `RefusalScope`, and raise the refusal that comes out of it."""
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


async def _call_in_scope_async(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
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


def _run_fallbacks(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Carry the caller's context into a sync call's fallbacks.

    Where an event loop is running, LiteLLM makes them on another thread, which would not have the turn.
    """
    if not args:
        return wrapped(*args, **kwargs)
    function = args[0]
    context = get_current()

    async def run_in_context(*function_args: Any, **function_kwargs: Any) -> Any:
        token = attach(context)
        try:
            return await function(*function_args, **function_kwargs)
        finally:
            detach(token)

    return wrapped(run_in_context, *args[1:], **kwargs)


def _target(function: str) -> Target:
    """Return the target for one of LiteLLM's public functions and its async twin."""
    return Target("litellm", f"{function} a{function}", internals.REFUSAL_WRAPPED)


_scope_wrappers = (_call_in_scope, _call_in_scope_async)

PATCHES: Table = {
    _target("completion"): _scope_wrappers,
    _target("text_completion"): _scope_wrappers,
    _target("embedding"): _scope_wrappers,
    _target("responses"): _scope_wrappers,
    _target("image_generation"): _scope_wrappers,
    _target("transcription"): _scope_wrappers,
    _target("speech"): _scope_wrappers,
    internals.ROUTE: _scope_wrappers,
    internals.OLD_ROUTE: _scope_wrappers,
    internals.RUN_FALLBACKS: _run_fallbacks,
}
