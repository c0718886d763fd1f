"""LangGraph runs as turns, and their nodes as steps."""

from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import context as otel_context

from ..._core.outcome import Ending
from ..._patching import Arguments, Keywords, Table, argument, before, calls, streams
from ..._recorder import AGENT, GRAPH, StepHandle, TurnHandle
from ..._support import Target
from ..formats.json_values import as_dict, field, items, text
from . import internals
from .messages import answers_in, tool_requests
from .refusals import POSTPONED, PostponedRefusal, raising
from .run_config import keys_of

HOOK_STATE = otel_context.create_key("spanledger.hook_state")
"""The state that the running middleware hook was given."""

_PREBUILT = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")


class _Run(TurnHandle):
    """A run of a graph. If a refusal was postponed in its last step, it ends with that."""

    def __init__(self, name: str, keys: dict[str, Any], *, prebuilt: bool) -> None:
        super().__init__(name, AGENT if prebuilt else GRAPH, keys)
        self._postponed = PostponedRefusal()
        self.context = otel_context.set_value(POSTPONED, self._postponed, self.context)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._postponed.open = False
        super().end(error or self._postponed.error, ending)

    def raise_after_call(self, result: object) -> None:
        error = self._postponed.take()
        if error is not None:
            raise error


class _AgentRun(_Run):
    """A run of a prebuilt agent."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        super().__init__(name, keys, prebuilt=True)


class _GraphRun(_Run):
    """A run of a hand-built graph."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        super().__init__(name, keys, prebuilt=False)
        self.numbers: dict[str, int] = {}  # of the nodes that are about to run side by side


def _is_prebuilt(graph: Any) -> bool:
    for name in ("model", "agent"):
        node = getattr(graph.nodes.get(name), "bound", None)
        if getattr(getattr(node, "func", None) or getattr(node, "afunc", None), "__module__", None) in _PREBUILT:
            return True
    return False


def _run(graph: Any, args: Arguments, kwargs: Keywords) -> TurnHandle:
    config, prebuilt = as_dict(argument(args, kwargs, 1, "config")), _is_prebuilt(graph)
    name = text(config.get("run_name")) or text(as_dict(graph.config).get("run_name")) or graph.get_name()
    if name == "LangGraph":  # It has none. An entrypoint's one node has the name of its function.
        name = "agent" if prebuilt else name if "__start__" in graph.nodes else next(iter(graph.nodes), name)
    keys = keys_of(graph.config, config)
    return _AgentRun(name, keys) if prebuilt else _GraphRun(name, keys)


def _number_nodes(run: _GraphRun, runner: Any, args: Arguments, kwargs: Keywords) -> None:
    """In the graph's order, which is the same on every run, as the order in which threads start is not."""
    tasks = items(argument(args, kwargs, 0, "tasks"))
    run.numbers = {task.id: run.next_number() for task in tasks if task.name != "__start__"}


class _GraphNode(StepHandle):
    """A node of a hand-built graph, or a task of the functional API. It may answer tool calls by itself."""

    def __init__(self, task: Any, number: int | None) -> None:
        super().__init__(task.name, number)
        self._task = task

    def returned(self, value: object) -> None:
        for messages in _written(self._task) if self.may_answer else ():
            if answers := answers_in(messages):
                self.answered(answers)


class _AgentNode(StepHandle):
    """A node of a prebuilt agent: one that calls its model, or else a middleware hook."""

    def __init__(self, task: Any, run: _AgentRun) -> None:
        is_hook = task.name not in ("model", "agent", "generate_structured_response")
        super().__init__(None, side=is_hook)
        self._task, self._run = task, run
        if is_hook:
            self.context = otel_context.set_value(HOOK_STATE, task.input, self.context)
        elif task.name in ("model", "agent"):
            run.own_call_follows()

    def returned(self, value: object) -> None:
        # `create_agent` can take its structured answer from a tool call, also where the model cannot be forced to one.
        if self._task.name == "model" and dict(self._task.writes).get("structured_response") is not None:
            self._run.answered()
        # `create_react_agent` swaps a reply that it has no steps left for with an apology.
        elif self._task.name == "agent" and self._run.awaits_answers:
            replies = [m for messages in _written(self._task) for m in messages if field(m, "type") == "ai"]
            if replies and not any(map(tool_requests, replies)):
                _out_of_steps(self._run, self._task.config)


def _written(task: Any) -> Iterator[Sequence[Any]]:
    return (items(value) or [value] for _, value in task.writes)


def _node(_: Any, args: Arguments, kwargs: Keywords) -> StepHandle | None:
    task, run = argument(args, kwargs, 0, "task"), TurnHandle.current()
    if task.name == "__start__":
        return None
    if isinstance(run, _AgentRun):
        return None if task.name == "tools" else _AgentNode(task, run)  # Tool calls have wrappers of their own.
    if isinstance(run, _GraphRun):
        return _GraphNode(task, run.numbers.pop(task.id, None))
    return _GraphNode(task, None) if StepHandle.is_in_a_turn() else None


def _leave_loop(run: TurnHandle, loop: Any, args: Arguments, kwargs: Keywords) -> None:
    if isinstance(run, _Run):
        if args[1] is not None:
            run.interrupted(args[1])
        if loop.status == "out_of_steps":
            _out_of_steps(run, loop.config)


def _out_of_steps(run: TurnHandle, config: Any) -> None:
    run.hit_limit(config["recursion_limit"], config["recursion_limit"], "steps")


PATCHES: Table = {
    # Every way to run a graph passes through these two.
    Target("langgraph.pregel.main", "Pregel.stream Pregel.astream", "a graph's run is no turn"): streams(_run),
    internals.TICK: raising(before(_GraphRun.current, _number_nodes)),
    internals.RUN_NODE: calls(_node),
    internals.LEAVE_LOOP: before(TurnHandle.current, _leave_loop),
}
