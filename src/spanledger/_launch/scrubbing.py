"""Takes content out of the spans that `spanledger run` writes to its files or exports itself.

Libraries and apps put prompts and replies on their spans, under names without end. So a span keeps only what is known
to be harmless.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, Status

from .._operations import state
from .._operations.foreign_spans import BudgetSpanProcessor
from .._operations.position import AppSpan
from .._otel import allowlist, names
from .._otel.attributes import Attributes
from .._otel.span_writer import with_encodable_text
from .._support import contained
from .._support.text import encodable

library_scopes: set[str] = set()
"""The names of the tracers that libraries have asked for while the app had no tracer provider."""

# A span whose own name may be content is named from these.
_NAMING = ("http.request.method", "http.method", "http.route", "rpc.method", "db.system.name", "db.system")
_NAMING_GENAI = (names.OPERATION, names.TOOL_NAME, names.AGENT_NAME, names.REQUEST_MODEL)
# A library's span that exists only because of us keeps no more than these.
_HARMLESS = {*_NAMING, names.HTTP_STATUS, "http.status_code", names.SERVER_ADDRESS, names.SERVER_PORT, names.ERROR_TYPE}
_OURS = ("spanledger.total.", names.BUDGET_EXHAUSTED)
_USAGE = ("gen_ai.usage.", "llm.usage.", "llm.token_count.")
_COMMAND_LINE = ("process.command_args", "process.command_line")  # It can hold a prompt or a key.
_NO_SCOPE = InstrumentationScope("")
_SCRUBBING = contained("take the content out of a span")
_EXPORTING = contained("export a span")


class ScrubbingProcessor(BudgetSpanProcessor):
    """The processor of the provider that stands in for an app with none. It charges, scrubs and exports each span.

    Without us the app's and its libraries' spans would not exist. A span that cannot be scrubbed is not exported.
    """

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
            charged = app_span.charged if isinstance(app_span, AppSpan) else None
            if (span.instrumentation_scope or _NO_SCOPE).name in library_scopes:
                span = _of_a_silent_library(span, charged)
            else:
                span = scrubbed(span, keeps_usage=bool(charged))
            for outlet in self._outlets():
                with _EXPORTING:
                    outlet.on_end(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return all([outlet.force_flush(timeout_millis) is not False for outlet in self._outlets()])  # noqa: C419


def scrubbed(span: ReadableSpan, *, keeps_usage: bool) -> ReadableSpan:
    """Return the span without content, unless the app has asked for content on spans.

    `keeps_usage` says whether a span that is not ours may keep its token counts. Of ours only a model call does.
    """
    scope = span.instrumentation_scope or _NO_SCOPE
    given = dict(span.attributes or {})
    is_ours = scope.name == names.SCOPE
    if is_ours:
        keeps_usage = given.get(names.KIND) == "model_call"
    kept = given
    if not keeps_usage:
        kept = {key: value for key, value in given.items() if not key.startswith(_USAGE)}
    if state.current().captures_on_spans:
        return _copy(span, span.name, kept, span.events, span.links, span.status.description, scope)

    kept = _allowed(kept, given.get(names.APP_KEYS, ()) if is_ours else ())
    name = span.name if is_ours or allowlist.allows_name(span.name) else _name_from_facts(given, scope)
    events = [_event(event) for event in span.events if allowlist.allows_name(event.name)]
    links = [Link(link.context) for link in span.links]
    # Ours is in our own words. Any other description is most often an exception's message.
    is_described_by_us = is_ours and (names.FAILURE_FACTS in given or names.BUDGET_STATE in given)
    description = span.status.description if is_described_by_us else None
    return _copy(span, name, kept, events, links, description, scope)


def _of_a_silent_library(span: ReadableSpan, charged: Attributes | None) -> ReadableSpan:
    given = span.attributes or {}
    scope = span.instrumentation_scope or _NO_SCOPE
    kept = {key: value for key, value in given.items() if key in _HARMLESS or key.startswith(_OURS)}
    if charged:  # It is the only record of a model call, so it goes out as one of ours.
        kept |= charged
        app_keys = [key for key in charged if not allowlist.allows_attribute(key)]
        if app_keys:
            kept[names.APP_KEYS] = app_keys
    links = [Link(link.context) for link in span.links]
    return _copy(span, _name_from_facts(given, scope), kept, (), links, None, scope)


def _allowed(given: Mapping[str, Any], app_keys: Any = ()) -> Attributes:
    named = state.current().named_keys
    return {
        key: value for key, value in given.items() if allowlist.allows_attribute(key) or key in named or key in app_keys
    }


def _name_from_facts(given: Mapping[str, Any], scope: InstrumentationScope) -> str:
    return " ".join(str(given[key]) for key in (*_NAMING, *_NAMING_GENAI) if key in given) or scope.name


def _event(event: Event) -> Event:
    return Event(event.name, _allowed(event.attributes or {}), event.timestamp)


def _without_command_line(resource: Resource) -> Resource:
    if not any(key in resource.attributes for key in _COMMAND_LINE):
        return resource
    kept = {key: value for key, value in resource.attributes.items() if key not in _COMMAND_LINE}
    return Resource(kept, resource.schema_url)


def _copy(
    span: ReadableSpan,
    name: str,
    attributes: Attributes,
    events: Sequence[Event],
    links: Sequence[Link],
    description: str | None,
    scope: InstrumentationScope,
) -> ReadableSpan:
    """Return the span with these parts replaced, and its text fit for an exporter."""
    if scope.attributes:
        scope = InstrumentationScope(scope.name, scope.version)
    return ReadableSpan(
        name=encodable(name),
        context=span.context,
        parent=span.parent,
        resource=_without_command_line(span.resource),
        attributes=with_encodable_text(attributes),
        events=[_with_encodable_text(event) for event in events],
        links=links,
        kind=span.kind,
        status=Status(span.status.status_code, description and encodable(description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=scope,
    )


def _with_encodable_text(event: Event) -> Event:
    return Event(encodable(event.name), with_encodable_text(dict(event.attributes or {})), event.timestamp)
