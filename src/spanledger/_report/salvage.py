"""Reads what it can of a line or a span that is not clean JSON of its type, so that a bad value loses only itself.

A function that takes `problems` appends to that list the cause of whatever it leaves out. A cause never quotes a value.
"""

import json
import math
import re
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec
from msgspec import Raw, Struct

from . import otlp

TORN = "it is torn or not OTLP JSON"
NULS = "it has NUL bytes, as a crash or a rotation leaves where data was"

_SIGNAL_KEYS = ("resourceSpans", "resourceMetrics", "resourceLogs", "resourceProfiles")
_BEFORE_REQUEST = re.compile(rb'(?=\{\s*"(?:%s)")' % "|".join(_SIGNAL_KEYS).encode())
_SURROGATE = re.compile("[\ud800-\udfff]")
_OPTIONAL_RESOURCE = otlp.Resource | None
_PADDING = " \t\r\n\0"
_EMPTY_REQUEST = "{}"


def export_requests(line: bytes, problems: list[str]) -> list[otlp.ExportRequest]:
    """Return the complete export requests on a line, without their bad values.

    A line can have several: if a writer is killed in the middle of a line, the next writer appends to that line.
    """
    if b"\0" in line:
        problems.append(NULS)

    requests = []
    for part in _BEFORE_REQUEST.split(line):
        text = _as_text(part)
        if text in ("", _EMPTY_REQUEST):
            continue

        try:
            parsed, end = _lenient_decoder.raw_decode(text)
            if not isinstance(parsed, dict) or parsed.keys().isdisjoint(_SIGNAL_KEYS):
                raise ValueError(TORN)
            strict_json = _as_strict_json({"resourceSpans": parsed.get("resourceSpans")})
        except otlp.DECODE_ERRORS:
            problems.append(TORN)
            continue
        if end < len(text):
            problems.append(TORN)

        request = _without_bad_values(strict_json, otlp.ExportRequest, "the export", problems)
        requests.append(request or otlp.ExportRequest())
    return requests


def resource_attributes(raw: bytes, problems: list[str]) -> dict[str, Any]:
    """Return the attributes in a resource's JSON, without their bad values."""
    resource = decode(raw, _OPTIONAL_RESOURCE, "resource", problems)
    if resource is None:
        return {}
    return otlp.as_dict(resource.attributes)


def wrong_type(name: str) -> str:
    """Return the cause to report for a bad value of the field or attribute `name`."""
    return f"a value of {name} has the wrong type or size"


def decode(text: str | bytes, expected_type: Any, name: str, problems: list[str]) -> Any:
    """Decode JSON as `expected_type`, without its bad values. If all of it is bad, report `name` and return None."""
    try:
        return _decode(text, expected_type)
    except otlp.DECODE_ERRORS:
        pass

    try:
        parsed = _lenient_decoder.decode(text if isinstance(text, str) else _as_text(text))
        strict_json = _as_strict_json(parsed)
    except otlp.DECODE_ERRORS:
        problems.append(wrong_type(name))
        return None
    return _without_bad_values(strict_json, expected_type, name, problems)


def as_bytes(text: str) -> bytes:
    """Return the bytes that a file had for some text, including any that were not UTF-8."""
    return text.encode("utf-8", "surrogateescape")


def _as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape").strip(_PADDING)


def _parse_number(text: str) -> object:
    """Return a JSON number, or its text if it is too large for a float, so that only its own field is refused."""
    if math.isfinite(float(text)):
        return json.loads(text)
    return text


# Unlike msgspec, Python's own parser accepts all that Python writes: a bare NaN, and half of a surrogate pair.
_lenient_decoder = json.JSONDecoder(
    strict=False,
    parse_constant=str,
    parse_int=_parse_number,
    parse_float=_parse_number,
)


def _as_strict_json(parsed: object) -> bytes:
    """Return JSON that msgspec accepts. Half a surrogate pair, or a byte that was not UTF-8, is spelt out as text."""
    text = json.dumps(parsed, ensure_ascii=False)
    return _SURROGATE.sub(_spell_out_surrogate, text).encode()


def _spell_out_surrogate(match: re.Match[str]) -> str:
    escape_sequence = ascii(match[0])[1:-1]
    return "\\" + escape_sequence  # With a second backslash, JSON reads the sequence as plain text.


def _without_bad_values(raw: bytes | Raw, expected_type: Any, name: str, problems: list[str]) -> Any:
    """Decode JSON as `expected_type`, keeping the good items of a bad list and the good fields of a bad message.

    Return None for any other bad value, and report it under `name`.
    """
    try:
        return _decode(raw, expected_type)
    except otlp.DECODE_ERRORS:
        pass

    if get_origin(expected_type) in (UnionType, Union):
        expected_type = get_args(expected_type)[0]  # the X of `X | None`

    try:
        if get_origin(expected_type) is list:
            (item_type,) = get_args(expected_type)
            return _good_items(_decode(raw, list[Raw]), item_type, name, problems)
        if isinstance(expected_type, type) and issubclass(expected_type, Struct):
            return _with_good_fields(_decode(raw, dict[str, Raw]), expected_type, problems)
    except otlp.DECODE_ERRORS:
        pass

    problems.append(wrong_type(name))
    return None


def _good_items(raw_items: list[Raw], item_type: Any, name: str, problems: list[str]) -> list[Any]:
    items = []
    for raw_item in raw_items:
        item = _without_bad_values(raw_item, item_type, name, problems)
        if item is not None:
            items.append(item)
    return items


def _with_good_fields(raw_fields: dict[str, Raw], message_type: type[Struct], problems: list[str]) -> Struct:
    good_fields = {}
    for field in _fields_of(message_type):
        key = field.encode_name
        if key in raw_fields:
            value = _without_bad_values(raw_fields[key], field.type, key, problems)
            if value is not None:
                good_fields[field.name] = value
    return message_type(**good_fields)


def _decode(raw: str | bytes | Raw, expected_type: Any) -> Any:
    return _decoder_of(expected_type).decode(raw)


@cache
def _decoder_of(expected_type: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(expected_type, strict=False)


_fields_of = cache(msgspec.structs.fields)
