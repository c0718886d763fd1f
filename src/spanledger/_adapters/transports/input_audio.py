"""The audio that a realtime session is given. Each piece that is committed is transcribed, and billed, by itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from ..._core.facts import Endpoint, Prompt, Reply, Request
from ..._core.outcome import ABANDONED, Ending
from ..._recorder import CallHandle
from ..._support import drop
from ..formats.json_values import Json, as_dict, number, text
from ..formats.openai_media import Transcriptions

MAX_OPEN = 1024

_PCM_BYTES_IN_A_SECOND = 48_000
_G711_BYTES_IN_A_SECOND = 8000
_G711 = ("audio/pcmu", "audio/pcma", "g711_ulaw", "g711_alaw")
_ENVELOPE = len('{"type":"input_audio_buffer.append","audio":""}')


class _Transcription(CallHandle):
    """The call that transcribes one piece of audio. It is in flight from the commit, as it is billed from then."""

    item_id: str | None = None  # until the server has named it
    event_id: object = None  # of the app's commit

    def __init__(self, request: Request, seconds: float) -> None:
        super().__init__(request, framework=False)
        self._seconds = seconds
        self.went_unasked()
        self.responded(lambda: Reply(audio_seconds=seconds), streaming=True)

    def finish(self, reply: Reply) -> None:
        reply.audio_seconds = self._seconds
        self.responded(lambda: reply)
        self.end()


class InputAudio:
    """One session's audio buffer, and the transcriptions that it still waits for."""

    def __init__(self, endpoint: Endpoint, in_a_turn: Callable[[], AbstractContextManager[None]]) -> None:
        self._endpoint = endpoint
        self._in_a_turn = in_a_turn
        self._model: str | None = None
        self._transcribes = False
        self._bytes_in_a_second = _PCM_BYTES_IN_A_SECOND
        self._buffered = 0  # bytes since the last commit
        self._speech_start_ms: float | None = None
        self._open: list[_Transcription] = []  # oldest first
        self._closed = False
        self._estimated = 0  # how many were open when the socket closed

    def read_settings(self, event: Json) -> None:
        session = as_dict(event.get("session"))
        audio = as_dict(as_dict(session.get("audio")).get("input"))
        encoding = as_dict(audio.get("format")).get("type") or session.get("input_audio_format")
        if encoding:
            self._bytes_in_a_second = _G711_BYTES_IN_A_SECOND if encoding in _G711 else _PCM_BYTES_IN_A_SECOND
        setting = audio.get("transcription", session.get("input_audio_transcription", False))
        if isinstance(setting, dict) or session.get("type") == "transcription":
            self._transcribes = True
            self._model = text(as_dict(setting).get("model")) or self._model
        elif setting is None and event.get("type") != "session.created":  # The app may read that after its own update.
            self._transcribes = False

    def appended(self, message_length: int) -> None:
        """Note audio that the app sends. Its size follows from the message's, so the message is never parsed."""
        self._buffered += max(1, (message_length - _ENVELOPE) * 3 // 4)

    def sending(self, event: Json) -> None:
        if event.get("type") == "input_audio_buffer.clear":
            self._buffered = 0
        elif event.get("type") == "input_audio_buffer.commit" and self._buffered:
            call = self._commit()
            if call:
                call.event_id = event.get("event_id")

    def received(self, kind: str, event: Json) -> CallHandle | None:
        """Read one of the server's events. Return the transcription that it completes, if any."""
        item_id = text(event.get("item_id"))
        match kind:
            case "input_audio_buffer.speech_started":
                self._speech_start_ms = number(event.get("audio_start_ms"))
            case "input_audio_buffer.speech_stopped" | "input_audio_buffer.committed":
                call = self._find(item_id) or self._commit(self._seconds_of_speech(event))
                if call:
                    call.item_id = item_id
            case "conversation.item.input_audio_transcription.completed":
                return self._transcribed(item_id, event)
            case "conversation.item.input_audio_transcription.failed":
                self._fail(self._find(item_id))
        return None

    def read_error(self, error: Json) -> bool:
        """Return whether the error is the server's refusal of a commit, which is then not billed."""
        event_id = error.get("event_id")
        names_a_commit = str(error.get("code")).startswith("input_audio_buffer_commit")
        for call in self._open:
            if call.item_id is None and (call.event_id == event_id if event_id else names_a_commit):
                self._fail(call)
                return True
        return names_a_commit

    def closed(self, error: BaseException | None, ending: Ending | None) -> None:
        self._closed = True
        calls = self._open
        self._open = []
        self._estimated += len(calls)
        for call in calls:
            call.end(error, ending)

    def _seconds_of_speech(self, event: Json) -> float | None:
        """Return the length of what the server heard as speech. It commits that, and not the silence around it."""
        end_ms = number(event.get("audio_end_ms"))
        if end_ms is None or self._speech_start_ms is None:
            return None
        return max(0, end_ms - self._speech_start_ms) / 1000

    def _commit(self, seconds: float | None = None) -> _Transcription | None:
        seconds = seconds or self._buffered / self._bytes_in_a_second
        self._buffered = 0
        if self._closed or not self._transcribes:
            return None
        if len(self._open) >= MAX_OPEN:
            drop("socket_responses")
            self._open.pop(0).end(ending=ABANDONED)
        call = self._begin(seconds)
        self._open.append(call)
        return call

    def _begin(self, seconds: float) -> _Transcription:
        request = Request(Transcriptions.operation, self._endpoint, self._model, Prompt(), route="/realtime")
        with self._in_a_turn():
            return _Transcription(request, round(seconds, 3))

    def _find(self, item_id: str | None) -> _Transcription | None:
        """Return the item's call, or else the oldest that the server has yet to name."""
        calls = self._open[:]
        named = next((call for call in calls if call.item_id == item_id), None)
        return named or next((call for call in calls if call.item_id is None), None)

    def _transcribed(self, item_id: str | None, event: Json) -> CallHandle | None:
        if self._estimated:  # An app can still read what had arrived before the close. That is charged already.
            self._estimated -= 1
            return None
        reader = Transcriptions()
        reader.read_body(event)
        call = self._find(item_id) or self._begin(0)
        self._finish(call, reader.reply())
        return call

    def _fail(self, call: _Transcription | None) -> None:
        if call:
            self._finish(call, Reply(complete=True, error="provider_error"))

    def _finish(self, call: _Transcription, reply: Reply) -> None:
        if call in self._open:
            self._open.remove(call)
        call.finish(reply)
