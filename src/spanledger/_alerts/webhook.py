"""Posts an alert to the webhook, whose URL is a secret.

The request is written to the connection by hand. Tracers such as Sentry's record the URL of every request that
`http.client` or a library above it makes, and do not heed OpenTelemetry's suppression. It also means that no redirect
is followed.

This module is loaded only if a webhook is set, and then loads all that a request needs. A fork in the middle of an
import on the outbox's thread would leave the child with a module that it could never finish importing.
"""

import base64
import encodings.idna  # noqa: F401
import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from opentelemetry.instrumentation.utils import suppress_instrumentation

from .._core.alert import BudgetAlert
from .outbox import Undelivered

TIMEOUT_S = 5.0

_PASSING_STATUSES = (408, 429)  # These are retried, as are all from 500.
_URL_PUNCTUATION = "!$%&'()*+,/:;=?@[]~"


class Webhook:
    """The receiver that posts each alert as JSON."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __call__(self, alert: BudgetAlert) -> None:
        body = json.dumps(alert.to_dict()).encode()
        try:
            with suppress_instrumentation():
                response = _post(urlsplit(self._url), body)
        except (OSError, HTTPException, ValueError) as error:
            # The error's own text may quote the URL.
            raise Undelivered(f"the request failed ({type(error).__name__})", retry_after_s=0) from None
        _check_status(response)


def _post(url: SplitResult, body: bytes) -> HTTPResponse:
    """Post JSON, through the environment's proxy if it has one, and return the response without its body."""
    is_secure = url.scheme == "https"
    connection_class = HTTPSConnection if is_secure else HTTPConnection
    port = url.port or connection_class.default_port
    host = url.netloc.rpartition("@")[2].encode("idna").decode()
    target = quote(url.path or "/", safe=_URL_PUNCTUATION)
    if url.query:
        target += "?" + quote(url.query, safe=_URL_PUNCTUATION)
    headers = {"Host": host, **_credentials("Authorization", url)}

    proxy = _proxy_for(url.scheme, host)
    if proxy is None:
        connection = connection_class(str(url.hostname), port, timeout=TIMEOUT_S)
    else:
        connection = connection_class(str(proxy.hostname), proxy.port or HTTPConnection.default_port, timeout=TIMEOUT_S)
        proxy_headers = _credentials("Proxy-Authorization", proxy)
        if is_secure:
            connection.set_tunnel(str(url.hostname), port, proxy_headers)
        else:
            target = f"http://{host}{target}"
            headers |= proxy_headers

    with closing(connection):
        connection.connect()
        connection.sock.sendall(_request_head(target, headers, len(body)) + body)
        with HTTPResponse(connection.sock) as response:
            try:
                response.begin()
            except TimeoutError:
                # A slow receiver has the alert already, and a retry would give it a second one.
                raise Undelivered(f"no answer came in {TIMEOUT_S:g} s, though the request was sent") from None
            return response


def _request_head(target: str, headers: dict[str, str], body_length: int) -> bytes:
    lines = [
        f"POST {target} HTTP/1.1",
        *(f"{name}: {value}" for name, value in headers.items()),
        "User-Agent: spanledger",
        "Content-Type: application/json",
        f"Content-Length: {body_length}",
        "Connection: close",
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n"


def _proxy_for(scheme: str, host: str) -> SplitResult | None:
    """Return the proxy that `HTTPS_PROXY` or `HTTP_PROXY` names, or None if none serves this host."""
    proxy = getproxies().get(scheme)
    if not proxy or proxy_bypass(host):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    return urlsplit(proxy)


def _credentials(header: str, url: SplitResult) -> dict[str, str]:
    """Return the header for basic authentication with a URL's user and password, or no header if it has none."""
    if url.username is None:
        return {}
    pair = unquote(f"{url.username}:{url.password or ''}")
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _check_status(response: HTTPResponse) -> None:
    """Raise `Undelivered` unless the response says that the alert was taken."""
    status = response.status
    if status < 300:
        return

    reason = f"it answered with status {status}"
    if status < 400:
        raise Undelivered(f"{reason}, and a redirect is not followed. Set the address that it leads to")
    if status < 500 and status not in _PASSING_STATUSES:
        raise Undelivered(reason)

    retry_after = response.getheader("Retry-After", "")
    raise Undelivered(reason, retry_after_s=float(retry_after) if retry_after.isdecimal() else 0)
