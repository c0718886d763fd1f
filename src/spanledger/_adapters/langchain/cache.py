"""Watches the two things that stand between a model call's start and its request: the cache and the rate limiter."""

import sys
from typing import Any

from ..._patching import READING_OUTCOME, Arguments, Keywords
from ..._recorder import CallHandle
from ..._support import contained
from .lazy import lazy_patches
from .model_results import ModelHandle

_PATCHING = contained("patch a library")


def watch(model: Any, handle: ModelHandle, *, uses_cache: bool) -> None:
    """Patch a model's rate limiter, and its cache if this call uses one, so that they report to the call's handle."""
    with _PATCHING:
        if model.rate_limiter is not None:
            lazy_patches.wrap(type(model.rate_limiter), "aacquire", _acquire_async)

        cache = _cache_of(model) if uses_cache else None
        if cache is not None and lazy_patches.active:
            lazy_patches.wrap(type(cache), "lookup", _lookup)
            lazy_patches.wrap(type(cache), "alookup", _lookup_async)
            handle.expect_lookup(cache)


def _cache_of(model: Any) -> object:
    """Return the cache that a model uses, which is its own or the global one, or None."""
    if model.cache is None or model.cache is True:
        return sys.modules["langchain_core.globals"].get_llm_cache()
    if model.cache is False:
        return None
    return model.cache


def _call_awaiting(cache: object) -> ModelHandle | None:
    """Return the handle of the model call that a look-up in this cache decides, or None.

    Only the model's own look-up decides. The cache may go on to ask its base class, or other caches.
    """
    handle = CallHandle.enclosing()
    if isinstance(handle, ModelHandle) and handle.claim_lookup(cache):
        return handle
    return None


def _lookup(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Look a prompt up. A hit is free, and on a miss the budgets may refuse the call."""
    handle = _call_awaiting(cache)
    generations = wrapped(*args, **kwargs)
    if handle and isinstance(generations, list):
        handle.progress.cache_hit()
    elif handle:
        handle.admit()
    return generations


async def _lookup_async(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    handle = _call_awaiting(cache)
    generations = await wrapped(*args, **kwargs)
    if handle and isinstance(generations, list):
        handle.progress.cache_hit()
    elif handle:
        await handle.admit_async()
    return generations


async def _acquire_async(wrapped: Any, limiter: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wait for the rate limiter. If the call is cancelled during the wait, record that it was never sent."""
    try:
        return await wrapped(*args, **kwargs)
    except BaseException:
        with READING_OUTCOME:
            handle = CallHandle.enclosing()
            if handle and not handle.joined:
                handle.progress.not_sent()
        raise
