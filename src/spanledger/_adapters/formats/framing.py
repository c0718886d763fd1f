"""Splits a stream's bytes into events: server-sent events, JSON lines, and AWS's binary event streams."""

import base64
import codecs
import re
import struct
from collections.abc import Iterator, Sequence

from .json_values import Json, as_dict, parse

DONE: Json = {"": "[DONE]"}
"""What `Framing.read` returns for the event `[DONE]`. Compare with `is`."""

_BLANK_LINES = (b"\n\n", b"\r\n\r\n", b"\r\r")

_AWS_PRELUDE_BYTES = 12
_AWS_CHECKSUM_BYTES = 4
# The groups are the header's name and the length of its value, which follows.
_AWS_TYPE_HEADER = re.compile(rb":(event-type|exception-type|error-code)\x07\x00(.)", re.DOTALL)


class Framing:
    """A way to divide a stream's bytes into events."""

    def cut(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the bytes of the whole events in `data`, and then the start of the event that has not ended."""
        raise NotImplementedError

    def split(self, data: bytes) -> Sequence[bytes]:
        """Return the bytes of each event in `data`."""
        raise NotImplementedError

    def read(self, event: bytes) -> Json:
        """Return the JSON object in an event, or an empty one if the event holds none."""
        raise NotImplementedError


class _ServerSentEvents(Framing):
    """Events that are separated by a blank line, and have their payload on lines that start with `data:`."""

    def cut(self, data: bytes) -> tuple[bytes, bytes]:
        end = 0
        for blank_line in _BLANK_LINES:
            position = data.rfind(blank_line)
            if position >= 0:
                end = max(end, position + len(blank_line))
        return data[:end], data[end:]

    def split(self, data: bytes) -> Sequence[bytes]:
        return self.with_plain_line_ends(data).split(b"\n\n")

    def read(self, event: bytes) -> Json:
        # A byte order mark may stand before a stream's first event.
        lines = event.removeprefix(codecs.BOM_UTF8).split(b"\n")
        data_lines = [line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")]
        data = b"\n".join(data_lines).lstrip()
        if not data:
            return {}
        if data.startswith(b"[DONE]"):
            return DONE
        return as_dict(parse(data))

    @staticmethod
    def with_plain_line_ends(data: bytes) -> bytes:
        """Return `data` with a single line feed at the end of each line."""
        if b"\r" not in data:
            return data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class _JsonLines(Framing):
    """Events that are one JSON object on each line."""

    def cut(self, data: bytes) -> tuple[bytes, bytes]:
        whole_lines, _, partial_line = data.rpartition(b"\n")
        return whole_lines, partial_line

    def split(self, data: bytes) -> Sequence[bytes]:
        return data.split(b"\n")

    def read(self, event: bytes) -> Json:
        return as_dict(parse(event))


class _AwsEvents(Framing):
    """Binary frames, each with a prelude, headers, a payload and a checksum.

    The prelude holds the length of the frame, the length of its headers and a checksum of its own. Testing the
    checksums is left to the client.
    """

    def cut(self, data: bytes) -> tuple[bytes, bytes]:
        end = sum(map(len, self._frames(data)))
        return data[:end], data[end:]

    def split(self, data: bytes) -> Sequence[bytes]:
        return list(self._frames(data))

    def read(self, event: bytes) -> Json:
        """Return the event as boto3 gives it: `{type: payload}`.

        An event of the type `chunk` wraps an event in the model's own format, which is returned in its place.
        """
        headers_length = int.from_bytes(event[4:8])
        payload_start = _AWS_PRELUDE_BYTES + headers_length
        payload = as_dict(parse(event[payload_start:-_AWS_CHECKSUM_BYTES]))

        header = _AWS_TYPE_HEADER.search(event, _AWS_PRELUDE_BYTES, payload_start)
        if header is None:
            return {}
        if header[1] != b"event-type":
            return {"type": "error", "error": payload or True}

        value_start = header.end()
        value_length = header[2][0]
        event_type = event[value_start : value_start + value_length].decode(errors="replace")
        if event_type != "chunk":
            return {event_type: payload}

        try:
            return as_dict(parse(base64.b64decode(payload.get("bytes", ""))))
        except (ValueError, TypeError):
            return {}

    @staticmethod
    def _frames(data: bytes) -> Iterator[bytes]:
        """Yield each frame in `data`, up to the first that is cut short or has an impossible length."""
        start = 0
        while start + _AWS_PRELUDE_BYTES <= len(data):
            (length,) = struct.unpack_from(">I", data, start)
            if not _AWS_PRELUDE_BYTES + _AWS_CHECKSUM_BYTES <= length <= len(data) - start:
                return
            yield data[start : start + length]
            start += length


SSE = _ServerSentEvents()
JSON_LINES = _JsonLines()
AWS_EVENTS = _AwsEvents()
