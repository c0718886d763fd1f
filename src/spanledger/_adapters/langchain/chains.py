"""Composed runnables as turns."""

from __future__ import annotations

from typing import Any

from opentelemetry import context as otel_context

from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords, async_generator, coroutine, function, generator
from ..._runtime import context
from ..._runtime.handles import Handle
from ..._runtime.loops import inference
from ..._runtime.loops.caller import place_of
from ..._runtime.turn import Turn
from ..formats.json_values import as_dict, items, text
from .observers import argument
from .run_config import keys_of, own


class _BatchHandle(Handle[Turn]):
    """With `return_exceptions`, a batch returns its failures among its results."""

    _error: Exception | None = None

    def returned(self, value: object) -> None:
        self._error = next((result for result in items(value) if isinstance(result, Exception)), None)

    def end(self, error: BaseException | None = None) -> None:
        super().end(error or self._error)


def compose(runnable: Any, args: Arguments, kwargs: Keywords) -> Handle[Turn] | None:
    """Only the outermost is a turn. Inside anything of ours it is plumbing."""
    if otel_context.get_value(context.OPERATION_KEY) is not None or (site := context.here()).parent is not None:
        return None
    config = argument(args, kwargs, 1, "config")
    # A batch is one turn, with the keys that all its inputs share. Each call still goes by its own.
    configs = items(config) or [config]
    keys, *others = (keys_of(own(runnable), config) for config in configs)
    keys = {name: value for name, value in keys.items() if all(_same(other.get(name), value) for other in others)}
    name = text(as_dict(configs[0]).get("run_name")) or text(runnable.name)
    name = name or type(runnable).__name__.partition("[")[0]  # A generic class has its arguments in its name.
    turn = Turn(name, inference.beside(site, place_of(site)) or site, "chain", keys=keys)
    return _BatchHandle(turn) if kwargs.get("return_exceptions") else Handle(turn)


def _same(one: object, other: object) -> bool:
    """Metadata can hold anything, and not everything can be compared."""
    return one is other or (isinstance(one, str | int) and isinstance(other, str | int) and one == other)


_SHAPES = {
    "invoke": function,
    "ainvoke": coroutine,
    "batch": function,
    "abatch": coroutine,
    "stream": generator,
    "astream": async_generator,
    "transform": generator,
    "atransform": async_generator,
}
_CALLS, _BATCHES = ("invoke", "ainvoke"), ("batch", "abatch")
# `stream` of a sequence or a parallel is `transform`. A parallel's `batch` is one `invoke` for each input.
_COMPOSED = {
    ("base", "RunnableSequence"): (*_CALLS, *_BATCHES, "transform", "atransform"),
    ("base", "RunnableParallel"): (*_CALLS, "transform", "atransform"),
    ("retry", "RunnableRetry"): (*_CALLS, *_BATCHES),
    ("fallbacks", "RunnableWithFallbacks"): (*_CALLS, *_BATCHES, "stream", "astream"),
}

PATCHES = [
    Patch(f"langchain_core.runnables.{module}", f"{name}.{method}", _SHAPES[method](compose))
    for (module, name), methods in _COMPOSED.items()
    for method in methods
]
