"""What stands between a model call's start and its request: the cache and the rate limiter."""

from __future__ import annotations

import sys
from typing import Any

from ..._patching.wrappers import Arguments, Keywords
from ..._runtime.handles import CallLayer
from ..._support.faults import contained
from .model_results import ModelLayer
from .observers import READING, met

_PATCHING = contained("patch a library")


def watch(model: Any, layer: ModelLayer, *, cache: bool) -> ModelLayer:
    with _PATCHING:
        if model.rate_limiter is not None:
            met.wrap(type(model.rate_limiter), "aacquire", _acquire_async)
        if cache and (found := _cache_of(model)) is not None and met.active:
            met.wrap(type(found), "lookup", _lookup)
            met.wrap(type(found), "alookup", _lookup_async)
            layer.cache = found
    return layer


def _cache_of(model: Any) -> object:
    if model.cache is None or model.cache is True:
        return sys.modules["langchain_core.globals"].get_llm_cache()
    return None if model.cache is False else model.cache


def _claim(cache: object) -> ModelLayer | None:
    """Only the model's own look-up decides. A cache may go on to ask its base class, or other caches."""
    layer = CallLayer.current()
    if not isinstance(layer, ModelLayer) or layer.cache is not cache:
        return None
    layer.cache = None
    return layer


def _lookup(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    layer, found = _claim(cache), wrapped(*args, **kwargs)
    if layer and isinstance(found, list):
        layer.operation.cached = True
    elif layer:
        layer.admit()
    return found


async def _lookup_async(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    layer, found = _claim(cache), await wrapped(*args, **kwargs)
    if layer and isinstance(found, list):
        layer.operation.cached = True
    elif layer:
        await layer.admit_async()
    return found


async def _acquire_async(wrapped: Any, limiter: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A call that is cancelled while it waits here was never sent, so nothing is estimated for it."""
    try:
        return await wrapped(*args, **kwargs)
    except BaseException:
        with READING:
            layer = CallLayer.current()
            if layer and not layer.taken and not (attempts := layer.operation.attempts).count:
                attempts.begin()
                attempts.sent = False
        raise
