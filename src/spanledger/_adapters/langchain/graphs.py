"""Traces the runs of LangGraph's graphs as turns, and their nodes as steps.

A prebuilt agent is the graph that `create_agent` or `create_react_agent` makes. We know what its nodes do, so they get
no spans of their own. Every other graph is called hand-built here, and each of its nodes is a step.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import context as otel_context

from ..._core.outcome import Ending
from ..._patching import Arguments, Keywords, Table, argument, before, calls, streams
from ..._recorder import AGENT, GRAPH, Handle, StepHandle, TurnHandle
from ..._recorder.attribution import with_step
from ..._support import Target, contained
from ..formats.json_values import as_dict, field, items, text
from . import checkpoints, internals, new_messages
from .messages import answers_in, tool_requests
from .refusals import POSTPONED_REFUSAL_KEY, PostponedRefusal, raise_postponed_refusal
from .run_config import keys_of
from .run_context import keys_in_context
from .steps import step_of_node

HOOK_STATE_KEY = otel_context.create_key("spanledger.hook_state")
"""The context key of the graph's state, as the running middleware hook was given it."""

_PREBUILT_MODULES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
_DEFAULT_GRAPH_NAME = "LangGraph"
_START_NODE = "__start__"
_TOOLS_NODE = "tools"

# The node that calls the model is "model" in `create_agent`, and "agent" in `create_react_agent`.
_MODEL_NODES = ("model", "agent")


class _GraphRun(TurnHandle):
    """A run of any graph. If a refusal was postponed in the run's last step, the run ends with that refusal."""

    def __init__(self, name: str, keys: dict[str, Any], *, prebuilt: bool) -> None:
        policy = AGENT if prebuilt else GRAPH
        super().__init__(name, policy, keys)
        self._postponed = PostponedRefusal()
        self.context = otel_context.set_value(POSTPONED_REFUSAL_KEY, self._postponed, self.context)
        self._loop: Any = None  # It is kept only for a run that can be resumed.

    def loop_begins(self, loop: Any) -> None:
        """Go on from the pause that the run resumes, if it resumes one."""
        if loop.checkpointer is None or loop.is_nested:  # A subgraph pauses and resumes with the graph around it.
            return
        self._loop = loop
        pause_ids = checkpoints.resumed_from(loop)
        if pause_ids:
            self.resumed(pause_ids)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._postponed.close()
        error = error or self._postponed.error
        loop = self._loop
        self._loop = None
        if loop is not None and self.is_paused:
            self.end_at_pause(checkpoints.current_id(loop), error, ending)
        else:
            super().end(error, ending)

    def raise_after_call(self, result: object) -> None:
        error = self._postponed.take()
        if error is not None:
            raise error


class _PrebuiltRun(_GraphRun):
    """A run of a prebuilt agent."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        super().__init__(name, keys, prebuilt=True)


class _HandBuiltRun(_GraphRun):
    """A run of a hand-built graph."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        super().__init__(name, keys, prebuilt=False)
        self.step_numbers: dict[str, int] = {}  # for the nodes that are about to run side by side, by their tasks' ids


class _HandBuiltNode(StepHandle):
    """A node of a hand-built graph, or a task of the functional API. It may answer tool calls by itself."""

    def __init__(self, task: Any, number: int | None) -> None:
        super().__init__(task.name, number)
        self._task = task
        self.context = with_step(task.name, self.context)

    def returned(self, value: object) -> None:
        if not self.may_answer:
            return
        for messages in _lists_written_by(self._task):
            answers = answers_in(messages)
            if answers:
                self.answered(answers)


class _PrebuiltNode(StepHandle):
    """A node of a prebuilt agent. It either calls the agent's model or runs a middleware hook."""

    def __init__(self, task: Any, run: _PrebuiltRun) -> None:
        is_model_node = task.name in _MODEL_NODES
        is_hook = not is_model_node and task.name != "generate_structured_response"
        super().__init__(None, side=is_hook)
        self._task = task
        self._run = run
        self.context = with_step(step_of_node(task.name), self.context)

        if is_hook:
            self.context = otel_context.set_value(HOOK_STATE_KEY, task.input, self.context)
        elif is_model_node:
            run.own_call_follows()

    def returned(self, value: object) -> None:
        task = self._task
        # `create_agent` can take its structured answer from a tool call, even if the model cannot be forced to one.
        if task.name == "model" and dict(task.writes).get("structured_response") is not None:
            self._run.answered()
        # When `create_react_agent` has no steps left for a reply's tools, it writes an apology in the reply's place.
        elif task.name == "agent" and self._run.awaits_answers and _wrote_reply_without_tools(task):
            _report_step_limit(self._run, task.config)


class _PrebuiltToolsNode(Handle[Any]):
    """The node that runs a prebuilt agent's tools. It only names the step, as tool calls have wrappers of their own."""

    def __init__(self) -> None:
        self.context = with_step(_TOOLS_NODE)


def _lists_written_by(task: Any) -> Iterator[Sequence[Any]]:
    """Yield each value that a node has written to the graph's state. A single value comes in a list of its own."""
    for _, value in task.writes:
        yield items(value) or [value]


def _wrote_reply_without_tools(task: Any) -> bool:
    """Return whether a node has written a model's reply, and none that asks for tools."""
    wrote_reply = False
    for messages in _lists_written_by(task):
        for message in messages:
            if field(message, "type") == "ai":
                if tool_requests(message):
                    return False
                wrote_reply = True
    return wrote_reply


def _is_prebuilt(graph: Any) -> bool:
    """Return whether a graph is a prebuilt agent, which shows in the module that defines its model node."""
    for name in _MODEL_NODES:
        runnable = getattr(graph.nodes.get(name), "bound", None)
        function = getattr(runnable, "func", None) or getattr(runnable, "afunc", None)
        if getattr(function, "__module__", None) in _PREBUILT_MODULES:
            return True
    return False


def _begin_run(graph: Any, args: Arguments, kwargs: Keywords) -> TurnHandle:
    config = as_dict(argument(args, kwargs, 1, "config"))
    is_prebuilt = _is_prebuilt(graph)

    name = text(config.get("run_name")) or text(as_dict(graph.config).get("run_name")) or graph.get_name()
    if name == _DEFAULT_GRAPH_NAME:
        if is_prebuilt:
            name = "agent"
        elif _START_NODE not in graph.nodes:  # It is an entrypoint, whose only node has the name of its function.
            name = next(iter(graph.nodes), name)

    keys = keys_in_context(kwargs.get("context"), graph.context_schema)
    keys |= keys_of(graph.config, config)
    if is_prebuilt:
        return _PrebuiltRun(name, keys)
    return _HandBuiltRun(name, keys)


def _number_nodes(run: _HandBuiltRun, runner: Any, args: Arguments, kwargs: Keywords) -> None:
    """Number the nodes that are about to run side by side.

    They are numbered in the graph's order, which is the same on every run. The order in which threads start is not.
    """
    tasks = items(argument(args, kwargs, 0, "tasks"))
    run.step_numbers = {task.id: run.next_number() for task in tasks if task.name != _START_NODE}


def _begin_node(_: Any, args: Arguments, kwargs: Keywords) -> Handle[Any] | None:
    task = argument(args, kwargs, 0, "task")
    if task.name == _START_NODE:
        return None

    run = TurnHandle.current()
    if isinstance(run, _PrebuiltRun):
        if task.name == _TOOLS_NODE:
            return _PrebuiltToolsNode()
        return _PrebuiltNode(task, run)
    if isinstance(run, _HandBuiltRun):
        return _HandBuiltNode(task, run.step_numbers.pop(task.id, None))
    if StepHandle.is_in_a_turn():
        return _HandBuiltNode(task, None)
    return None


def _take_input(wrapped: Any, loop: Any, args: Arguments, kwargs: Keywords) -> Any:
    new_messages.answer_open_calls(loop)
    with contained("resume a run"):
        run = _GraphRun.current()
        if run is not None:
            run.loop_begins(loop)
    return wrapped(*args, **kwargs)


def _read_loop_exit(run: TurnHandle, loop: Any, args: Arguments, kwargs: Keywords) -> None:
    """Report a pause or the recursion limit, as a graph leaves the `with` block of its loop."""
    if not isinstance(run, _GraphRun):
        return
    error = args[1]  # The arguments are those of `__exit__`.
    if error is not None:
        run.interrupted(error)
    if loop.status == "out_of_steps":
        _report_step_limit(run, loop.config)


def _report_step_limit(run: TurnHandle, config: Any) -> None:
    limit = config["recursion_limit"]
    run.hit_limit(limit, limit, "steps")


PATCHES: Table = {
    # Every way to run a graph passes through these two methods.
    Target("langgraph.pregel.main", "Pregel.stream Pregel.astream", "a graph's run is no turn"): streams(_begin_run),
    internals.TICK: raise_postponed_refusal(before(_HandBuiltRun.current, _number_nodes)),
    internals.RUN_NODE: calls(_begin_node),
    internals.TAKE_INPUT: _take_input,
    internals.LEAVE_LOOP: before(TurnHandle.current, _read_loop_exit),
}
