"""Runs functions in an OpenTelemetry context, and keeps our entries in the context where a vendor would drop them.

The turn and its budgets travel in that context. Datadog's implementation, as of ddtrace 4.16, keeps only the span and
the baggage, and its `detach` does nothing. OpenTelemetry has no public way to extend the implementation that is in use.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._patching import Arguments, Keywords
from .._support import Target

_OUR_KEY_PREFIX = "spanledger."  # A key from `create_key` begins with the name that it was given.
_PROBE_KEY = otel_context.create_key("spanledger.probe")
_LOST = "calls can lose their turn in a generator, or under a vendor's tracer"
_IMPLEMENTATION = Target("opentelemetry.context", "_RUNTIME_CONTEXT", _LOST)

_our_entries: ContextVar[dict[str, object]] = ContextVar("spanledger.context_entries")


class _Token(NamedTuple):
    """What `detach` needs to undo one `attach`."""

    vendor_token: object
    previous_entries: dict[str, object]
    outer_context: Context | None  # The context to make current again, if the attach changed our entries.


class _EntryKeepingImplementation:
    """A wrapper around a vendor's context implementation, which adds our entries to each context that it returns."""

    def __init__(self, vendor: Any) -> None:
        self._vendor = vendor

    def attach(self, context: Context) -> _Token:
        previous_entries = _our_entries.get({})
        entries = {key: value for key, value in context.items() if key.startswith(_OUR_KEY_PREFIX)}

        outer_context = None
        if entries and entries != previous_entries:
            outer_context = self._vendor.get_current()

        _our_entries.set(entries)
        vendor_token = self._vendor.attach(context)
        return _Token(vendor_token, previous_entries, outer_context)

    def detach(self, token: object) -> None:
        if not isinstance(token, _Token):  # The context was attached before this wrapper was installed.
            self._vendor.detach(token)
            return

        # `reset` would fail in another task, where the vendor's `detach` does not.
        _our_entries.set(token.previous_entries)
        self._vendor.detach(token.vendor_token)
        if token.outer_context is not None:  # A stream's span is still open, and would otherwise stay current.
            self._vendor.attach(token.outer_context)

    def get_current(self) -> Context:
        return Context({**self._vendor.get_current(), **_our_entries.get({})})


def within(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `function` in `context`, and leaves its thread's context as it found it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        token = otel_context.attach(context)
        try:
            return function(*args, **kwargs)
        finally:
            otel_context.detach(token)

    return run


@contextmanager
def attached(context: Context) -> Iterator[None]:
    """Make `context` the current one during a block."""
    token = otel_context.attach(context)
    try:
        yield
    finally:
        otel_context.detach(token)


def outside_any_turn(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Make a wrapped call in an empty context, as it may start something that goes on to serve other callers."""
    if not otel_context.get_current():
        return wrapped(*args, **kwargs)
    return within(Context(), wrapped)(*args, **kwargs)


def wrap_implementation(wrapper_class: Callable[[Any], object]) -> None:
    """Replace OpenTelemetry's context implementation with a wrapper around it."""
    implementation = _IMPLEMENTATION.read(otel_context)
    if implementation is not None:
        setattr(otel_context, _IMPLEMENTATION.names, wrapper_class(implementation))


def keep_our_entries() -> None:
    """Wrap the context implementation if it does not give back the entries that were attached."""
    token = otel_context.attach(Context({_PROBE_KEY: True}))
    keeps_entries = _PROBE_KEY in otel_context.get_current()
    otel_context.detach(token)

    if not keeps_entries:
        wrap_implementation(_EntryKeepingImplementation)
