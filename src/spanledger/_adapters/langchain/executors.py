"""The chains of langchain-classic, and AgentExecutor among them, as turns."""

from __future__ import annotations

import time
from typing import Any

from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords, async_generator, coroutine, function, generator
from ..._runtime import context
from ..._runtime.handles import Handle
from ..._runtime.loops.agent import Agent
from ..._runtime.turn import Turn
from ..formats.json_values import as_dict, text
from .chains import compose
from .observers import argument, before, lazy_patches, running
from .run_config import keys_of, own


class _ExecutorRun(Agent):
    max_iterations: int | None = None
    max_seconds: float | None = None
    awaits_iterator = False  # `stream` began it, and the iterator that it makes is the same run


def _begin(executor: Any, config: object, *, streamed: bool = False) -> Handle[Turn]:
    lazy_patches.wrap(type(executor._action_agent), "return_stopped_response", _STOPPED)
    name = text(as_dict(config).get("run_name")) or text(executor.name) or "AgentExecutor"
    turn = _ExecutorRun(name, context.here(), keys_of(own(executor), config))
    turn.max_iterations, turn.max_seconds = executor.max_iterations, executor.max_execution_time
    turn.awaits_iterator = streamed
    return Handle(turn)


def _invoke(chain: Any, args: Arguments, kwargs: Keywords) -> Handle[Turn] | None:
    if hasattr(type(chain), "_perform_agent_action"):
        return _begin(chain, argument(args, kwargs, 1, "config"))
    return compose(chain, args, kwargs)


def _stream(executor: Any, args: Arguments, kwargs: Keywords) -> Handle[Turn]:
    return _begin(executor, argument(args, kwargs, 1, "config"), streamed=True)


def _iterate(iterator: Any, args: Arguments, kwargs: Keywords) -> Handle[Turn] | None:
    if (turn := running(_ExecutorRun)) and turn.awaits_iterator:
        turn.awaits_iterator = False
        return None
    return _begin(iterator.agent_executor, {"run_name": iterator.run_name, "metadata": iterator.metadata})


def _stopped(turn: _ExecutorRun, agent: Any, args: Arguments, kwargs: Keywords) -> None:
    """The executor does not say which limit it was, and counts an unreadable reply as an iteration too."""
    seconds, most = (time.time_ns() - turn.started) / 1e9, turn.max_iterations
    if turn.max_seconds is not None and (most is None or (seconds >= turn.max_seconds and turn.steps < most)):
        turn.hit_limit(round(seconds, 3), turn.max_seconds, "seconds")
    else:
        turn.hit_limit(most, most)


_STOPPED = before(_ExecutorRun, _stopped)
_CHAIN, _EXECUTOR = "langchain_classic.chains.base", "langchain_classic.agents.agent"

PATCHES = [
    Patch(_CHAIN, "Chain.invoke", function(_invoke)),
    Patch(_CHAIN, "Chain.ainvoke", coroutine(_invoke)),
    Patch(_EXECUTOR, "AgentExecutor.stream", generator(_stream)),
    Patch(_EXECUTOR, "AgentExecutor.astream", async_generator(_stream)),
    Patch(f"{_EXECUTOR}_iterator", "AgentExecutorIterator.__iter__", generator(_iterate)),
    Patch(f"{_EXECUTOR}_iterator", "AgentExecutorIterator.__aiter__", async_generator(_iterate)),
]
