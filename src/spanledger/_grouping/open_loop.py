"""Keeps the loops that are between two model calls, and finds the one that a request continues."""

import time
from collections.abc import Iterable
from functools import partial

from opentelemetry.context import get_current

from .._core import prompts
from .._core.facts import NO_ID, Answers, Request
from .._operations.node import Node
from .._operations.operation import Operation
from .._operations.turn import Turn
from .caller import ThreadWatch
from .course import NEW_COURSE, Course
from .matcher import Caller, LoopMatcher, Tools
from .nesting import Stack
from .pending_round import PendingRound

PAUSED = "paused reply"  # stands in for an id, where a loop waits for the rest of a reply that the provider paused


class OpenLoop:
    """A turn between two of its model calls."""

    failed_on: ThreadWatch | None = None  # the thread of a failed request that had no context to tell whose it was

    def __init__(
        self,
        turn: Turn,
        caller: Caller,
        pending: PendingRound | None,
        stack: Stack = (),
        course: Course = NEW_COURSE,
        *,
        may_be_over: bool = False,
    ) -> None:
        self.turn = turn
        self.caller = caller
        self.pending = pending  # None if the loop waits for a request to be sent again, or for a reply's rest
        self.stack = stack  # the call stack of its latest model call
        self.course = course
        self.may_be_over = may_be_over  # whether its last reply may well be its last, so that it waits only in case

        # An inferred turn is given up when the span around it ends. In any other turn, the wait ends with the turn.
        outermost = caller.parent_or_root if turn.inferred else turn
        if may_be_over and turn.inferred and turn.parent:
            outermost = turn.parent
        self.ends_with = outermost if isinstance(outermost, Node) else None

    @property
    def has_its_answer(self) -> bool:
        """Whether the loop has no tool to run and no failure to get over, so that it goes on at once or not at all."""
        return self.may_be_over and self.pending is None

    @property
    def tools(self) -> Tools | None:
        """Which sort of tools the loop has asked for, if any."""
        if self.pending is None:
            return None
        return "finishing" if self.pending.finishes else "working"


open_loops: LoopMatcher[OpenLoop] = LoopMatcher(lambda: time.monotonic())


def scoped_ids(ids: Iterable[str | None], parent: Operation | None) -> list[str]:
    """Return the ids as they are known in `parent`'s turn, so that another turn's equal ids are not taken for them."""
    if parent is None:
        return [call_id for call_id in ids if call_id]
    serial = parent.turn_or_root.serial
    return [f"{serial} {call_id}" for call_id in ids if call_id]


def loop_waiting_for(request: Request, answers: Answers, parent: Operation | None, caller: Caller) -> OpenLoop | None:
    """Return the loop whose tool calls the request answers, or whose request it repeats or continues."""
    if answers:
        has_made_up_ids = next(iter(answers)).startswith(NO_ID)
        opening = partial(prompts.opening, request.prompt)
        loop = open_loops.answered_by(scoped_ids(answers, parent), caller, opening, vague=has_made_up_ids)
        if loop is not None:
            return loop

    if open_loops.may_resend(caller):
        for mark in scoped_ids(_marks_of(request), parent):
            loop = open_loops.resent(mark, caller)
            if loop is not None:
                return loop
    if request.offers_tools and caller.parent_or_root is None and open_loops.any_may_resend():
        return _left_by_its_thread(request)
    return None


def _left_by_its_thread(request: Request) -> OpenLoop | None:
    """Return the loop whose failed request this repeats, in an app that sends each request from a new thread.

    Requests side by side are no repeats, so the first one's thread must be gone. Neither may say who pays for it.
    """
    if request.keys or get_current():
        return None
    for loop in open_loops.waiting_for([prompts.fingerprint(request.prompt)]):
        if loop.failed_on and loop.failed_on.has_ended:
            return loop
    return None


def answers_before_last_reply(request: Request) -> Answers:
    """Return the answers that led to the reply which ends a prompt. No user has spoken since, so the loop goes on."""
    earlier = prompts.before_last_reply(request.prompt)
    return request.answers_in(earlier) if earlier else {}


def only_replays(request: Request, answers: Answers, loop: OpenLoop) -> bool:
    """Return whether a request is a new question, though it answers the tool call that an earlier loop ended on.

    The history of the next question keeps that tool call, with a placeholder for its answer.
    """
    pending = loop.pending
    if pending is None or loop.course.is_nudged or any(answers.values()):
        return False
    if not (pending.is_structured_output or pending.finishes):
        return False
    return pending.is_answered_in(answers) and prompts.ends_with_a_question(request.prompt)


def _marks_of(request: Request) -> list[str]:
    """Return what a loop would be known by if it were waiting for this request to be sent again, or to continue."""
    marks = []
    if request.offers_tools:
        marks.append(prompts.fingerprint(request.prompt))

    if request.continues:
        marks.append(PAUSED)
        return marks

    last_messages = prompts.messages_of(request.prompt)[-2:]
    if any(prompts.role_of(message) in prompts.MODEL_ROLES for message in last_messages):
        marks.append(f"{PAUSED} {prompts.opening(request.prompt)}")
    return marks
