"""Meters a websocket to OpenAI's Realtime or Responses API. Each response on the socket is a model call."""

import re
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import cast

from opentelemetry.context import attach, detach

from ..._core.facts import Endpoint, Request
from ..._core.outcome import ABANDONED, Ending, failed
from ..._recorder import LOOP, CallHandle, TurnHandle
from ..._support import count_dropped
from ..._support.reading import ReadWatch
from ..formats.json_values import Json, as_dict, parse, text
from ..formats.openai_realtime import Realtime
from ..formats.openai_responses import LAST_EVENTS, Responses
from .input_audio import InputAudio

MAX_OPEN_CALLS = 1024
MAX_NEW_ITEMS = 1024

_LAST_EVENTS = ("response.done", *LAST_EVENTS)

# Audio is most of the traffic, and is not parsed. It is known by its type, which as a rule is near a message's start.
_AUDIO_TYPE = re.compile(r'"(?:input_audio_buffer\.append|response\.(?:output_)?audio\.delta)"')
_TYPE_SEARCH_LENGTH = 256


class SocketCall(CallHandle):
    """One response on a socket, from the message that asks for it to its last event."""

    response_id: str | None = None  # None until the server has named the response.

    def __init__(self, request: Request, reader: Responses, create_event: Json, open_calls: "list[SocketCall]") -> None:
        """Begin the call. It is in `open_calls`, the session's list, from when it is sent until it finishes."""
        self.reader = reader
        self.stream_id = create_event.get("stream_id")
        self.event_id = create_event.get("event_id")
        self._open_calls = open_calls
        super().__init__(request, framework=False)

    def admit(self) -> None:
        super().admit()
        self.mark_sent()

    async def admit_async(self) -> None:
        await super().admit_async()
        self.mark_sent()

    def mark_sent(self) -> None:
        """Count the call as sent. This comes before the sending, as another thread may read the reply at once."""
        self.attempt_started()
        self._open_calls.append(self)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """Note that the socket's `send` has returned or raised. If it returned, the call stays open until `finish`."""
        if error is not None:
            self.progress.not_sent()
            self.finish(error)

    def finish(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """End the call, and take it off the session's list."""
        if self in self._open_calls:
            self._open_calls.remove(self)
        super().end(error, ending)


class SocketSession:
    """The state of one socket, which is told of every message that the app sends or receives on it.

    A realtime session that is not inside a turn is a turn itself.
    """

    def __init__(self, wire_format: type[Responses], endpoint: Endpoint, model: str | None) -> None:
        self.read_watch = ReadWatch()
        self._wire_format = wire_format
        self._is_realtime = wire_format is Realtime
        self._endpoint = endpoint
        self._model = model
        self._open_calls: list[SocketCall] = []  # The oldest is first.
        self._new_items: list[Json] = []  # What the app has added to a realtime conversation since its last response.
        self._audio = InputAudio(endpoint, self._in_a_turn)
        self._turn: TurnHandle | None = None
        self._is_budget_used_up = False

    def sending(self, message: object) -> SocketCall | None:
        """Read a message that the app is about to send. Return the call that the budgets must admit first, if any."""
        event = _parse_unless_audio(message)
        if event is None:
            # The server answers audio without a `response.create`. So once a budget is used up, we treat more audio as
            # a call, which the budget can refuse.
            if self._is_budget_used_up and not self._open_calls:
                return self._begin({})
            self._audio.appended(len(cast(Sized, message)))
            return None

        if event.get("type") == "response.create":
            return self._begin(event)
        if event.get("type") == "conversation.item.create":
            del self._new_items[:-MAX_NEW_ITEMS]
            self._new_items.append(as_dict(event.get("item")))
        self._audio.sending(event)
        self._read_settings(event)
        return None

    def received(self, message: object) -> None:
        """Read a message that the app has received."""
        event = _parse_unless_audio(message) or {}
        event_type = text(event.get("type")) or ""
        if event_type.startswith("response."):
            self._read_response_event(event_type, event)
        elif "input_audio" in event_type:
            transcription = self._audio.received(event_type, event)
            if transcription and transcription.at_a_stop_limit:
                self._is_budget_used_up = True
        elif event_type == "error":
            self._read_error(event)
        else:
            self._read_settings(event)

    def closed(self, error: BaseException | None = None) -> None:
        """End the open calls and the session's turn, as the socket has closed."""
        ending = None if error else ABANDONED
        for call in self._open_calls[:]:
            call.finish(error, ending)
        self._audio.closed(error, ending)

        turn = self._turn
        self._turn = None
        if turn:
            turn.end()

    def _begin(self, create_event: Json) -> SocketCall:
        """Begin the call for the response that a `response.create` event asks for."""
        body = create_event
        if self._is_realtime:
            new_items = self._new_items
            self._new_items = []
            body = {"input": new_items, **as_dict(create_event.get("response")), "model": self._model, "tools": None}
        request = self._wire_format.request(body, self._endpoint, stream=True)
        if self._is_realtime:
            request.continues = True

        if len(self._open_calls) >= MAX_OPEN_CALLS:
            count_dropped("socket_responses")
            self._open_calls[0].finish(ending=ABANDONED)

        with self._in_a_turn():
            call = SocketCall(request, self._wire_format(), create_event, self._open_calls)
        call.progress.is_read_by(self.read_watch)
        return call

    def _begin_unasked(self, stream_id: object) -> SocketCall:
        """Begin the call for a response that the server has started by itself."""
        call = self._begin({"stream_id": stream_id})
        call.went_unasked()
        call.mark_sent()
        return call

    @contextmanager
    def _in_a_turn(self) -> Iterator[None]:
        """Make the session's own turn current, if this is a realtime session and the app is in no turn."""
        if not self._is_realtime or not TurnHandle.is_outermost():
            yield
            return

        turn = self._turn or TurnHandle("realtime", LOOP, {})
        self._turn = turn
        assert turn.context is not None
        token = attach(turn.context)
        try:
            yield
        finally:
            detach(token)

    def _read_response_event(self, event_type: str, event: Json) -> None:
        response = as_dict(event.get("response"))
        response_id = text(response.get("id") or event.get("response_id"))
        stream_id = event.get("stream_id")

        call = self._find_call(response_id, stream_id)
        if call is None and response:  # This is the first event of a response.
            call = self._oldest_unnamed_call(stream_id) or self._begin_unasked(stream_id)
        if call is None:
            return

        call.response_id = call.response_id or response_id
        call.progress.responded(call.reader.reply, streaming=True)
        call.first_chunk()
        call.reader.read_event(event)
        if event_type in _LAST_EVENTS:
            call.finish()
            self._is_budget_used_up = self._is_realtime and call.at_a_stop_limit

    def _find_call(self, response_id: str | None, stream_id: object) -> SocketCall | None:
        """Return the open call with this response id or, for an event that has none, the oldest on its stream."""
        for call in self._open_calls:
            if response_id:
                if call.response_id == response_id:
                    return call
            elif call.stream_id == stream_id:
                return call
        return None

    def _oldest_unnamed_call(self, stream_id: object) -> SocketCall | None:
        for call in self._open_calls:
            if call.stream_id == stream_id and call.response_id is None:
                return call
        return None

    def _read_error(self, event: Json) -> None:
        """Fail the call that an error is about, if any. A realtime session has other errors too, and goes on."""
        error = as_dict(event.get("error"))
        if self._audio.read_error(error):
            return

        for call in self._open_calls:
            if self._is_realtime:
                is_about_call = call.response_id is None and call.event_id == error.get("event_id")
            else:
                is_about_call = call.stream_id == event.get("stream_id")

            if is_about_call:
                if call.response_id is None:
                    call.progress.not_sent()
                call.finish(ending=failed("provider_error", "provider"))
                return

    def _read_settings(self, event: Json) -> None:
        session = as_dict(event.get("session"))
        if session:
            self._model = text(session.get("model")) or self._model
            self._audio.read_settings(event)


def _parse_unless_audio(message: object) -> Json | None:
    """Return the event in a message, or None if the message is audio. A message that holds no JSON gives no fields."""
    if not isinstance(message, str | bytes | bytearray):
        return {}

    start = message[:_TYPE_SEARCH_LENGTH]
    if not isinstance(start, str):
        start = start.decode("latin-1")
    if _AUDIO_TYPE.search(start):
        return None

    event = as_dict(parse(message))
    if event.get("type") == "input_audio_buffer.append":
        return None
    return event
