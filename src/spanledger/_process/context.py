"""Runs functions in an OpenTelemetry context, and keeps our entries in it where a vendor would drop them.

The turn and its budgets travel in that context. Datadog's, as of ddtrace 4.16, keeps only the span and the baggage,
and its `detach` does nothing. OpenTelemetry has no public way to extend the implementation that is in use.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._patching import Arguments, Keywords
from .._support import Target

_OUR_KEYS = "spanledger."  # The name that `create_key` is given begins the key that it makes.
_PROBE = otel_context.create_key("spanledger.probe")
_LOST = "calls can lose their turn in a generator, or under a vendor's tracer"
_IMPLEMENTATION = Target("opentelemetry.context", "_RUNTIME_CONTEXT", _LOST)

_entries: ContextVar[dict[str, object]] = ContextVar("spanledger.context_entries")


class _Token(NamedTuple):
    """What `detach` needs to undo one `attach`."""

    vendors: object
    entries: dict[str, object]  # ours, as they were before
    outer: Context | None  # what to make current again, if we attached the context


class _KeepingOurEntries:
    """Stands before the vendor's implementation, and adds our entries to each context that it gives."""

    def __init__(self, vendors: Any) -> None:
        self._vendors = vendors

    def attach(self, context: Context) -> _Token:
        before = _entries.get({})
        entries = {key: value for key, value in context.items() if key.startswith(_OUR_KEYS)}
        outer = self._vendors.get_current() if entries and entries != before else None
        _entries.set(entries)
        return _Token(self._vendors.attach(context), before, outer)

    def detach(self, token: object) -> None:
        if not isinstance(token, _Token):  # It was attached before we stood here.
            self._vendors.detach(token)
            return
        _entries.set(token.entries)  # Not `reset`, which fails in another task where the vendor's would not.
        self._vendors.detach(token.vendors)
        if token.outer is not None:  # A stream's span is still open, and would stay current.
            self._vendors.attach(token.outer)

    def get_current(self) -> Context:
        return Context({**self._vendors.get_current(), **_entries.get({})})


def within(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `function` in `context`, and leaves its thread's context as it found it."""

    def run(*args: Any, **kwargs: Any) -> Any:
        token = otel_context.attach(context)
        try:
            return function(*args, **kwargs)
        finally:
            otel_context.detach(token)

    return run


def outside_any_turn(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a call that may start something which goes on to serve other callers."""
    if not otel_context.get_current():
        return wrapped(*args, **kwargs)
    return within(Context(), wrapped)(*args, **kwargs)


def stand_before(make: Callable[[Any], object]) -> None:
    """Put what `make` gives for the context's implementation in that one's place."""
    implementation = _IMPLEMENTATION.read(otel_context)
    if implementation is not None:
        setattr(otel_context, _IMPLEMENTATION.names, make(implementation))


def keep_our_entries() -> None:
    """Stand before the context's implementation, if it does not give back what was attached."""
    token = otel_context.attach(Context({_PROBE: True}))
    keeps_entries = _PROBE in otel_context.get_current()
    otel_context.detach(token)
    if not keeps_entries:
        stand_before(_KeepingOurEntries)
