"""Infers the turns and rounds of a tool loop that the app, or a graph, runs by hand.

A reply that asks for tools opens a loop, which waits under the ids of its tool calls. The next request that answers one
of those ids continues the loop. `open_loop.py` finds the loop, and this module begins and ends its spans.
"""

from functools import partial

from .._core import finish_reasons, prompts
from .._core.facts import Answers, Request, ToolRequest
from .._core.outcome import ASKED_TO_FINISH, COMPLETED, SUSPENDED, UNANSWERED, Ending
from .._operations.model_call import ModelCall
from .._operations.operation import Operation, Position
from .._operations.turn import Turn, turn_of
from .._support import LOCK, count_dropped, deferred
from .caller import ThreadWatch, caller_at
from .course import NEW_COURSE, Course, lacks_a_real_answer
from .matcher import BRIEF_IDLE_S, Caller
from .nesting import Stack, call_stack, shows_nesting
from .open_loop import PAUSED, OpenLoop, answers_before_last_reply, loop_waiting_for, only_replays, scoped_ids
from .open_loop import open_loops as open_loops
from .pending_round import PendingRound, Siblings
from .rounds import AfterEnd, tracker_for


def place_call(
    request: Request, position: Position, outer: Position, ancestry: tuple[int, ...] | None
) -> tuple[Position, AfterEnd]:
    """Return a model call's position and its `after_end`. This continues an open loop, or may begin a new one.

    `outer` is where a turn or a round would stand, and `ancestry` is as for `caller_at`.
    """
    parent = outer.parent
    caller = caller_at(outer, ancestry)
    answers = request.answers_in(request.prompt.messages)
    if not answers and open_loops.may_resend(caller):
        answers = answers_before_last_reply(request)
    loop = _resume(request, answers, parent, caller)
    course = loop.course if loop else NEW_COURSE
    stack = call_stack() if request.offers_tools else ()

    if loop is not None:
        if loop.turn.inferred or parent is None:
            position = loop.turn.inside(position.context)
    elif request.offers_tools:
        in_tool = position_in_a_tool(outer, caller, stack)
        needs_a_turn = in_tool or parent is None or parent.children_are_side_calls
        if needs_a_turn:
            turn = Turn("loop", in_tool or outer, keys=request.keys, inferred=True)
            position = turn.inside(position.context)
    else:
        position = position_beside_loop(outer, caller) or position

    round_position = outer if position.parent is parent else position
    return position, partial(_after_call, round_position, caller, answers, stack, course)


def round_for(name: str, call_id: str | None, position: Position, siblings: Siblings) -> PendingRound | None:
    """Return the pending round that a tool belongs to, or None if no reply asked for it."""
    caller = caller_at(position)
    turn = turn_of(position.parent)
    with LOCK:
        if call_id:
            loop = open_loops.answered_by(scoped_ids([call_id], position.parent), caller)
        else:
            loop = open_loops.finishing(caller)
            if loop is None or loop.pending is None or loop.pending.index_of(name, None) is None:
                loop = open_loops.nearby(caller)

        if loop is not None and loop.pending is not None:
            pending = loop.pending
            if pending.turn.policy.app_runs_tools or pending.index_of(name, call_id) is not None:
                open_loops.touch(loop)
                return pending

        if turn is None or caller.parent is not turn or not siblings:
            return None

        # A graph runs the tools of a reply that we did not see.
        pending = PendingRound.of_unseen_reply(turn, position, ToolRequest(call_id, name, None), siblings)
        evicted = _open(OpenLoop(turn, caller, pending), pending.ids)
        if evicted:
            deferred.defer(partial(_close, evicted))  # No span may end under the lock.
        return pending


def position_beside_loop(position: Position, caller: Caller) -> Position | None:
    """Return the position in the open round for side work that a hand-written loop does between two calls, or None."""
    is_guessed = caller.parent_or_root is None  # Only the thread links the work to the loop.
    with LOCK:
        loop = open_loops.beside(caller)
        if loop is None or loop.pending is None:
            return None
        if not is_guessed:
            open_loops.touch(loop)
    return _position_in_round(loop.pending, position, guessed=is_guessed)


def position_in_a_tool(position: Position, caller: Caller, stack: Stack) -> Position | None:
    """Return the position in the open round for a loop or a run that a hand-written loop's tool begins, or None."""
    with LOCK:
        finishing = open_loops.finishing(caller)
        working = open_loops.nearby(caller)
    return _position_under(finishing, position, caller, stack) or _position_under(working, position, caller, stack)


def _position_under(loop: OpenLoop | None, position: Position, caller: Caller, stack: Stack) -> Position | None:
    """Return the position in this loop's open round, if work that begins from `stack` seems to be in its tools."""
    if loop is None or loop.pending is None or not loop.turn.policy.app_runs_tools:
        return None

    loops_task = loop.caller.task_ancestry[0]
    if loops_task not in caller.task_ancestry:
        return None

    tool_names = [request.name for request in loop.pending.requests]
    if shows_nesting(stack, loop.stack, tool_names):
        return _position_in_round(loop.pending, position, guessed=False)

    # The next conversation on the same thread comes from no deeper in the stack than the one that was abandoned.
    is_next_conversation = loops_task == caller.task_ancestry[0] and len(stack) <= len(loop.stack)
    if loop.pending.forced or loop.pending.finishes or is_next_conversation:
        return None
    return _position_in_round(loop.pending, position, guessed=caller.parent is None)


def answer(answers: Answers, position: Position) -> None:
    """Record the answers that a graph's node has given to tool calls, perhaps by running plain functions."""
    with LOCK:
        loop = open_loops.answered_by(scoped_ids(answers, position.parent), caller_at(position))
    if loop and loop.pending:
        loop.pending.answer(answers, position)
        loop.turn.note_answer()


def close_idle() -> None:
    """End the inferred turns in which nothing has happened for long, and in which no tool is running."""
    with LOCK:
        idle = open_loops.idle()
    for loop in idle:
        is_busy = loop.pending is not None and loop.pending.busy
        if loop.turn.inferred and not is_busy:
            _give_up(loop)


def close_all() -> None:
    """End every inferred turn that is between two calls, the newest first."""
    with LOCK:
        loops = [loop for loop in open_loops.items() if loop.turn.inferred]
    for loop in reversed(loops):
        _give_up(loop)


def close_answered() -> None:
    """End every inferred turn that has had its answer, and waits only in case its loop goes on."""
    with LOCK:
        loops = [loop for loop in open_loops.items() if loop.turn.inferred and loop.has_its_answer]
    for loop in reversed(loops):
        _give_up(loop)


def close(turn: Turn) -> None:
    """End this inferred turn, if it is between two calls."""
    if isinstance(turn.open_loop, OpenLoop):
        _give_up(turn.open_loop)


def after_fork() -> None:
    """Forget the parent process's loops, without ending them."""
    for loop in open_loops.items():
        _take(loop)


def _position_in_round(pending: PendingRound, position: Position, *, guessed: bool) -> Position:
    if not pending.turn.inferred and position.ancestors[0] is not pending.position.ancestors[0]:
        return position._replace(side=True)  # The app's own span is its true parent, and is inside the turn already.
    return pending.round().inside(position.context, guessed=guessed)


def _resume(request: Request, answers: Answers, parent: Operation | None, caller: Caller) -> OpenLoop | None:
    """Return the open loop that a request continues, with its round closed, or None."""
    if not open_loops:
        return None
    with LOCK:
        loop = loop_waiting_for(request, answers, parent, caller)
        if loop is None or not _take(loop):
            return None

    if loop.turn.inferred and only_replays(request, answers, loop):
        _close(loop)
        return None

    if loop.pending:
        loop.pending.answer(answers)
        # If the app has answered some calls, we take it to have run the others too.
        ran_the_rest = loop.pending.is_answered_in(answers) and loop.turn.policy.app_runs_tools
        loop.pending.close(COMPLETED if ran_the_rest else None, now=True)
    return loop


def _after_call(
    position: Position, caller: Caller, answers: Answers, stack: Stack, course: Course, call: ModelCall
) -> None:
    """Keep a main call's turn open for whatever should follow the call, or end an inferred turn if nothing should."""
    turn = call.turn
    assert turn is not None
    requests = call.reply.tool_requests
    if_unanswered = course.ending_if_unanswered(call) if requests else None
    call.tell_turn(turn, if_unanswered)
    if not turn.open:
        return
    course.tell_turn(turn, call)

    finishes = if_unanswered is ASKED_TO_FINISH
    pending = None
    if requests:
        is_output = call.request.forces_tool and if_unanswered is not UNANSWERED
        pending = PendingRound(turn, position, requests, forced=is_output, finishes=finishes)
    may_be_resent = turn.inferred and _got_no_reply(call)
    is_paused = turn.inferred and finish_reasons.is_paused(call.reply)
    may_go_on = bool(answers) and (_got_no_reply(call) or lacks_a_real_answer(turn, call))
    if not (pending or may_be_resent or is_paused or may_go_on):
        if turn.inferred:
            turn.end()
        return

    opening = prompts.opening(call.request.prompt)
    ids = pending.known_as if pending else []
    if may_go_on:
        ids += answers
    if may_be_resent:
        ids.append(prompts.fingerprint(call.request.prompt))
    if is_paused:
        ids += [PAUSED, f"{PAUSED} {opening}"]

    may_be_over = finishes or not (pending or may_be_resent or is_paused)
    app_is_running_tools = pending is not None and turn.policy.app_runs_tools and not (pending.forced or finishes)
    loop = OpenLoop(turn, caller, pending, stack, course.after(call), may_be_over=may_be_over)
    if may_be_resent and not turn.position.context and not call.request.keys:
        loop.failed_on = ThreadWatch()
    evicted = _open(
        loop,
        ids,
        opening=opening,
        resend=may_be_resent or is_paused or may_go_on,
        side_calls=app_is_running_tools and not may_be_resent,
    )
    if evicted:
        _close(evicted)


def _got_no_reply(call: ModelCall) -> bool:
    ending = call.ending or COMPLETED
    return ending.outcome in ("failed", "cancelled") or ending.reason == "budget_exhausted"


def _open(
    loop: OpenLoop, ids: list[str | None], *, opening: int | None = None, resend: bool = False, side_calls: bool = False
) -> OpenLoop | None:
    """Let a loop wait for `ids`, with options as for `LoopMatcher.add`. Returns an evicted loop, to be closed."""
    parent = loop.caller.parent
    known_as = scoped_ids(ids, parent if isinstance(parent, Operation) else None)
    if loop.turn.policy.app_runs_tools:
        known_as += scoped_ids(ids, None)  # The answer may come from a thread that has no context.
    if loop.turn.inferred:
        loop.turn.open_loop = loop
        loop.turn.stop_waiting = partial(_give_up, loop) if loop.may_be_over else None
        deferred.start()
    idle_s = BRIEF_IDLE_S if loop.has_its_answer else None

    with LOCK:
        if loop.ends_with:
            loop.ends_with.on_end_callbacks[loop] = partial(_give_up, loop)
        evicted = open_loops.add(
            loop,
            loop.caller,
            known_as,
            resend=resend,
            side_calls=side_calls,
            opening=opening,
            tools=loop.tools,
            idle_s=idle_s,
        )
        if evicted:
            if not evicted.may_be_over:
                count_dropped("open_loops")
            _take(evicted)
        return evicted


def _take(loop: OpenLoop) -> bool:
    """Stop a loop from waiting. Returns False if another caller has already done so."""
    with LOCK:
        if loop.ends_with:
            loop.ends_with.on_end_callbacks.pop(loop, None)
        return open_loops.remove(loop)


def _give_up(loop: OpenLoop, outer_ending: Ending = COMPLETED) -> None:
    if _take(loop):
        _close(loop, outer_ending)


def _close(loop: OpenLoop, outer_ending: Ending = COMPLETED) -> None:
    """Close a loop for which no answer came. `outer_ending` is that of the work around it, if that has ended."""
    turn = loop.turn
    pending = loop.pending
    if pending is not None:
        if pending.untouched and turn.parent_runs_tools:
            _leave_to_parent(pending)
        else:
            unrun = _ending_of_unrun_tools(pending, outer_ending)
            if pending.finishes and unrun is not SUSPENDED:
                pending.take_as_the_answer()
            pending.close(unrun)

    if turn.inferred:
        turn.end(at=turn.last_active)


def _ending_of_unrun_tools(pending: PendingRound, outer_ending: Ending) -> Ending | None:
    """Return how to show the tool calls that got no answer, or None if they get no span."""
    if outer_ending is SUSPENDED:
        return SUSPENDED
    if not pending.turn.policy.app_runs_tools or pending.is_structured_output:
        return None
    if outer_ending.outcome == "cancelled":
        return outer_ending
    return UNANSWERED


def _leave_to_parent(pending: PendingRound) -> None:
    """Hand the tool calls of a nested turn's last reply to the framework above, which is to run them."""
    position = pending.turn.position
    tracker = tracker_for(position.parent)
    if tracker is not None:
        tracker.take_over(position, pending.requests)
        return

    outer = turn_of(position.parent)
    if outer and outer.policy.has_steps and outer.open:
        loop = OpenLoop(outer, caller_at(position), PendingRound(outer, position, pending.requests))
        evicted = _open(loop, pending.known_as)
        if evicted:
            _close(evicted)
