"""Decides whether an address serves models.

A provider's host serves nothing else, so anything that is sent there may be billed. A gateway is any other server that
the `routes` setting or the environment names, or that has answered a traced call. It may serve other things too, so
only a request for a model's route counts there.
"""

import os
import re
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import urlsplit

from ..._core.providers import BASE_URL_VARIABLES, LOOPBACK_NAMES, is_model_host
from ..._recorder import gateways
from ..._recorder.unseen import called_addresses
from ..http import routes

Address = tuple[str, int | None]
"""A host and a port. A port of None is unknown, and matches any."""

_HOST_NAME = re.compile(r"[a-z0-9_.:-]{1,253}")
_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_ENCODED_VARIABLES = tuple(map(os.fsencode, BASE_URL_VARIABLES))


def host_name(host: object) -> str | None:
    """Return a host in its plain spelling, or None if it is no host name. Nothing else is ever exported."""
    if isinstance(host, str | bytes):
        return _plain_spelling(host)
    return None


def address_in(url: str) -> Address | None:
    """Return the host and port of a URL, which may lack its scheme, or None if it has no valid ones."""
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None

    host = host_name(parts.hostname)
    if host is None:
        return None
    return host, port


def serves_models(host: str, port: int | None) -> bool:
    """Return whether an address is a provider's or a gateway's. This runs for every connection of the process."""
    if is_model_host(host):
        return True

    for known_host, known_port in (*_addresses_in(_base_urls()), *called_addresses):
        is_same_port = port == known_port or port is None or known_port is None
        if is_same_port and (host == known_host or (host in LOOPBACK_NAMES and known_host in LOOPBACK_NAMES)):
            return True

    for pattern, format_name in gateways():
        host_pattern = pattern.partition("/")[0]
        if host_pattern != "*" and format_name != "none" and fnmatchcase(host, host_pattern):
            return True
    return False


def may_be_billed(host: str, method: str, path: str) -> bool:
    """Return whether a request to an address that serves models may be a model call."""
    if is_model_host(host):
        return True
    route = routes.find(method, host, path)
    return route is not None and route.poll_id is None


@lru_cache(maxsize=256)
def _plain_spelling(host: str | bytes) -> str | None:
    if isinstance(host, bytes):
        host = host.decode("ascii", "replace")
    host = host.lower().rstrip(".")
    return host if _HOST_NAME.fullmatch(host) else None


def _base_urls() -> tuple[str | bytes | None, ...]:
    """Return the values of `BASE_URL_VARIABLES`. They are read each time, as apps load a `.env` file late."""
    # `os.environ.get` raises and catches an error for each variable that is not set, which is thirty times as slow.
    encoded = getattr(os.environ, "_data", None)
    if encoded is not None and os.supports_bytes_environ:
        return tuple(map(encoded.get, _ENCODED_VARIABLES))
    return tuple(map(os.environ.get, BASE_URL_VARIABLES))


@lru_cache(maxsize=4)
def _addresses_in(urls: tuple[str | bytes | None, ...]) -> tuple[Address, ...]:
    addresses = [address_in(os.fsdecode(url).strip()) for url in urls if url]
    return tuple(address for address in addresses if address is not None)
