"""Meters the audio that the app sends to a realtime session.

Each piece of audio that is committed is transcribed and billed by itself, so each is a model call.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from ..._core.facts import Endpoint, Prompt, Reply, Request
from ..._core.outcome import ABANDONED, Ending
from ..._recorder import CallHandle
from ..._support import count_dropped
from ..formats.json_values import Json, as_dict, number, text
from ..formats.openai_media import Transcriptions

MAX_OPEN_CALLS = 1024

_PCM_BYTES_PER_SECOND = 48_000
_G711_BYTES_PER_SECOND = 8000
_G711_ENCODINGS = ("audio/pcmu", "audio/pcma", "g711_ulaw", "g711_alaw")
_EMPTY_MESSAGE_LENGTH = len('{"type":"input_audio_buffer.append","audio":""}')


class _TranscriptionCall(CallHandle):
    """The call that transcribes one piece of audio. It is in flight from the commit, as it is billed from then on."""

    item_id: str | None = None  # None until the server has named the audio.
    event_id: object = None  # The id of the app's commit event, if it gave one.

    def __init__(self, request: Request, seconds: float) -> None:
        super().__init__(request, framework=False)
        self._seconds = seconds
        self.went_unasked()
        self.progress.responded(lambda: Reply(audio_seconds=seconds), streaming=True)

    def finish(self, reply: Reply) -> None:
        """End the call with the server's reply."""
        reply.audio_seconds = self._seconds
        self.progress.responded(lambda: reply)
        self.end()


class InputAudio:
    """One session's audio buffer, and the transcriptions that the session still waits for."""

    def __init__(self, endpoint: Endpoint, in_a_turn: Callable[[], AbstractContextManager[None]]) -> None:
        """Start with an empty buffer. Each call is begun inside the context manager that `in_a_turn` returns."""
        self._endpoint = endpoint
        self._in_a_turn = in_a_turn
        self._model: str | None = None
        self._transcribes = False
        self._bytes_per_second = _PCM_BYTES_PER_SECOND
        self._uncommitted_bytes = 0
        self._speech_start_ms: float | None = None
        self._open_calls: list[_TranscriptionCall] = []  # The oldest is first.
        self._is_closed = False
        self._estimated_calls = 0  # How many calls were open when the socket closed, and so were charged an estimate.

    def read_settings(self, event: Json) -> None:
        """Read the audio's encoding, and whether it is transcribed, from an event that has a `session`."""
        session = as_dict(event.get("session"))
        audio = as_dict(as_dict(session.get("audio")).get("input"))

        encoding = as_dict(audio.get("format")).get("type") or session.get("input_audio_format")
        if encoding in _G711_ENCODINGS:
            self._bytes_per_second = _G711_BYTES_PER_SECOND
        elif encoding:
            self._bytes_per_second = _PCM_BYTES_PER_SECOND

        # None turns transcription off. False stands for an event that does not mention it.
        transcription = audio.get("transcription", session.get("input_audio_transcription", False))
        if isinstance(transcription, dict) or session.get("type") == "transcription":
            self._transcribes = True
            self._model = text(as_dict(transcription).get("model")) or self._model
        elif transcription is None and event.get("type") != "session.created":
            # `session.created` is passed over, as the app may read it only after sending its own update.
            self._transcribes = False

    def appended(self, message_length: int) -> None:
        """Note audio that the app sends. Its size follows from the message's length, so the message is never parsed."""
        base64_length = message_length - _EMPTY_MESSAGE_LENGTH
        self._uncommitted_bytes += max(1, base64_length * 3 // 4)

    def sending(self, event: Json) -> None:
        """Read an event that the app sends, which may clear or commit the buffer."""
        if event.get("type") == "input_audio_buffer.clear":
            self._uncommitted_bytes = 0
        elif event.get("type") == "input_audio_buffer.commit" and self._uncommitted_bytes:
            call = self._commit()
            if call:
                call.event_id = event.get("event_id")

    def received(self, event_type: str, event: Json) -> CallHandle | None:
        """Read one of the server's events. Return the transcription that it completes, if any."""
        item_id = text(event.get("item_id"))
        match event_type:
            case "input_audio_buffer.speech_started":
                self._speech_start_ms = number(event.get("audio_start_ms"))
            case "input_audio_buffer.speech_stopped" | "input_audio_buffer.committed":
                call = self._find(item_id)
                if call is None:
                    call = self._commit(self._seconds_of_speech(event))
                if call:
                    call.item_id = item_id
            case "conversation.item.input_audio_transcription.completed":
                return self._transcribed(item_id, event)
            case "conversation.item.input_audio_transcription.failed":
                call = self._find(item_id)
                if call:
                    self._fail(call)
        return None

    def read_error(self, error: Json) -> bool:
        """Return whether the error is the server's refusal of a commit. That commit's call then fails, unbilled."""
        event_id = error.get("event_id")
        is_about_a_commit = str(error.get("code")).startswith("input_audio_buffer_commit")
        for call in self._open_calls:
            matches = call.event_id == event_id if event_id else is_about_a_commit
            if matches and call.item_id is None:
                self._fail(call)
                return True
        return is_about_a_commit

    def closed(self, error: BaseException | None, ending: Ending | None) -> None:
        """End the open calls, as the socket has closed."""
        self._is_closed = True
        calls = self._open_calls
        self._open_calls = []
        self._estimated_calls += len(calls)
        for call in calls:
            call.end(error, ending)

    def _seconds_of_speech(self, event: Json) -> float | None:
        """Return the length of what the server heard as speech. It commits that, and not the silence around it."""
        end_ms = number(event.get("audio_end_ms"))
        if end_ms is None or self._speech_start_ms is None:
            return None
        return max(0, end_ms - self._speech_start_ms) / 1000

    def _commit(self, seconds: float | None = None) -> _TranscriptionCall | None:
        """Empty the buffer, and begin the call that transcribes it. Return None if the audio is not transcribed."""
        if not seconds:
            seconds = self._uncommitted_bytes / self._bytes_per_second
        self._uncommitted_bytes = 0
        if self._is_closed or not self._transcribes:
            return None

        if len(self._open_calls) >= MAX_OPEN_CALLS:
            count_dropped("socket_responses")
            oldest = self._open_calls.pop(0)
            oldest.end(ending=ABANDONED)
        call = self._begin(seconds)
        self._open_calls.append(call)
        return call

    def _begin(self, seconds: float) -> _TranscriptionCall:
        request = Request(Transcriptions.operation, self._endpoint, self._model, Prompt(), route="/realtime")
        with self._in_a_turn():
            return _TranscriptionCall(request, round(seconds, 3))

    def _find(self, item_id: str | None) -> _TranscriptionCall | None:
        """Return the item's call, or else the oldest call that the server has yet to name, or None."""
        calls = self._open_calls[:]
        for call in calls:
            if call.item_id == item_id:
                return call
        for call in calls:
            if call.item_id is None:
                return call
        return None

    def _transcribed(self, item_id: str | None, event: Json) -> CallHandle | None:
        """End the call whose transcription has arrived, and return it."""
        if self._estimated_calls:  # An app can still read what had arrived before the close. That is charged already.
            self._estimated_calls -= 1
            return None

        reader = Transcriptions()
        reader.read_body(event)
        call = self._find(item_id)
        if call is None:
            call = self._begin(seconds=0)
        self._finish(call, reader.reply())
        return call

    def _fail(self, call: _TranscriptionCall) -> None:
        self._finish(call, Reply(complete=True, error="provider_error"))

    def _finish(self, call: _TranscriptionCall, reply: Reply) -> None:
        if call in self._open_calls:
            self._open_calls.remove(call)
        call.finish(reply)
