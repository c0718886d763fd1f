"""A websocket to OpenAI's Realtime or Responses API. Each response on it is a model call."""

import re
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import cast

from opentelemetry.context import attach, detach

from ..._core.facts import Endpoint, Request
from ..._core.outcome import ABANDONED, Ending, failed
from ..._recorder import LOOP, CallHandle, TurnHandle
from ..._support import drop
from ..._support.reading import ReadWatch
from ..formats.json_values import Json, as_dict, parse, text
from ..formats.openai_realtime import Realtime
from ..formats.openai_responses import Responses
from .input_audio import InputAudio

MAX_OPEN = 1024

_LAST_EVENTS = ("response.done", "response.completed", "response.incomplete", "response.failed")
_AUDIO = re.compile(r'"(?:input_audio_buffer\.append|response\.(?:output_)?audio\.delta)"')
_HEAD = 256  # of a message, within which its type stands as a rule. Audio is most of the traffic, and is not parsed.


class SocketCall(CallHandle):
    """One response, from the message that asks for it to its last event."""

    id: str | None = None

    def __init__(self, request: Request, reader: Responses, asked: Json, open_calls: "list[SocketCall]") -> None:
        self.reader, self._open_calls = reader, open_calls
        self.lane, self.event_id = asked.get("stream_id"), asked.get("event_id")
        super().__init__(request, framework=False)

    def admit(self) -> None:
        super().admit()
        self.sent()

    async def admit_async(self) -> None:
        await super().admit_async()
        self.sent()

    def sent(self) -> None:
        """Before it is sent, as another thread may read the reply at once."""
        self.attempt_started()
        self._open_calls.append(self)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """The socket's `send` has returned or raised."""
        if error is not None:
            self.not_sent()
            self.finish(error)

    def finish(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self in self._open_calls:
            self._open_calls.remove(self)
        super().end(error, ending)


class Session:
    """What has passed on one socket. A realtime session that is in no turn is a turn itself."""

    _turn: TurnHandle | None = None
    _at_limit = False

    def __init__(self, wire_format: type[Responses], endpoint: Endpoint, model: str | None) -> None:
        self._format, self._endpoint, self._model = wire_format, endpoint, model
        self.reader = ReadWatch()
        self._calls: list[SocketCall] = []  # oldest first
        self._items: list[Json] = []  # added to a realtime conversation since its last response
        self._audio = InputAudio(endpoint, self._in_a_turn)

    def sending(self, message: object) -> SocketCall | None:
        """The call that the budgets must admit before the message is sent."""
        if (event := _event_in(message)) is None:
            # The server answers audio unasked. So once a budget is used up, more audio is put to it as a call.
            if self._at_limit and not self._calls:
                return self._begin({})
            self._audio.appended(len(cast(Sized, message)))
            return None
        if event.get("type") == "response.create":
            return self._begin(event)
        if event.get("type") == "conversation.item.create":
            self._items[:] = *self._items[-MAX_OPEN:], as_dict(event.get("item"))
        self._audio.sending(event)
        self._read_settings(event)
        return None

    def received(self, message: object) -> None:
        event = _event_in(message) or {}
        kind = text(event.get("type")) or ""
        if kind.startswith("response."):
            self._read_response(kind, event)
        elif "input_audio" in kind:
            finished = self._audio.received(kind, event)
            if finished:
                self._at_limit |= finished.at_a_stop_limit
        elif kind == "error":
            self._read_error(event)
        else:
            self._read_settings(event)

    def closed(self, error: BaseException | None = None) -> None:
        ending = None if error else ABANDONED
        for call in self._calls[:]:
            call.finish(error, ending)
        self._audio.closed(error, ending)
        turn, self._turn = self._turn, None
        if turn:
            turn.end()

    def _begin(self, event: Json) -> SocketCall:
        body = event
        if self._format is Realtime:
            items, self._items = self._items, []
            body = {"input": items, **as_dict(event.get("response")), "model": self._model, "tools": None}
        request = self._format.request(body, self._endpoint, True)
        request.continues |= self._format is Realtime
        if len(self._calls) >= MAX_OPEN:
            drop("socket_responses")
            self._calls[0].finish(ending=ABANDONED)
        with self._in_a_turn():
            call = SocketCall(request, self._format(), event, self._calls)
        call.is_read_by(self.reader)
        return call

    @contextmanager
    def _in_a_turn(self) -> Iterator[None]:
        if self._format is not Realtime or not TurnHandle.is_outermost():
            yield
            return
        turn = self._turn = self._turn or TurnHandle("realtime", LOOP, {})
        assert turn.context is not None
        token = attach(turn.context)
        try:
            yield
        finally:
            detach(token)

    def _read_response(self, kind: str, event: Json) -> None:
        response = as_dict(event.get("response"))
        id_ = text(response.get("id") or event.get("response_id"))
        lane = [call for call in self._calls if call.lane == event.get("stream_id")]
        call = next((call for call in self._calls if call.id == id_) if id_ else iter(lane), None)
        if call is None and response:
            call = next((call for call in lane if call.id is None), None) or self._unasked(event)
        if call is None:
            return
        call.id = call.id or id_
        call.responded(call.reader.reply, streaming=True)
        call.first_chunk()
        call.reader.read_event(event)
        if kind in _LAST_EVENTS:
            call.finish()
            self._at_limit = self._format is Realtime and call.at_a_stop_limit

    def _unasked(self, event: Json) -> SocketCall:
        call = self._begin({"stream_id": event.get("stream_id")})
        call.went_unasked()
        call.sent()
        return call

    def _read_error(self, event: Json) -> None:
        """It ends a response only if it is about that: a realtime session has other errors too, and goes on."""
        if self._audio.read_error(as_dict(event.get("error"))):
            return
        about = as_dict(event.get("error")).get("event_id")
        for call in self._calls:
            realtime_match = call.id is None and call.event_id == about
            if realtime_match if self._format is Realtime else call.lane == event.get("stream_id"):
                if call.id is None:
                    call.not_sent()
                call.finish(ending=failed("provider_error", "provider"))
                return

    def _read_settings(self, event: Json) -> None:
        if session := as_dict(event.get("session")):
            self._model = text(session.get("model")) or self._model
            self._audio.read_settings(event)


def _event_in(message: object) -> Json | None:
    """`None` for audio."""
    if not isinstance(message, str | bytes | bytearray):
        return {}
    head = message[:_HEAD]
    if _AUDIO.search(head if isinstance(head, str) else head.decode("latin-1")):
        return None
    event = as_dict(parse(message))
    return None if event.get("type") == "input_audio_buffer.append" else event
