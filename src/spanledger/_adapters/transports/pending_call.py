"""Keeps a model call open from when `http.client` sends its request until the app fetches its response."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.outcome import ABANDONED, Ending
from ..._patching import READING_OUTCOME, Arguments, Keywords, function
from ..._patching.wrappers import fail, finish
from ..._recorder import Handle
from ..._support import contained, deferred
from ..._support.reading import ReadWatch
from ..formats.json_values import Json
from ..http.calls import HttpExchange, call_as_metered
from ..http.routes import Route
from ..http.stream_state import IncomingResponse
from . import internals
from .outgoing import Transport
from .wire_tap import incoming_of

_ENDING = contained("end a span", decides=True)


class _HttpClient(Transport):
    """The adapter for a request that has been collected. Its client is the URL, and its argument the body's fields."""

    def begin(self, route: Route, url: str, fields: Json | None, timeout: object) -> Handle[Any] | None:
        return self._begin((url, route), (fields,), {"timeout": timeout})

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        return str(client)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        fields: Json | None = args[0]
        return fields

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        return incoming_of(response)


_transport = _HttpClient()
_traced_write = function(lambda begin, args, kwargs: begin())


class _Sending(Handle[Any]):
    """The handle for sending a request. It ends the request's call only if the sending fails."""

    def __init__(self, call: Handle[Any]) -> None:
        self._call = call
        self.context = call.context
        self.admits = call.owner or call.admits

    def admit(self) -> None:
        self._call.admit()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is None:
            return
        if isinstance(error, OSError) and isinstance(self._call, HttpExchange):
            self._call.progress.not_sent()  # A provider bills nothing for part of a request.
        self._call.end(error)

    def end_regardless(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None:
            self._call.end_regardless(error)


class PendingCall:
    """A request that has a route, until its response is fetched. It never refers to its connection."""

    _call: Handle[Any] | None = None  # This is set while the request is out and its response not fetched.

    def __init__(self, route: Route, url: str) -> None:
        self._route = route
        self._url = url
        self._watch = ReadWatch()

    def __del__(self) -> None:
        self.abandon()

    def send(self, connection: Any, fields: Json | None, write: Callable[[], None]) -> None:
        """Begin the call, and write the request unless a budget refuses it."""
        was_admitted = False

        def write_request() -> None:
            nonlocal was_admitted
            was_admitted = True
            call_as_metered(write)

        begin = partial(self._begin, fields, connection.timeout)
        try:
            self._watch.in_read = True
            _traced_write(write_request, begin, (), {})
        except BaseException:
            self._call = None
            if not was_admitted:
                internals.forget_request(connection)
            raise
        finally:
            self._watch.in_read = False

    def fetch(self, getresponse: Callable[[], Any]) -> Any:
        """Call `getresponse`, and tell the call of the response or the error."""
        call = self._call
        if call is None:
            return getresponse()

        try:
            self._watch.in_read = True
            response = getresponse()
            self._call = None
            with READING_OUTCOME:
                call.returned(response)
            finish(call)
        except BaseException as error:
            if not _is_misuse(error):
                self._call = None
                fail(call, error)
            raise
        finally:
            self._watch.in_read = False

        call.raise_after_call(response)
        return response

    def abandon(self) -> None:
        """End the call, as its response can no longer be fetched.

        A connection also closes itself in the middle of sending or fetching, and those steps end the call themselves.
        """
        call = self._call
        if call is None or self._watch.in_read:
            return
        self._call = None

        if deferred.collecting():
            deferred.defer(partial(call.end, None, ABANDONED))
            return
        with _ENDING:
            call.end(None, ABANDONED)

    def _begin(self, fields: Json | None, timeout: object) -> Handle[Any] | None:
        call = _transport.begin(self._route, self._url, fields, timeout)
        if call is None:
            return None
        if isinstance(call, HttpExchange):
            # Other calls must not wait for the reservation of one whose response the app has yet to ask for.
            call.progress.is_read_by(self._watch)
        self._call = call
        return _Sending(call)


def _is_misuse(error: BaseException) -> bool:
    """Return whether `getresponse` raised before it read anything, so that it can be called again.

    urllib3 1.26 first tries an argument of Python 2's. An app may have yet to finish reading an earlier response.
    """
    return isinstance(error, TypeError) or type(error).__name__ == "ResponseNotReady"
