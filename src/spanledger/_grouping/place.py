"""Begins each model call, tool call and framework's turn in its place in the tree."""

from collections.abc import Mapping
from typing import Any

from .._core.facts import BATCH, OTHER, Request
from .._operations.batch_call import BatchCall
from .._operations.model_call import ModelCall
from .._operations.operation import Position
from .._operations.position import mark_counted
from .._operations.relayed_call import RelayedCall, claim_relay, clients_call_at
from .._operations.tool_call import ToolCall
from .._operations.turn import AGENT, CHAIN, RUN, TEAM, Turn, TurnPolicy, turn_of
from .._otel.attributes import Attributes
from .._support import deferred
from . import inferred
from .caller import caller_at
from .framework_turns import Agent, Member, Run
from .nesting import call_stack
from .pending_round import Siblings
from .rounds import tracker_for


def place_call(
    request: Request, position: Position, *, internal: bool = False, ancestry: tuple[int, ...] | None = None
) -> ModelCall:
    """Begin a model call in its turn, and arrange for the tools that its reply asks for to be tracked.

    Args:
        request: What the call asks of the model.
        position: Where the code that makes the call is.
        internal: Whether a framework makes the call for itself, and not as an agent's next step.
        ancestry: The `task_ancestry` of the task that waits for the call, if that is not the current one.
    """
    deferred.moved_on()
    if internal and isinstance(position.parent, Agent):
        position = position._replace(side=True)

    clients_call = clients_call_at(position)
    if clients_call and clients_call.offers_tools and tracker_for(position.parent) is None:
        position = position._replace(side=True)  # A gateway begins no loop, as its client runs the tools.

    # A turn or a round stands outside another instrumentor's span for this same call. That span is left to be charged
    # only where it may have usage that we cannot read.
    outer = position
    if position.ancestors and request.operation != OTHER:
        outer = mark_counted(position)
    parent = outer.parent

    after_end = None
    is_lone_call = parent is None and not request.offers_tools and not inferred.open_loops
    if not (is_lone_call or position.side or isinstance(parent, ModelCall)):
        tracker = tracker_for(parent)
        if tracker is None:
            position, after_end = inferred.place_call(request, position, outer, ancestry)
        else:
            position, after_end = tracker.place_call(request, position, outer)

    call: ModelCall
    if clients_call and claim_relay(request, position, clients_call):
        call = RelayedCall(request, position, clients_call)
    elif request.operation == BATCH:
        call = BatchCall(request, position)
    else:
        call = ModelCall(request, position)
    is_main_call = call.turn is not None and not call.side
    if is_main_call:
        call.after_end = after_end
    return call


def place_tool(
    name: str,
    call_id: str | None,
    position: Position,
    *,
    keys: Attributes | None = None,
    siblings: Siblings = None,
    runs: bool = True,
    is_apps_name: bool = False,
) -> ToolCall:
    """Begin a tool call in the round of the reply that asked for it, or at `position` if no reply did.

    Args:
        name: The tool's name.
        call_id: The id that the model gave the call, if the wrapper knows it.
        position: Where the code that runs the tool is.
        keys: Budget keys that the framework has for the call.
        siblings: Returns all the tool calls of the reply, for a reply that we did not see.
        runs: False for a call that was turned down, and will reach no tool.
        is_apps_name: Whether the app is known to have a tool of this name.
    """
    pending = None
    is_middlewares_own = runs and position.side and call_id is None
    if not is_middlewares_own:
        deferred.moved_on()
        tracker = tracker_for(position.parent)
        if tracker is None:
            pending = inferred.round_for(name, call_id, position, siblings)
        else:
            pending = tracker.round_for(name, call_id, position, siblings)

    if pending is None:
        return ToolCall(name, call_id, position, keys=keys, is_apps_name=is_apps_name)
    if not pending.turn.policy.app_runs_tools:
        pending.turn.note_answer()
    return pending.begin_tool(name, call_id, position, keys, runs=runs, is_apps_name=is_apps_name)


def place_turn(name: str, policy: TurnPolicy, position: Position, keys: Mapping[str, Any]) -> Turn:
    """Begin the turn of a prebuilt agent, a graph, a chain or a realtime session."""
    if policy is AGENT:
        return Agent(name, position, keys)
    if policy is CHAIN:  # A hand-written loop may run a chain as side work between two of its calls.
        position = inferred.position_beside_loop(position, caller_at(position)) or position
    return Turn(name, position, policy, keys=keys)


def place_run(name: str, position: Position, *, team: bool, member: bool, conversation: object) -> Run | Member:
    """Begin one run of a framework's agent or team.

    It is a turn, unless a team runs it or it is a `member` of the run that it is directly in. Then it is a step.
    Side work is never a step, as a step's model calls decide its turn's outcome.
    """
    parent = position.parent
    outer = turn_of(parent) if isinstance(parent, Run | Member) else None
    if outer and outer.open and not position.side and (member or outer.policy is TEAM):
        return Member(name, position)

    if outer:  # A guardrail, a hook or a validator runs it.
        position = position._replace(side=True)
    elif inferred.open_loops:
        position = inferred.position_in_a_tool(position, caller_at(position), call_stack()) or position
    return Run(name, position, TEAM if team else RUN, Run.own_conversation(parent, conversation))
