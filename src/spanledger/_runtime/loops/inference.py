"""Joins calls, rounds and tools into loops, by carrying out what the `LoopMatcher` state machine decides."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ..._core import finish_reasons, prompts
from ..._core.facts import Answers, Request, ToolRequest
from ..._core.outcome import COMPLETED, SUSPENDED, UNANSWERED, Ending
from ..._otel.attributes import Attributes
from ..._support import deferred
from ..._support.faults import drop
from ..._support.lock import LOCK
from .. import context
from ..context import Node, ParentContext
from ..model_call import ModelCall
from ..operation import Operation
from ..tool_call import ToolCall
from ..turn import Turn
from .agent import Agent
from .caller import place_of
from .matcher import Caller, LoopMatcher
from .pending_round import PendingRound

_PAUSED = "paused reply"


class OpenLoop:
    """A turn between two of its model calls."""

    def __init__(self, turn: Turn, place: Caller, ask: PendingRound | None) -> None:
        self.turn, self.place, self.ask = turn, place, ask
        holder = place.parent_or_root if turn.inferred else turn
        self.holder = holder if isinstance(holder, Node) else None  # The wait cannot outlast this.


waiting: LoopMatcher[OpenLoop] = LoopMatcher(lambda: time.monotonic())


def begin_call(request: Request, caller: ParentContext, lineage: tuple[int, ...] | None = None) -> ModelCall:
    deferred.moved_on()
    site = context.cover(caller) if caller.above else caller
    parent = site.parent
    if (parent is None and not request.offers_tools and not waiting) or caller.side or isinstance(parent, ModelCall):
        return ModelCall(request, caller)
    if parent and isinstance(parent.turn, Agent) and not parent.shields:
        return parent.turn.begin_call(request, caller, site)
    place, answers = place_of(site, lineage), request.answers_in(request.prompt.messages)
    wait = _resume(request, answers, site, place)
    if wait and (wait.turn.inferred or parent is None):
        caller = wait.turn.inside(caller.context)
    elif request.offers_tools and not wait and (parent is None or parent.shields):
        caller = Turn("loop", site, keys=request.keys, inferred=True).inside(caller.context)
    elif not request.offers_tools and not wait:
        caller = beside(site, place) or caller
    call = ModelCall(request, caller)
    if call.turn is not None and not call.side:
        call.on_end = partial(_after_call, call.turn, site if caller.parent is parent else caller, place, answers)
    return call


def beside(site: ParentContext, place: Caller) -> ParentContext | None:
    """The site under the open round, for work that a hand-written loop does between two of its calls."""
    with LOCK:
        wait = waiting.beside(place)
        if wait is None or wait.ask is None:
            return None
        if place.parent_or_root is not None:
            waiting.touch(wait)
    if not wait.turn.inferred and site.above[0] is not wait.ask.site.above[0]:
        return site._replace(side=True)  # The app's own span is its true parent, and is inside the turn already.
    return wait.ask.round().inside(site.context, loose=place.parent_or_root is None)


def begin_tool(
    name: str,
    call_id: str | None,
    site: ParentContext,
    *,
    keys: Attributes | None = None,
    siblings: Callable[[], Sequence[ToolRequest]] | None = None,
    real: bool = True,
) -> ToolCall:
    """`siblings` is as for `PendingRound.unseen`."""
    deferred.moved_on()
    parent = site.parent
    if parent and isinstance(parent.turn, Agent) and not parent.shields:
        ask = parent.turn.ask_for(name, call_id, site, siblings)
    elif (found := _ask_for(name, call_id, site, siblings)) is None:
        return ToolCall(name, call_id, site, keys=keys)
    else:
        ask = found
    if ask.turn.style != "loop":
        ask.turn.note_answer()
    return ask.run(name, call_id, site, keys, real=real)


def answer(answers: Answers, site: ParentContext) -> None:
    """A graph's node has answered tool calls, perhaps by running plain functions."""
    with LOCK:
        wait = waiting.answered_by(_named(answers, site.parent), place_of(site))
    if wait and wait.ask:
        wait.ask.answer(answers, site)
        wait.turn.note_answer()


def close_idle() -> None:
    with LOCK:
        idle = waiting.idle()
    for wait in idle:
        if wait.turn.inferred and not (wait.ask and wait.ask.busy):
            _give_up(wait, COMPLETED)


def close_all() -> None:
    with LOCK:
        waits = [wait for wait in waiting.items() if wait.turn.inferred]
    for wait in reversed(waits):
        _give_up(wait, COMPLETED)


def close(turn: Turn) -> None:
    if isinstance(turn.wait, OpenLoop):
        _give_up(turn.wait, COMPLETED)


def after_fork() -> None:
    for wait in waiting.items():
        _take(wait)


def _named(ids: Iterable[str | None], parent: Operation | None) -> list[str]:
    """Ids as they are known inside `parent`'s turn, so that another turn's equal ids are never taken for them."""
    return [f"{parent.home.serial} {id_}" if parent else id_ for id_ in ids if id_]


def _resume(request: Request, answers: Answers, site: ParentContext, place: Caller) -> OpenLoop | None:
    """Close the round that the request answers, or find the loop whose request it repeats or continues."""
    if not waiting:
        return None
    with LOCK:
        opening = partial(prompts.opening, request.prompt)
        wait = waiting.answered_by(_named(answers, site.parent), place, opening) if answers else None
        if wait is None and waiting.may_resend(place):
            found = (waiting.resent(mark, place) for mark in _named(_marks_of(request), site.parent))
            wait = next(filter(None, found), None)
        if wait is None or not _take(wait):
            return None
    if wait.ask:
        wait.ask.answer(answers)
        wait.ask.close(COMPLETED if answers and wait.turn.style == "loop" else None, now=True)
    return wait


def _marks_of(request: Request) -> list[str]:
    """What a loop that waits for this request, though not for its answers, is known by."""
    marks = [prompts.fingerprint(request.prompt)] if request.offers_tools else []
    if request.continues:
        marks.append(_PAUSED)
    elif any(prompts.role_of(message) in ("assistant", "ai") for message in prompts.messages_of(request.prompt)[-2:]):
        marks.append(f"{_PAUSED} {prompts.opening(request.prompt)}")
    return marks


def _ask_for(
    name: str, call_id: str | None, site: ParentContext, siblings: Callable[[], Sequence[ToolRequest]] | None
) -> PendingRound | None:
    place, turn = place_of(site), site.parent.turn if site.parent else None
    with LOCK:
        wait = waiting.answered_by(_named([call_id], site.parent), place) if call_id else waiting.nearby(place)
        if wait and (ask := wait.ask) and (ask.turn.style == "loop" or ask.wants(name, call_id) is not None):
            waiting.touch(wait)
            return ask
        if turn is None or place.scope is not turn or not siblings:
            return None
        ask = PendingRound.unseen(turn, site, ToolRequest(call_id, name), siblings)
        if evicted := _wait(OpenLoop(turn, place, ask), ask.ids, side_calls=False):
            deferred.defer(partial(_close, evicted, COMPLETED))
        return ask


def _after_call(turn: Turn, site: ParentContext, place: Caller, answers: Answers, call: ModelCall) -> None:
    ending, requests = call.ending or COMPLETED, call.reply.tool_requests
    forced = call.request.forces_tool
    turn.note_reply(call)
    ask = PendingRound(turn, site, requests, forced=forced) if requests else None
    resend = turn.inferred and (ending.outcome in ("failed", "cancelled") or ending.reason == "budget_exhausted")
    ids = [request.id for request in requests]
    if resend:
        ids += [*answers, prompts.fingerprint(call.request.prompt)]
    paused = turn.inferred and finish_reasons.is_paused(call.reply)
    if not turn.open:
        return
    if ask or resend or paused:
        opening = prompts.opening(call.request.prompt)
        if paused:
            ids += [_PAUSED, f"{_PAUSED} {opening}"]
        side_calls = ask is not None and turn.style == "loop" and not forced and not resend
        if evicted := _wait(OpenLoop(turn, place, ask), ids, opening, resend=resend or paused, side_calls=side_calls):
            _close(evicted, COMPLETED)
    elif turn.inferred:
        turn.end()


def _wait(
    wait: OpenLoop, ids: list[str | None], opening: int | None = None, *, resend: bool = False, side_calls: bool
) -> OpenLoop | None:
    """Returns the wait that had to make room, for the caller to close."""
    scope = wait.place.scope
    known_as = _named(ids, scope if isinstance(scope, Operation) else None)
    if wait.turn.style == "loop":
        known_as += _named(ids, None)  # The answer may come from a thread that has no context.
    if wait.turn.inferred:
        wait.turn.wait = wait
        deferred.start()
    with LOCK:
        if wait.holder:
            wait.holder.closers[wait] = partial(_give_up, wait)
        evicted = waiting.add(wait, wait.place, known_as, resend=resend, side_calls=side_calls, opening=opening)
        if evicted:
            drop("open_loops")
            _take(evicted)
        return evicted


def _take(wait: OpenLoop) -> bool:
    with LOCK:
        if wait.holder:
            wait.holder.closers.pop(wait, None)
        return waiting.remove(wait)


def _give_up(wait: OpenLoop, holder_ending: Ending) -> None:
    if _take(wait):
        _close(wait, holder_ending)


def _close(wait: OpenLoop, holder_ending: Ending) -> None:
    """No answer came. A forced call that nobody ran was structured output, and leaves no round."""
    turn, ask = wait.turn, wait.ask
    if ask and ask.untouched and turn.hands_over:
        _hand_over(ask)
    elif ask:
        rest = None
        if holder_ending is SUSPENDED:
            rest = SUSPENDED
        elif turn.style == "loop" and not (ask.forced and ask.untouched):
            rest = holder_ending if holder_ending.outcome == "cancelled" else UNANSWERED
        ask.close(rest, now=False)
    if turn.inferred:
        turn.end(at=turn.active)


def _hand_over(ask: PendingRound) -> None:
    site = ask.turn.site
    outer = site.parent.turn if site.parent else None
    if isinstance(outer, Agent):
        outer.take_over(site, ask.requests)
    elif outer and outer.style == "graph" and outer.open:
        wait = OpenLoop(outer, place_of(site), PendingRound(outer, site, ask.requests))
        if evicted := _wait(wait, ask.ids, side_calls=False):
            _close(evicted, COMPLETED)


deferred.chores.append(close_idle)
