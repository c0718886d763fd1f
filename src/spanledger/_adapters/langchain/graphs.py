"""LangGraph runs as turns, and their nodes as steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import context as otel_context

from ..._core.outcome import UNANSWERED
from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords, async_generator, coroutine, function, generator
from ..._runtime import context
from ..._runtime.handles import Handle
from ..._runtime.loops import inference
from ..._runtime.loops.agent import Agent
from ..._runtime.operation import Operation
from ..._runtime.step import Step
from ..._runtime.turn import Turn
from ..formats.json_values import as_dict, field, items, text
from .messages import answers_in, tool_requests
from .observers import argument, before
from .run_config import keys_of

HOOK_STATE = otel_context.create_key("spanledger.hook_state")
"""The state that the running middleware hook was given."""

_PREBUILT = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")


class _Run(Turn):
    """Of any graph."""


class _AgentRun(_Run, Agent):
    pass


class _GraphRun(_Run):
    """Of a hand-built one."""

    numbers: dict[str, int]  # of the nodes that are about to run side by side


def _is_prebuilt(graph: Any) -> bool:
    for name in ("model", "agent"):
        node = getattr(graph.nodes.get(name), "bound", None)
        if getattr(getattr(node, "func", None) or getattr(node, "afunc", None), "__module__", None) in _PREBUILT:
            return True
    return False


def _run(graph: Any, args: Arguments, kwargs: Keywords) -> Handle[Turn]:
    config, prebuilt = as_dict(argument(args, kwargs, 1, "config")), _is_prebuilt(graph)
    name = text(config.get("run_name")) or text(as_dict(graph.config).get("run_name")) or graph.get_name()
    if name == "LangGraph":  # It has none. An entrypoint's one node has the name of its function.
        name = "agent" if prebuilt else name if "__start__" in graph.nodes else next(iter(graph.nodes), name)
    if prebuilt:
        return Handle(_AgentRun(name, context.here(), keys_of(graph.config, config)))
    turn = _GraphRun(name, context.here(), "graph", keys=keys_of(graph.config, config))
    turn.numbers = {}
    return Handle(turn)


def _number_nodes(turn: _GraphRun, runner: Any, args: Arguments, kwargs: Keywords) -> None:
    """In the graph's order, which is the same on every run, as the order in which threads start is not."""
    tasks = items(argument(args, kwargs, 0, "tasks"))
    turn.numbers = {task.id: turn.next_number() for task in tasks if task.name != "__start__"}


class _NodeHandle(Handle[Operation]):
    """Marks a pause at once, as the app may stop reading before the graph hears of it."""

    def __init__(self, task: Any, turn: Turn, step: Step | None = None) -> None:
        self.operation, self._task, self._turn = turn, task, turn
        if step:
            super().__init__(step)

    def end(self, error: BaseException | None = None) -> None:
        if error is not None:
            self._turn.note_pause(error)
        super().end(error)

    def _written(self) -> Iterator[Sequence[Any]]:
        return (items(value) or [value] for _, value in self._task.writes)


class _StepHandle(_NodeHandle):
    def returned(self, value: object) -> None:
        for messages in self._written() if inference.waiting else ():
            if answers := answers_in(messages):
                inference.answer(answers, self.operation.inside())


class _ReactHandle(_NodeHandle):
    """`create_react_agent` swaps a reply that it has no steps left for with an apology."""

    def returned(self, value: object) -> None:
        replies = [m for messages in self._written() for m in messages if field(m, "type") == "ai"]
        if self._turn.last is UNANSWERED and replies and not any(map(tool_requests, replies)):
            _out_of_steps(self._turn, self._task.config)


class _AnswerHandle(_NodeHandle):
    """`create_agent` can take its structured answer from a tool call, also of a model that cannot be forced to one."""

    def returned(self, value: object) -> None:
        if dict(self._task.writes).get("structured_response") is not None:
            self._turn.note_answer()


# A prebuilt agent's own nodes, but for `tools`, whose calls have layers of their own. Any other is a middleware hook.
_AGENT_NODES = {
    "model": _AnswerHandle,
    "agent": _ReactHandle,
    "generate_structured_response": _NodeHandle,
}


def _node(_: Any, args: Arguments, kwargs: Keywords) -> _NodeHandle | None:
    task = argument(args, kwargs, 0, "task")
    parent = otel_context.get_current().get(context.OPERATION_KEY)
    if task.name == "__start__":
        return None
    if isinstance(parent, _AgentRun):
        return None if task.name == "tools" else _agent_node(task, parent)
    if isinstance(parent, _GraphRun):
        return _StepHandle(task, parent, Step(task.name, context.here(), parent.numbers.pop(task.id, None)))
    if isinstance(parent, Operation) and parent.turn:  # A task of the functional API stands under its caller.
        return _StepHandle(task, parent.turn, Step(task.name, context.here()))
    return None


def _agent_node(task: Any, agent: Agent) -> _NodeHandle:
    handle = _AGENT_NODES.get(task.name, _NodeHandle)(task, agent)
    if task.name not in _AGENT_NODES:
        handle.context = otel_context.set_value(HOOK_STATE, task.input, otel_context.set_value(context.SIDE_KEY, agent))
    elif task.name in ("model", "agent"):
        agent.offered_tools = False  # Middleware may take the tools away for a last answer, which is no side call.
    return handle


def _leave_loop(turn: _Run, loop: Any, args: Arguments, kwargs: Keywords) -> None:
    if args[1] is not None:
        turn.note_pause(args[1])
    if loop.status == "out_of_steps":
        _out_of_steps(turn, loop.config)


def _out_of_steps(turn: Turn, config: Any) -> None:
    limit = config["recursion_limit"]
    turn.hit_limit(limit, limit, "steps")


_RUNNER, _LOOP = "langgraph.pregel._runner", "langgraph.pregel._loop"

PATCHES = [
    # Every way to run a graph passes through these two.
    Patch("langgraph.pregel.main", "Pregel.stream", generator(_run)),
    Patch("langgraph.pregel.main", "Pregel.astream", async_generator(_run)),
    # These are given all the nodes of one step of the graph.
    Patch(_RUNNER, "PregelRunner.tick", before(_GraphRun, _number_nodes)),
    Patch(_RUNNER, "PregelRunner.atick", before(_GraphRun, _number_nodes)),
    # The runner's own names for running one node, with its retries.
    Patch(_RUNNER, "run_with_retry", function(_node)),
    Patch(_RUNNER, "arun_with_retry", coroutine(_node)),
    # The one place that sees every pause, and the recursion limit.
    Patch(_LOOP, "SyncPregelLoop.__exit__", before(_Run, _leave_loop)),
    Patch(_LOOP, "AsyncPregelLoop.__aexit__", before(_Run, _leave_loop)),
]
