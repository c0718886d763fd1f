"""LangGraph runs as turns, and their nodes as steps."""

from __future__ import annotations

from typing import Any

from ..._core import outcome
from ..._core.faults import contained
from ..._core.outcome import SUSPENDED
from ..._runtime import loops, tree
from ..._runtime.layers import Layer
from ..._runtime.operation import Operation, Step
from ..._runtime.patches import Patch
from ..._runtime.turns import Turn
from ..._runtime.wrapping import Arguments, Keywords, async_generator, coroutine, function, generator
from ..wire.values import table, text
from .messages import answers_in, argument, keys_of_config

_REACT_AGENT = "langgraph.prebuilt.chat_agent_executor"
_PREBUILT = ("langchain.agents.factory", _REACT_AGENT)


class _GraphRun(Turn):
    builder: str | None = None


def _builder(graph: Any) -> str | None:
    """The module that made the graph, if it is a prebuilt agent."""
    for name in ("model", "agent"):
        node = getattr(graph.nodes.get(name), "bound", None)
        module = getattr(getattr(node, "func", None) or getattr(node, "afunc", None), "__module__", None)
        if module in _PREBUILT:
            return str(module)
    return None


def _run(graph: Any, args: Arguments, kwargs: Keywords) -> Layer[Turn]:
    config, builder = table(argument(args, kwargs, 1, "config")), _builder(graph)
    name = text(config.get("run_name")) or text(table(graph.config).get("run_name")) or graph.get_name()
    name = "agent" if builder and name == "LangGraph" else name
    turn = _GraphRun(name, tree.here(), "agent" if builder else "graph", keys=keys_of_config(graph.config, config))
    turn.builder = builder
    return Layer(turn)


class _NodeLayer(Layer[Operation]):
    """A step, or for a prebuilt agent's own nodes only a watch for a pause."""

    def __init__(self, task: Any, site: tree.Site, turn: Turn) -> None:
        plumbing = turn.style == "agent" and site.parent is turn
        super().__init__(turn if plumbing else Step(task.name, site), owner=not plumbing)
        self._task, self._turn = task, turn

    def returned(self, value: object) -> None:
        for _, written in self._task.writes if self.owner else ():
            if answers := answers_in(written if isinstance(written, list) else [written]):
                loops.answer(answers, self.operation.inside())

    def end(self, error: BaseException | None = None) -> None:
        if error is not None and outcome.of_error(error, "app") is SUSPENDED:
            self._turn.mark(SUSPENDED)
        super().end(error)


def _node(_: Any, args: Arguments, kwargs: Keywords) -> _NodeLayer | None:
    task, site = argument(args, kwargs, 0, "task"), tree.here()
    turn = site.parent.turn if site.parent else None
    return _NodeLayer(task, site, turn) if turn and task.name != "__start__" else None


def _leave_loop(wrapped: Any, loop: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The one place that sees every pause, and every way of running out of steps."""
    with contained("read an outcome"):
        turn, error = tree.here().parent, args[1]
        if isinstance(turn, _GraphRun):
            # `create_react_agent` swaps a reply that it has no steps left for with an apology.
            apologised = turn.builder == _REACT_AGENT and turn.last is loops.UNANSWERED and loop.stop - loop.step < 2
            if error is not None and outcome.of_error(error, "app") is SUSPENDED:
                turn.mark(SUSPENDED)
            elif error is None and (loop.status == "out_of_steps" or apologised):
                limit = loop.config["recursion_limit"]
                turn.hit_limit(limit, limit, "steps")
    return wrapped(*args, **kwargs)


PATCHES = [
    # Every way to run a graph passes through these two.
    Patch("langgraph.pregel.main", "Pregel.stream", generator(_run)),
    Patch("langgraph.pregel.main", "Pregel.astream", async_generator(_run)),
    # The runner's own names for running one node, with its retries.
    Patch("langgraph.pregel._runner", "run_with_retry", function(_node)),
    Patch("langgraph.pregel._runner", "arun_with_retry", coroutine(_node)),
    Patch("langgraph.pregel._loop", "SyncPregelLoop.__exit__", _leave_loop),
    Patch("langgraph.pregel._loop", "AsyncPregelLoop.__aexit__", _leave_loop),
]
