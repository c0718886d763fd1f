"""Names all that we use of the HTTP libraries beyond their public API."""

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
