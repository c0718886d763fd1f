"""Asks a Jaeger's `/api/v3` for services and traces, and explains each way in which that can fail."""

import base64
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from msgspec import Raw, Struct

from . import otlp, wording
from .bad_input import BadInput
from .opening import BLOCK_BYTES
from .period import SECOND, Period

TIMEOUT_SECONDS = 120  # Jaeger sends nothing until its search has ended.

_MAX_MESSAGE = 300  # characters
_MAX_SERVICES_BYTES = 2**24
_HEADER = re.compile(r"([\w-]+):[ \t]*([ -~]*)", re.ASCII)
_PAGE_OR_API_PATH = re.compile(r"/(?:search|trace/\w+|api(?:/v3)?(?:/traces|/services)?)$")
_WHICH_ADDRESS = "Give the address of Jaeger's web page, such as http://localhost:16686, with its base path if any."


class LimitTooHigh(BadInput):
    """The error for a search that asks for more traces than Jaeger's memory can hold."""


class _NoTraces(BadInput):
    """The error that Jaeger gives in place of an empty answer."""


class _Services(Struct, forbid_unknown_fields=True):
    """The answer that lists the services. It is `{}` if there are none."""

    services: list[str] | None = None


class _ErrorDetails(Struct):
    """The reason for a failed request."""

    message: str = ""


class _ErrorAnswer(Struct):
    """The answer to a failed request."""

    error: _ErrorDetails


class _NoRedirects(HTTPRedirectHandler):
    """A handler that follows no redirect, which could take the credentials to another host."""

    def redirect_request(self, *arguments: object) -> None:
        return None


class JaegerApi:
    """The query API of the Jaeger at `url`. `name` is its address without credentials, which is all that is printed.

    Each of `headers` is `Name: value`. The constructor and all methods raise `BadInput`.
    """

    def __init__(self, url: str, headers: Sequence[str] = ()) -> None:
        self.name, self._headers = _parse_url(url)
        self._headers.update(map(_parse_header, headers))
        self._opener = build_opener(_NoRedirects)

    def services(self) -> list[str]:
        body = b""
        for block in self._get("services", {}):
            body += block
            if len(body) > _MAX_SERVICES_BYTES:
                break

        answer = otlp.decode_part(Raw(body), _Services)
        if answer is None:
            raise BadInput(f"{self.name} does not answer as Jaeger's API does. {_WHICH_ADDRESS}")
        return sorted(answer.services or ())

    def search(self, service: str, window: Period, limit: int) -> Iterator[bytes]:
        """Yield the JSON of at most `limit` whole traces, in each of which a span of `service` began in `window`."""
        query = {
            "query.service_name": service,
            "query.start_time_min": _timestamp(window.start),
            "query.start_time_max": _timestamp(window.end - 1),  # Jaeger includes both ends.
            "query.num_traces": limit,
            "query.search_depth": limit,  # Newer releases have this name for the limit.
            "query.raw_traces": "true",  # Otherwise Jaeger may move spans in time, to make up for skewed clocks.
        }
        try:
            yield from self._get("traces", query)
        except _NoTraces:
            return

    def _get(self, route: str, query: Mapping[str, object]) -> Iterator[bytes]:
        """Yield the body of an answer in blocks."""
        url = f"{self.name}/api/v3/{route}"
        if query:
            url += f"?{urlencode(query)}"

        try:
            with self._opener.open(Request(url, headers=self._headers), timeout=TIMEOUT_SECONDS) as response:
                yield from self._body(response)
        except HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except (OSError, HTTPException, ValueError) as error:
            raise BadInput(f"cannot read from Jaeger at {self.name}: {_cause_of(error)}") from None

    def _body(self, response: HTTPResponse) -> Iterator[bytes]:
        block = response.read(BLOCK_BYTES)
        if block.lstrip().startswith(b"<"):
            raise BadInput(f"{self.name} answers with HTML, such as a login page, and not JSON. {_WHICH_ADDRESS}")

        while block:
            yield block
            block = response.read(BLOCK_BYTES)
        if response.length:  # `read` raises no error for a body that is shorter than its header says.
            raise ConnectionError("the answer ended early")

    def _refusal(self, error: HTTPError) -> BadInput:
        """Return the exception for an answer whose status is not a success."""
        status = f"{self.name} answers with HTTP {error.code}"
        if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            if self._headers:
                return BadInput(f"{status}: it does not accept the credentials.")
            return BadInput(f"{status}: it needs credentials. Put USER:PASSWORD@ in the URL, or add --jaeger-header.")
        if error.code < HTTPStatus.BAD_REQUEST:
            target = re.sub(r"(?<=//)[^/]*@|[?#].*", "", error.headers.get("Location", ""))
            advice = "Give Jaeger's own address, or credentials if that is a login page."
            return BadInput(f"{status}, a redirect to {_shortened(target)}. {advice}")

        message = _message_in(error)
        if error.code == HTTPStatus.NOT_FOUND:
            if message and "trace" in message:
                return _NoTraces(f"{status}: {message}.")
            return BadInput(f"{status}, so it has no /api/v3. {_WHICH_ADDRESS}")
        if not message:
            return BadInput(f"{status}.")
        if "search depth" in message:
            return LimitTooHigh(f"{status}: {message}.")
        return BadInput(f"{status}: {message}.")


def _parse_url(url: str) -> tuple[str, dict[str, str]]:
    """Return the address that the API's paths follow, and the header for any credentials. No error quotes the URL."""
    url = url.strip()
    if "://" not in url:
        url = f"http://{url}"

    invalid = "--jaeger takes a URL such as http://localhost:16686. In a password, write / ? # as %2F %3F %23."
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise BadInput(invalid) from None
    has_split_password = "@" in parts.path + parts.query + parts.fragment
    if parts.scheme not in ("http", "https") or not has_address or has_split_password:
        raise BadInput(invalid)

    headers = {}
    if parts.username is not None:
        credentials = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode(errors='replace')).decode()}"

    address = parts.netloc.rpartition("@")[2]
    base_path = _PAGE_OR_API_PATH.sub("", parts.path.rstrip("/"))
    return f"{parts.scheme}://{address}{base_path}", headers


def _parse_header(text: str) -> tuple[str, str]:
    match = _HEADER.fullmatch(text.strip())
    if match is None:
        raise BadInput("--jaeger-header takes 'NAME: VALUE' in ASCII, as in 'Authorization: Bearer TOKEN'.")
    return match[1], match[2]


def _timestamp(at: int) -> str:
    """Format a time as RFC 3339 does, with its nanoseconds."""
    seconds, nanoseconds = divmod(at, SECOND)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09}Z"


def _message_in(error: HTTPError) -> str | None:
    """Return Jaeger's own message in a failed answer, or None if it has none, as one from a proxy."""
    try:
        body = error.read(BLOCK_BYTES)
    except (OSError, HTTPException):
        return None

    answer = otlp.decode_part(Raw(body), _ErrorAnswer)
    return None if answer is None else _shortened(answer.error.message).rstrip(".")


def _cause_of(error: Exception) -> str:
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, TimeoutError):
        return f"no answer came in {TIMEOUT_SECONDS} seconds."
    if isinstance(cause, HTTPException):
        return f"its answer is cut short, or is not HTTP. {_WHICH_ADDRESS}"
    return f"{_shortened(getattr(cause, 'strerror', None) or str(cause))}."


def _shortened(text: str) -> str:
    return wording.printable(text[:_MAX_MESSAGE])
