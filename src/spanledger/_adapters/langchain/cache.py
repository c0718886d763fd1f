"""What stands between a model call's start and its request: the cache and the rate limiter."""

import sys
from typing import Any

from ..._patching import READING_OUTCOME, Arguments, Keywords
from ..._recorder import CallHandle
from ..._support import contained
from .lazy import lazy_patches
from .model_results import ModelHandle

_PATCHING = contained("patch a library")


def watch(model: Any, handle: ModelHandle, *, cache: bool) -> ModelHandle:
    with _PATCHING:
        if model.rate_limiter is not None:
            lazy_patches.wrap(type(model.rate_limiter), "aacquire", _acquire_async)
        if cache and (found := _cache_of(model)) is not None and lazy_patches.active:
            lazy_patches.wrap(type(found), "lookup", _lookup)
            lazy_patches.wrap(type(found), "alookup", _lookup_async)
            handle.cache = found
    return handle


def _cache_of(model: Any) -> object:
    if model.cache is None or model.cache is True:
        return sys.modules["langchain_core.globals"].get_llm_cache()
    return None if model.cache is False else model.cache


def _claim(cache: object) -> ModelHandle | None:
    """Only the model's own look-up decides. A cache may go on to ask its base class, or other caches."""
    handle = CallHandle.enclosing()
    if not isinstance(handle, ModelHandle) or handle.cache is not cache:
        return None
    handle.cache = None
    return handle


def _lookup(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    handle, found = _claim(cache), wrapped(*args, **kwargs)
    if handle and isinstance(found, list):
        handle.cache_hit()
    elif handle:
        handle.admit()
    return found


async def _lookup_async(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    handle, found = _claim(cache), await wrapped(*args, **kwargs)
    if handle and isinstance(found, list):
        handle.cache_hit()
    elif handle:
        await handle.admit_async()
    return found


async def _acquire_async(wrapped: Any, limiter: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A call that is cancelled while it waits here was never sent."""
    try:
        return await wrapped(*args, **kwargs)
    except BaseException:
        with READING_OUTCOME:
            if (handle := CallHandle.enclosing()) and not handle.joined:
                handle.not_sent()
        raise
