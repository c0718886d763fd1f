"""Lets an adapter say whose work a model call is: which keys are wanted of it, and which step makes the call."""

from collections.abc import Collection

from opentelemetry.context import Context, get_value, set_value

from .._operations import state
from .._otel.attributes import STEP_KEY


def named_keys() -> Collection[str]:
    """Return the names of the keys that the settings' budgets are counted by, and those of `span_attributes`."""
    return state.current().named_keys


def current_step() -> str | None:
    """Return the name of the step that a model call would be made in here, or None."""
    step = get_value(STEP_KEY)
    return step if isinstance(step, str) else None


def with_step(name: str | None, context: Context | None = None) -> Context:
    """Return a context whose model calls are made in this step. It builds on `context`, or else on the current one."""
    return set_value(STEP_KEY, name, context)
