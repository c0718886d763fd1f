"""The chains of langchain-classic, and AgentExecutor among them, as turns."""

import sys
import time
from typing import Any

from ..._patching import Arguments, Keywords, Table, argument, before, calls, streams
from ..._recorder import AGENT, TurnHandle
from ..._support import Target
from ..formats.json_values import as_dict, text
from . import internals
from .chains import compose
from .lazy import lazy_patches
from .run_config import keys_of, own


class _ExecutorRun(TurnHandle):
    """A run of an `AgentExecutor`. If `stream` began it, the iterator that this makes is the same run."""

    def __init__(self, executor: Any, config: object, *, awaits_iterator: bool = False) -> None:
        lazy_patches.wrap(type(internals.agent_of(executor)), "return_stopped_response", _STOPPED)
        name = text(as_dict(config).get("run_name")) or text(executor.name) or "AgentExecutor"
        self.max_iterations, self.max_seconds = executor.max_iterations, executor.max_execution_time
        self.awaits_iterator, self.started = awaits_iterator, time.time()
        super().__init__(name, AGENT, keys_of(own(executor), config))


def _invoke(chain: Any, args: Arguments, kwargs: Keywords) -> TurnHandle | None:
    if isinstance(chain, getattr(sys.modules.get(internals.EXECUTOR), "AgentExecutor", ())):
        return _ExecutorRun(chain, argument(args, kwargs, 1, "config"))
    return compose(chain, args, kwargs)


def _stream(executor: Any, args: Arguments, kwargs: Keywords) -> TurnHandle:
    return _ExecutorRun(executor, argument(args, kwargs, 1, "config"), awaits_iterator=True)


def _iterate(iterator: Any, args: Arguments, kwargs: Keywords) -> TurnHandle | None:
    if (run := _ExecutorRun.current()) and run.awaits_iterator:
        run.awaits_iterator = False
        return None
    return _ExecutorRun(iterator.agent_executor, {"run_name": iterator.run_name, "metadata": iterator.metadata})


def _stopped(run: _ExecutorRun, agent: Any, args: Arguments, kwargs: Keywords) -> None:
    """The executor does not say which limit it was, and counts an unreadable reply as an iteration too."""
    seconds, most = time.time() - run.started, run.max_iterations
    if run.max_seconds is not None and (most is None or (seconds >= run.max_seconds and run.rounds < most)):
        run.hit_limit(round(seconds, 3), run.max_seconds, "seconds")
    else:
        run.hit_limit(most, most)


_STOPPED, _LOST = before(_ExecutorRun.current, _stopped), "the run of an AgentExecutor or a chain is no turn"
_ITERATE = "AgentExecutorIterator.__iter__ AgentExecutorIterator.__aiter__"

PATCHES: Table = {
    Target("langchain_classic.chains.base", "Chain.invoke Chain.ainvoke", _LOST): calls(_invoke),
    Target(internals.EXECUTOR, "AgentExecutor.stream AgentExecutor.astream", _LOST): streams(_stream),
    Target(f"{internals.EXECUTOR}_iterator", _ITERATE, _LOST): streams(_iterate),
}
