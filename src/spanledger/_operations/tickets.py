"""Defines the kinds of hand-off, and the ticket: the only thing that travels with work to another process."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .._budgets.shared.folders import SharedFolder, create_file
from .._core.handoffs import VERSION

HEADER = "spanledger-handoff"
"""The name of the header, or of the field in a message, that holds a ticket's id."""
TRACEPARENT = "traceparent"

_ID = re.compile(rf"{VERSION}-(?P<token>[0-9a-f]{{32}})-(?P<serial>[0-9]{{1,12}})")
_TRACE_CONTEXT = TraceContextTextMapPropagator()


class HandoffKind(NamedTuple):
    """How work reaches its callee, which decides what the two may expect of each other.

    Attributes:
        is_local: Whether the callee is one of the app's own processes on this machine. Such a callee is silent unless
            it calls a model. Any other acknowledges each ticket, as the caller cannot know that it is traced.
        outlives_caller: Whether the ticket is still good after the caller has ended, as that of a queued job is.
        is_stored: Whether the terms go to the store. If not, the hand-off costs next to nothing, and a callee that
            calls a model after all can only say that the caller's totals lack its calls.
    """

    is_local: bool
    outlives_caller: bool
    is_stored: bool = True

    @property
    def is_queued(self) -> bool:
        """Whether the work goes through a job queue, so that the caller may never wait for it."""
        return self.outlives_caller and not self.is_local


POOL_JOB = HandoffKind(is_local=True, outlives_caller=True)
CHILD_PROCESS = HandoffKind(is_local=True, outlives_caller=False)  # It may go on to serve other callers.
OTHER_PROGRAM = HandoffKind(is_local=True, outlives_caller=False, is_stored=False)
REQUEST = HandoffKind(is_local=False, outlives_caller=False)
QUEUED_JOB = HandoffKind(is_local=False, outlives_caller=True)


class Ticket(NamedTuple):
    """Names a hand-off. It holds no key, limit or address, so it is of no use without the caller's store.

    Attributes:
        token: The random name of the hand-off.
        serial: Tells the pieces of work of one hand-off apart.
        traceparent: The caller's span, as in the W3C's header, or an empty string if the caller has none.
        folder: For a local callee, the folder in which it can say that it could not join.
    """

    token: str
    serial: int
    traceparent: str = ""
    folder: SharedFolder | None = None

    def to_headers(self) -> dict[str, str]:
        """Return the headers, or the fields of a message, that carry the ticket to a callee that is not local."""
        headers = {HEADER: f"{VERSION}-{self.token}-{self.serial}"}
        if self.traceparent:
            headers[TRACEPARENT] = self.traceparent
        return headers

    @classmethod
    def from_headers(cls, headers: Mapping[str, object]) -> Self | None:
        """Return the ticket in headers with lower-case names, or None if they have no well-formed one."""
        id_ = headers.get(HEADER)
        match = _ID.fullmatch(id_) if isinstance(id_, str) else None
        if match is None:
            return None
        traceparent = headers.get(TRACEPARENT)
        return cls(match["token"], int(match["serial"]), traceparent if isinstance(traceparent, str) else "")

    def to_text(self) -> str:
        """Return the ticket as text for a local callee."""
        return json.dumps([VERSION, *self])

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        """Return the ticket that `to_text` gave, or None if the text is not one of this version."""
        with suppress(TypeError, ValueError):
            version, token, serial, traceparent, folder = json.loads(text)
            if version == VERSION:
                return cls(token, serial, traceparent, SharedFolder(*folder) if folder else None)
        return None

    def callers_span(self) -> SpanContext:
        """Return the ids of the caller's span. They are not valid if the caller has none."""
        context = _TRACE_CONTEXT.extract({TRACEPARENT: self.traceparent}, Context())
        return trace.get_current_span(context).get_span_context()

    def note_not_joined(self) -> None:
        """Tell the caller, without the store, that a local callee works where the caller's totals will not see it."""
        if self.folder is not None:
            with suppress(OSError):
                self.folder.prepare()
                create_file(not_joined_file(self.folder, self.token), 0o600)


def not_joined_file(folder: SharedFolder, token: str) -> Path:
    """Return the file that a local callee makes if it cannot join a hand-off."""
    return folder.path / f"not-joined-{token}"


def traceparent_of(span: trace.Span) -> str:
    """Return a span as the W3C's header has it, or an empty string if it has no ids.

    The propagator is not used, because our patch on it hides the spans that exist only because of us.
    """
    ids = span.get_span_context()
    if not ids.is_valid:
        return ""
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"
