"""Takes content out of the spans that only exist because `spanledger run` gave their tracers a provider.

Without us, code that uses OpenTelemetry's API and sets no provider records nothing. Its authors did not expect those
spans to leave the process, and libraries put prompts, replies and their own copy of the usage on them.
"""

from collections.abc import Callable, Sequence

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, Status

from .._otel import names
from .._otel.attributes import Attributes
from .._runtime import state
from .._runtime.position import AppSpan
from .._runtime.processor import BudgetSpanProcessor
from .._support import contained

library_scopes: set[str] = set()
"""The names of the tracers that libraries have asked for."""

# A library's span keeps only these, and is named from the first of them: its own name may be a task's text.
_NAMING = ("http.request.method", "http.method", "http.route", "rpc.method", "db.system.name", "db.system")
_NAMING_GENAI = (names.OPERATION, names.TOOL_NAME, names.AGENT_NAME, names.REQUEST_MODEL)
_HARMLESS = {*_NAMING, names.HTTP_STATUS, "http.status_code", names.SERVER_ADDRESS, names.SERVER_PORT, names.ERROR_TYPE}
_OURS = ("spanledger.total.", names.BUDGET_EXHAUSTED)
# The conventions' attributes, which a library may also write on whichever span is current.
_USAGE = ("gen_ai.usage.", "llm.usage.", "llm.token_count.")
_CONTENT = (
    *("gen_ai.input.", "gen_ai.output.messages", "gen_ai.prompt", "gen_ai.completion", "gen_ai.content."),
    *(names.SYSTEM_INSTRUCTIONS, names.TOOL_DEFINITIONS, names.TOOL_ARGUMENTS, names.TOOL_RESULT),
    *("llm.input_messages", "llm.output_messages", "llm.prompts", "input.value", "output.value"),
    *("traceloop.entity.input", "traceloop.entity.output", "exception.message", "exception.stacktrace"),
)
_SCRUBBING, _EXPORTING = contained("take the content out of a span"), contained("export a span")


class ScrubbingProcessor(BudgetSpanProcessor):
    """Hands each span on to `outlets`, once it has been charged and scrubbed. One that cannot be is not exported."""

    def __init__(self, outlets: Callable[[], Sequence[SpanProcessor]]) -> None:
        super().__init__()
        self._outlets = outlets

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        super().on_start(span, parent_context)
        if isinstance(app_span := state.open_spans.get(span.context.span_id), AppSpan):
            app_span.scrubbed = True

    def on_end(self, span: ReadableSpan) -> None:
        app_span = state.open_spans.get(span.context.span_id) if span.context else None
        super().on_end(span)
        with _SCRUBBING:
            scrubbed = _scrubbed(span, app_span.charged if isinstance(app_span, AppSpan) else None)
            for outlet in self._outlets():
                with _EXPORTING:
                    outlet.on_end(scrubbed)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return all([outlet.force_flush(timeout_millis) is not False for outlet in self._outlets()])  # noqa: C419


def _scrubbed(span: ReadableSpan, charged: Attributes | None) -> ReadableSpan:
    scope = span.instrumentation_scope or InstrumentationScope("")
    given = span.attributes or {}
    if scope.name in library_scopes:
        name = " ".join(str(given[key]) for key in (*_NAMING, *_NAMING_GENAI) if key in given) or scope.name
        kept = {key: value for key, value in given.items() if key in _HARMLESS or key.startswith(_OURS)}
        if charged:  # It is the only record of a model call, so it goes out as one of ours.
            kept |= charged
        links = [Link(link.context) for link in span.links]
        return _copy(span, name, kept, (), links, None, InstrumentationScope(scope.name, scope.version))

    ours, captures = scope.name == names.SCOPE, state.current().captures_on_spans
    unwanted: tuple[str, ...] = () if captures else _CONTENT
    if not (charged or (ours and given.get(names.KIND) == "model_call")):
        unwanted += _USAGE
    description = span.status.description
    # Ours is in our own words. Any other is most often an exception's message.
    if not (captures or (ours and (names.FAILURE_FACTS in given or names.BUDGET_STATE in given))):
        description = None
    if not span.events and description == span.status.description and not any(k.startswith(unwanted) for k in given):
        return span
    kept = {key: value for key, value in given.items() if not key.startswith(unwanted)}
    events = span.events if captures else [_event(e) for e in span.events if not e.name.startswith("gen_ai")]
    return _copy(span, span.name, kept, events, span.links, description, scope)


def _event(event: Event) -> Event:
    kept = {key: value for key, value in (event.attributes or {}).items() if not key.startswith(_CONTENT)}
    return Event(event.name, kept, event.timestamp)


def _copy(
    span: ReadableSpan,
    name: str,
    attributes: Attributes,
    events: Sequence[Event],
    links: Sequence[Link],
    description: str | None,
    scope: InstrumentationScope,
) -> ReadableSpan:
    return ReadableSpan(
        name,
        span.context,
        span.parent,
        span.resource,
        attributes,
        events,
        links,
        span.kind,
        status=Status(span.status.status_code, description),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=scope,
    )
