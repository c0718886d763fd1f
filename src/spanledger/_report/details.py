"""Reads what only the report on one trace shows of a span: its tries, its failure facts and its captured content."""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Raw, Struct

from .._core.failure import Failure
from .._otel import names
from . import otlp
from .app_keys import as_text
from .ids import as_hex
from .spend import as_amount

Content = dict[str, str]
"""The texts that were captured of one span, each under one of the names in `_CONTENT_NAMES`."""

_CONTENT_NAMES = {
    names.SYSTEM_INSTRUCTIONS: "system_instructions",
    names.TOOL_DEFINITIONS: "tool_definitions",
    names.INPUT_MESSAGES: "input_messages",
    names.OUTPUT_MESSAGES: "output_messages",
    names.TOOL_ARGUMENTS: "arguments",
    names.TOOL_RESULT: "result",
    "input.value": "input",  # OpenInference writes this and the next.
    "output.value": "output",
    "exception.message": "error",
    "exception.stacktrace": "stack_trace",
}


class SpanDetails(Struct, array_like=True):
    """The facts of a span that are kept only for the trace that `--trace` names."""

    attempts: int | None = None  # the HTTP tries of a model call
    http_status: int | None = None
    wait_s: float | None = None  # how long a model call waited for room in a budget
    failure_json: str | None = None
    content: Content = {}  # empty without `--content`

    @property
    def failure(self) -> Failure | None:
        """The span's failure facts, or None if it has none that this release can read."""
        if self.failure_json is None:
            return None
        try:
            return Failure.parse(self.failure_json)
        except ValueError:
            return None


def read_details(raw: otlp.RawSpan, attributes: Mapping[str, object], *, with_content: bool) -> SpanDetails:
    details = SpanDetails(
        attempts=_as_count(attributes.get(names.ATTEMPTS)),
        http_status=_as_count(attributes.get(names.HTTP_STATUS)),
        wait_s=as_amount(attributes.get(names.BUDGET_WAIT)),
        failure_json=as_text(attributes.get(names.FAILURE_FACTS)),
    )
    if not with_content:
        return details

    details.content = _content_in(attributes)
    for event in otlp.decode_part(raw.events, list[otlp.Event]) or ():
        details.content |= _content_in(otlp.as_dict(event.attributes))

    # The status of one of our spans only repeats its outcome. Another span's is most often an exception's message.
    if raw.status is not None and names.KIND not in attributes:
        message = otlp.decode_part(raw.status.message, str)
        if message:
            details.content.setdefault("error", message)
    return details


def logged_content(resource_logs: Raw) -> Iterator[tuple[str, str, Content]]:
    """Yield the trace id, the span id and the content of each log record that has some, as `EVENT_ONLY` exports."""
    for resource in otlp.decode_part(resource_logs, list[otlp.ResourceLogs]) or ():
        for scope in resource.scope_logs or ():
            for record in scope.log_records or ():
                content = _content_in(otlp.as_dict(record.attributes))
                if content and record.trace_id and record.span_id:
                    yield as_hex(record.trace_id), as_hex(record.span_id), content


def _content_in(attributes: Mapping[str, object]) -> Content:
    content = {}
    for attribute, name in _CONTENT_NAMES.items():
        value = attributes.get(attribute)
        if isinstance(value, str):
            content[name] = value
        elif value is not None:  # A log record holds messages as a list, and not as JSON.
            content[name] = msgspec.json.encode(value).decode()
    return content


def _as_count(value: object) -> int | None:
    amount = as_amount(value)
    return None if amount is None else int(amount)
