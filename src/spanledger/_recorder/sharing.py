"""Tells whether a refusal in one of many jobs is by a budget that all the jobs draw on."""

from opentelemetry import trace

from .._budgets.resolve import key_from
from .._core import classify
from .._core.errors import BudgetExhausted
from .._operations.keys import keys_at
from .._operations.position import current_position
from .._operations.turn import turns_around
from .refusals import is_refusal


class SharedBudgets:
    """The budgets in force where a library begins to run many jobs, such as the examples of an evaluation.

    A job's own turn, trace or tenant is not among them, so its refusal says nothing of the other jobs.
    """

    def __init__(self) -> None:
        self._position = current_position()

    def refusal_behind(self, error: BaseException) -> BudgetExhausted | None:
        """Return the refusal that has caused an exception, if one of these budgets gave it."""
        refusal = classify.refusal_behind(error)
        if isinstance(refusal, BudgetExhausted) and is_refusal(error) and self._have_given(refusal):
            return refusal
        return None

    def _have_given(self, refusal: BudgetExhausted) -> bool:
        position = self._position
        if refusal.per == "turn":
            refusals = [turn.refusals for turn in turns_around(position.parent)]
            return any(each.ending or each.ending_without_fallback() for each in refusals)

        span = trace.get_current_span(position.context)
        if refusal.per == "trace":
            return span.get_span_context().is_valid
        if refusal.key is None:
            return True

        keys = keys_at(position.ancestors, position.context, span)
        return key_from(keys.value_of(refusal.per)) == refusal.key
