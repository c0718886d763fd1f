"""Traces the runs of langchain-classic's chains as turns. `AgentExecutor` is one of those chains."""

import sys
import time
from typing import Any

from ..._patching import Arguments, Keywords, Table, argument, before, calls, streams
from ..._recorder import AGENT, TurnHandle
from ..._support import Target
from ..formats.json_values import as_dict, text
from . import internals
from .chains import begin_chain
from .internals import EXECUTOR_MODULE
from .lazy import lazy_patches
from .run_config import keys_of, own_config


class _ExecutorRun(TurnHandle):
    """A run of an `AgentExecutor`.

    An app can stream a run, or iterate over it. `stream` makes an iterator too, which must not begin a second run, so
    it sets `awaits_iterator`.
    """

    def __init__(self, executor: Any, config: object, *, awaits_iterator: bool = False) -> None:
        agent = internals.agent_of(executor)
        lazy_patches.wrap(type(agent), "return_stopped_response", _limit_wrapper)

        self.awaits_iterator = awaits_iterator
        self._max_iterations = executor.max_iterations
        self._max_seconds = executor.max_execution_time
        self._started_at = time.time()

        name = text(as_dict(config).get("run_name")) or text(executor.name) or "AgentExecutor"
        super().__init__(name, AGENT, keys_of(own_config(executor), config))

    def stopped_at_limit(self) -> None:
        """Report the limit that has stopped the run. The executor does not say which of its two limits that was."""
        seconds = time.time() - self._started_at
        if self._is_out_of_time(seconds):
            self.hit_limit(round(seconds, 3), self._max_seconds, "seconds")
        else:
            self.hit_limit(self._max_iterations, self._max_iterations)

    def _is_out_of_time(self, seconds: float) -> bool:
        if self._max_seconds is None:
            return False
        if self._max_iterations is None:
            return True
        # Too few rounds alone prove nothing, as the executor counts an unreadable reply as an iteration too.
        return bool(seconds >= self._max_seconds and self.rounds < self._max_iterations)


def _begin_invoke(chain: Any, args: Arguments, kwargs: Keywords) -> TurnHandle | None:
    executor_class = getattr(sys.modules.get(EXECUTOR_MODULE), "AgentExecutor", None)
    if executor_class is not None and isinstance(chain, executor_class):
        return _ExecutorRun(chain, argument(args, kwargs, 1, "config"))
    return begin_chain(chain, args, kwargs)


def _begin_stream(executor: Any, args: Arguments, kwargs: Keywords) -> TurnHandle:
    return _ExecutorRun(executor, argument(args, kwargs, 1, "config"), awaits_iterator=True)


def _begin_iteration(iterator: Any, args: Arguments, kwargs: Keywords) -> TurnHandle | None:
    run = _ExecutorRun.current()
    if run and run.awaits_iterator:
        run.awaits_iterator = False
        return None
    config = {"run_name": iterator.run_name, "metadata": iterator.metadata}
    return _ExecutorRun(iterator.agent_executor, config)


def _report_limit(run: _ExecutorRun, agent: Any, args: Arguments, kwargs: Keywords) -> None:
    run.stopped_at_limit()


_limit_wrapper = before(_ExecutorRun.current, _report_limit)

_NO_TURN = "the run of an AgentExecutor or a chain is no turn"
_ITERATOR_METHODS = "AgentExecutorIterator.__iter__ AgentExecutorIterator.__aiter__"

PATCHES: Table = {
    Target("langchain_classic.chains.base", "Chain.invoke Chain.ainvoke", _NO_TURN): calls(_begin_invoke),
    Target(EXECUTOR_MODULE, "AgentExecutor.stream AgentExecutor.astream", _NO_TURN): streams(_begin_stream),
    Target("langchain_classic.agents.agent_iterator", _ITERATOR_METHODS, _NO_TURN): streams(_begin_iteration),
}
