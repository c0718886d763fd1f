"""Takes content out of the spans that `spanledger run` writes to its files or exports itself.

Libraries and apps put prompts and replies on their spans under too many names to list. So a span keeps only what is
known to be harmless.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, Status

from .._operations import state
from .._operations.foreign_spans import BudgetSpanProcessor
from .._operations.position import AppSpan
from .._otel import allowlist, backends, names
from .._otel.attributes import Attributes
from .._otel.span_writer import with_encodable_text
from .._support import contained
from .._support.text import encodable

library_scopes: set[str] = set()
"""The names of the tracers that libraries have asked for while the app had no tracer provider."""

# A span whose own name may be content is named from the values of these attributes.
_REQUEST_KEYS = ("http.request.method", "http.method", "http.route", "rpc.method", "db.system.name", "db.system")
_NAMING_KEYS = (*_REQUEST_KEYS, names.OPERATION, names.TOOL_NAME, names.AGENT_NAME, names.REQUEST_MODEL)
# A library's span that exists only because of us keeps only these attributes, and those that we have put on it.
_LIBRARY_SPAN_KEYS = {
    *_REQUEST_KEYS,
    names.HTTP_STATUS,
    "http.status_code",
    names.SERVER_ADDRESS,
    names.SERVER_PORT,
    names.ERROR_TYPE,
}
_OUR_PREFIXES = ("spanledger.total.", names.BUDGET_EXHAUSTED)
# A back end adds up what it finds under these names, so they stay only on the one span that stands for a call.
_USAGE_PREFIXES = ("gen_ai.usage.", "llm.usage.", "llm.token_count.", "llm.cost.", *backends.SUMMED_NAMES)
_COMMAND_LINE_KEYS = ("process.command_args", "process.command_line")  # A command line can hold a prompt or a key.
_NO_SCOPE = InstrumentationScope("")
_SCRUBBING = contained("take the content out of a span")
_EXPORTING = contained("export a span")


class ScrubbingProcessor(BudgetSpanProcessor):
    """The span processor of the fallback provider. It charges each span, scrubs it and hands it on for export.

    Without us, the spans of the app and its libraries would not exist. A span that cannot be scrubbed is not exported.
    `next_processors` returns the processors that get the scrubbed spans.
    """

    def __init__(self, next_processors: Callable[[], Sequence[SpanProcessor]]) -> None:
        super().__init__()
        self._next_processors = next_processors

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        super().on_start(span, parent_context)
        node = state.open_spans.get(span.context.span_id)
        if isinstance(node, AppSpan):
            node.scrubbed = True

    def on_end(self, span: ReadableSpan) -> None:
        # The base class forgets the node, so it is looked up first.
        node = state.open_spans.get(span.context.span_id) if span.context else None
        super().on_end(span)

        with _SCRUBBING:
            charged = node.charged if isinstance(node, AppSpan) else None
            scope = span.instrumentation_scope or _NO_SCOPE
            if scope.name in library_scopes:
                span = _scrubbed_library_span(span, charged)
            else:
                span = scrubbed(span, keeps_usage=bool(charged))

            for processor in self._next_processors():
                with _EXPORTING:
                    processor.on_end(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        results = [processor.force_flush(timeout_millis) for processor in self._next_processors()]
        return all(result is not False for result in results)  # The SDK's base class returns None.


def scrubbed(span: ReadableSpan, *, keeps_usage: bool) -> ReadableSpan:
    """Return a copy of the span without content, unless the app has asked for content on spans.

    `keeps_usage` says whether a span that is not ours may keep its tokens and cost. Of ours, calls and charges do.
    """
    scope = span.instrumentation_scope or _NO_SCOPE
    original = dict(span.attributes or {})
    is_ours = scope.name == names.SCOPE
    if is_ours:
        keeps_usage = original.get(names.KIND) in backends.BILLED_KINDS

    attributes = original
    if not keeps_usage:
        attributes = {key: value for key, value in original.items() if not key.startswith(_USAGE_PREFIXES)}

    if state.current().captures_on_spans:
        return _copy(
            span,
            name=span.name,
            attributes=attributes,
            events=span.events,
            links=span.links,
            description=span.status.description,
            scope=scope,
        )

    app_keys = original.get(names.APP_KEYS, ()) if is_ours else ()
    backend_names = backends.NAMES if is_ours else ()
    attributes = _allowed_attributes(attributes, app_keys, backend_names)

    name = span.name
    if not is_ours and not allowlist.allows_name(name):
        name = _name_from_attributes(original, scope)

    # Our own descriptions hold no content. Any other is most often an exception's message.
    is_described_by_us = is_ours and (names.FAILURE_FACTS in original or names.BUDGET_STATE in original)
    description = span.status.description if is_described_by_us else None

    events = [_scrubbed_event(event) for event in span.events if allowlist.allows_name(event.name)]
    links = [Link(link.context) for link in span.links]
    return _copy(
        span, name=name, attributes=attributes, events=events, links=links, description=description, scope=scope
    )


def _scrubbed_library_span(span: ReadableSpan, charged: Attributes | None) -> ReadableSpan:
    """Return a bare copy of a library's span that exists only because of us.

    If the span was charged as a model call, `charged` has that call's attributes.
    """
    original = span.attributes or {}
    scope = span.instrumentation_scope or _NO_SCOPE

    attributes = {}
    for key, value in original.items():
        if key in _LIBRARY_SPAN_KEYS or key.startswith(_OUR_PREFIXES):
            attributes[key] = value

    if charged:  # The span is the only record of a model call, so it goes out as one of ours.
        attributes |= charged
        app_keys = [key for key in charged if not allowlist.allows_attribute(key)]
        if app_keys:
            attributes[names.APP_KEYS] = app_keys
        attributes |= state.current().backends.named_attributes(charged)

    name = _name_from_attributes(original, scope)
    links = [Link(link.context) for link in span.links]
    return _copy(span, name=name, attributes=attributes, events=(), links=links, description=None, scope=scope)


def _allowed_attributes(attributes: Mapping[str, Any], app_keys: Any = (), ours: Container[str] = ()) -> Attributes:
    """Return the attributes that are on the allowlist, are named in the settings, or are among `app_keys` or `ours`."""
    named_keys = state.current().named_keys
    allowed = {}
    for key, value in attributes.items():
        if allowlist.allows_attribute(key) or key in named_keys or key in app_keys or key in ours:
            allowed[key] = value
    return allowed


def _name_from_attributes(attributes: Mapping[str, Any], scope: InstrumentationScope) -> str:
    """Return a name such as `GET /orders` for a span, or else the name of its tracer."""
    words = [str(attributes[key]) for key in _NAMING_KEYS if key in attributes]
    return " ".join(words) or scope.name


def _scrubbed_event(event: Event) -> Event:
    return Event(event.name, _allowed_attributes(event.attributes or {}), event.timestamp)


def _without_command_line(resource: Resource) -> Resource:
    if not any(key in resource.attributes for key in _COMMAND_LINE_KEYS):
        return resource
    attributes = {key: value for key, value in resource.attributes.items() if key not in _COMMAND_LINE_KEYS}
    return Resource(attributes, resource.schema_url)


def _copy(
    span: ReadableSpan,
    *,
    name: str,
    attributes: Attributes,
    events: Sequence[Event],
    links: Sequence[Link],
    description: str | None,
    scope: InstrumentationScope,
) -> ReadableSpan:
    """Return a copy of the span with these parts replaced, and with text that an exporter can encode.

    The copy's scope has no attributes, and its resource no command line.
    """
    if scope.attributes:
        scope = InstrumentationScope(scope.name, scope.version)
    if description:
        description = encodable(description)

    return ReadableSpan(
        name=encodable(name),
        context=span.context,
        parent=span.parent,
        resource=_without_command_line(span.resource),
        attributes=with_encodable_text(attributes),
        events=[_encodable_event(event) for event in events],
        links=links,
        kind=span.kind,
        status=Status(span.status.status_code, description),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=scope,
    )


def _encodable_event(event: Event) -> Event:
    attributes = with_encodable_text(dict(event.attributes or {}))
    return Event(encodable(event.name), attributes, event.timestamp)
