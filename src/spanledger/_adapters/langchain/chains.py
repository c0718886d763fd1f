"""Composed runnables, classic chains and AgentExecutor as turns."""

from __future__ import annotations

from typing import Any

from opentelemetry import context as otel_context

from ..._core.faults import contained
from ..._runtime import loops, tree
from ..._runtime.layers import Layer
from ..._runtime.patches import Patch, Patches
from ..._runtime.places import place_of
from ..._runtime.turns import Turn
from ..._runtime.wrapping import Arguments, Keywords, async_generator, coroutine, function, generator
from ..wire.values import items, table, text
from .messages import argument, keys_of_config

agents = Patches(())
"""Wraps `return_stopped_response` of each agent class that we meet, as they all override it."""


class _ExecutorRun(Turn):
    max_iterations: int | None = None


def _name_and_keys(runnable: Any, args: Arguments, kwargs: Keywords, default: str) -> tuple[str, dict[str, Any]]:
    config = argument(args, kwargs, 1, "config")
    if items(config):  # A batch is one turn. Where its inputs differ in metadata, each call goes by its own.
        config = config[0] if all(other == config[0] for other in config) else None
    name = text(table(config).get("run_name")) or text(runnable.name) or default
    return name, keys_of_config({"metadata": vars(runnable).get("metadata")}, config)


def _compose(runnable: Any, args: Arguments, kwargs: Keywords) -> Layer[Turn] | None:
    """Only the outermost is a turn. Inside anything of ours it is plumbing."""
    if otel_context.get_value(tree.OPERATION_KEY) is not None or (site := tree.here()).parent is not None:
        return None
    name, keys = _name_and_keys(runnable, args, kwargs, type(runnable).__name__)
    return Layer(Turn(name, loops.beside(site, place_of(site)) or site, "chain", keys=keys))


def _execute(executor: Any, args: Arguments, kwargs: Keywords) -> Layer[Turn]:
    agents.wrap(type(executor._action_agent), "return_stopped_response", _stopped)
    name, keys = _name_and_keys(executor, args, kwargs, "AgentExecutor")
    turn = _ExecutorRun(name, tree.here(), "agent", keys=keys)
    turn.max_iterations = executor.max_iterations
    return Layer(turn)


def _chain(chain: Any, args: Arguments, kwargs: Keywords) -> Layer[Turn] | None:
    return (_execute if hasattr(type(chain), "_perform_agent_action") else _compose)(chain, args, kwargs)


def _stopped(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    with contained("read an outcome"):
        if isinstance(turn := tree.here().parent, _ExecutorRun):
            used, most = turn.steps, turn.max_iterations
            turn.hit_limit(used if most is None else min(used, most), most)
    return wrapped(*args, **kwargs)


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
    *(
        Patch(f"langchain_core.runnables.{module}", f"{name}.{method}", _SHAPES[method](_compose))
        for (module, name), methods in _COMPOSED.items()
        for method in methods
    ),
    Patch("langchain_classic.chains.base", "Chain.invoke", function(_chain)),
    Patch("langchain_classic.chains.base", "Chain.ainvoke", coroutine(_chain)),
    Patch("langchain_classic.agents.agent", "AgentExecutor.stream", generator(_execute)),
    Patch("langchain_classic.agents.agent", "AgentExecutor.astream", async_generator(_execute)),
]
