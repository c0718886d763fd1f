"""Names all that we use of the HTTP libraries beyond their public API."""

import sys
from typing import Any

from ..._support import Target

_UNTRACED = "model calls through it are not traced, and no budget stops them"


def httpx_send(package: str) -> Target:
    """Return the target for the step of httpx's `send` that every request takes.

    We do not wrap `send` itself. openai 3 checks whether it is wrapped, and if so ignores `Retry-After` when a body
    breaks off.
    """
    return Target(f"{package}._client", "Client._send_handling_auth AsyncClient._send_handling_auth", _UNTRACED)


# These two are the only methods that all of aiohttp's public ones go through.
AIOHTTP_REQUEST = Target("aiohttp.client", "ClientSession._request", _UNTRACED)
AIOHTTP_SOCKET = Target("aiohttp.client", "ClientSession._ws_connect", "its realtime sessions are not traced")

_BUILD_URL = Target("aiohttp.client", "ClientSession._build_url", "calls by a relative URL are not traced")
_READ_BODY = Target("aiohttp.client_reqrep", "ClientResponse._body", "a reply that middleware has read is estimated")
_FORM_FIELDS = Target("aiohttp.formdata", "FormData._fields", "a transcription's model is not known")

# A handler of botocore's events could refuse a call too, but no event comes when a call is cancelled or interrupted.
API_CALL = Target("botocore.client", "BaseClient._make_api_call", _UNTRACED)
API_CALL_ASYNC = Target("aiobotocore.client", "AioBaseClient._make_api_call", _UNTRACED)

_RAW_STREAM = Target("botocore.response", "_raw_stream", "Bedrock's streams are estimated")

_TUNNEL_HOST = Target("http.client", "HTTPConnection._tunnel_host", "a call through a proxy has the proxy as its host")
_TUNNEL_PORT = Target("http.client", "HTTPConnection._tunnel_port", "a call through a proxy has no port")
_STATE = Target("http.client", "HTTPConnection._HTTPConnection__state", "a refusal closes the connection")
_RESPONSE_BELOW = Target("urllib3.response", "HTTPResponse._original_response", "a drained reply is estimated")


def absolute_url(session: Any, url: object) -> str:
    """Return a relative URL joined to the base URL of an aiohttp session."""
    build_url = _BUILD_URL.read(session)
    if build_url:
        url = build_url(url)
    return str(url)


def body_already_read(response: Any) -> bytes:
    """Return the body of an aiohttp response if it has been read, or else no bytes."""
    return _READ_BODY.read(response) or b""


def form_fields(form: Any) -> dict[str, Any]:
    """Return the values in aiohttp's `FormData`, by the name of their field."""
    fields = _FORM_FIELDS.read(form) or ()
    return {options["name"]: value for options, _headers, value in fields}


def raw_stream_of(body: Any) -> Any:
    """Return what botocore's `EventStream` or `StreamingBody` reads from."""
    return _RAW_STREAM.read(body)


def tunnel_host(connection: Any) -> str | None:
    """Return the host that a connection of `http.client` reaches through a proxy's tunnel, or None."""
    try:
        host: str | None = connection._tunnel_host  # Every request comes here, and `Target.read` is slower.
    except AttributeError:
        host = _TUNNEL_HOST.read(connection)
    return host


def destination(connection: Any) -> tuple[str, int | None]:
    """Return the host and the port at the far end of a connection of `http.client`."""
    host = tunnel_host(connection)
    if host:
        return host, _TUNNEL_PORT.read(connection)
    return connection.host, connection.port


def forget_request(connection: Any) -> None:
    """Make a connection of `http.client` ready for another request, when nothing of its last one was sent.

    The public way is to close it, which loses a socket that the app has set up, and an earlier response that is unread.
    """
    if _STATE.read(connection) is None:
        connection.close()
    else:
        connection._HTTPConnection__state = "Idle"


def response_below(response: Any) -> Any:
    """Return the response of `http.client` from which one of urllib3 reads, or None."""
    below = _RESPONSE_BELOW.read(response)
    if is_urllib3_future() or not hasattr(below, "fp"):
        return None
    return below


def is_urllib3_future() -> bool:
    """Return whether `urllib3` is the fork that niquests installs in its place, which does not use `http.client`."""
    return "urllib3.backend" in sys.modules


def is_replaying(connection: object) -> bool:
    """Return whether a connection is VCR.py's stand-in."""
    return hasattr(connection, "real_connection")


def request_to_replay(connection: object) -> Any:
    """Return the request that the app has made on VCR.py's stand-in for a connection, or None if it has made none."""
    return getattr(connection, "_vcr_request", None)


def is_replayed(response: object) -> bool:
    """Return whether a response is VCR.py's stand-in, whose `data` is the whole body."""
    return hasattr(response, "recorded_response")
