"""Joins calls, rounds and tools into loops, by carrying out what the `LoopMatcher` decides."""

import time
from collections.abc import Iterable
from functools import partial

from .._core import finish_reasons, prompts
from .._core.facts import NO_ID, OTHER, Answers, Request, ToolRequest
from .._core.outcome import COMPLETED, SUSPENDED, UNANSWERED, Ending
from .._operations.model_call import ModelCall
from .._operations.node import Node
from .._operations.operation import Operation, Position
from .._operations.position import mark_counted
from .._operations.tool_call import ToolCall
from .._operations.turn import Turn, turn_of
from .._otel.attributes import Attributes
from .._support import LOCK, deferred, drop
from .agent import Agent
from .caller import caller_at
from .matcher import Caller, LoopMatcher
from .nesting import Stack, call_stack, shows_nesting
from .pending_round import PendingRound, Siblings
from .run import Member, Run

_PAUSED = "paused reply"
_MODEL_ROLES = ("assistant", "ai", "model")


class OpenLoop:
    """A turn between two of its model calls."""

    def __init__(self, turn: Turn, caller: Caller, pending: PendingRound | None, stack: Stack = ()) -> None:
        self.turn, self.caller, self.pending, self.stack = turn, caller, pending, stack
        ends_with = caller.parent_or_root if turn.inferred else turn
        self.ends_with = ends_with if isinstance(ends_with, Node) else None


open_loops: LoopMatcher[OpenLoop] = LoopMatcher(lambda: time.monotonic())


def begin_call(request: Request, position: Position, ancestry: tuple[int, ...] | None = None) -> ModelCall:
    deferred.moved_on()
    # Where a turn or a round would stand. Another instrumentor's span may have the usage that we cannot read.
    outer = mark_counted(position) if position.ancestors and request.operation != OTHER else position
    parent, in_no_loop = outer.parent, outer.parent is None and not request.offers_tools and not open_loops
    if in_no_loop or position.side or isinstance(parent, ModelCall):
        return ModelCall(request, position)
    if isinstance(parent, Run | Member):
        return parent.open_rounds.begin_call(request, position, outer)
    if parent and isinstance(parent.turn, Agent) and not parent.children_are_side_calls:
        return parent.turn.begin_call(request, position, outer)
    caller, answers = caller_at(outer, ancestry), request.answers_in(request.prompt.messages)
    loop, stack = _resume(request, answers, parent, caller), call_stack() if request.offers_tools else ()
    if loop and (loop.turn.inferred or parent is None):
        position = loop.turn.inside(position.context)
    elif request.offers_tools and not loop:
        in_tool = in_a_tool(outer, caller, stack)
        if in_tool or parent is None or parent.children_are_side_calls:
            position = Turn("loop", in_tool or outer, keys=request.keys, inferred=True).inside(position.context)
    elif not loop:
        position = beside(outer, caller) or position
    call = ModelCall(request, position)
    if call.turn is not None and not call.side:
        of_round = outer if position.parent is parent else position
        call.after_end = partial(_after_call, call.turn, of_round, caller, answers, stack)
    return call


def beside(position: Position, caller: Caller) -> Position | None:
    """The position under the open round, for work that a hand-written loop does between two of its calls."""
    with LOCK:
        loop = open_loops.beside(caller)
        if loop is None or loop.pending is None:
            return None
        if caller.parent_or_root is not None:
            open_loops.touch(loop)
    return _under(loop.pending, position, guessed=caller.parent_or_root is None)


def in_a_tool(position: Position, caller: Caller, stack: Stack) -> Position | None:
    """The position under the open round, for a loop or a run that one of a hand-written loop's tools has begun."""
    with LOCK:
        loop = open_loops.nearby(caller)
    if loop is None or loop.pending is None or not loop.turn.policy.app_runs_tools:
        return None
    if (task := loop.caller.task_ancestry[0]) not in caller.task_ancestry:
        return None
    if shows_nesting(stack, loop.stack, [request.name for request in loop.pending.requests]):
        return _under(loop.pending, position, guessed=False)
    # The next conversation on the same thread comes from no deeper than the one that was abandoned.
    if loop.pending.forced or (task == caller.task_ancestry[0] and len(stack) <= len(loop.stack)):
        return None
    return _under(loop.pending, position, guessed=caller.parent is None)


def _under(pending: PendingRound, position: Position, *, guessed: bool) -> Position:
    if not pending.turn.inferred and position.ancestors[0] is not pending.position.ancestors[0]:
        return position._replace(side=True)  # The app's own span is its true parent, and is inside the turn already.
    return pending.round().inside(position.context, guessed=guessed)


def begin_tool(
    name: str,
    call_id: str | None,
    position: Position,
    keys: Attributes | None,
    siblings: Siblings,
    *,
    runs: bool = True,
    is_apps_name: bool = False,
) -> ToolCall:
    deferred.moved_on()
    parent = position.parent
    if isinstance(parent, Run | Member):
        pending: PendingRound | None = parent.open_rounds.round_for(name, call_id, position)
    elif parent and isinstance(parent.turn, Agent) and not parent.children_are_side_calls:
        pending = parent.turn.round_for(name, call_id, position, siblings)
    else:
        pending = _round_for(name, call_id, position, siblings)
    if pending is None:
        return ToolCall(name, call_id, position, keys=keys, is_apps_name=is_apps_name)
    if not pending.turn.policy.app_runs_tools:
        pending.turn.note_answer()
    return pending.begin_tool(name, call_id, position, keys, runs=runs, is_apps_name=is_apps_name)


def answer(answers: Answers, position: Position) -> None:
    """A graph's node has answered tool calls, perhaps by running plain functions."""
    with LOCK:
        loop = open_loops.answered_by(_named(answers, position.parent), caller_at(position))
    if loop and loop.pending:
        loop.pending.answer(answers, position)
        loop.turn.note_answer()


def close_idle() -> None:
    with LOCK:
        idle = open_loops.idle()
    for loop in idle:
        if loop.turn.inferred and not (loop.pending and loop.pending.busy):
            _give_up(loop)


def close_all() -> None:
    with LOCK:
        loops = [loop for loop in open_loops.items() if loop.turn.inferred]
    for loop in reversed(loops):
        _give_up(loop)


def close(turn: Turn) -> None:
    if isinstance(turn.open_loop, OpenLoop):
        _give_up(turn.open_loop)


def after_fork() -> None:
    for loop in open_loops.items():
        _take(loop)


def _named(ids: Iterable[str | None], parent: Operation | None) -> list[str]:
    """Ids as they are known inside `parent`'s turn, so that another turn's equal ids are never taken for them."""
    return [f"{parent.turn_or_root.serial} {id_}" if parent else id_ for id_ in ids if id_]


def _resume(request: Request, answers: Answers, parent: Operation | None, caller: Caller) -> OpenLoop | None:
    """Close the round that the request answers, or find the loop whose request it repeats or continues."""
    if not open_loops:
        return None
    with LOCK:
        opening = partial(prompts.opening, request.prompt)
        vague = next(iter(answers), "").startswith(NO_ID)
        loop = open_loops.answered_by(_named(answers, parent), caller, opening, vague=vague) if answers else None
        if loop is None and open_loops.may_resend(caller):
            found = (open_loops.resent(mark, caller) for mark in _named(_marks_of(request), parent))
            loop = next(filter(None, found), None)
        if loop is None or not _take(loop):
            return None
    if loop.turn.inferred and _only_replays(request, answers, loop.pending):
        _close(loop)
        return None
    if loop.pending:
        loop.pending.answer(answers)
        loop.pending.close(COMPLETED if answers and loop.turn.policy.app_runs_tools else None, now=True)
    return loop


def _only_replays(request: Request, answers: Answers, pending: PendingRound | None) -> bool:
    """A forced call that nobody ran was structured output. The next question's history has it, with a token answer."""
    if pending is None or not (pending.forced and pending.untouched) or any(answers.values()):
        return False
    return any(id_ in answers for id_ in pending.known_as) and prompts.ends_with_a_question(request.prompt)


def _marks_of(request: Request) -> list[str]:
    """What a loop that waits for this request, though not for its answers, is known by."""
    marks = [prompts.fingerprint(request.prompt)] if request.offers_tools else []
    if request.continues:
        marks.append(_PAUSED)
    elif any(prompts.role_of(message) in _MODEL_ROLES for message in prompts.messages_of(request.prompt)[-2:]):
        marks.append(f"{_PAUSED} {prompts.opening(request.prompt)}")
    return marks


def _round_for(name: str, call_id: str | None, position: Position, siblings: Siblings) -> PendingRound | None:
    caller, turn, ids = caller_at(position), turn_of(position.parent), _named([call_id], position.parent)
    with LOCK:
        loop = open_loops.answered_by(ids, caller) if call_id else open_loops.nearby(caller)
        pending = loop.pending if loop else None
        if loop and pending and (pending.turn.policy.app_runs_tools or pending.index_of(name, call_id) is not None):
            open_loops.touch(loop)
            return pending
        if turn is None or caller.parent is not turn or not siblings:
            return None
        pending = PendingRound.unseen(turn, position, ToolRequest(call_id, name, None), siblings)
        if evicted := _open(OpenLoop(turn, caller, pending), pending.ids):
            deferred.defer(partial(_close, evicted))
        return pending


def _after_call(
    turn: Turn, position: Position, caller: Caller, answers: Answers, stack: Stack, call: ModelCall
) -> None:
    ending, requests, forced = call.ending or COMPLETED, call.reply.tool_requests, call.request.forces_tool
    call.tell_turn(turn)
    pending = PendingRound(turn, position, requests, forced) if requests else None
    resend = turn.inferred and (ending.outcome in ("failed", "cancelled") or ending.reason == "budget_exhausted")
    ids = pending.known_as if pending else []
    if resend:
        ids += [*answers, prompts.fingerprint(call.request.prompt)]
    paused = turn.inferred and finish_reasons.is_paused(call.reply)
    if not turn.open:
        return
    if pending or resend or paused:
        opening = prompts.opening(call.request.prompt)
        if paused:
            ids += [_PAUSED, f"{_PAUSED} {opening}"]
        side_calls = pending is not None and turn.policy.app_runs_tools and not forced and not resend
        loop = OpenLoop(turn, caller, pending, stack)
        if evicted := _open(loop, ids, opening, resend=resend or paused, side=side_calls):
            _close(evicted)
    elif turn.inferred:
        turn.end()


def _open(
    loop: OpenLoop, ids: list[str | None], opening: int | None = None, *, resend: bool = False, side: bool = False
) -> OpenLoop | None:
    """Wait for `ids`. Returns the loop that had to make room, which is still to be closed."""
    known_as = _named(ids, loop.caller.parent if isinstance(loop.caller.parent, Operation) else None)
    if loop.turn.policy.app_runs_tools:
        known_as += _named(ids, None)  # The answer may come from a thread that has no context.
    if loop.turn.inferred:
        loop.turn.open_loop = loop
        deferred.start()
    with LOCK:
        if loop.ends_with:
            loop.ends_with.on_end_callbacks[loop] = partial(_give_up, loop)
        evicted = open_loops.add(loop, loop.caller, known_as, resend=resend, side_calls=side, opening=opening)
        if evicted:
            drop("open_loops")
            _take(evicted)
        return evicted


def _take(loop: OpenLoop) -> bool:
    with LOCK:
        if loop.ends_with:
            loop.ends_with.on_end_callbacks.pop(loop, None)
        return open_loops.remove(loop)


def _give_up(loop: OpenLoop, outer_ending: Ending = COMPLETED) -> None:
    if _take(loop):
        _close(loop, outer_ending)


def _close(loop: OpenLoop, outer_ending: Ending = COMPLETED) -> None:
    """No answer came. A forced call that nobody ran was structured output, and leaves no round."""
    turn, pending = loop.turn, loop.pending
    if pending and pending.untouched and turn.parent_runs_tools:
        _leave_to_parent(pending)
    elif pending:
        rest = None
        if outer_ending is SUSPENDED:
            rest = SUSPENDED
        elif turn.policy.app_runs_tools and not (pending.forced and pending.untouched):
            rest = outer_ending if outer_ending.outcome == "cancelled" else UNANSWERED
        pending.close(rest, now=False)
    if turn.inferred:
        turn.end(at=turn.last_active)


def _leave_to_parent(pending: PendingRound) -> None:
    position, outer = pending.turn.position, turn_of(pending.turn.parent)
    if isinstance(position.parent, Run | Member):
        position.parent.open_rounds.expect(position, pending.requests)
    elif isinstance(outer, Agent):
        outer.take_over(position, pending.requests)
    elif outer and outer.policy.has_steps and outer.open:
        loop = OpenLoop(outer, caller_at(position), PendingRound(outer, position, pending.requests))
        if evicted := _open(loop, pending.known_as):
            _close(evicted)
