"""The turn of an agent that the settings name. Its rounds are inferred, as those of any hand-written loop are."""

from dataclasses import replace

from .._core import classify
from .._core.outcome import COMPLETED, Ending
from .._operations.operation import Position
from .._operations.turn import LOOP, TEAM, Turn, turn_of
from .._support import LOCK
from . import inferred
from .caller import caller_at
from .framework_turns import Member, Run
from .nesting import call_stack
from .open_loop import OpenLoop

_SPOILT_ANSWERS = ("output_truncated", "content_filtered")


class AppRun(Turn):
    """One call of an agent's function, whose result may say how the run ended. If not, its last model call does."""

    _says_completed = False

    @property
    def has_called_a_model(self) -> bool:
        """Whether a model call has begun anywhere in the run."""
        with LOCK:
            is_calling = any(operation.kind == "model_call" for operation in self.open_descendants())
            return is_calling or self.totals.model_calls > 0

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        """Prefer a cause that we know to the result or the plain exception that the agent has made of it."""
        if error is not None:
            stop = self.stop
            if stop and stop.reason == "budget_exhausted" and classify.of_error(error, "app").outcome == "failed":
                return super()._decide(None, replace(stop, error_type=classify.error_type(error)))
        elif ending is COMPLETED:
            self._says_completed = True
            self._take_last_tools_as_run()
        elif ending and ending.outcome == "incomplete":
            if self.last_call and self.last_call.outcome == "incomplete":
                ending = self.last_call
            elif self.gave_up_after:
                self.hit_limit(self.gave_up_after, None)
            ending = self.stop or ending
        return super()._decide(error, ending)

    def _by_last_call(self) -> Ending:
        if not self._says_completed:
            return super()._by_last_call()
        if self.last_call and self.last_call.reason in _SPOILT_ANSWERS:
            return self.last_call
        return COMPLETED

    def _take_last_tools_as_run(self) -> None:
        """Show the tools that a finished run's last reply asked for as completed, though no prompt answers them."""
        if self.stop:
            return
        for waiter in list(self.on_end_callbacks):
            pending = waiter.pending if isinstance(waiter, OpenLoop) else None
            # A call that holds the answer gets no span, as in any loop.
            if pending and not (pending.is_structured_output or pending.finishes):
                pending.close(COMPLETED, now=True)


def place_app_run(name: str, position: Position) -> AppRun:
    """Begin one run of an agent that the settings name. It is always a turn, also where a team runs it."""
    parent = position.parent
    framework_turn = turn_of(parent) if isinstance(parent, Run | Member) else None
    if framework_turn and framework_turn.policy is not TEAM:  # A guardrail, a hook or a validator runs it.
        position = position._replace(side=True)
    elif inferred.open_loops:
        position = inferred.position_in_a_tool(position, caller_at(position), call_stack()) or position
    return AppRun(name, position, LOOP)
