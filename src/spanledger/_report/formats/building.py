"""Builds OTLP's messages from the plain values that other formats have."""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Raw

from .. import otlp

NO_RESOURCE = Raw(b"null")

Attributes = Mapping[str, object]

_STATUS_CODE_ERROR = 2


def request(span: otlp.RawSpan, scope: otlp.InstrumentationScope | None, resource: Raw) -> otlp.ExportRequest:
    """Return an export request with one span."""
    scope_spans = otlp.ScopeSpans(scope=scope, spans=[span])
    resource_spans = otlp.ResourceSpans(resource=resource, scope_spans=[scope_spans])
    return otlp.ExportRequest(resource_spans=[resource_spans])


def resource(attributes: Attributes) -> Raw:
    return as_raw(otlp.Resource(attributes=key_values(attributes)))


def error_status(description: object) -> otlp.SpanStatus:
    return otlp.SpanStatus(code=_STATUS_CODE_ERROR, message=as_raw(description))


def events(attributes_of_each: Iterable[Attributes]) -> Raw:
    return as_raw([otlp.Event(attributes=key_values(attributes)) for attributes in attributes_of_each])


def key_values(attributes: Attributes) -> list[otlp.KeyValue]:
    return [otlp.KeyValue(key, _any_value(value)) for key, value in attributes.items()]


def as_raw(value: object) -> Raw:
    """Return a value as the JSON of a field that the reader decodes only when it needs it."""
    return Raw(msgspec.json.encode(value))


def _any_value(value: object, *, in_list: bool = False) -> otlp.AnyValue:
    """Return a plain value in the field for its type. A nested one becomes JSON text, which is how reports show it."""
    if type(value) is str:
        return otlp.AnyValue(string_value=value)
    if type(value) is int:
        return otlp.AnyValue(int_value=value)
    if type(value) is float:
        return otlp.AnyValue(double_value=value)
    if type(value) is bool:
        return otlp.AnyValue(bool_value=value)
    if value is None:
        return otlp.AnyValue()

    if isinstance(value, list) and not in_list and not any(isinstance(item, dict) for item in value):
        items = [_any_value(item, in_list=True) for item in value]
        return otlp.AnyValue(array_value=otlp.ArrayValue(items))
    return otlp.AnyValue(string_value=msgspec.json.encode(value).decode())
